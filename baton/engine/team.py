"""The processes that take a step together, as one of them sees the others.

All run the same code on the same plans, and the leader alone samples. This team has one member;
`ranks/group.py` has the other kind.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import numpy as np
from torch import Tensor

from baton.config.errors import StartupError
from baton.config.mesh import ALONE
from baton.config.settings import Settings
from baton.engine.steps import Feed
from baton.kernels.device import Action
from baton.kernels.ops import Ops
from baton.models.resident import Resident
from baton.models.share import WHOLE, Share
from baton.models.spec import ModelSpec
from baton.models.workspace import Workspace
from baton.transfer.arena import Arena

if TYPE_CHECKING:
    from baton.engine.loop import Engine
    from baton.engine.part import Part, Start

P = ParamSpec("P")
T = TypeVar("T")


class Team:
    mesh = ALONE

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """If one fails to start within, the others are told why."""
        yield

    def begin(self, start: "Start") -> "Start":
        """The leader's."""
        return start

    def share(self, settings: Settings, spec: ModelSpec, ops: Ops) -> Share:
        """Raises StartupError if the model cannot be divided so."""
        return WHOLE

    def loaded(self, resident: Resident) -> None:
        """It is told of the weights that steps will read."""

    def gather(self, name: str, value: T) -> list[T]:
        """While it starts: each rank's value, as MessagePack would carry it."""
        return [value]

    def check_alike(self, what: str, value: object) -> None:
        """Ranks that give None are not compared."""
        told = enumerate(self.gather(what, None if value is None else repr(value)))
        (leader, first), *others = [each for each in told if each[1]] or [(0, None)]
        for rank, other in others:
            if other != first:
                raise StartupError(
                    f"all ranks need the same {what}: {leader} has {first}, and {rank} {other}"
                )

    def exchange_bytes(self, spec: ModelSpec, rows: int) -> int:
        """What sending a step's rows to their experts takes on the device, for a while."""
        return 0

    def lead(self, engine: "Engine", part: "Part") -> Arena:
        """Has the others take the engine's steps too. Returns all their pools as one."""
        return part.arena

    def everywhere(self, name: str, work: Callable[P, T]) -> Callable[P, list[T]]:
        """Each rank offers its own work. The leader's call does all of them."""
        return lambda *given, **named: [work(*given, **named)]

    def from_leader(self, name: str, work: Callable[[str], bytes]) -> Callable[[str], bytes]:
        """For work on files that only the leader's machine may have."""
        return work

    @contextlib.contextmanager
    def changing_weights(self, change: str) -> Iterator[None]:
        """Entered by a leader with no step in flight. No other worker's step uses them within."""
        yield

    @contextlib.contextmanager
    def taking_weights(self) -> Iterator[None]:
        """Entered by each rank, while its tensors are set to what it has loaded."""
        yield

    def relayed(self, forward: Action, feed: Feed, share: Share, space: Workspace) -> Action:
        """Takes the rows from the stage before, and hands them to the next."""
        return forward

    def tell(self, tokens: Tensor, to_all_stages: bool) -> bool:
        """Sets them to the leader's, in the last stage or in all. False where it has not."""
        return False

    def decide(self, choices: np.ndarray) -> np.ndarray:
        """The leader's."""
        return choices

    def close(self) -> None:
        """Ends the others."""


SOLO = Team()
