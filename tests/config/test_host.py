"""Cores and NUMA nodes, read from a made-up machine, and what the launcher makes of them."""

import os
from pathlib import Path

import pytest

from baton.cli import topology
from baton.config import host
from baton.config.errors import StartupError
from baton.config.settings import Settings
from baton.engine.assembly import assemble
from baton.kernels.cpu.library import load_library
from baton.kernels.cpu.ops import NativeOps
from tests.rig.engines import settings_for

NODES = {0: "0-3,8-11", 1: "4-7,12-15", 2: ""}
FIRST, SECOND = {*range(4), *range(8, 12)}, {*range(4, 8), *range(12, 16)}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Two nodes of four cores with two threads each, and a node that has only memory."""
    files = {f"node/node{node}/cpulist": cpus for node, cpus in NODES.items()}
    for cpu in range(16):
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}"
    for name, text in files.items():
        path = tmp_path / host.SYSTEM / name
        path.parent.mkdir(parents=True)
        path.write_text(text + "\n")
    monkeypatch.setattr(host, "ROOT", tmp_path)
    allowed = FIRST | SECOND
    monkeypatch.setattr(host, "allowed_cpus", lambda: allowed)
    return allowed


@pytest.mark.parametrize(("mask", "cores"), [(range(16), 8), (range(6), 6), ((0, 8), 1)])
def test_a_core_counts_once_whichever_of_its_threads_are_allowed(machine, mask, cores):
    machine &= set(mask)
    assert host.usable_cores() == cores


def test_threads_keep_to_one_node_in_proportion_to_its_cores(machine):
    assert host.spread_over_nodes(4, machine) == [FIRST, FIRST, SECOND, SECOND]
    assert host.spread_over_nodes(4, {0, 1, 2, 4}) == [{0, 1, 2}] * 3 + [{4}]


@pytest.mark.parametrize(
    ("flags", "nodes", "turns"),
    [
        ({}, [(), ()], ["turn", "turn"]),
        ({"threads": 4}, [(), ()], [None, None]),
        ({"numa_node": (1,)}, [(1,), (1,)], ["turn-1", "turn-1"]),
        ({"numa_node": (0, 1)}, [(0,), (1,)], [None, None]),
        (
            {"numa_node": (0, 1, 1), "decode_workers": 2},
            [(0,), (1,), (1,)],
            [None, *["turn-1"] * 2],
        ),
        ({"tp_size": 2}, [(), ()], ["turn", "turn"]),
        ({"tp_size": 2, "prefill_workers": 0}, [()], [None]),
        ({"tp_size": 2, "threads": 2}, [(), ()], [None, None]),
        ({"tp_size": 2, "threads": 3}, [(), ()], ["turn", "turn"]),
        ({"tp_size": 2, "numa_node": (0, 1)}, [(0,), (1,)], [None, None]),
        ({"tp_size": 2, "numa_node": (0, 1), "prefill_workers": 0}, [(0, 1)], [None]),
        ({"tp_size": 2, "numa_node": (0, 1, 0, 1)}, [(0, 1)] * 2, ["turn", "turn"]),
        ({"tp_size": 2, "numa_node": (0, 1, 0, 1), "threads": 2}, [(0, 1)] * 2, [None, None]),
        ({"decode_tp_size": 2, "numa_node": (1, 0, 1)}, [(1,), (0, 1)], ["turn", "turn"]),
    ],
    ids=str,
)
def test_only_workers_that_share_cores_take_turns(machine, flags, nodes, turns):
    services = topology.plan_services(topology.settle(Settings(**flags)), Path(), None)
    workers = [own for _, role, own in services if role in ("prefill", "decode")]
    assert ([w.numa_node for w in workers], [w.turn_file for w in workers]) == (nodes, turns)


def test_a_quota_makes_workers_on_different_nodes_take_turns(machine, monkeypatch):
    monkeypatch.setattr(host, "cgroup_cores", lambda root: [4])
    settings = topology.settle(Settings(numa_node=(0, 0, 1, 1), threads=2, decode_workers=3))
    assert {place["turn_file"] for place in topology.place_workers(settings, Path())} == {"turn"}


@pytest.mark.parametrize(
    ("nodes", "message"), [((2,), "may use only 0, 1"), ((0, 1, 0), "each of the 2 workers")]
)
def test_nodes_that_do_not_fit_are_refused(machine, nodes, message):
    with pytest.raises(StartupError, match=message):
        topology.plan_services(topology.settle(Settings(numa_node=nodes)), Path(), None)


@pytest.mark.skipif(len(host.allowed_cpus()) < 2, reason="needs Linux and two CPUs")
@pytest.mark.parametrize("numa_node", [(), (1,)])
def test_a_pools_threads_are_confined_to_their_node(tiny, monkeypatch, numa_node):
    allowed = host.allowed_cpus()
    nodes = {0: {min(allowed)}, 1: {max(allowed)}}
    monkeypatch.setattr(
        host, "numa_nodes", lambda cpus: {n: c for n, c in nodes.items() if c <= cpus}
    )
    assemble(settings_for(tiny, threads=1))  # So that torch has started its own threads.
    before = set(os.listdir("/proc/self/task"))
    try:
        built = assemble(settings_for(tiny, threads=2, numa_node=numa_node))
        [thread] = set(os.listdir("/proc/self/task")) - before
        assert built and os.sched_getaffinity(int(thread)) == nodes[1]
        assert host.allowed_cpus() == (nodes[1] if numa_node else allowed)
        NativeOps(load_library("portable"), "portable", 2).capture(lambda: None)()
        assert host.allowed_cpus() == nodes[1 if numa_node else 0]
    finally:
        host.confine(allowed)
