"""Every op of `Ops` in plain torch. Its rounding may depend on the batch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.buffers import Batch, LayerCache, Norm, Rows, SamplingState
from baton.kernels.ops import Activation
from baton.kernels.reference.sampling import sample_row

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
}


class ReferenceOps:
    numerics = "reference"
    weight_layout = "plain-1"

    def pack(self, weight: Tensor) -> Tensor:
        return weight.contiguous()

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return step

    def embed(self, out: Rows, table: Tensor, ids: Tensor, add: bool = False) -> None:
        rows = table[ids[: int(out.count)]]
        out.live.copy_(out.live + rows if add else rows)

    def linear(self, out: Rows, x: Rows, weight: Tensor, bias: Tensor | None) -> None:
        product = functional.linear(x.live.to(weight.dtype), weight)
        out.live.copy_(product if bias is None else product + bias)

    def norm(self, out: Rows, x: Rows, norm: Norm, addend: Rows | None = None) -> None:
        if addend is not None:
            x.live.add_(addend.live)
        size = norm.weight.shape
        runs = x.live.unflatten(1, (-1, *size))
        if norm.centered:
            runs = functional.layer_norm(runs, size, norm.weight, norm.bias, norm.eps)
        else:
            runs = functional.rms_norm(runs, list(size), norm.weight, norm.eps)
        out.live.copy_(runs.flatten(1))

    def activate(self, out: Rows, x: Rows, kind: Activation) -> None:
        first, *gated = x.live.split(out.data.shape[1], dim=1)
        activated = ACTIVATIONS[kind](first)
        out.live.copy_(activated * gated[0] if gated else activated)

    def gather(self, out: Rows, x: Rows, rows: Tensor) -> None:
        out.live.copy_(x.data[rows[: int(out.count)]])

    def write_kv(self, qkv: Rows, cache: LayerCache, batch: Batch, rope: Tensor | None) -> None:
        _, kv_heads, _, page_size, dim = cache.data.shape
        heads = qkv.live.unflatten(1, (-1, dim))
        seats, positions = batch.seats[: len(heads)], batch.positions[: len(heads)]
        if rope is not None:
            cos, sin = rope[positions, None].chunk(2, dim=-1)
            a, b = heads[:, :-kv_heads].chunk(2, dim=-1)
            heads[:, :-kv_heads] = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
        keys, values = heads[:, -2 * kv_heads :].to(cache.data.dtype).chunk(2, dim=1)
        slots = cache.page_table[seats, positions // page_size], positions % page_size
        cache.keys[slots] = keys.unflatten(2, cache.keys.shape[3:])
        cache.values[slots] = values

    def attend(
        self, out: Rows, queries: Rows, cache: LayerCache, batch: Batch, scale: float
    ) -> None:
        *_, page_size, dim = cache.data.shape
        seats, counts = batch.seats[: int(batch.count)].unique_consecutive(return_counts=True)
        start = 0
        for seat, count in zip(seats.tolist(), counts.tolist(), strict=True):
            rows = slice(start, start + count)
            start += count
            positions = batch.positions[rows]
            length = int(positions[-1]) + 1
            blocks = cache.page_table[seat, : -(-length // page_size)]
            keys, values = (
                part[blocks].flatten(0, 1)[:length].flatten(2).float().transpose(0, 1)[None]
                for part in (cache.keys, cache.values)
            )
            result = functional.scaled_dot_product_attention(
                queries.data[rows].unflatten(1, (-1, dim)).transpose(0, 1)[None],
                keys,
                values,
                attn_mask=torch.arange(length) <= positions[:, None],
                scale=scale,
                enable_gqa=True,
            )
            out.data[rows] = result[0].transpose(0, 1).flatten(1)

    def sample(self, out: Tensor, logits: Rows, batch: Batch, state: SamplingState) -> None:
        for row, values in enumerate(logits.live):
            seat, position = int(batch.seats[row]), int(batch.positions[row]) + 1
            out[row] = sample_row(values, state, seat, position)

    def log_softmax(self, x: Rows) -> None:
        x.live.copy_(x.live.log_softmax(dim=1))
