"""What the containers of a compose stack settle among themselves."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from baton.cli import container
from baton.config.devices import Card
from baton.config.errors import StartupError
from baton.config.settings import Settings
from tests.rig.servers import Process


@pytest.fixture(autouse=True)
def volumes(tmp_path):
    for name in "redis", "cluster", "router":
        (tmp_path / name).mkdir()
    with mock.patch.dict(os.environ, SECRETS_DIR=str(tmp_path), LOCKS_DIR=str(tmp_path)):
        yield


@pytest.fixture
def place(monkeypatch):
    """The GPU of one more worker, on a machine that seems to have that many."""
    monkeypatch.delenv("TRITON_INTERPRET")

    def place(role, gpus, **flags):
        monkeypatch.setattr("baton.config.devices.cards", lambda: [Card("H100", 90, 8e10)] * gpus)
        return container.settle(role, Settings(device="cuda", **flags)).base_gpu_id

    return place


def test_those_who_make_a_secret_at_once_all_get_the_same_one(tmp_path, monkeypatch):
    all_have_drafts = threading.Barrier(8)
    monkeypatch.setattr(os, "fsync", lambda file: all_have_drafts.wait(60))
    path = tmp_path / "cluster/token"
    with ThreadPoolExecutor(8) as threads:
        [token] = set(threads.map(container.kept_secret, ["cluster_token"] * 8))
    assert (len(token), container.kept_secret("cluster_token")) == (64, token)
    assert (list(path.parent.iterdir()), path.stat().st_mode & 0o777) == ([path], 0o600)


def test_a_secret_that_an_editor_saved_reads_like_a_clean_one(tmp_path):
    (tmp_path / "router/api-key").write_text("my-key\r\n\r\n", "utf-8-sig")
    assert container.settle("router", Settings()).api_key == "my-key"


def test_an_empty_key_file_or_a_missing_volume_does_not_open_the_router(tmp_path):
    (tmp_path / "router/api-key").write_text("\n")
    with pytest.raises(StartupError, match="api-key is empty"):
        container.settle("router", Settings())
    (tmp_path / "router").rename(tmp_path / "gone")
    with pytest.raises(StartupError, match=r"cannot keep a secret in .*api-key: No such file"):
        container.settle("router", Settings())


def test_what_the_operator_gives_wins_over_what_was_kept():
    kept = container.settle("router", Settings())
    names = "redis_url", "cluster_token", "api_key", "admin_api_key"
    assert len({getattr(kept, name) for name in names} - {None}) == 4
    given = Settings(**{name: f"my {name}" for name in names})
    assert container.settle("router", given) == given


def test_a_launch_line_cannot_undo_what_the_compose_file_decides(monkeypatch, caplog):
    monkeypatch.setenv("BATON_HOST", "0.0.0.0")
    tiers = {"enable_hierarchical_cache": True, "hicache_storage_backend": "file"}
    given = Settings(host="0.0.0.0", port=30000, disable_radix_cache=True, **tiers)
    assert container.fit_the_stack(given) == Settings(host="0.0.0.0", disable_radix_cache=True)
    assert caplog.messages == ["--port has no effect in the compose stack: set HTTP_PORT"]
    assert container.fit_the_stack(Settings(**tiers)) == Settings(host="0.0.0.0", **tiers)
    with pytest.raises(StartupError, match="starts no container: use DECODE_WORKERS"):
        container.settle("decode", Settings(decode_workers=4))


def test_each_worker_gets_its_own_gpu_until_there_is_none(place):
    roles = "prefill", "decode", "prefill", "decode"
    assert [place(role, 4) for role in roles] == [3, 0, 2, 1]
    with pytest.raises(StartupError, match="no GPU is left for this decode worker: there are 4"):
        place("decode", 4)


def test_the_only_gpu_goes_to_decode_even_if_prefill_comes_first(place):
    with pytest.raises(StartupError, match="prefill=0"):
        place("prefill", 1)
    assert place("decode", 1) == 0


def test_the_gpu_flags_say_which_may_be_claimed(place):
    flags = {"base_gpu_id": 1, "gpu_id_step": 2}
    assert [place(role, 6, **flags) for role in ("decode", "decode", "prefill")] == [1, 3, 5]


def test_a_worker_gets_adjacent_gpus_for_all_its_ranks_or_none(place):
    flags = {"tp_size": 2, "prefill_tp_size": 1, "pp_size": 2}
    assert [place(role, 9, **flags) for role in ("prefill", "decode")] == [7, 0]
    with pytest.raises(StartupError, match="no 4 adjacent GPUs are left for this decode worker"):
        place("decode", 9, **flags)
    assert [place("decode", 9) for _ in range(3)] == [4, 5, 6]


def test_prefill_leaves_room_for_all_ranks_of_a_decode_worker(place):
    flags = {"decode_tp_size": 4, "base_gpu_id": 1, "gpu_id_step": 2}
    assert place("prefill", 10, **flags) == 9
    with pytest.raises(StartupError, match=r"decode keeps the first 4.*prefill=0"):
        place("prefill", 10, **flags)
    assert place("decode", 10, **flags) == 1


def test_workers_that_start_at_once_fill_the_machine():
    runs = [range(first, first + 4) for first in range(29)]
    with ThreadPoolExecutor(8) as threads:
        claimed = list(threads.map(container.claim, ["gpu"] * 8, [runs, runs[::-1]] * 4))
    assert sorted(gpu for run in claimed for gpu in run) == list(range(32))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tp_size": 4}, "has 4 ranks, and there are 2 GPUs"),
        ({"dp_size": 2}, "starts no container: use DECODE_WORKERS"),
        ({"tp_size": 2, "nnodes": 2}, "the compose stack is one machine"),
    ],
)
def test_a_layout_that_the_stack_cannot_hold_is_refused(place, flags, message):
    with pytest.raises(StartupError, match=message):
        place("decode", 2, **flags)


def test_a_killed_workers_gpu_is_free_again(place):
    holder = "from baton.cli.container import claim; print(*claim('gpu', [[0]]), 'held')"
    with Process([sys.executable, "-uc", f"{holder}; import signal; signal.pause()"]) as other:
        other.wait_for_log("0 held")
        assert place("decode", 2) == 1
        other.process.kill()
        other.process.wait()
        assert place("decode", 2) == 0


def test_more_workers_than_shares_of_memory_are_warned_of(caplog):
    for role in "prefill", "decode", "tokenizer":
        container.settle(role, Settings(local_workers=2))
    assert "BATON_LOCAL_WORKERS" not in caplog.text
    container.settle("decode", Settings(local_workers=2))
    assert "more workers than the 2 that divide the memory" in caplog.text
