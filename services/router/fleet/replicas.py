"""The workers that take requests, as the --dp-size replicas that clients see."""

from collections.abc import Sequence
from typing import TypeVar

from baton.services.router.errors import RequestError
from baton.services.router.fleet.link import WorkerLink

W = TypeVar("W", bound=WorkerLink)


class Replicas:
    def __init__(self, count: int, addresses: Sequence[str]) -> None:
        """`baton serve` lists its decode workers first, so one that restarts keeps its number."""
        self.count = count
        self._places = {address: place for place, address in enumerate(addresses)}
        # A worker that leaves keeps its number, but is no member.
        self._numbers: dict[WorkerLink, int] = {}
        self.members: list[list[WorkerLink]] = [[] for _ in range(count)]

    def of(self, link: WorkerLink) -> int | None:
        """None on a server that is one replica."""
        return self._numbers.get(link) if self.count > 1 else None

    def check(self, field: str, number: int | None) -> None:
        if number and self.count == 1:
            raise RequestError(field, "a server with no --dp-size does not support a rank but 0")
        if number and not 0 <= number < self.count:
            raise RequestError(field, f"must be from 0 to {self.count - 1}")

    def narrow(self, links: list[W], number: int | None) -> list[W]:
        """Those of this replica. While it has none, any will do."""
        if number is None:
            return links
        return [link for link in links if self._numbers.get(link) == number] or links

    def seat(self, takers: Sequence[WorkerLink]) -> None:
        self._numbers = {link: n for link, n in self._numbers.items() if link.state != "dead"}
        self.members = [[] for _ in range(self.count)]
        for link in sorted(takers, key=lambda link: link not in self._numbers):
            if link not in self._numbers:
                self._numbers[link] = self._vacancy_for(link)
            self.members[self._numbers[link]].append(link)
        # As when a worker's successor has joined before it left.
        for number, own in enumerate(self.members):
            if own:
                continue
            fullest = max(self.members, key=len)
            if len(fullest) > 1 and not self._has_own_number(fullest[-1]):
                own.append(fullest.pop())
                self._numbers[own[0]] = number

    def _has_own_number(self, link: WorkerLink) -> bool:
        """Its place in a group with data-parallel attention."""
        return link.info.group.dp_size == self.count

    def _vacancy_for(self, link: WorkerLink) -> int:
        if self._has_own_number(link):
            return link.info.group.dp_rank
        place = self._places.get(link.address)
        return min(range(self.count), key=lambda n: (len(self.members[n]), n != place))
