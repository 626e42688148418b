"""Services that start alone and meet at Redis: two of each worker, and one that does not match."""

import contextlib
import json
import os
import signal

import pytest

from tests.rig.models import token_ids
from tests.rig.servers import BATON, Process, Server, generate_body, redis_server, total, wait_for

ROUTER_FLAGS = "--wait-for-services", 6, "--failover-timeout", 2
SHORT = {"max_new_tokens": 4, "ignore_eos": True}


def states(router):
    return sorted((row["role"], row["state"]) for row in router.get("/workers").json())


@pytest.fixture(scope="module")
def cluster(tiny):
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(redis_server())
        shared = {
            "BATON_REDIS_URL": redis.url,
            "BATON_MODEL_PATH": tiny,
            "BATON_CONTEXT_LENGTH": "32768",
        }
        router = stack.enter_context(Server(["router", *ROUTER_FLAGS], shared))
        router.wait_for_log("waiting for the other services")
        assert [router.get(path).status_code for path in ("/health", "/ready", "/v1/models")] == [
            503
        ] * 3
        roles = ["tokenizer", "prefill", "prefill", "decode", "decode"]
        for arguments in [*([role] for role in roles), ["prefill", "--page-size", 32]]:
            command = [*BATON, *arguments, "--port", 0]
            stack.enter_context(Process(command, shared))
        router.wait_for_log("\ncurl ")
        yield router, redis


def busy_workers(router, prompts, sampling=SHORT):
    """The answers, and the workers that computed anything for them."""
    router.assert_idle()
    before, answers = router.samples(), router.generate(prompts, sampling)
    after, name = router.samples(), "baton:computed_tokens_total"
    ids = [row["id"] for row in router.get("/workers").json()]
    return answers, {w for w in ids if total(after, name, worker=w) > total(before, name, worker=w)}


def test_a_mismatched_worker_is_refused_by_name(cluster):
    router, _ = cluster
    [refused] = [row for row in router.workers("prefill") if row["state"] != "ready"]
    assert (refused["state"], refused["reason"]) == ("refused", "page_size is 32, not 16")
    assert f"{refused['id']} does not match" in router.log


def test_a_burst_spreads_and_each_prefix_then_finds_its_holder_through_redis(cluster):
    router, redis = cluster
    prompts = [token_ids(100, seed) for seed in range(8)]
    _, workers = busy_workers(router, prompts)
    assert sorted(worker.split("-")[0] for worker in workers) == ["decode"] * 2 + ["prefill"] * 2

    # A new router has routed nothing, so all that it knows comes from the index.
    with Server(["router", "--redis-url", redis.url, "--wait-for-services", 6]) as second:
        second.wait_for_log("\ncurl ")
        wait_for(lambda: sum(row["indexed_pages"] for row in second.workers("decode")) >= 8 * 6)
        for prompt in prompts:
            assert (
                second.generate(prompt, SHORT)["meta_info"]["cached_tokens_details"]["device"] == 96
            )


def test_a_hot_prefix_spills_to_the_other_worker(cluster):
    router, _ = cluster
    answers, workers = busy_workers(router, [token_ids(100, seed=50)] * 12)
    assert sum(worker.startswith("decode") for worker in workers) == 2
    assert len({tuple(answer["output_ids"]) for answer in answers}) == 1


def test_requests_pass_while_redis_is_down(cluster):
    router, redis = cluster
    redis.running.stop()
    wait_for(lambda: router.metric("baton:redis_outages_total"))
    router.assert_unharmed()
    redis.start()
    router.assert_unharmed()
    assert [state for _, state in states(router)].count("ready") == 6


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGSTOP, marks=pytest.mark.slow), signal.SIGKILL]
)
def test_losing_prefill_in_the_middle_of_a_fill_is_only_a_miss(cluster, number):
    router, _ = cluster
    wait_for(lambda: states(router).count(("prefill", "ready")) == 2)
    # So long that the fill outlasts several readings of /metrics.
    body = generate_body(token_ids(20000, seed=60), SHORT)
    expected = router.post("/generate", body | {"cache_salt": f"whole {number}"}).json()[
        "output_ids"
    ]
    pids = [row["pid"] for row in router.workers("prefill")]
    with router.counting() as grown:
        reply = router.post(
            "/generate", body | {"stream": True, "cache_salt": str(number)}, stream=True
        )
        wait_for(lambda: grown("baton:kv_received_pages_total"))
        for pid in pids:
            os.kill(pid, number)
        try:
            assert json.loads(reply.text.split("\n\n")[-3][6:])["output_ids"] == expected
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)
        assert grown("baton:kv_received_pages_total") < 19999 // 16, "the fill had ended"
        assert grown("baton:fill_fallbacks_total", reason="broken") == 1


def test_losing_a_decode_worker_moves_its_stream(cluster):
    router, _ = cluster
    router.assert_idle()
    body = {"prompt": [1], "max_tokens": 2000, "ignore_eos": True, "seed": 1, "stream": True}

    def text(reply):
        events = reply.text.split("\n\n")[:-2]
        return [json.loads(event[6:])["choices"][0]["text"] for event in events]

    reply = router.post("/v1/completions", body, stream=True)
    [victim] = [row for row in router.workers("decode") if row["booked_requests"]]
    os.kill(victim["pid"], signal.SIGKILL)
    assert text(reply) == text(router.post("/v1/completions", body))
    assert router.metric("baton:failovers_total") == 1 and ("decode", "dead") in states(router)
    assert router.get("/health").status_code == 200


@pytest.mark.slow
def test_a_worker_with_other_weights_never_takes_the_place_of_a_lost_one(cluster, tiny):
    router, redis = cluster
    stray = [*BATON, "decode", tiny, "--load-format", "dummy", "--port", 0]
    with Process(stray, {"BATON_REDIS_URL": redis.url}):
        wait_for(lambda: ("decode", "refused") in states(router), seconds=120)
        for row in router.workers("decode"):
            if row["state"] == "ready":
                os.kill(row["pid"], signal.SIGKILL)
        wait_for(lambda: router.get("/ready").status_code == 503)
        assert router.post("/generate", generate_body([1])).status_code == 503
        assert ("decode", "refused") in states(router)
