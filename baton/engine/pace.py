"""How long a worker's tokens take, by where they come from. The router places requests by it."""

import math
from collections.abc import Callable

# Fewer prompt tokens in a step say more about its fixed cost than about theirs.
FEWEST_PROMPT_TOKENS = 32
HALF_LIFE_TOKENS, HALF_LIFE_STEPS = 4096, 64
# A way that was slow is avoided, and so not measured again. Forgetting it gives it another try.
TRANSFER_SECONDS = 60.0


class Pace:
    """The seconds for one unit of work, fitted to what was seen lately."""

    def __init__(self, clock: Callable[[], float], half_life: int, lifetime: float) -> None:
        self._clock, self._half_life, self._lifetime = clock, half_life, lifetime
        self._units = self._spent = self._expiry = 0.0

    def observe(self, units: int, seconds: float) -> None:
        now = self._clock()
        kept = 0.5 ** (units / self._half_life) * (now < self._expiry)
        self._units, self._spent = self._units * kept + units, self._spent * kept + seconds
        self._expiry = now + self._lifetime

    @property
    def seconds(self) -> float:
        """0 until enough has been seen for a slow start not to count much."""
        known = self._units >= self._half_life / 2 and self._clock() < self._expiry
        return self._spent / self._units if known else 0.0


class Paces:
    """As in protos/member.proto."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.compute = Pace(clock, HALF_LIFE_TOKENS, math.inf)
        self.step = Pace(clock, HALF_LIFE_STEPS, math.inf)
        self.host, self.storage, self.peer = (
            Pace(clock, HALF_LIFE_TOKENS, TRANSFER_SECONDS) for _ in range(3)
        )

    def observe_step(self, jobs: int, tokens: int, seconds: float) -> None:
        if tokens == jobs:
            self.step.observe(1, seconds)
        elif tokens - jobs >= FEWEST_PROMPT_TOKENS:
            self.compute.observe(tokens, seconds)

    def seconds(self) -> dict[str, float]:
        return {name: pace.seconds for name, pace in vars(self).items()}
