"""The decoder with a readout in place of its head, and BERT's wiring of the same blocks."""

from dataclasses import replace

from torch import Tensor

from baton.kernels.buffers import Batch, Norm, Rows
from baton.models.adapters.sites import linear_sites
from baton.models.decoder import Decoder, Stream
from baton.models.family import Stored
from baton.models.packing import Piece
from baton.models.reader import Linear, Reader, unchanged
from baton.models.workspace import Step, Workspace


class Pooler(Decoder):
    """`finish` folds its rows into their seats' vectors, and `head` reads some of those out."""

    def _read_tables(self, reader: Reader) -> None:
        super()._read_tables(reader)
        assert self._model.readout
        self._readout, self._dense, inputs = self._model.readout, [], self._model.width
        for number, dense in enumerate(self._readout.layers if self.share.is_last else ()):
            part, outputs = f"dense {number}", dense.outputs
            bias = reader.floats(part, (outputs,), kind="bias") if dense.biased else None
            pieces = [Piece(outputs, reader.matrix(part, (outputs, inputs)))]
            stored, shape = Stored(dense.module), (outputs, inputs)
            sites = [] if dense.folder else linear_sites(stored, None, None, shape, unchanged)
            self._dense.append(Linear(pieces, bias, reader.offer(*sites)))
            inputs = outputs

    def finish(self, space: Workspace, wanted: Batch, rows: Tensor) -> None:
        super().finish(space, wanted, rows)
        assert space.folded is not None
        method, hidden = self._readout.method, Step(space, wanted).rows("normed", self._model.width)
        space.ops.fold(space.folded, hidden, "last" if method == "first" else method, wanted)

    def head(self, space: Workspace, logits: Rows, picks: Batch, rows: Tensor) -> None:
        assert space.folded is not None
        step, layers = Step(space, picks), self._readout.layers
        widths = [self._model.width, *(dense.outputs for dense in layers)]
        stages = [step.rows(f"dense {n}", width) for n, width in enumerate(widths[:-1])]
        x, *outs = *stages, logits.of(picks)
        space.ops.gather(x, Rows(space.folded, picks.count), picks.seats)
        for dense, linear, out in zip(layers, self._dense, outs, strict=True):
            step.linear(out, x, linear)
            space.ops.activate(x := out, out, dense.activation)


class Encoder(Pooler):
    """Each norm replaces the residual. The one before a layer is stored with the layer before."""

    def _read_tables(self, reader: Reader) -> None:
        super()._read_tables(reader)
        if self.share.is_first:
            self._types = reader.matrix("token_types", (self._model.token_types, self._model.width))
            self._offer_table(reader, "token_types", self._model.token_types)

    def _norm(self, reader: Reader, part: str) -> Norm | None:
        if part == "mlp_norm":
            return super()._norm(reader, part)
        if reader.layer == 0:
            return super()._norm(replace(reader, layer=None), "embedding_norm")
        after = len(self._model.layers) if reader.layer is None else reader.layer
        return super()._norm(reader.at(after - 1), "closing_norm")

    def _embed(self, step: Step, residual: Rows, tokens: Tensor) -> None:
        super()._embed(step, residual, tokens)
        step.ops.embed(residual, self._types, step.space.coordinates[0], add=True)
        step.adapt(residual, step.space.coordinates[0], self._table_sites["token_types"])

    def _enter(self, step: Step, x: Stream, norm: Norm | None, update: Rows | None) -> None:
        super()._enter(step, x, norm, update)
        step.ops.activate(x.residual, x.normed, "identity")
