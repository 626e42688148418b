"""Decides what each step computes.

There are no phases. A job has computed n of its m tokens, and a step spends a budget of tokens on
closing such gaps, which covers prompts, chunks and decoding alike. A step may be planned while
earlier ones are in flight; they are committed in order.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from baton.engine.job import Job, Sink
from baton.engine.paging import Claim, Paging
from baton.engine.plan import Limits, Plan, Result, Seating
from baton.engine.request import Outputs

Deliveries = dict[Sink | None, Outputs]


class Seats:
    """What changes at every step, by seat."""

    def __init__(self, count: int) -> None:
        column = partial(np.zeros, count, np.int64)
        self.planned = column()  # positions that are computed, or will be by the steps in flight
        self.known = column()  # tokens that exist, or will after those steps
        self.goal = column()  # positions to compute; 0 while the job must not run
        self.max_length = column()
        self.pages = column()
        self.mapped = column()  # pages that the runner has been told of
        self.flights = column()  # steps in flight that use the seat
        self.scores = np.zeros(count, bool)  # whether the prompt is scored
        self.quiet = np.zeros(count, bool)  # whether the job decodes, with only tokens to report

    def take(self, seat: int, job: Job) -> None:
        self.planned[seat], self.known[seat] = job.computed, len(job.tokens)
        self.goal[seat] = job.positions if job.fill_until is None else 0
        self.max_length[seat], self.scores[seat] = job.max_length, bool(job.unscored)
        self.pages[seat], self.mapped[seat], self.quiet[seat] = len(job.pages), 0, False


@dataclass
class Counts:
    steps: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    admitted_tokens: int = 0
    hit_tokens: int = 0
    preemptions: int = 0
    # Jobs summed over steps, and the times that a step ended inside a prompt.
    batched_jobs: int = 0
    split_prompts: int = 0


class Scheduler:
    def __init__(self, paging: Paging, limits: Limits, clock: Callable[[], float]) -> None:
        self.paging, self.limits, self._clock = paging, limits, clock
        self.counts = Counts()
        self.on_queued: Callable[[float], None] = lambda seconds: None
        self.on_preempted: Callable[[], None] = lambda: None
        self.waiting: deque[Job] = deque()
        # By seat, oldest first. An ended job stays until no step in flight uses it.
        self.running: dict[int, Job] = {}
        self._seats = Seats(limits.seats)
        self._free_seats = list(reversed(range(limits.seats)))
        self._flights: deque[Plan] = deque()

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    @property
    def in_flight(self) -> int:
        """Steps that are planned and not yet committed."""
        return len(self._flights)

    def add(self, job: Job) -> None:
        if not 0 < len(job.tokens) <= job.positions or job.max_length > self.limits.max_length:
            raise ValueError(
                f"{len(job.tokens)} tokens that may grow to {job.max_length} do not fit "
                f"a worker whose maximum context length is {self.limits.max_length} tokens"
            )
        job.arrived = self._clock()
        self.waiting.append(job)

    def abort(self, job: Job) -> None:
        if job.ended:
            return
        job.ended = True
        if job.seat is None:
            self.waiting.remove(job)
        else:
            self._retire(job.seat)

    def admit(self) -> list[Job]:
        """Seats waiting jobs in order. Returns those that need a fill before they can run."""
        cache, passed, filling = self.paging.cache, [], []
        while self.waiting and self._free_seats:
            job = self.waiting[0]
            # A quarantine may last, so a job that needs its pages must not hold up the queue.
            usable = cache.capacity - self.paging.quarantined
            if self.paging.pages_for(len(job.tokens)) > usable or self.paging.awaits(job):
                passed.append(self.waiting.popleft())
                continue
            claim = self.paging.claim(job)
            # Leave each running job a page to grow into, or this one would soon be preempted.
            if claim.cost + (0 if job.request.for_peer else len(self.running)) > cache.available:
                break
            self._seat(self.waiting.popleft(), claim)
            if job.fill_until is not None:
                filling.append(job)
        self.waiting.extendleft(reversed(passed))
        return filling

    def _seat(self, job: Job, claim: Claim) -> None:
        self.paging.reserve(job, claim)
        if not job.admissions:
            job.reuse = replace(job.reuse, device_tokens=min(job.computed, len(job.request.prompt)))
            self.counts.admitted_tokens += len(job.tokens)
            self.counts.hit_tokens += job.computed
            self.on_queued(self._clock() - job.arrived)
        job.admissions += 1
        job.fill_until = self._fill_until(job) if job.admissions == 1 else None
        job.seat = self._free_seats.pop()
        self.running[job.seat] = job
        self._seats.take(job.seat, job)

    def _fill_until(self, job: Job) -> int | None:
        if (source := job.request.source) is None:
            return None
        pages = job.reusable_tokens // self.paging.page_size
        if source.cached_pages is not None:
            pages = min(pages, source.cached_pages)
        if job.computed and len(job.tokens) - job.computed < source.min_tokens:
            return None
        return pages if pages * self.paging.page_size > job.computed else None

    def end_fill(self, job: Job, spoiled: bool) -> None:
        """The job computes what did not arrive; in other pages, if a late write may spoil these."""
        job.fill_until = None
        if job.ended:
            return
        assert job.seat is not None
        if spoiled:
            self.waiting.appendleft(self._unseat(job.seat))
        else:
            self._seats.planned[job.seat] = job.computed
            self._seats.goal[job.seat] = job.positions

    def plan(self) -> Plan | None:
        while True:
            seats, counts = self._spend_budget()
            if not len(seats):
                return None
            room = self._seats.pages[seats] * self.paging.page_size
            short = seats[self._seats.planned[seats] + counts > room]
            if len(short) <= self.paging.cache.available:
                break
            if self._flights:  # They may free pages, and a victim's are in use until they end.
                return None
            self._preempt()
            self.on_preempted()
        for seat, page in zip(short.tolist(), self.paging.cache.allocate(len(short)), strict=True):
            self.running[seat].pages.append(page)
        self._seats.pages[short] += 1
        return self._launch(seats, counts)

    def _spend_budget(self) -> tuple[np.ndarray, np.ndarray]:
        """Single tokens go first, so that a long prompt holds up no stream; then oldest first."""
        seats, state = np.fromiter(self.running, np.int64, len(self.running)), self._seats
        wanted = np.maximum(np.minimum(state.known, state.goal) - state.planned, 0)[seats]
        order = (wanted > 1).argsort(kind="stable")
        seats, wanted = seats[order], wanted[order]
        counts = np.minimum(self.limits.step_tokens - (wanted.cumsum() - wanted), wanted)
        if not self.limits.chunked:
            first_prompt = (wanted > 1).cumsum() == 1
            counts = np.where((counts == wanted) | first_prompt, wanted, 0)
        return seats[counts > 0], counts[counts > 0]

    def _preempt(self) -> None:
        """The youngest job goes back to the queue. Its whole pages stay cached while they can."""
        seat = next(
            seat
            for seat, job in reversed(self.running.items())
            if job.fill_until is None and not job.request.for_peer
        )
        job = self._unseat(seat)
        job.reuse = replace(job.reuse, preemptions=job.reuse.preemptions + 1)
        self.counts.preemptions += 1
        self.waiting.appendleft(job)

    def _launch(self, seats: np.ndarray, counts: np.ndarray) -> Plan:
        state = self._seats
        starts, known = state.planned[seats], state.known[seats]
        ends = starts + counts
        draws = (ends == known) & (ends < state.max_length[seats])

        seatings, mappings, scored = [], [], {}
        grown = seats[state.mapped[seats] < state.pages[seats]]
        for seat, mapped in zip(grown.tolist(), state.mapped[grown].tolist(), strict=True):
            job = self.running[seat]
            if not mapped:
                seatings.append(Seating(seat, job.request, job.tokens.copy()))
            for number in range(mapped, len(job.pages)):
                mappings.append((seat, number, *job.pages[number].blocks))
        for index in state.scores[seats].nonzero()[0].tolist():
            unscored = self.running[seats[index]].unscored
            if span := range(max(unscored.start, starts[index]), min(unscored.stop, ends[index])):
                scored[index] = span

        state.planned[seats], state.known[seats] = ends, known + draws
        state.mapped[grown] = state.pages[grown]
        state.flights[seats] += 1
        self.counts.split_prompts += int(np.count_nonzero(ends < known))
        self._flights.append(Plan(seatings, mappings, seats, starts, ends, draws, scored))
        return self._flights[-1]

    def commit(self, result: Result) -> Deliveries:
        """Takes the result of the oldest step in flight."""
        plan, state, size = self._flights.popleft(), self._seats, self.paging.page_size
        state.flights[plan.seats] -= 1
        self.counts.steps += 1
        self.counts.batched_jobs += len(plan.seats)
        self.counts.computed_tokens += int((plan.ends - plan.starts).sum())

        # Most jobs only get one more token, and they are most of what a large step costs in Python.
        quiet = (
            plan.draws & state.quiet[plan.seats] & (plan.ends + 1 < state.max_length[plan.seats])
        )
        for index in (quiet & (plan.ends % size == 0)).nonzero()[0].tolist():
            self.paging.confirm(self.running[int(plan.seats[index])], int(plan.ends[index]))
        deliveries: Deliveries = defaultdict(Outputs)
        seats, ends, tokens = (c[quiet].tolist() for c in (plan.seats, plan.ends, result.tokens))
        others, sink, outputs = (~quiet).nonzero()[0].tolist(), None, deliveries[None]
        for job, end, token in zip(map(self.running.__getitem__, seats), ends, tokens, strict=True):
            if token in job.stops:
                others.append(int((plan.seats == job.seat).argmax()))
                continue
            if job.sink is not sink:
                sink, outputs = job.sink, deliveries[job.sink]
            job.computed = end
            job.tokens.append(token)
            outputs.keys.append(job.key)
            outputs.tokens.append(token)
        self.counts.generated_tokens += len(plan.seats) - len(others)
        for index in others:
            self._advance(plan, result, index, deliveries)
        return deliveries

    def _advance(self, plan: Plan, result: Result, index: int, deliveries: Deliveries) -> None:
        seat = int(plan.seats[index])
        job, token = self.running[seat], int(result.tokens[index]) if plan.draws[index] else None
        # A step that was planned past a job's end computed a token that nobody confirmed.
        self.paging.confirm(job, min(int(plan.ends[index]), len(job.tokens)))
        scores = result.scores.get(index), result.prompt_scores.get(index, [])
        if not job.ended and (output := job.advance(token, *scores)):
            self.counts.generated_tokens += len(output.tokens)
            deliveries[job.sink].others.append(output)
            self._seats.quiet[seat] = not job.request.logprobs
        if job.ended:
            self._retire(seat)

    def _retire(self, seat: int) -> None:
        self._seats.goal[seat], self._seats.quiet[seat] = 0, False
        if not self._seats.flights[seat]:
            self._unseat(seat)
        if self.idle:
            self.paging.check_idle()

    def _unseat(self, seat: int) -> Job:
        job = self.running.pop(seat)
        self.paging.release(job)
        self._free_seats.append(seat)
        job.seat = None
        return job
