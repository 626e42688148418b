"""Choosing workers, and the source of their KV."""

from collections import Counter

import pytest

from baton.engine import pace
from baton.protos.member_pb2 import Paces, PageFormat, Status, WorkerInfo
from baton.services.router.placement.board import Board, Source, Want, Worker
from baton.services.router.placement.choice import LONG_QUEUE_TOKENS, Policy

PACES = {"compute": 1e-3, "host": 1e-5, "storage": 1e-4, "peer": 2e-5, "step": 0.01}


def pages(name, count=128):
    return [f"{name} {number}".encode() for number in range(count)]


def board_of(names, storage="", indexed=True, seats=256, **policy):
    """A name that starts with p is a prefill worker's."""
    board = Board(Policy(**policy), indexed, float)
    info = WorkerInfo(
        page_format=PageFormat(page_size=16),
        pool_tokens=10**6,
        max_running_requests=seats,
        caches_prefixes=True,
        storage_id=storage,
    )
    board.seat([Worker(n, "prefill" if n[0] == "p" else "decode", info) for n in names.split()])
    for name in names.split():
        report(board, name)
    return board


def report(board, name, running=0, backlog=0, **paces):
    board.report(
        name, Status(running=running, backlog_tokens=backlog, paces=Paces(**PACES | paces))
    )


def place(board, hashes, key=""):
    return board.place(Want(hashes, len(hashes) * 16 + 1, 100, key))


def test_a_cold_prompt_goes_to_an_idle_prefill_worker():
    board = board_of("d1 p1 p2")
    report(board, "p1", running=1, backlog=3000)
    assert place(board, pages("a")).sources == [Source("p2", 256)]


def test_the_nearest_tier_wins():
    board = board_of("d1 d2 d3 d4")
    for name, tier in ("d1", "storage"), ("d2", "host"), ("d3", "device"):
        board.index.add(name, tier, pages("a"))
    booking = place(board, pages("a"))
    assert (booking.decode, booking.sources) == ("d3", [])


def test_a_busy_holder_sends_its_pages_to_an_idle_worker():
    board = board_of("d1 d2 p1")
    board.index.add("d1", "device", pages("a", 100))
    report(board, "d1", running=5)
    booking = place(board, pages("a"))
    assert (booking.decode, booking.sources) == ("d2", [Source("d1", 0, 128), Source("p1", 256)])


@pytest.mark.parametrize(("peer", "sources"), [(2e-5, [Source("p1", 0, 128)]), (5e-3, [])])
def test_pages_are_fetched_unless_the_reported_pace_makes_computing_sooner(peer, sources):
    board = board_of("d1 p1", handoff="never")
    board.index.add("p1", "host", pages("a"))
    report(board, "d1", peer=peer)
    assert place(board, pages("a")).sources == sources


@pytest.mark.parametrize(("storage", "sources"), [(1e-4, [Source("p1", 0, 128)]), (1e-6, [])])
def test_a_peer_is_asked_before_shared_storage_only_if_it_is_quicker(storage, sources):
    board = board_of("d1 p1", storage="shared", handoff="never")
    for tier in "device", "storage":
        board.index.add("p1", tier, pages("a"))
    report(board, "d1", storage=storage)
    assert place(board, pages("a")).sources == sources


@pytest.mark.parametrize(("storage", "skipped"), [(9e-4, False), (2e-3, True)])
def test_storage_that_is_slower_than_computing_is_passed_over(storage, skipped):
    board = board_of("d1 p1", storage="shared")
    board.index.add("p1", "storage", pages("a"))
    for name in "d1", "p1":
        report(board, name, storage=storage)
    booking = place(board, pages("a"))
    assert (booking.skip_storage, booking.sources) == (skipped, [Source("p1", 256, None, skipped)])
    assert board.booked_requests("p1") == skipped


def test_a_pace_needs_evidence_follows_change_and_is_forgotten():
    now = [0.0]
    peer = pace.Paces(lambda: now[0]).peer
    peer.observe(16, 5.0)
    assert peer.seconds == 0
    for _ in range(100):
        peer.observe(1000, 0.01)
    assert peer.seconds == pytest.approx(1e-5, rel=0.01)
    now[0] = 61
    assert peer.seconds == 0


def test_a_burst_spreads_before_any_report_and_its_bookings_return_to_zero():
    board = board_of("d1 d2 d3 p1 p2")
    bookings = [place(board, pages(number, 32)) for number in range(12)]
    assert Counter(b.decode for b in bookings) == {"d1": 4, "d2": 4, "d3": 4}
    assert Counter(b.sources[0].id for b in bookings) == {"p1": 6, "p2": 6}
    for booking in bookings * 2:
        booking.end()
    assert not any(map(board.booked_requests, ["d1", "d2", "d3", "p1", "p2"]))


def test_a_burst_on_one_cold_prefix_is_computed_by_one_prefill_worker():
    board = board_of("d1 d2 p1 p2")
    bookings = [place(board, pages("a")) for _ in range(12)]
    assert {booking.decode for booking in bookings} == {"d1", "d2"}
    assert sorted(map(board.booked_requests, ["p1", "p2"])) == [0, 2]


def test_another_routers_load_counts_beside_this_ones():
    board = board_of("d1 d2")
    report(board, "d1", running=6)
    assert Counter(place(board, []).decode for _ in range(10)) == {"d1": 2, "d2": 8}


def test_a_full_worker_is_avoided_whatever_it_holds():
    board = board_of("d1 d2", seats=1)
    board.index.add("d1", "device", pages("a", 16))
    for name in "d1", "d2":
        report(board, name, running=int(name == "d1"), peer=1.0)
    assert place(board, pages("a", 16)).decode == "d2"


@pytest.mark.parametrize(
    ("handoff", "streams", "skipped"),
    [("auto", 0, "busy"), ("auto", 40, None), ("always", 0, None)],
)
def test_a_long_prefill_queue_is_passed_over_if_decode_can_afford_it(handoff, streams, skipped):
    board = board_of("d1 p1", handoff=handoff)
    report(board, "p1", running=3, backlog=LONG_QUEUE_TOKENS)
    report(board, "d1", running=streams)
    assert place(board, pages("a")).handoff_skipped == skipped


@pytest.mark.parametrize(
    ("method", "chosen"),
    [
        ("round_robin", "d1 d2 d3 d1"),
        ("total_requests", "d2 d3 d2 d3"),
        ("total_tokens", "d1 d2 d3 d3"),
        ("longest_prefix", "d1 d1 d1 d1"),
    ],
)
def test_the_plain_methods(method, chosen):
    board = board_of("d1 d2 d3", method=method)
    board.index.add("d1", "device", pages("a"))
    report(board, "d1", running=3)
    assert [place(board, pages("a", size)).decode for size in (9, 9, 1, 1)] == chosen.split()


def test_a_key_keeps_its_worker_on_every_router_until_that_is_much_busier():
    def homes(names):
        board, found = board_of(names), {}
        for key in map(str, range(200)):
            booking = place(board, [], key)
            found[key] = booking.decode
            booking.end()
        return found

    before, after = homes("d1 d2 d3 d4"), homes("d3 d2 d1")
    assert min(Counter(before.values()).values()) > 30
    assert all(after[key] == home for key, home in before.items() if home != "d4")
    board = board_of("d1 d2 d3 d4")
    assert [place(board, [], "7").decode == before["7"] for _ in range(5)] == [True] * 4 + [False]


def test_what_a_lost_worker_held_does_not_count_for_its_successor():
    board = board_of("d1 d2")
    board.index.add("d1", "device", pages("a"))
    booking = place(board, pages("a"))
    info = WorkerInfo(page_format=PageFormat(page_size=16), pool_tokens=99, max_running_requests=1)
    board.seat([Worker("d3", "decode", info)])
    booking.end()
    assert (place(board, pages("a")).sources, board.booked_requests("d3")) == ([], 1)


def test_without_an_index_what_was_routed_counts_as_held():
    board = board_of("d1 d2", indexed=False)
    first = place(board, pages("a"))
    first.end()
    report(board, first.decode, running=9)
    assert place(board, pages("a")).sources == [Source(first.decode, 0, 128)]
