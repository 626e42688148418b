"""What the tokenizer, prefill and decode services share: an identity, `Member`, and a lifetime."""

import asyncio
import gc
import os
import secrets
import signal
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest

from baton.cluster.parent import report
from baton.cluster.registration import Registration
from baton.cluster.rpc import Context, advertised_host, bind_service
from baton.config.settings import Role, Settings
from baton.protos import member_pb2 as pb
from baton.protos.member_pb2_grpc import MemberServicer, add_MemberServicer_to_server

STATUS_SECONDS = 0.1


class Member(MemberServicer):
    def __init__(self, role: Role, settings: Settings) -> None:
        self.server, self.address = bind_service(role, settings)
        self.description = pb.Description(
            id=f"{role}-{secrets.token_hex(4)}",
            role=role,
            host=advertised_host(settings),
            pid=os.getpid(),
        )
        self.metrics = CollectorRegistry()
        self.registration = (
            Registration(settings.redis_url, self.description.id, self.address)
            if settings.redis_url
            else None
        )
        self.server.add("Member", add_MemberServicer_to_server, self)

    def status(self) -> pb.Status:
        return pb.Status()

    async def work_arrives(self) -> None:
        """Lets an idle member sleep. It may return early."""
        await asyncio.Event().wait()

    async def before_stop(self) -> None:
        """Runs while the work still goes on."""

    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.Status]:
        yield pb.Status(description=self.description)
        sent = pb.Status()
        while True:
            if (status := self.status()) != sent:
                yield (sent := status)
            elif not (status.running or status.waiting or status.throughput):
                await self.work_arrives()
            await asyncio.sleep(STATUS_SECONDS)

    async def Metrics(self, request: pb.MetricsRequest, context: Context) -> pb.MetricsResponse:
        return pb.MetricsResponse(text=generate_latest(self.metrics).decode())

    async def FlushCache(
        self, request: pb.FlushCacheRequest, context: Context
    ) -> pb.FlushCacheResponse:
        return pb.FlushCacheResponse()

    async def ClearStorage(
        self, request: pb.ClearStorageRequest, context: Context
    ) -> pb.ClearStorageResponse:
        return pb.ClearStorageResponse()

    async def serve(self, *work: Coroutine[Any, Any, None]) -> None:
        """Until SIGTERM or SIGINT, or until some of the work fails."""
        await self.server.start()
        freeze_heap()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in work]
            if self.registration:
                tasks.append(group.create_task(self.registration.run()))
            report("ready", f"{self.description.id} serves at {self.address}")
            await stop_signal()
            await self.before_stop()
            for task in tasks:
                task.cancel()
        await self.server.stop()


def freeze_heap() -> None:
    """A full collection that walks all that was imported would stop the service for 0.1 s."""
    gc.freeze()


async def stop_signal() -> signal.Signals:
    received: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, received.put_nowait, number)
    return await received.get()
