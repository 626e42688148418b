"""Starting and stopping."""

import http.server
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from baton.cli.restarts import describe_exit
from baton.cli.topology import plan_services, settle
from baton.config.settings import Settings
from tests.rig.servers import BATON, Server, free_port, generate_body, wait_for


def refusal(*arguments, port=None, **environment):
    """The one line that a failed start ends with."""
    command = [*BATON, "serve", *map(str, arguments), "--port", str(port or free_port())]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    progress = ("router ", "tokenizer ", "prefill ", "decode ")
    lines = [
        line for line in (done.stdout + done.stderr).splitlines() if not line.startswith(progress)
    ]
    assert done.returncode in (1, 2) and len(lines) == 1, lines
    return lines[0]


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        codes = {
            "gated": (403, "GatedRepo"),
            "missing": (404, "RepoNotFound"),
            "old": (404, "RevisionNotFound"),
        }
        status, code = next(value for key, value in codes.items() if key in self.path)
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def hub():
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["some/gated"], "some/gated is gated"),
        (["--model-path", "some/missing"], "some/missing is neither a folder nor a model"),
        (["--model", "./no/such/folder"], "is neither a folder nor a model"),
        (["some/model", "--revision", "old"], "has no revision old"),
        ([], "name a model"),
        (["x", "--page-size", "0"], "--page-size: must be above 0"),
        (["x", "--device", "npu"], "--device: must be one of auto, cpu, cuda"),
        (
            ["x", "--tp-size", "2", "--nnodes", "2", "--dist-init-addr", "localhost:1"],
            "CLUSTER_TOKEN",
        ),
    ],
)
def test_a_wrong_model_or_flag(hub, arguments, message):
    assert message in refusal(*arguments, HF_ENDPOINT=hub, BATON_CLUSTER_TOKEN="")


def test_no_network():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert "cannot be reached" in refusal("some/model", HF_ENDPOINT=endpoint)


def test_an_unsupported_architecture(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["T5Model"]}))
    assert "unsupported architecture T5Model" in refusal(tmp_path)


@pytest.mark.parametrize(("offset", "flag"), [(0, "--port"), (1, "--grpc-port")])
def test_a_busy_port(tiny, offset, flag):
    port = free_port()
    with socket.create_server(("127.0.0.1", port + offset)):
        assert refusal(tiny, port=port).endswith(f"already in use; choose another {flag}")


@pytest.mark.slow
def test_too_little_memory(tiny):
    assert "not enough memory" in refusal(tiny, "--memory-gb", 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("key", "value"), [("top_p", 5), ("stop_token_ids", [999999])])
def test_defaults_that_no_request_could_pass(tiny, key, value):
    assert key in refusal(tiny, "--preferred-sampling-params", json.dumps({key: value}))


def test_a_temporary_folder_too_deep_for_sockets(tiny, tmp_path):
    (deep := tmp_path / ("d" * 90)).mkdir()
    assert "shorter TMPDIR" in refusal(tiny, TMPDIR=str(deep))


@pytest.mark.parametrize("own_redis", [None, "redis://127.0.0.1:6379"])
def test_only_a_cluster_that_the_user_names_opens_the_services_ports(tmp_path, own_redis):
    settings = settle(Settings(host="0.0.0.0", advertise_host="here", redis_url=own_redis))
    _, *services = plan_services(settings, tmp_path, None if own_redis else "unix:///private")
    expected = (
        ("0.0.0.0", False, own_redis) if own_redis else ("127.0.0.1", True, "unix:///private")
    )
    assert {(own.host, bool(own.socket), own.redis_url) for *_, own in services} == {expected}


def test_a_warm_start_imports_each_large_library_only_where_it_is_needed(split, tiny):
    if sys.platform == "linux":
        for role, has_torch in (("tokenizer", False), ("decode", True)):
            maps = psutil.Process(split.workers(role)[0]["pid"]).memory_maps()
            assert any("libtorch" in region.path for region in maps) == has_torch
    code = f"""if True:
        import sys, baton.services.decode.main
        from baton.engine.assembly import Settings, assemble
        assemble(Settings(model_path={str(tiny)!r}, weight_cache_dir=sys.argv[1]))
        sys.exit("transformers" in sys.modules)"""
    subprocess.run([sys.executable, "-c", code, os.environ["BATON_WEIGHT_CACHE_DIR"]], check=True)


def assert_gone(children):
    def alive(child):
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert len(children) == 5
    wait_for(lambda: not any(map(alive, children)), seconds=10)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_loading_leaves_no_child(tiny, number):
    with Server(["serve", tiny]) as server:
        server.wait_for_log("waiting for the other services")
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(number)
        assert_gone(children)
    assert "Traceback" not in server.log and "curl" not in server.log


def test_ctrl_c_while_the_interpreter_shuts_down_prints_no_traceback():
    code = """if True:
        import atexit, signal, sys, baton.cli.main
        atexit.register(signal.raise_signal, signal.SIGINT)
        sys.argv = ["baton", "serve"]
        baton.cli.main.main()"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "name a model" in done.stderr and "KeyboardInterrupt" not in done.stderr


@pytest.mark.slow
def test_sigkill_leaves_not_even_a_frozen_child(tiny):
    with Server.launch(tiny) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        os.kill(server.workers("decode")[0]["pid"], signal.SIGSTOP)
        server.process.kill()
        assert_gone(children)


@pytest.mark.slow
def test_sigterm_drains_up_to_its_deadline(scripted_model):
    flags = "--drain-timeout 5 --context-length 1000000 --incremental-streaming-output"
    with Server.launch(scripted_model, flags) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        bodies = (
            generate_body("x", {"max_new_tokens": n, "ignore_eos": True}, stream=True)
            for n in (900000, 500)
        )
        endless, short = (server.post("/generate", body, stream=True) for body in bodies)
        server.process.terminate()
        wait_for(lambda: server.get("/ready").status_code == 503)
        assert server.post("/generate", generate_body("x")).status_code == 503
        assert '"length":500' in short.text
        assert "shutting down" in endless.text[-300:]
        assert server.process.wait(15) == 0
        assert_gone(children)


@pytest.mark.slow
def test_a_drain_waits_for_a_client_that_is_still_reading(scripted_model):
    """Cumulative events add up to far more than the sockets hold."""
    with Server.launch(scripted_model, "--prefill-workers 0") as server:
        body = generate_body("x", {"max_new_tokens": 1800, "ignore_eos": True}, stream=True)
        reply = server.post("/generate", body, stream=True)
        wait_for(lambda: server.metric("sglang:num_requests_total"))
        server.process.terminate()
        time.sleep(3)
        assert reply.text.count("data: ") == 1801 and server.process.wait(15) == 0


def test_any_end_of_a_child_has_a_description():
    assert all(describe_exit(status) for status in range(1 - signal.NSIG, 256))


@pytest.mark.slow
def test_prefill_is_missed_until_it_is_back_and_a_stop_amid_a_restart_leaves_no_child(tiny):
    with Server.launch(tiny) as server:
        os.kill(server.workers("prefill")[0]["pid"], signal.SIGKILL)
        wait_for(lambda: server.workers("prefill")[0]["state"] == "dead")
        assert server.generate([1] * 40)["output_ids"]
        assert server.metric("baton:handoffs_skipped_total", reason="absent") == 1
        wait_for(lambda: server.workers("prefill")[0]["state"] == "ready")
        assert server.generate([2] * 40)["output_ids"]
        assert server.metric("baton:kv_received_pages_total") == 2

        launcher, pid = psutil.Process(server.process.pid), server.workers("decode")[0]["pid"]
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: len({child.pid for child in launcher.children()} - {pid}) == 5)
        children = launcher.children()
        server.process.terminate()
        assert server.process.wait(15) == 0
        assert "decode was killed" in server.log
        assert_gone(children)


def test_chat_without_a_server_says_so():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        command = [*BATON, "chat", "Hi", "--url", f"127.0.0.1:{deaf.getsockname()[1]}"]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.endswith("is `baton serve` running?\n")


def test_the_router_waits_for_each_of_several_tokenizers(tmp_path):
    router, *others = plan_services(settle(Settings(tokenizer_worker_num=3)), tmp_path, None)
    assert [service.role for service in others].count("tokenizer") == 3
    assert router.settings.wait_for_services == len(set(router.settings.worker_urls)) == 5
