"""Which expert lies in each slot. A share of the experts is a run of equally many slots."""

import heapq
from pathlib import Path

import numpy as np

from baton.config.errors import StartupError
from baton.models.architecture import Architecture, Experts
from baton.models.source import read_json


def in_order(experts: int, slots: int) -> np.ndarray:
    return np.arange(slots) % experts


def share_loads(placement: np.ndarray, loads: np.ndarray, shares: int) -> np.ndarray:
    """Copies of an expert take equal parts of its load."""
    copies = np.bincount(placement, minlength=len(loads))
    return np.asarray((loads / copies)[placement].reshape(shares, -1).sum(1))


def balanced(loads: np.ndarray, slots: int, shares: int) -> np.ndarray:
    """Spare slots go to the busiest copies. Each copy, busiest first, joins the idlest share."""
    copies = np.ones(len(loads), np.int64)
    busiest = [(-float(load), expert) for expert, load in enumerate(loads)]
    heapq.heapify(busiest)
    for _ in range(slots - len(loads)):
        _, expert = heapq.heappop(busiest)
        copies[expert] += 1
        load = loads[expert] / copies[expert] if copies[expert] < shares else -copies[expert]
        heapq.heappush(busiest, (-float(load), expert))

    each, totals = loads / copies, [0.0] * shares
    members: list[list[int]] = [[] for _ in range(shares)]
    order = np.argsort(-each, kind="stable")
    for expert in order.repeat(copies[order]).tolist():
        with_room = (n for n in range(shares) if len(members[n]) < slots // shares)
        _, _, share = min((totals[n], expert in members[n], n) for n in with_room)
        members[share].append(expert)
        totals[share] += each[expert]
    return np.array([sorted(own) for own in members]).flatten()


def with_fewest_moves(new: np.ndarray, old: np.ndarray, shares: int) -> np.ndarray:
    """The same shares, in which an expert that stays keeps its slot."""
    placement = []
    for wanted, held in zip(*(x.reshape(shares, -1).tolist() for x in (new, old)), strict=True):
        kept = [wanted.pop(wanted.index(expert)) if expert in wanted else None for expert in held]
        placement += [wanted.pop() if expert is None else expert for expert in kept]
    return np.array(placement)


def read_loads(name: str, model: Architecture) -> dict[int, np.ndarray]:
    """Those of --init-expert-location, by layer."""
    if name.strip().lower() == "trivial":
        return {}
    counts = {n: x.mlp.count for n, x in enumerate(model.layers) if isinstance(x.mlp, Experts)}
    try:
        rows = read_json(Path(name).expanduser())["logical_count"]
        loads = {layer: np.array(rows[layer], np.float64) for layer in counts}
        fits = all(
            loads[n].shape == (count,) and loads[n].min() >= 0 for n, count in counts.items()
        )
        if fits and len(rows) == len(model.layers):
            return loads
    except StartupError as error:
        raise StartupError(f"--init-expert-location: {error}") from None
    except (LookupError, TypeError, ValueError):
        pass
    raise StartupError(
        f"--init-expert-location: {name} needs a `logical_count` with a list for each of the "
        f"model's {len(model.layers)} layers, which has each of that layer's experts' tokens"
    )
