"""Clients that leave, aborts, repeated ids, and flushing."""

import contextlib
import http.client
import json
from itertools import islice

import pytest

from tests.rig.servers import generate_body, wait_for

# Far longer than any of these tests waits.
ENDLESS = {"max_new_tokens": 30000, "ignore_eos": True}


@contextlib.contextmanager
def pending(server, prompt="Hello", sampling=ENDLESS, **fields):
    """A request that has been sent. The client leaves at the end of the block."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request(
            "POST", "/generate", json.dumps(generate_body(prompt, sampling, **fields))
        )
        yield connection


def wait_for_gauge(server, name, value, role="decode"):
    wait_for(lambda: server.metric(f"sglang:{name}", engine_type=role) == value)


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_stops_running_and_queued_answers(scripted, stream):
    with scripted.counting() as grown:
        with pending(scripted, sampling=ENDLESS | {"n": 3}, stream=stream):
            wait_for_gauge(scripted, "num_running_reqs", 2)
            wait_for_gauge(scripted, "num_queue_reqs", 1)
            assert scripted.get("/health").status_code == 200
        scripted.assert_idle()
        assert grown("sglang:num_aborted_requests_total") == 3
        assert grown("baton:computed_tokens_total") < 30000
    scripted.assert_unharmed()


def test_leaving_during_a_chunked_hand_off_stops_prefill(scripted):
    with scripted.counting() as grown:
        with pending(scripted, [9] * 32000, {"max_new_tokens": 1}):
            wait_for(lambda: grown("baton:kv_received_pages_total"))
        scripted.assert_idle()
        assert 0 < grown("baton:computed_tokens_total", engine_type="prefill") < 31000
        assert grown("baton:computed_tokens_total", engine_type="decode") == 0
    scripted.assert_unharmed()


def test_an_id_is_taken_only_while_it_runs_and_abort_matches_its_prefix(scripted):
    with pending(scripted, rid="job-1") as first, pending(scripted, rid="other"):
        wait_for_gauge(scripted, "num_running_reqs", 2)
        second = scripted.post("/generate", generate_body("Hello", rid="job-1"))
        assert second.status_code == 400 and "rid" in second.text
        for body in ({"rid": ""}, {"rid": "unknown"}, {"rid": "job-"}, {"rid": "job-1"}):
            assert scripted.post("/abort_request", body).status_code == 200
        answer = json.load(first.getresponse())
        assert answer["meta_info"]["finish_reason"]["type"] == "abort"
        assert answer["text"].startswith(" world")
        assert (
            scripted.generate("Hello", rid="job-1")["meta_info"]["finish_reason"]["type"] == "stop"
        )
        assert scripted.workers("router")[0]["running"] == 1
        scripted.post("/abort_request", {"abort_all": True})
        scripted.assert_idle()


def test_an_abort_that_races_the_finish_gives_one_ending(scripted):
    endings = set()
    # The aborts go out before the first token, after each one, and after the last.
    points = [(length, seen) for length in range(1, 9) for seen in range(length + 1)]
    for length, seen in [*points, (30000, 1)]:
        sampling = ENDLESS | {"max_new_tokens": length}
        with pending(scripted, "Hello", sampling, rid="race", stream=True) as call:
            lines = call.getresponse()
            stream = (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))
            events = list(islice(stream, seen))
            for _ in range(2):
                scripted.post("/abort_request", {"rid": "race"})
            events += stream
        [ending] = filter(None, (event["meta_info"]["finish_reason"] for event in events))
        endings.add(ending["type"])
    assert endings == {"length", "abort"}
    scripted.assert_unharmed()


def test_flush_empties_both_roles_and_refuses_while_busy(scripted):
    prompt = [11] * 40
    scripted.generate(prompt)
    with pending(scripted):
        wait_for_gauge(scripted, "num_running_reqs", 1)
        assert scripted.get("/flush_cache").status_code == 400
    assert scripted.post("/flush_cache?timeout=30").text.startswith("Cache flushed.")
    assert scripted.metric("sglang:kv_evictable_tokens") == 0
    assert scripted.generate(prompt)["meta_info"]["cached_tokens"] == 0
    assert scripted.get("/flush_cache").status_code == 200
    assert scripted.get("/flush_cache?timeout=soon").status_code == 400
