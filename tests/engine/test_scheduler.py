"""The scheduler and the cache, against a model that checks every page it is told to read."""

import random
import zlib
from collections import Counter, deque

import numpy as np
import pytest

from baton.cache.hashing import PageFormat, PageHasher
from baton.cache.radix import RadixCache
from baton.engine.job import Job
from baton.engine.paging import Paging
from baton.engine.plan import Limits, Result
from baton.engine.request import Request, Sampling, Source
from baton.engine.scheduler import Scheduler

STOP = Sampling(stop_token_ids=frozenset({0}))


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
        self, pages=100, size=4, groups=1, seats=8, step_tokens=16, chunked=True, reuse=True
    ):
        self.size, self.cache = size, RadixCache(pages, groups)
        self.paging = Paging(self.cache, PageHasher(PageFormat("", "", "", size, "")), reuse)
        self.scheduler = Scheduler(
            self.paging, Limits(seats, step_tokens, chunked, pages * size), float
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


def random_load(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 4, 16])
    world = World(
        pages=rng.choice([64, 96, 200]) // size,
        size=size,
        groups=rng.choice([1, 2]),
        seats=rng.choice([2, 8]),
        step_tokens=rng.choice([3, 16, 64]),
        chunked=rng.random() < 0.8,
        reuse=rng.random() < 0.8,
    )
    stems, aborted = [rng.choices(range(23), k=40) for _ in range(3)], set()
    for turn in range(100_000):
        action, busy = rng.random(), turn < 600
        if action < 0.06 and busy:
            prompt = rng.choice(stems)[: rng.randrange(36)] + rng.choices(
                range(23), k=rng.randint(1, 4)
            )
            source = rng.choice([None, Source("peer"), Source("peer", min_tokens=8)])
            sampling = rng.choice([STOP, Sampling()])
            world.add(Request(prompt, rng.randrange(25), sampling, source=source))
        elif action < 0.08 and busy and world.outputs:
            job = rng.choice(list(world.outputs))
            aborted |= set() if job.ended else {job}
            world.scheduler.abort(job)
        elif action < 0.2 and world.filling:
            world.fill(rng)
        elif 0.2 <= action < 0.23 and world.lent:
            world.write_late()
        elif action < 0.65:
            world.launch()
        else:
            world.land()
        world.check_pages()
        if not busy and world.scheduler.idle and not world.lent:
            break

    assert world.scheduler.idle
    assert world.cache.available == world.cache.capacity
    for job, tokens in world.outputs.items():
        expected = expected_output(job.request)
        assert tokens == (expected[: len(tokens)] if job in aborted else expected)
        assert job.reuse.device_tokens < len(job.request.prompt)
    return Counter(vars(world.scheduler.counts), aborted=len(aborted))


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 1000), marks=pytest.mark.slow)]
)
def test_random_load_loses_no_page_and_no_token(seeds):
    seen = sum(map(random_load, seeds), Counter())
    assert (
        min(seen[what] for what in ("preemptions", "hit_tokens", "split_prompts", "aborted")) > 50
    )


def spans(plan):
    return list(zip(plan.starts.tolist(), plan.ends.tolist(), strict=True))


def test_a_long_prompt_is_chunked_beside_running_streams():
    world = World(step_tokens=16)
    world.add(Request([1, 2], 9))
    world.launch()
    world.add(Request([3] * 40, 1))
    # Planned while the first step's token is still unknown.
    assert spans(world.launch()) == [(2, 3), (0, 15)]


def test_without_chunking_prompts_stay_whole_within_the_budget():
    world = World(step_tokens=16, chunked=False)
    for first, length in enumerate([40, 10, 5, 5]):
        world.add(Request([first] * length, 1))
    assert [spans(world.launch()) for _ in range(2)] == [[(0, 40)], [(0, 10), (0, 5)]]


def test_requests_are_admitted_whole_and_in_order():
    world = World(pages=10)
    first, large, small = (world.add(Request([n] * size, 4)) for n, size in enumerate([16, 28, 4]))
    world.launch()
    assert (len(first.pages), large.pages, small.pages) == (4, [], [])
    world.finish()
    assert all(len(tokens) == 4 for tokens in world.outputs.values())


def test_a_lasting_quarantine_holds_up_only_the_job_that_outgrows_the_rest():
    world = World(pages=10, seats=1)
    world.paging.lend(spoiled := world.cache.allocate(2))
    world.cache.release(spoiled)
    world.paging.quarantined = 2
    greedy, next_in_line = world.add(Request([1], 39)), world.add(Request([2], 3))
    for _ in range(100):
        world.launch()
        world.land()
    assert (len(world.outputs[greedy]), len(world.outputs[next_in_line])) == (32, 3)
    world.lent.append(spoiled)
    world.write_late()
    world.finish()
    assert world.outputs[greedy] == expected_output(greedy.request)


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(ValueError, match="maximum context length is 40"):
        World(pages=10).add(Request([1] * 30, 11))


def test_the_idle_check_notices_a_lost_page():
    world = World()
    world.cache.allocate(1)
    world.add(Request([1], 1))
    with pytest.raises(AssertionError, match="1 pages held"):
        world.finish()
