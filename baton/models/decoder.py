"""The one decoder. It calls ops on fixed buffers and never looks at data, so it can be captured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.buffers import Batch, Norm, Rows
from baton.models.adapters.sites import Site, table_site
from baton.models.blocks import FeedForward, Mixer
from baton.models.blocks.recurrent import Recurrent
from baton.models.offload import Offload
from baton.models.quantization.kv_scales import KvScales
from baton.models.reader import Reader
from baton.models.share import WHOLE, Share
from baton.models.workspace import Step, Workspace


class Model(Protocol):
    """Every row gets its KV in `forward`. Only those whose logits are wanted go on to `finish`."""

    digest: str
    offload: Offload | None
    kv_scales: Callable[[], KvScales]
    # Otherwise it is called for each step, with a batch that has no spare rows.
    is_captured: bool
    sites: Sequence[Site]
    share: Share

    def forward(self, space: Workspace, batch: Batch, tokens: Tensor) -> None: ...

    def finish(self, space: Workspace, wanted: Batch, rows: Tensor) -> None:
        """The rest, for some rows of `forward`."""

    def head(self, space: Workspace, logits: Rows, picks: Batch, rows: Tensor) -> None:
        """The logits of some rows of `finish`."""

    def hidden(self, space: Workspace) -> Tensor:
        """The rows of `finish`, as `head` reads them."""


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    mlp: FeedForward
    mixer_norm: Norm | None = None
    mixer_post_norm: Norm | None = None
    mlp_norm: Norm | None = None
    mlp_post_norm: Norm | None = None


NORMS = {
    "before": ("mixer_norm", "mlp_norm"),
    "after": ("mixer_post_norm", "mlp_post_norm"),
    "around": ("mixer_norm", "mixer_post_norm", "mlp_norm", "mlp_post_norm"),
    "parallel": ("mixer_norm",),
    "through": ("mixer_norm", "mlp_norm"),
}


@dataclass(frozen=True)
class Stream:
    residual: Rows
    normed: Rows
    # What the last block adds to the residual. The next norm does the adding.
    update: Rows


class Decoder:
    is_captured = True
    # The token of each of its logits, if that is not the logit's number.
    token_ids: Tensor | None = None

    def __init__(
        self, reader: Reader, progress: Callable[[str], None], share: Share = WHOLE
    ) -> None:
        model = self._model = reader.model
        self.digest, self.offload, self.share = reader.checkpoint.digest, reader.offload, share
        self.kv_scales = reader.checkpoint.kv_scales
        self.sites: Sequence[Site] = reader.sites
        self._table_sites: dict[str, Site] = {}
        # The largest come first, since packing one takes its size again for a while.
        self._read_tables(reader)
        self._final_norm = self._norm(reader, "final_norm") if share.is_last else None
        self._layers: dict[int, Layer] = {}
        for index in (held := share.layers(model)):
            progress(f"loading weights, {10 * len(self._layers) // len(held) * 10}%")
            layer = model.layers[index]
            mixer, mlp = (share.block(reader, index, b) for b in (layer.mixer, layer.mlp))
            norms = {part: self._norm(reader.at(index), part) for part in NORMS[model.wiring]}
            self._layers[index] = Layer(mixer, mlp, **norms)
        self._first, self._last = self._layers[held[0]], self._layers[held[-1]]
        share.check_rest(reader)

    def _read_tables(self, reader: Reader) -> None:
        model, share, tables = self._model, self.share, self.share.of_tables(reader)
        vocabulary, skipped = (model.vocab_size, model.width), model.skipped_positions
        has_head = share.is_last and not model.readout
        if share.has_embedding or (has_head and model.tied_head):
            head = tables.matrix("embedding", vocabulary)
            self.embedding = share.look_up(head, model.vocab_size)
        if has_head:
            if model.unit_head and not model.tied_head:
                head = tables.derived("head", vocabulary, unit_rows)
            elif not model.tied_head:
                head = tables.matrix("head", vocabulary)
            sites = [] if model.unit_head else tables.linear_sites("head", vocabulary)
            bias = tables.bias("head", vocabulary[:1])
            self.logits = share.project(head, model.vocab_size, bias, sites)
        if not share.is_first:
            return
        self._offer_table(reader, "embedding", model.vocab_size)
        self._positions = None
        if model.learned_positions:
            shape = model.max_positions + skipped, model.width
            self._positions = reader.matrix("positions", shape, lambda table: table[skipped:])
            self._offer_table(reader, "positions", shape[0], skipped)

    def _offer_table(self, reader: Reader, part: str, rows: int, skipped: int = 0) -> None:
        site = table_site(reader.module(part), rows, self._model.width, skipped)
        (self._table_sites[part],) = reader.offer(site)

    def _norm(self, reader: Reader, part: str) -> Norm | None:
        return reader.norm(part, self._model.width)

    def forward(self, space: Workspace, batch: Batch, tokens: Tensor) -> None:
        ops, step, width = space.ops, Step(space, batch), self._model.width
        x = self._stream(step, "residual")
        for index, layer in self._layers.items():
            entered = x.normed
            if index == 0:
                entered = self._begin(step, x, tokens)
            else:
                self._enter(step, x, layer.mixer_norm, None if layer is self._first else x.update)
            if self.offload:
                self.offload.before(index, ops)
            for n in (n for n, tap in enumerate(space.taps) if tap == index):
                tapped = space.features.of(batch).columns(n * width, (n + 1) * width)
                ops.activate(tapped, x.residual, "identity")
            layer.mixer.write(step, entered)
            if layer is not self._last or not self.share.is_last:
                self._rest(step, x, layer, layer.mixer.carried(step))
        if not self.share.is_last:
            ops.add(x.residual, x.update)

    def finish(self, space: Workspace, wanted: Batch, rows: Tensor) -> None:
        ops, step, every = space.ops, Step(space, wanted), Step(space, space.largest)
        x, layer = self._stream(step, "wanted residual"), self._last
        ops.gather(x.residual, self._stream(every, "residual").residual, rows)
        all_carried = layer.mixer.carried(every)
        carried = step.rows("wanted carried", all_carried.data.shape[1])
        ops.gather(carried, all_carried, rows)
        if self._model.wiring == "parallel":
            self._enter(step, x, layer.mixer_norm, None)
        self._rest(step, x, layer, carried)
        self._enter(step, x, self._final_norm, x.update)

    def head(self, space: Workspace, logits: Rows, picks: Batch, rows: Tensor) -> None:
        step, model = Step(space, picks), self._model
        picked = step.rows("update", model.width)
        space.ops.gather(picked, space.rows("normed", model.width), rows)
        self.logits(step, logits.of(picks), picked)
        if model.logit_scale != 1 or model.logit_cap:
            space.ops.scale(logits.of(picks), model.logit_scale, model.logit_cap)

    def hidden(self, space: Workspace) -> Tensor:
        return space.rows("normed", self._model.width).data

    def replay(self, space: Workspace, batch: Batch, rows: Tensor) -> None:
        """Moves the recurrent states on by those rows of `Workspace.tentative`."""
        for layer in self._layers.values():
            if isinstance(layer.mixer, Recurrent):
                layer.mixer.replay(Step(space, batch), rows)

    def _begin(self, step: Step, x: Stream, tokens: Tensor) -> Rows:
        """Sets the residual, and returns what the first layer's mixer reads."""
        self._embed(step, x.residual, tokens)
        self._enter(step, x, self._first.mixer_norm, None)
        return x.normed

    def _embed(self, step: Step, residual: Rows, tokens: Tensor) -> None:
        ops, space = step.ops, step.space
        self.embedding(step, residual, tokens)
        step.adapt(residual, tokens, self._table_sites["embedding"])
        if self._model.embedding_scale != 1:
            ops.scale(residual, self._model.embedding_scale)
        ops.gather(residual, space.inlays, space.inlaid)
        if self._model.input_scale != 1:
            ops.scale(residual, self._model.input_scale)
        if self._positions is not None:
            ops.embed(residual, self._positions, step.batch.positions, add=True)
            step.adapt(residual, step.batch.positions, self._table_sites["positions"])

    def _stream(self, step: Step, residual: str) -> Stream:
        width = self._model.width
        normed, update = step.rows("normed", width), step.rows("update", width)
        return Stream(step.rows(residual, width, torch.float32), normed, update)

    def _rest(self, step: Step, x: Stream, layer: Layer, carried: Rows) -> None:
        layer.mixer.read(step, x.update, carried)
        self._leave(step, x, layer.mixer_post_norm)
        if self._model.wiring == "parallel":
            step.ops.add(x.residual, x.update)
        else:
            self._enter(step, x, layer.mlp_norm, x.update)
        layer.mlp.run(step, x.update, x.normed)
        self._leave(step, x, layer.mlp_post_norm)

    def _enter(self, step: Step, x: Stream, norm: Norm | None, update: Rows | None) -> None:
        if norm:
            step.ops.norm(x.normed, x.residual, norm, update)
            return
        if update:
            step.ops.add(x.residual, update)
        step.ops.activate(x.normed, x.residual, "identity")

    def _leave(self, step: Step, x: Stream, norm: Norm | None) -> None:
        if norm:
            step.ops.norm(x.update, x.update, norm)
        if self._model.residual_scale != 1:
            step.ops.scale(x.update, self._model.residual_scale)


def unit_rows(matrix: Tensor) -> Tensor:
    return functional.normalize(matrix.float())
