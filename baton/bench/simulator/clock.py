"""Simulated time."""

import heapq
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

Action = Callable[[], None]
# It yields the seconds to sleep, or a list of waiters to join.
Process = Iterator[float | list[Action]]


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Action]] = []
        self._numbers = count()

    def __call__(self) -> float:
        return self.now

    def after(self, seconds: float, action: Action) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._numbers), action))

    def resume(self, process: Process) -> None:
        wait = next(process, None)
        if isinstance(wait, list):
            wait.append(partial(self.resume, process))
        elif wait is not None:
            self.after(wait, partial(self.resume, process))

    def run(self) -> None:
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()


class Soon:
    """Runs an action once, however often it is asked for within the delay."""

    def __init__(self, clock: Clock, delay: float, action: Action) -> None:
        self._clock, self._delay, self._action = clock, delay, action
        self._asked = False

    def __call__(self) -> None:
        if not self._asked:
            self._asked = True
            self._clock.after(self._delay, self._run)

    def _run(self) -> None:
        self._asked = False
        self._action()
