"""The simulator, on traces whose outcome can be worked out."""

import json
import random
import subprocess
from dataclasses import replace

import pytest

from baton.bench.datasets import Traced
from baton.bench.simulator.model import Costs, Layout
from baton.bench.simulator.replay import Replay, survey
from baton.bench.simulator.worker import Coaster
from baton.services.router.placement.choice import Policy
from tests.rig.servers import BATON

LAYOUT = Layout(2, 2, 512, 32768, 8192, 256, pool_tokens=2**20, host_tokens=0, storage_tokens=0)


def chats(count=40, turns=4):
    """All begin with one block, and each turn adds four."""
    rng, trace = random.Random(0), []
    for chat in range(count):
        start = rng.uniform(0, 10_000)
        for turn in range(1, turns + 1):
            blocks = [0, *range(100 * chat + 1, 100 * chat + 1 + 4 * turn)]
            trace.append(
                Traced(start + 10_000 * turn, 512 * len(blocks) + 9, rng.randint(1, 700), blocks)
            )
    return sorted(trace, key=lambda traced: traced.timestamp)


def replay(trace, method="auto", **layout):
    costs = Costs(storage_gbs=25)
    return Replay(replace(LAYOUT, **layout), costs, Policy(method)).run(trace, 1, {"ttft": 400})


def test_one_request_takes_what_the_costs_add_up_to():
    outcome = replay([Traced(0, 4097, 1000, [])])
    first = 4096 / 16 + 4096 * 0.32 / 25 + 15.1
    assert outcome.latency_ms["ttft"]["mean"] == pytest.approx(first)
    assert outcome.latency_ms["e2e"]["mean"] == pytest.approx(first + 999 * 15.1)


def test_skipping_steps_changes_no_figure(monkeypatch):
    quick = replay(chats(6))
    monkeypatch.setattr(Coaster, "streams", lambda self: ([], 0))
    for name, figures in replay(chats(6)).latency_ms.items():
        assert figures == pytest.approx(quick.latency_ms[name], rel=1e-6)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"prefill_workers": 0, "decode_workers": 4},
        {"pool_tokens": 65536, "host_tokens": 2**19},
        {"pool_tokens": 65536, "host_tokens": 65536, "storage_tokens": 2**19},
        {"prefill_workers": 500, "decode_workers": 500},
    ],
)
def test_with_room_in_any_tier_nearly_all_possible_reuse_is_reached(layout):
    _, possible = survey(chats(), 512)
    assert 0.95 * possible < replay(chats(), **layout).hit_rate <= possible


def test_without_room_less_is_reused_and_estimates_beat_the_plain_methods():
    methods = "auto", "round_robin", "longest_prefix"
    auto, *plain = (replay(chats(), method, pool_tokens=65536) for method in methods)
    assert auto.hit_rate < 0.9 * survey(chats(), 512)[1]
    assert auto.latency_ms["ttft"]["mean"] < min(
        other.latency_ms["ttft"]["mean"] for other in plain
    )
    assert auto.busiest_decode < 1.2 < plain[1].busiest_decode


def simulate(tmp_path, *flags):
    rows = ({name: getattr(t, name) for name in t.__struct_fields__} for t in chats(20, 2))
    (trace := tmp_path / "trace.jsonl").write_text("\r\n".join(map(json.dumps, rows)))
    command = [*BATON, "bench", "simulate", trace, *flags]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def test_the_command_labels_its_figures_plots_them_and_suggests_a_split(tmp_path):
    plot, results = tmp_path / "plot.svg", tmp_path / "results.json"
    flags = "--goodput", "tpot:16", "--prefill-workers", 1, "--decode-workers", 7, "--speedup", 8
    done = simulate(tmp_path, *flags, "--plot", plot, "--output-file", results)
    assert done.returncode == 0, done.stderr
    written = json.loads(results.read_text())
    best, splits = written["suggested_prefill_workers"], written["by_prefill_workers"]
    assert splits[str(best)]["within_slo"] > splits["1"]["within_slo"]
    assert f"--prefill-workers {best} --decode-workers {8 - best}" in done.stdout
    assert list(written["policies"]) == ["auto", "round_robin", "longest_prefix"]
    assert written["simulated"] and "simulated" in done.stdout and "Simulated" in plot.read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--page-size", 100], "must divide"), (["--context-length", 999], "raise --context-length")],
)
def test_flags_that_do_not_fit_the_trace_are_named(tmp_path, flags, words):
    done = simulate(tmp_path, *flags)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (1, True, False)
