"""Decides what the seated jobs compute in the next step.

There are no phases. A job has computed n of its m tokens, and a step spends a budget of tokens on
closing such gaps, which covers prompts, chunks and decoding alike.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from baton.cache.retention import Slot
from baton.engine.books import Seats
from baton.engine.job import Job
from baton.engine.paging import Paging
from baton.engine.plan import Drafts, Limits, Masks, Plan, Seating
from baton.media import splits

NEVER = 2**62


class Planner:
    def __init__(
        self,
        paging: Paging,
        limits: Limits,
        seats: Seats,
        running: Mapping[int, Job],
        clock: Callable[[], float],
    ) -> None:
        self._paging, self._limits, self._seats = paging, limits, seats
        self._running, self._clock = running, clock

    def start(self, job: Job) -> None:
        """Its steps begin where its hit or its fills have brought it."""
        state, seat = self._seats, job.seat
        state.planned[seat], state.goal[seat] = job.computed, job.goal
        state.save_at[seat] = self._paging.next_save(job, job.computed) or NEVER

    def spend_budget(self, by_priority: bool) -> tuple[np.ndarray, np.ndarray]:
        """Single tokens go first, so that a long prompt holds up no stream; then the urgent."""
        seats, state = np.fromiter(self._running, np.int64, len(self._running)), self._seats
        ends = np.minimum(np.minimum(state.known, state.goal), state.save_at)
        wanted = np.maximum(ends - state.planned, 0)[seats]
        if self._limits.stages > 1:  # The first stage must be told the token that the last draws.
            awaits = (state.known > state.given) & (state.known == state.planned + 1)
            wanted[(awaits & (state.flights > 0))[seats]] = 0
        if len(alone := (state.alone[seats] & (wanted > 0)).nonzero()[0]):
            order = alone[:1]
        elif by_priority:
            overdue = state.overdue_at[seats] <= self._clock()
            order = np.lexsort((np.where(overdue, -np.inf, -state.priority[seats]), wanted > 1))
        else:
            order = (wanted > 1).argsort(kind="stable")
        seats, wanted = seats[order], wanted[order]
        counts = np.minimum(self._limits.step_tokens - (wanted.cumsum() - wanted), wanted)
        if not self._limits.chunked:
            first_prompt = (wanted > 1).cumsum() == 1
            counts = np.where((counts == wanted) | first_prompt, wanted, 0)
        seats, counts = seats[counts > 0], counts[counts > 0]
        # Only the last may have less than it wanted.
        if len(seats) and state.spans[last := seats[-1]]:
            start = int(state.planned[last])
            if span := splits(self._running[last].request.media, start + counts[-1]):
                counts[-1] = span.stop - start
        return seats, counts

    def micro_batch(self, seats: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Leaves some that decode to later steps, in turn, so that each stage has work."""
        limits, state = self._limits, self._seats
        if limits.stages == 1:
            return seats, counts
        decodes = (state.known > state.given) & (state.planned < state.goal)
        most = limits.micro_batch or -(-np.count_nonzero(decodes) // limits.stages)
        (ready,) = decodes[seats].nonzero()
        later = ready[state.stepped[seats[ready]].argsort(kind="stable")[most:]]
        return np.delete(seats, later), np.delete(counts, later)

    def plan(
        self, seats: np.ndarray, counts: np.ndarray, drafts: Drafts | None = None
    ) -> Plan | None:
        """None if the pool lacks the pages, and then nothing has changed."""
        state, paging = self._seats, self._paging
        starts, known = state.planned[seats], state.known[seats]
        ends = starts + counts
        reaches = ends + drafts.counts if drafts else ends
        grows = reaches > state.mapped[seats]
        growing = map(self._running.__getitem__, seats[grows].tolist())
        unmapped = {
            j: self._unmapped(j, n) for j, n in zip(growing, reaches[grows].tolist(), strict=True)
        }
        lacking = sum(slot not in job.pages for job, slots in unmapped.items() for slot in slots)
        if lacking > paging.cache.available:
            return None

        seatings, mappings = [], []
        for job, slots in unmapped.items():
            assert job.seat is not None
            paging.bind(job, slots)
            if not state.mapped[job.seat]:
                seatings.append(self._seating(job.seat, job))
            mappings += [(job.seat, *slot, job.pages[slot].block) for slot in slots]
        state.mapped[seats[grows]] = -(-reaches[grows] // paging.page_size) * paging.page_size

        draws = (ends == known) & (ends < state.max_length[seats])
        wanted: list[dict[int, range]] = [{}, {}, {}]
        scored, shown, routed = wanted
        for index in state.scores[seats].nonzero()[0].tolist():
            job = self._running[seats[index]]
            for spans, due in zip(wanted, job.unreported, strict=True):
                if span := range(max(due.start, starts[index]), min(due.stop, ends[index])):
                    spans[index] = span

        jumps: list[tuple[int, int, list[int]]] = []
        masks: Future[Masks] | None = None
        if (guided := state.guided[seats]).any():
            for seat in seats[state.jumped[seats] > 0].tolist():
                at, state.jumped[seat] = int(state.jumped[seat]), 0
                jumps.append((seat, at, self._running[seat].tokens[at:]))
            masks = Future() if (guided & draws).any() else None

        state.planned[seats], state.known[seats] = ends, known + draws
        state.flights[seats] += 1
        saves = self._saves(seats[ends == state.save_at[seats]].tolist())
        columns = seats, starts, ends, draws
        plan = Plan(
            seatings, mappings, *columns, scored, jumps, masks, saves, drafts, shown, routed
        )
        return plan if self._limits.stages == 1 else self._for_stages(plan)

    def _for_stages(self, plan: Plan) -> Plan:
        self._seats.stepped[plan.seats] = self._seats.stepped.max() + 1
        places = zip(plan.seats.tolist(), plan.starts.tolist(), strict=True)
        firsts = [self._running[seat].tokens[start] for seat, start in places]
        return replace(plan, firsts=np.array(firsts, np.int32))

    def _unmapped(self, job: Job, end: int) -> list[Slot]:
        paging = self._paging
        mapped, start = int(self._seats.mapped[job.seat]), job.computed // paging.page_size
        return paging.retention.kv_slots(mapped // paging.page_size, paging.pages_for(end), start)

    def _seating(self, seat: int, job: Job) -> Seating:
        state = self._blocks(
            job, self._paging.retention.state(job.computed // self._paging.page_size)
        )
        inlays, job.inlays = job.inlays, []
        return Seating(seat, job.request, job.tokens.copy(), state, inlays, job.adapter_slot)

    def _saves(self, seats: list[int]) -> list[tuple[int, list[int]]]:
        """The state at which a fill ends has its blocks already. Others need not be saved."""
        saves, paging = [], self._paging
        for seat in seats:
            job, end = self._running[seat], int(self._seats.planned[seat])
            if paging.bind(job, slots := paging.retention.state(end // paging.page_size)):
                saves.append((seat, self._blocks(job, slots)))
            self._seats.save_at[seat] = paging.next_save(job, end) or NEVER
        return saves

    def _blocks(self, job: Job, slots: list[Slot]) -> list[int]:
        return [job.pages[slot].block for slot in slots]
