"""How a model's KV is cut into the pool's equal blocks."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class PoolLayout:
    """A page is one block for each group of layers. All groups have equally many layers."""

    groups: tuple[tuple[int, ...], ...]
    kv_heads: int
    head_dim: int
    page_size: int
    value_bytes: int

    @property
    def block_shape(self) -> tuple[int, ...]:
        """KV head outermost, so that a worker with some of the heads needs one piece of a block."""
        return self.kv_heads, len(self.groups[0]), 2, self.page_size, self.head_dim

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * self.value_bytes

    @property
    def page_bytes(self) -> int:
        return self.block_bytes * len(self.groups)
