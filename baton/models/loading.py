"""Loads a model for a back end: through the weight cache, or into a GPU."""

import logging
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import TypeVar

import torch

from baton.config.errors import StartupError
from baton.kernels.device import QueuedDevice
from baton.kernels.ops import Ops
from baton.models.checkpoint import Checkpoint, DummyCheckpoint, StoredCheckpoint
from baton.models.decoder import Decoder, Model
from baton.models.drafting.heads import HEADS
from baton.models.offload import Offload
from baton.models.pooling.models import Encoder, Pooler
from baton.models.reader import Reader
from baton.models.resident import Resident
from baton.models.share import WHOLE, Share
from baton.models.spec import ModelSpec
from baton.models.weight_cache import Keep, WeightCache

log = logging.getLogger(__name__)

T = TypeVar("T")


def load_models(
    spec: ModelSpec,
    ops: Ops,
    cache: WeightCache,
    offload_gb: float,
    progress: Callable[[str], None],
    where: torch.device,
    share: Share = WHOLE,
) -> tuple[Model, Model | None, Resident]:
    """With its drafter, if it has one and some of that is in the share."""
    resident, drafter = Resident(mappings=cache.mappings), None
    load = partial(load_model, ops=ops, cache=cache, where=where, resident=resident)
    model = load(spec, offload_gb=offload_gb, progress=progress, share=share)
    if spec.drafter and (own := share.of_drafter(spec.drafter)):
        drafter = load(
            spec.drafter,
            offload_gb=0,
            progress=lambda stage: progress(f"drafter: {stage}"),
            target=model,
            share=own,
        )
    if spec.fp8_kv and not spec.kv_scales:
        resident.forms.append(model.kv_scales())
    return model, drafter, resident


def load_model(
    spec: ModelSpec,
    ops: Ops,
    cache: WeightCache,
    offload_gb: float,
    progress: Callable[[str], None],
    target: Model | None = None,
    where: torch.device | None = None,
    resident: Resident | None = None,
    share: Share = WHOLE,
) -> Model:
    """`target` is the model that this one drafts for. `resident` is told of its tensors."""
    place, whole = where or ops.device.where, resident or Resident()

    def packed(digest: str, read: Callable[[Keep], T]) -> T:
        if ops.weight_layout is None:
            return read(operator.call)
        causes = f"{digest} {spec.config_digest} {spec.dtype}{share.key}"
        content = sha256(causes.encode()).hexdigest()
        return cache.load(f"{content[:32]}-{ops.weight_layout}", share.weight_bytes(spec), read)

    progress("reading the checkpoint")
    if not spec.family:
        from baton.models.borrowed.model import Borrowed  # transformers takes seconds to import.

        if offload_gb:
            raise StartupError("--cpu-offload-gb works only for Baton's own families")
        return Borrowed(spec, ops, cache, packed, place, whole)

    checkpoint: Checkpoint = DummyCheckpoint(ops.device.where)
    model, offload = spec.architecture, None
    if spec.info.load_format != "dummy":
        checkpoint = stored = StoredCheckpoint(spec, cache)
        if stored.has_own_head:
            log.warning(
                "the config ties the head to the embedding, but the checkpoint's own is used"
            )
            model = replace(model, tied_head=False)
    if offload_gb and isinstance(ops.device, QueuedDevice):
        each = spec.bytes_per_weight / share.split
        offload = Offload(model, share.layers(model), each, offload_gb, ops.device)

    names, tensors, forms = spec.family.names, len(whole.tensors), len(whole.forms)

    def read(keep: Keep) -> Decoder:
        del whole.tensors[tensors:], whole.forms[forms:]  # Those of a pass that only packed.
        parts = checkpoint, ops, keep, offload, spec.rounding, names, place, whole
        reader = Reader(model, spec.dtype, *parts)
        if model.readout:
            return (Encoder if model.wiring == "through" else Pooler)(reader, progress, share)
        if not model.fusion:
            return Decoder(reader, progress, share)
        assert isinstance(target, Decoder)
        return HEADS[model.fusion.kind](reader, progress, share, target)

    return packed(checkpoint.digest, read)
