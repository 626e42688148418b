"""Where a module of the checkpoint has gone in the decoder, so that its adapter can follow it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from baton.models.architecture import Block
from baton.models.checkpoint import joined, later_rows
from baton.models.family import Stored

# [rank, inputs] and [rank, outputs].
Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Site:
    module: str
    # The module's outputs and inputs.
    shape: tuple[int, int]
    # From the module's pair to the one that is multiplied here.
    arrange: Callable[[Tensor, Tensor], Pair]
    # Of what the step computes here.
    inputs: int
    columns: range
    heads: int = 1
    # Tells the sites of one module apart.
    role: str = ""

    @property
    def key(self) -> tuple[str, str]:
        return self.module, self.role


def linear_sites(
    stored: Stored,
    layer: int | None,
    block: Block | None,
    shape: tuple[int, ...],
    arrange: Callable[[Tensor], Tensor],
) -> list[Site]:
    """One for each module of a joined matrix. Its outputs are adjacent there, in any order."""
    (outputs, inputs), modules = shape, stored.modules.format(layer=layer).split()
    later = later_rows(block, outputs // len(modules))
    sizes = [outputs - later * len(modules[1:]), *[later] * len(modules[1:])]
    rows = torch.arange(outputs)[:, None]
    rows = stored.convert(rows, block) if stored.convert else rows
    rows = arrange(joined(rows) if isinstance(rows, list) else rows)[:, 0]

    def site(module: str, first: int, end: int) -> Site:
        places = ((first <= rows) & (rows < end)).nonzero()[:, 0]
        columns, order = range(int(places[0]), int(places[-1]) + 1), rows[places] - first
        assert len(columns) == len(order), f"the outputs of {module} are not adjacent"
        return Site(module, (end - first, inputs), lambda a, b: (a, b[:, order]), inputs, columns)

    spans = pairwise(accumulate(sizes, initial=0))
    return [site(module, *span) for module, span in zip(modules, spans, strict=True)]


def table_site(module: str, rows: int, width: int, skipped: int = 0) -> Site:
    return Site(
        module, (width, rows), lambda a, b: (a[:, skipped:], b), rows - skipped, range(width)
    )
