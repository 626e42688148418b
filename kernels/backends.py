"""Chooses the back end that --kernel-backend asks for."""

import logging

import torch

from baton.config.errors import StartupError
from baton.kernels.cpu.library import load_library, runnable_variants
from baton.kernels.cpu.ops import NativeOps
from baton.kernels.ops import Ops
from baton.kernels.reference.ops import ReferenceOps

log = logging.getLogger(__name__)

NOT_BUILT = (
    "the native kernels were not built when Baton was installed; "
    "install a C++ compiler (such as g++) and install Baton again"
)


def choose_ops(backend: str, variant: str, threads: int) -> Ops:
    if backend == "triton":
        raise StartupError(
            "--kernel-backend triton: this version has no Triton kernels; use native or reference"
        )
    variants = runnable_variants()
    if backend == "native" and not variants:
        raise StartupError(f"--kernel-backend native: {NOT_BUILT}")
    if backend == "auto" and not variants:
        log.warning("running on the slow reference ops, because %s", NOT_BUILT)
    if backend == "reference" or not variants:
        torch.set_num_threads(threads)
        return ReferenceOps()
    if variant not in ("auto", *variants):
        raise StartupError(f"--cpu-variant {variant}: this machine runs {', '.join(variants)}")
    variant = variants[0] if variant == "auto" else variant
    # Torch only moves indexes here, and its spinning threads would take cores from the kernels.
    torch.set_num_threads(1)
    return NativeOps(load_library(variant), variant, threads)
