"""Compiles what a server would launch, for a GPU that is not there, and prints it as JSON.

    python -m tests.rig.compiler CAPABILITY MODEL

It is a program of its own because Triton cannot both interpret and compile in one process.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.check.models import LLAMA_8B, SHAPE_1B
from baton.engine.plan import Limits
from baton.kernels.buffers import Scoring
from baton.kernels.triton import pages
from baton.kernels.triton.launch import Chip, Launch
from baton.kernels.triton.ops import TritonOps
from tests.rig.meta import MetaDevice, meta_runner

# A100, RTX 3090, H100 and B200.
CHIPS = {
    80: Chip("sm80", 108, 163 << 10),
    86: Chip("sm86", 82, 99 << 10),
    90: Chip("sm90", 132, 227 << 10),
    100: Chip("sm100", 148, 227 << 10),
}
QWEN2 = {"width": 3584, "mlp_width": 18944, "heads": 28, "kv_heads": 4, "biased": ("qkv",)}
GPT2 = {"width": 768, "mlp_width": 3072, "heads": 12, "kv_heads": 12, "head_dim": 64, "rope": None}
GPT2 |= {"gated": False, "layer_norm": True, "activation": "gelu_tanh", "vocab_size": 50257}
GEMMA = {"width": 3584, "heads": 16, "head_dim": 256, "vocab_size": 256000}
# Each with its dtype, and whether attention takes all its options.
MODELS = {
    "Llama-3.1-8B": (LLAMA_8B, torch.bfloat16, False),
    "Llama-3.2-1B": (SHAPE_1B, torch.bfloat16, True),
    "Qwen2.5-7B": (replace(LLAMA_8B, vocab_size=152064, **QWEN2), torch.float16, False),
    "Qwen3-32B": (replace(LLAMA_8B, width=5120, heads=64, qk_norm=True), torch.bfloat16, True),
    "Gemma-2-9B": (replace(LLAMA_8B, **GEMMA), torch.bfloat16, True),
    "GPT-2": (replace(LLAMA_8B, biased=("qkv", "out", "up", "down"), **GPT2), torch.float16, False),
}


def launches(chip, model, dtype, options):
    made, device, construct = [], MetaDevice(), Launch.__init__

    def record(launch, *arguments, **constants):
        construct(launch, *arguments, **constants)
        made.append(launch)

    def scoring(scale):
        each_head = device.zeros(model.heads, dtype=torch.float32)
        return Scoring(scale, 50.0, each_head, 4096, each_head) if options else Scoring(scale)

    with patch.object(Launch, "__init__", record), patch("baton.models.decoder.Scoring", scoring):
        for exact in (False, True):
            ops = TritonOps(device, chip, dtype, exact, graph_rows=0)
            runner = meta_runner(ops, replace(model, layers=2), Limits(64, 64, True, 8192))
        for move in (pages.gather_blocks, pages.scatter_blocks):
            move(runner.blocks[:1], runner.blocks, device.zeros(1, dtype=torch.int64))
    return made


def pointer(tensor):
    """Triton specialises a kernel on its pointers' alignment."""
    if tensor is None:
        return None
    address = tensor.storage_offset() * tensor.itemsize
    return SimpleNamespace(dtype=tensor.dtype, data_ptr=lambda: address)


def compiled(launch):
    pointers = map(pointer, launch.pointers)
    return launch.kernel.run(*pointers, grid=launch.grid, warmup=True, **launch.constants)


def describe(kernel, launch):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "name": kernel.metadata.name,
        "constants": launch.constants,
        "shared": kernel.metadata.shared,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
    }


def pretend(capability):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)


def main(capability, name):
    pretend(capability)
    chip = CHIPS[capability]
    kernels = {compiled(launch): launch for launch in launches(chip, *MODELS[name])}
    print(json.dumps([describe(*each) for each in kernels.items()]))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
