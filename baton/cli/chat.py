"""`baton chat`: a conversation with a running server, over its OpenAI route."""

import argparse
import contextlib
import json
import re
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from typing import Any

# A model's text must not steer the terminal.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ChatError(Exception):
    pass


def chat(arguments: argparse.Namespace) -> int:
    history = [{"role": "system", "content": arguments.system}] if arguments.system else []
    interactive = arguments.message is None and sys.stdin.isatty()
    for line in [arguments.message] if arguments.message is not None else read_lines(interactive):
        question, answer = {"role": "user", "content": line}, ""
        try:
            for text in ask(arguments, [*history, question]):
                answer += text
                print(CONTROLS.sub("", text), end="", flush=True)
        except KeyboardInterrupt:
            if not interactive:
                raise
        except ChatError as error:
            print(f"baton: {error}", file=sys.stderr)
            if interactive:
                continue
            return 1
        print()
        history += question, {"role": "assistant", "content": answer}
    return 0


def read_lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives input() line editing.
        print("Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if interactive else "").strip():
                yield line


def ask(arguments: argparse.Namespace, messages: list[dict[str, str]]) -> Iterator[str]:
    base = arguments.url if "://" in arguments.url else f"http://{arguments.url}"
    url = base.rstrip("/").removesuffix("/v1") + "/v1/chat/completions"
    options = {"temperature": arguments.temperature, "max_tokens": arguments.max_tokens}
    body = json.dumps({"messages": messages, "stream": True} | options).encode()
    headers = {"Content-Type": "application/json"}
    if arguments.api_key:
        headers["Authorization"] = f"Bearer {arguments.api_key}"
    try:
        with urllib.request.urlopen(urllib.request.Request(url, body, headers)) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    yield text_of(json.loads(line.removeprefix(b"data: ")))
    except urllib.error.HTTPError as error:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            text_of(json.load(error))
        raise ChatError(f"{url} answered {error.code}") from None
    except (OSError, ValueError, HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise ChatError(f"no answer from {base} ({reason}); is `baton serve` running?") from None


def text_of(event: dict[str, Any]) -> str:
    if "error" in event:
        raise ChatError(event["error"]["message"])
    return event["choices"][0]["delta"].get("content") or ""
