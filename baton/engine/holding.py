"""Which bytes of a worker's blocks one of its ranks keeps.

Every rank has all of the pool's blocks, under the same numbers. Its own block has only its stage's
layers and its own heads, so pages have one form wherever they travel or are stored.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from baton.cache.layout import Group, PoolLayout
from baton.config.mesh import Mesh
from baton.models.sharding.cuts import own_heads
from baton.models.spec import ModelSpec
from baton.transfer.shards import Holding, Run


def own_layout(spec: ModelSpec, whole: PoolLayout, mesh: Mesh) -> PoolLayout:
    """Recurrent states are not split, so with those a block keeps its size."""
    model = spec.architecture
    held, is_last = mesh.layers(len(model.layers)), mesh.stage == mesh.pp - 1

    def own(group: Group) -> Group:
        heads, parts, dim = group.kind.cached
        kind = group.kind._replace(cached=(max(heads // mesh.parts, 1), parts, dim))
        if group.kind.drafts or model.two_way:  # An encoder's layers all use the first one's.
            return Group(group.layers if is_last or model.two_way else (), kind)
        return Group(tuple(layer for layer in group.layers if layer in held), kind)

    least = whole.block_bytes if whole.state_bytes else 0
    return replace(whole, groups=tuple(map(own, whole.groups)), least_block_bytes=least)


def holding_of(spec: ModelSpec, whole: PoolLayout, mesh: Mesh) -> Holding:
    own = own_layout(spec, whole, mesh)
    runs = [*kv_runs(whole, own, mesh), *state_runs(spec, whole, mesh)]
    return Holding(own.block_bytes, tuple(runs))


def kv_runs(whole: PoolLayout, own: PoolLayout, mesh: Mesh) -> Iterator[Run]:
    for number, (group, held) in enumerate(zip(whole.groups, own.groups, strict=True)):
        if not held.layers:
            continue
        count, layers, *rest = group.shape(whole.page_size)
        heads, unit = own_heads(count, mesh.parts, mesh.part), whole.value_bytes * math.prod(rest)
        first, length = group.layers.index(held.layers[0]), len(held.layers) * unit
        if held.layers == group.layers:
            yield Run(number, heads.start * length, 0, len(heads) * length)
            continue
        for n, head in enumerate(heads):
            yield Run(number, (head * layers + first) * unit, n * length, length)


def state_runs(spec: ModelSpec, whole: PoolLayout, mesh: Mesh) -> Iterator[Run]:
    starts = [4 * n for n in accumulate(spec.architecture.state_floats, initial=0)]
    held, size = mesh.layers(len(starts) - 1), whole.block_bytes
    for block in range(whole.state_blocks):
        first = max(starts[held.start] - block * size, 0)
        end = min(starts[held.stop] - block * size, size)
        if first < end:
            yield Run(len(whole.groups) + block, first, first, end - first)
