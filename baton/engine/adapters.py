"""Pages adapters into the device's slots, beside the steps. A job waits only for its own.

Slots go to adapters in the order of the queue. When one finds them all in use, the least urgent
or else the oldest is closed to the jobs behind it, so that steady traffic starves no other adapter.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain

from baton.engine.job import Job
from baton.engine.loop import Engine
from baton.engine.team import Team
from baton.models.adapters.files import pairs_in
from baton.models.adapters.slots import Slots

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Slot:
    number: int
    digest: str = ""
    is_loading: bool = False
    # When it was filled, and when a job was last given it.
    since: float = 0.0
    used: float = 0.0


class Shelf:
    """The adapters that a process keeps in host memory, as its slots take them."""

    def __init__(self, slots: Slots, read: Callable[[str], bytes], kept: int, team: Team) -> None:
        """`read` finds an adapter by its digest."""
        self.slots = slots
        self._arranged = lru_cache(kept)(lambda digest: slots.arranged(pairs_in(read(digest))))
        self.fill = team.everywhere("fill a slot", self._fill)
        for shapes in team.gather("modules", slots.shapes):
            slots.shapes |= {module: (rows, columns) for module, (rows, columns) in shapes.items()}

    @property
    def reads(self) -> int:
        return self._arranged.cache_info().misses

    def _fill(self, slot: int, digest: str) -> None:
        self.slots.device.enter()
        self.slots.fill(slot, self._arranged(digest))


class Adapters:
    def __init__(self, engine: Engine, shelf: Shelf) -> None:
        self.slots, self.loads, self.pinned = shelf.slots.room.slots, 0, list[str]()
        self._engine, self._scheduler, self._shelf = engine, engine.scheduler, shelf
        self._slots = [Slot(number) for number in range(self.slots)]
        # Those whose jobs may be seated now.
        self._open: dict[str, Slot] = {}
        self._thread = ThreadPoolExecutor(1, "adapters")
        engine.before_seating.append(self._share_out)
        engine.scheduler.conditions.append(self._has_slot)

    @property
    def resident(self) -> list[str]:
        return [slot.digest for slot in self._slots if slot.digest]

    @property
    def in_use(self) -> set[str]:
        return set(filter(None, map(needed_by, self._scheduler.running.values())))

    @property
    def reads(self) -> int:
        return self._shelf.reads

    def _has_slot(self, job: Job) -> bool:
        if slot := self._open.get(digest := needed_by(job)):
            job.adapter_slot, slot.used = slot.number, time.monotonic()
        return bool(slot or not digest)

    def _wanted(self) -> dict[str, Job | None]:
        """In order, each with the first job that waits for it."""
        waiting, wanted = self._scheduler.waiting, dict[str, Job | None].fromkeys(self.pinned)
        for job in chain(filter(None, [waiting.overdue_if_waiting()]), waiting):
            if (digest := needed_by(job)) and self._engine.gate.lets_in(job):
                wanted.setdefault(digest, job)
        return wanted

    def _share_out(self) -> None:
        self._open = {}
        if not (wanted := self._wanted()):
            return
        users: dict[str, list[Job]] = {}
        for job in filter(needed_by, self._scheduler.running.values()):
            users.setdefault(job.request.adapter, []).append(job)
        holding = {slot.digest: slot for slot in self._slots}
        left = {slot for slot in self._slots if not slot.is_loading}
        for digest, first in wanted.items():
            if not left:
                break
            if (slot := holding.get(digest)) is None:
                left.remove(slot := min(left, key=partial(reluctance, users=users, wanted=wanted)))
                if slot.digest not in users:
                    self._load(slot, digest)
                elif first:
                    self._scheduler.displace(users[slot.digest], first)
            elif slot in left:
                left.remove(slot)
                self._open[digest] = slot

    def _load(self, slot: Slot, digest: str) -> None:
        def ended(load: asyncio.Future[list[None]]) -> None:
            slot.is_loading = False
            if error := load.exception():
                slot.digest = ""
                self._give_up(digest, error)
            self._engine.wake()

        slot.digest, slot.is_loading, self.loads = digest, True, self.loads + 1
        slot.since = slot.used = time.monotonic()
        load = self._thread.submit(self._shelf.fill, slot.number, digest)
        asyncio.wrap_future(load).add_done_callback(ended)

    def _give_up(self, digest: str, error: BaseException) -> None:
        log.error("the requests for an adapter fail: %s", error)
        self.pinned = [each for each in self.pinned if each != digest]
        for job in [job for job in self._scheduler.waiting if needed_by(job) == digest]:
            self._engine.fail(job, f"the adapter cannot be loaded: {error}", "worker")


def needed_by(job: Job) -> str:
    return job.request.adapter if job.request.computes else ""


def reluctance(
    slot: Slot, users: Mapping[str, list[Job]], wanted: Collection[str]
) -> tuple[float, ...]:
    """Among busy slots the choice must not change while the chosen one empties."""
    if jobs := users.get(slot.digest):
        return 2, max(job.request.priority for job in jobs), slot.since, slot.number
    return slot.digest in wanted, slot.used, slot.number
