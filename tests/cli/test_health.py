"""`baton health`."""

import asyncio
import os
import signal
import subprocess

import pytest

from baton.cli.health import ask_member, run
from baton.cli.main import make_parser
from baton.cluster.rpc import RpcServer
from baton.config.settings import Settings
from tests.rig.certificates import make_certificate
from tests.rig.servers import BATON, Process, Server, free_port


def health(*words, environment=None):
    command = [*BATON, "health", *map(str, words)]
    done = subprocess.run(command, env=os.environ | (environment or {}), capture_output=True)
    assert b"Traceback" not in done.stderr
    return done.returncode, (done.stdout + done.stderr).decode()


def tls_variables(prefix, certificate, key):
    files = {"CERTFILE": certificate, "KEYFILE": key, "CA_CERTS": certificate}
    return {f"BATON_{prefix}_{name}": str(file) for name, file in files.items()}


def test_a_server_is_healthy_and_no_proxy_is_asked(split):
    proxy = {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": ""}
    status, words = health("--port", split.port, "--host", "0.0.0.0", environment=proxy)
    assert (status, words) == (0, f"the router service at 127.0.0.1:{split.port} is serving\n")


@pytest.mark.parametrize("role", ["router", "decode"])
def test_a_service_that_is_not_there_is_not_healthy(role):
    status, words = health(role, "--port", free_port())
    assert (status, "refused" in words) == (1, True)


def test_a_port_that_the_service_chose_cannot_be_found():
    status, words = health("decode", environment={"BATON_PORT": "0"})
    assert (status, "name its port" in words) == (1, True)


@pytest.mark.slow
def test_a_router_without_workers_says_so_through_mutual_tls(tmp_path):
    tls = tls_variables("SSL", *make_certificate(tmp_path, "DNS:llm.example.com"))
    with Server(["router", "--worker-urls", f"127.0.0.1:{free_port()}"], tls) as router:
        router.wait_for_log("waiting for the other services")
        status, words = health("--port", router.port, environment=tls)
        assert (status, "has no decode worker" in words) == (1, True)
        status, words = health("--port", router.port)
        assert (status, "has no decode worker" in words) == (1, False)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["PORT", "SOCKET"])
def test_a_member_is_asked_through_the_clusters_tls_and_must_answer(tiny, tmp_path, place):
    where = {f"BATON_{place}": str(free_port() if place == "PORT" else tmp_path / "socket")}
    variables = where | tls_variables("CLUSTER", *make_certificate(tmp_path, "DNS:baton"))
    with Process([*BATON, "tokenizer", tiny], variables) as tokenizer:
        tokenizer.wait_for_log("serves at")
        assert health("tokenizer", environment=variables)[0] == 0
        assert health("tokenizer", environment=where)[0] == 1
        tokenizer.process.send_signal(signal.SIGSTOP)
        try:
            assert health("tokenizer", environment=variables)[0] == 1
        finally:
            tokenizer.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("node", "words", "asked"),
    [(0, [], "unix:here"), (1, [], "first:30030"), (1, ["--host", "named"], "unix:here")],
)
def test_on_a_workers_other_machines_the_first_is_asked(monkeypatch, node, words, asked):
    addresses = []
    monkeypatch.setattr("baton.cli.health.ask_member", lambda at, _: addresses.append(at))
    settings = Settings(socket="here", nnodes=2, node_rank=node, dist_init_addr="first:5000")
    assert run(make_parser().parse_args(["health", "decode", *words]), settings) == 0
    assert addresses == [asked]


def test_a_member_that_drains_is_not_healthy():
    async def ask_while_it_drains():
        server = RpcServer("127.0.0.1:0", lambda method, metadata: None, None, [])
        await server.start(serving=False)
        try:
            return await asyncio.to_thread(ask_member, f"127.0.0.1:{server.port}", Settings())
        finally:
            await server.stop()

    assert "draining" in asyncio.run(ask_while_it_drains())
