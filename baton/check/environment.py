"""What this machine computes with."""

import platform
from collections.abc import Iterator
from importlib.metadata import distributions

import torch

from baton import __version__
from baton.config.devices import cards, choose_device, usable_card, why_no_card
from baton.config.errors import StartupError
from baton.config.host import GB, available_memory, processor_features, usable_cores
from baton.config.settings import Settings
from baton.kernels.backends import NOT_BUILT, choose_ops
from baton.kernels.cpu.library import runnable_variants

# A topic, and what was found.
Finding = tuple[str, str]

FEATURES = ("avx2", "fma", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "bf16")


def compute_findings(settings: Settings) -> Iterator[Finding]:
    versions = [f"Baton {__version__}", f"Python {platform.python_version()}"]
    versions += [f"torch {torch.__version__}"]
    versions += [f"Triton {found.version}" for found in distributions(name="triton")]
    yield "Versions", ", ".join(versions)
    features = [name for name in FEATURES if name in processor_features()]
    yield "Processor", ", ".join([platform.machine(), f"{usable_cores()} cores", *features])
    yield "Memory", f"{available_memory() / GB:.1f} GB available"
    yield "CPU kernels", ", ".join(runnable_variants()) or f"none: {NOT_BUILT}"
    for index in range(len(cards())):
        yield f"GPU {index}", describe_card(index)
    if not cards():
        yield "GPU", f"none: {why_no_card()}"
    yield "In use", describe_ops(settings)


def describe_card(index: int) -> str:
    try:
        card = usable_card(index)
    except StartupError as error:
        return str(error)
    return f"{card.name}, sm_{card.capability}, {card.memory / GB:.0f} GB"


def describe_ops(settings: Settings) -> str:
    try:
        ops = choose_ops(choose_device(settings), torch.bfloat16)
    except StartupError as error:
        return f"nothing: {error}"
    return f"{ops.numerics} on {ops.device.name}"
