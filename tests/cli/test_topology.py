"""Which services `baton serve` plans for groups of ranks, and what it does on further machines."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import pytest

from baton.cli import children, launcher
from baton.cli.topology import first_to_start, plan_services, settle
from baton.config.errors import StartupError
from baton.config.settings import Settings
from tests.rig.engines import eventually, in_loop

ATTENTION = {"tp_size": 4, "dp_size": 2, "enable_dp_attention": True}
MACHINES = {"tp_size": 4, "nnodes": 2, "dist_init_addr": "[::1]:5000"}
# Says that it is ready, as a worker does on a further machine, and notes what it is sent.
PART = """if True:
    import os, signal, sys
    ends = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, ends)
    os.write(int(os.environ[sys.argv[1]]), b'["ready", "its ranks have joined"]\\n')
    received = signal.sigwait(ends).name
    print(received, file=open(sys.argv[2], "a"), flush=True)"""


def plan(**flags):
    return plan_services(settle(Settings(device="cpu", **flags)), Path(), None)


def workers(services, *names):
    chosen = (service for service in services if service.role in ("prefill", "decode"))
    return {name: tuple(getattr(own, each) for each in names) for name, _, own in chosen}


@pytest.mark.parametrize("flags", [{}, {"decode_workers": 3}])
def test_dp_size_is_so_many_decode_workers_which_the_router_is_given_first(flags):
    router, *others = plan(dp_size=3, **flags)
    decodes = ["decode-0", "decode-1", "decode-2"]
    assert [service.name for service in others] == ["tokenizer", "prefill", *decodes]
    assert router.settings.worker_urls[:3] == tuple(f"unix:{name}" for name in decodes)


def test_each_worker_of_a_group_is_listed_awaited_and_numbered():
    router, *others = services = plan(**ATTENTION, decode_workers=2, prefill_tp_size=1)
    names = "decode-0", "decode-0.1", "decode-1", "decode-1.1", "tokenizer", "prefill"
    assert router.settings.worker_urls == tuple(f"unix:{name}" for name in names)
    assert router.settings.wait_for_services == 6
    expected = {"decode-0": (0, 3), "decode-1": (2, 3), "prefill": (4, 3)}
    assert workers(others, "worker_rank", "local_workers") == expected
    assert first_to_start(services, {"decode": 1})[0].settings.wait_for_services == 4


def test_machines_agree_on_their_workers_and_on_where_each_meets():
    assert workers(plan(**MACHINES), "dist_init_addr") == {"decode": ("[::1]:5000",)}
    flags = MACHINES | {"prefill_tp_size": 2, "dp_size": 2}
    first, second = plan(**flags), plan(**flags, node_rank=1)
    ports = {"decode-0": 5000, "decode-1": 5001, "prefill": 5002}
    expected = {name: (f"[::1]:{port}",) for name, port in ports.items()}
    assert workers(first, "dist_init_addr") == workers(second, "dist_init_addr") == expected
    assert {service.name for service in second} == ports.keys()


def test_workers_that_lead_on_other_machines_are_found_at_redis():
    exposed = {"redis_url": "redis://redis", "advertise_host": "here"}
    router, *others = plan(**MACHINES | ATTENTION | exposed)
    assert (router.settings.worker_urls, router.settings.wait_for_services) == ((), 3)
    assert workers(others, "socket") == {"decode": (None,)}
    # With a stage on each machine, all leaders are on the first.
    assert plan(**MACHINES | ATTENTION, pp_size=2)[0].settings.wait_for_services == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dp_size": 2, "decode_workers": 3}, "--decode-workers says 3"),
        ({"dp_size": 2, "decode_workers": 0}, "--decode-workers says 0"),
        (MACHINES | ATTENTION, "--redis-url and its own --advertise-host"),
        ({"dist_init_addr": "here:65535"}, "2 workers need as many ports"),
        ({"tp_size": 2, "numa_node": (0, 0, 0)}, "each of the 2 workers, or of their 4 ranks"),
    ],
)
def test_what_cannot_be_laid_out_is_refused(flags, message):
    with pytest.raises(StartupError, match=message):
        plan(**flags)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@in_loop
async def test_a_further_machine_restarts_its_parts_and_hands_a_signal_on(
    tmp_path, monkeypatch, capsys, caplog, number
):
    started, spawn, notes = [], children.spawn, tmp_path / "signals"

    async def stand_in(*command, **options):
        script = sys.executable, "-S", "-c", PART, children.LINE_VARIABLE, str(notes)
        started.append((command[-1], process := await spawn(*script, **options)))
        return process

    monkeypatch.setattr(children, "spawn", stand_in)
    caplog.set_level("INFO")
    settings = settle(Settings(device="cpu", **MACHINES, prefill_tp_size=2, node_rank=1))
    running = asyncio.create_task(launcher.Outpost(settings, tmp_path, None).run())
    try:
        printed = []
        await eventually(lambda: printed.extend(capsys.readouterr().out.splitlines()) or printed)
        [line] = printed
        assert "machine 1 of 2, with rank 1 of prefill and ranks 2 to 3 of decode" in line
        started[1][1].kill()
        await eventually(lambda: "decode is ready again" in caplog.text)
        os.kill(os.getpid(), number)
        assert await running == 0
    finally:
        running.cancel()
    assert [role for role, _ in started] == ["prefill", "decode", "decode"]
    assert notes.read_text().split() == [number.name] * 2
