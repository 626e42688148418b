"""The op interface that every back end implements.

Ops write into preallocated buffers, and read every size and index from tensors. They are called
inside `capture`, whose result replays them on whatever the buffers then hold.
"""

from collections.abc import Callable
from typing import Protocol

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
from baton.kernels.device import Action, Device
from baton.kernels.forms import Activation, Folding
from baton.kernels.quantized import Weight


class Ops(Protocol):
    # Back ends with one tag give the same bits.
    numerics: str
    # Names what `pack` makes. It changes whenever the layout does, since packed weights are stored.
    # None if they are not worth storing.
    weight_layout: str | None
    page_layout: PageLayout
    # Of the activations that matmuls read and write. The residual and the logits are float32.
    dtype: torch.dtype

    @property
    def device(self) -> Device: ...

    def pack(self, weight: Weight) -> Weight:
        """Lay an [outputs, inputs] matrix out as `linear` and `embed` take it."""

    def reread_weights(self) -> None:
        """Tensors that captured steps use have been given new values."""

    def buckets(self, capacity: int) -> list[int]:
        """The sizes to capture a step for, rising to `capacity`. A batch takes the first fit."""

    def capture(self, step: Callable[[], None], rows: int = 0) -> Action:
        """Return a function that does what the ops called by `step` do, for a bucket of `rows`.

        It may run them once, so counts must be zero or true.
        """

    def call(self, action: Action) -> None:
        """Ask something of the device at this point of the step."""

    def embed(self, out: Rows, table: Weight, ids: Tensor, add: bool = False) -> None:
        """Set each row to the packed table's row for its id, or add that to it."""

    def linear(self, out: Rows, x: Rows, weight: Weight, bias: Tensor | None) -> None:
        """out = x @ weight.T + bias"""

    def linear_by_head(self, out: Rows, x: Rows, weights: Weight) -> None:
        """Each of a stack of packed weights takes its equal share of the columns of out and x."""

    def adapt(self, out: Rows, x: Rows | Tensor, adapters: LowRank, batch: Batch) -> None:
        """Add what each row's adapter makes of x. Ids in its place stand for unit vectors."""

    def norm(self, out: Rows, x: Rows, norm: Norm, addend: Rows | None = None) -> None:
        """Add `addend` into x, then normalise each run of `norm.size` columns. out may be x."""

    def activate(self, out: Rows, x: Rows, kind: Activation, factor: Rows | None = None) -> None:
        """out = kind(x) * factor. x may be a single column, and out may be either of them."""

    def add(self, out: Rows, x: Rows) -> None:
        """out += x"""

    def scale(
        self, x: Rows, factor: float, soft_cap: float | None = None, clip: float | None = None
    ) -> None:
        """In place and in this order: times the factor, cap * tanh(x / cap), and within ±clip."""

    def gather(self, out: Rows, x: Rows, rows: Tensor) -> None:
        """out[i] = x[rows[i]], except where that is negative. Of x, only the data counts."""

    def mix(
        self, out: Rows, x: Rows, logits: Rows, mixture: Mixture, chosen: Tensor | None = None
    ) -> None:
        """Choose each row's experts by its float32 logits, and sum their outputs in id order.

        `chosen` gets their ids in that order: [capacity, Routing.chosen], int32 and contiguous.
        """

    def route(self, chosen: Tensor, weights: Tensor, logits: Rows, mixture: Mixture) -> None:
        """Only the choice of `mix`. `weights` is like `chosen`, in float32."""

    def convolve(self, out: Rows, x: Rows, convolution: Convolution, batch: Batch) -> None:
        """It moves each seat's state on. out is not x."""

    def recur(
        self,
        out: Rows,
        qkv: tuple[Rows, Rows, Rows],
        steps: Rows,
        strengths: Rows | None,
        recurrence: Recurrence,
        batch: Batch,
    ) -> None:
        """Token by token, moving each seat's state on. With strengths, by the delta rule.

        Steps and strengths have a column for each head. Adjacent heads may share a query and a key.
        """

    def fold(self, state: Tensor, x: Rows, kind: Folding, batch: Batch) -> None:
        """Takes the rows in order into their seats' float32 rows. Position 0 begins anew."""

    def write_kv(self, qkv: Rows, cache: LayerCache, batch: Batch, angles: Rows | None) -> None:
        """Rotate queries and keys in place, and store keys and values. A latent has no values.

        `angles` has each row's cosines and then its sines, in float32. As many of a head's first
        columns turn: each of the first half with its like in the second.
        """

    def attend(
        self, out: Rows, queries: Rows, cache: LayerCache, batch: Batch, scoring: Scoring
    ) -> None:
        """Attention over the cache, which already holds this step's keys."""

    def recall(self, out: Tensor, batch: Batch, state: SamplingState) -> None:
        """Each row's token, from the history."""

    def sample(self, out: Tensor, logits: Rows, batch: Batch, state: SamplingState) -> None:
        """Choose the token that follows each row, and add it to the history. The logits stay."""

    def log_softmax(self, x: Rows) -> None:
        """In place."""
