"""What `baton serve` costs beside the model: start, idle, memory, streaming and sampling.

    python scripts/figures/server_cost.py MODEL [FLAGS]

It starts the server twice on port 30500, and measures the second, warm one. Linux only.
"""

import asyncio
import contextlib
import random
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

PORT = 30500
GREEDY = {"temperature": 0}
WATCHED = GREEDY | {"stop": "\0 never said"}
SAMPLED = {"temperature": 0.8, "top_k": 50, "top_p": 0.95}


async def complete(http: aiohttp.ClientSession, clients: int, out: int, sampling: dict) -> None:
    async def one() -> None:
        body = {"prompt": random.choices(range(256), k=17), "max_tokens": out}
        body |= {"stream": True, "ignore_eos": True, **sampling}
        async with http.post("/v1/completions", json=body, raise_for_status=True) as response:
            assert b'"finish_reason":"length"' in await response.read()

    await asyncio.gather(*(one() for _ in range(clients)))


@contextlib.asynccontextmanager
async def serving(http: aiohttp.ClientSession, *flags: str) -> AsyncIterator[psutil.Process]:
    """From its first answer on."""
    command = [sys.executable, "-m", "baton", "serve", *flags, "--port", str(PORT)]
    with psutil.Popen([*command, "--log-level", "warning"], stdout=subprocess.DEVNULL) as launcher:
        try:
            while True:
                if launcher.poll() is not None:
                    sys.exit("the server did not start")
                with contextlib.suppress(aiohttp.ClientError):
                    await complete(http, 1, 1, GREEDY)
                    break
                await asyncio.sleep(0.05)
            yield launcher
        finally:
            launcher.terminate()


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


async def model_bytes(http: aiohttp.ClientSession) -> tuple[float, float]:
    """Of the weights, and of the pages that are in use or cached."""
    async with http.get("/server_info") as response:
        memory = (await response.json())["internal_states"][0]["memory_usage"]
    async with http.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    names = "sglang:num_used_tokens", "sglang:kv_evictable_tokens"
    tokens = sum(sample.value for f in families if f.name in names for sample in f.samples)
    return memory["weight"] * 1e9, tokens * memory["kvcache"] * 1e9 / memory["token_capacity"]


async def measure(http: aiohttp.ClientSession, launcher: psutil.Process) -> None:
    everyone = [launcher, *launcher.children(recursive=True)]
    front = [process for process in everyone if process.cmdline()[-1] in ("router", "tokenizer")]

    await asyncio.sleep(2)
    before = cpu_seconds(everyone)
    await asyncio.sleep(20)
    print(f"Idle: {(cpu_seconds(everyone) - before) / 20:.1%} of a core")

    for kind, fields in (("plain", GREEDY), ("with a stop string", WATCHED)):
        before = cpu_seconds(front)
        await complete(http, 64, 256, fields)
        spent = (cpu_seconds(front) - before) / 64 / 256
        print(f"Router and tokenizer at 64 streams, {kind}: {spent * 1e6:.0f} microseconds a token")

    pss = sum(process.memory_full_info().pss for process in everyone)
    weights, pages = await model_bytes(http)
    print(
        f"PSS: {pss / 1e9:.2f} GB, of which {(pss - weights - pages) / 1e9:.2f} GB are neither "
        f"weights ({weights / 1e9:.2f}) nor KV ({pages / 1e9:.2f})"
    )

    for clients in (1, 16):
        ratios = []
        for _ in range(15):
            seconds = []
            for sampling in (GREEDY, SAMPLED, SAMPLED, GREEDY):
                began = time.perf_counter()
                await complete(http, clients, 16, sampling)
                seconds.append(time.perf_counter() - began)
            ratios.append(sum(seconds[1:3]) / (seconds[0] + seconds[3]))
        print(f"Sampling over greedy, {clients} at once: {statistics.median(ratios) - 1:+.1%}")


async def main() -> None:
    async with aiohttp.ClientSession(f"http://127.0.0.1:{PORT}", raise_for_status=True) as http:
        async with serving(http, *sys.argv[1:]):
            pass
        began = time.perf_counter()
        async with serving(http, *sys.argv[1:]) as launcher:
            print(f"Warm start to the first answer: {time.perf_counter() - began:.1f} s")
            await measure(http, launcher)


if __name__ == "__main__":
    asyncio.run(main())
