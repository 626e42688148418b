"""A reader that gives a block one rank's slices, of its weights and of adapters for them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch
from torch import Tensor

from baton.kernels.quantized import Weight
from baton.models.adapters.sites import Pair, Site
from baton.models.architecture import Attention, Block
from baton.models.checkpoint import Read, Shape, Wanted
from baton.models.quantization.matrix import Matrix
from baton.models.quantization.rounding import rounded
from baton.models.quantization.schemes import FINE
from baton.models.reader import Arrange, Reader, unchanged
from baton.models.sharding.cuts import Slice

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SlicedReader(Reader):
    # `block` is the smaller one that stands for this.
    whole: Block | None = None
    slices: dict[str, Slice] = field(default_factory=dict)
    heads: range = range(0)

    def find(self, part: str, kind: str, shape: Shape) -> Read:
        if not (own := self.slices.get(part)):
            return self.checkpoint.find(Wanted(part, self.layer, kind, shape, self.whole))
        shape = own.whole[: len(shape)]
        wanted = Wanted(part, self.layer, kind, shape, self.whole, own.experts, is_sliced=True)
        read = self.checkpoint.find(wanted)
        return lambda: sliced(read(), own, is_bias=shape != own.whole)

    def by_head(self, make: Callable[[int], Tensor]) -> Tensor:
        assert isinstance(self.whole, Attention)
        return self.placed(make(self.whole.heads)[self.heads.start : self.heads.stop])

    def linear_sites(self, part: str, shape: Shape, arrange: Arrange = unchanged) -> list[Site]:
        own = self.slices.get(part, Slice(shape))
        rows = slice(None) if own.rows is None else own.rows
        sites = self._sites_of(
            part, own.whole, self.whole, lambda all_rows: arrange(all_rows[rows])
        )
        if columns := own.columns:
            sites = [
                replace(site, arrange=partial(of_inputs, site, columns), inputs=len(columns))
                for site in sites
            ]
        return super().offer(*sites)

    def offer(self, *sites: Site) -> list[Site]:
        """Those that a block makes itself are for the rows that it takes to be the module."""
        modules = {self.module(part): own for part, own in self.slices.items()}
        return super().offer(*(for_whole_module(site, modules[site.module]) for site in sites))


def of_inputs(site: Site, columns: range, down: Tensor, up: Tensor) -> Pair:
    return site.arrange(down[:, columns.start : columns.stop], up)


def for_whole_module(site: Site, own: Slice) -> Site:
    outputs, inputs = own.whole
    return replace(
        site, shape=(outputs, inputs), arrange=lambda down, up: site.arrange(down, up[:, own.rows])
    )


def sliced(found: Tensor | Matrix, own: Slice, is_bias: bool) -> Tensor | Matrix:
    if own.rows is not None:
        take = partial(torch.index_select, dim=int(len(own.whole) == 3), index=own.rows)
        return take(found) if isinstance(found, Tensor) else found.arranged(take)
    assert own.columns
    if isinstance(found, Matrix):
        return columns_of(found, own.columns)
    if is_bias:  # The sum of the ranks must have it once.
        return torch.zeros_like(found) if own.columns.start else found
    return found[..., own.columns.start : own.columns.stop]


def columns_of(matrix: Matrix, columns: range) -> Matrix:
    def of_piece(piece: Weight) -> Weight:
        if isinstance(piece, Tensor):
            return piece[:, columns.start : columns.stop]
        if (exact := piece.columns(columns.start, columns.stop)) is not None:
            return exact
        warn_of_rounding()
        return rounded(piece.dequantized()[:, columns.start : columns.stop], FINE)

    if len(columns) == matrix.shape[-1]:
        return matrix
    if len(matrix.shape) == 3:
        return Matrix.stack([columns_of(matrix[n], columns) for n in range(len(matrix))])
    return Matrix.of([of_piece(piece) for piece in matrix.pieces(lambda weight: weight)])


@cache
def warn_of_rounding() -> None:
    log.warning(
        "some quantized matrices reorder their inputs, or have groups that --tp-size cuts too "
        "finely, so each rank's inputs of those are rounded to int8"
    )
