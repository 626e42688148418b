"""The life of a request, whichever door it came by: checked, encoded, placed, and ended."""

import asyncio
import contextlib
import itertools
import logging
import random
from collections.abc import AsyncIterator, Callable, Sequence

from baton.config.settings import Settings
from baton.protos.decode_pb2 import Source, Submit
from baton.services.router.admission import Admission, Admitted
from baton.services.router.errors import RequestError, unavailable
from baton.services.router.fleet.decode import DecodeLink
from baton.services.router.fleet.roster import Roster
from baton.services.router.fleet.tokenizer import TokenizerLink, in_turns
from baton.services.router.generation import Generation, Route
from baton.services.router.metrics import RouterMetrics
from baton.services.router.placement.board import Booking, Want
from baton.services.router.request import Chunk, Prompt, Request
from baton.services.router.request_log import RequestLog
from baton.services.router.submission import derive_seed, rank, write_submit

log = logging.getLogger(__name__)

# Says whether it has dealt with the chunk. It runs amid all other requests, so it must not raise.
Shortcut = Callable[[Chunk], bool]


class Call:
    """The answers to one client call. Those of one prompt are adjacent."""

    def __init__(self) -> None:
        self.by_prompt: list[list[Generation]] = []
        self.generations: list[Generation] = []
        self._queue: asyncio.Queue[Chunk] = asyncio.Queue()
        self._shortcut: Shortcut | None = None

    def deliver(self, chunk: Chunk) -> None:
        if chunk.finish or not self._shortcut or not self._shortcut(chunk):
            self._shortcut = None  # Until the reader has caught up, to keep the order.
            self._queue.put_nowait(chunk)

    async def chunks(self, shortcut: Shortcut | None = None) -> AsyncIterator[Chunk]:
        """Raises RequestError if an answer fails.

        While the reader waits, each chunk but an answer's last is first offered to the shortcut.
        Waking a task for every token would cost more than all else that is done for it.
        """
        unfinished = len(self.generations)
        while unfinished:
            self._shortcut = shortcut if self._queue.empty() else None
            try:
                chunk = await self._queue.get()
            finally:
                self._shortcut = None
            if chunk.finish:
                unfinished -= 1
                if chunk.finish.status:
                    raise RequestError(None, chunk.finish.message, chunk.finish.status)
            yield chunk

    async def wait(self) -> None:
        async for _ in self.chunks():
            pass


class Dispatcher:
    def __init__(self, settings: Settings, roster: Roster, clock: Callable[[], float]) -> None:
        self.settings, self.roster, self._clock = settings, roster, clock
        self.metrics, self._log = RouterMetrics(roster), RequestLog(settings)
        # Unfinished answers, by their request's id.
        self.running: dict[str, set[Generation]] = {}
        self.last_output = 0.0
        self._seeds = random.Random(settings.random_seed)
        self._attempts = itertools.count(1)
        self._has_ignored_priority = False

    @contextlib.asynccontextmanager
    async def call(self, requests: Sequence[Request]) -> AsyncIterator[Call]:
        """Either all requests start or none does. Leaving the block aborts what still runs."""
        length = self.roster.max_length
        admission = Admission(self.settings, self.roster.standard.model, length)
        call = self._register(requests, admission)
        try:
            prompts = await in_turns(self.encode(request.prompt, length) for request in requests)
            admitted = [
                admission.admit(first.request, first.sampling, ids)
                for (first, *_), ids in zip(call.by_prompt, prompts, strict=True)
            ]
            for generations, prompt in zip(call.by_prompt, admitted, strict=True):
                self._start(generations, prompt)
            yield call
        finally:
            for generation in call.generations:
                generation.fail("the client left", status=None)

    def tokenizer(self, field: str) -> TokenizerLink:
        if self.settings.skip_tokenizer_init:
            raise RequestError(field, "a server with --skip-tokenizer-init takes only token ids")
        return self.roster.tokenizer()

    async def encode(self, prompt: Prompt, most: int, add_special_tokens: bool = True) -> list[int]:
        """A text with far more than `most` tokens is encoded only until that is certain."""
        if isinstance(prompt, list):
            return prompt
        tokenizer = self.tokenizer("text" if isinstance(prompt, str) else "messages")
        return await tokenizer.encode(prompt, most, add_special_tokens)

    def abort(self, rid_prefix: str) -> None:
        for generation in list(itertools.chain(*self.running.values())):
            if generation.rid.startswith(rid_prefix):
                generation.abort("aborted on request")

    def fail_all(self, message: str) -> None:
        for generation in list(itertools.chain(*self.running.values())):
            generation.fail(message)

    def _register(self, requests: Sequence[Request], admission: Admission) -> Call:
        call, rids = Call(), set()
        for request in requests:
            if request.rid in self.running or request.rid in rids:
                raise RequestError("rid", f"a request with the id {request.rid!r} is running")
            rids.add(request.rid)
            sampling, first = admission.sampling(request), len(call.generations)
            for choice in range(sampling.n):
                rid = f"{request.rid}_{choice}" if sampling.n > 1 else request.rid
                generation = Generation(request, sampling, rid, first + choice, call.deliver, self)
                generation.started = self._clock()
                call.generations.append(generation)
            call.by_prompt.append(call.generations[first:])
        self.running |= {group[0].request.rid: set(group) for group in call.by_prompt}
        return call

    def _start(self, generations: list[Generation], admitted: Admitted) -> None:
        request, sampling = generations[0].request, generations[0].sampling
        tokenizer = None if self.settings.skip_tokenizer_init else self.roster.tokenizer()
        ends = tokenizer.vocabulary.eos_token_ids if tokenizer else ()
        template = write_submit(request, sampling, admitted, self.roster.standard.model, ends)
        template.priority = self.rank(request.priority)
        hashes = self.roster.page_hashes(admitted.prompt_ids[:-1], request.cache_salt)
        want = Want(hashes, len(admitted.prompt_ids), admitted.max_new_tokens, template.routing_key)
        seed = (
            self._seeds.getrandbits(63)
            if sampling.sampling_seed is None
            else sampling.sampling_seed
        )
        self._log.received(request, sampling, admitted)
        for choice, generation in enumerate(generations):
            if generation.answer.finish:  # Aborted while its prompt was encoded.
                continue
            decode, sources, booking = self.place(want)
            submit = Submit(attempt=next(self._attempts), sources=sources)
            submit.MergeFrom(template)
            submit.skip_storage = booking.skip_storage
            submit.sampling.sampling_seed = derive_seed(seed, choice)
            generation.start(admitted, submit, Route(decode, tokenizer, booking))

    def rank(self, priority: int | None) -> int:
        if self.settings.has_priorities:
            return rank(priority, self.settings.schedule_low_priority_values_first)
        if priority:
            self.metrics.priorities_ignored.inc()
            if not self._has_ignored_priority:
                log.warning("priorities are ignored without --enable-priority-scheduling")
            self._has_ignored_priority = True
        return 0

    def place(self, want: Want) -> tuple[DecodeLink, list[Source], Booking]:
        """The caller must end the booking."""
        if not self.roster.decodes:
            raise unavailable("no decode worker is running")
        booking, links = self.roster.board.place(want), self.roster.workers
        if booking.handoff_skipped:
            self.metrics.handoffs_skipped.labels(booking.handoff_skipped).inc()
        if booking.skip_storage:
            self.metrics.storage_skipped.inc()
        sources = [
            Source(
                address=links[worker].address,
                min_tokens=least,
                cached_pages=pages,
                skip_storage=skip,
            )
            for worker, least, pages, skip in booking.sources
        ]
        decode = links[booking.decode]
        assert isinstance(decode, DecodeLink)
        return decode, sources, booking

    def progressed(self, generation: Generation, tokens: int) -> None:
        self.last_output = self._clock()
        self.metrics.progressed(generation, tokens, self.last_output)
        generation.last_token = self.last_output

    def finished(self, generation: Generation) -> None:
        generation.ended = self._clock()
        unfinished = self.running[generation.request.rid]
        unfinished.remove(generation)
        if not unfinished:
            del self.running[generation.request.rid]
        if generation.route:
            self.metrics.finished(generation)
            self._log.finished(generation)
