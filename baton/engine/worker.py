"""An engine as a member of the cluster: it serves fills, asks for them, and reports its load."""

import asyncio
import math
import os
from collections.abc import Coroutine, Iterator
from dataclasses import asdict
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import grpc

from baton.cache.radix import Page, RadixCache
from baton.cluster.member import Member, first_of
from baton.cluster.rpc import Context
from baton.cluster.state import StateFolder
from baton.config.host import process_space
from baton.config.settings import Role, Settings, Tier
from baton.engine.events import EventStream
from baton.engine.fills.end import FillEnd
from baton.engine.fills.receiver import FillReceiver
from baton.engine.fills.sender import FillSender
from baton.engine.live.follower import Follower
from baton.engine.live.metrics import LiveMetrics
from baton.engine.live.service import WeightsService, stage_listed
from baton.engine.live.start import NO_COPY, Copied, assemble_current
from baton.engine.metrics import WorkerMetrics
from baton.engine.pins import Pins
from baton.engine.profiler import ProfileError, Profiler
from baton.engine.team import SOLO, Team
from baton.engine.tiers.stored import StorageTier
from baton.engine.vectors import PoolingService
from baton.protos import member_pb2 as pb
from baton.protos.pooling_pb2_grpc import add_PoolingServicer_to_server
from baton.protos.prefill_pb2 import Peer
from baton.protos.prefill_pb2_grpc import add_FillServicer_to_server
from baton.protos.weights_pb2_grpc import add_WeightsServicer_to_server
from baton.transfer.transport import Transport

# A router's aborts travel on another stream, and may arrive just after its flush.
FLUSH_GRACE_SECONDS = 1.0


class Worker(Member):
    transport_kind = Transport

    def __init__(
        self, role: Role, settings: Settings, copied: Copied = NO_COPY, team: Team = SOLO
    ) -> None:
        """The settings are those that `team_for` gives."""
        super().__init__(role, settings)
        self.team, self._events = team, EventStream.open(settings)
        # With no folder to share, it still needs a place for the adapters of its flags.
        self._private = None if settings.state_dir else TemporaryDirectory(prefix="baton-")
        folder = StateFolder(self._private.name if self._private else str(settings.state_dir))
        built, state = assemble_current(settings, folder, copied, team)
        self._adapters = built.adapters
        self.engine = built.engine
        self.pins = Pins(self.engine, settings.max_pinned_fraction)
        self._series = WorkerMetrics(self.metrics, role, self.engine, self.pins, built.turns)

        name = self.description.id
        self._profiler = Profiler(self.engine, name)
        info = pb.WorkerInfo(**asdict(built.info))
        transport = self.transport_kind(
            settings, name, built.arena, self.engine.scheduler.paging.groups
        )
        identity = Peer(
            id=name,
            address=self.address,
            page_format=info.page_format,
            process_space=process_space(),
            pid=os.getpid(),
            gpu=built.arena.gpu,
        )
        transport.describe(identity)
        self.fills = FillEnd(
            self.engine, transport, identity, self._series, settings.fill_timeout, self.trust
        )
        self.engine.ask = FillReceiver(self.fills).ask
        self._sender = FillSender(self.fills)
        self.server.add("Fill", add_FillServicer_to_server, self._sender)
        if pooling := built.info.model.pooling:
            service = PoolingService(self.engine, pooling)
            self.server.add("Pooling", add_PoolingServicer_to_server, service)

        listed = stage_listed(built, folder)
        self.follower = Follower(built, self.fills, folder, state, listed)
        weights = WeightsService(built, self.follower, folder, name)
        self.server.add("Weights", add_WeightsServicer_to_server, weights)
        self.metrics.register(LiveMetrics(self.follower, built.adapters, copied.way))
        info.state_id = "" if self._private else folder.id
        for key, each in listed.items():
            info.listed_adapters.add(
                name=key, digest=each.digest, path=each.path, pinned=each.pinned
            )

        info.kv_transport = transport.way_to(identity)
        tiers = self.engine.tiers
        self._storage = tiers.storage if tiers else None
        self._shelves: dict[Tier, RadixCache | StorageTier] = {}
        self._shelves["device"] = self.engine.scheduler.paging.cache
        if tiers:
            self._shelves["host"] = tiers.host.cache
            info.host_tokens = self.engine.scheduler.paging.tokens_in(tiers.host.cache.capacity)
        if self._storage:
            self._shelves["storage"] = self._storage
            info.storage_backend = settings.hicache_storage_backend or ""
            info.storage_id = self._storage.records.id
        self.description.worker.CopyFrom(info)
        self._announce_pages()

    def _announce_pages(self) -> None:
        for tier, shelf in self._shelves.items():
            if self.registration:
                self.registration.all_pages[tier] = shelf.cached.keys()
                shelf.watchers.append(partial(self._register_page, tier))
            if self._events:
                shelf.watchers.append(partial(self._events.page_changed, tier))
        if self._events:
            self.engine.scheduler.paging.keeps_labels = True
            if not self._storage:
                self.engine.flushers.append(self._events.all_cleared)

    def _register_page(self, tier: Tier, page: Page, cached: bool) -> None:
        assert self.registration and page.hash
        self.registration.page_changed(tier, page.hash, cached)

    def work(self) -> Iterator[Coroutine[Any, Any, None]]:
        yield self.engine.run()
        yield self.follower.follow()
        if self._events:
            yield self._events.run()

    async def before_stop(self) -> None:
        if self.engine.tiers:
            await self.engine.tiers.drain()
        if self._private:
            self._private.cleanup()

    def status(self) -> pb.Status:
        scheduler, state, adapters = self.engine.scheduler, self.follower.state, self._adapters
        return pb.Status(
            state_number=state.number,
            weights=state.digest,
            adapters=adapters.resident if adapters else (),
            adapters_in_use=len(adapters.in_use) if adapters else 0,
            **scheduler.load(),
            hit_rate=self._series.hit_rate(),
            fills=self._sender.open_fills,
            pairs=self._sender.pairs.values(),
            throughput=self._series.throughput(),
            **self._series.drafts(),
            paces=pb.Paces(**scheduler.paces.seconds()),
        )

    async def work_arrives(self) -> None:
        await self.engine.turn()

    def is_busy(self) -> bool:
        return not self.engine.scheduler.idle or bool(self._sender.open_fills)

    def step_under_way(self) -> int | None:
        scheduler = self.engine.scheduler
        return scheduler.counts.steps if scheduler.in_flight else None

    async def trouble(self) -> str:
        cause = await first_of(self._lasting_quarantine(), self.follower.has_failed.wait())
        return self.follower.failure or str(cause)

    async def _lasting_quarantine(self) -> str:
        waited = 0
        while waited <= self.fills.timeout:
            await asyncio.sleep(1)
            waited = waited + 1 if self._quarantine_hurts() else 0
        return "pages that it needs are in quarantine for peers that do not answer"

    def _quarantine_hurts(self) -> bool:
        paging, waiting = self.engine.scheduler.paging, self.engine.scheduler.waiting
        if not paging.quarantined:
            return False
        starves = self.follower.awaits_pages or not all(map(paging.could_hold, waiting))
        return starves or paging.quarantined * 4 >= paging.cache.capacity

    def leave(self) -> None:
        super().leave()
        self.engine.wake()

    async def FlushCache(
        self, request: pb.FlushCacheRequest, context: Context
    ) -> pb.FlushCacheResponse:
        if math.isnan(request.timeout_seconds):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "timeout_seconds is not a number")
        if not await self.engine.flush_cache(max(request.timeout_seconds, FLUSH_GRACE_SECONDS)):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "requests are running")
        return pb.FlushCacheResponse()

    async def ClearStorage(
        self, request: pb.ClearStorageRequest, context: Context
    ) -> pb.ClearStorageResponse:
        try:
            if self._storage:
                await self._storage.clear()
        except Exception as error:  # Another package's back end may raise anything.
            await context.abort(grpc.StatusCode.INTERNAL, f"storage failed: {error}")
        return pb.ClearStorageResponse()

    async def StartProfile(
        self, request: pb.StartProfileRequest, context: Context
    ) -> pb.StartProfileResponse:
        try:
            self._profiler.start(request)
        except ProfileError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error)[:500])
        return pb.StartProfileResponse()

    async def StopProfile(
        self, request: pb.StopProfileRequest, context: Context
    ) -> pb.StopProfileResponse:
        try:
            return pb.StopProfileResponse(path=await self._profiler.stop())
        except ProfileError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
