"""Matrices of few bits, as the kernels multiply them. All formats on disk become one of these."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

# In the order of the native kernels' enum.
Kind = Literal["int8", "int4", "fp8", "mxfp4"]

# The inputs of which the CPU kernels take one integer sum. Half as many for a group of that size.
BLOCK = 32
# A row of codes is padded to a multiple of this many inputs.
PADDING = 64
# Twice the values of the 16 E2M1 codes.
DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
TENSORS = "codes", "scales", "factors", "zeros", "order"


@dataclass(frozen=True)
class Quantized:
    """weight[o, order[i]] = (value[o, i] - zeros[o, i // group]) * scales[the same] * factors[o]

    A code's value is a signed byte, a nibble less 8, an E4M3 number, or twice an E2M1 number. Of
    each block's nibbles, byte j holds input j in its low half and input j + 16 in its high half.

    A stack of matrices has one more size in front of every tensor. `Ops.pack` may reorder them all.
    """

    kind: Kind
    inputs: int
    group: int  # 16, or a multiple of BLOCK
    codes: Tensor  # [outputs, bytes], uint8
    scales: Tensor  # [outputs, groups], float16
    factors: Tensor  # [outputs], float32
    zeros: Tensor | None = None  # as the scales; only for integers
    order: Tensor | None = None  # [inputs], int32
    # W8A8: a row of inputs is rounded to int8 under a single scale. One group, and no zeros.
    by_row: bool = False

    @classmethod
    def of(
        cls,
        kind: Kind,
        codes: Tensor,
        scales: Tensor,
        group: int,
        zeros: Tensor | None = None,
        order: Tensor | None = None,
    ) -> Self:
        """From a byte for each code, and scales of any type."""
        inputs = codes.shape[-1]
        codes = functional.pad(codes.view(torch.uint8), (0, -inputs % PADDING))
        if kind in ("int4", "mxfp4"):
            halves = codes.unflatten(-1, (-1, 2, BLOCK // 2))
            codes = (halves[..., 0, :] | halves[..., 1, :] << 4).flatten(-2)
        factors = scales.abs().amax(-1).float()
        if scales.shape[-1] > 1:  # A power of two, so that scales of 16 bits lose none.
            factors = factors.log2().floor().exp2()
        factors = torch.where(factors > 0, factors, 1)
        scales = (scales.float() / factors[..., None]).half()
        zeros = None if zeros is None else zeros.half()
        group = group if group < inputs else inputs + -inputs % BLOCK
        return cls(kind, inputs, group, codes, scales, factors, zeros, order)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int | None) -> Self:
        """One of a stack; or with None, a stack of one."""
        return self.map(lambda tensor: tensor[index])

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.factors.shape, self.inputs

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name in TENSORS if (each := getattr(self, name)) is not None}

    def with_tensors(self, tensors: dict[str, Tensor]) -> Self:
        return replace(self, **tensors)  # type: ignore[arg-type]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return self.with_tensors({name: change(each) for name, each in self.tensors.items()})

    def rows(self, index: Tensor | slice) -> Self:
        """Some outputs of one matrix."""
        picked = {name: each[index] for name, each in self.tensors.items() if name != "order"}
        return self.with_tensors(picked)

    def columns(self, start: int, stop: int) -> Self | None:
        """Some inputs of one matrix, with the same values. None if no grouping can hold them."""
        is_one_group = start // self.group == (stop - 1) // self.group
        group = stop - start if is_one_group else math.gcd(self.group, start)
        fits = is_one_group or group % BLOCK == 0 or (group, self.kind) == (BLOCK // 2, "int8")
        if self.order is not None or not fits:
            return None
        groups = torch.arange(start, stop, group) // self.group
        scales, zeros = (x if x is None else x[:, groups] for x in (self.scales, self.zeros))
        assert scales is not None
        part = self.of(self.kind, self._bytes()[:, start:stop], scales, group, zeros)
        return replace(part, scales=scales, factors=self.factors, by_row=self.by_row)

    def _bytes(self) -> Tensor:
        """One for each code."""
        if self.kind in ("int8", "fp8"):
            return self.codes[..., : self.inputs]
        blocks = self.codes.unflatten(-1, (-1, BLOCK // 2))
        return torch.cat([blocks & 15, blocks >> 4], -1).flatten(-2)[..., : self.inputs]

    def values(self) -> Tensor:
        """Of the codes, in float32."""
        codes = self._bytes()
        if self.kind in ("int8", "fp8"):
            return codes.view(torch.int8 if self.kind == "int8" else torch.float8_e4m3fn).float()
        if self.kind == "int4":
            return codes.float() - 8
        return torch.tensor(DOUBLED_FP4, device=codes.device).float()[codes.int()]

    def dequantized(self) -> Tensor:
        def spread(by_group: Tensor) -> Tensor:
            return by_group.repeat_interleave(self.group, -1)[..., : self.inputs]

        values = self.values()
        if self.zeros is not None:
            values -= spread(self.zeros)
        values *= spread(self.scales * self.factors[..., None])
        if self.order is None:
            return values
        places = self.order[..., None, :].long().expand_as(values)
        return torch.empty_like(values).scatter_(-1, places, values)


# A matrix of [outputs, inputs], or a stack of them.
Weight: TypeAlias = Tensor | Quantized


def mapped(weight: Weight, change: Callable[[Tensor], Tensor]) -> Weight:
    return change(weight) if isinstance(weight, Tensor) else weight.map(change)


def tensors_of(weight: Weight) -> list[Tensor]:
    return [weight] if isinstance(weight, Tensor) else list(weight.tensors.values())


def floats_of(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantized()
