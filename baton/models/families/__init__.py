"""The supported families, by the class name in a checkpoint's `architectures`."""

from collections.abc import Mapping
from typing import Any

from baton.config.errors import StartupError
from baton.models.architecture import Family, require
from baton.models.families.gpt2 import GPT2
from baton.models.families.llama import LLAMA
from baton.models.families.qwen import QWEN2, QWEN3

FAMILIES = {
    "LlamaForCausalLM": LLAMA,
    "Qwen2ForCausalLM": QWEN2,
    "Qwen3ForCausalLM": QWEN3,
    "GPT2LMHeadModel": GPT2,
}


def family_of(config: Mapping[str, Any]) -> Family:
    """From the content of config.json."""
    require(not config.get("quantization_config"), "quantized weights")
    named = config.get("architectures")
    for name, family in FAMILIES.items():
        if name in named if named else family.model_type == config.get("model_type"):
            return family
    raise StartupError(
        f"unsupported architecture {named[0] if named else config.get('model_type')}; "
        f"Baton serves {', '.join(FAMILIES)}"
    )
