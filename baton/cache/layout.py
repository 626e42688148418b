"""How a model's KV and recurrent state are cut into the pool's equal blocks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

# The share of a page's blocks that may stay empty, for groups that are larger and so fewer.
MOST_PADDING = 1 / 8


class Kind(NamedTuple):
    """What the layers of a group have in common."""

    # For each token: heads, parts (keys and values, or one latent), and their size.
    cached: tuple[int, int, int]
    window: int | None = None
    drafts: bool = False


class Group(NamedTuple):
    layers: tuple[int, ...]
    kind: Kind

    def shape(self, page_size: int) -> tuple[int, ...]:
        """KV head outermost, so that a worker with some of the heads needs one piece of a block."""
        heads, parts, dim = self.kind.cached
        return heads, len(self.layers), parts, page_size, dim


def grouped(kinds: Mapping[int, Kind]) -> tuple[Group, ...]:
    """From each layer's kind. The model's own come first, and of them those with no window."""
    order = sorted(set(kinds.values()), key=lambda kind: (kind.drafts, kind.window or 0))
    alike = {kind: tuple(layer for layer in kinds if kinds[layer] == kind) for kind in order}
    size = {kind: math.prod(kind.cached) for kind in order}
    least = max(size.values())
    most = max(least, min(size[kind] * len(alike[kind]) for kind in order if not kind.drafts))

    def cut(block: int) -> tuple[Group, ...]:
        steps = ((kind, layers, block // size[kind]) for kind, layers in alike.items())
        return tuple(
            Group(layers[start : start + step], kind)
            for kind, layers, step in steps
            for start in range(0, len(layers), step)
        )

    blocks = {block for each in size.values() for block in range(each, most + 1, each)}
    taken = {block: block * len(cut(block)) for block in blocks if block >= least}
    allowed = max(
        (1 + MOST_PADDING) * sum(map(size.__getitem__, kinds.values())), min(taken.values())
    )
    return cut(max(block for block in taken if taken[block] <= allowed))


@dataclass(frozen=True)
class PoolLayout:
    """A page of tokens takes one block for each group of layers that still sees it."""

    groups: tuple[Group, ...]
    page_size: int
    value_bytes: int
    state_bytes: int = 0
    # For a rank that holds a part of each block.
    least_block_bytes: int = 0

    @property
    def block_bytes(self) -> int:
        values = max(math.prod(group.shape(self.page_size)) for group in self.groups)
        return max(self.value_bytes * values, self.least_block_bytes)

    @property
    def page_bytes(self) -> int:
        return self.block_bytes * len(self.groups)

    @property
    def state_blocks(self) -> int:
        return -(-self.state_bytes // self.block_bytes)

    @property
    def state_pages(self) -> int:
        return -(-self.state_bytes // self.page_bytes)
