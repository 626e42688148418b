"""Divides a machine's GPUs, NUMA nodes and cores among workers. `sizes` has each one's ranks."""

from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path
from typing import Any

from baton.config.errors import StartupError
from baton.config.host import usable_cores
from baton.config.settings import Settings

# A worker's --numa-node: none, one for all its ranks, or one for each.
Nodes = tuple[int, ...]


def deal_nodes(named: Nodes, sizes: list[int]) -> list[Nodes]:
    if len(named) <= 1:
        return [named] * len(sizes)
    if len(named) == len(sizes):
        return [(node,) for node in named]
    if len(named) == sum(sizes):
        rest = iter(named)
        return [tuple(islice(rest, size)) for size in sizes]
    by_rank = f", or of their {sum(sizes)} ranks here" * (sum(sizes) > len(sizes))
    raise StartupError(
        f"--numa-node: name one node, or one for each of the {len(sizes)} workers{by_rank}"
    )


def share_gpus(ids: range, sizes: list[int], prefills: int) -> list[dict[str, Any]]:
    """One for each rank while they last, decode workers first; then from the first GPU again."""
    taken: dict[int, range] = {}
    end = 0
    for worker in (*range(prefills, len(sizes)), *range(prefills)):
        start = end if end + sizes[worker] <= len(ids) else 0
        taken[worker] = ids[start : (end := start + sizes[worker])]
    users = Counter(gpu for gpus in taken.values() for gpu in gpus)
    return [
        {"base_gpu_id": gpus[0], "local_workers": max(users[gpu] for gpu in gpus)}
        for _, gpus in sorted(taken.items())
    ]


def share_cores(
    settings: Settings, nodes: list[Nodes], sizes: list[int], folder: Path
) -> list[dict[str, Any]]:
    """Workers whose cores are too few for all of them take turns."""
    # By node, the threads of each worker that is on it. None is the whole machine.
    threads: dict[int | None, list[int]] = defaultdict(list)
    for own, size in zip(nodes, sizes, strict=True):
        for node, ranks in Counter(own * (size // len(own)) if own else [None] * size).items():
            threads[node].append(ranks * (settings.threads or max(usable_cores(node) // ranks, 1)))
    crowded = {node for node, counts in threads.items() if sum(counts) > usable_cores(node)}
    busy = sum(max(counts) if node in crowded else sum(counts) for node, counts in threads.items())
    # A worker has one turn file, however many nodes it is on.
    straddles = any(len(set(own)) > 1 and crowded.intersection(own) for own in nodes)
    # Under a CPU quota, even workers on different nodes may have to take turns.
    all_take_turns = busy > usable_cores() or None in crowded or straddles

    def turn_file(own: Nodes) -> str | None:
        if all_take_turns:
            return str(folder / "turn")
        return str(folder / f"turn-{own[0]}") if crowded.intersection(own) else None

    return [{"turn_file": settings.turn_file or turn_file(own)} for own in nodes]
