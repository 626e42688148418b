"""Groups of ranks behind a router: their experts, their weights, and their ends."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from baton.bench.chaos.network import OVER_TCP, private_network
from baton.config.host import has_ended
from baton.engine.request import Logprobs, Request
from tests.rig import models
from tests.rig.engines import run
from tests.rig.live import KEY, admin
from tests.rig.ranks import save_kind, stream_while
from tests.rig.servers import BATON, Process, Server, free_port, generate_body, wait_for

pytestmark = pytest.mark.slow
PROMPTS = [models.token_ids(30 + 23 * seed, seed) for seed in range(6)]
SAMPLING = {"max_new_tokens": 12, "ignore_eos": True}


def logprobs(server, prompt, **fields):
    meta = server.generate(prompt, SAMPLING, return_logprob=True, **fields)["meta_info"]
    return [row[:2] for row in meta["output_token_logprobs"]]


def assert_as_one_process(model, answers):
    plain, _ = run(model, [Request(prompt, 12, logprobs=Logprobs()) for prompt in PROMPTS])
    for answer, expected in zip(answers, plain, strict=True):
        assert [token for _, token in answer] == expected.tokens
        np.testing.assert_allclose(
            [x for x, _ in answer], [x for x, *_ in expected.scores], atol=2e-4
        )


def pids_of(server, role="decode"):
    return [rank["pid"] for row in server.workers(role) for rank in row["group"]["ranks"]]


@pytest.mark.parametrize(
    "sizes", ["--tp 2 --dp 2", "--tp 4 --dp 2 --ep 2", "--tp 2 --dp 2 --pp-size 2"]
)
def test_workers_with_their_own_attention_share_experts(sizes, tmp_path):
    model = save_kind(tmp_path, "latent")
    with Server.launch(model, f"{sizes} --enable-dp-attention --prefill-workers 0") as server:
        # While one worker is idle, and then while both are busy with different things.
        alone = [logprobs(server, prompt, routed_dp_rank=0) for prompt in PROMPTS]
        assert_as_one_process(model, alone)
        assert server.metric("sglang:kv_evictable_tokens", dp_rank="0") > 400
        assert server.metric("sglang:kv_evictable_tokens", dp_rank="1") < 32
        with ThreadPoolExecutor(12) as pool:
            asked = [
                pool.submit(logprobs, server, prompt, routed_dp_rank=rank, cache_salt="new")
                for rank in (0, 1)
                for prompt in PROMPTS
            ]
        assert [each.result() for each in asked] == alone * 2
        pids = pids_of(server)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
    assert all(map(has_ended, pids)) and "ERROR" not in server.log


def test_experts_move_by_their_load_and_no_bit_changes(tmp_path):
    model = save_kind(tmp_path / "model", "experts")
    flags = f"--tp 2 --ep-num-redundant-experts 2 --prefill-workers 0 --admin-api-key {KEY}"
    moving = "--enable-eplb --eplb-rebalance-num-iterations 40 --disable-radix-cache"
    with Server.launch(model, f"{flags} {moving}") as server:
        server.headers = {"Authorization": f"Bearer {KEY}"}
        assert server.post("/start_expert_distribution_record").ok
        before = logprobs(server, [7] * 300)
        assert server.metric("baton:experts_moved_total") == 0
        uneven = server.metric("sglang:eplb_balancedness")
        assert [logprobs(server, [7] * 300) for _ in range(6)] == [before] * 6
        assert server.metric("baton:experts_moved_total")
        assert uneven < 0.9 < server.metric("sglang:eplb_balancedness")
        assert server.post("/stop_expert_distribution_record").ok
        record = admin(server, "/dump_expert_distribution_record")
        choices = server.metric("baton:expert_choices_total")
        assert 0.95 * choices < np.sum(record["logical_count"]) <= choices

        # New weights come in the first placement, whatever has moved since.
        other = save_kind(tmp_path / "other", "experts", seed=1)
        admin(server, "/update_weights_from_disk", model_path=other)
        assert_as_one_process(other, [logprobs(server, prompt) for prompt in PROMPTS])

    (saved := tmp_path / "record.json").write_text(json.dumps(record))
    with Server.launch(model, f"{flags} --ep 2 --init-expert-location {saved}") as server:
        assert logprobs(server, [7] * 300) == before
        assert server.metric("sglang:eplb_balancedness") > 0.9


@pytest.mark.parametrize("sizes", ["--tp 2 --pp-size 2", "--tp 2 --dp 2 --enable-dp-attention"])
def test_every_rank_takes_new_weights_and_gives_its_memory_back(sizes, tmp_path):
    model, other = (save_kind(tmp_path / str(seed), "latent", seed=seed) for seed in (0, 1))
    flags = f"{sizes} --prefill-tp-size 1 --handoff always --admin-api-key {KEY}"
    with Server.launch(model, flags) as server:
        assert_as_one_process(model, [logprobs(server, prompt) for prompt in PROMPTS])
        admin(server, "/update_weights_from_disk", model_path=other)
        assert_as_one_process(other, [logprobs(server, prompt) for prompt in PROMPTS])
        admin(server, "/release_memory_occupation")
        admin(server, "/resume_memory_occupation")
        with server.counting() as grown:
            assert_as_one_process(other, [logprobs(server, prompt) for prompt in PROMPTS])
            assert grown("baton:kv_received_pages_total", transport="nixl") > 20
        assert server.metric("baton:fill_fallbacks_total") == 0


def test_a_group_ends_with_any_of_its_ranks_and_loses_no_request(tmp_path):
    body = generate_body(PROMPTS[0], {"max_new_tokens": 900, "ignore_eos": True})
    with Server.launch(
        save_kind(tmp_path, "dense"), "--tp 2 --pp-size 2 --prefill-workers 0"
    ) as server:
        expected = server.post("/generate", body).json()["output_ids"]
        for rank, number in ((3, signal.SIGKILL), (1, signal.SIGSTOP), (0, signal.SIGKILL)):
            pids = pids_of(server)

            def strike(rank=rank, number=number, pids=pids):
                os.kill(pids[rank], number)
                wait_for(lambda: all(map(has_ended, pids)), 8)

            assert stream_while(server, body, strike)["output_ids"] == expected
            assert not set(pids) & set(pids_of(server))
        assert server.metric("baton:failovers_total") == 3
        assert "rank 1 has died or does not answer" in server.log


def test_a_layout_that_does_not_divide_is_refused_once_and_leaves_nothing(tiny):
    with Process(
        [*BATON, "serve", tiny, "--tp", 4, "--port", free_port(), "--prefill-workers", 0]
    ) as server:
        children = wait_for(
            lambda: (found := psutil.Process(server.process.pid).children(True))[6:] and found
        )
        assert server.process.wait(90) == 1
        assert (
            server.log.count("does not divide this model's 6 attention heads; 1, 2 or 6 would") == 1
        )
        assert "Traceback" not in server.log
    wait_for(lambda: all(has_ended(child.pid) for child in children))


def test_machines_that_would_place_experts_differently_are_refused(tmp_path):
    model, meeting = save_kind(tmp_path, "experts"), f"127.0.0.1:{free_port()}"
    flags = "--tp", 2, "--ep", 2, "--nnodes", 2, "--dist-init-addr", meeting, "--port", 0

    def machine(node):
        record = tmp_path / f"{node}.json"
        record.write_text(json.dumps({"logical_count": [[node * 9, *range(7)]] * 3}))
        own = "--node-rank", node, "--init-expert-location", record
        return Process([*BATON, "decode", model, *flags, *own])

    with machine(0) as first, machine(1) as second:
        assert first.process.wait(60) == second.process.wait(60) == 1
        assert "all ranks need the same content of --init-expert-location" in first.log


CLIENT = """
import json, sys, urllib.request
url, body = sys.argv[1], sys.stdin.read().encode() or None
asked = urllib.request.Request(url, body, {"Content-Type": "application/json"})
print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(asked).read().decode())
"""


class Elsewhere:
    """A server that only its own namespace can reach."""

    def __init__(self, host):
        self._host = host

    def call(self, path, body=None):
        command = [
            *self._host.prefix,
            sys.executable,
            "-c",
            CLIENT,
            f"http://127.0.0.1:30000{path}",
        ]
        given = json.dumps(body) if body else ""
        done = subprocess.run(command, input=given, capture_output=True, text=True, timeout=150)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def generate(self, prompt, sampling, **fields):
        return self.call("/generate", generate_body(prompt, sampling, **fields))


@pytest.mark.usefixtures("namespaces")
def test_workers_span_two_network_namespaces_and_outlast_a_cut_between_them(tmp_path):
    model = save_kind(tmp_path, "experts")
    with private_network() as network:
        hosts = [network.add_host() for _ in range(2)]
        flags = ["--tp", 2, "--ep", 2, "--prefill-tp-size", 2, "--handoff", "always"]
        flags += ["--nnodes", 2, "--dist-init-addr", f"{hosts[0].address}:5000", "--node-rank"]
        first, second = (
            Process([*host.prefix, *BATON, "serve", model, *flags, n], OVER_TCP)
            for n, host in enumerate(hosts)
        )
        with first, second:
            first.wait_for_log("\ncurl ")
            second.wait_for_log("is ready on machine 1")
            server = Elsewhere(hosts[0])
            assert_as_one_process(model, answers := [logprobs(server, each) for each in PROMPTS])
            rows = [row for row in server.call("/workers") if row["role"] in ("prefill", "decode")]
            groups = [row["group"] for row in rows]
            assert [[rank["node"] for rank in each["ranks"]] for each in groups] == [[0, 1]] * 2
            assert {each["reduction"] for each in groups} == {"gloo"}
            assert {row["kv_transport"] for row in rows} == {"nixl"}
            assert "going on without" not in first.log

            hosts[1].plug(False)
            began, pids = time.monotonic(), [r["pid"] for each in groups for r in each["ranks"]]
            wait_for(lambda: all(map(has_ended, pids)))
            assert time.monotonic() - began < 8
            hosts[1].plug(True)
            assert logprobs(server, PROMPTS[3]) == answers[3]
