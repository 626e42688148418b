"""GPT-2: learned positions, layer norm, and biases everywhere."""

from typing import Any

from baton.models.architecture import Architecture, Family, activation_named, require

NAMES = {
    "embedding": "wte",
    "positions": "wpe",
    "attention_norm": "h.{layer}.ln_1",
    "qkv": "h.{layer}.attn.c_attn",
    "out": "h.{layer}.attn.c_proj",
    "mlp_norm": "h.{layer}.ln_2",
    "up": "h.{layer}.mlp.c_fc",
    "down": "h.{layer}.mlp.c_proj",
    "final_norm": "ln_f",
    "head": "lm_head",
}


def describe(config: Any) -> Architecture:
    require(config.scale_attn_weights, "scale_attn_weights=false")
    require(not config.scale_attn_by_inverse_layer_idx, "scale_attn_by_inverse_layer_idx")
    return Architecture(
        vocab_size=config.vocab_size,
        width=config.n_embd,
        mlp_width=config.n_inner or 4 * config.n_embd,
        layers=config.n_layer,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        max_positions=config.n_positions,
        norm_eps=config.layer_norm_epsilon,
        activation=activation_named(config.activation_function),
        tied_head=config.tie_word_embeddings,
        rope=None,
        gated=False,
        layer_norm=True,
        biased=("qkv", "out", "up", "down"),
    )


GPT2 = Family("gpt2", describe, NAMES, prefix="transformer.", transposed=True)
