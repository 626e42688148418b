"""One text from the series of the router and its workers, labelled with whose they are."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import count

from prometheus_client import Metric
from prometheus_client.registry import Collector

from baton.services.router.fleet.link import Link, WorkerLink
from baton.services.router.fleet.roster import Roster
from baton.services.router.submission import LAST_IN_LINE


class Ranks:
    """A worker's `dp_rank`: the lowest that is free in its role when it joins.

    Under --dp-size, one that takes requests has its replica's.
    """

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._ranks: dict[Link, int] = {}
        roster.watchers.append(self._review)

    def of(self, link: Link) -> int:
        """It must not be dead."""
        replica = self._roster.replicas.of(link) if isinstance(link, WorkerLink) else None
        return self._ranks[link] if replica is None else replica

    def _review(self) -> None:
        living = [link for link in self._roster.links.values() if link.state != "dead"]
        self._ranks = {link: self._ranks[link] for link in living if link in self._ranks}
        for link in living:
            if link not in self._ranks:
                taken = {rank for other, rank in self._ranks.items() if other.role == link.role}
                self._ranks[link] = next(rank for rank in count() if rank not in taken)


class Merged(Collector):
    def __init__(self, low_priorities_first: bool) -> None:
        self._low_first = low_priorities_first
        self._families: dict[str, Metric] = {}

    def add(self, families: Iterable[Metric], /, **whose: str) -> None:
        for family in families:
            empty = Metric(family.name, family.documentation, family.type)
            # A worker's blank urgency and its lowest both stand for no priority.
            values: defaultdict[tuple[str, frozenset[tuple[str, str]]], float] = defaultdict(float)
            for sample in family.samples:
                if not sample.name.endswith("_created"):
                    labels = sample.labels | whose
                    if "worker" in whose and "urgency" in labels:
                        labels["priority"] = self._priority(labels.pop("urgency"))
                    values[sample.name, frozenset(labels.items())] += sample.value
            for (name, pairs), value in values.items():
                self._families.setdefault(family.name, empty).add_sample(name, dict(pairs), value)

    def _priority(self, urgency: str) -> str:
        """What the client gave, from what `rank` made of it for the workers."""
        if urgency == str(LAST_IN_LINE):
            return ""
        is_number = urgency.removeprefix("-").isdigit()
        return str(~int(urgency)) if is_number and self._low_first else urgency

    def collect(self) -> Iterable[Metric]:
        return self._families.values()
