"""The scheduler and the cache under random load."""

import random
from collections import Counter
from typing import get_args

import pytest

from baton.config.worker_flags import SchedulePolicy
from baton.engine.queue import Order
from baton.engine.request import Request, Sampling, Source
from baton.media import Media
from tests.rig.world import SPAN, World, expected_output

STOP = Sampling(stop_token_ids=frozenset({0}))


def random_load(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 4, 16])
    world = World(
        pages=rng.choice([64, 96, 200]) // size,
        size=size,
        windows=rng.choice([(None,), (None,), (None, None), (6,), (None, 6), (None, 5, 20)]),
        state_blocks=rng.choice([0, 0, 2]),
        seats=rng.choice([2, 8]),
        step_tokens=rng.choice([3, 16, 64]),
        chunked=rng.random() < 0.8,
        reuse=rng.random() < 0.8,
        eviction=rng.choice(["lru", "lfu"]),
        order=Order(rng.choice(get_args(SchedulePolicy)), 50, priorities=rng.random() < 0.5),
        drafts=rng.choice([0, 0, 2, 7]),
        stages=[1, 1, 3][seed % 3],
    )
    stems, aborted = [rng.choices(range(23), k=40) for _ in range(3)], set()
    for turn in range(100_000):
        world.now = turn
        action, busy = rng.random(), turn < 600
        if action < 0.06 and busy:
            prompt = rng.choice(stems)[: rng.randrange(36)] + rng.choices(
                range(23), k=rng.randint(1, 4)
            )
            sources = rng.choice([[], [Source("peer")], [Source("peer", min_tokens=8)]])
            sampling = rng.choice([STOP, Sampling()])
            queueing = {"priority": rng.choice([0, 0, 5, 20]), "routing_key": rng.choice("ab")}
            image = Media(rng.choice([2, 14]), SPAN, b"", both_ways=True)
            media = [image] if image.stop < len(prompt) and rng.random() < 0.3 else []
            new = rng.randrange(25)
            world.add(Request(prompt, new, sampling, sources=sources, media=media, **queueing))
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
    return Counter(
        vars(world.scheduler.counts), aborted=len(aborted), aged=world.scheduler.waiting.aged
    )


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 1000), marks=pytest.mark.slow)]
)
def test_random_load_loses_no_page_and_no_token(seeds):
    seen = sum(map(random_load, seeds), Counter())
    paths = "preemptions", "displacements", "hit_tokens", "split_prompts", "aborted", "aged"
    assert min(seen[what] for what in paths) > 50, seen
    assert seen["drafted_tokens"] - 1000 > seen["accepted_tokens"] > 1000


def spans(plan):
    return list(zip(plan.starts.tolist(), plan.ends.tolist(), strict=True))


def test_a_long_prompt_is_chunked_beside_running_streams():
    world = World(step_tokens=16)
    world.add(Request([1, 2], 9))
    world.launch()
    world.add(Request([3] * 40, 1))
    # Planned while the first step's token is still unknown.
    assert spans(world.launch()) == [(2, 3), (0, 15)]


@pytest.mark.parametrize(("prompt", "new"), [(8 * 32, 2), (1, 8 * 32)])
def test_at_eight_times_its_window_a_group_holds_one_windows_pages(prompt, new):
    world = World(windows=(None, 32), step_tokens=16)
    job = world.add(Request([1] * prompt, new + 1))
    while len(job.tokens) <= 8 * 32:
        world.launch(), world.land()
    assert Counter(group for _, group in job.pages) == {0: 8 * 32 // 4, 1: 32 // 4}


def test_without_chunking_prompts_stay_whole_within_the_budget():
    world = World(step_tokens=16, chunked=False)
    for first, length in enumerate([40, 10, 5, 5]):
        world.add(Request([first] * length, 1))
    assert [spans(world.launch()) for _ in range(2)] == [[(0, 40)], [(0, 10), (0, 5)]]


def test_requests_are_admitted_whole_and_in_order():
    world = World(pages=10)
    first, large, small = (world.add(Request([n] * size, 4)) for n, size in enumerate([16, 28, 4]))
    world.launch()
    assert (len(first.pages), large.pages, small.pages) == (4, {}, {})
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


def test_a_suspect_has_steps_to_itself_until_its_first_token():
    world = World(step_tokens=8)
    streams = [world.add(Request([n, 2], 30)) for n in range(2)]
    world.launch(), world.land()
    suspect = world.add(Request(list(range(20)), 5, alone=True))
    seats = []
    for _ in range(4):
        seats.append(world.launch().seats.tolist())
        world.land()
    assert seats[:3] == [[suspect.seat]] * 3 and len(seats[3]) == 3
    world.finish()
    assert all(world.outputs[job] == expected_output(job.request) for job in [*streams, suspect])


def test_a_resumed_request_goes_before_new_ones():
    world = World(seats=1)
    new, resumed = world.add(Request([1], 5)), world.add(Request([2], 5, output=[3]))
    world.launch()
    assert (new.seat, resumed.seat) == (None, 0)


@pytest.mark.parametrize("order", [Order(), Order("lpm", priorities=True)])
@pytest.mark.parametrize("room", [{"seats": 1}, {"pages": 12}])
def test_a_suspect_waits_for_nobody(order, room):
    world = World(order=order, **room)
    others = [world.add(Request([n] * 28, 20, priority=99)) for n in range(2)]
    for _ in range(3):
        world.launch(), world.land()
    suspect, before = world.add(Request([5] * 30, 5, alone=True)), len(world.outputs[others[0]])
    while not world.outputs[suspect]:
        world.launch(), world.land()
    assert (len(world.outputs[others[0]]), others[0].reuse.preemptions) == (before, 1)
    world.finish()
    assert all(world.outputs[job] == expected_output(job.request) for job in [*others, suspect])
