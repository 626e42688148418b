"""Under --dp-size, clients see that many replicas, and may choose among them."""

import os
import signal
from types import SimpleNamespace

import grpc
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families
from smg_grpc_proto.generated.sglang_scheduler_pb2 import GetLoadsRequest

import baton
from baton.client import Client
from baton.protos.member_pb2 import Description
from baton.services.router.fleet.link import WorkerLink
from baton.services.router.fleet.replicas import Replicas
from baton.services.router.loads import measure
from tests.rig.engines import in_loop
from tests.rig.gateway import generate_request, refusal, scheduler_of
from tests.rig.models import token_ids
from tests.rig.routers import decode_worker, request, router_of
from tests.rig.servers import Server, generate_body, wait_for

SHORT = {"max_new_tokens": 3, "ignore_eos": True}
HEADER = "X-Data-Parallel-Rank"


def link(address, **group):
    channel = SimpleNamespace(stub=lambda kind: None)
    return WorkerLink(address, channel, Description(worker={"group": group}))


def seated(replicas, *links):
    replicas.seat(links)
    return [replicas.of(each) for each in links]


def test_a_worker_has_the_number_of_its_address_whenever_it_joins():
    replicas, (a, b, c) = Replicas(3, "abc"), map(link, "abc")
    assert seated(replicas, c) == [2] and seated(replicas, c, b, a) == [2, 1, 0]
    a.state = b.state = "dead"
    assert seated(replicas, c, link("b")) == [2, 1]


def test_the_workers_of_several_groups_keep_their_own_numbers():
    replicas, ranks = Replicas(2, ()), [1, 1, 0, 0]
    links = [link("", dp_size=2, dp_rank=rank) for rank in ranks]
    for joined in range(1, 5):
        assert seated(replicas, *links[:joined]) == ranks[:joined]


def test_a_successor_that_came_early_takes_the_number_that_falls_vacant():
    replicas, (a, b, c) = Replicas(2, ()), map(link, "abc")
    assert seated(replicas, a, b, c) == [0, 1, 0]
    b.state = "leaving"
    assert seated(replicas, a, c) == [0, 1]


@pytest.mark.slow
@in_loop
async def test_pinned_requests_count_at_their_replica_before_any_reports_them(tiny):
    async with (
        decode_worker(tiny, max_total_tokens=256) as first,
        decode_worker(tiny, max_total_tokens=512) as second,
        router_of(first, second, skip_tokenizer_init=True, dp_size=2) as router,
        router.call([request([1, 2, 3], SHORT | {"n": 3}, replica=1)]) as call,
    ):
        loads = [(x.dp_rank, x.max_total_num_tokens, x.num_total_reqs) for x in measure(router)]
        assert loads == [(0, 256, 0), (1, 512, 3)]
        await call.wait()
        ran_at = {(each.replica, each.worker) for each in call.generations}
        assert ran_at == {(1, second.description.id)}


def test_a_server_with_no_dp_size_has_only_rank_0(split):
    assert "dp_rank" not in split.generate([1], SHORT, routed_dp_rank=0)["meta_info"]
    reply = split.post("/generate", generate_body([1], routed_dp_rank=1))
    assert reply.status_code == 400 and "routed_dp_rank: " in reply.text
    for rank, status in (("0", 200), ("1", 400), ("x", 400)):
        body = generate_body([1], SHORT)
        reply = requests.post(f"{split.url}/generate", json=body, headers={HEADER: rank})
        assert reply.status_code == status


@pytest.fixture(scope="module")
def pair(tiny):
    flags = "--dp-size 2 --max-total-tokens 4096 --context-length 4096 --threads 1"
    with Server.launch(tiny, f"{flags} --incremental-streaming-output") as server:
        yield server


def by_rank(server):
    return {row["dp_rank"]: row for row in server.workers("decode") if row["state"] == "ready"}


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_every_door_pins(pair, rank):
    own, chat = by_rank(pair)[rank], {"messages": [{"role": "user", "content": "hi"}]}
    assert own["address"].endswith(f"decode-{rank}")
    with pair.counting() as grown, scheduler_of(pair) as stub, Client(pair.grpc) as client:
        for each in pair.generate([[1], [2], [3]], SHORT, routed_dp_rank=rank):
            meta = each["meta_info"]
            assert (meta["dp_rank"], meta["workers"]["decode"]) == (rank, own["id"])
        for path, body in {
            "/v1/completions": {"prompt": "hi", "max_tokens": 2},
            "/v1/chat/completions": chat | {"max_tokens": 2},
            "/v1/messages": chat | {"max_tokens": 2},
            "/v1/responses": {"input": "hi", "max_output_tokens": 2},
            "/v1/score": {"query": "a", "items": ["b"], "label_token_ids": [1]},
        }.items():
            assert pair.post(path, body | {"routed_dp_rank": rank}).ok
            overruled, headers = body | {"routed_dp_rank": 1 - rank}, {HEADER: str(rank)}
            assert requests.post(pair.url + path, json=overruled, headers=headers).ok
        for _ in range(2):
            assert list(stub.Generate(generate_request([1], SHORT, data_parallel_rank=rank)))
            assert list(client.generate([1], routed_dp_rank=rank, **SHORT))
        context = {"input_ids": token_ids(64, rank), "routed_dp_rank": rank}
        assert pair.post("/cache/pin", context).json()["tokens"] == 64
        assert pair.metric("baton:kv_pinned_tokens", worker=own["id"]) == 64
        assert pair.post("/cache/release", context).json()["tokens"] == 64
        steps = [grown("baton:steps_total", engine_type="decode", dp_rank=str(n)) for n in (0, 1)]
    assert steps[rank] > 0 == steps[1 - rank]


@pytest.mark.slow
def test_a_rank_that_does_not_exist_is_refused_by_its_name(pair):
    reply = pair.post("/v1/completions", {"prompt": "x", "routed_dp_rank": 2})
    assert reply.json()["message"] == "routed_dp_rank: must be from 0 to 1"
    reply = requests.post(f"{pair.url}/generate", json={"text": "x"}, headers={HEADER: "-1"})
    assert reply.json()["error"]["message"] == f"{HEADER}: must be from 0 to 1"
    assert pair.get("/v1/loads?dp_rank=2").status_code == 400
    with scheduler_of(pair) as stub:
        refused = refusal(stub.Generate, generate_request([1], data_parallel_rank=-1))
    assert refused == (grpc.StatusCode.INVALID_ARGUMENT, "data_parallel_rank: must be from 0 to 1")


@pytest.mark.slow
def test_every_report_has_each_replica(pair):
    info = pair.get("/server_info").json()
    assert (info["dp_size"], info["tp_size"], len(info["internal_states"])) == (2, 1, 2)
    assert "\n  layout        2 replicas\n" in pair.log
    for query, ranks in (("", [0, 1]), ("dp_rank=0", [0]), ("dp_rank=1", [1])):
        loads = pair.get(f"/v1/loads?{query}").json()["loads"]
        assert {x["dp_rank"]: x["max_total_num_tokens"] for x in loads} == dict.fromkeys(
            ranks, 4096
        )
    assert [load["dp_rank"] for load in pair.get("/get_load").json()] == [0, 1]
    families = text_string_to_metric_families(pair.get("/v1/loads?format=prometheus").text)
    assert {tuple(s.labels["dp_rank"] for s in family.samples) for family in families} == {
        ("0", "1")
    }
    with scheduler_of(pair) as stub:
        both, one = stub.GetLoads(GetLoadsRequest()), stub.GetLoads(GetLoadsRequest(dp_rank=0))
    assert (both.dp_rank_count, [load.dp_rank for load in both.loads]) == (2, [0, 1])
    assert [load.dp_rank for load in one.loads] == [0]


@pytest.mark.slow
def test_a_pinned_request_fails_over_and_its_replica_comes_back(pair):
    long = {"max_new_tokens": 2000, "ignore_eos": True}
    body = generate_body([5] * 40, long, stream=True, routed_dp_rank=0)
    with pair.post("/generate", body, stream=True) as reply:
        lines = reply.iter_lines()
        assert b'"dp_rank":0' in next(lines)
        os.kill(by_rank(pair)[0]["pid"], signal.SIGKILL)
        wait_for(lambda: [load["dp_rank"] for load in pair.get("/get_load").json()] == [1])
        assert pair.get("/v1/loads?dp_rank=0").status_code == 503
        last = [line for line in lines if line][-2]
    assert b'"length":2000' in last and b'"dp_rank":1' in last
    wait_for(lambda: len(by_rank(pair)) == 2, 120)
    assert pair.generate([1], SHORT, routed_dp_rank=0)["meta_info"]["dp_rank"] == 0


@pytest.mark.slow
def test_replicas_of_a_model_that_does_not_generate_take_its_prompts(tiny):
    with baton.Engine(tiny, is_embedding=True, dp_size=2, threads=1) as engine:
        assert len(engine.get_server_info()["internal_states"]) == 2
        ids = token_ids(40, seed=1)
        results = [engine.encode(input_ids=ids, routed_dp_rank=rank) for rank in (1, 1, 0, 0)]
    assert [each["meta_info"]["cached_tokens"] for each in results] == [0, 32, 0, 32]
