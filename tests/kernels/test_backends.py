"""Choosing a back end."""

import pytest
import torch

from baton.config.errors import StartupError
from baton.config.settings import Settings
from baton.kernels.backends import choose_ops
from baton.kernels.cpu import library


def numerics(**flags):
    return choose_ops(Settings(device="cpu", threads=1, **flags), torch.bfloat16).numerics


def test_auto_takes_the_fastest_variant_and_a_lower_one_can_be_forced():
    assert numerics().endswith(library.runnable_variants()[0])
    assert numerics(kernel_backend="native", cpu_variant="portable").endswith("portable")
    assert numerics(kernel_backend="reference") == "reference"


def test_without_a_build_auto_falls_back_aloud_and_native_refuses(monkeypatch, caplog):
    monkeypatch.setattr(library, "library_path", lambda variant: None)
    assert numerics() == "reference"
    assert "slow reference ops" in caplog.text and "C++ compiler" in caplog.text
    with pytest.raises(StartupError, match="were not built"):
        numerics(kernel_backend="native")


def test_the_reference_ops_refuse_to_be_called_deterministic():
    with pytest.raises(StartupError, match="not exact"):
        numerics(kernel_backend="reference", enable_deterministic_inference=True)
