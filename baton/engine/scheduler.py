"""Decides which jobs have seats, and takes in their steps' results.

A step may be planned while earlier ones are in flight; they are committed in order.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from baton.engine.books import Counts, Seats
from baton.engine.drafts.proposer import Proposer
from baton.engine.job import Job, Sink
from baton.engine.pace import Paces
from baton.engine.paging import Claim, Paging
from baton.engine.plan import Limits, Masks, Plan, Result
from baton.engine.planner import Planner
from baton.engine.queue import FIRST_COME, Order, Queue
from baton.engine.request import Outputs, Request
from baton.media import check_media

Deliveries = dict[Sink | None, Outputs]


class Scheduler:
    def __init__(
        self, paging: Paging, limits: Limits, clock: Callable[[], float], order: Order = FIRST_COME
    ) -> None:
        self.paging, self.limits, self._clock = paging, limits, clock
        self.counts, self.paces = Counts(), Paces(clock)
        self.on_queued: Callable[[float], None] = lambda seconds: None
        # Once for a job: its first step is planned, or it ends with a seat and without a step.
        self.on_begun: Callable[[Job], None] = lambda job: None
        self.on_preempted: Callable[[], None] = lambda: None
        # Frees lent pages beside which a job could never fit.
        self.make_way: Callable[[Claim], None] = lambda claim: None
        # Whether a lower tier may have the page with this hash.
        self.may_load: Callable[[bytes], bool] = lambda page_hash: False
        # Whether taking this many pages should wait for copies of those that it would evict.
        self.is_saving: Callable[[int], bool] = lambda pages: False
        # Whether the queue is held up by nothing but those copies.
        self.awaits_copies = False
        # A job gets a seat only while all of these hold. Others may pass it meanwhile.
        self.conditions: list[Callable[[Job], bool]] = []
        self.waiting = Queue(order, paging, clock)
        # By seat, oldest first. An ended job stays until no step in flight uses it.
        self.running: dict[int, Job] = {}
        self._seats = Seats(limits.seats)
        self._free_seats = list(reversed(range(limits.seats)))
        self._flights: deque[Plan] = deque()
        self._step_began = 0.0
        self._steps = Planner(paging, limits, self._seats, self.running, clock)
        self._proposer = Proposer(limits, self._seats, self.running, clock)
        # Jobs that go back to the queue as soon as no step in flight uses them.
        self._displaced: list[Job] = []

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    @property
    def in_flight(self) -> int:
        """Steps that are planned and not yet committed."""
        return len(self._flights)

    def load(self) -> dict[str, Any]:
        """Fields of Status in protos/member.proto."""
        jobs, cache = [*self.running.values(), *self.waiting], self.paging.cache
        return {
            "used_tokens": self.paging.tokens_in(cache.capacity - cache.available),
            "evictable_tokens": self.paging.tokens_in(cache.evictable),
            "filling": sum(job.fill_until is not None for job in self.running.values()),
            "retracted": sum(job.reuse.preemptions > 0 for job in self.waiting),
            "running": len(self.running),
            "waiting": len(self.waiting),
            "backlog_tokens": sum(job.backlog for job in jobs),
            "request_tokens": sum(len(job.tokens) for job in jobs),
        }

    def has_room(self, request: Request) -> bool:
        """Whether the pool can take it after those that wait, if no job lets go of a page."""
        jobs = [*self.waiting, Job(request, 0, None)]
        return sum(self.paging.claim(job).cost for job in jobs) <= self.paging.cache.available

    def add(self, job: Job) -> None:
        if not 0 < len(job.tokens) <= job.positions or job.max_length > self.limits.max_length:
            raise ValueError(
                f"{len(job.tokens)} tokens that may grow to {job.max_length} do not fit "
                f"a worker whose maximum context length is {self.limits.max_length} tokens"
            )
        check_media(job.request.media, len(job.request.prompt), self.limits.span)
        job.arrived = self._clock()
        self.waiting.add(job)

    def abort(self, job: Job) -> None:
        if job.ended:
            return
        job.ended = True
        if job.seat is None:
            self.waiting.remove(job)
        else:
            self._begin(job)
            self._retire(job.seat)

    def admit(self) -> list[Job]:
        """Seats waiting jobs in order. Returns those that need a fill before they can run."""
        if self._displaced:
            self._send_back_displaced()
        order, paging, self.awaits_copies = self.waiting.order, self.paging, False
        first = next(iter(self.waiting), None)
        if not first or not (self._free_seats or order.priorities or first.alone):
            return []
        # Those that wait for pages take no steps, and so must hold up nobody.
        prompts = (
            [j for j in self.running.values() if j.goal and j.backlog] if order.reorders else []
        )
        # Seated prompts of one priority are computed oldest first. So where the queue has an order
        # of its own, jobs stay in it while those have work for the steps in flight, and the next.
        most = (self.limits.steps_in_flight + 1) * self.limits.step_tokens
        seated, overdue_waits = [], False
        for job in self.waiting.in_order(self.running.values()):
            is_overdue, priority = job is self.waiting.overdue, job.request.priority
            ahead = sum(j.backlog for j in prompts if j.request.priority >= priority)
            if ahead >= most and job.request.computes and not (is_overdue or job.alone):
                break
            if not paging.could_hold(job) or job.awaits_guide or paging.awaits(job):
                continue
            if not all(holds(job) for holds in self.conditions):
                continue
            self.make_way(claim := paging.claim(job))
            # Leave each running job a page to grow into, or this one would soon be preempted.
            growth = (
                0 if job.request.pages_only else len(self.running) * len(paging.retention.windows)
            )
            lacking = claim.cost + growth - paging.cache.available
            fits = lacking <= 0 and bool(self._free_seats)
            if not fits and self._displace_for(job, lacking) and not is_overdue:
                self.waiting.defer_overdue()
            if not fits and is_overdue:  # The next may not pass it, but may displace others.
                overdue_waits = True
            elif not fits or (overdue_waits and not job.alone):
                break
            elif self.is_saving(claim.new):
                self.awaits_copies = True
                break
            else:
                self.waiting.count_seat(job)
                self._seat(job, claim)
                seated.append(job)
                prompts += [job] if order.reorders and job.goal else []
        for job in seated:
            self.waiting.remove(job)
        return [job for job in seated if job.fill_until is not None]

    def _displace_for(self, job: Job, lacking: int) -> bool:
        """Picks the least urgent jobs that free a seat and the lacking pages, if there are any."""
        chosen = []
        for victim in self._victims_of(job):
            chosen.append(victim)
            lacking -= 1 + sum(page.holders == 1 for page in victim.pages.values())
            if lacking <= 0:
                self._displace(chosen)
                return True
        return False

    def displace(self, holders: list[Job], job: Job) -> None:
        """Sends back all that hold something which the job needs, if it may displace them all."""
        if holders and set(holders) <= set(self._victims_of(job)):
            self._displace(holders)

    def _victims_of(self, job: Job) -> Iterator[Job]:
        order = self.waiting.order
        if self._displaced or not (order.priorities or job.alone) or not job.request.computes:
            return
        for victim in self._victims():
            gap = job.request.priority - victim.request.priority
            if victim.alone or (not job.alone and (victim.aged or gap <= order.preemption_gap)):
                return
            yield victim

    def _displace(self, victims: list[Job]) -> None:
        self._displaced = victims
        self._seats.goal[np.array([victim.seat for victim in victims])] = 0
        self.on_preempted()

    def _send_back_displaced(self) -> None:
        for job in list(self._displaced):
            if job.ended or job.seat is None:
                self._displaced.remove(job)
            elif not self._seats.flights[job.seat]:
                self._displaced.remove(job)
                self.preempt(job)
                self.counts.displacements += 1

    def _seat(self, job: Job, claim: Claim) -> None:
        self.paging.reserve(job, claim)
        if not job.admissions:
            self.counts.hit_tokens += job.computed
        if not job.has_begun:
            job.count_wait(self._clock())
        job.admissions += 1
        job.credit("device", job.computed)
        job.fill_until = self._fill_until(job)
        job.seat = self._free_seats.pop()
        self.running[job.seat] = job
        self._seats.take(job.seat, job)
        self._steps.start(job)
        self._proposer.seat(job.seat)
        patience = 0 if job.aged else self.waiting.order.ageing_seconds
        self._seats.overdue_at[job.seat] = self._clock() + patience

    def _begin(self, job: Job) -> None:
        if not job.has_begun:
            job.has_begun = True
            job.count_wait(self._clock(), filling=job.fill_until is not None)
            self.on_queued(job.waits.queue_seconds)
            self.on_begun(job)

    def _fill_until(self, job: Job) -> int | None:
        size = self.paging.page_size
        first, pages = job.computed // size, job.reusable_pages(size)
        below = first < min(pages, len(job.hashes)) and self.may_load(job.hashes[first])
        asks = any(job.wants(source, size) for source in job.request.sources)
        return pages if below or asks or job.unread_media else None

    def end_fill(self, job: Job, spoiled: bool) -> None:
        """The job computes what did not arrive; in other pages, if a late write may spoil these."""
        job.fill_until = None
        if job.ended:
            return
        assert job.seat is not None
        if not job.has_begun:
            job.count_wait(self._clock(), filling=True)
        if spoiled:
            self.waiting.add(self._unseat(job.seat))
        else:
            self._steps.start(job)

    def plan(self) -> Plan | None:
        if self._flights and self._flights[-1].drafts:
            return None
        while True:
            seats, counts = self._steps.spend_budget(self.waiting.order.priorities)
            if not len(seats):
                return None
            if (drafts := self._proposer.propose(seats, counts)) and self._flights:
                return None
            plan = self._steps.plan(seats, counts, drafts) if drafts else None
            if not plan:
                seats, counts = self._steps.micro_batch(seats, counts)
            if plan := plan or self._steps.plan(seats, counts):
                break
            if self._flights:  # They may free pages, and a victim's are in use until they end.
                return None
            # One that only makes pages is short of them only for its windows.
            able = (j for j in reversed(self.running.values()) if j.seat in seats)
            self.preempt(next(chain(self._victims(), able)))
            self.on_preempted()
        for seating in plan.seatings:
            self._begin(self.running[seating.seat])
        self.counts.split_prompts += int(
            np.count_nonzero(plan.ends + plan.draws < self._seats.known[seats])
        )
        if not self._flights:
            self._step_began = self._clock()
        self._flights.append(plan)
        return plan

    def _victims(self) -> list[Job]:
        """The lowest priority first, and within it the youngest. Aged jobs come last."""
        jobs = reversed(self.running.values())
        able = (
            j for j in jobs if j.fill_until is None and not j.request.pages_only and not j.ended
        )
        return sorted(able, key=lambda job: (job.aged, job.request.priority))

    def preempt(self, job: Job) -> None:
        """It goes back to the queue. Its whole pages stay cached while they can."""
        assert job.seat is not None
        self._unseat(job.seat)
        job.reuse = replace(job.reuse, preemptions=job.reuse.preemptions + 1)
        self.counts.preemptions += 1
        self.waiting.add(job)

    def change_weights(self, digest: str) -> None:
        """No page of the earlier weights can be found from now on."""
        self.paging.hasher.weights = digest
        for job in (*self.running.values(), *self.waiting):
            job.hashes, job.awaited, job.is_stale = [], None, job.seat is not None

    def unmasked(self) -> tuple[Future[Masks], list[Job]] | None:
        """The masks that the oldest step in flight waits for, and the jobs that need them."""
        if not self._flights or not (masks := (plan := self._flights[0]).masks) or masks.done():
            return None
        wanted = self._seats.guided[plan.seats] & plan.draws
        jobs = map(self.running.__getitem__, plan.seats[wanted].tolist())
        draws = zip(jobs, plan.ends[wanted].tolist(), strict=True)
        return masks, [job for job, end in draws if end == len(job.tokens) and not job.ended]

    def commit(self, result: Result) -> Deliveries:
        """Takes the result of the oldest step in flight."""
        plan, state, size = self._flights.popleft(), self._seats, self.paging.page_size
        state.flights[plan.seats] -= 1
        self.counts.steps += 1
        self.counts.batched_jobs += len(plan.seats)
        computed, now = int((plan.ends - plan.starts).sum()), self._clock()
        self.counts.computed_tokens += computed
        self.paces.observe_step(len(plan.seats), computed, now - self._step_began)
        self._proposer.observe(plan, result, computed, now - self._step_began)
        self._step_began = now

        # Most jobs only get one more token, and they are most of what a large step costs in Python.
        quiet = (
            plan.draws & state.quiet[plan.seats] & (plan.ends + 1 < state.max_length[plan.seats])
        )
        if plan.drafts:
            quiet &= plan.drafts.counts == 0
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
        job, end, state = self.running[seat], int(plan.ends[index]), self._seats
        drafted = int(plan.drafts.counts[index]) if plan.drafts else 0
        if accepted := result.accepted.get(index, []):
            job.tokens += accepted
            end += len(accepted)
            state.planned[seat], state.known[seat] = end, end + 1
        # A step that was planned before a jump drew for a position that the jump has filled.
        token = int(result.tokens[index]) if plan.draws[index] and end == len(job.tokens) else None
        # A step that was planned past a job's end computed a token that nobody confirmed.
        self.paging.confirm(job, min(end, len(job.tokens)))
        scores = result.scores.get(index), result.prompt_scores.get(index, [])
        if not job.ended and token is not None and index in result.failures:
            deliveries[job.sink].others.append(job.fail(result.failures[index]))
        rows = result.hidden.get(index), result.routes.get(index)
        if not job.ended and (output := job.advance(token, *scores, drafted, accepted, *rows)):
            self.counts.count_output(output)
            deliveries[job.sink].others.append(output)
            is_plain = not (job.request.reports_each_token or job.guide or job.request.processor)
            state.quiet[seat], state.alone[seat] = is_plain, False
            if len(job.tokens) > end + 1 and len(output.tokens) > 1:
                state.jumped[seat], state.known[seat] = end + 1, len(job.tokens)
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
