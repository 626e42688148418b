"""Every op of `Ops` in plain torch. Its rounding may depend on the batch."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.buffers import (
    Batch,
    Convolution,
    LayerCache,
    LowRank,
    Mixture,
    Norm,
    PageLayout,
    Recurrence,
    Rows,
    SamplingState,
    Scoring,
)
from baton.kernels.device import HOST, Action, Device
from baton.kernels.forms import Activation, Folding
from baton.kernels.quantized import Weight, floats_of, mapped
from baton.kernels.reference import experts, recurrent
from baton.kernels.reference.activations import ACTIVATIONS
from baton.kernels.reference.sampling import sample_row


class ReferenceOps:
    numerics = "reference"
    dtype = torch.float32

    def __init__(self, device: Device = HOST) -> None:
        """It shares pages with the device's own kernels."""
        self.device = device
        self.page_layout: PageLayout = "rows-1" if device.queued else "cpu-1"
        self.weight_layout = None if device.queued else "plain-1"

    def pack(self, weight: Weight) -> Weight:
        return mapped(weight, Tensor.contiguous)

    def reread_weights(self) -> None:
        pass

    def buckets(self, capacity: int) -> list[int]:
        return [capacity]

    def capture(self, step: Callable[[], None], rows: int = 0) -> Action:
        return step

    def call(self, action: Action) -> None:
        action()

    def embed(self, out: Rows, table: Weight, ids: Tensor, add: bool = False) -> None:
        ids = ids[: int(out.count)]
        rows = table[ids] if isinstance(table, Tensor) else table.rows(ids).dequantized()
        out.live.copy_(out.live + rows if add else rows)

    def linear(self, out: Rows, x: Rows, weight: Weight, bias: Tensor | None) -> None:
        weight = floats_of(weight)
        product = functional.linear(x.live.to(weight.dtype), weight)
        out.live.copy_(product if bias is None else product + bias)

    def linear_by_head(self, out: Rows, x: Rows, weights: Weight) -> None:
        weights = floats_of(weights)
        heads = x.live.to(weights.dtype).unflatten(1, (len(weights), -1))
        out.live.copy_(torch.einsum("thi,hoi->tho", heads, weights).flatten(1))

    def adapt(self, out: Rows, x: Rows | Tensor, adapters: LowRank, batch: Batch) -> None:
        for seat, rows in rows_by_seat(batch):
            if (slot := int(adapters.slots[seat])) < 0 or not (rank := int(adapters.ranks[slot])):
                continue
            down, up = (
                each[slot, :rank].float().unflatten(1, (adapters.heads, -1))
                for each in (adapters.down, adapters.up)
            )
            if isinstance(x, Rows):
                heads = x.data[rows].float().unflatten(1, (adapters.heads, -1))
                low = torch.einsum("thi,rhi->rht", heads, down)
            else:
                low = down[:, :, x[rows]]
            out.data[rows] += torch.einsum("rht,rho->tho", low, up).flatten(1)

    def norm(self, out: Rows, x: Rows, norm: Norm, addend: Rows | None = None) -> None:
        if addend is not None:
            x.live.add_(addend.live)
        runs = x.live.float().unflatten(1, (-1, norm.runs, norm.size))
        normalize = functional.layer_norm if norm.centered else functional.rms_norm
        scaled = normalize(runs, [norm.size], eps=norm.eps).flatten(2) * norm.weight
        out.live.copy_((scaled if norm.bias is None else scaled + norm.bias).flatten(1))

    def activate(self, out: Rows, x: Rows, kind: Activation, factor: Rows | None = None) -> None:
        activated = ACTIVATIONS[kind](x.live.float())
        out.live.copy_(activated * factor.live if factor else activated)

    def add(self, out: Rows, x: Rows) -> None:
        out.live.add_(x.live)

    def scale(
        self, x: Rows, factor: float, soft_cap: float | None = None, clip: float | None = None
    ) -> None:
        y = x.live.float() * factor
        y = (y / soft_cap).tanh() * soft_cap if soft_cap else y
        x.live.copy_(y.clamp(-clip, clip) if clip else y)

    def gather(self, out: Rows, x: Rows, rows: Tensor) -> None:
        rows = rows[: int(out.count)]
        out.live.copy_(torch.where(rows[:, None] < 0, out.live, x.data[rows]))

    def mix(
        self, out: Rows, x: Rows, logits: Rows, mixture: Mixture, chosen: Tensor | None = None
    ) -> None:
        if chosen is not None:
            self.route(chosen, torch.empty_like(chosen, dtype=torch.float32), logits, mixture)
        out.live.copy_(experts.mix(x.live.float(), logits.live, mixture))

    def route(self, chosen: Tensor, weights: Tensor, logits: Rows, mixture: Mixture) -> None:
        taken, weighed = experts.route(logits.live, mixture)
        chosen[: len(taken)] = taken.nonzero()[:, 1].view(-1, mixture.routing.chosen)
        weights[: len(taken)] = weighed[taken].view(-1, mixture.routing.chosen)

    def convolve(self, out: Rows, x: Rows, convolution: Convolution, batch: Batch) -> None:
        for seat, rows in rows_by_seat(batch):
            out.data[rows] = recurrent.convolve(x.data[rows].float(), convolution, seat)

    def recur(
        self,
        out: Rows,
        qkv: tuple[Rows, Rows, Rows],
        steps: Rows,
        strengths: Rows | None,
        recurrence: Recurrence,
        batch: Batch,
    ) -> None:
        for row, seat in enumerate(batch.seats[: int(batch.count)].tolist()):
            query, key, value, step = (part.data[row].float() for part in (*qkv, steps))
            strength = strengths.data[row].float() if strengths else None
            out.data[row] = recurrent.recur(query, key, value, step, strength, recurrence, seat)

    def fold(self, state: Tensor, x: Rows, kind: Folding, batch: Batch) -> None:
        for seat, rows in rows_by_seat(batch):
            before = int(batch.positions[rows.start])
            state[seat] = recurrent.fold(state[seat], before, x.data[rows].float(), kind)

    def write_kv(self, qkv: Rows, cache: LayerCache, batch: Batch, angles: Rows | None) -> None:
        _, kv_heads, _, page_size, dim = cache.data.shape
        heads = qkv.live.unflatten(1, (-1, dim))
        seats, positions = batch.seats[: len(heads)], batch.positions[: len(heads)]
        turned = heads if cache.latent else heads[:, :-kv_heads]
        if angles:
            cos, sin = angles.live[:, None].chunk(2, dim=-1)
            part = turned[..., : angles.data.shape[1]]
            a, b = part.chunk(2, dim=-1)
            part.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1))
        slots = cache.page_table[seats, positions // page_size], positions % page_size
        keys = narrowed(turned[:, -kv_heads:], cache, 0)
        cache.keys[slots] = keys.unflatten(2, cache.keys.shape[3:])
        if not cache.latent:
            cache.values[slots] = narrowed(heads[:, -kv_heads:], cache, 1)

    def attend(
        self, out: Rows, queries: Rows, cache: LayerCache, batch: Batch, scoring: Scoring
    ) -> None:
        *_, page_size, dim = cache.data.shape
        for seat, rows in rows_by_seat(batch):
            positions = batch.positions[rows, None]
            last = positions if batch.reaches is None else batch.reaches[rows, None]
            first = oldest_seen(positions, scoring)
            held = torch.arange(int(first[0]), int(last[-1]) + 1, device=positions.device)
            slots = cache.page_table[seat, held // page_size], held % page_size
            keys, values = (part[slots].flatten(2).float() for part in (cache.keys, cache.values))
            if cache.scales is not None:
                keys, values = keys * cache.scales[0], values * cache.scales[1]
            grouped = queries.data[rows].float().unflatten(1, (keys.shape[1], -1, dim))
            products = torch.einsum("thgd,khd->hgtk", grouped, keys)
            ages, seen = positions - held, (first <= held) & (held <= last)
            weights = weigh(products.flatten(0, 1), ages, seen, scoring).view(products.shape)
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


def narrowed(x: Tensor, cache: LayerCache, part: int) -> Tensor:
    if cache.scales is not None:
        largest = torch.finfo(cache.data.dtype).max
        x = (x.float() / cache.scales[part]).clamp(-largest, largest)
    return x.to(cache.data.dtype)


def rows_by_seat(batch: Batch) -> Iterator[tuple[int, slice]]:
    seats, counts = batch.seats[: int(batch.count)].unique_consecutive(return_counts=True)
    for seat, count, stop in torch.stack([seats, counts, counts.cumsum(0)], 1).tolist():
        yield seat, slice(stop - count, stop)


def oldest_seen(positions: Tensor, scoring: Scoring) -> Tensor:
    if scoring.chunk:
        return positions - positions % scoring.chunk
    return (positions + 1 - scoring.window).clamp(min=0) if scoring.window else positions * 0


def weigh(products: Tensor, ages: Tensor, seen: Tensor, scoring: Scoring) -> Tensor:
    """Attention's weights. `products` is [heads, tokens, keys], and the others [tokens, keys]."""
    scores = products * scoring.scale
    if scoring.soft_cap is not None:
        scores = (scores / scoring.soft_cap).tanh() * scoring.soft_cap
    if scoring.slopes is not None:
        scores -= scoring.slopes[:, None, None] * ages
    scores.masked_fill_(~seen, -torch.inf)
    if scoring.sinks is None:
        return scores.softmax(2)
    sinks = scoring.sinks[:, None, None].expand(-1, len(ages), 1)
    return torch.cat([scores, sinks], 2).softmax(2)[..., :-1].contiguous()
