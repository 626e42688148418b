"""Attention over paged keys and values."""

import torch
from torch import Tensor

from baton.kernels.buffers import Norm, Rows, Scoring
from baton.models import architecture
from baton.models.reader import Reader
from baton.models.rope import halves_order
from baton.models.workspace import Step


class Attention:
    def __init__(self, block: architecture.Attention, reader: Reader) -> None:
        self._block, self._layer = block, reader.layer or 0
        heads, dim = block.heads, block.head_dim
        # Where each begins in "qkv", after any gates.
        self._queries = heads * dim * block.gated
        self._keys = self._queries + heads * dim
        self._values = self._keys + block.kv_heads * dim
        self._end = self._values + block.kv_heads * dim
        self._order = halves_order(block.rope, dim)

        self._qkv, self._out = reader.linear("qkv", self._into_halves), reader.linear("out")
        parts = (("query_norm", heads), ("key_norm", block.kv_heads)) if block.qk_norm else ()
        self._norms = [self._norm(reader, *part) for part in parts]
        self._scoring = Scoring(
            block.scale or dim**-0.5,
            block.soft_cap,
            slopes=reader.by_head(alibi_slopes) if block.alibi else None,
            window=block.window,
            sinks=reader.floats("sinks", (heads,)) if block.sinks else None,
            chunk=block.chunk,
        )

    def write(self, step: Step, x: Rows) -> None:
        ops, block, qkv = step.ops, self._block, step.rows("qkv", self._end)
        step.linear(qkv, x, self._qkv)
        if block.clip:
            ops.scale(qkv, 1.0, clip=block.clip)
        queries, keys = (
            qkv.columns(self._queries, self._keys),
            qkv.columns(self._keys, self._values),
        )
        for heads, norm in zip((queries, keys), self._norms, strict=False):
            ops.norm(heads, heads, norm)
        if block.sharpening:
            ops.activate(queries, step.by_position("sharpening", self._gains), "identity", queries)
        cache, angles = step.space.caches[self._layer], step.angles(block.rope)
        ops.write_kv(qkv.columns(self._queries, self._end), cache, step.batch, angles)

    def carried(self, step: Step) -> Rows:
        return step.rows("qkv", self._end).columns(0, self._keys)

    def read(self, step: Step, out: Rows, carried: Rows) -> None:
        attended = step.rows("attended", self._keys - self._queries)
        queries, cache = carried.columns(self._queries, self._keys), step.space.caches[self._layer]
        step.ops.attend(attended, queries, cache, step.batch, self._scoring)
        if self._block.gated:
            step.ops.activate(attended, carried.columns(0, self._queries), "sigmoid", attended)
        step.linear(out, attended, self._out)

    def _into_halves(self, tensor: Tensor) -> Tensor:
        if not (self._block.rope and self._block.rope.interleaved):
            return tensor
        rows = torch.arange(self._end)
        heads = rows[self._queries : self._values].view(-1, self._block.head_dim)
        heads.copy_(heads[:, self._order])
        return tensor[rows]

    def _norm(self, reader: Reader, part: str, heads: int) -> Norm:
        kind, dim = self._block.qk_norm, self._block.head_dim
        if kind == "plain":
            return Norm(reader.placed(torch.ones(dim)), None, reader.model.norm_eps, False)
        shape = (heads, dim) if kind == "own" else (dim,)
        return reader.norm(part, *shape, arrange=lambda weight: weight[..., self._order])

    def _gains(self, positions: int) -> Tensor:
        assert self._block.sharpening
        period, strength = self._block.sharpening
        return 1 + strength * (torch.arange(1, positions + 1)[:, None] // period).log1p()


def alibi_slopes(heads: int) -> Tensor:
    """A geometric series for a power of two of the heads. The others fall between its terms."""
    most = 2 ** (heads.bit_length() - 1)
    steps = torch.cat([torch.arange(1, most + 1), torch.arange(heads - most) + 0.5])
    slopes: Tensor = 2 ** (-8 * steps / most)
    return slopes
