"""The Fill service: pushes pages to a peer chunk by chunk, while the engine computes the next."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import grpc

from baton.cache.hashing import mismatch
from baton.cache.radix import Page, blocks_of
from baton.cache.retention import Slot
from baton.cluster.rpc import Context
from baton.engine.fills.end import FillEnd
from baton.engine.fills.order import load_request, make_request
from baton.engine.job import Job
from baton.engine.request import Outputs, Request
from baton.media import Media
from baton.protos import media_pb2 as media_pb
from baton.protos import prefill_pb2 as pb
from baton.protos.member_pb2 import Pair
from baton.protos.prefill_pb2_grpc import FillServicer
from baton.transfer.arena import CHUNK_BYTES
from baton.transfer.nixl import NixlError

log = logging.getLogger(__name__)

MOST_PAIRS = 256


@dataclass
class Outgoing:
    opening: pb.OpenFill
    context: Context
    # The first page not yet pushed.
    page: int
    until: int = 0
    fenced: bool = False
    write: asyncio.Task[bytes] | None = None
    size: int = 0
    seconds: float = 0.0
    tails: Sequence[Media] = ()


class FillSender(FillServicer):
    def __init__(self, end: FillEnd) -> None:
        self._end, self._engine = end, end.engine
        self._scheduler, self._paging = end.engine.scheduler, end.engine.scheduler.paging
        # Until they can write no more.
        self._fills: dict[str, Outgoing] = {}
        # The last fills with a write that failed.
        self._broken: deque[str] = deque(maxlen=4096)
        # By the first page to bring up. A second load of it would get no seat beside the first.
        self._loading = WeakValueDictionary[bytes, asyncio.Lock]()
        # By receiver, the latest last.
        self.pairs: dict[str, Pair] = {}
        end.metrics.serving.set_function(lambda: len(self._fills))
        end.metrics.slow_links.set_function(lambda: len(end.transport.slow_links.addresses))

    @property
    def open_fills(self) -> int:
        return len(self._fills)

    async def Fill(self, requests: AsyncIterator[pb.ReceiverMessage], context: Context) -> None:  # type: ignore[override]
        opening = (await self._read(context)).open
        if reason := mismatch(opening.receiver.page_format, self._end.identity.page_format):
            refusal = f"{self._end.identity.id} refuses {opening.receiver.id}, whose {reason}"
            log.error("%s", refusal)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)
        if opening.weights != self._paging.hasher.weights:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it has other weights")
        if self._engine.gate.is_closed:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "it has paused")
        if opening.fill_id in self._fills:  # A fence would miss one of the two.
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a fill with this id is open")

        fill = self._fills[opening.fill_id] = Outgoing(opening, context, opening.first_page)
        try:
            await (self._send_computed(fill) if opening.compute else self._send_cached(fill))
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except NixlError as error:
            await context.abort(grpc.StatusCode.ABORTED, f"NIXL failed: {error}")
        finally:
            if fill.size:
                self._count(fill)
            if fill.write:
                fill.write.add_done_callback(lambda _: self._fills.pop(opening.fill_id, None))
            else:
                self._fills.pop(opening.fill_id, None)

    async def Fence(self, request: pb.FenceRequest, context: Context) -> pb.FenceResponse:
        if fill := self._fills.get(request.fill_id):
            fill.fenced = True
            if fill.write:
                await asyncio.wait([fill.write])
        is_ours = request.sender_id == self._end.identity.id
        return pb.FenceResponse(landed=is_ours and request.fill_id not in self._broken)

    def _count(self, fill: Outgoing) -> None:
        self._end.metrics.fill_sent(fill.size, fill.seconds)
        peer = fill.opening.receiver.id
        so_far = self.pairs.pop(peer, Pair())
        self.pairs[peer] = Pair(peer=peer, fills=so_far.fills + 1, bytes=so_far.bytes + fill.size)
        if len(self.pairs) > MOST_PAIRS:
            del self.pairs[next(iter(self.pairs))]

    async def _send_cached(self, fill: Outgoing) -> None:
        opening, media = fill.opening, Media.all_of(fill.opening.media)
        # Before the first wait, during which the weights may change.
        tokens = opening.token_ids[: self._scheduler.limits.max_length]
        hashes = self._paging.hashes([], tokens, opening.cache_salt, media, opening.adapter)
        await self._say(fill, accept=pb.Accept(sender=self._end.identity))
        fill.until, pages = await self._borrow(opening, hashes, media)
        try:
            while fill.page < fill.until:
                await self._push(fill, pages, ready=fill.until, cached=fill.until)
        finally:
            self._paging.take_back(list(pages.values()))
            self._engine.wake()

    async def _borrow(
        self, opening: pb.OpenFill, hashes: list[bytes], media: Sequence[Media]
    ) -> tuple[int, dict[Slot, Page]]:
        """The cached prefix, brought up from the lower tiers if the pool has room for that now."""
        paging, tiers = self._paging, self._engine.tiers
        reach = tiers.reach(hashes, media, opening.skip_storage) if tiers else 0

        def in_pool() -> tuple[int, dict[Slot, Page]]:
            return paging.cached(hashes, opening.first_page, media)

        until, pages = in_pool()
        async with contextlib.AsyncExitStack() as stack:
            if reach > until:
                await stack.enter_async_context(
                    self._loading.setdefault(hashes[until], asyncio.Lock())
                )
                until, pages = in_pool()  # The fill that had the lock may have brought it up.
            if reach > until:
                tokens = opening.token_ids[: reach * paging.page_size]
                scope = opening.cache_salt, opening.skip_storage, media, opening.adapter
                job = self._engine.submit(load_request(tokens, *scope))
                stack.callback(self._engine.abort, job)
                await self._load(job, opening.receiver.id)
                until, pages = in_pool()
            paging.lend(list(pages.values()))
            return until, pages

    async def _load(self, job: Job, receiver: str) -> None:
        await self._engine.turn()
        while job.seat is None and self._scheduler.awaits_copies:
            await self._engine.turn()
        if job.seat is None:  # To wait for room could be to wait for the receiver.
            self._end.metrics.loads_refused.inc()
            log.info("no room to bring up the pages that %s asks for", receiver)
        while job.fill_until is not None and not job.ended:
            await self._engine.turn()

    async def _send_computed(self, fill: Outgoing) -> None:
        opening, size = fill.opening, self._paging.page_size
        counts_wait = opening.HasField("waited_microseconds")
        asked = Request(
            list(opening.token_ids),
            opening.max_new_tokens,
            cache_salt=opening.cache_salt,
            adapter=opening.adapter,
            media=Media.all_of(opening.media),
            skip_storage=opening.skip_storage,
            priority=opening.priority,
            routing_key=opening.routing_key,
            peer_waited=opening.waited_microseconds / 1e6 if counts_wait else None,
        )
        request = make_request(asked, opening.receiver.address, opening.first_page)
        if not self._scheduler.has_room(request):
            await fill.context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too few free pages")
        failures: list[Outputs] = []
        job = self._engine.submit(request, sink=failures.append)
        try:
            await self._say(fill, accept=pb.Accept(sender=self._end.identity))
            said, progress = time.monotonic(), self._progress(job)
            fill.until = job.reusable_pages(size)
            while fill.page < fill.until:
                if job.ended:
                    raise ValueError(failures[-1].others[-1].failure)
                if fill.page < (ready := job.computed // size):
                    if ready == fill.until and (embedder := self._engine.embedder):
                        fill.tails = embedder.tails(request, size)
                    await self._push(fill, job.pages, ready, job.reuse.cached_tokens // size)
                elif progress != self._progress(job) and time.monotonic() > said + 0.1:
                    said, progress = time.monotonic(), self._progress(job)
                    await self._say(fill, offer=pb.Offer())
                else:
                    await self._engine.turn()
        finally:
            self._engine.abort(job)

    def _progress(self, job: Job) -> tuple[int, ...]:
        """Work for other jobs counts, since it moves this one up the queue."""
        embedded = self._engine.embedder.progress if self._engine.embedder else 0
        return self._scheduler.counts.steps, embedded, job.computed

    async def _push(
        self, fill: Outgoing, held: Mapping[Slot, Page], ready: int, cached: int
    ) -> None:
        """Pushes the next chunk before the page `ready`. Those before `cached` were found."""
        transport, receiver, retention = (
            self._end.transport,
            fill.opening.receiver,
            self._paging.retention,
        )
        page_bytes = len(retention.windows) * transport.block_bytes
        most = min(
            self._scheduler.limits.step_tokens // retention.page_size, CHUNK_BYTES // page_bytes
        )
        count = min(ready - fill.page, max(most, 1))
        pages = [held[slot] for slot in retention.slots(fill.page, fill.page + count, fill.until)]
        found = min(max(cached - fill.page, 0), count)

        def give_back() -> None:
            self._paging.take_back(pages)
            self._engine.wake()

        def written(write: asyncio.Task[bytes]) -> None:
            if write.cancelled() or write.exception():
                self._broken.append(fill.opening.fill_id)
            give_back()

        self._paging.lend(pages)
        try:
            await self._say(fill, offer=pb.Offer(pages=count, cached_pages=found, until=fill.until))
            targets = (await self._read(fill.context)).targets.blocks
            if fill.fenced:
                await fill.context.abort(grpc.StatusCode.ABORTED, "the fill was fenced off")
        except BaseException:
            give_back()
            raise

        # The write outlives this call if the receiver leaves, and keeps its pages until it ends.
        started = time.perf_counter()
        fill.write = asyncio.create_task(transport.push(receiver, blocks_of(pages), list(targets)))
        fill.write.add_done_callback(written)
        payload = await asyncio.shield(fill.write)
        way, size, seconds = (
            transport.way_to(receiver),
            len(pages) * transport.block_bytes,
            time.perf_counter() - started,
        )
        fill.seconds += seconds
        fill.size += size
        fill.page += count
        self._end.metrics.sent_bytes.labels(way).inc(size)
        transport.slow_links.observe(self._end.identity, receiver, way, size, seconds)
        tails = [media_pb.Media(**vars(each)) for each in fill.tails if fill.page == fill.until]
        await self._say(fill, pushed=pb.Pushed(payload=payload, tails=tails))

    async def _say(self, fill: Outgoing, **message: Any) -> None:
        await fill.context.write(pb.SenderMessage(**message))

    async def _read(self, context: Context) -> pb.ReceiverMessage:
        try:
            async with asyncio.timeout(self._end.timeout):
                message = await context.read()
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the receiver fell silent")
        if not isinstance(message, pb.ReceiverMessage):
            await context.abort(grpc.StatusCode.CANCELLED, "the receiver left")
        return message
