"""The one decoder. It calls ops on fixed buffers and never looks at data, so it can be captured."""

from collections.abc import Sequence

from torch import Tensor

from baton.kernels.buffers import Batch, LayerCache, Rows
from baton.kernels.ops import Ops
from baton.models.architecture import Architecture
from baton.models.rope import rope_table
from baton.models.weights import Layer, Linear, Weights


class Decoder:
    def __init__(
        self, model: Architecture, weights: Weights, ops: Ops, batch: Batch, positions: int
    ) -> None:
        self._model, self._weights, self._ops, self._batch = model, weights, ops, batch
        self._rope = rope_table(model, positions) if model.rope else None
        matrices = model.layer_matrices()
        self._residual = batch.rows(model.width)
        self._normed = batch.rows(model.width)
        # What the last block adds to the residual. The next norm does the adding.
        self._update = batch.rows(model.width)
        self._qkv = batch.rows(matrices["qkv"][0])
        self._attended = batch.rows(model.heads * model.head_dim)
        self._up = batch.rows(matrices["up"][0])
        self._activated = batch.rows(model.mlp_width)

    def forward(self, tokens: Tensor, caches: Sequence[LayerCache]) -> None:
        ops, weights = self._ops, self._weights
        ops.embed(self._residual, weights.embedding, tokens)
        if weights.positions is not None:
            ops.embed(self._residual, weights.positions, self._batch.positions, add=True)
        for index, (layer, cache) in enumerate(zip(weights.layers, caches, strict=True)):
            update = self._update if index else None
            ops.norm(self._normed, self._residual, layer.attention_norm, update)
            self._attention(layer, cache)
            ops.norm(self._normed, self._residual, layer.mlp_norm, self._update)
            self._mlp(layer)
        ops.norm(self._normed, self._residual, weights.final_norm, self._update)

    def head(self, logits: Rows, picked: Rows, rows: Tensor) -> None:
        """The logits of some of the rows that `forward` computed."""
        self._ops.gather(picked, self._normed, rows)
        self._ops.linear(logits, picked, self._weights.head, None)

    def _attention(self, layer: Layer, cache: LayerCache) -> None:
        ops, model = self._ops, self._model
        keys_at = model.heads * model.head_dim
        queries = self._qkv.columns(0, keys_at)
        keys = self._qkv.columns(keys_at, keys_at + model.kv_heads * model.head_dim)
        self._linear(self._qkv, self._normed, layer.qkv)
        if layer.query_norm and layer.key_norm:
            ops.norm(queries, queries, layer.query_norm)
            ops.norm(keys, keys, layer.key_norm)
        ops.write_kv(self._qkv, cache, self._batch, self._rope)
        ops.attend(self._attended, queries, cache, self._batch, model.head_dim**-0.5)
        self._linear(self._update, self._attended, layer.out)

    def _mlp(self, layer: Layer) -> None:
        self._linear(self._up, self._normed, layer.up)
        self._ops.activate(self._activated, self._up, self._model.activation)
        self._linear(self._update, self._activated, layer.down)

    def _linear(self, out: Rows, x: Rows, linear: Linear) -> None:
        self._ops.linear(out, x, linear.weight, linear.bias)
