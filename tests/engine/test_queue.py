"""The order in which waiting jobs get a seat."""

import pytest

from baton.engine.queue import Order
from baton.engine.request import Request
from tests.rig.world import World, expected_output

A, B = [1] * 16, [2] * 16


def step(world, times=1):
    for _ in range(times):
        world.launch()
        world.land()


def seating_order(world, requests):
    jobs, order = [world.add(request) for request in requests], {}
    while not world.scheduler.idle:
        world.launch()
        order |= {jobs.index(j): None for j in world.scheduler.running.values() if j in jobs}
        world.land()
    return list(order)


def warmed(policy, **order):
    world = World(seats=1, order=Order(policy, **order))
    seating_order(world, [Request(A, 1), Request(B, 1)])
    return world


@pytest.mark.parametrize(
    ("policy", "order"),
    [
        ("fcfs", [0, 1, 2, 3, 4]),
        ("lpm", [2, 3, 4, 1, 0]),
        ("dfs-weight", [3, 4, 1, 2, 0]),
        ("lof", [4, 1, 0, 2, 3]),
    ],
)
def test_each_policy_has_its_order(policy, order):
    requests = [
        Request([3] * 9, 2),
        Request([*A[:4], 4], 3),
        Request([*B, 5], 1),
        Request([*A[:12], 6], 1),
        Request([*A[:12], 7], 4),
    ]
    assert seating_order(warmed(policy), requests) == order


def test_random_order_serves_all_in_another_order():
    order = seating_order(warmed("random"), [Request([n], 1) for n in range(20)])
    assert order != sorted(order) == list(range(20))


def test_the_key_of_a_running_job_goes_first():
    world = World(seats=2, order=Order("routing-key"))
    world.add(Request([9], 40, routing_key="b"))
    step(world)
    assert seating_order(world, [Request([1], 1, routing_key=key) for key in "abab"]) == [
        1,
        3,
        0,
        2,
    ]


def test_a_policy_also_orders_prompts_while_seats_are_free():
    world = World(pages=400, seats=8, order=Order("lof"))
    world.add(Request([9] * 200, 1))
    step(world)
    short = world.add(Request([1] * 60, 1))
    step(world)
    long = world.add(Request([2] * 60, 9))
    while not world.outputs[long]:
        step(world)
    assert not world.outputs[short]


def test_priority_comes_before_the_policy():
    requests = [Request([1], 3), Request([2], 1, priority=1), Request([3], 2, priority=1)]
    assert seating_order(warmed("lof", priorities=True), requests) == [2, 1, 0]


@pytest.mark.parametrize("order", [Order("lof", 30), Order("fcfs", 30, priorities=True)])
def test_nothing_starves_and_overdue_jobs_do_not_take_every_seat(order):
    world = World(seats=1, order=order)
    meek = [world.add(Request([1, n], 1)) for n in range(3)]
    served = []
    for world.now in range(45):
        world.add(Request([2], 2, priority=50 * order.priorities))
        step(world, 2)
        served.append(sum(job.ended for job in meek))
    assert (served[29], served[30], served[32], served[-1]) == (0, 1, 1, 3)


@pytest.mark.parametrize("room", [{"seats": 2}, {"pages": 20}])
@pytest.mark.parametrize(("priority", "displaced"), [(10, False), (11, True)])
def test_a_higher_priority_displaces_the_lowest_which_resumes_unharmed(room, priority, displaced):
    world = World(**room, step_tokens=64, order=Order(priorities=True, preemption_gap=10))
    low, middle = (world.add(Request([n + 1] * 25, 12, priority=n)) for n in (0, 1))
    step(world, 2)
    world.launch()
    urgent = world.add(Request([5] * 25, 2, priority=priority))
    step(world, 6)
    assert (urgent.ended, low.reuse.preemptions, middle.reuse.preemptions) == (
        displaced,
        displaced,
        0,
    )
    world.finish()
    assert all(tokens == expected_output(job.request) for job, tokens in world.outputs.items())


@pytest.mark.parametrize("seats", [1, 2])
def test_an_urgent_job_waits_neither_for_an_overdue_one_nor_for_a_long_prompt(seats):
    world = World(pages=600, seats=seats, order=Order(priorities=True))
    for token in range(seats):
        world.add(Request([token] * 900, 200))
    world.add(Request([7], 9))
    step(world, 2)
    world.now = 31 if seats == 1 else 0
    urgent = world.add(Request([8] * 20, 2, priority=99))
    step(world, 6)
    assert urgent.ended


def test_a_seated_prompt_does_not_yield_its_steps_for_ever():
    world = World(pages=900, order=Order(priorities=True))
    meek = world.add(Request([1] * 64, 1))
    step(world)
    for world.now in range(40):
        world.add(Request([world.now + 2] * 16, 1, priority=1))
        step(world)
        assert meek.ended == (world.now >= 32)


def test_nobody_is_displaced_in_vain():
    world = World(pages=20, step_tokens=64, order=Order(priorities=True))
    low = world.add(Request([1] * 5, 8))
    world.add(Request([2] * 45, 8, priority=99))
    step(world, 2)
    world.add(Request([3] * 45, 1, priority=50))
    world.finish()
    assert low.reuse.preemptions == 0
