"""The ranks of each role's workers, from Launch's keys for them and from the flags."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from baton.config.errors import StartupError
from baton.config.mesh import Mesh, check_parallel_flags, divisors, either
from baton.config.settings import Role, Settings
from baton.deploy.spec import WORKERS, Spec

# Whoever starts a worker's processes sets these.
OF_A_NODE = ("node_rank", "dist_init_addr")


@dataclass(frozen=True)
class Layout:
    # The spec's, with --tp-size settled, and without those that differ between pods.
    flags: dict[str, Any]
    # Of each role that has workers.
    meshes: dict[Role, Mesh]


def lay_out(spec: Spec) -> Layout:
    """`gpus` and `nodes_per_worker` describe the larger role. The other takes what it needs."""
    for name in OF_A_NODE:
        spec.notice(name, "has no effect: Baton tells each of a worker's nodes its place")
    flags = {name: v for name, v in spec.flags.items() if name not in (*OF_A_NODE, "nnodes")}
    nodes = agreed(spec, "nodes_per_worker", "nnodes") or 1
    roles = [role for role in WORKERS if spec.fixed(role) != 0]
    if not all(own := [flags.get(f"{role}_tp_size", 0) for role in roles]):
        flags["tp_size"] = agreed(spec, "num_shards", "tp_size") or usual_tp(spec, nodes)
    else:
        flags["tp_size"] = max(own)
        for key in ("num_shards", "tp_size"):
            spec.notice(key, "has no effect: each role has a size of its own")
    meshes = {role: on_one_node(spec, Settings(**flags), role) for role in roles}
    per_node = ranks_per_node(spec, max(meshes.values(), key=lambda mesh: mesh.size), nodes)
    for role, mesh in meshes.items():
        fewest = next(n for n in divisors(mesh.size) if mesh.size // n <= per_node)
        if fewest > nodes:
            keys = f"{role}_tp_size", "num_shards", "tp_size", "nodes_per_worker", "nnodes"
            spec.refuse(
                given(spec, *keys),
                f"gives a {role} worker {mesh.size} ranks, which do not divide evenly among up to "
                f"{nodes} nodes of {per_node}: {per_node} or {per_node * nodes} would",
            )
        meshes[role] = replace(mesh, nodes=fewest)
    return Layout(flags, meshes)


def given(spec: Spec, *keys: str) -> str:
    return next(key for key in keys if key in spec.origins)


def agreed(spec: Spec, key: str, flag: str) -> int | None:
    """The number that Launch's key and our flag are two names for."""
    ours: int | None = spec.flags.get(flag)
    theirs: int | None = getattr(spec, key)
    if ours and theirs and ours != theirs:
        spec.refuse(flag, f"is {ours}, but `{key}` is {theirs}: they are one size, so give one")
    return ours or theirs


def usual_tp(spec: Spec, nodes: int) -> int:
    """A rank for each GPU, or else as few as leave no node without one."""
    stages: int = spec.flags.get("pp_size", 1)
    if not spec.gpus:
        return nodes // math.gcd(nodes, stages)
    if spec.gpus > 1 and spec.copies:
        spec.refuse(
            "gpus",
            f"counts one worker's, and `dp_size` makes {spec.copies} workers: "
            "say with `num_shards` how many GPUs split each layer",
        )
    if (ranks := spec.gpus * nodes) % stages:
        sizes = either(divisors(ranks))
        spec.refuse("pp_size", f"must divide a worker's {ranks} GPUs: {sizes} would, not {stages}")
    return ranks // stages


def on_one_node(spec: Spec, settings: Settings, role: Role) -> Mesh:
    try:
        return check_parallel_flags(settings, role)
    except StartupError as error:
        named = (name.replace("-", "_") for name in re.findall(r"--([a-z-]+)", str(error)))
        spec.refuse(given(spec, *named, "name"), f"is refused: {error}")


def ranks_per_node(spec: Spec, mesh: Mesh, nodes: int) -> int:
    ranks = f"{mesh.size} ranks" if mesh.size > 1 else "1 rank"
    if mesh.size % nodes:
        complaint = f"must divide a worker's {ranks}: {either(divisors(mesh.size))} would"
        spec.refuse(given(spec, "nodes_per_worker", "nnodes"), f"{complaint}, not {nodes}")
    per_node = mesh.size // nodes
    if spec.gpus and spec.gpus != per_node:
        remedies = [f"`gpus: {per_node}`"]
        if mesh.size % spec.gpus == 0:
            remedies.append(f"`nodes_per_worker: {mesh.size // spec.gpus}`")
        if spec.gpus * nodes % mesh.pp == 0:
            remedies.append(f"a tensor-parallel size of {spec.gpus * nodes // mesh.pp}")
        spec.refuse(
            "gpus",
            f"is {spec.gpus} on each node, but a worker has {ranks} on {nodes}, and a rank takes "
            f"one GPU: {' or '.join(remedies)} would agree",
        )
    return per_node
