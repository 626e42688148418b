"""The buffers that ops read and write. They are allocated once, so that a step can be replayed."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from baton.kernels.device import HOST, Device
from baton.kernels.forms import Activation, Routing
from baton.kernels.quantized import Weight

# The orders of bytes that LayerCache describes.
PageLayout = Literal["cpu-1", "rows-1"]

# How one seat samples. The two lengths count from the start of the prompt.
SEAT_SETTINGS = np.dtype(
    [
        ("temperature", "f8"),  # 0 is greedy
        ("top_p", "f8"),
        ("min_p", "f8"),
        ("frequency_penalty", "f8"),
        ("presence_penalty", "f8"),
        ("repetition_penalty", "f8"),
        ("top_k", "i8"),  # below 1 keeps all
        ("seed", "i8"),
        ("prompt_length", "i8"),
        ("min_length", "i8"),  # no stop token is drawn for a position before this
        ("biased", "i8"),
        ("masked", "i8"),
    ]
)


@dataclass(frozen=True)
class Rows:
    """Activations, of which the first `count` rows belong to this step."""

    data: Tensor  # [capacity, width]
    count: Tensor  # [1], int32

    @property
    def live(self) -> Tensor:
        return self.data[: int(self.count)]

    def columns(self, start: int, stop: int) -> "Rows":
        return Rows(self.data[:, start:stop], self.count)

    def of(self, batch: "Batch") -> "Rows":
        """The same memory, for a batch that is no larger."""
        return Rows(self.data[: len(batch.seats)], batch.count)


@dataclass(frozen=True)
class Batch:
    """Whose each row is. A seat's rows are adjacent, at consecutive positions.

    A seat is a running request's row in the page tables and the sampling state.
    """

    count: Tensor  # [1], int32
    seats: Tensor  # [capacity], int32
    positions: Tensor  # [capacity], int32
    # The last position that each row sees, if that may be past its own. It never falls within a
    # seat, and the cache holds its key.
    reaches: Tensor | None = None

    def first(self, capacity: int) -> "Batch":
        reaches = None if self.reaches is None else self.reaches[:capacity]
        return Batch(self.count, self.seats[:capacity], self.positions[:capacity], reaches)

    def rows(self, width: int, device: Device = HOST, dtype: torch.dtype = torch.float32) -> Rows:
        data = device.zeros(len(self.seats), device.row_stride(width), dtype=dtype)
        return Rows(data[:, :width], self.count)


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # float32. It and the bias repeat along a wider row.
    bias: Tensor | None
    eps: float
    centered: bool  # layer norm, not RMS norm
    runs: int = 1  # that the weight covers

    @property
    def size(self) -> int:
        """The columns that are normalised together."""
        return len(self.weight) // self.runs


@dataclass(frozen=True)
class Scoring:
    """How attention turns the products of queries and keys into weights, in this order."""

    scale: float
    soft_cap: float | None = None  # cap * tanh(score / cap)
    slopes: Tensor | None = None  # [heads], float32: ALiBi takes this off for each token of age
    window: int | None = None  # a token sees no key of this age or more
    sinks: Tensor | None = None  # [heads], float32: the score of one more key, which has no value
    chunk: int | None = None  # or else, none before the last multiple of this


@dataclass(frozen=True)
class LayerCache:
    """One layer's part of the pool.

    Values are stored token by token, and in "rows-1" so are keys. In "cpu-1" keys are stored across
    the page, one 32-bit word of each token after another, so that a vector load gets the same
    dimensions of neighbouring tokens. Keys of fp8 go in pairs, like those of 16 bits.

    A latent cache has one head and only keys, token by token. A value is the end of its key.
    """

    data: Tensor  # [blocks, kv heads, keys and values, page_size, head_dim]
    # [seats, pages], int32. For a page that no row sees, it may name any block.
    page_table: Tensor
    layout: PageLayout
    latent: int = 0  # the size of a value, if it is latent
    # [2], float32; only with fp8. Keys and values are stored divided by them. A latent's are equal.
    scales: Tensor | None = None

    @property
    def keys(self) -> Tensor:
        """[blocks, page_size, kv heads, words, values in a word]"""
        blocks, heads, _, page_size, dim = self.data.shape
        is_across = self.layout == "cpu-1" and not self.latent
        per_word = min(4 // self.data.itemsize, 2) if is_across else dim
        return self.data[:, :, 0].view(blocks, heads, -1, page_size, per_word).movedim(3, 1)

    @property
    def values(self) -> Tensor:
        """[blocks, page_size, kv heads, a value's size]"""
        return self.data[:, :, -1, :, -self.latent :].movedim(2, 1)


@dataclass(frozen=True)
class Mixture:
    """Gated MLPs, of which each row takes a few."""

    up: Weight  # [experts, ...]: packed, with the outputs to activate and then their factors
    down: Weight  # [experts, ...]: packed
    width: int  # between the two
    routing: Routing
    activation: Activation
    up_bias: Tensor | None = None  # [experts, 2 * width], float32
    down_bias: Tensor | None = None  # [experts, outputs], float32
    # [experts], float32. It is added to the scores for choosing, but not for weighing.
    choice_bias: Tensor | None = None
    # In place of the activation, g * sigmoid(steepness * g) * (f + 1), where g is cut off above
    # the limit and the factor f on both sides: (steepness, limit).
    clamped: tuple[float, float] | None = None


@dataclass(frozen=True)
class LowRank:
    """What each slot's adapter adds to one matrix: (x @ down.T) @ up, over its first lines."""

    down: Tensor  # [slots, most rank, inputs]
    up: Tensor  # [slots, most rank, outputs]
    ranks: Tensor  # [slots], int32; 0 for an adapter that leaves this matrix alone
    slots: Tensor  # [seats], int32; -1 for a seat with no adapter
    # Each takes its equal share of the inputs to its share of the outputs.
    heads: int = 1


@dataclass(frozen=True)
class Convolution:
    """Each channel's weighted sum of its last few values, and then silu."""

    weight: Tensor  # [taps, channels], float32; the last tap is the row's own
    bias: Tensor | None  # [channels], float32
    state: Tensor  # [seats, taps - 1, channels], float32: the latest inputs, oldest first


@dataclass(frozen=True)
class Recurrence:
    """A matrix for each head, which decays and takes in each token's key times its value.

    With step = softplus(steps + step_bias), it is first multiplied by exp(-rate * step). Then
    Mamba-2 adds key x (step * value), and the delta rule key x (sigmoid(strength) * (value - key @
    state)). The output is query @ state + skip * value.
    """

    rates: Tensor  # [heads], float32
    step_bias: Tensor  # [heads], float32
    skips: Tensor | None  # [heads], float32
    state: Tensor  # [seats, heads, key size, value size], float32; contiguous within a seat


@dataclass(frozen=True)
class Commons:
    """Memory that the ranks of one host all map. It starts as zeros."""

    slots: Tensor  # [1 + 2 * ranks, bytes], uint8; each takes the most rows that a rank posts
    rank: int


@dataclass(frozen=True)
class SamplingState:
    """By seat, all that sampling needs beside the logits."""

    settings: Tensor  # [seats, bytes of SEAT_SETTINGS], uint8
    history: Tensor  # [seats, positions], int32: the prompt and the output
    bias: Tensor  # [seats, vocabulary], float32; read only for a biased seat
    stops: Tensor  # [seats, vocabulary], bool; read only before min_length
    # [seats, words], int32; read only for a masked seat. A bit for each token, from the lowest.
    # One of these is drawn, whatever else forbids them all.
    allowed: Tensor

    @classmethod
    def allocate(cls, seats: int, positions: int, vocab_size: int, device: Device = HOST) -> Self:
        return cls(
            device.zeros(seats, SEAT_SETTINGS.itemsize, dtype=torch.uint8),
            device.zeros(seats, positions, dtype=torch.int32),
            device.zeros(seats, vocab_size, dtype=torch.float32),
            device.zeros(seats, vocab_size, dtype=torch.bool),
            device.zeros(seats, -(-vocab_size // 32), dtype=torch.int32),
        )

    @property
    def records(self) -> np.ndarray:
        return self.settings.cpu().numpy().view(SEAT_SETTINGS)[:, 0]
