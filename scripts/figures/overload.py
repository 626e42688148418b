"""Goodput and memory with 1,000 open streams, while ten times as many requests arrive as end.

    python scripts/figures/overload.py MODEL [--minutes 5] [FLAGS]

It starts the server on port 30500. The peak is the best rate of clients that are never refused,
before and after the overload. Linux only.
"""

import argparse
import asyncio
import random
import statistics
import time

import aiohttp
from server_cost import PORT, serving

from baton.config.host import allow_many_sockets

SEATS, OPEN_STREAMS, OVERLOAD, WINDOWS = 256, 1000, 10, 5


class Load:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http
        self.answered = self.open = 0
        self.refusals: list[float] = []

    async def one(self) -> None:
        body = {"prompt": random.choices(range(256), k=33), "max_tokens": random.randint(8, 56)}
        body |= {"stream": True, "ignore_eos": True, "temperature": 0}
        sent = time.perf_counter()
        async with self._http.post("/v1/completions", json=body) as response:
            if response.status == 503 and "Retry-After" in response.headers:
                await response.read()
                self.refusals.append(time.perf_counter() - sent)
                return
            self.open += 1
            try:
                assert b'"finish_reason":"length"' in await response.read()
            finally:
                self.open -= 1
            self.answered += 1

    async def rate_over(self, seconds: float) -> float:
        before = self.answered
        await asyncio.sleep(seconds)
        return (self.answered - before) / seconds

    async def client(self) -> None:
        while True:
            await self.one()

    async def arrivals(self, rate: float) -> None:
        async with asyncio.TaskGroup() as requests:
            due = time.perf_counter()
            while True:
                due += random.expovariate(rate)
                await asyncio.sleep(due - time.perf_counter())
                requests.create_task(self.one())


async def end(*tasks: asyncio.Task) -> None:
    for task in tasks:
        task.cancel()
    for result in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(result, Exception):
            raise result
    await asyncio.sleep(1)


async def closed_loop(load: Load, clients: int, seconds: float) -> float:
    tasks = [asyncio.create_task(load.client()) for _ in range(clients)]
    await asyncio.sleep(seconds / 2)
    rate = await load.rate_over(seconds)
    await end(*tasks)
    print(f"{clients} clients: {rate:.2f} answers a second", flush=True)
    return rate


async def main(window: float, flags: list[str]) -> None:
    queue = f"--max-running-requests {SEATS} --max-queued-requests {OPEN_STREAMS - SEATS}"
    usual = f"{queue} --max-total-tokens 24576".split()
    options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with (
        aiohttp.ClientSession(f"http://127.0.0.1:{PORT}", **options) as http,
        serving(http, *usual, *flags) as launcher,
    ):
        load, processes = Load(http), [launcher, *launcher.children()]
        peaks = [await closed_loop(load, clients, window) for clients in (64, SEATS)]
        arrivals = asyncio.create_task(load.arrivals(OVERLOAD * max(peaks)))
        await asyncio.sleep(window / 2)
        rates = []
        for _ in range(WINDOWS):
            rates.append(await load.rate_over(window))
            memory = sum(each.memory_full_info().pss for each in processes) / 1e6
            print(
                f"Overload: {rates[-1]:.2f} a second, {load.open} open, {memory:.0f} MB", flush=True
            )
        await end(arrivals)
        peaks.append(await closed_loop(load, (64, SEATS)[peaks.index(max(peaks))], window))
        print(f"Goodput over the peak: {statistics.mean(rates) / max(peaks):.0%}")
        quantiles = statistics.quantiles(load.refusals, n=100)
        median, slow = quantiles[49] * 1e3, quantiles[98] * 1e3
        print(f"{len(load.refusals)} refusals: {median:.1f} ms, p99 {slow:.1f} ms")


parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--minutes", type=float, default=5)
arguments, others = parser.parse_known_args()
allow_many_sockets()
asyncio.run(main(arguments.minutes * 60 / WINDOWS, others))
