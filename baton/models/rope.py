"""Rotary position angles, with each way of stretching them over a longer context."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from baton.models.architecture import Architecture, require

Parameters = Mapping[str, Any]
# From the radians that each pair turns by for each position, to new ones and a gain.
Scaling = Callable[[Tensor, Parameters], tuple[Tensor, float]]


def llama3(speeds: Tensor, rope: Parameters) -> tuple[Tensor, float]:
    """Pairs that turned often in the original context are kept, and slow ones are stretched."""
    turns = rope["original_max_position_embeddings"] * speeds / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(speeds / rope["factor"], speeds, kept), 1.0


def yarn(speeds: Tensor, rope: Parameters) -> tuple[Tensor, float]:
    """Like llama3, but the blend is linear in the pair's index, and attention is sharpened."""
    factor, pairs = rope["factor"], len(speeds)

    def pair_that_turns(times: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / times
        return pairs * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    stretched = ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)

    own, overall = rope.get("mscale"), rope.get("mscale_all_dim")
    sharpening = gain(own) / gain(overall) if own and overall else gain(1)
    return speeds.lerp(speeds / factor, stretched), rope.get("attention_factor") or sharpening


SCALINGS: dict[str, Scaling] = {
    "default": lambda speeds, rope: (speeds, 1.0),
    "linear": lambda speeds, rope: (speeds / rope["factor"], 1.0),
    "llama3": llama3,
    "yarn": yarn,
}


def parameters(architecture: Architecture) -> Parameters:
    rope = dict(architecture.rope or {"rope_type": "default"})
    require(rope["rope_type"] in SCALINGS, f"{rope['rope_type']!r} rope scaling")
    require(rope.get("partial_rotary_factor", 1) == 1, "rope on part of each head")
    original = rope.setdefault("original_max_position_embeddings", architecture.max_positions)
    rope["factor"] = rope.get("factor") or architecture.max_positions / original
    return rope


def longest_context(architecture: Architecture) -> int:
    rope = parameters(architecture)
    if rope["rope_type"] not in ("linear", "yarn"):
        return architecture.max_positions
    stretched = int(rope["original_max_position_embeddings"] * rope["factor"])
    return max(architecture.max_positions, stretched)


def rope_table(architecture: Architecture, positions: int) -> Tensor:
    """[positions, head_dim]: the cosines, then the sines. In float32, as models were trained."""
    rope, dim = parameters(architecture), architecture.head_dim
    speeds = 1 / rope["rope_theta"] ** (torch.arange(0, dim, 2) / dim)
    speeds, gain = SCALINGS[rope["rope_type"]](speeds, rope)
    angles = torch.arange(positions)[:, None] * speeds
    return torch.cat([angles.cos(), angles.sin()], dim=1) * gain
