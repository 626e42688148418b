"""Heads that draft from features: what a model made of a token, joined with the token after it.

A head's own output stands in for the model's next features, so it can go on by itself.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from baton.config.errors import StartupError
from baton.kernels.buffers import Norm, Rows
from baton.models.decoder import Decoder, Stream
from baton.models.packing import Piece
from baton.models.reader import Linear, Reader
from baton.models.share import WHOLE, Share
from baton.models.workspace import Step, Workspace


class Head(Decoder):
    """NEXTN, whose layer is like any other."""

    def __init__(
        self, reader: Reader, progress: Callable[[str], None], share: Share, target: Decoder
    ) -> None:
        assert reader.model.fusion
        self._fusion, self._target = reader.model.fusion, target
        super().__init__(reader, progress, share)

    def _read_tables(self, reader: Reader) -> None:
        """Those of its own are small, and every rank has them whole."""
        model, fusion = self._model, self._fusion
        self.embedding, self.logits = self._target.embedding, self._target.logits
        if fusion.own_embedding:
            table = reader.matrix("embedding", (model.vocab_size, model.width))
            self.embedding = WHOLE.look_up(table, model.vocab_size)
        if rows := fusion.own_tokens:
            self.logits = WHOLE.project(reader.matrix("head", (rows, model.width)), rows, None, ())
        if fusion.renumbered:
            ids = reader.floats("token_steps", (rows,)).long().cpu() + torch.arange(rows)
            if not 0 <= ids.min() <= ids.max() < model.vocab_size:
                raise StartupError("the EAGLE3 head's d2t names tokens outside the vocabulary")
            self.token_ids = ids
        shape = fusion.shape(model.width)
        bias = reader.bias("fuse", shape[:1])
        self._fuse = Linear([Piece(model.width, reader.matrix("fuse", shape))], bias)
        self._norms = self._read_norms(reader)

    def _read_norms(self, reader: Reader) -> tuple[Norm | None, Norm | None]:
        return self._norm(reader, "token_norm"), self._norm(reader, "feature_norm")

    def features(self, step: Step) -> Rows:
        """What `forward` takes."""
        return step.rows("features", self._model.width, torch.float32)

    def take(self, step: Step, source: Rows, rows: Tensor) -> None:
        """Sets the features from those rows of the model's."""
        step.ops.gather(given := step.rows("given", source.data.shape[1]), source, rows)
        self._project(step, given)

    def output(self, space: Workspace) -> Tensor:
        """For the rows of `finish`."""
        x = self._stream(Step(space, space.largest), "wanted residual")
        return (x.normed if self._fusion.normed_output else x.residual).data

    def _project(self, step: Step, given: Rows) -> None:
        step.ops.activate(self.features(step), given, "identity")

    def _begin(self, step: Step, x: Stream, tokens: Tensor) -> Rows:
        step.linear(x.residual, self._joined(step, x, tokens), self._fuse)
        self._enter(step, x, self._first.mixer_norm, None)
        return x.normed

    def _joined(self, step: Step, x: Stream, tokens: Tensor) -> Rows:
        width, joined = self._model.width, step.rows("joined", 2 * self._model.width)
        self.embedding(step, x.residual, tokens)
        halves = joined.columns(0, width), joined.columns(width, 2 * width)
        sources = x.residual, self.features(step)
        for half, source, norm in zip(halves, sources, self._norms, strict=True):
            self._enter(step, Stream(source, half, x.update), norm, None)
        return joined


class Eagle(Head):
    """It has no norm before its first attention, and none after its last layer."""

    def _norm(self, reader: Reader, part: str) -> Norm | None:
        is_inner = reader.layer is not None and (reader.layer, part) != (0, "mixer_norm")
        return super()._norm(reader, part) if is_inner else None


class Eagle3(Head):
    """It fuses several of the model's layers, and its attention reads the token beside them."""

    def _read_norms(self, reader: Reader) -> tuple[Norm | None, Norm | None]:
        return self._norm(reader.at(0), "mixer_norm"), self._norm(reader, "feature_norm")

    def _project(self, step: Step, given: Rows) -> None:
        step.linear(self.features(step), given, self._fuse)

    def _begin(self, step: Step, x: Stream, tokens: Tensor) -> Rows:
        joined = self._joined(step, x, tokens)
        step.ops.activate(x.residual, self.features(step), "identity")
        return joined


HEADS = {"nextn": Head, "eagle": Eagle, "eagle3": Eagle3}
