"""What a balancer reads: /v1/loads, /get_load and GetLoads."""

import asyncio
import contextlib
import time
from datetime import datetime

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families
from smg_grpc_proto.generated.sglang_scheduler_pb2 import GetLoadsRequest

from baton.config.settings import Settings
from baton.services.router.errors import RequestError
from baton.services.router.loads import measure
from baton.services.router.router import Router
from tests.rig.gateway import generate_request, refusal, scheduler_of
from tests.rig.models import token_ids
from tests.rig.routers import decode_worker, request, router_of
from tests.rig.servers import wait_for

SECTIONS = {"memory", "disaggregation", "queues"}


def load_of(server, query=""):
    [load] = server.get(f"/v1/loads?{query}").json()["loads"]
    return load


def at_rest(server):
    def resting():
        load = load_of(server)
        return not (load["num_total_reqs"] or load["num_used_tokens"] or load["gen_throughput"])

    server.assert_idle()
    wait_for(resting)
    return load_of(server)


def test_a_request_that_was_handed_off_counts_once(scripted):
    """The server has two seats."""
    sampling = {"max_new_tokens": 30000, "ignore_eos": True}
    with (
        scheduler_of(scripted) as stub,
        scripted.counting() as grown,
        contextlib.ExitStack() as end,
    ):
        for seed in (720, 721, 722):
            end.callback(stub.Generate(generate_request(token_ids(100, seed), sampling)).cancel)

        def busy():
            load = load_of(scripted)
            decodes = (
                load["gen_throughput"] and not load["disaggregation"]["decode_transfer_queue_reqs"]
            )
            return decodes and load["disaggregation"]["decode_prealloc_queue_reqs"] and load

        load = wait_for(busy)
        assert grown("baton:kv_received_pages_total") == 12
        counts = load["num_running_reqs"], load["num_waiting_reqs"], load["num_total_reqs"]
        assert (counts, load["queues"]["waiting"], load["utilization"]) == ((2, 1, 3), 1, 1)
        assert load["num_total_tokens"] > 300 and load["num_used_tokens"] > 200
        assert load["token_usage"] == load["num_used_tokens"] / load["max_total_num_tokens"]

        [older] = scripted.get("/get_load").json()
        assert (older["num_reqs"], older["num_waiting_reqs"]) == (3, 1)
        assert older["num_tokens"] >= load["num_total_tokens"]
        total = stub.GetLoads(GetLoadsRequest()).aggregate
        assert (total.total_running_reqs, total.total_waiting_reqs, total.total_reqs) == counts
    rest = at_rest(scripted)
    assert (rest["num_total_tokens"], rest["num_waiting_uncached_tokens"]) == (0, 0)


def test_every_form_has_the_same_figures(split):
    assert split.post("/flush_cache?timeout=20").ok
    load, reply = at_rest(split), split.get("/v1/loads").json()
    # The prefill worker's pool has 512 too.
    assert load["max_total_num_tokens"] == load["memory"]["token_capacity"] == 512
    assert (reply["accelerator"], reply["num_accelerators"]) == (None, 0)
    assert reply["process_start_time"] < datetime.fromisoformat(reply["timestamp"]).timestamp()

    families = text_string_to_metric_families(split.get("/v1/loads?format=prometheus").text)
    samples = [sample for family in families for sample in family.samples]
    assert all(sample.labels == {"dp_rank": "0"} for sample in samples)
    expected = {name: load[name] for name in load.keys() - SECTIONS - {"dp_rank"}}
    for section, prefix in (("memory",) * 2, ("queues",) * 2, ("disaggregation", "disagg")):
        expected |= {f"{prefix}_{k}": v for k, v in load[section].items() if k != "mode"}
    assert {s.name.removeprefix("sglang_"): s.value for s in samples} == expected

    with scheduler_of(split) as stub:
        [message] = stub.GetLoads(GetLoadsRequest(dp_rank=0)).loads
    del load["num_total_tokens"]  # The message has no such field.
    assert message == type(message)(**load)


@pytest.mark.parametrize(
    ("include", "sections"),
    [
        ("", SECTIONS),
        ("all", SECTIONS),
        ("core,spec,lora", set()),
        ("memory, disagg", {"memory", "disaggregation"}),
        ("core&include=queues&dp_rank=0", {"queues"}),
    ],
)
def test_sections_are_chosen(split, include, sections):
    load = load_of(split, f"include={include}")
    assert (load.keys() & SECTIONS, "num_running_reqs" in load) == (sections, True)


@pytest.mark.parametrize("query", ["dp_rank=1", "dp_rank=x", "include=core,nope", "format=xml"])
def test_a_bad_query_is_named(split, query):
    reply = split.get(f"/v1/loads?{query}")
    assert (reply.status_code, reply.json()["param"]) == (400, query.partition("=")[0])


def test_get_loads_takes_the_same_choices(split):
    with scheduler_of(split) as stub:
        [load] = stub.GetLoads(GetLoadsRequest(include=["queues"])).loads
        assert (load.HasField("queues"), load.HasField("memory")) == (True, False)
        code, message = refusal(stub.GetLoads, GetLoadsRequest(dp_rank=1))
    assert (code, message.partition(":")[0]) == (grpc.StatusCode.INVALID_ARGUMENT, "dp_rank")


def test_decode_workers_add_up_and_a_request_counts_before_any_reports_it(tiny):
    async def scenario():
        async with (
            decode_worker(tiny, max_total_tokens=256, max_running_requests=3) as first,
            decode_worker(tiny, max_total_tokens=512, max_running_requests=4) as second,
            router_of(first, second, skip_tokenizer_init=True) as router,
        ):
            async with router.call([request([1, 2, 3], {"n": 2})]):
                [load] = measure(router)
            assert (load.max_total_num_tokens, load.max_running_requests) == (768, 7)
            assert (load.num_running_reqs, load.num_waiting_reqs) == (0, 2)
            assert load.disaggregation is None

    asyncio.run(scenario())


def test_a_server_with_no_worker_does_not_look_idle():
    with pytest.raises(RequestError, match="no decode worker") as refused:
        measure(Router(Settings(), time.monotonic))
    assert refused.value.status == 503
