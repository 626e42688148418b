"""A worker whose model lies on several ranks, of which this process is the first."""

import asyncio
import os
import signal
from collections.abc import Coroutine, Iterator
from typing import Any

from baton.cluster.rpc import Context
from baton.config.errors import CannotGoOn
from baton.config.settings import Role
from baton.engine.live.start import NO_COPY, Copied
from baton.engine.ranks.group import Group
from baton.engine.ranks.pools import SplitTransport
from baton.engine.worker import Worker
from baton.protos import member_pb2 as pb


class Leader(Worker):
    transport_kind = SplitTransport

    def __init__(self, role: Role, group: Group, copied: Copied = NO_COPY) -> None:
        with group.starting():
            super().__init__(role, group.settings, copied, group)
        self._group, self._has_left = group, False
        self.description.worker.group.CopyFrom(group.description())
        if group.loads:
            self.metrics.register(group.loads)
        self._loop, group.on_leave = asyncio.get_running_loop(), self._follow_out
        if group.is_leaving:
            self.leave()

    def _follow_out(self, drains: bool) -> None:
        if drains:
            self._loop.call_soon_threadsafe(self.leave)
        else:
            os.kill(os.getpid(), signal.SIGINT)

    def work(self) -> Iterator[Coroutine[Any, Any, None]]:
        yield from super().work()
        yield self._watch()

    async def _watch(self) -> None:
        """Without draining: a step may be waiting for the lost rank."""
        cause = await self._group.ending()
        if not self._has_left:
            raise CannotGoOn(cause)

    def leave(self) -> None:
        super().leave()
        self._group.leave(drains=True)

    async def before_stop(self) -> None:
        self._group.leave(drains=False)
        await super().before_stop()
        self._has_left = True
        await asyncio.to_thread(self._group.await_workers)

    async def Metrics(self, request: pb.MetricsRequest, context: Context) -> pb.MetricsResponse:
        if self._group.loads:
            await asyncio.to_thread(self._group.loads.refresh)
        return await super().Metrics(request, context)

    async def ExpertLoad(
        self, request: pb.ExpertLoadRequest, context: Context
    ) -> pb.ExpertLoadResponse:
        loads = self._group.loads
        return await asyncio.to_thread(loads.response) if loads else pb.ExpertLoadResponse()
