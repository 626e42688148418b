"""Which bytes go from which rank to which, when two workers divide their blocks differently."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple, Self


class Run(NamedTuple):
    """Bytes of each block of a layer group: where they lie in a whole block, and in a rank's."""

    group: int
    whole: int
    own: int
    length: int


class Move(NamedTuple):
    source: int
    target: int
    length: int


@dataclass(frozen=True)
class Holding:
    """What a rank keeps of each block. Two ranks of a worker keep the same bytes, or none alike."""

    block_bytes: int
    # None for all.
    runs: tuple[Run, ...] | None = None

    @classmethod
    def of(cls, block_bytes: int, numbers: Sequence[int]) -> Self:
        """From a peer's message."""
        runs = tuple(Run(*four) for four in zip(*[iter(numbers)] * 4, strict=True))
        if any(run.own + run.length > block_bytes for run in runs):
            raise ValueError(f"a rank claims bytes beyond its blocks of {block_bytes}")
        return cls(block_bytes, runs)

    def runs_of(self, group: int) -> tuple[Run, ...]:
        if self.runs is None:
            return (Run(group, 0, 0, self.block_bytes),)
        return tuple(run for run in self.runs if run.group == group)


Holdings = tuple[Holding, ...]
# By the numbers of a sender and a receiver.
Moves = dict[tuple[int, int], list[Move]]


@lru_cache(4096)
def moves_in_a_block(senders: Holdings, receivers: Holdings, group: int) -> Moves:
    """Each receiver gets each of its bytes once. Senders with the same bytes take turns."""
    alike = defaultdict(list)
    for number, sender in enumerate(senders):
        alike[sender.runs_of(group)].append(number)
    return {
        (numbers[number % len(numbers)], number): moves
        for (runs, numbers), (number, receiver) in product(alike.items(), enumerate(receivers))
        if (moves := list(overlaps(runs, receiver.runs_of(group))))
    }


def overlaps(sources: Sequence[Run], targets: Sequence[Run]) -> Iterator[Move]:
    for a, b in product(sources, targets):
        start, end = max(a.whole, b.whole), min(a.whole + a.length, b.whole + b.length)
        if start < end:
            yield Move(a.own + start - a.whole, b.own + start - b.whole, end - start)


def moves_between(
    senders: Holdings,
    receivers: Holdings,
    groups: Sequence[int],
    blocks: Sequence[int],
    targets: Sequence[int],
) -> Moves:
    """For blocks of those groups, with places that count from the start of each rank's pool."""
    by_group = {group: moves_in_a_block(senders, receivers, group) for group in set(groups)}
    found: Moves = defaultdict(list)
    for group, block, target in zip(groups, blocks, targets, strict=True):
        for (sender, receiver), moves in by_group[group].items():
            here = block * senders[sender].block_bytes
            there = target * receivers[receiver].block_bytes
            found[sender, receiver] += [Move(here + a, there + b, size) for a, b, size in moves]
    return found
