"""What the router makes of groups of ranks. Workers of one process pose as their leaders."""

import contextlib
import json
from types import SimpleNamespace

import grpc
import msgspec
import pytest

from baton.engine.worker import Worker
from baton.protos.member_pb2 import ExpertLoadResponse, RankGroup
from baton.services.router import info, layout
from baton.services.router.errors import RequestError
from baton.services.router.http import answers, experts
from tests.rig.engines import eventually, in_loop
from tests.rig.routers import decode_worker, router_of

PLACEMENT = [0, 1, 2, 0]


def group(name, **fields):
    ranks = [
        {"rank": n, "node": n, "pid": 70 + n, "device": "cuda:0 (A)", "weight_bytes": 9}
        for n in range(2)
    ]
    usual = {"tp_size": 2, "pp_size": 1, "ep_size": 2, "dp_size": 1, "nodes": 2, "ranks": ranks}
    return RankGroup(id=name, reduction="nccl", **usual | fields)


@pytest.fixture
def posing(tiny, monkeypatch):
    async def expert_load(self, request, context):
        if self.tokens is None:
            await context.abort(grpc.StatusCode.INTERNAL, "a rank is gone")
        layers = [{}, {"tokens": self.tokens, "placement": PLACEMENT}]
        return ExpertLoadResponse(layers=layers if self.tokens else [])

    @contextlib.asynccontextmanager
    async def cluster(*groups):
        async with contextlib.AsyncExitStack() as stack:
            workers = [await stack.enter_async_context(decode_worker(tiny)) for _ in groups]
            for worker, own in zip(workers, groups, strict=True):
                worker.description.worker.group.CopyFrom(own)
                worker.description.worker.device = own.ranks[0].device
                worker.tokens = [] if own.dp_rank else [5, 5, 5]
            router = await stack.enter_async_context(router_of(*workers, skip_tokenizer_init=True))
            yield SimpleNamespace(router=router, workers=workers)

    monkeypatch.setattr(Worker, "ExpertLoad", expert_load)
    return cluster


@in_loop
async def test_a_router_learns_the_layout_from_its_workers(posing):
    async with posing(*(group("a", dp_size=2, dp_rank=rank) for rank in (1, 0))) as cluster:
        router, names = cluster.router, ("tp_size", "pp_size", "dp_size", "ep_size", "nnodes")
        assert [info.server_info(router)[name] for name in names] == [2, 1, 2, 2, 2]
        rows = {row["id"]: row for row in info.workers(router)}
        assert msgspec.convert(rows, dict[str, answers.Service]) == rows
        row = rows[cluster.workers[0].description.id]
        assert (row["dp_rank"], row["group"]["reduction"]) == (1, "nccl")
        assert [(r["pid"], r["weight_bytes"]) for r in row["group"]["ranks"]] == [(70, 9), (71, 9)]
        words = "decode: TP 2 on 2 machines, EP 2, attention in 2 workers, reducing through nccl"
        assert f"\n  layout        2 replicas; {words}\n  kernels " in info.banner(router)
        assert layout.devices(router.roster.decodes) == ["cuda:0 (A)"] * 2
        await router.experts.start()
        assert len((await router.experts.dump())["groups"]) == 1


@in_loop
async def test_a_record_sums_what_each_group_counted_between_start_and_stop(posing):
    async with posing(group("a"), group("b")) as cluster:
        record, (a, b) = cluster.router.experts, cluster.workers

        async def dumped():
            return (await record.dump())["logical_count"][1]

        for early in (record.stop, record.dump):
            with pytest.raises(RequestError, match="no record has been started"):
                await early()
        await record.start()
        a.tokens, b.tokens = [6, 5, 9], [7, 5, 5]
        assert (await dumped(), await dumped()) == ([3, 0, 4], [0, 0, 0])
        a.tokens, b.tokens = [6, 8, 9], None
        with pytest.raises(RequestError, match="a rank is gone"):
            await record.stop()
        b.tokens = [7, 6, 5]
        await record.stop()
        a.tokens = [99, 99, 99]
        reply = json.loads((await experts.dump(cluster.router, None)).body)
        assert msgspec.convert(reply, experts.ExpertDistribution) == reply
        assert reply["logical_count"] == [[0, 0, 0], [0, 4, 0]]
        placed = {each["id"]: each["placement"] for each in reply["groups"]}
        assert placed == {"a": [[], PLACEMENT], "b": [[], PLACEMENT]}

        await record.start()
        await a.server.stop()
        await eventually(lambda: len(cluster.router.roster.workers) == 1)
        b.tokens = [8, 6, 5]
        assert await dumped() == [1, 0, 0]


@pytest.mark.parametrize("verb", ["start", "stop", "dump"])
def test_a_record_needs_expert_parallelism(split, verb):
    reply = split.post(f"/{verb}_expert_distribution_record")
    assert reply.status_code == 400 and "needs --ep-size" in reply.text
