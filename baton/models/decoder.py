"""The one decoder. It calls ops on fixed buffers and never looks at data, so it can be captured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from torch import Tensor

from baton.kernels.buffers import Batch, LayerCache, Rows, Scoring
from baton.kernels.ops import Ops
from baton.models.architecture import Architecture
from baton.models.rope import rope_table
from baton.models.weights import Layer, Linear, Weights


@dataclass(frozen=True)
class Activations:
    residual: Rows
    normed: Rows
    # What the last block adds to the residual. The next norm does the adding.
    update: Rows
    qkv: Rows
    queries: Rows
    keys: Rows
    attended: Rows
    up: Rows
    activated: Rows

    @classmethod
    def allocate(cls, model: Architecture, ops: Ops, batch: Batch) -> Self:
        rows = partial(batch.rows, device=ops.device, dtype=ops.dtype)
        matrices, keys_at = model.layer_matrices(), model.heads * model.head_dim
        qkv = rows(matrices["qkv"][0])
        return cls(
            residual=batch.rows(model.width, ops.device),
            normed=rows(model.width),
            update=rows(model.width),
            qkv=qkv,
            queries=qkv.columns(0, keys_at),
            keys=qkv.columns(keys_at, keys_at + model.kv_heads * model.head_dim),
            attended=rows(keys_at),
            up=rows(matrices["up"][0]),
            activated=rows(model.mlp_width),
        )

    def of(self, batch: Batch) -> Self:
        return type(self)(*(rows.of(batch) for rows in vars(self).values()))


class Decoder:
    """Every row gets its KV in `forward`. Only those whose logits are wanted go on to `finish`.

    Each call takes a batch that is no larger than the one given here.
    """

    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        ops: Ops,
        caches: Sequence[LayerCache],
        largest: Batch,
        positions: int,
    ) -> None:
        self._model, self._weights, self._ops, self._caches = model, weights, ops, caches
        self._rope = rope_table(model, positions).to(ops.device.where) if model.rope else None
        self._all = Activations.allocate(model, ops, largest)
        self._wanted = replace(
            self._all,
            residual=largest.rows(model.width, ops.device),
            queries=largest.rows(model.heads * model.head_dim, ops.device, ops.dtype),
        )

    def forward(self, batch: Batch, tokens: Tensor) -> None:
        ops, weights, x = self._ops, self._weights, self._all.of(batch)
        ops.embed(x.residual, weights.embedding, tokens)
        if weights.positions is not None:
            ops.embed(x.residual, weights.positions, batch.positions, add=True)
        for index, (layer, cache) in enumerate(zip(weights.layers, self._caches, strict=True)):
            if weights.offload:
                weights.offload.before(index, ops)
            ops.norm(x.normed, x.residual, layer.attention_norm, x.update if index else None)
            self._write_kv(x, batch, layer, cache)
            if layer is not weights.layers[-1]:
                self._attend_and_mix(x, batch, layer, cache)

    def finish(self, wanted: Batch, rows: Tensor) -> None:
        """The rest of the last layer, for some rows of `forward`."""
        ops, weights, x = self._ops, self._weights, self._wanted.of(wanted)
        ops.gather(x.residual, self._all.residual, rows)
        ops.gather(x.queries, self._all.queries, rows)
        self._attend_and_mix(x, wanted, weights.layers[-1], self._caches[-1])
        ops.norm(x.normed, x.residual, weights.final_norm, x.update)

    def head(self, logits: Rows, picks: Batch, rows: Tensor) -> None:
        """The logits of some rows of `finish`."""
        picked = self._wanted.update.of(picks)
        self._ops.gather(picked, self._wanted.normed, rows)
        self._ops.linear(logits.of(picks), picked, self._weights.head, None)

    def _write_kv(self, x: Activations, batch: Batch, layer: Layer, cache: LayerCache) -> None:
        self._linear(x.qkv, x.normed, layer.qkv)
        if layer.query_norm and layer.key_norm:
            self._ops.norm(x.queries, x.queries, layer.query_norm)
            self._ops.norm(x.keys, x.keys, layer.key_norm)
        self._ops.write_kv(x.qkv, cache, batch, self._rope)

    def _attend_and_mix(
        self, x: Activations, batch: Batch, layer: Layer, cache: LayerCache
    ) -> None:
        self._ops.attend(x.attended, x.queries, cache, batch, Scoring(self._model.head_dim**-0.5))
        self._linear(x.update, x.attended, layer.out)
        self._ops.norm(x.normed, x.residual, layer.mlp_norm, x.update)
        self._linear(x.up, x.normed, layer.up)
        self._ops.activate(x.activated, x.up, self._model.activation)
        self._linear(x.update, x.activated, layer.down)

    def _linear(self, out: Rows, x: Rows, linear: Linear) -> None:
        self._ops.linear(out, x, linear.weight, linear.bias)
