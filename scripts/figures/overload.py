"""Goodput and memory with 1,000 open streams, while ten times as many requests arrive as end.

    python scripts/figures/overload.py MODEL [--minutes 5] [FLAGS]

It starts the server on port 30500. The peak is the best rate of clients that are never refused,
before and after the overload. Linux only.
"""

import argparse
import asyncio
import json
import random
import statistics
import time

import aiohttp
import uvloop
from server_cost import PORT, serving

from baton.config.host import allow_many_sockets

SEATS, OPEN_STREAMS, OVERLOAD, WINDOWS = 256, 1000, 10, 5
HEAD = (
    b"POST /v1/completions HTTP/1.1\r\nHost: baton\r\nContent-Type: application/json\r\n"
    b"Content-Length: %d\r\n\r\n%b"
)


class Connection(asyncio.Protocol):
    """The least that a client can be, since it shares the server's cores."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport, self._received = transport, bytearray()

    def send(self, body: bytes) -> asyncio.Future[bytearray]:
        self._received, self._reply = bytearray(), asyncio.get_running_loop().create_future()
        self._transport.write(HEAD % (len(body), body))
        return self._reply

    def data_received(self, data: bytes) -> None:
        self._received += data
        if self._received.endswith((b"\r\n0\r\n\r\n", b"}}")) and not self._reply.done():
            self._reply.set_result(self._received)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._reply.done():
            self._reply.set_exception(ConnectionError("the server closed a connection"))

    def close(self) -> None:
        self._transport.close()


def new_body() -> bytes:
    body = {"prompt": random.choices(range(256), k=33), "max_tokens": random.randint(8, 56)}
    return json.dumps(body | {"stream": True, "ignore_eos": True, "temperature": 0}).encode()


class Load:
    def __init__(self) -> None:
        self.answered = self.open = 0
        self.refusals: list[float] = []
        self._idle: list[Connection] = []
        self._refused_bodies: list[bytes] = []

    async def one(self) -> None:
        connect = asyncio.get_running_loop().create_connection
        line = self._idle.pop() if self._idle else (await connect(Connection, "127.0.0.1", PORT))[1]
        body = self._refused_bodies.pop() if self._refused_bodies else new_body()
        sent, self.open = time.perf_counter(), self.open + 1
        try:
            reply = await line.send(body)
        except asyncio.CancelledError:
            line.close()
            raise
        finally:
            self.open -= 1
        self._idle.append(line)
        if reply.startswith(b"HTTP/1.1 503") and b"Retry-After" in reply:
            self.refusals.append(time.perf_counter() - sent)
            self._refused_bodies.append(body)
        else:
            assert b'"finish_reason":"length"' in reply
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
    async with (
        aiohttp.ClientSession(f"http://127.0.0.1:{PORT}") as http,
        serving(http, *usual, *flags) as launcher,
    ):
        load, processes = Load(), [launcher, *launcher.children()]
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
uvloop.run(main(arguments.minutes * 60 / WINDOWS, others))
