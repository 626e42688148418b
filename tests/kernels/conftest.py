"""Every native variant: the real one where this processor has it, AVX-512 also under a model."""

import ctypes
import subprocess
from functools import cache
from pathlib import Path

import pytest

from baton.kernels.cpu.library import VARIANTS, load_library, runnable_variants
from baton.kernels.cpu.ops import NativeOps
from tests.rig.servers import ROOT


@pytest.fixture(scope="session", params=VARIANTS)
def native(request, tmp_path_factory):
    """Makes the variant's ops for a number of threads."""
    variant = request.param
    assert runnable_variants(), "the native kernels were not built"
    if variant in runnable_variants():
        library = load_library(variant)
    elif variant == "avx512bf16":
        built = tmp_path_factory.mktemp("model") / "avx512bf16.so"
        options = ["-shared", "-fPIC", "-std=c++17", "-O1", "-ffp-contract=off", "-Wno-psabi"]
        options += ["-fvisibility=hidden", "-I", Path(__file__).parent / "avx512_model"]
        source = ROOT / "kernels/cpu/src/avx512bf16.cpp"
        subprocess.run(["c++", *options, source, "-o", built], check=True)
        library = ctypes.CDLL(built)
    else:
        pytest.skip(f"this processor has no {variant}")
    return cache(lambda threads=2: NativeOps(library, variant, threads))
