"""A NIXL agent with a small pool, as a process that takes one command on each line."""

import asyncio
import sys

import torch

from baton.kernels.device import Device
from baton.protos.prefill_pb2 import Peer
from baton.transfer.arena import Arena
from baton.transfer.nixl import NixlAgent, NixlError
from baton.transfer.shards import Move


def main():
    blocks = torch.zeros(4, 4096, dtype=torch.uint8)
    agent = NixlAgent(name := sys.argv[1], Arena(blocks, Device()))
    print(Peer(id=name, address=name, nixl=agent.pool).SerializeToString().hex(), flush=True)
    for line in sys.stdin:
        match line.split():
            case ["read"]:
                print(*blocks.max(dim=1).values.tolist(), flush=True)
            case ["write", peer, block, value]:
                blocks[0] = int(value)
                try:
                    asyncio.run(
                        agent.write(
                            Peer.FromString(bytes.fromhex(peer)), [Move(0, 4096 * int(block), 4096)]
                        )
                    )
                    print("done", flush=True)
                except NixlError:
                    print("failed", flush=True)


if __name__ == "__main__":
    main()
