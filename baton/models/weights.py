"""Reads a checkpoint into the form that the decoder and its back end take."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256

import torch
from torch import Tensor

from baton.kernels.buffers import Norm
from baton.kernels.device import QueuedDevice
from baton.kernels.ops import Ops
from baton.models.checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint
from baton.models.offload import Offload
from baton.models.spec import ModelSpec
from baton.models.weight_cache import Keep, WeightCache


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # packed
    bias: Tensor | None


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    digest: str
    embedding: Tensor
    positions: Tensor | None
    layers: list[Layer]
    final_norm: Norm
    head: Tensor
    offload: Offload | None


def load_weights(
    spec: ModelSpec,
    ops: Ops,
    cache: WeightCache,
    offload_gb: float,
    progress: Callable[[str], None],
) -> Weights:
    progress("reading the checkpoint")
    checkpoint: Checkpoint = DummyCheckpoint(ops.device.where)
    if spec.info.load_format != "dummy":
        checkpoint = SafetensorsCheckpoint(spec.folder, spec.family, cache)
    offload = None
    if offload_gb and isinstance(ops.device, QueuedDevice):
        offload = Offload(spec.architecture, spec.dtype, offload_gb, ops.device)

    def read(keep: Keep) -> Weights:
        return Reader(spec, checkpoint, ops, keep, offload).weights(progress)

    if ops.weight_layout is None:
        return read(operator.call)
    content = sha256(f"{checkpoint.digest} {spec.config_digest} {spec.dtype}".encode())
    return cache.load(f"{content.hexdigest()[:32]}-{ops.weight_layout}", spec.weight_bytes, read)


class Reader:
    """The order in which it asks for matrices is part of the weight cache's format."""

    def __init__(
        self, spec: ModelSpec, checkpoint: Checkpoint, ops: Ops, keep: Keep, offload: Offload | None
    ) -> None:
        self._model, self._dtype = spec.architecture, spec.dtype
        self._checkpoint, self._ops, self._keep, self._offload = checkpoint, ops, keep, offload

    def weights(self, progress: Callable[[str], None]) -> Weights:
        model = self._model
        layers = []
        for index in range(model.layers):
            progress(f"loading weights, {10 * index // model.layers * 10}%")
            layers.append(self._layer(index))
        vocabulary, positions = (model.vocab_size, model.width), (model.max_positions, model.width)
        embedding = self._matrix("embedding", None, vocabulary)
        return Weights(
            digest=self._checkpoint.digest,
            embedding=embedding,
            positions=None if model.rope else self._matrix("positions", None, positions),
            layers=layers,
            final_norm=self._norm("final_norm", None, model.width),
            head=embedding if model.tied_head else self._matrix("head", None, vocabulary),
            offload=self._offload,
        )

    def _layer(self, index: int) -> Layer:
        model = self._model
        return Layer(
            attention_norm=self._norm("attention_norm", index, model.width),
            query_norm=self._norm("query_norm", index, model.head_dim) if model.qk_norm else None,
            key_norm=self._norm("key_norm", index, model.head_dim) if model.qk_norm else None,
            mlp_norm=self._norm("mlp_norm", index, model.width),
            **{part: self._linear(part, index, s) for part, s in model.layer_matrices().items()},
        )

    def _linear(self, part: str, layer: int, shape: tuple[int, int]) -> Linear:
        bias = self._vector(part, layer, "bias", shape[0]) if part in self._model.biased else None
        return Linear(self._matrix(part, layer, shape), bias)

    def _norm(self, part: str, layer: int | None, size: int) -> Norm:
        centered = self._model.layer_norm
        bias = self._vector(part, layer, "bias", size) if centered else None
        return Norm(self._vector(part, layer, "weight", size), bias, self._model.norm_eps, centered)

    def _matrix(self, part: str, layer: int | None, shape: tuple[int, int]) -> Tensor:
        def pack() -> Tensor:
            matrix = self._checkpoint.read(part, layer, "weight", shape)
            return self._ops.pack(matrix.to(self._dtype))

        if self._offload:
            return self._offload.place(layer, part, pack())
        return self._keep(pack).to(self._ops.device.where)

    def _vector(self, part: str, layer: int | None, kind: str, size: int) -> Tensor:
        return self._checkpoint.read(part, layer, kind, (size,)).to(
            self._ops.device.where, torch.float32
        )
