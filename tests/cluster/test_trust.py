"""Services know each other by the cluster token."""

import asyncio
import subprocess
import time

import grpc
import pytest

from baton.cluster import store
from baton.cluster.index import Index
from baton.cluster.mirror import Mirror
from baton.cluster.registration import Registration
from baton.cluster.rpc import CREDENTIAL
from baton.cluster.trust import Trust
from baton.config.settings import Settings
from baton.protos import decode_pb2, member_pb2, prefill_pb2, tokenizer_pb2
from baton.services.router.router import Router
from tests.rig.engines import eventually, in_loop
from tests.rig.routers import decode_worker
from tests.rig.servers import BATON, TOKEN

OTHER = "a token of another cluster"
SERVED = {
    "decode": (member_pb2, decode_pb2, prefill_pb2),
    "prefill": (member_pb2, prefill_pb2),
    "tokenizer": (member_pb2, tokenizer_pb2),
}


def trust(token):
    return Trust(Settings(cluster_token=token))


@pytest.mark.parametrize("role", SERVED)
def test_every_call_between_services_needs_the_token(split, role):
    services = [s for module in SERVED[role] for s in module.DESCRIPTOR.services_by_name.values()]
    wrong = "", TOKEN, trust(OTHER).sign("call"), trust(TOKEN).sign("answer")
    with grpc.insecure_channel(split.workers(role)[0]["address"]) as channel:
        for path in (f"/{s.full_name}/{method.name}" for s in services for method in s.methods):
            for metadata in ((), *(((CREDENTIAL, each),) for each in wrong)):
                code = channel.unary_stream(path)(b"", metadata=metadata, timeout=10).code()
                assert code == grpc.StatusCode.UNAUTHENTICATED, path
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"


@pytest.mark.parametrize("role", ["router", *SERVED])
def test_without_a_token_a_service_stays_on_loopback(role):
    """The host is checked before it is bound."""
    command = [*BATON, role, "x", "--host", "0.0.0.0", "--worker-urls", "unix:/none"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "needs the same BATON_CLUSTER_TOKEN" in done.stderr


@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [
        (TOKEN, None, "it lacks this --cluster-token"),
        (TOKEN, OTHER, "it has another --cluster-token"),
        (None, TOKEN, "it has another --cluster-token"),
    ],
)
@in_loop
async def test_a_router_uses_no_worker_with_another_token(tiny, caplog, ours, theirs, reason):
    async with decode_worker(tiny, cluster_token=theirs) as worker:
        router = Router(Settings(cluster_token=ours, worker_urls=(worker.address,)), time.monotonic)
        running = asyncio.create_task(router.roster.run())
        await eventually(lambda: reason in caplog.text)
        await asyncio.sleep(0.5)
        assert (router.roster.links, caplog.text.count(reason)) == ({}, 1)
        running.cancel()


@in_loop
async def test_a_router_calls_only_addresses_that_were_listed_with_the_token(redis, caplog):
    tokens, called = {"ours": f"{TOKEN}\r\n", "theirs": OTHER, "none": None}, []
    async with store.connect(redis.url) as client:
        await client.sadd(store.MEMBERS, "junk")
        await client.set(store.member_key("junk"), b"\x80\x04junk")
    sides = [Registration(redis.url, name, name, trust(token)) for name, token in tokens.items()]
    sides.append(Mirror(redis.url, Index(10, float), trust(TOKEN), called.append))
    tasks = [asyncio.create_task(side.run()) for side in sides]
    await eventually(lambda: called and caplog.text.count("lacks this --cluster-token") == 3)
    assert set(called) == {"ours"}
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
