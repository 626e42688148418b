"""Llama, and the models that keep its layers, such as SmolLM2."""

from typing import Any

from baton.models.architecture import Architecture, Family, activation_named

NAMES = {
    "embedding": "embed_tokens",
    "attention_norm": "layers.{layer}.input_layernorm",
    "qkv": " ".join(f"layers.{{layer}}.self_attn.{part}_proj" for part in "qkv"),
    "out": "layers.{layer}.self_attn.o_proj",
    "mlp_norm": "layers.{layer}.post_attention_layernorm",
    "up": "layers.{layer}.mlp.gate_proj layers.{layer}.mlp.up_proj",
    "down": "layers.{layer}.mlp.down_proj",
    "final_norm": "norm",
    "head": "lm_head",
}


def describe(config: Any) -> Architecture:
    heads = config.num_attention_heads
    attention_biases = ("qkv", "out") if getattr(config, "attention_bias", False) else ()
    mlp_biases = ("up", "down") if getattr(config, "mlp_bias", False) else ()
    return Architecture(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        max_positions=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        activation=activation_named(config.hidden_act),
        tied_head=config.tie_word_embeddings,
        rope=config.rope_parameters,
        biased=attention_biases + mlp_biases,
    )


LLAMA = Family("llama", describe, NAMES, prefix="model.")
