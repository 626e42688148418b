"""Records which experts the tokens choose. Workers always count, so a record is a difference."""

import asyncio
from typing import Any

import numpy as np

from baton.protos.member_pb2 import ExpertLoadRequest, ExpertLoadResponse
from baton.services.router.errors import RequestError, unavailable
from baton.services.router.fleet.link import WorkerLink
from baton.services.router.fleet.roster import Roster
from baton.services.router.profile import ask_each

PATIENCE_SECONDS = 30.0
NOT_STARTED = "no record has been started; call /start_expert_distribution_record first"

Reading = dict[WorkerLink, ExpertLoadResponse]


class ExpertRecord:
    def __init__(self, roster: Roster) -> None:
        self._roster, self._turn = roster, asyncio.Lock()
        # While it records: the counts that it began at, by worker id.
        self._before: dict[str, np.ndarray] | None = None
        # Once it has stopped.
        self._counts: np.ndarray | None = None

    async def start(self) -> None:
        async with self._turn:
            self._begin_at(await self._read())

    async def stop(self) -> None:
        async with self._turn:
            self._counts, self._before = self._recorded(await self._read()), None

    async def dump(self) -> dict[str, Any]:
        """A record that has not been stopped begins again, as in SGLang."""
        async with self._turn:
            counts = self._recorded(reading := await self._read())
            if self._before is not None:
                self._begin_at(reading)
        groups = [
            {
                "id": link.info.group.id,
                "role": link.role,
                "ep_size": link.info.group.ep_size,
                "placement": [layer.placement[:] for layer in load.layers],
            }
            for link, load in reading.items()
        ]
        return {"logical_count": counts.tolist(), "groups": groups}

    def _begin_at(self, reading: Reading) -> None:
        self._before = {link.id: table(load) for link, load in reading.items()}

    def _recorded(self, reading: Reading) -> np.ndarray:
        """A group that has died since took its counts along, and a new one began at 0."""
        if (before := self._before) is not None:
            grown = [table(load) - before.get(link.id, 0) for link, load in reading.items()]
            return np.asarray(np.sum(grown, axis=0))
        if self._counts is None:
            raise RequestError(None, NOT_STARTED)
        return self._counts

    async def _read(self) -> Reading:
        if not (workers := self._roster.workers.values()):
            raise unavailable("no worker is running")
        replies, problems = await ask_each(
            (link for link in workers if link.info.group.ep_size > 1),
            lambda link: link.member.ExpertLoad(ExpertLoadRequest(), timeout=PATIENCE_SECONDS),
        )
        if problems:
            raise unavailable("; ".join(problems))
        # A group's first worker answers for all of it.
        reading = {link: load for link, load in replies.items() if width(load)}
        if not reading:
            raise RequestError(None, "no worker counts the load of experts: that needs --ep-size")
        return reading


def width(load: ExpertLoadResponse) -> int:
    return max((len(layer.tokens) for layer in load.layers), default=0)


def table(load: ExpertLoadResponse) -> np.ndarray:
    """[layers, experts]"""
    counts = np.zeros((len(load.layers), width(load)), np.int64)
    for row, layer in zip(counts, load.layers, strict=True):
        row[: len(layer.tokens)] = layer.tokens
    return counts
