"""Every op of `Ops` in plain torch. Its rounding may depend on the batch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.buffers import Batch, LayerCache, Norm, PageLayout, Rows, SamplingState, Scoring
from baton.kernels.device import HOST, Action, Device
from baton.kernels.ops import Activation
from baton.kernels.reference.sampling import sample_row

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
}


class ReferenceOps:
    numerics = "reference"
    dtype = torch.float32

    def __init__(self, device: Device = HOST) -> None:
        """It shares pages with the device's own kernels."""
        self.device = device
        self.page_layout: PageLayout = "rows-1" if device.queued else "cpu-1"
        self.weight_layout = None if device.queued else "plain-1"

    def pack(self, weight: Tensor) -> Tensor:
        return weight.contiguous()

    def buckets(self, capacity: int) -> list[int]:
        return [capacity]

    def capture(self, step: Callable[[], None], rows: int = 0) -> Action:
        return step

    def call(self, action: Action) -> None:
        action()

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
        runs = x.live.float().unflatten(1, (-1, *size))
        if norm.centered:
            runs = functional.layer_norm(runs, size, norm.weight, norm.bias, norm.eps)
        else:
            runs = functional.rms_norm(runs, list(size), norm.weight, norm.eps)
        out.live.copy_(runs.flatten(1))

    def activate(self, out: Rows, x: Rows, kind: Activation) -> None:
        first, *gated = x.live.float().split(out.data.shape[1], dim=1)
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
        self, out: Rows, queries: Rows, cache: LayerCache, batch: Batch, scoring: Scoring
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
                part[blocks].flatten(0, 1)[:length].flatten(2).float()
                for part in (cache.keys, cache.values)
            )
            grouped = queries.data[rows].float().unflatten(1, (keys.shape[1], -1, dim))
            products = torch.einsum("thgd,khd->hgtk", grouped, keys)
            ages = positions[:, None] - torch.arange(length, device=positions.device)
            weights = weigh(products.flatten(0, 1), ages, scoring).view(products.shape)
            out.data[rows] = torch.einsum("hgtk,khd->thgd", weights, values).flatten(1)

    def recall(self, out: Tensor, batch: Batch, state: SamplingState) -> None:
        count = int(batch.count)
        out[:count] = state.history[batch.seats[:count], batch.positions[:count]]

    def sample(self, out: Tensor, logits: Rows, batch: Batch, state: SamplingState) -> None:
        for row, values in enumerate(logits.live):
            seat, position = int(batch.seats[row]), int(batch.positions[row]) + 1
            out[row] = state.history[seat, position] = sample_row(values, state, seat, position)

    def log_softmax(self, x: Rows) -> None:
        x.live.copy_(x.live.log_softmax(dim=1))


def weigh(products: Tensor, ages: Tensor, scoring: Scoring) -> Tensor:
    """Attention's weights. `products` is [heads, tokens, keys], and `ages` [tokens, keys]."""
    scores = products * scoring.scale
    if scoring.soft_cap is not None:
        scores = (scores / scoring.soft_cap).tanh() * scoring.soft_cap
    if scoring.slopes is not None:
        scores -= scoring.slopes[:, None, None] * ages
    scores.masked_fill_((ages < 0) | (ages >= (scoring.window or torch.inf)), -torch.inf)
    if scoring.sinks is None:
        return scores.softmax(2)
    sinks = scoring.sinks[:, None, None].expand(-1, len(ages), 1)
    return torch.cat([scores, sinks], 2).softmax(2)[..., :-1].contiguous()
