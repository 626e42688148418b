"""How long a worker's tokens take, by where they come from. The router places requests by it."""

from dataclasses import dataclass, field

# Fewer prompt tokens in a step say more about its fixed cost than about theirs.
FEWEST_PROMPT_TOKENS = 32


@dataclass
class Pace:
    """The seconds for one unit of work, fitted to what was seen lately."""

    half_life: float = 4096  # units
    units: float = 0.0
    spent: float = 0.0

    def observe(self, units: int, seconds: float) -> None:
        kept = 0.5 ** (units / self.half_life)
        self.units, self.spent = self.units * kept + units, self.spent * kept + seconds

    @property
    def seconds(self) -> float:
        """0 until something has been seen."""
        return self.spent / self.units if self.units else 0.0


@dataclass(frozen=True)
class Paces:
    """As in protos/member.proto."""

    compute: Pace = field(default_factory=Pace)
    host: Pace = field(default_factory=Pace)
    storage: Pace = field(default_factory=Pace)
    peer: Pace = field(default_factory=Pace)
    step: Pace = field(default_factory=lambda: Pace(half_life=64))

    def observe_step(self, jobs: int, tokens: int, seconds: float) -> None:
        if tokens == jobs:
            self.step.observe(1, seconds)
        elif tokens - jobs >= FEWEST_PROMPT_TOKENS:
            self.compute.observe(tokens, seconds)

    def seconds(self) -> dict[str, float]:
        return {name: pace.seconds for name, pace in vars(self).items()}
