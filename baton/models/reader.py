"""Gives a block its parts of a checkpoint, in the form that the back end takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from baton.config.host import return_freed_memory
from baton.kernels.buffers import Norm
from baton.kernels.ops import Ops
from baton.kernels.quantized import Weight, mapped
from baton.models.adapters.sites import Site, linear_sites
from baton.models.architecture import Architecture, Attention, Block
from baton.models.checkpoint import Checkpoint, Read, Shape, Wanted
from baton.models.family import Stored
from baton.models.offload import Offload
from baton.models.packing import Packer, Piece
from baton.models.quantization.matrix import Matrix
from baton.models.quantization.schemes import FINE, Rounding
from baton.models.resident import Resident
from baton.models.weight_cache import Keep, Pack, description

# Small, and a rounding error there chooses another expert or moves every token.
UNROUNDED = "router", "shared_gate", "positions", "token_types", "dense"
TABLES = "embedding", "head"

# Rearranges what the checkpoint has. Of a matrix, only its rows.
Arrange = Callable[[Tensor], Tensor]


def unchanged(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Linear:
    pieces: list[Piece]
    bias: Tensor | None
    sites: Sequence[Site] = ()


@dataclass(frozen=True)
class Reader:
    """The order in which matrices are asked for is part of the weight cache's format."""

    model: Architecture
    dtype: torch.dtype
    checkpoint: Checkpoint
    ops: Ops
    keep: Keep
    offload: Offload | None
    rounding: Rounding | None
    names: Mapping[str, str | Stored]
    where: torch.device
    # What has been read so far.
    resident: Resident
    sites: list[Site] = field(default_factory=list)
    layer: int | None = None
    block: Block | None = None
    # Parts that steps will change, and that therefore cannot stay in a mapped file.
    writable: Sequence[str] = ()

    def at(self, layer: int, block: Block | None = None) -> Self:
        return replace(self, layer=layer, block=block)

    def linear(self, part: str, arrange: Arrange = unchanged) -> Linear:
        assert self.block
        shape = self.block.matrices(self.model.width)[part]
        bias, read = self.bias(part, shape[:-1], arrange), self._finder(part, shape, arrange)
        pieces = self._kept(part, lambda: self._packer(part).pieces(read()))
        return Linear(pieces, bias, self.linear_sites(part, shape, arrange))

    def linear_sites(self, part: str, shape: Shape, arrange: Arrange = unchanged) -> list[Site]:
        return self.offer(*self._sites_of(part, shape, self.block, arrange))

    def _sites_of(
        self, part: str, shape: Shape, block: Block | None, arrange: Arrange
    ) -> list[Site]:
        if not (stored := self.names.get(part)):
            return []
        stored = Stored(stored) if isinstance(stored, str) else stored
        return linear_sites(stored, self.layer, block, shape, arrange)

    def module(self, part: str) -> str:
        """The name of a part that is one module."""
        return str(self.names.get(part, part)).format(layer=self.layer)

    def offer(self, *sites: Site) -> list[Site]:
        """To adapters."""
        self.sites.extend(sites)
        return list(sites)

    def bias(self, part: str, shape: Shape, arrange: Arrange = unchanged) -> Tensor | None:
        return self.floats(part, shape, arrange, "bias") if part in self.model.biased else None

    def norm(self, part: str, *shape: int, arrange: Arrange = unchanged) -> Norm:
        """Of the model's kind. With two sizes, each head has weights of its own."""
        model, runs = self.model, shape[0] if shape[1:] else 1
        offset = model.norm == "offset"
        weight = self.floats(part, shape, lambda w: arrange(w).float() + offset).flatten()
        bias = (
            self.floats(part, shape, arrange, "bias").flatten() if "norm" in model.biased else None
        )
        return Norm(weight, bias, model.norm_eps, model.norm == "layer", runs)

    def matrix(self, part: str, shape: Shape, arrange: Arrange = unchanged) -> Weight:
        """Packed; or, if what is arranged has three sizes, a stack of packed ones."""
        read, packer = self._finder(part, shape, arrange), self._packer(part)
        return self._kept(part, lambda: packer.whole(read(), self._name(part)))[0].weight

    def derived(self, part: str, shape: Shape, derive: Arrange) -> Weight:
        """From the values of a matrix, by more than rearranging its rows."""
        read = self._finder(part, shape)

        def pack() -> list[Piece]:
            found, rounding = read(), self.rounding and FINE
            if isinstance(found, Matrix):
                found, rounding = found.dequantized(), FINE
            return Packer(self.ops, self.dtype, rounding).whole(derive(found), self._name(part))

        return self._kept(part, pack)[0].weight

    def find(self, part: str, kind: str, shape: Shape) -> Read:
        return self.checkpoint.find(Wanted(part, self.layer, kind, shape, self.block))

    def _finder(self, part: str, shape: Shape, arrange: Arrange = unchanged) -> Read:
        read = self.find(part, "weight", shape)
        return lambda: arrange(x) if isinstance(x := read(), Tensor) else x.arranged(arrange)

    def _packer(self, part: str) -> Packer:
        rounding = None if part.startswith(UNROUNDED) else self.rounding
        return Packer(
            self.ops, self.dtype, rounding.for_tables if rounding and part in TABLES else rounding
        )

    def _name(self, part: str) -> str:
        return part if self.layer is None else f"{part} of layer {self.layer}"

    def _kept(self, part: str, pack: Pack) -> list[Piece]:
        copy = self.ops.device.queued or part in self.writable

        def place(tensor: Tensor) -> Tensor:
            places = self.offload.place(self.layer, tensor) if self.offload else None
            used, kept = places or [tensor.to(self.where, copy=copy)] * 2
            self.resident.tensors.append(kept)
            return used

        pieces = [Piece(outputs, mapped(weight, place)) for outputs, weight in self.keep(pack)]
        self.resident.forms += map(description, pieces)
        return_freed_memory()
        return pieces

    def floats(
        self, part: str, shape: Shape, arrange: Arrange = unchanged, kind: str = "weight"
    ) -> Tensor:
        read = self.find(part, kind, shape)
        return self.placed(arrange(x if isinstance(x := read(), Tensor) else x.dequantized()))

    def by_head(self, make: Callable[[int], Tensor]) -> Tensor:
        """Values that follow from the number of heads."""
        assert isinstance(self.block, Attention)
        return self.placed(make(self.block.heads))

    def placed(self, values: Tensor) -> Tensor:
        """A step must read this very tensor, or an update of the weights would miss it."""
        self.resident.tensors.append(values.to(self.where, torch.float32, copy=True).contiguous())
        return self.resident.tensors[-1]
