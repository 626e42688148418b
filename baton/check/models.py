"""Engines with dummy weights, for which no file is read."""

from dataclasses import replace
from pathlib import Path

import torch

from baton.config.settings import Settings
from baton.engine.assembly import Assembly, build
from baton.models.architecture import Architecture
from baton.models.families.llama import LLAMA
from baton.models.spec import ModelInfo, ModelSpec

LLAMA_8B = Architecture(
    vocab_size=128256,
    width=4096,
    mlp_width=14336,
    layers=32,
    heads=32,
    kv_heads=8,
    head_dim=128,
    max_positions=8192,
    norm_eps=1e-5,
    activation="silu",
    tied_head=False,
    rope={"rope_type": "default", "rope_theta": 5e5},
)
# The model of scripts/figures/shape_1b.py.
SHAPE_1B = replace(LLAMA_8B, vocab_size=49152, width=2048, mlp_width=8192, layers=16, head_dim=64)
TINY = replace(
    SHAPE_1B, vocab_size=300, width=72, mlp_width=100, layers=2, heads=3, kv_heads=1, head_dim=24
)


def dummy_spec(model: Architecture, dtype: torch.dtype = torch.bfloat16) -> ModelSpec:
    info = ModelInfo("dummy", "llama", [], "dummy", model.vocab_size, model.max_positions, [], {})
    return ModelSpec(Path(), LLAMA, model, dtype, info)


def dummy_worker(
    settings: Settings, model: Architecture, dtype: torch.dtype = torch.bfloat16
) -> Assembly:
    """Like every engine on these kernels, it is first compared with the reference ops."""
    return build(settings, dummy_spec(model, dtype), lambda stage: None)
