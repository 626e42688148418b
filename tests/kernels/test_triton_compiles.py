"""Every Triton kernel compiles at real models' shapes, and fits each kind of GPU."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.rig.servers import ROOT

compiler = pytest.importorskip("tests.rig.compiler", reason="Triton exists only for Linux")

# One model for all chips, and the one with the widest heads and every option where space is least.
USUAL = {*(("Llama-3.1-8B", chip) for chip in compiler.CHIPS), ("Gemma-2-9B", 86)}


def launched_kernels():
    sources = "".join(path.read_text() for path in (ROOT / "kernels/triton").glob("*.py"))
    return set(re.findall(r"\bLaunch\(\s*(\w+),", sources))


@pytest.mark.parametrize(
    ("model", "chip"),
    [
        pytest.param(model, chip, marks=() if (model, chip) in USUAL else pytest.mark.slow)
        for model in compiler.MODELS
        for chip in compiler.CHIPS
    ],
)
def test_every_kernel_compiles_and_fits(model, chip):
    command = [sys.executable, "-m", compiler.__name__, str(chip), model]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    kernels = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    assert {kernel["name"] for kernel in kernels} == launched_kernels()
    assert [k for k in kernels if k["shared"] > compiler.CHIPS[chip].shared_bytes] == []
    if chip == 90:
        assert [kernel for kernel in kernels if kernel["spilled"]] == []
