"""The memory that a model's steps run in, and one batch's view of it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from baton.kernels.buffers import Batch, LayerCache, LowRank, Rows
from baton.kernels.ops import Ops
from baton.models.adapters.sites import Site
from baton.models.architecture import Architecture, Rope
from baton.models.reader import Linear
from baton.models.rope import rope_table


@dataclass(frozen=True, eq=False)
class Workspace:
    model: Architecture
    ops: Ops
    largest: Batch
    positions: int
    # By layer. A state is [seats, floats].
    caches: Mapping[int, LayerCache]
    states: Mapping[int, Tensor]
    # For each row of the largest batch, its row of `inlays`, or -1 for its token's embedding.
    inlaid: Tensor
    # What rope takes for each row's time, height and width, if it has sections. For an encoder,
    # the first has its token's type.
    coordinates: Sequence[Tensor]
    # The layers whose inputs a drafter reads.
    taps: Sequence[int] = ()
    # Rows of the largest batch that may be taken back, so that recurrent layers note their inputs.
    tentative: tuple[Batch, Tensor] | None = None
    # With a readout: each seat's rows so far, as one. [seats, width], float32.
    folded: Tensor | None = None
    # By a site's key.
    low_ranks: Mapping[tuple[str, str], LowRank] = field(default_factory=dict)
    # By layer, where a mixture notes the experts that each row took.
    routes: Mapping[int, Tensor] = field(default_factory=dict)
    _buffers: dict[Hashable, Rows] = field(default_factory=dict)
    _tables: dict[Hashable, Tensor] = field(default_factory=dict)

    def rows(self, name: str, width: int, dtype: torch.dtype | None = None) -> Rows:
        """Layers share the buffer of one name and width."""
        if (key := (name, width, dtype)) not in self._buffers:
            self._buffers[key] = self.largest.rows(width, self.ops.device, dtype or self.ops.dtype)
        return self._buffers[key]

    @property
    def inlays(self) -> Rows:
        """Embeddings that the host gives. They are used up before `finish` needs the buffer."""
        return self.rows("wanted residual", self.model.width, torch.float32)

    @property
    def features(self) -> Rows:
        """For a drafter: those inputs side by side; or with no taps, what `finish` leaves."""
        return self.rows(
            "tapped" if self.taps else "normed", self.model.width * (len(self.taps) or 1)
        )

    def noted(self, layer: int, width: int) -> Rows:
        assert self.tentative
        if (key := ("noted", layer)) not in self._buffers:
            self._buffers[key] = self.tentative[0].rows(width, self.ops.device, self.ops.dtype)
        return self._buffers[key]

    def tensor(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Contiguous, and only as long as has been asked for. Captures come largest first."""
        if (key := (name, width, dtype)) not in self._tables or len(self._tables[key]) < rows:
            self._tables[key] = self.ops.device.zeros(rows, width, dtype=dtype)
        return self._tables[key][:rows]

    @property
    def handed_on(self) -> list[Tensor]:
        """What a stage of a pipeline leaves for the next, by row."""
        residual = self.rows("residual", self.model.width, torch.float32).data
        return [residual, *([self.features.data] if self.taps else []), *self.routes.values()]

    def table(self, key: Hashable, make: Callable[[int], Tensor]) -> Rows:
        """With a row for each position."""
        if key not in self._tables:
            self._tables[key] = make(self.positions).to(self.ops.device.where)
        return Rows(self._tables[key], self.largest.count)


class Step:
    def __init__(self, space: Workspace, batch: Batch) -> None:
        self.space, self.ops, self.batch = space, space.ops, batch
        self._looked_up: set[str] = set()

    def rows(self, name: str, width: int, dtype: torch.dtype | None = None) -> Rows:
        return self.space.rows(name, width, dtype).of(self.batch)

    def tensor(self, name: str, width: int, dtype: torch.dtype) -> Tensor:
        return self.space.tensor(name, len(self.batch.seats), width, dtype)

    def linear(self, out: Rows, x: Rows, linear: Linear) -> None:
        stop = 0
        for outputs, weight in linear.pieces:
            start, stop = stop, stop + outputs
            bias = None if linear.bias is None else linear.bias[start:stop]
            self.ops.linear(out.columns(start, stop), x, weight, bias)
        for site in linear.sites:
            self.adapt(out, x, site)

    def adapt(self, out: Rows, x: Rows | Tensor, site: Site) -> None:
        if adapters := self.space.low_ranks.get(site.key):
            own = out.columns(site.columns.start, site.columns.stop)
            self.ops.adapt(own, x, adapters, self.batch)

    def by_position(
        self, key: str, make: Callable[[int], Tensor], sections: Sequence[int] = ()
    ) -> Rows:
        """Each row's line of a table, looked up once for all layers.

        Sections of its columns take the three coordinates in turn.
        """
        table = self.space.table(key, make)
        out = self.rows(key, width := table.data.shape[1], torch.float32)
        if key not in self._looked_up:
            self._looked_up.add(key)
            start, axes = 0, self.space.coordinates if sections else [self.batch.positions]
            for n, size in enumerate(sections or [width]):
                columns = start, (start := start + size)
                self.ops.gather(out.columns(*columns), table.columns(*columns), axes[n % len(axes)])
        return out

    def angles(self, rope: Rope | None) -> Rows | None:
        if rope is None:
            return None
        model, sections = self.space.model, 2 * list(rope.parameters.get("mrope_section", ()))
        return self.by_position(repr(rope), lambda n: rope_table(model, rope, n), sections)
