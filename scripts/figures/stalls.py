"""The longest gap in a stream when its decode worker ends or freezes, or huge prompts arrive.

    python scripts/figures/stalls.py MODEL [FLAGS]

It starts a server with two decode workers on port 30500.
"""

import asyncio
import io
import json
import os
import random
import signal
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import pairwise

import aiohttp
from server_cost import PORT, serving

PROMPT, BEFORE, ANSWER, ROUNDS = 512, 32, 1000, 3
# One is tokenized whole. The other is near the limit on a body, and is refused for its length.
LARGE, HUGE = (json.dumps({"prompt": "one two three " * n}).encode() for n in (300_000, 4_000_000))


async def stream(
    http: aiohttp.ClientSession, prompt: int, answer: int, midway: Callable[[], Awaitable[None]]
) -> list[float]:
    """When it was sent, and when each token came."""
    body = {"prompt": random.choices(range(256), k=prompt), "max_tokens": answer}
    body |= {"stream": True, "ignore_eos": True, "return_token_ids": True, "stop": "\0 never said"}
    times = [time.perf_counter()]
    async with asyncio.TaskGroup() as beside, http.post("/v1/completions", json=body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
                if len(times) == BEFORE + 1:
                    beside.create_task(midway())
    assert len(times) == answer + 1
    return times


async def workers(http: aiohttp.ClientSession) -> list[dict]:
    async with http.get("/workers") as response:
        return [row for row in await response.json() if row["role"] == "decode"]


async def strike(http: aiohttp.ClientSession, number: int) -> None:
    for row in await workers(http):
        if row["booked_requests"]:
            os.kill(row["pid"], number)


async def post(http: aiohttp.ClientSession, path: str, body: bytes, status: int) -> None:
    headers = {"Content-Type": "application/json"}
    async with http.post(path, data=io.BytesIO(body), headers=headers) as response:
        assert response.status == status
        await response.read()


async def main() -> None:
    async with (
        aiohttp.ClientSession(f"http://127.0.0.1:{PORT}") as http,
        serving(http, *sys.argv[1:], "--decode-workers", "2"),
    ):
        nothing = partial(asyncio.sleep, 0)
        cold = [await stream(http, PROMPT + BEFORE, 1, nothing) for _ in range(ROUNDS)]
        print(f"Computing it all again: {statistics.median(b - a for a, b in cold):.2f} s")
        events = {
            "Nothing": nothing,
            "4 MB on /tokenize": partial(post, http, "/tokenize", LARGE, 200),
            "A prompt of 56 MB": partial(post, http, "/v1/completions", HUGE, 400),
        }
        for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP):
            events[number.name] = partial(strike, http, number)
        for name, event in events.items():
            gaps = []
            for _ in range(ROUNDS):
                while [row["state"] for row in await workers(http)] != ["ready"] * 2:
                    await asyncio.sleep(0.1)
                times = await stream(http, PROMPT, ANSWER, event)
                gaps.append(max(b - a for a, b in pairwise(times[1:])))
            print(f"{name}: {statistics.median(gaps):.2f} s (at most {max(gaps):.2f})", flush=True)


asyncio.run(main())
