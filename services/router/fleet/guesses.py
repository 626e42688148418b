"""The pages that a worker probably holds, because their prompts were sent to it."""

from collections import OrderedDict
from collections.abc import Callable, Sequence


class Guesses:
    def __init__(self, capacity: int, lifetime: float, clock: Callable[[], float]) -> None:
        self._capacity, self._lifetime, self._clock = capacity, lifetime, clock
        self._expiry: OrderedDict[bytes, float] = OrderedDict()

    def add(self, hashes: Sequence[bytes]) -> None:
        now = self._clock()
        # Leaves first, which is the order in which the worker evicts.
        for page_hash in reversed(hashes):
            self._expiry[page_hash] = now + self._lifetime
            self._expiry.move_to_end(page_hash)
        while self._expiry and (
            len(self._expiry) > self._capacity or next(iter(self._expiry.values())) < now
        ):
            self._expiry.popitem(last=False)

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._expiry and self._expiry[page_hash] >= self._clock()

    def clear(self) -> None:
        self._expiry.clear()
