"""Where a request goes: pure functions that filter, score and pick."""

from collections.abc import Sequence
from dataclasses import dataclass

# A decode worker is much busier than the idlest with twice its requests, and this many more.
BUSIER_BY_REQUESTS = 4
BUSIER_BY_TOKENS = 2048
# A prefill worker with this many tokens still to compute has a long queue.
LONG_QUEUE_TOKENS = 16384


@dataclass(frozen=True)
class Candidate:
    id: str
    # Pages of the prompt's prefix.
    held: int
    # Requests for a decode worker, and tokens still to compute for a prefill worker.
    load: int


def best_holder(candidates: Sequence[Candidate], slack: int) -> Candidate:
    idlest = min(candidate.load for candidate in candidates)
    calm = (c for c in candidates if c.load < max(2 * idlest, idlest + slack))
    return max(calm, key=lambda candidate: (candidate.held, -candidate.load))


def choose_decode(candidates: Sequence[Candidate]) -> Candidate:
    return best_holder(candidates, BUSIER_BY_REQUESTS)


def choose_prefill(candidates: Sequence[Candidate], always: bool) -> Candidate | None:
    willing = [c for c in candidates if always or c.load < LONG_QUEUE_TOKENS]
    return best_holder(willing, BUSIER_BY_TOKENS) if willing else None
