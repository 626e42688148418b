"""Too many requests, too large ones, and clients that stall."""

import contextlib
import json
import select
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import requests

from baton.client import Client
from baton.protos import router_pb2 as pb
from baton.protos.generation_pb2 import SamplingParams
from baton.protos.router_pb2_grpc import RouterStub
from tests.rig.servers import Server, generate_body, wait_for

ENDLESS = {"max_new_tokens": 900_000, "ignore_eos": True}
SHED = "baton:requests_shed_total"


@pytest.fixture(scope="module")
def running(scripted_model):
    flags = """--prefill-workers 0 --context-length 1000000 --max-running-requests 2
        --max-queued-requests 2 --first-token-timeout 7 --request-timeout 12 --client-timeout 2
        --max-body-mb 1 --max-json-depth 6 --max-batch-answers 6 --max-n 5 --max-stop-strings 2
        --max-extra-logprobs 10"""
    with Server.launch(scripted_model, flags) as server:
        yield server


@pytest.fixture
def limited(running):
    yield running
    running.assert_unharmed()


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


@pytest.mark.parametrize(
    ("flag", "most", "body"),
    [
        ("--max-json-depth", 6, lambda n: generate_body("x", unknown=nested(n - 1))),
        ("--max-stop-strings", 2, lambda n: generate_body("x", {"stop": list("abc"[:n])})),
        ("--max-body-mb", 1, lambda n: generate_body("x", unknown="x" * ((n << 20) - 200))),
        ("--max-queued-requests", 4, lambda n: generate_body("x", {"n": n})),
        (
            "--max-extra-logprobs",
            10,
            lambda n: generate_body(
                "x", {"max_new_tokens": 1}, return_logprob=True, top_logprobs_num=20 + n
            ),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_holds_exactly_and_is_named(limited, flag, most, body):
    at, over = (limited.post("/generate", body(n)) for n in (most, most + 1))
    assert (at.status_code, over.status_code // 100, flag in over.text) == (200, 4, True)


@pytest.mark.parametrize(
    ("path", "body", "flag"),
    [
        ("/v1/completions", {"prompt": "x", "n": 6}, "--max-n"),
        ("/v1/completions", {"prompt": ["x", "y"], "n": 4}, "--max-batch-answers"),
        ("/generate", {"text": ["x"] * 7}, "--max-batch-answers"),
        ("/tokenize", {"prompt": ["x"] * 7}, "--max-batch-answers"),
        ("/detokenize", {"tokens": [[1]] * 7}, "--max-batch-answers"),
    ],
)
def test_too_many_answers_or_items(limited, path, body, flag):
    reply = limited.post(path, body)
    assert (reply.status_code, flag in reply.text) == (400, True)


def test_the_limits_hold_for_a_body_of_unknown_length_and_on_grpc(limited):
    reply = requests.post(f"{limited.url}/generate", iter([b" " * 2**20] * 2), timeout=30)
    assert (reply.status_code, "--max-body-mb" in reply.text) == (413, True)
    chat = [{"role": "user", "content": "x"}]
    with Client(limited.grpc) as client:
        for options, words in (
            ({"chat_template_kwargs": {"a": nested(6)}}, "--max-json-depth"),
            ({"chat_template_kwargs": {"a": "\ud800"}}, "half of a surrogate pair"),
            ({"n": 6}, "--max-n"),
            ({"cache_salt": "x" * 2**20}, "larger than max"),
        ):
            with pytest.raises(grpc.RpcError, match=words):
                list(client.generate(chat, **options))


@pytest.mark.slow
def test_a_full_queue_refuses_and_deadlines_empty_it(limited):
    def unfinished():
        return limited.workers("router")[0]["running"]

    with limited.counting() as grown, ThreadPoolExecutor(4) as pool:
        replies = []
        for count in range(1, 5):
            replies.append(pool.submit(limited.post, "/generate", generate_body("x", ENDLESS)))
            wait_for(lambda count=count: unfinished() == count)
        for path in ("/generate", "/v1/completions", "/cache/prefetch", "/tokenize"):
            for stream in (False, True):
                body = {"text" if path == "/generate" else "prompt": "x", "stream": stream}
                reply = limited.post(path, body)
                assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
                assert reply.json()["code"] == 503 and "queue is full" in reply.json()["message"]
        with Client(limited.grpc) as client, pytest.raises(grpc.RpcError) as refusal:
            list(client.generate("x"))
        assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
        assert limited.get("/health").status_code == 200

        replies = [reply.result() for reply in replies]
        assert [reply.status_code for reply in replies] == [504, 504, 503, 503]
        assert "--request-timeout (12 s)" in replies[0].text
        assert "--first-token-timeout (7 s)" in replies[3].text
        reasons = "queue_full", "first_token_timeout", "request_timeout"
        assert [grown(SHED, reason=reason) for reason in reasons] == [9, 2, 2]
        assert grown("baton:services_lost_total") == 0


def test_a_grpc_deadline_stops_the_work(limited):
    request = pb.GenerateRequest(text="x", sampling=SamplingParams(**ENDLESS))
    with limited.counting() as grown, grpc.insecure_channel(limited.grpc) as channel:
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            list(RouterStub(channel).Generate(request, timeout=0.5))
        limited.assert_idle()
        assert grown(SHED) == 0


def post_by_hand(server, body, missing_bytes=0, path="/generate"):
    client, data = socket.socket(), json.dumps(body).encode()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", server.port))
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {len(data) + missing_bytes}"
    client.sendall(f"{head}\r\n\r\n".encode() + data)
    return client


def test_a_client_that_stops_reading_or_sending_is_dropped(limited):
    with limited.counting() as grown:
        with post_by_hand(limited, generate_body("x", ENDLESS, stream=True)):
            wait_for(lambda: grown("sglang:num_aborted_requests_total"))
        assert grown(SHED) == 0  # So it was not the deadline.
    with post_by_hand(limited, generate_body("x"), missing_bytes=1) as client:
        assert b" 408 " in client.recv(100)


def test_a_grpc_client_that_stops_reading_is_dropped(limited):
    request = pb.GenerateRequest(text="x", sampling=SamplingParams(**ENDLESS), rid="r" * 1000)
    options = [("grpc.http2.bdp_probe", 0)]
    with limited.counting() as grown, grpc.insecure_channel(limited.grpc, options) as channel:
        call = RouterStub(channel).Generate(request)
        wait_for(lambda: grown("sglang:num_aborted_requests_total"))
        with pytest.raises(grpc.RpcError, match="--client-timeout"):
            list(call)


def test_huge_prompts_hold_up_no_other_prompt_stream_or_health_check(scripted):
    """More of them than the router makes calls to a tokenizer at once."""
    huge = {"prompt": "one two " * 100_000}
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(post_by_hand(scripted, huge, path="/tokenize")) for _ in range(100)
        ]
        answered = select.poll()
        for client in clients:
            answered.register(client, select.POLLIN)
        wait_for(lambda: answered.poll(0))
        assert scripted.get("/health").status_code == 200
        events = scripted.events("/generate", generate_body("Hello", {"stop": "two"}))
        assert events[-1]["text"].endswith(" one ")
        assert len(answered.poll(0)) < 30
    scripted.assert_unharmed()


def test_the_router_may_open_as_many_sockets_as_the_system_allows():
    code = """if True:
        import resource, socket
        from baton.config.host import allow_many_sockets
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1100))
        allow_many_sockets()
        print(len([socket.socket() for _ in range(1000)]))"""
    assert subprocess.check_output([sys.executable, "-c", code]) == b"1000\n"
