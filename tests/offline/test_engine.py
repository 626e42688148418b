"""`baton.Engine` gives what the server gives, from any kind of program."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import baton
from tests.rig import pictures
from tests.rig.routers import counted
from tests.rig.servers import Process, wait_for

PROMPTS = [f"Prompt number {n}: " + "so " * n for n in range(40)]
SHORT = {"max_new_tokens": 6, "ignore_eos": True, "temperature": 0.8, "sampling_seed": 3}
ENDLESS = {"max_new_tokens": 1000, "ignore_eos": True}


def outputs(results):
    return [(each["text"], each["output_ids"]) for each in results]


@pytest.fixture(scope="module")
def expected(whole):
    return outputs(whole.generate(PROMPTS, SHORT))


def aborts(engine):
    return counted(engine._router, "sglang:num_aborted_requests_total")


def assert_idle(engine):
    engine.flush_cache(timeout=20)


def test_importing_baton_imports_nothing_else_and_no_client_imports_torch():
    code = """import sys
before = set(sys.modules)
import baton
assert not {name.partition(".")[0] for name in set(sys.modules) - before} - {"baton", *sys.stdlib_module_names}
assert "baton.lang" not in sys.modules
from baton import *
assert Engine and function and not {"torch", "transformers", "aiohttp"} & set(sys.modules)
import baton.lang, baton.offline
assert set(baton.__all__) == {*baton.lang.__all__, *baton.offline.__all__, "StartupError"}
"""  # noqa: E501
    subprocess.run([sys.executable, "-c", code], check=True)


def test_one_prompt_and_a_batch_that_is_wider_than_the_window(engine, expected):
    assert outputs(engine.generate(PROMPTS, SHORT)) == expected
    assert outputs([engine.generate(PROMPTS[3], SHORT)]) == expected[3:4]
    ids = [np.array(engine.tokenize(prompt)) for prompt in PROMPTS[:2]]
    assert outputs(engine.generate(input_ids=ids, sampling_params=[SHORT] * 2)) == expected[:2]
    assert engine.detokenize(ids[1]) == PROMPTS[1]
    assert (
        engine.detokenize(engine.tokenize([{"role": "user", "content": "a"}]))
        == "[user]a;[assistant]"
    )


def test_results_are_those_of_the_route(engine, whole):
    fields = {"return_logprob": True, "logprob_start_len": 2, "top_logprobs_num": 2, "rid": "r"}
    sampling = SHORT | {"n": 2, "logit_bias": {7: 2.0}}
    ours = engine.generate(PROMPTS[:2], sampling, **fields)
    theirs = whole.generate(PROMPTS[:2], sampling, **fields)
    assert outputs(ours) == outputs(theirs)
    for one, other in zip(ours, theirs, strict=True):
        assert one["meta_info"].keys() == other["meta_info"].keys()
        assert one["meta_info"]["id"] == other["meta_info"]["id"]
        scores = one["meta_info"]["input_token_logprobs"]
        assert [*map(list, scores)] == other["meta_info"]["input_token_logprobs"]


def test_a_stream_grows_to_the_whole_answer(engine, expected):
    events = list(engine.generate(PROMPTS[0], SHORT, stream=True))
    assert [len(event["output_ids"]) for event in events] == [1, 2, 3, 4, 5, 6]
    assert outputs(events[-1:]) == expected[:1] and "index" not in events[0]
    last = {event["index"]: event for event in engine.generate(PROMPTS, SHORT, stream=True)}
    assert outputs(map(last.get, range(40))) == expected


def test_it_works_in_a_running_loop_and_from_threads(engine, expected):
    async def notebook():
        blocking = engine.generate(PROMPTS[:5], SHORT)
        awaited = await asyncio.gather(*(engine.async_generate(p, SHORT) for p in PROMPTS[5:-1]))
        events = [e async for e in await engine.async_generate(PROMPTS[-1], SHORT, stream=True)]
        return outputs([*blocking, *awaited, events[-1]])

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda _: asyncio.run(notebook()), range(3))) == [expected] * 3


def test_leaving_a_call_stops_its_work(engine):
    async def cancelled():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(
                engine.async_generate(["x"] * 5000, ENDLESS, progress_bar=False), 0.3
            )

    asyncio.run(cancelled())
    assert_idle(engine)
    events = engine.generate(["x"] * 5000, ENDLESS, stream=True)
    next(events)
    with pytest.raises(ValueError, match="requests are running"):
        engine.flush_cache()
    before = aborts(engine)
    events.close()
    assert_idle(engine)
    assert aborts(engine) > before


def test_an_abort_reaches_the_prompts_that_still_wait(engine):
    events = engine.generate(["x"] * 100, ENDLESS, stream=True, rid="mine")
    next(events)
    engine.abort_request("mi")
    ends = [event["meta_info"]["finish_reason"] for event in events]
    assert [end["type"] for end in ends if end] == ["abort"] * 100


def test_a_stream_that_nobody_reads_holds_up_no_other_call(engine, expected):
    events = engine.generate(["x"] * 5000, ENDLESS | {"max_new_tokens": 300}, stream=True)
    next(events)
    assert_idle(engine)
    assert outputs(engine.generate(PROMPTS, SHORT)) == expected
    events.close()


def test_a_text_that_cannot_be_sent_fails_alone(engine, expected):
    with pytest.raises(baton.BatchError, match=r"prompt 0: .*surrogate") as failure:
        engine.generate(["\ud800", *PROMPTS[:2]], SHORT)
    assert outputs(failure.value.results[1:]) == expected[:2]


def test_a_bad_prompt_loses_no_other_answer(engine, expected):
    with pytest.raises(baton.BatchError, match=r"prompt 1: text: .* context .*1 more") as failure:
        engine.generate([PROMPTS[0], "x" * 2000, PROMPTS[2], ""], SHORT)
    results = failure.value.results
    assert outputs(results[::2]) == expected[:3:2] and results[1::2] == [None, None]
    assert str(failure.value.errors[3]) == "text: the prompt is empty"


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda e: e.generate("x", {"top_p": 3}), ValueError, "top_p"),
        (lambda e: e.generate("x", {"max_tokens": 3}), ValueError, "max_tokens"),
        (lambda e: e.generate(), ValueError, "give one of"),
        (lambda e: e.generate("x", lora_path="a"), ValueError, "lora_path"),
        (lambda e: e.generate("x", return_logprobs=True), TypeError, "did you mean return_logprob"),
        (lambda e: list(e.generate("", stream=True)), ValueError, "the prompt is empty"),
        (lambda e: e.encode("x"), ValueError, "--is-embedding"),
        (lambda e: baton.Engine(model="x", pagesize=2), TypeError, "did you mean page_size"),
        (lambda e: baton.Engine("x", tp_size=2, ep_size=3), baton.StartupError, "divide --tp-size"),
        (lambda e: baton.Engine("x", nnodes=2, node_rank=1), baton.StartupError, "`baton serve`"),
        (lambda e: e.generate("x", routed_dp_rank=1), ValueError, "routed_dp_rank"),
        (lambda e: e.start_expert_distribution_record(), ValueError, "--ep-size"),
        (lambda e: e.stop_expert_distribution_record(), ValueError, "--ep-size"),
        (lambda e: e.dump_expert_distribution_record(), ValueError, "--ep-size"),
        (lambda e: baton.Engine(Path("/no/such/folder")), baton.StartupError, "neither a folder"),
    ],
)
def test_bad_input_raises_with_its_cause(engine, call, kind, words):
    with pytest.raises(kind, match=words):
        call(engine)
    assert engine.generate("x", SHORT)["output_ids"]


def test_sessions_scores_and_the_cache(engine, whole):
    session = engine.open_session(100)
    first = engine.generate(PROMPTS[20], SHORT, session_params={"id": session})
    turn = {"id": session, "rid": first["meta_info"]["id"]}
    second = engine.generate("More", SHORT, session_params=turn)["meta_info"]
    assert second["prompt_tokens"] == len(PROMPTS[20]) + 6 + 4 and second["cached_tokens"] >= 64
    engine.close_session(session)
    with pytest.raises(ValueError, match="session"):
        engine.generate("More", SHORT, session_params=turn)
    engine.flush_cache()
    assert engine.generate(PROMPTS[20], SHORT)["meta_info"]["cached_tokens"] == 0

    body = {"query": "a", "items": ["b", "cd"], "label_token_ids": [1, 2], "apply_softmax": True}
    result = engine.score(**body)
    assert (result.scores, result.prompt_tokens) == (
        whole.post("/v1/score", body).json()["scores"],
        5,
    )
    assert asyncio.run(engine.async_score(**body)) == result
    assert engine.get_model_info()["is_generation"]
    assert engine.get_server_info()["max_running_requests"] == 8


def test_a_big_batch_shows_its_progress_and_waiting_prompts_take_no_memory(engine, capsys):
    def overhead(count):
        """The most memory at any time, beyond that of the prompts and the results."""
        # They share their pages, or the router's mirror of the cache index would be measured too.
        prompts = ["x" * 200 + f" {n}" for n in range(count)]
        assert_idle(engine)
        tracemalloc.start()
        try:
            results = engine.generate(prompts, {"max_new_tokens": 1})
            now, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert len(results) == count
        return peak - now

    few = overhead(99)
    assert not capsys.readouterr().err
    assert overhead(499) - few < 400 * 500
    assert "Generating 499/499" in capsys.readouterr().err


SCRIPT = """
import multiprocessing, os, signal, sys, time
import baton

engine = baton.Engine(model_path=sys.argv[1], prefill_workers=0)
multiprocessing.get_context("fork").Process(target=time.sleep, args=[float(sys.argv[2])]).start()
print("loaded", flush=True)
try:
    engine.generate(["x"] * 99999, {"max_new_tokens": 900, "ignore_eos": True})
except KeyboardInterrupt:
    print("tokens:", len(engine.generate("x", {"max_new_tokens": 2, "ignore_eos": True})["output_ids"]))
"""  # noqa: E501


@pytest.mark.parametrize(
    "ending", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
def test_a_plain_script_leaves_nothing_behind(tiny, tmp_path, ending):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    # After a kill its fork lives on, with the engine's sockets.
    command = [sys.executable, script, tiny, 60 * (ending == signal.SIGKILL)]
    with Process(command, {"TMPDIR": str(tmp_path)}) as program:
        program.wait_for_log("loaded")
        everyone = psutil.Process(program.process.pid).children(recursive=True)
        forks = [p for p in everyone if p.status() == "zombie" or str(script) in p.cmdline()]
        services = [each for each in everyone if each not in forks]
        assert len(services) >= 4
        time.sleep(1)
        program.process.send_signal(ending)
        program.process.wait(60)
        if ending == signal.SIGKILL:
            wait_for(lambda: all(not p.is_running() or p.status() == "zombie" for p in services))
            forks[0].kill()
        else:
            assert not any(each.is_running() for each in services)
            assert (program.process.returncode, program.log) == (0, "loaded\ntokens: 2\n")
        assert not list(tmp_path.glob("baton-*"))


FORKING = """
import multiprocessing, sys, time
import baton

with baton.Engine(model_path=sys.argv[1], prefill_workers=0) as engine:
    events = engine.generate(["x"] * 999, {"max_new_tokens": 900, "ignore_eos": True}, stream=True)
    codes = set()
    for _ in range(40):
        next(events)
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[0.02])
        fork.start()
        fork.join()
        codes.add(fork.exitcode)
    events.close()
print(codes)
"""


@pytest.mark.slow
def test_a_program_forks_while_its_requests_run(tiny, monkeypatch):
    monkeypatch.delenv("GRPC_ENABLE_FORK_SUPPORT", raising=False)
    with Process([sys.executable, "-c", FORKING, tiny]) as program:
        assert (program.process.wait(120), program.log) == (0, "{0}\n")


@pytest.mark.slow
def test_a_batch_outlives_its_worker_and_shutdown_ends_the_calls(tiny, expected):
    before = set(psutil.Process().children(recursive=True))
    with ThreadPoolExecutor() as threads:
        with baton.Engine(tiny, dtype="bfloat16", prefill_workers=0) as engine:
            own = set(psutil.Process().children(recursive=True)) - before
            events = engine.generate(PROMPTS * 50, SHORT, stream=True)
            first = next(events)
            os.kill(next(p.pid for p in own if p.cmdline()[-1:] == ["decode"]), signal.SIGKILL)
            last = {event["index"]: event for event in itertools.chain([first], events)}
            assert outputs(map(last.get, range(2000))) == expected * 50
            call = threads.submit(engine.generate, ["x"] * 9999, ENDLESS)
            time.sleep(0.5)
        for ended in (call.result, lambda: engine.generate("x")):
            with pytest.raises(RuntimeError, match="shut down"):
                ended()
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
def test_calls_fail_at_once_without_the_supervisor(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    before = set(psutil.Process().children())
    with baton.Engine(tiny, prefill_workers=0) as engine, ThreadPoolExecutor() as threads:
        [supervisor] = set(psutil.Process().children()) - before
        call = threads.submit(engine.generate, ["x y"] * 5000, ENDLESS)
        time.sleep(0.5)
        supervisor.kill()
        with pytest.raises(baton.BatchError, match="supervisor has ended"):
            call.result(60)
    assert not list(tmp_path.glob("baton-*"))


@pytest.mark.slow
def test_it_encodes_and_ranks_as_the_server_does(embedder, ranker):
    texts, pairs = ["a", "b c"], [["q", "a"], ["q", "b c"]]
    with baton.Engine(embedder.folder, decode_workers=0) as engine:
        ours = [engine.encode(texts[0], dimensions=4), *asyncio.run(engine.async_encode(texts))]
    theirs = embedder.post("/encode", {"text": texts[0], "dimensions": 4}).json()
    theirs = [theirs, *embedder.post("/encode", {"text": texts}).json()]
    assert [each["embedding"] for each in ours] == [each["embedding"] for each in theirs]
    with baton.Engine(ranker.folder, prefill_workers=0) as engine:
        scores = [each["embedding"] for each in engine.rerank(pairs)]
    ranked = ranker.post("/v1/rerank", {"query": "q", "documents": texts}).json()
    assert scores == [row["score"] for row in sorted(ranked, key=lambda row: row["index"])]


@pytest.mark.slow
def test_images_come_as_files_bytes_or_pictures_also_in_a_program(tmp_path):
    folder, picture = pictures.save_seeing(tmp_path / "model", "llava"), pictures.picture(40, 30, 1)
    picture.save(path := tmp_path / "a.png")

    @baton.function
    def ask(s, source):
        s += baton.image(source) + "What?" + baton.gen("answer", **SHORT)
        s += baton.select("choice", ["a", "b"])

    forms = [picture, path, str(path), path.read_bytes()]
    with baton.Engine(folder, prefill_workers=0) as engine:
        results = engine.generate(["<image>What?"] * 4, SHORT, image_data=forms)
        states = ask.run_batch([[each] for each in forms], backend=engine)
    assert results[0]["meta_info"]["prompt_tokens"] > 6
    assert len({each["text"] for each in results} | {state["answer"] for state in states}) == 1
    assert all(state["choice"] in "ab" for state in states)
