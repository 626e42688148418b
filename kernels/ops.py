"""The op interface that every back end implements.

Ops write into preallocated buffers, and read every size and index from tensors. They are called
inside `capture`, whose result replays them on whatever the buffers then hold.
"""

from collections.abc import Callable
from typing import Literal, Protocol

import torch
from torch import Tensor

from baton.kernels.buffers import Batch, LayerCache, Norm, PageLayout, Rows, SamplingState, Scoring
from baton.kernels.device import Action, Device

Activation = Literal["silu", "gelu_tanh", "gelu"]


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

    def pack(self, weight: Tensor) -> Tensor:
        """Lay an [outputs, inputs] matrix out as `linear` and `embed` take it."""

    def buckets(self, capacity: int) -> list[int]:
        """The sizes to capture a step for, rising to `capacity`. A batch takes the first fit."""

    def capture(self, step: Callable[[], None], rows: int = 0) -> Action:
        """Return a function that does what the ops called by `step` do, for a bucket of `rows`.

        It may run them once, so counts must be zero or true.
        """

    def call(self, action: Action) -> None:
        """Ask something of the device at this point of the step."""

    def embed(self, out: Rows, table: Tensor, ids: Tensor, add: bool = False) -> None:
        """Set each row to the packed table's row for its id, or add that to it."""

    def linear(self, out: Rows, x: Rows, weight: Tensor, bias: Tensor | None) -> None:
        """out = x @ weight.T + bias"""

    def norm(self, out: Rows, x: Rows, norm: Norm, addend: Rows | None = None) -> None:
        """Add `addend` into x, then normalise each run of columns as long as the norm's weight."""

    def activate(self, out: Rows, x: Rows, kind: Activation) -> None:
        """Where x is twice as wide as out, its second half multiplies the activated first."""

    def gather(self, out: Rows, x: Rows, rows: Tensor) -> None:
        """out[i] = x[rows[i]]"""

    def write_kv(self, qkv: Rows, cache: LayerCache, batch: Batch, rope: Tensor | None) -> None:
        """Rotate queries and keys in place, and store keys and values.

        `rope` is [positions, head_dim]: the cosines, then the sines.
        """

    def attend(
        self, out: Rows, queries: Rows, cache: LayerCache, batch: Batch, scoring: Scoring
    ) -> None:
        """Causal attention over the cache, which already holds this step's keys."""

    def recall(self, out: Tensor, batch: Batch, state: SamplingState) -> None:
        """Each row's token, from the history."""

    def sample(self, out: Tensor, logits: Rows, batch: Batch, state: SamplingState) -> None:
        """Choose the token that follows each row, and add it to the history. The logits stay."""

    def log_softmax(self, x: Rows) -> None:
        """In place."""
