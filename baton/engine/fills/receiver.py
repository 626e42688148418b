"""Asks a peer for a job's missing pages. Whatever goes wrong, the job computes the rest itself."""

import asyncio
import logging
import secrets
import time
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import grpc

from baton.cache.radix import Page, blocks_of
from baton.cluster.rpc import BROKEN, Channel, describe_failure
from baton.config.host import has_ended
from baton.engine.fills.end import FillEnd
from baton.engine.fills.intake import Intake, NoRoom
from baton.engine.job import Job
from baton.engine.request import Source
from baton.media import Media, splits
from baton.protos import media_pb2 as media_pb
from baton.protos import prefill_pb2 as pb
from baton.protos.prefill_pb2_grpc import FillStub
from baton.transfer.transport import processes_of

log = logging.getLogger(__name__)

FENCE_SECONDS = 1.0
# What a dead sender or a failed write has sent may still lie in our socket.
SETTLE_PAUSES, SETTLE_SECONDS = 10, 0.1
REASONS: dict[object, str] = {
    TimeoutError: "timeout",
    NoRoom: "refused",
    grpc.StatusCode.FAILED_PRECONDITION: "mismatch",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "refused",
}


@dataclass
class Incoming:
    job: Job
    source: Source
    stub: Any
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    sender: pb.Peer | None = None
    # Pages that the sender has been told of, and has not finished.
    revealed: list[Page] = field(default_factory=list)


class FillReceiver:
    def __init__(self, end: FillEnd) -> None:
        self._end = end
        self._scheduler, self._paging = end.engine.scheduler, end.engine.scheduler.paging
        self._stub = lru_cache(1024)(lambda address: Channel(address, end.trust).stub(FillStub))
        self._quarantines: set[asyncio.Task[None]] = set()

    async def ask(self, job: Job, source: Source) -> bool:
        """False if the sender may still write to some of the job's pages."""
        address = source.address
        fill = Incoming(job, source, self._stub(address))
        call = fill.stub.Fill()
        try:
            await self._receive(fill, call)
        except (*BROKEN, TimeoutError, ValueError, NoRoom) as error:
            kind = error.code() if isinstance(error, grpc.aio.AioRpcError) else type(error)
            reason = REASONS.get(kind, "broken")
            self._end.metrics.fill_failed(reason, accepted=fill.sender is not None)
            details = describe_failure(error)
            log.warning("going on without the pages of %s (%s): %s", address, reason, details)
        finally:
            call.cancel()
            if fill.revealed:
                self._paging.quarantined += len(fill.revealed)
                self._end.metrics.quarantines.inc()
                task = asyncio.create_task(self._quarantine(fill))
                self._quarantines.add(task)
                task.add_done_callback(self._quarantines.discard)
        return not fill.revealed

    async def _receive(self, fill: Incoming, call: Any) -> None:
        job, size = fill.job, self._paging.page_size
        request, until = job.request, job.wants(fill.source, size)
        assert until
        computes = fill.source.cached_pages is None
        opening = pb.OpenFill(
            fill_id=fill.id,
            receiver=self._end.identity,
            token_ids=job.tokens[: until * size],
            cache_salt=request.cache_salt,
            adapter=request.adapter,
            weights=self._paging.hasher.weights,
            first_page=job.computed // size,
            compute=computes,
            skip_storage=fill.source.skip_storage,
            priority=request.priority,
            routing_key=request.routing_key,
            max_new_tokens=request.max_new_tokens,
            media=[
                media_pb.Media(**vars(each if computes else replace(each, tensors=b"")))
                for each in request.media
                if each.start < until * size
            ],
            waited_microseconds=None if job.waited is None else round(job.waited * 1e6),
        )
        fill.sender = (await self._ask(call, "accept", open=opening)).sender
        if opening.compute:
            job.waited = None
        if offer := await self._next_offer(call, computes):
            if not opening.first_page < offer.until <= until or splits(
                request.media, offer.until * size
            ):
                raise ValueError("the sender offered pages that were not asked for")
            with Intake(self._paging, job, offer.until) as intake:
                await self._take(fill, call, intake, offer)

    async def _next_offer(self, call: Any, is_owed: bool) -> pb.Offer | None:
        while True:
            async with asyncio.timeout(self._end.timeout):
                message = await call.read()
            if message is grpc.aio.EOF and not is_owed:
                return None
            offer: pb.Offer = expect(message, "offer")
            if offer.pages:
                return offer

    async def _take(
        self, fill: Incoming, call: Any, intake: Intake, offer: pb.Offer | None
    ) -> None:
        assert fill.sender
        job, size, cached = fill.job, self._paging.page_size, 0
        way = self._end.transport.way_to(fill.sender)
        while offer:
            if intake.page + offer.pages > intake.until or offer.cached_pages > offer.pages:
                raise ValueError("the sender offered pages that were not asked for")
            targets = blocks_of(pages := intake.targets(offer.pages))
            if way == "nixl":
                self._paging.lend(pages)
                fill.revealed = pages
            began = time.monotonic()
            pushed = await self._ask(call, "pushed", targets=pb.Targets(blocks=targets))
            self._end.transport.land(fill.sender, targets, pushed.payload)
            self._paging.take_back(fill.revealed)
            fill.revealed, cached = [], cached + offer.cached_pages

            if intake.landed(offer.pages):
                job.credit("peer", cached * size)
                cached = 0
            if pushed.tails and (embedder := self._end.engine.embedder):
                embedder.learn(job.request.cache_salt, Media.all_of(pushed.tails))
            if fill.sender.id not in job.waits.fillers:
                job.waits.fillers.append(fill.sender.id)
            self._scheduler.paces.peer.observe(offer.pages * size, time.monotonic() - began)
            self._end.metrics.received_pages.labels(way).inc(offer.pages)
            self._end.engine.wake()
            offer = await self._next_offer(call, True) if intake.page < intake.until else None

    async def _ask(self, call: Any, reply: str, **message: Any) -> Any:
        async with asyncio.timeout(self._end.timeout):
            await call.write(pb.ReceiverMessage(**message))
            return expect(await call.read(), reply)

    async def _quarantine(self, fill: Incoming) -> None:
        if not await self._fence(fill):
            for _ in range(SETTLE_PAUSES):  # One long pause could pass while we are frozen.
                await asyncio.sleep(SETTLE_SECONDS)
        self._paging.quarantined -= len(fill.revealed)
        self._paging.take_back(fill.revealed)
        self._end.engine.wake()

    async def _fence(self, fill: Incoming) -> bool:
        """Waits until the sender can write no more. True if all that it wrote has landed.

        A timeout or a broken stream is not death: only an answer or an ended process will do.
        """
        assert fill.sender
        space = self._end.identity.process_space
        writers = processes_of(fill.sender)
        neighbour = bool(space) and all(each.process_space == space for each in writers)
        request = pb.FenceRequest(fill_id=fill.id, sender_id=fill.sender.id)
        while not (neighbour and all(has_ended(each.pid) for each in writers)):
            try:
                return bool((await fill.stub.Fence(request, timeout=FENCE_SECONDS)).landed)
            except BROKEN:
                await asyncio.sleep(FENCE_SECONDS / 4)
        return False


def expect(message: Any, kind: str) -> Any:
    if message is grpc.aio.EOF or not message.HasField(kind):
        raise ValueError(f"the sender did not send its {kind}")
    return getattr(message, kind)
