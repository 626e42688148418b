"""Settles what the flags leave to the machine: the device, and the defaults that depend on it."""

import logging
import os
from dataclasses import dataclass, fields, replace

from baton.config.errors import StartupError
from baton.config.flags import option_name
from baton.config.host import GB, has_nvidia_gpu
from baton.config.settings import Role, Settings
from baton.config.worker_flags import GpuFlags

log = logging.getLogger(__name__)

OLDEST_CAPABILITY = 80
LARGE_CARD = 35 * GB


@dataclass(frozen=True)
class Card:
    name: str
    capability: int  # 90 for sm_90
    memory: int


def interpreting() -> bool:
    """As Triton reads it."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def cards() -> list[Card]:
    """Those that torch can use. It takes seconds to import."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    found = map(torch.cuda.get_device_properties, range(count))
    return [Card(card.name, 10 * card.major + card.minor, card.total_memory) for card in found]


def why_no_card() -> str:
    import torch

    if not has_nvidia_gpu():
        return "this machine has no NVIDIA GPU"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    return (
        f"torch finds no GPU; check CUDA_VISIBLE_DEVICES, and that the driver is new enough for "
        f"CUDA {torch.version.cuda}"
    )


def gpu_ids(settings: Settings) -> range:
    """Those that the workers may take."""
    return range(settings.base_gpu_id, len(cards()), settings.gpu_id_step)


def check_gpus(settings: Settings, role: Role, ranks: int) -> None:
    if settings.device == "cuda" and ranks > (count := len(gpu_ids(settings))):
        raise StartupError(
            f"a {role} worker has {ranks} ranks on this machine, each of which needs a GPU, "
            f"and it may use {count}; lower --tp-size or --pp-size, or raise --nnodes"
        )


def choose_device(settings: Settings) -> Settings:
    """The same settings, with a device and with sizes that are not left open."""
    if wants_gpu(settings):
        card = usable_card(settings.base_gpu_id)
        tokens, seats = (8192, 1024) if card.memory > LARGE_CARD else (2048, 256)
        if settings.kernel_backend == "reference":  # It holds a whole chunk's scores.
            tokens = 512
        backend = "triton" if settings.kernel_backend == "auto" else settings.kernel_backend
        settings = replace(settings, device="cuda", kernel_backend=backend)
    else:
        tokens, seats = 512, 256
        settings = on_cpu(settings)
    return replace(
        settings,
        chunked_prefill_size=settings.chunked_prefill_size or tokens,
        max_running_requests=settings.max_running_requests or seats,
    )


def wants_gpu(settings: Settings) -> bool:
    native = settings.kernel_backend == "native"
    if settings.device == "cuda":
        if native or interpreting():
            cause = "--kernel-backend native" if native else "TRITON_INTERPRET"
            raise StartupError(f"--device cuda: {cause} computes on the CPU")
        if not cards():
            raise StartupError(f"--device cuda: {why_no_card()}")
        return True
    if settings.device == "cpu" or native or interpreting() or not has_nvidia_gpu():
        return False
    if not (found := cards()):
        log.warning("computing on the CPU beside an unused GPU, because %s", why_no_card())
    return bool(found)


def usable_card(index: int) -> Card:
    if index >= len(found := cards()):
        raise StartupError(f"--base-gpu-id {index}: the GPUs here are 0 to {len(found) - 1}")
    card = found[index]
    if card.capability < OLDEST_CAPABILITY:
        raise StartupError(
            f"GPU {index} ({card.name}, sm_{card.capability}) is too old: Baton needs "
            f"sm_{OLDEST_CAPABILITY} (Ampere) or newer; pass --device cpu to serve without it"
        )
    return card


def on_cpu(settings: Settings) -> Settings:
    """Flags that have no effect there are named and dropped."""
    stands_in = settings.kernel_backend == "triton"
    if stands_in and not interpreting():
        raise StartupError(
            "--kernel-backend triton needs an NVIDIA GPU, or TRITON_INTERPRET=1 for a slow trial"
        )
    unused = [flag for flag in fields(GpuFlags) if getattr(settings, flag.name) != flag.default]
    unused = [flag for flag in unused if not (stands_in and flag.name == "cpu_offload_gb")]
    if unused:
        log.warning("ignored on a CPU: %s", ", ".join(map(option_name, unused)))
    return replace(settings, device="cpu", **{flag.name: flag.default for flag in unused})  # type: ignore[arg-type]
