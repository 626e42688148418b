"""One running service, as the router sees it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from baton.cluster.rpc import BROKEN, Channel
from baton.protos.member_pb2 import Description, Status, WorkerInfo
from baton.protos.member_pb2_grpc import MemberStub

RETRY_SECONDS = 0.2
CHECK_SECONDS = 0.5


class Link:
    def __init__(self, address: str, channel: Channel, description: Description) -> None:
        self.address, self.channel, self.description = address, channel, description
        self.id, self.role = description.id, description.role
        self.member: Any = channel.stub(MemberStub)
        self.state: Literal["ready", "refused", "leaving", "dead"] = "ready"
        # Deaths of others since it last answered. It may have died with them, unnoticed so far.
        self.doubts = 0
        self.reason = ""
        self.status = Status()

    @property
    def running(self) -> int:
        return self.status.running

    async def open(self) -> None:
        """What must happen before it is used."""

    async def run(self) -> None:
        """Carries its requests, and raises when it no longer can."""

    async def answers(self) -> bool:
        """Waits until it has, or is dead."""
        while self.state != "dead":
            try:
                await self.channel.stub(HealthStub).Check(
                    HealthCheckRequest(), timeout=CHECK_SECONDS
                )
                return True
            except BROKEN:
                await asyncio.sleep(RETRY_SECONDS / 4)
        return False

    async def follow(self, watch: Any, on_status: Callable[["Link"], None]) -> None:
        while True:
            self.status = await read(watch)
            on_status(self)


class WorkerLink(Link):
    """A prefill worker, or the part of a decode worker that is the same."""

    @property
    def info(self) -> WorkerInfo:
        return self.description.worker


async def read(call: Any) -> Any:
    if (message := await call.read()) is grpc.aio.EOF:
        raise ConnectionError("it closed its stream")
    return message


async def converse(
    call: Any, next_message: Callable[[], Awaitable[Any]], take: Callable[[Any], None]
) -> None:
    """Writes and reads a two-way stream until it breaks."""

    async def write() -> None:
        while True:
            await call.write(await next_message())

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(write())
            while True:
                take(await read(call))
    finally:
        call.cancel()
