"""Choosing a device and dividing the GPUs, on made-up machines."""

from pathlib import Path

import pytest

from baton.cli.topology import place_workers, settle
from baton.config import devices
from baton.config.devices import Card, choose_device
from baton.config.errors import StartupError
from baton.config.host import GB
from baton.config.settings import Settings
from baton.engine.assembly import team_for

H100, RTX, T4 = Card("H100", 90, 85 * GB), Card("RTX 3090", 86, 25 * GB), Card("T4", 75, 16 * GB)


@pytest.fixture
def install(monkeypatch):
    def cards(*found, driver=True):
        monkeypatch.delenv("TRITON_INTERPRET")
        monkeypatch.setattr(devices, "cards", lambda: list(found))
        monkeypatch.setattr(devices, "has_nvidia_gpu", lambda: driver)

    return cards


@pytest.mark.parametrize(("card", "sizes"), [(H100, (8192, 1024)), (RTX, (2048, 256))])
def test_a_gpu_is_the_default_with_sizes_to_suit_it(install, card, sizes):
    install(card)
    chosen = choose_device(Settings())
    assert (chosen.device, chosen.kernel_backend) == ("cuda", "triton")
    assert (chosen.chunked_prefill_size, chosen.max_running_requests) == sizes
    assert choose_device(chosen) == chosen
    assert choose_device(Settings(device="cpu")).device == "cpu"


def test_a_gpu_that_torch_cannot_use_is_named(install, caplog):
    install()
    assert choose_device(Settings()).device == "cpu"
    assert "beside an unused GPU, because torch" in caplog.text


@pytest.mark.parametrize(
    ("cards", "flags", "message"),
    [
        ([T4], {}, r"GPU 0 \(T4, sm_75\) is too old"),
        ([], {"device": "cuda"}, "--device cuda: this machine has no NVIDIA GPU"),
        ([], {"kernel_backend": "triton"}, "needs an NVIDIA GPU, or TRITON_INTERPRET=1"),
        ([H100], {"base_gpu_id": 1}, "--base-gpu-id 1: the GPUs here are 0 to 0"),
        ([H100], {"device": "cuda", "kernel_backend": "native"}, "native computes on the CPU"),
    ],
)
def test_what_cannot_run_is_refused(install, cards, flags, message):
    install(*cards, driver=bool(cards))
    with pytest.raises(StartupError, match=message):
        choose_device(Settings(**flags))


@pytest.mark.parametrize(
    "start", [settle, lambda settings: team_for("decode", settings)], ids=["launcher", "lone"]
)
def test_more_ranks_than_gpus_are_refused(install, start):
    install(*[H100] * 4)
    with pytest.raises(StartupError, match=r"decode worker has 4 ranks .* it may use 3"):
        start(Settings(tp_size=4, base_gpu_id=1))


def test_a_cpu_names_the_flags_that_it_ignores(caplog):
    assert choose_device(Settings(mem_fraction_static=0.5)).mem_fraction_static == 0.9
    assert "ignored on a CPU: --mem-fraction-static" in caplog.text


@pytest.mark.parametrize(
    ("count", "flags", "places"),
    [
        (1, {}, [(0, 1)]),
        (1, {"prefill_workers": 1}, [(0, 2), (0, 2)]),
        (2, {}, [(1, 1), (0, 1)]),
        (2, {"decode_workers": 2}, [(0, 1), (1, 1)]),
        (8, {"base_gpu_id": 2, "gpu_id_step": 2, "decode_workers": 2}, [(6, 1), (2, 1), (4, 1)]),
        (3, {"dp_size": 2}, [(2, 1), (0, 1), (1, 1)]),
        (8, {"tp_size": 8}, [(0, 1)]),
        (8, {"tp_size": 8, "dp_size": 8, "enable_dp_attention": True}, [(0, 1)]),
        (8, {"tp_size": 2, "pp_size": 2}, [(4, 1), (0, 1)]),
        (7, {"tp_size": 4}, [(0, 1)]),
        (8, {"tp_size": 2, "gpu_id_step": 2}, [(4, 1), (0, 1)]),
        (8, {"tp_size": 8, "prefill_workers": 1}, [(0, 2), (0, 2)]),
        (8, {"tp_size": 8, "prefill_tp_size": 4}, [(0, 2), (0, 2)]),
        (6, {"tp_size": 4, "prefill_tp_size": 2, "prefill_workers": 2}, [(4, 1), (0, 2), (0, 2)]),
        (8, {"tp_size": 16, "nnodes": 2, "node_rank": 1}, [(0, 1)]),
    ],
)
def test_each_worker_gets_a_gpu_while_they_last(install, count, flags, places):
    """Prefill workers are listed first."""
    install(*[H100] * count)
    placed = place_workers(settle(Settings(**flags)), Path())
    assert [(own["base_gpu_id"], own["local_workers"]) for own in placed] == places


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tp_size": 4, "pp_size": 2}, "a decode worker has 8 ranks .* may use 4"),
        ({"tp_size": 4, "base_gpu_id": 1}, "a decode worker has 4 ranks .* may use 3"),
        ({"prefill_tp_size": 8}, "a prefill worker has 8 ranks"),
    ],
)
def test_too_few_gpus_for_one_worker(install, flags, message):
    install(*[H100] * 4)
    with pytest.raises(StartupError, match=message):
        settle(Settings(**flags))
