"""Streams one answer over gRPC:  python examples/grpc_chat.py [HOST:PORT]"""

import sys

from baton.client import Client

with Client(*sys.argv[1:]) as client:
    question = [{"role": "user", "content": "What is the capital of France?"}]
    for piece in client.generate(question, temperature=0, max_new_tokens=64):
        print(piece.text, end="", flush=True)
    print()
