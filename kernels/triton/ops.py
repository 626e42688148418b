"""`Ops` on the Triton kernels and cuBLAS. A captured step is a list of launches, or their graph."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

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
from baton.kernels.device import Action, QueuedDevice
from baton.kernels.forms import Activation, Folding
from baton.kernels.quantized import Weight, mapped
from baton.kernels.triton import (
    attention,
    experts,
    integers,
    low_rank,
    matmul,
    recurrent,
    routing,
    rowwise,
    sampling,
    tiles,
)
from baton.kernels.triton.launch import Chip

# Raised whenever a kernel's rounding changes.
KERNEL_VERSION = 1


@dataclass
class Recording:
    actions: list[Action] = field(default_factory=list)
    # Those of them that compute, and so have something to load when they first run.
    kernels: list[Action] = field(default_factory=list)
    tile_lists: dict[object, list[tiles.TileList]] = field(default_factory=dict)
    runs: dict[Tensor, recurrent.Runs] = field(default_factory=dict)
    segments: dict[Tensor, low_rank.Segments] = field(default_factory=dict)


def run_all(actions: list[Action]) -> None:
    for action in actions:
        action()


class TritonOps:
    weight_layout: str | None = None
    page_layout: PageLayout = "rows-1"

    def __init__(
        self, device: QueuedDevice, chip: Chip, dtype: torch.dtype, exact: bool, graph_rows: int
    ) -> None:
        """With `exact`, a row's bits depend on no other row. Larger buckets than `graph_rows` are
        launched kernel by kernel."""
        self.device, self.dtype = device, dtype
        self._chip, self._exact, self._graph_rows = chip, exact, graph_rows
        self.numerics = f"triton-{KERNEL_VERSION}-{chip.name}" + ("-exact" if exact else "")
        self._recording = Recording()
        self._scratches: dict[str, Tensor] = {}
        self._biases: dict[Tensor, Tensor] = {}

    def pack(self, weight: Weight) -> Weight:
        return mapped(weight, Tensor.contiguous)

    def reread_weights(self) -> None:
        for bias, narrow in self._biases.items():
            narrow.copy_(bias)

    def buckets(self, capacity: int) -> list[int]:
        """Padding is at most 7 rows, or an eighth."""
        sizes = [1, 2, 4, 8]
        while sizes[-1] < capacity:
            sizes.append(sizes[-1] + max(8, 2 ** sizes[-1].bit_length() // 16))
        return [size for size in sizes if size < capacity] + [capacity]

    def capture(self, step: Callable[[], None], rows: int = 0) -> Action:
        recording = self._recording = Recording()
        step()
        run, kernels = partial(run_all, recording.actions), partial(run_all, recording.kernels)
        if max(rows, 1) <= self._graph_rows:
            return self.device.graph(run, kernels)
        self.device.load(kernels)
        return run

    def call(self, action: Action) -> None:
        self._recording.actions.append(action)

    def _add(self, *kernels: Action) -> None:
        self._recording.actions += kernels
        self._recording.kernels += kernels

    def _scratch(self, name: str, size: int, dtype: torch.dtype) -> Tensor:
        """Shared by all captures, which come largest first."""
        if name not in self._scratches or len(self._scratches[name]) < size:
            self._scratches[name] = self.device.zeros(size, dtype=dtype)
        return self._scratches[name]

    def embed(self, out: Rows, table: Weight, ids: Tensor, add: bool = False) -> None:
        if isinstance(table, Tensor):
            self._add(rowwise.take(out, table, ids, add))
        else:
            self._add(matmul.embed(out, table, ids, add))

    def linear(self, out: Rows, x: Rows, weight: Weight, bias: Tensor | None) -> None:
        if isinstance(weight, Tensor):
            self._multiply_floats(out, x, weight, bias)
        elif weight.by_row:
            self._add(*integers.multiply(out, x, weight, bias, self._chip, self._scratch))
        else:
            self._add(matmul.multiply(out, x, weight[None], bias, self._chip))

    def _multiply_floats(self, out: Rows, x: Rows, weight: Tensor, bias: Tensor | None) -> None:
        """cuBLAS multiplies the whole bucket. What the padding holds reaches no other row."""
        widens, narrows = out.data.dtype != weight.dtype, x.data.dtype != weight.dtype
        # Torch gives float32 from a product of halves only on a GPU.
        if self._exact or narrows or (widens and (bias is not None or out.data.is_cpu)):
            self._add(matmul.multiply(out, x, weight[None], bias, self._chip))
        elif widens:
            self._add(partial(torch.mm, x.data, weight.t(), out.data.dtype, out=out.data))
        elif bias is None:
            self._add(partial(torch.mm, x.data, weight.t(), out=out.data))
        else:
            narrow = self._biases.setdefault(bias, bias.to(self.dtype))
            self._add(partial(torch.addmm, narrow, x.data, weight.t(), out=out.data))

    def linear_by_head(self, out: Rows, x: Rows, weights: Weight) -> None:
        self._add(matmul.multiply(out, x, weights, None, self._chip))

    def adapt(self, out: Rows, x: Rows | Tensor, adapters: LowRank, batch: Batch) -> None:
        known = self._recording.segments
        if batch.count not in known:
            known[batch.count], launches = low_rank.plan(batch, adapters, self.device)
            self._add(*launches)
        self._add(*low_rank.adapt(out, x, adapters, known[batch.count], self._scratch))

    def norm(self, out: Rows, x: Rows, norm: Norm, addend: Rows | None = None) -> None:
        self._add(rowwise.normalize(out, x, norm, addend))

    def activate(self, out: Rows, x: Rows, kind: Activation, factor: Rows | None = None) -> None:
        self._add(rowwise.activate(out, x, kind, factor))

    def add(self, out: Rows, x: Rows) -> None:
        self._add(rowwise.add(out, x))

    def scale(
        self, x: Rows, factor: float, soft_cap: float | None = None, clip: float | None = None
    ) -> None:
        self._add(rowwise.scale(x, factor, soft_cap, clip))

    def gather(self, out: Rows, x: Rows, rows: Tensor) -> None:
        self._add(rowwise.take(out, x.data, rows, add=False))

    def mix(
        self, out: Rows, x: Rows, logits: Rows, mixture: Mixture, chosen: Tensor | None = None
    ) -> None:
        self._add(*experts.mix(out, x, logits, mixture, chosen, self._chip, self._scratch))

    def route(self, chosen: Tensor, weights: Tensor, logits: Rows, mixture: Mixture) -> None:
        spare = routing.Choices.allocate(1, 1, self._scratch)
        self._add(routing.route(replace(spare, experts=chosen, weights=weights), logits, mixture))

    def _runs(self, batch: Batch) -> recurrent.Runs:
        known = self._recording.runs
        if batch.count not in known:
            known[batch.count], launch = recurrent.plan(batch, self.device)
            self._add(launch)
        return known[batch.count]

    def convolve(self, out: Rows, x: Rows, convolution: Convolution, batch: Batch) -> None:
        self._add(*recurrent.convolve(out, x, convolution, self._runs(batch)))

    def recur(
        self,
        out: Rows,
        qkv: tuple[Rows, Rows, Rows],
        steps: Rows,
        strengths: Rows | None,
        recurrence: Recurrence,
        batch: Batch,
    ) -> None:
        self._add(recurrent.recur(out, qkv, steps, strengths, recurrence, self._runs(batch)))

    def fold(self, state: Tensor, x: Rows, kind: Folding, batch: Batch) -> None:
        self._add(recurrent.fold(state, x, kind, self._runs(batch)))

    def write_kv(self, qkv: Rows, cache: LayerCache, batch: Batch, angles: Rows | None) -> None:
        self._add(rowwise.write_kv(qkv, cache, batch, angles))

    def attend(
        self, out: Rows, queries: Rows, cache: LayerCache, batch: Batch, scoring: Scoring
    ) -> None:
        shape, known = tiles.Shape.of(out, cache, scoring), self._recording.tile_lists
        if (key := (batch.count, shape)) not in known:
            tilings = tiles.choose_tilings(self._chip, shape, len(batch.seats), self._exact)
            planned = tiles.plan(batch, tilings, shape, self.device)
            known[key] = [tile_list for tile_list, _ in planned]
            self._add(*(launch for _, launch in planned))
        for listed in known[key]:
            self._add(*attention.attend(out, queries, cache, batch, scoring, listed, self._scratch))

    def recall(self, out: Tensor, batch: Batch, state: SamplingState) -> None:
        self._add(sampling.recall(out, batch, state))

    def sample(self, out: Tensor, logits: Rows, batch: Batch, state: SamplingState) -> None:
        self._add(*sampling.sample(out, logits, batch, state, self._chip, self._scratch))

    def log_softmax(self, x: Rows) -> None:
        self._add(rowwise.log_softmax(x))
