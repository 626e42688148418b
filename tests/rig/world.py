"""A scheduler and its cache, against a model that checks every page it is told to read."""

import zlib
from collections import Counter, deque

import numpy as np

from baton.cache.hashing import PageFormat, PageHasher
from baton.cache.radix import RadixCache
from baton.engine.job import Job
from baton.engine.paging import Paging
from baton.engine.plan import Limits, Result
from baton.engine.queue import FIRST_COME
from baton.engine.scheduler import Scheduler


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
        groups=1,
        seats=8,
        step_tokens=16,
        chunked=True,
        reuse=True,
        eviction="lru",
        order=FIRST_COME,
    ):
        self.size, self.cache, self.now = size, RadixCache(pages, groups, eviction), 0
        self.paging = Paging(self.cache, PageHasher(PageFormat("", "", "", size, "")), reuse)
        self.scheduler = Scheduler(
            self.paging, Limits(seats, step_tokens, chunked, pages * size), lambda: self.now, order
        )
        self.slots, self.history, self.tables = {}, {}, {}
        self.flights, self.filling, self.lent, self.outputs = deque(), [], [], {}

    def add(self, request):
        job = Job(request, len(self.outputs), None)
        self.scheduler.add(job)
        self.outputs[job] = []
        return job

    def launch(self):
        self.filling += self.scheduler.admit()
        if len(self.flights) < 2 and (plan := self.scheduler.plan()):
            self.flights.append(plan)
            return plan
        return None

    def land(self):
        """Runs the oldest step as late as it can, when most may have changed under it."""
        if not self.flights:
            return
        plan, drawn = self.flights.popleft(), np.full(self.scheduler.limits.seats, -1)
        for seating in plan.seatings:
            self.history[seating.seat], self.tables[seating.seat] = seating.tokens, []
        for seat, page, *blocks in plan.mappings:
            self.tables[seat][page:] = [blocks]
        for index, (seat, start, end) in enumerate(
            zip(plan.seats, plan.starts, plan.ends, strict=True)
        ):
            tokens, table = self.history[seat], self.tables[seat]
            self.slots |= self.contents(table, tokens, start, end)
            assert self.contents(table, tokens, 0, end).items() <= self.slots.items()
            if plan.draws[index]:
                assert len(tokens) == end
                tokens.append(following(tokens))
                drawn[index] = tokens[-1]
        jobs = list(self.outputs)
        for output in self.scheduler.commit(Result(drawn[: len(plan.seats)]))[None]:
            self.outputs[jobs[output.key]] += output.tokens

    def contents(self, table, tokens, start, end):
        return {
            (block, at % self.size): (group, *tokens[: at + 1])
            for at in range(start, end)
            for group, block in enumerate(table[at // self.size])
        }

    def fill(self, rng):
        """A peer delivers some pages, and may then be given up with a write still to come."""
        job = self.filling.pop(rng.randrange(len(self.filling)))
        if job.ended:
            return
        page = rng.randint(job.computed // self.size, job.fill_until)
        table = [page.blocks for page in job.pages]
        self.slots |= self.contents(table, job.tokens, job.computed, page * self.size)
        self.paging.confirm(job, page * self.size)
        revealed = job.pages[page : job.fill_until] if rng.random() < 0.5 else []
        self.paging.lend(revealed)
        self.paging.quarantined += len(revealed)
        self.lent.append(revealed)
        self.scheduler.end_fill(job, spoiled=bool(revealed))

    def write_late(self):
        pages = self.lent.pop(0)
        self.slots |= {(b, at): "junk" for p in pages for b in p.blocks for at in range(self.size)}
        self.paging.quarantined -= len(pages)
        self.paging.take_back(pages)

    def check_pages(self):
        paths = [job.pages for job in self.scheduler.running.values()] + self.lent
        holders = Counter(page for path in paths for page in path)
        pages = holders.keys() | self.cache.cached.values()
        assert all(page.holders == holders[page] for page in pages)
        assert len(holders) + self.cache.available == self.cache.capacity
        blocks = [block for page in pages for block in page.blocks]
        assert len(blocks) == len(set(blocks))

    def finish(self):
        for _ in range(200):
            self.launch()
            self.land()
        assert self.scheduler.idle
