"""Makes the back end that the flags ask for."""

import logging

import torch

from baton.config.errors import StartupError
from baton.config.host import usable_cores
from baton.config.settings import Settings
from baton.kernels.cpu.library import load_library, runnable_variants
from baton.kernels.cpu.ops import NativeOps
from baton.kernels.device import HOST, QueuedDevice
from baton.kernels.gpu import Gpu
from baton.kernels.ops import Ops
from baton.kernels.reference.ops import ReferenceOps

log = logging.getLogger(__name__)

NOT_BUILT = (
    "the native kernels were not built when Baton was installed; "
    "install a C++ compiler (such as g++) and install Baton again"
)


def gpu_for(settings: Settings) -> Gpu | None:
    return Gpu(settings.base_gpu_id) if settings.device == "cuda" else None


def choose_ops(settings: Settings, dtype: torch.dtype) -> Ops:
    """The settings have been through `choose_device`."""
    backend, threads = settings.kernel_backend, settings.threads or usable_cores()
    gpu = gpu_for(settings)
    # Unless it runs the model, torch's spinning threads would only take cores from others.
    torch.set_num_threads(1)
    if backend == "triton":
        return triton_ops(settings, gpu or QueuedDevice(), dtype)
    if backend != "reference" and (variants := runnable_variants()):
        variant = variants[0] if settings.cpu_variant == "auto" else settings.cpu_variant
        if variant not in variants:
            raise StartupError(f"--cpu-variant {variant}: this machine runs {', '.join(variants)}")
        return NativeOps(load_library(variant), variant, threads)

    if backend == "native":
        raise StartupError(f"--kernel-backend native: {NOT_BUILT}")
    if settings.enable_deterministic_inference:
        raise StartupError("--enable-deterministic-inference: the reference ops are not exact")
    if backend == "auto":
        log.warning("running on the slow reference ops, because %s", NOT_BUILT)
    torch.set_num_threads(threads)
    return ReferenceOps(gpu or HOST)


def triton_ops(settings: Settings, device: QueuedDevice, dtype: torch.dtype) -> Ops:
    try:
        from baton.kernels.triton.launch import chip_of
        from baton.kernels.triton.ops import TritonOps
    except ModuleNotFoundError as error:
        raise StartupError(f"the Triton kernels need `pip install triton`: {error}") from None
    graph_rows = 0 if settings.disable_cuda_graph else settings.cuda_graph_max_bs
    exact = settings.enable_deterministic_inference
    return TritonOps(device, chip_of(device.where), dtype, exact, graph_rows)
