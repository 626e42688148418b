"""What the tokenizer, prefill and decode services share: an identity, `Member`, and a lifetime."""

import asyncio
import contextlib
import gc
import os
import secrets
import signal
import time
from collections.abc import Coroutine
from typing import Any

import grpc
from prometheus_client import CollectorRegistry, generate_latest

from baton.cluster.lease import Lease
from baton.cluster.parent import report
from baton.cluster.registration import Registration
from baton.cluster.rpc import Context, advertised_host, bind_service
from baton.cluster.trust import Trust
from baton.cluster.watchdog import keep_watch
from baton.config.errors import CannotGoOn
from baton.config.settings import Role, Settings
from baton.protos import member_pb2 as pb
from baton.protos.member_pb2_grpc import MemberServicer, add_MemberServicer_to_server

STATUS_SECONDS = 0.1
# A service that leaves stays this long after its last work, so that its pages can be fetched.
LINGER_SECONDS = 1.0


class Member(MemberServicer):
    def __init__(self, role: Role, settings: Settings) -> None:
        self.trust, self._settings = Trust(settings), settings
        self.server, self.address = bind_service(role, settings, self.trust)
        self.description = pb.Description(
            id=f"{role}-{secrets.token_hex(4)}",
            role=role,
            host=advertised_host(settings),
            pid=os.getpid(),
        )
        self.metrics, self._lease = CollectorRegistry(), Lease(time.monotonic)
        self.registration = (
            Registration(settings.redis_url, self.description.id, self.address, self.trust)
            if settings.redis_url
            else None
        )
        self._leaving = asyncio.Event()
        self.server.add("Member", add_MemberServicer_to_server, self)

    def status(self) -> pb.Status:
        return pb.Status()

    async def work_arrives(self) -> None:
        """Lets an idle member sleep. It may return early."""
        await self._leaving.wait()

    def is_busy(self) -> bool:
        return False

    def step_under_way(self) -> int | None:
        """Its number."""
        return None

    async def trouble(self) -> str:
        """Returns when only a new start can mend something, and says what."""
        return await asyncio.Future[str]()

    def leave(self) -> None:
        """Asks the routers to take their requests elsewhere."""
        self._leaving.set()

    async def before_stop(self) -> None:
        """Runs while the work still goes on."""

    async def Watch(self, request: pb.WatchRequest, context: Context) -> None:  # type: ignore[override]
        sent, proof = self.status(), self.trust.sign("answer", request.challenge)
        first = pb.Status(description=self.description, proof=proof, leaving=self._leaving.is_set())
        first.MergeFrom(sent)
        await context.write(first)
        with self._lease.connected(request.router_id):
            while True:
                status = self.status()
                status.leaving = self._leaving.is_set()
                if status != sent:
                    await context.write(sent := status)
                elif not (status.running or status.waiting or status.throughput):
                    await self.work_arrives()
                await asyncio.sleep(STATUS_SECONDS)

    async def Metrics(self, request: pb.MetricsRequest, context: Context) -> pb.MetricsResponse:
        if request.router_id and not self._lease.take(request.router_id):
            return pb.MetricsResponse()
        return pb.MetricsResponse(text=generate_latest(self.metrics).decode())

    async def FlushCache(
        self, request: pb.FlushCacheRequest, context: Context
    ) -> pb.FlushCacheResponse:
        return pb.FlushCacheResponse()

    async def ClearStorage(
        self, request: pb.ClearStorageRequest, context: Context
    ) -> pb.ClearStorageResponse:
        return pb.ClearStorageResponse()

    async def StartProfile(
        self, request: pb.StartProfileRequest, context: Context
    ) -> pb.StartProfileResponse:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it runs no model")

    async def StopProfile(
        self, request: pb.StopProfileRequest, context: Context
    ) -> pb.StopProfileResponse:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it runs no model")

    async def ExpertLoad(
        self, request: pb.ExpertLoadRequest, context: Context
    ) -> pb.ExpertLoadResponse:
        return pb.ExpertLoadResponse()

    async def serve(self, *work: Coroutine[Any, Any, None]) -> None:
        """Until SIGTERM or SIGINT, or until some of the work fails."""
        work += (keep_watch(self._settings.watchdog_timeout, self.step_under_way),)
        await self.server.start()
        freeze_heap()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in work]
            if self.registration:
                tasks.append(group.create_task(self.registration.run()))
            signals = stop_signals()
            report("ready", f"{self.description.id} serves at {self.address}")
            cause = await first_of(signals.get(), self.trouble(), self._leaving.wait())
            if cause != signal.SIGINT:
                await first_of(self._drain(), signals.get())
            await self.before_stop()
            for task in tasks:
                task.cancel()
        await self.server.stop()
        if isinstance(cause, str):
            raise CannotGoOn(cause)

    async def _drain(self) -> None:
        self.leave()
        await self.server.set_serving(False)
        quiet = 0.0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_timeout):
                while quiet < LINGER_SECONDS:
                    await asyncio.sleep(STATUS_SECONDS)
                    quiet = 0 if self.is_busy() else quiet + STATUS_SECONDS


def freeze_heap() -> None:
    """A full collection that walks all that was imported would stop the service for 0.1 s."""
    gc.freeze()


def stop_signals() -> asyncio.Queue[signal.Signals]:
    received: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, received.put_nowait, number)
    return received


async def first_of(*waits: Coroutine[Any, Any, Any]) -> Any:
    tasks = list(map(asyncio.create_task, waits))
    try:
        return await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
