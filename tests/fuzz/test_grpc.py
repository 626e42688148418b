"""No call on any service ends as UNKNOWN or INTERNAL, hangs, kills a process or leaks a page."""

import importlib
import queue

import grpc
import pytest
from hypothesis import strategies as st

from baton.cache.hashing import PageFormat, PageHasher
from baton.protos import decode_pb2, member_pb2, prefill_pb2, tokenizer_pb2
from baton.protos.decode_pb2_grpc import DecodeStub
from baton.protos.member_pb2_grpc import MemberStub
from tests.fuzz.messages import messages
from tests.rig.servers import CREDENTIALS, ROOT

NAMES = sorted(path.stem for path in (ROOT / "protos").glob("*.proto"))
FILES = [importlib.import_module(f"baton.protos.{name}_pb2").DESCRIPTOR for name in NAMES]
METHODS = [m for file in FILES for s in file.services_by_name.values() for m in s.methods]
# Who serves each internal service.
ROLES = {
    "Member": ["tokenizer", "prefill", "decode"],
    "Tokenizer": ["tokenizer"],
    "Decode": ["decode"],
    "Fill": ["prefill", "decode"],
}
Code = grpc.StatusCode
REFUSALS = {Code.INVALID_ARGUMENT, Code.FAILED_PRECONDITION, Code.RESOURCE_EXHAUSTED}
# The receiver has left, or NIXL cannot read its metadata.
BROKEN_FILLS = {Code.CANCELLED, Code.ABORTED}


class Credentials(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    def intercept_unary_unary(self, continuation, details, request):
        return continuation(details._replace(metadata=CREDENTIALS), request)

    intercept_unary_stream = intercept_stream_stream = intercept_unary_unary


def internal_channel(address):
    return grpc.intercept_channel(grpc.insecure_channel(address), Credentials())


def address_of(server, role):
    return server.workers(role)[0]["address"]


def page_format(server):
    with internal_channel(address_of(server, "decode")) as channel:
        statuses = MemberStub(channel).Watch(member_pb2.WatchRequest())
        return next(statuses).description.worker.page_format


def pin_pages(server):
    """The hashes of some new pins."""
    hasher = PageHasher(PageFormat.of(page_format(server)))
    pages = [[token] * hasher.page_size for token in range(4)]
    for page in pages:
        assert server.post("/cache/pin", {"input_ids": page}).status_code == 200
    return [hasher.extend([], page, "")[0] for page in pages]


def requests_for(method, server, addresses, wild):
    """A message, or for a stream a list of them. Plausible streams keep to their protocol."""

    def of(kind, **usual):
        return messages(kind, addresses, wild, **usual)

    match method.full_name.removeprefix("baton.v1."):
        case "Fill.Fill":
            # Its id and its NIXL metadata are made up, so no base address reaches a real agent.
            peer = of(prefill_pb2.Peer.DESCRIPTOR, page_format=st.just(page_format(server)))
            openings = of(prefill_pb2.OpenFill.DESCRIPTOR, receiver=peer)
            targets = st.lists(of(prefill_pb2.Targets.DESCRIPTOR), min_size=2, max_size=6)
            wrap = prefill_pb2.ReceiverMessage
            orderly = st.builds(
                lambda first, rest: [wrap(open=first), *(wrap(targets=t) for t in rest)],
                openings,
                targets,
            )
        case "Decode.Run":
            sampling = of(decode_pb2.Submit.DESCRIPTOR.fields_by_name["sampling"].message_type)
            submits = of(decode_pb2.Submit.DESCRIPTOR, sampling=sampling)
            attempt = None if wild else lambda submit: submit.attempt
            submits = st.lists(submits, min_size=1, max_size=3, unique_by=attempt)
            orderly = submits.map(lambda all_: [decode_pb2.Command(submit=s) for s in all_])
        case "Tokenizer.Decode":
            feed = {"keys": [1], "counts": [2], "last": [False], "closes": []}
            opens = of(tokenizer_pb2.OpenOutput.DESCRIPTOR, key=st.just(1)).map(lambda o: [o])
            batches = of(method.input_type, opens=opens, **{k: st.just(feed[k]) for k in feed})
            orderly = st.lists(batches, min_size=1, max_size=3)
        case "Decode.Release":
            return of(method.input_type, page_hash=st.sampled_from(pin_pages(server)))
        case _ if not method.client_streaming:
            return of(method.input_type)
        case _:
            orderly = st.lists(of(method.input_type), max_size=4)
    return orderly | st.lists(of(method.input_type), max_size=4) if wild else orderly


def run_to_the_end(call, commands):
    """Closing the stream would abort its requests, so it stays open until each has finished."""
    outbox, running, served = queue.SimpleQueue(), set(), False
    for command in commands:
        outbox.put(command)
        if command.HasField("submit"):
            running.add(command.submit.attempt)
        else:
            running.discard(command.abort)
    steps = call(iter(outbox.get, None), timeout=20)
    try:
        while running:
            step = next(steps)
            running -= {step.attempts[n.entry] for n in step.notes if n.HasField("finish")}
            served |= bool(step.token_ids)
    finally:
        outbox.put(None)
    list(steps)
    return served


def send(channel, method, request):
    """Returns whether it was served."""
    service = method.containing_service
    stubs = importlib.import_module(service.file.name.replace("/", ".")[:-6] + "_pb2_grpc")
    call = getattr(getattr(stubs, f"{service.name}Stub")(channel), method.name)
    try:
        if method.name == "Run":
            return run_to_the_end(call, request)
        reply = call(iter(request) if method.client_streaming else request, timeout=20)
        if method.name == "Watch":  # It never ends.
            next(reply)
            reply.cancel()
        elif method.server_streaming:
            list(reply)
        return True
    except grpc.RpcError as error:
        if error.code() not in REFUSALS | (BROKEN_FILLS if method.name == "Fill" else set()):
            raise
        return False


def test_an_attempt_that_is_submitted_twice_ends_only_its_stream(own, watched):
    submit = decode_pb2.Submit(prompt_ids=[1], sampling={"max_new_tokens": 100})
    with internal_channel(address_of(watched(own), "decode")) as channel:
        commands = [decode_pb2.Command(submit=submit)] * 2
        with pytest.raises(grpc.RpcError, match="attempt 0 is already running"):
            run_to_the_end(DecodeStub(channel).Run, commands)


@pytest.mark.parametrize("method", METHODS, ids=lambda m: f"{m.containing_service.name}.{m.name}")
def test_a_call_is_served_or_refused_whatever_it_holds(request, tmp_path, watched, fuzz, method):
    service, served = method.containing_service.name, []
    server = watched(request.getfixturevalue("split" if service == "Router" else "own"))
    addresses = [address_of(server, "prefill"), f"unix:{tmp_path}/nobody"]
    addresses = [*addresses * 3, address_of(server, "decode")]
    if service == "Router":
        channels = [grpc.insecure_channel(server.grpc)]
    else:
        channels = [internal_channel(address_of(server, role)) for role in ROLES[service]]

    def check(example):
        served.append(send(channels[example[0]], method, example[1]))

    which = st.integers(0, len(channels) - 1)
    try:
        fuzz(st.tuples(which, requests_for(method, server, addresses, wild=False)), check, 20)
        assert sum(served) >= len(served) / 4
        fuzz(st.tuples(which, requests_for(method, server, addresses, wild=True)), check, 60)
    finally:
        for channel in channels:
            channel.close()


def test_bytes_that_are_no_message_are_refused(split, watched):
    with grpc.insecure_channel(watched(split).grpc) as channel:
        for method in (m for m in METHODS if m.containing_service.name == "Router"):
            call = channel.unary_stream(f"/baton.v1.Router/{method.name}")
            assert call(b"\xff" * 20, timeout=20).code() == Code.INVALID_ARGUMENT
