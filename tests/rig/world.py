"""A scheduler and its cache, against a model that checks every page it is told to read."""

import contextlib
import zlib
from collections import Counter, deque

import numpy as np

from baton.cache.hashing import PageFormat, PageHasher
from baton.cache.radix import RadixCache
from baton.cache.retention import Retention
from baton.engine.fills.intake import Intake, NoRoom
from baton.engine.job import Job
from baton.engine.paging import Paging
from baton.engine.plan import Drafting, Limits, Result
from baton.engine.queue import FIRST_COME
from baton.engine.scheduler import Scheduler
from baton.media import last_end, splits

# The longest that attends both ways.
SPAN = 9


def following(tokens):
    return zlib.crc32(bytes(tokens)) % 23


def expected_output(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_new_tokens:
        tokens.append(following(tokens))
        if tokens[-1] in request.sampling.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


class World:
    """A slot holds the whole prefix that it was computed from, so any wrong page shows."""

    def __init__(
        self,
        pages=100,
        size=4,
        windows=(None,),
        state_blocks=0,
        seats=8,
        step_tokens=16,
        chunked=True,
        reuse=True,
        eviction="lru",
        order=FIRST_COME,
        drafts=0,
        stages=1,
    ):
        blocks, most = pages * len(windows) + 2 * state_blocks, step_tokens + SPAN
        self.size, self.cache, self.now = size, RadixCache(blocks, eviction), 0
        self.retention = Retention(size, windows, state_blocks, 3, most if chunked else 2**40)
        hasher = PageHasher(PageFormat("", "", "", size, ""))
        self.paging = Paging(self.cache, hasher, reuse, self.retention)
        drafting = Drafting(drafts, seats, by_ngram=False, adaptive=False)
        limits = Limits(seats, step_tokens, chunked, pages * size, SPAN, drafting, stages=stages)
        self.scheduler = Scheduler(self.paging, limits, lambda: self.now, order)
        self.slots, self.history, self.tables, self.states, self.media = {}, {}, {}, {}, {}
        self.flights, self.filling, self.lent, self.outputs = deque(), [], [], {}

    def add(self, request):
        job = Job(request, len(self.outputs), None)
        self.scheduler.add(job)
        self.outputs[job] = []
        return job

    def launch(self):
        self.filling += self.scheduler.admit()
        if len(self.flights) < self.scheduler.limits.steps_in_flight and (
            plan := self.scheduler.plan()
        ):
            self.flights.append(plan)
            return plan
        return None

    def land(self):
        """Runs the oldest step as late as it can, when most may have changed under it."""
        if not self.flights:
            return
        plan, drawn = self.flights.popleft(), np.full(self.scheduler.limits.seats, -1)
        accepted = {}
        assert plan.draws.all() or not plan.drafts
        for seating in plan.seatings:
            self.history[seating.seat], self.tables[seating.seat] = seating.tokens, {}
            self.states[seating.seat] = [self.slots[block, 0] for block in seating.state]
            self.media[seating.seat] = seating.request.media
        for seat, number, group, block in plan.mappings:
            self.tables[seat][number, group] = block
        for index, (seat, start, end) in enumerate(
            zip(plan.seats, plan.starts, plan.ends, strict=True)
        ):
            tokens, table = self.history[seat], self.tables[seat]
            assert plan.firsts is None or plan.firsts[index] == tokens[start]
            assert not splits(self.media[seat], start) and not splits(self.media[seat], end)
            for group, window in enumerate(self.retention.windows):
                self.slots |= self.contents(table, tokens, group, start, end)
                first = max(start + 1 - window, 0) if window else 0
                assert self.contents(table, tokens, group, first, end).items() <= self.slots.items()
            assert self.states[seat] == (self.state(tokens[:start]) if start else [])
            self.states[seat] = self.state(tokens[:end])
            if plan.draws[index]:
                assert len(tokens) == end
                tokens.append(following(tokens))
                if plan.drafts and plan.drafts.counts[index]:
                    accepted[index] = self.verify(seat, plan.drafts.counts[index])
                drawn[index] = tokens[-1]
        for seat, blocks in plan.saves:
            self.save(blocks, self.states[seat])
        jobs = list(self.outputs)
        result = Result(drawn[: len(plan.seats)], accepted=accepted)
        for output in self.scheduler.commit(result)[None]:
            self.outputs[jobs[output.key]] += output.tokens

    def verify(self, seat, count):
        """Some of the drafts are right. The others leave junk in their slots."""
        tokens, stops = self.history[seat], self.scheduler.running[seat].stops
        start = len(tokens) - 1
        while len(tokens) <= start + count and tokens[-1] % 5 and tokens[-1] not in stops:
            tokens.append(following(tokens))
        written = tokens[:-1] + ["junk"] * count
        for group in range(len(self.retention.windows)):
            self.slots |= self.contents(self.tables[seat], written, group, start, start + count)
        self.states[seat] = self.state(tokens[:-1])
        return tokens[start:-1]

    def contents(self, table, tokens, group, start, end):
        return {
            (table[at // self.size, group], at % self.size): (group, *tokens[: at + 1])
            for at in range(start, end)
        }

    def state(self, tokens):
        return [("state", block, *tokens) for block in range(self.retention.state_blocks)]

    def save(self, blocks, state):
        for block, part in zip(blocks, state, strict=True):
            self.slots |= {(block, at): part for at in range(self.size)}

    def fill(self, rng):
        """A peer delivers some pages, and may then be given up with a write still to come."""
        job = self.filling.pop(rng.randrange(len(self.filling)))
        if job.ended:
            return
        first, revealed = job.computed // self.size, []
        until = rng.choice([rng.randint(first, job.fill_until), job.fill_until])
        until = last_end(job.request.media, until, self.size)
        with contextlib.suppress(NoRoom), Intake(self.paging, job, until) as intake:
            count = rng.choice([rng.randint(0, until - first), until - first])
            self.deliver(job, intake.slots(count))
            intake.landed(count)
            revealed = intake.targets(until - intake.page) if rng.random() < 0.5 else []
            self.paging.lend(revealed)
        self.paging.quarantined += len(revealed)
        self.lent.append(revealed)
        self.scheduler.end_fill(job, spoiled=bool(revealed))

    def deliver(self, job, slots):
        table, groups = {slot: job.pages[slot].block for slot in slots}, len(self.retention.windows)
        for number, group in slots:
            start, end = number * self.size, (number + 1) * self.size
            if group < groups:
                self.slots |= self.contents(table, job.tokens, group, start, end)
            else:
                self.save([table[number, group]], [self.state(job.tokens[:end])[group - groups]])

    def write_late(self):
        pages = self.lent.pop(0)
        self.slots |= {(page.block, at): "junk" for page in pages for at in range(self.size)}
        self.paging.quarantined -= len(pages)
        self.paging.take_back(pages)

    def check_pages(self):
        paths = [job.pages.values() for job in self.scheduler.running.values()] + self.lent
        holders = Counter(page for path in paths for page in path)
        pages = holders.keys() | self.cache.cached.values()
        assert all(page.holders == holders[page] for page in pages)
        assert len(holders) + self.cache.available == self.cache.capacity
        blocks = [page.block for page in pages]
        assert len(blocks) == len(set(blocks))

    def finish(self):
        for _ in range(200):
            self.launch()
            self.land()
        assert self.scheduler.idle
