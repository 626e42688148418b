"""Qwen2 is Llama with biased queries, keys and values. Qwen3 normalises each head instead."""

from dataclasses import replace
from typing import Any

from baton.models.architecture import Architecture, Family, require
from baton.models.families import llama

NAMES = llama.NAMES | {
    "query_norm": "layers.{layer}.self_attn.q_norm",
    "key_norm": "layers.{layer}.self_attn.k_norm",
}


def describe(config: Any, **differences: Any) -> Architecture:
    require("sliding_attention" not in config.layer_types, "sliding-window attention")
    return replace(llama.describe(config), **differences)


QWEN2 = Family("qwen2", lambda config: describe(config, biased=("qkv",)), NAMES, prefix="model.")
QWEN3 = Family("qwen3", lambda config: describe(config, qk_norm=True), NAMES, prefix="model.")
