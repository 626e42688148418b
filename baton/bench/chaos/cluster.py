"""A router, a tokenizer, two workers of each role and Redis, as processes that can be broken."""

import asyncio
import contextlib
import os
import secrets
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from baton.bench.chaos.network import HUB_ADDRESS, OVER_TCP, Host, Network
from baton.cluster.rpc import BROKEN, Channel
from baton.cluster.trust import Trust
from baton.config.errors import StartupError
from baton.config.flags import to_environment
from baton.config.host import listen, redis_program
from baton.config.settings import Settings
from baton.protos.member_pb2 import MetricsRequest
from baton.protos.member_pb2_grpc import MemberStub

ROLES = "tokenizer", "prefill", "prefill", "decode", "decode"
START_SECONDS = 600
POLL_SECONDS = 0.1
# Runs a command that dies with us. A `preexec_fn` needs a fork, which is unsafe beside gRPC.
TETHER = (
    sys.executable,
    "-Pc",
    "import os, sys; from baton.config.host import die_with_parent\n"
    "die_with_parent(); os.execvp(sys.argv[1], sys.argv[1:])",
)


def read_series(text: str) -> Counter[str]:
    """Each name's sum over its labels."""
    sums: Counter[str] = Counter()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            sums[sample.name] += int(sample.value)
    return sums


class Service:
    def __init__(
        self, role: str, log: Path, command: list[str], environment: dict[str, str]
    ) -> None:
        self.role, self.log, self.name = role, log, log.stem
        self._command, self._environment = command, environment
        self.host: Host | None = None
        self.channel: Channel | None = None
        # The last series that each of its lives gave.
        self.lives: list[Counter[str]] = []
        self.is_meant_to_run = False

    def start(self) -> None:
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*TETHER, *(self.host.prefix if self.host else ()), *self._command],
                env=os.environ | self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.lives.append(Counter())
        self.is_meant_to_run = True

    def check(self) -> None:
        if self.is_meant_to_run and (status := self.process.poll()) is not None:
            last = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise StartupError(f"{self.name} ended by itself, with status {status}: {last}")

    async def series(self) -> Counter[str]:
        """Empty if it does not answer."""
        if self.channel:
            life = len(self.lives) - 1
            with contextlib.suppress(*BROKEN):
                reply = await self.channel.stub(MemberStub).Metrics(MetricsRequest(), timeout=0.5)
                self.lives[life] = read_series(reply.text)
                return self.lives[life]
        return Counter()


class Cluster:
    def __init__(
        self, settings: Settings, sockets: Path, logs: Path, network: Network | None
    ) -> None:
        self.services: list[Service] = []
        self._logs = logs
        if not (program := redis_program()):
            raise StartupError("found no redis-server or valkey-server")
        where = ["--port", "0", "--unixsocket", str(sockets / "redis")]
        url = f"unix://{quote(str(sockets / 'redis'))}"
        if network:
            where, url = ["--bind", HUB_ADDRESS, "--protected-mode", "no"], f"redis://{HUB_ADDRESS}"
        command = [program, "--save", "", "--dir", str(sockets), *where]
        self.services.append(Service("redis", logs / "redis.log", command, {}))

        shared = replace(settings, redis_url=url, cluster_token=secrets.token_hex(32))
        for number, role in enumerate(ROLES):
            name, host = f"{role}-{number}", network.add_host() if network else None
            if host:
                own, address = replace(shared, host=host.address, port=1024), f"{host.address}:1024"
            else:
                own, address = replace(shared, socket=str(sockets / name)), f"unix:{sockets / name}"
            service = self._add(role, name, replace(own, worker_rank=number), tcp=bool(host))
            service.host, service.channel = host, Channel(address, Trust(shared))

        with listen("127.0.0.1", 0, "") as first, listen("127.0.0.1", 0, "") as second:
            port, grpc_port = first.getsockname()[1], second.getsockname()[1]
        own = replace(shared, port=port, grpc_port=grpc_port, wait_for_services=len(ROLES))
        self.router, self.url = self._add("router", "router", own), f"http://127.0.0.1:{port}"

    def _add(self, role: str, name: str, settings: Settings, tcp: bool = False) -> Service:
        environment = to_environment(settings) | (OVER_TCP if tcp else {})
        command = [sys.executable, "-P", "-m", "baton", role]
        self.services.append(Service(role, self._logs / f"{name}.log", command, environment))
        return self.services[-1]

    def of(self, *roles: str) -> list[Service]:
        return [service for service in self.services if service.role in roles]

    def stop(self) -> None:
        for service in self.services:
            if service.lives:
                service.process.kill()
                service.process.wait()

    def check(self) -> None:
        for service in self.services:
            service.check()

    async def wait_until_up(self, http: aiohttp.ClientSession, services: list[Service]) -> None:
        """Until the router uses them."""
        for _ in range(int(START_SECONDS / POLL_SECONDS)):
            self.check()
            with contextlib.suppress(aiohttp.ClientConnectionError):
                async with http.get(f"{self.url}/workers") as reply:
                    ready = {row["pid"] for row in await reply.json() if row["state"] == "ready"}
                if all(each.role == "redis" or each.process.pid in ready for each in services):
                    return
            await asyncio.sleep(POLL_SECONDS)
        raise StartupError(f"not all services came up in {START_SECONDS} s")

    async def leftovers(self, http: aiohttp.ClientSession) -> tuple[int, int]:
        """Slots that are neither free nor evictable, and requests that are still counted."""
        slots = 0
        for worker in self.of("prefill", "decode"):
            now = await worker.series()
            spare = now["sglang:kv_available_tokens"] + now["sglang:kv_evictable_tokens"]
            slots += now["sglang:max_total_num_tokens"] - spare if now else sys.maxsize
        async with http.get(f"{self.url}/workers") as reply:
            rows = await reply.json()
        return slots, sum(row["running"] + row.get("booked_requests", 0) for row in rows)
