"""Choosing workers."""

import math

from baton.services.router.fleet.guesses import Guesses
from baton.services.router.placement import (
    LONG_QUEUE_TOKENS,
    Candidate,
    choose_decode,
    choose_prefill,
)


def test_the_holder_of_the_longest_prefix_wins_unless_it_is_much_busier():
    def chosen(holder_load, other_load):
        return choose_decode(
            [Candidate("other", 1, other_load), Candidate("holder", 9, holder_load)]
        ).id

    assert [chosen(3, 0), chosen(30, 20)] == ["holder"] * 2
    assert [chosen(4, 0), chosen(40, 20)] == ["other"] * 2


def test_without_a_prefix_the_idlest_wins():
    assert choose_decode([Candidate("a", 0, 2), Candidate("b", 0, 1)]).id == "b"


def test_a_long_prefill_queue_is_passed_over_unless_hand_off_is_forced():
    busy = Candidate("busy", 5, LONG_QUEUE_TOKENS)
    assert choose_prefill([busy], always=False) is choose_prefill([], always=True) is None
    assert choose_prefill([busy], always=True) == busy


def test_guesses_are_bounded_from_the_leaf_and_expire():
    now = [0.0]
    lasting, brief = Guesses(2, math.inf, lambda: now[0]), Guesses(9, 5, lambda: now[0])
    for guesses in (lasting, brief):
        guesses.add([b"root", b"branch", b"leaf"])
    assert b"leaf" in brief
    now[0] = 6
    assert [page in lasting for page in (b"root", b"branch", b"leaf")] == [True, True, False]
    assert b"root" not in brief
