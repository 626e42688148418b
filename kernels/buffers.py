"""The buffers that ops read and write. They are allocated once, so that a step can be replayed."""

import math
import mmap
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from baton.config.host import prefer_huge_pages

# Rows start on cache lines.
ROW_ALIGNMENT = 16

# Names the order of bytes that LayerCache describes.
PAGE_LAYOUT = "cpu-1"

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
    ]
)


def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
    """A page-aligned tensor that takes memory only where it is written."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    prefer_huge_pages(memory)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


@dataclass(frozen=True)
class Rows:
    """Activations, of which the first `count` rows belong to this step."""

    data: Tensor  # [capacity, width], float32
    count: Tensor  # [1], int32

    @classmethod
    def allocate(cls, capacity: int, width: int, count: Tensor) -> Self:
        # An odd number of lines, so that neighbouring rows fall into different cache sets.
        padded = (-(-width // ROW_ALIGNMENT) | 1) * ROW_ALIGNMENT
        return cls(zeros(capacity, padded, dtype=torch.float32)[:, :width], count)

    @property
    def live(self) -> Tensor:
        return self.data[: int(self.count)]

    def columns(self, start: int, stop: int) -> "Rows":
        return Rows(self.data[:, start:stop], self.count)


@dataclass(frozen=True)
class Batch:
    """Whose each row is. A seat's rows are adjacent, at consecutive positions.

    A seat is a running request's row in the page tables and the sampling state.
    """

    count: Tensor  # [1], int32
    seats: Tensor  # [capacity], int32
    positions: Tensor  # [capacity], int32

    @classmethod
    def allocate(cls, capacity: int) -> Self:
        return cls(*(zeros(size, dtype=torch.int32) for size in (1, capacity, capacity)))

    def rows(self, width: int) -> Rows:
        return Rows.allocate(len(self.seats), width, self.count)


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # float32
    bias: Tensor | None
    eps: float
    centered: bool  # layer norm, not RMS norm


@dataclass(frozen=True)
class LayerCache:
    """One layer's part of the pool.

    Values are stored token by token. Keys are stored across the page, one 32-bit word of each token
    after another, so that a vector load gets the same dimensions of neighbouring tokens.
    """

    data: Tensor  # [blocks, kv heads, keys and values, page_size, head_dim]
    page_table: Tensor  # [seats, pages], int32

    @property
    def keys(self) -> Tensor:
        """[blocks, page_size, kv heads, words, values in a word]"""
        blocks, heads, _, page_size, _ = self.data.shape
        per_word = 4 // self.data.itemsize
        return self.data[:, :, 0].view(blocks, heads, -1, page_size, per_word).movedim(3, 1)

    @property
    def values(self) -> Tensor:
        """[blocks, page_size, kv heads, head_dim]"""
        return self.data[:, :, 1].movedim(2, 1)


@dataclass(frozen=True)
class SamplingState:
    """By seat, all that sampling needs beside the logits."""

    settings: Tensor  # [seats, bytes of SEAT_SETTINGS], uint8
    history: Tensor  # [seats, positions], int32: the prompt and the output
    bias: Tensor  # [seats, vocabulary], float32; read only for a biased seat
    stops: Tensor  # [seats, vocabulary], bool; read only before min_length

    @classmethod
    def allocate(cls, seats: int, positions: int, vocab_size: int) -> Self:
        return cls(
            zeros(seats, SEAT_SETTINGS.itemsize, dtype=torch.uint8),
            zeros(seats, positions, dtype=torch.int32),
            zeros(seats, vocab_size, dtype=torch.float32),
            zeros(seats, vocab_size, dtype=torch.bool),
        )

    @property
    def records(self) -> np.ndarray:
        return self.settings.numpy().view(SEAT_SETTINGS)[:, 0]
