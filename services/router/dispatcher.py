"""The life of a request, whichever door it came by: checked, encoded, placed, and ended."""

import contextlib
import itertools
import logging
import random
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace

from baton.cluster.tracing import PARENT, TRACING
from baton.config.logs import REQUEST_ID
from baton.config.settings import Settings
from baton.media import Media
from baton.protos.decode_pb2 import Source
from baton.services.router.admission import Admission, Admitted
from baton.services.router.call import Call
from baton.services.router.compiling import Compiling
from baton.services.router.continuing import Continuing
from baton.services.router.crashes import CrashDumps
from baton.services.router.decoding import Decoders, Decoding, Task
from baton.services.router.errors import RequestError
from baton.services.router.failover import Failover
from baton.services.router.fleet.decode import DecodeLink
from baton.services.router.fleet.roster import Roster
from baton.services.router.fleet.tokenizer import Vocabulary, in_turns
from baton.services.router.generation import Generation
from baton.services.router.guiding import write_compile
from baton.services.router.metrics import RouterMetrics
from baton.services.router.overload import Overload
from baton.services.router.placement.board import Booking, Want
from baton.services.router.request import Request
from baton.services.router.request_log import RequestLog
from baton.services.router.routed import RoutedExperts
from baton.services.router.sessions import Sessions, Visit
from baton.services.router.spans import trace_answer
from baton.services.router.submission import derive_seed, rank, write_submit
from baton.services.router.tokenizing import Tokenizing

log = logging.getLogger(__name__)

DOES_NOT_GENERATE = "this model does not generate; use /v1/embeddings, /v1/classify or /v1/rerank"


class Dispatcher:
    def __init__(self, settings: Settings, roster: Roster, clock: Callable[[], float]) -> None:
        self.settings, self.roster, self._clock = settings, roster, clock
        self.metrics, self.request_log = RouterMetrics(settings, roster), RequestLog(settings)
        self.tokenizing = Tokenizing(settings, roster.tokenizer_post, self.metrics)
        self.compiling = Compiling(self.tokenizing, roster)
        self.sessions = Sessions(settings, self.metrics, clock)
        self.crashes, roster.on_crash = CrashDumps(settings), self.dump_requests
        self._overload = Overload(settings, self.metrics)
        decodes = Failover(roster.decode_post, "decode", self.metrics)
        self._decoders = Decoders(
            decodes, self.place, roster.page_hashes, roster.served, roster.replicas
        )
        self._watchers = Failover(roster.tokenizer_post, "tokenizer", self.metrics)
        roster.watchers += [self.compiling.teach, decodes.review, self._watchers.review]
        # Unfinished answers, by their request's id, and their number.
        self.running: dict[str, set[Generation]] = {}
        self.unfinished = 0
        self.last_output = 0.0
        self._seeds = random.Random(settings.random_seed)
        self._has_ignored_priority = False

    @contextlib.asynccontextmanager
    async def call(self, requests: Sequence[Request]) -> AsyncIterator[Call]:
        """Either all requests start or none does. Leaving the block aborts what still runs.

        The requests have one place in a session, if any.
        """
        if self.roster.pools:
            raise RequestError(None, DOES_NOT_GENERATE)
        admission = Admission(self.settings, self.roster.standard, self.roster.max_length)
        call, visit = self._register(requests, admission)
        try:
            with self._traced(call), self._overload.deadlines(call):
                async with self._overload.in_time():
                    admitted = await in_turns(
                        self._admit(admission, first, visit) for first, *_ in call.by_prompt
                    )
                if self.roster.decode_post.given_up:
                    raise self.roster.decode_post.vacancy
                prompts = list(zip(call.by_prompt, admitted, strict=True))
                if visit:
                    self.sessions.reserve(visit, prompts)
                for generations, prompt in prompts:
                    self._start(generations, prompt)
                yield call
        finally:
            for generation in call.generations:
                generation.fail("the client left", status=None)

    def aborted(self, request: Request) -> Call:
        """The answers to one that was aborted before it could be made."""
        admission = Admission(self.settings, self.roster.standard, self.roster.max_length)
        call, _ = self._register([request], admission)
        for generation in call.generations:
            generation.abort("aborted on request")
        return call

    async def _admit(
        self, admission: Admission, first: Generation, visit: Visit | None
    ) -> Admitted:
        prompt, most = first.request.prompt, self.roster.max_length
        ends = list(self.roster.standard.model.eos_token_ids)
        media: tuple[Media, ...] = ()
        if images := first.request.all_images:
            ids, media = await self.tokenizing.encode_images(prompt, images, most)
        elif visit and visit.history:
            bos, all_ends = self._vocabulary.bos_id, {*ends, *self._vocabulary.end_ids}
            ids = await Continuing(self.tokenizing, most, bos, all_ends).encode(
                visit.history, prompt
            )
        else:
            ids = first.request.encoded or await self.tokenizing.encode(prompt, most)
        admitted = admission.admit(first.request, first.sampling, ids, media)
        if not (asked := write_compile(first.request, first.sampling, admitted.prompt_ids, ends)):
            return admitted
        guidance = await self.compiling.compile(asked)
        if loose := guidance.loose_tools[:]:
            self.metrics.loose_tools.inc(len(loose))
            log.info("%r: no grammar can hold the arguments of %r", first.rid, loose)
        return replace(admitted, guidance=guidance)

    @property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary.NONE if self.settings.skip_tokenizer_init else self.roster.vocabulary

    @contextlib.contextmanager
    def _traced(self, call: Call) -> Iterator[None]:
        if call.is_probe:
            yield
            return
        first = call.generations[0].request
        # It stays, for the access log's line.
        REQUEST_ID.set(first.rid)
        parent, about = first.trace_parent or PARENT.get(), {"baton.rid": first.rid}
        with TRACING.within("request", parent, about):
            try:
                yield
            finally:
                for generation in call.generations if PARENT.get() else ():
                    trace_answer(generation, self._clock())

    def require_room(self, answers: int = 1) -> None:
        self._overload.check_room(self.unfinished, answers, self.roster.takers)

    @contextlib.asynccontextmanager
    async def chore(self, answers: int = 1) -> AsyncIterator[Callable[[], None]]:
        """Other work for a client counts as answers, for the queue's cap and the deadlines."""
        self.require_room(answers)
        self.unfinished += answers
        try:
            async with self._overload.in_time(answers) as has_begun:
                yield has_begun
        finally:
            self.unfinished -= answers

    def abort(self, rid_prefix: str) -> None:
        for generation in list(itertools.chain(*self.running.values())):
            if generation.rid.startswith(rid_prefix):
                generation.abort("aborted on request")

    def fail_all(self, message: str) -> None:
        for generation in list(itertools.chain(*self.running.values())):
            generation.fail(message)

    def dump_requests(self, service: str, reason: str) -> None:
        self.crashes.dump(service, reason, itertools.chain(*self.running.values()))

    def _register(
        self, requests: Sequence[Request], admission: Admission
    ) -> tuple[Call, Visit | None]:
        call, rids = Call(), set()
        for request in requests:
            if request.rid in self.running or request.rid in rids:
                raise RequestError("rid", f"a request with the id {request.rid!r} is running")
            rids.add(request.rid)
            self.roster.replicas.check("routed_dp_rank", request.replica)
            sampling, first = admission.sampling(request), len(call.generations)
            adapter = self.roster.served.digest_of(request.adapter)
            # Here, since prompts come back from the tokenizer in any order.
            if (seed := sampling.sampling_seed) is None:
                seed = self._seeds.getrandbits(63)
            for choice in range(sampling.n):
                rid = f"{request.rid}_{choice}" if sampling.n > 1 else request.rid
                generation = Generation(request, sampling, rid, first + choice, call.deliver, self)
                generation.seed = derive_seed(seed, choice)
                generation.adapter, generation.weight_version = adapter, self.roster.served.version
                generation.timeline.started = self._clock()
                call.generations.append(generation)
            call.by_prompt.append(call.generations[first:])
        if not call.is_probe:
            self.require_room(len(call.generations))
        turn = requests[0].turn
        visit = self.sessions.begin(turn, call.generations) if turn else None
        self.running |= {group[0].request.rid: set(group) for group in call.by_prompt}
        self.unfinished += len(call.generations)
        return call, visit

    def _start(self, generations: list[Generation], admitted: Admitted) -> None:
        request, sampling = generations[0].request, generations[0].sampling
        ids = admitted.prompt_ids
        model, vocabulary = self.roster.standard.model, self._vocabulary
        template = write_submit(request, sampling, admitted, model, vocabulary.end_ids)
        template.priority, template.trace_parent = self.rank(request.priority), PARENT.get()
        template.adapter = adapter = generations[0].adapter
        hashes = self.roster.page_hashes(ids[:-1], request.cache_salt, (), admitted.media, adapter)
        want = Want(hashes, len(ids), admitted.max_new_tokens, template.routing_key, (), adapter)
        media = tuple(replace(each, tensors=b"") for each in admitted.media)
        task = Task(template, want, media, request.replica)
        self.request_log.received(request, sampling, admitted)
        for generation in generations:
            if not generation.answer.finish:  # It may be aborted while its prompt is encoded.
                generation.timeline.encoded = self._clock()
                if request.routed_experts:
                    generation.routed = RoutedExperts(self.roster.standard.routed_values, len(ids))
                decoding = Decoding(self._decoders, task, generation)
                generation.start(ids, decoding, vocabulary, self._watchers)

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
        """There must be a decode worker, and the caller must end the booking."""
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
        if not generation.last_token:
            generation.timeline.first_token = self.last_output
        generation.last_token = self.last_output

    def paused(self, generation: Generation) -> None:
        self.metrics.pauses.inc()

    def finished(self, generation: Generation) -> None:
        generation.timeline.ended = self._clock()
        unfinished = self.running[generation.request.rid]
        unfinished.remove(generation)
        self.unfinished -= 1
        if not unfinished:
            del self.running[generation.request.rid]
        self.sessions.finished(generation)
        if generation.prompt_ids:
            self.metrics.finished(generation)
            self.request_log.finished(generation)
            self.crashes.finished(generation)
