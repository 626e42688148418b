"""Saves a checkpoint with Llama-3.2-1B's layers, random weights and SmolLM2's tokenizer.

    python scripts/figures/shape_1b.py FOLDER

Its text is noise. It is for racing servers on a model that is bound by memory and arithmetic.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    config = AutoConfig.from_pretrained(
        SMALL,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=False,
        initializer_range=0.02,
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
    AutoTokenizer.from_pretrained(SMALL).save_pretrained(sys.argv[1])
