"""Runs the traffic once in peace and once under faults, and compares the two."""

import argparse
import asyncio
import contextlib
import random
import tempfile
import time
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import aiohttp

from baton.bench.chaos.cluster import POLL_SECONDS, Cluster, Service, read_series
from baton.bench.chaos.faults import Fault, draw_faults
from baton.bench.chaos.network import private_network
from baton.bench.chaos.traffic import Order, Seen, draw_orders, send
from baton.bench.client import open_session
from baton.bench.load import RequestFailed
from baton.bench.report import check_writable, write_json
from baton.config.errors import StartupError
from baton.config.settings import Settings

REQUEST_SECONDS = 600
SETTLE_SECONDS = 60
# The share of faults that come on top of the one before.
OVERLAPS = 0.25
FAILURES = "lost", "altered", "leaked_slots", "leaked_requests", "tracebacks"
# They show that the faults met work in progress.
ROUTER_SERIES = {"failovers": "baton:failovers_total", "trials": "baton:failover_trials_total"}
WORKER_SERIES = {
    "pages_received": "baton:kv_received_pages_total",
    "fills_broken_off": "sglang:num_transfer_failed_reqs_total",
    "quarantines": "baton:kv_quarantines_total",
    "preemptions": "sglang:num_retracted_requests_total",
}


class Run:
    def __init__(self, cluster: Cluster, http: aiohttp.ClientSession, concurrency: int) -> None:
        self._cluster, self._http, self._seats = cluster, http, asyncio.Semaphore(concurrency)
        self._healing: dict[Service, asyncio.Task[None]] = {}
        self.counts: Counter[str] = Counter()
        self.struck: Counter[str] = Counter()

    async def in_peace(self, number: int, order: Order) -> list[Seen]:
        async with self._seats:
            try:
                return await send(self._http, self._cluster.url, order, f"a{number}.", False)
            except RequestFailed as error:
                raise StartupError(f"a request fails even with no fault: {error}") from None

    async def round(
        self, cases: list[tuple[int, Order, list[Seen]]], faults: list[Fault], start: float
    ) -> None:
        """The faults come once that share of the requests has been sent."""
        victims, sent, is_time = [fault.victim for fault in faults], 0, asyncio.Event()
        await self.recover(victims)

        async def check(number: int, order: Order, expected: list[Seen]) -> None:
            nonlocal sent
            async with self._seats:
                if (sent := sent + 1) >= start * len(cases):
                    is_time.set()
                try:
                    seen = await send(self._http, self._cluster.url, order, f"b{number}.", True)
                except RequestFailed as error:
                    self._note("lost", f"request {number} ({order.kind}): {error}")
                    return
            self.counts["tokens_compared"] += sum(len(answer.tokens) for answer in seen)
            if len(seen) != len(expected) or not all(map(Seen.agrees_with, seen, expected)):
                self._note("altered", f"request {number} ({order.kind})")

        traffic = asyncio.gather(*(check(*case) for case in cases))
        await is_time.wait()
        for fault in faults:
            await fault.strike()
            self._healing[fault.victim] = asyncio.create_task(fault.heal())
            self.struck[f"{fault.action} {fault.victim.role}"] += 1
            print(f"{time.strftime('%H:%M:%S')} {fault.action} {fault.victim.name}", flush=True)
        await traffic

    async def recover(self, services: list[Service]) -> None:
        await asyncio.gather(*(self._healing.pop(s) for s in services if s in self._healing))
        await self._cluster.wait_until_up(self._http, services)

    async def take_stock(self) -> None:
        cluster, counts = self._cluster, self.counts
        await self.recover(cluster.services)
        deadline = time.monotonic() + SETTLE_SECONDS
        while any(left := await cluster.leftovers(self._http)) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
        counts["leaked_slots"], counts["leaked_requests"] = left
        counts["tracebacks"] = sum(s.log.read_bytes().count(b"Traceback") for s in cluster.services)
        async with self._http.get(f"{cluster.url}/metrics") as reply:
            series = read_series(await reply.text())
        counts.update({key: series[name] for key, name in ROUTER_SERIES.items()})
        for life in (life for service in cluster.services for life in service.lives):
            counts.update({key: life[name] for key, name in WORKER_SERIES.items()})

    def _note(self, failure: str, what: str) -> None:
        self.counts[failure] += 1
        print(f"{failure.upper()}: {what}", flush=True)


def group_faults(rng: random.Random, faults: list[Fault]) -> list[list[Fault]]:
    """Into rounds of one, or of two with different victims."""
    rounds: list[list[Fault]] = []
    for fault in faults:
        fits = rounds and len(rounds[-1]) == 1 and rounds[-1][0].victim is not fault.victim
        if rng.random() < OVERLAPS and fits:
            rounds[-1].append(fault)
        else:
            rounds.append([fault])
    return rounds


async def disturb(cluster: Cluster, arguments: argparse.Namespace, seed: int) -> dict[str, Any]:
    rng = random.Random(seed)
    orders = draw_orders(rng, arguments.requests)
    rounds = group_faults(rng, list(islice(draw_faults(rng, cluster), arguments.faults)))
    async with open_session(None, REQUEST_SECONDS) as http:
        run = Run(cluster, http, arguments.max_concurrency)
        for service in cluster.services:
            service.start()
        await run.recover(cluster.services)
        print(f"Seed {seed}: sending {len(orders)} requests with no fault.", flush=True)
        expected = await asyncio.gather(*(run.in_peace(*pair) for pair in enumerate(orders)))
        cases = list(zip(range(len(orders)), orders, expected, strict=True))
        for number, faults in enumerate(rounds):
            await run.round(cases[number :: len(rounds)], faults, rng.uniform(0.2, 0.7))
        await run.take_stock()
    keys = *FAILURES, "tokens_compared", *ROUTER_SERIES, *WORKER_SERIES
    report = {"seed": seed, "requests": len(orders), "faults": dict(run.struck)}
    return report | {key: run.counts[key] for key in keys}


def for_chaos(settings: Settings, sockets: Path) -> Settings:
    """Small pools and chunks, so that pages are soon used again, and fills have many parts."""
    return replace(
        settings,
        host="127.0.0.1",
        api_key=None,
        admin_api_key=None,
        ssl_certfile=None,
        ssl_keyfile=None,
        ssl_ca_certs=None,
        log_level_http="warning",
        incremental_streaming_output=True,
        enable_deterministic_inference=True,
        local_workers=4,
        turn_file=settings.turn_file or str(sockets / "turn"),
        max_total_tokens=settings.max_total_tokens or 8192,
        chunked_prefill_size=settings.chunked_prefill_size or 64,
    )


def chaos(arguments: argparse.Namespace, settings: Settings) -> int:
    if arguments.faults > arguments.requests:
        raise StartupError("--faults: each needs a request at least")
    check_writable(arguments.output_file)
    seed = random.getrandbits(32) if arguments.seed is None else arguments.seed

    async def main(stack: contextlib.ExitStack, sockets: Path) -> dict[str, Any]:
        network = stack.enter_context(private_network()) if arguments.namespaces else None
        if network:
            network.enter_hub()
        cluster = Cluster(for_chaos(settings, sockets), sockets, logs, network)
        stack.callback(cluster.stop)
        return await disturb(cluster, arguments, seed)

    logs = Path(tempfile.mkdtemp(prefix="baton-chaos-"))
    print(f"The services' logs are in {logs}.", flush=True)
    # The services end before the loop does, which may have a thread waiting for one of them.
    with asyncio.Runner() as runner, contextlib.ExitStack() as stack:
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="baton-")))
        report = runner.run(main(stack, sockets))
    for key, value in report.items():
        print(f"{key.replace('_', ' '):18}{sum(value.values()) if key == 'faults' else value}")
    write_json(arguments.output_file, "chaos", report)
    return int(any(report[key] for key in FAILURES))
