"""The one decoder. It calls ops on fixed buffers and never looks at data, so it can be captured."""

from collections.abc import Sequence

from torch import Tensor

from baton.kernels.buffers import Batch, LayerCache, Rows
from baton.kernels.ops import Ops
from baton.models.architecture import Architecture
from baton.models.rope import rope_table
from baton.models.weights import Layer, Linear, Weights


class Activations:
    """The buffers for one batch of rows."""

    def __init__(self, model: Architecture, batch: Batch) -> None:
        self.batch = batch
        matrices, keys_at = model.layer_matrices(), model.heads * model.head_dim
        self.residual = batch.rows(model.width)
        self.normed = batch.rows(model.width)
        # What the last block adds to the residual. The next norm does the adding.
        self.update = batch.rows(model.width)
        self.qkv = batch.rows(matrices["qkv"][0])
        self.queries = self.qkv.columns(0, keys_at)
        self.keys = self.qkv.columns(keys_at, keys_at + model.kv_heads * model.head_dim)
        self.attended = batch.rows(keys_at)
        self.up = batch.rows(matrices["up"][0])
        self.activated = batch.rows(model.mlp_width)


class Decoder:
    """Every row of `batch` gets its KV. Only those in `wanted` go on past the last layer's."""

    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        ops: Ops,
        batch: Batch,
        wanted: Batch,
        positions: int,
    ) -> None:
        self._model, self._weights, self._ops = model, weights, ops
        self._rope = rope_table(model, positions) if model.rope else None
        self._all, self._wanted = Activations(model, batch), Activations(model, wanted)

    def forward(self, tokens: Tensor, wanted_rows: Tensor, caches: Sequence[LayerCache]) -> None:
        ops, weights, x = self._ops, self._weights, self._all
        ops.embed(x.residual, weights.embedding, tokens)
        if weights.positions is not None:
            ops.embed(x.residual, weights.positions, x.batch.positions, add=True)
        for index, (layer, cache) in enumerate(zip(weights.layers, caches, strict=True)):
            ops.norm(x.normed, x.residual, layer.attention_norm, x.update if index else None)
            self._write_kv(x, layer, cache)
            if layer is weights.layers[-1]:
                ops.gather(self._wanted.residual, x.residual, wanted_rows)
                ops.gather(self._wanted.queries, x.queries, wanted_rows)
                x = self._wanted
            ops.attend(x.attended, x.queries, cache, x.batch, self._model.head_dim**-0.5)
            self._linear(x.update, x.attended, layer.out)
            ops.norm(x.normed, x.residual, layer.mlp_norm, x.update)
            self._mlp(x, layer)
        ops.norm(x.normed, x.residual, weights.final_norm, x.update)

    def head(self, logits: Rows, picked: Rows, rows: Tensor) -> None:
        """The logits of some of the wanted rows."""
        self._ops.gather(picked, self._wanted.normed, rows)
        self._ops.linear(logits, picked, self._weights.head, None)

    def _write_kv(self, x: Activations, layer: Layer, cache: LayerCache) -> None:
        self._linear(x.qkv, x.normed, layer.qkv)
        if layer.query_norm and layer.key_norm:
            self._ops.norm(x.queries, x.queries, layer.query_norm)
            self._ops.norm(x.keys, x.keys, layer.key_norm)
        self._ops.write_kv(x.qkv, cache, x.batch, self._rope)

    def _mlp(self, x: Activations, layer: Layer) -> None:
        self._linear(x.up, x.normed, layer.up)
        self._ops.activate(x.activated, x.up, self._model.activation)
        self._linear(x.update, x.activated, layer.down)

    def _linear(self, out: Rows, x: Rows, linear: Linear) -> None:
        self._ops.linear(out, x, linear.weight, linear.bias)
