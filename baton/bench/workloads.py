"""Makes the requests of each round."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np
from numpy.random import Generator

from baton.bench.shapes import Counted, Shape
from baton.config.errors import StartupError


@dataclass(frozen=True)
class Turn:
    prompt: np.ndarray | str
    output_len: int


@dataclass(frozen=True)
class Chat:
    """Each turn is sent once the one before it has its answer."""

    turns: Sequence[Turn]
    arrival: float = 0.0  # seconds into the round


@dataclass(frozen=True)
class Workload:
    name: str
    rounds: Iterator[list[Chat]]
    concurrency: int | None
    counted: Counted = "output"


def draw(rng: Generator, ids: range, count: int) -> np.ndarray:
    return rng.integers(ids.start, ids.stop, count, np.int32)


def synthetic(shape: Shape, rng: Generator, ids: range) -> Iterator[list[Chat]]:
    def chat(prefix: np.ndarray) -> Chat:
        whole = np.concatenate([prefix, draw(rng, ids, shape.turns * shape.input_len)])
        ends = map(shape.prompt_len, range(1, shape.turns + 1))
        return Chat([Turn(whole[:end], shape.output_len) for end in ends])

    while True:
        prefixes = [draw(rng, ids, shape.prefix_len) for _ in range(shape.groups)]
        # The groups alternate, as unrelated users would.
        yield [chat(prefix) for prefix in prefixes * shape.chats_per_group]


def sampled(
    exchanges: Sequence[tuple[str, str]],
    count: int,
    output_len: Callable[[str, str], int | None],
    rng: Generator,
) -> Iterator[list[Chat]]:
    """No question comes again before all have come. One with no output length is skipped."""
    shuffled = (exchanges[index] for index in rng.permutation(len(exchanges)))
    chats = cycle(
        Chat([Turn(question, length)])
        for question, answer in shuffled
        if (length := output_len(question, answer))
    )
    while its_chats := list(islice(chats, count)):
        yield its_chats
    raise StartupError("no conversation fits in --sharegpt-context-len")


def paced(rounds: Iterator[list[Chat]], rate: float, rng: Generator) -> Iterator[list[Chat]]:
    """Arrivals become a Poisson process, unless the rate is infinite."""
    for chats in rounds:
        if rate < math.inf:
            times = [0.0, *rng.exponential(1 / rate, len(chats) - 1).cumsum().tolist()]
            chats = [replace(chat, arrival=at) for chat, at in zip(chats, times, strict=True)]
        yield chats
