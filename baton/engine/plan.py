"""The seam between the scheduler and the runner: one step's plan, and its result."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from baton.engine.request import Request, Scores
from baton.models.adapters import Room

# A prompt is scored this many rows at a time, since a row of logits is a whole vocabulary.
SCORED_ROWS = 64


@dataclass(frozen=True)
class Drafting:
    most: int = 0  # for one seat in one step
    seats: int = 0  # that may draft in one step
    by_ngram: bool = False  # and not by a model
    adaptive: bool = True


@dataclass(frozen=True)
class Limits:
    seats: int
    step_tokens: int
    # Without chunking a prompt is one step, even if it is longer than step_tokens.
    chunked: bool
    max_length: int
    # A step runs over by up to this many tokens, rather than end in a span that attends both ways.
    span: int = 0
    drafting: Drafting = Drafting()
    adapters: Room | None = None
    reports_routes: bool = False
    # Of a pipeline; and the most seats that decode in one of its steps, if not an even share.
    stages: int = 1
    micro_batch: int | None = None

    @property
    def steps_in_flight(self) -> int:
        """One runs while the next is queued behind it, so that the model never waits for Python.

        With more, a step would compute a token that was drawn in vain before a jump. A pipeline has
        one for each stage: with more, its seats would stay apart in more and smaller batches.
        """
        return max(self.stages, 2)

    @property
    def rows(self) -> int:
        whole = 0 if self.chunked else self.max_length + self.seats
        return max(self.step_tokens + self.span, whole)

    @property
    def picked_rows(self) -> int:
        """Those whose logits there is room for."""
        return min(max(self.seats, SCORED_ROWS), self.rows)

    @property
    def verified_rows(self) -> int:
        return min(self.picked_rows, self.step_tokens)


@dataclass(frozen=True)
class Seating:
    """A request that takes a seat, with its tokens so far."""

    seat: int
    request: Request
    tokens: list[int]
    # The blocks of the recurrent state that it goes on from, if any.
    state: Sequence[int] = ()
    # Its media's embeddings, each with its first position.
    inlays: Sequence[tuple[int, Any]] = ()
    adapter_slot: int = -1


@dataclass(frozen=True)
class Masks:
    """The tokens that some seats may draw."""

    seats: np.ndarray
    bits: np.ndarray  # [seats, words], as SamplingState.allowed


@dataclass(frozen=True)
class Drafts:
    """By index into a plan's arrays. Each seat of such a plan computes one position, and draws."""

    counts: np.ndarray  # of the positions after its end
    tokens: np.ndarray | None  # [seats, most], unless a model drafts them


class Referee(Protocol):
    def accepts(self, seat: int, token: int) -> bool:
        """Whether the seat goes on after drawing this. Raises ValueError if its grammar fails."""

    def masks(self, seats: Sequence[int]) -> Masks | None: ...


@dataclass(frozen=True)
class Plan:
    """It names positions, not tokens, so it can be made before the last step's tokens are known."""

    seatings: list[Seating]
    # New entries of the page tables: a seat, a page's number, a layer group, and the block.
    mappings: list[tuple[int, int, int, int]]
    # Parallel arrays: each seat computes the positions from start to end, and may draw a token.
    seats: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    draws: np.ndarray
    # By index into those arrays, the positions that score the prompt token after them.
    scored: dict[int, range]
    # Tokens that were appended without being drawn: a seat, the first one's position, and they.
    jumps: list[tuple[int, int, list[int]]] = field(default_factory=list)
    # They need the last step's tokens, so they come while this step's model runs.
    masks: Future[Masks] | None = None
    # Seats whose recurrent state is saved after the step, and into which blocks.
    saves: list[tuple[int, list[int]]] = field(default_factory=list)
    drafts: Drafts | None = None
    # By index again, the positions whose hidden states are wanted. Accepted drafts add theirs.
    shown: dict[int, range] = field(default_factory=dict)
    # And those whose experts are.
    routed: dict[int, range] = field(default_factory=dict)
    referee: Referee | None = None
    # For the stages of a pipeline that do not draw: each seat's token at its start.
    firsts: np.ndarray | None = None


@dataclass(frozen=True)
class Result:
    """By index into the plan's arrays."""

    tokens: np.ndarray  # Meaningless where none was drawn.
    scores: dict[int, Scores] = field(default_factory=dict)
    prompt_scores: dict[int, list[Scores]] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)
    # For each that had drafts, those that come before its token; and the seconds to make them.
    accepted: dict[int, list[int]] = field(default_factory=dict)
    drafting: float = 0.0
    hidden: dict[int, np.ndarray] = field(default_factory=dict)
    routes: dict[int, np.ndarray] = field(default_factory=dict)


# A result or, from a device that is still at work on it, a function that waits for it.
Outcome = Result | Callable[[], Result]
