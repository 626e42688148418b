"""What the router says about workers that are groups of ranks."""

from collections.abc import Iterable
from typing import Any

from baton.protos.member_pb2 import RankGroup
from baton.services.router.fleet.link import WorkerLink
from baton.services.router.fleet.roster import Roster


def sizes(roster: Roster) -> dict[str, int]:
    """Under the names of SGLang's flags. They are a decode worker's, if there is one."""
    group = next((link.info for link in roster.decodes), roster.standard).group
    return {
        "tp_size": group.tp_size or 1,
        "pp_size": group.pp_size or 1,
        "dp_size": roster.replicas.count,
        "ep_size": group.ep_size or 1,
        "nnodes": group.nodes or 1,
    }


def describe_group(link: WorkerLink) -> dict[str, Any] | None:
    if not link.info.HasField("group"):
        return None
    group, ranks = link.info.group, link.info.group.ranks
    return {
        "id": group.id,
        **{name: getattr(group, name) for name in ("tp_size", "pp_size", "ep_size", "dp_size")},
        "dp_rank": group.dp_rank,
        "nnodes": group.nodes,
        "reduction": group.reduction or None,
        "ranks": [{f.name: getattr(r, f.name) for f in r.DESCRIPTOR.fields} for r in ranks],
    }


def devices(workers: Iterable[WorkerLink]) -> list[str]:
    """Such as "cuda:0 (NVIDIA H100)", once each, though workers may share one."""
    found: set[tuple[str | int, str]] = set()
    for link in workers:
        host, ranks = link.description.host, link.info.group.ranks
        found.add((host, link.info.device))
        found |= {(host if r.node == ranks[0].node else r.node, r.device) for r in ranks[1:]}
    return [device for _, device in found]


def in_words(roster: Roster) -> str:
    """Empty for one replica whose workers are each a process."""
    links = *roster.prefills, *roster.decodes
    parts = [f"{roster.replicas.count} replicas"] * (roster.replicas.count > 1)
    if any(link.info.HasField("group") for link in links):
        parts += dict.fromkeys(f"{link.role}: {group_in_words(link.info.group)}" for link in links)
    return "; ".join(parts)


def group_in_words(group: RankGroup) -> str:
    ways = {"TP": group.tp_size, "PP": group.pp_size}
    words = " x ".join(f"{way} {size}" for way, size in ways.items() if size > 1) or "one process"
    words += f" on {group.nodes} machines" * (group.nodes > 1)
    words += f", EP {group.ep_size}" * (group.ep_size > 1)
    words += f", attention in {group.dp_size} workers" * (group.dp_size > 1)
    return words + f", reducing through {group.reduction}" * bool(group.reduction)
