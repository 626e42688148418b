"""Choosing a back end."""

import pytest

from baton.config.errors import StartupError
from baton.kernels.backends import choose_ops
from baton.kernels.cpu import library


def test_auto_takes_the_fastest_variant_and_a_lower_one_can_be_forced():
    assert choose_ops("auto", "auto", 1).numerics.endswith(library.runnable_variants()[0])
    assert choose_ops("native", "portable", 1).numerics.endswith("portable")
    assert choose_ops("reference", "auto", 1).numerics == "reference"


def test_without_a_build_auto_falls_back_aloud_and_native_refuses(monkeypatch, caplog):
    monkeypatch.setattr(library, "library_path", lambda variant: None)
    assert choose_ops("auto", "auto", 1).numerics == "reference"
    assert "slow reference ops" in caplog.text and "C++ compiler" in caplog.text
    with pytest.raises(StartupError, match="were not built"):
        choose_ops("native", "auto", 1)


def test_triton_says_that_it_is_not_there():
    with pytest.raises(StartupError, match="no Triton kernels"):
        choose_ops("triton", "auto", 1)
