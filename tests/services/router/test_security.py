"""Keys, TLS, and what must never be logged or run."""

import os
import pickle
import re
import socket
import subprocess

import grpc
import psutil
import pytest
import requests

from baton.client import Client
from baton.config.errors import StartupError
from baton.config.flags import read_settings
from baton.config.settings import Settings
from baton.config.tls import cluster_certificates, gateway_certificates
from baton.protos import router_pb2
from baton.protos.sglang import scheduler_pb2
from baton.services.router.access import Level, check_key
from baton.services.router.errors import RequestError
from baton.services.router.http.app import ROUTES
from baton.services.router.rpc.server import LEVELS, SCHEDULER
from tests.rig.certificates import make_certificate
from tests.rig.models import token_ids
from tests.rig.servers import Server, generate_body

KEY, ADMIN_KEY = "key-for-users", "key-for-admins"
OPEN = {"/", "/health", "/health_generate", "/ready", "/metrics"}
ADMIN_ONLY = {"/configure_logging", "/start_profile", "/stop_profile"}
ADMIN_ONLY |= {f"/{verb}_lora_adapter" for verb in ("load", "unload")}
ADMIN_ONLY |= {f"/update_weights_from_{source}" for source in ("disk", "tensor", "distributed")}
ADMIN_ONLY |= {f"/{verb}_weights_update_group" for verb in ("init", "destroy")}
ADMIN_ONLY |= {f"/{verb}_memory_occupation" for verb in ("release", "resume")}
ADMIN_ONLY |= {"/load_lora_adapter_from_tensors", "/update_weight_version", "/get_weights_by_name"}
ADMIN_ONLY |= {"/pause_generation", "/continue_generation"}
ADMIN = {"/workers", "/flush_cache", "/abort_request", "/hicache/storage-backend/clear"}
ADMIN |= {f"/{verb}_expert_distribution_record" for verb in ("start", "stop", "dump")}
ADMIN_CALLS = {"Abort", "FlushCache", "SubscribeKvEvents"}
ADMIN_ONLY_CALLS = {"StartProfile", "StopProfile", "LoadLoRAAdapter", "UnloadLoRAAdapter"}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    return make_certificate(folder, "IP:127.0.0.1"), make_certificate(folder, "DNS:baton")


@pytest.fixture(scope="module")
def running(tiny, certificates):
    (gateway, gateway_key), (cluster, cluster_key) = certificates
    flags = f"""--ssl-certfile {gateway} --ssl-keyfile {gateway_key} --fastapi-root-path /llm
        --cluster-certfile {cluster} --cluster-keyfile {cluster_key} --cluster-ca-certs {cluster}
        --api-key {KEY} --handoff always --log-level debug"""
    # The launcher makes a token. A key from a file often ends with a newline.
    environment = {"BATON_ADMIN_API_KEY": f"{ADMIN_KEY}\n", "BATON_CLUSTER_TOKEN": ""}
    with Server.launch(tiny, flags, environment) as server:
        server.url = server.url.replace("http:", "https:")
        server.credentials = grpc.ssl_channel_credentials(gateway.read_bytes())
        yield server


@pytest.fixture
def secure(running, certificates, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificates[0][0]))
    running.headers = bearer(KEY)
    return running


def bearer(key):
    return {"authorization": f"bearer {key}".strip()}


def test_each_route_takes_exactly_its_key(secure):
    calls = [(m, path) for r in ROUTES for m in r.methods.split() for path in r.paths.split()]
    with requests.Session() as session:
        for method, path in [*calls, ("GET", "/unknown")]:
            needed = ADMIN_KEY if path in ADMIN | ADMIN_ONLY else KEY
            for url in (secure.url + path, f"{secure.url}/llm{path}"):
                for key in ("", "wröng", needed[:-1], f"{needed}x", KEY, ADMIN_KEY):
                    # With a body that no route can read, none starts any work.
                    status = session.request(method, url, data="{", headers=bearer(key)).status_code
                    assert (status == 401) == (path not in OPEN and key != needed), (path, key)
        assert session.get(f"{secure.url}/model_info").json() == {"error": "Unauthorized"}


def test_anthropics_header_opens_only_what_its_key_does(secure):
    for key, statuses in ((KEY, [200, 401]), (ADMIN_KEY, [401, 200]), ("wrong", [401, 401])):
        secure.headers = {"x-api-key": key}
        assert [secure.get(path).status_code for path in ("/ping", "/workers")] == statuses


def status_of(channel, service, name, key=""):
    """A message that cannot be read shows that the key was taken, and starts nothing."""
    call = channel.unary_stream(f"/{service}/{name}")
    return call(b"\xff", metadata=tuple(bearer(key).items()), timeout=60).code()


@pytest.mark.parametrize("contract", [router_pb2, scheduler_pb2], ids=["Baton", "SGLang"])
def test_each_grpc_call_takes_exactly_its_key(secure, contract):
    [service] = contract.DESCRIPTOR.services_by_name.values()
    assert LEVELS[service.full_name].keys() == set(service.methods_by_name)
    with grpc.secure_channel(secure.grpc, secure.credentials) as channel:
        for name in service.methods_by_name:
            needed = ADMIN_KEY if name in ADMIN_CALLS | ADMIN_ONLY_CALLS else KEY
            for key in ("", "wrong", KEY, ADMIN_KEY):
                passes = key == needed or name == "HealthCheck"
                code = status_of(channel, service.full_name, name, key)
                assert code.name == ("INVALID_ARGUMENT" if passes else "UNAUTHENTICATED"), name


@pytest.mark.parametrize(
    ("keys", "level", "statuses"),
    [
        ({}, Level.NORMAL, [200, 200, 200]),
        ({}, Level.ADMIN, [200, 200, 200]),
        ({}, Level.ADMIN_ONLY, [403, 403, 403]),
        ({"api_key": KEY}, Level.ADMIN, [401, 200, 401]),
        ({"api_key": KEY}, Level.ADMIN_ONLY, [403, 403, 403]),
        ({"admin_api_key": ADMIN_KEY}, Level.NORMAL, [200, 200, 200]),
        ({"admin_api_key": ADMIN_KEY}, Level.ADMIN, [401, 401, 200]),
        ({"admin_api_key": ADMIN_KEY}, Level.ADMIN_ONLY, [401, 401, 200]),
    ],
)
def test_the_levels_when_a_key_is_not_set(keys, level, statuses):
    def status(key):
        try:
            return check_key(Settings(**keys), level, f"Bearer {key}") or 200
        except RequestError as error:
            return error.status

    assert list(map(status, ("", KEY, ADMIN_KEY))) == statuses


def test_with_no_admin_key_the_last_level_is_closed(split):
    for path in ADMIN_ONLY:
        reply = split.post(path, {})
        # The routes that answer with `success` say it in that shape.
        message = (body := reply.json())["message" if "success" in body else "error"]
        assert (reply.status_code, "--admin-api-key" in message) == (403, True)
    with grpc.insecure_channel(split.grpc) as channel:
        codes = {status_of(channel, SCHEDULER.full_name, name) for name in ADMIN_ONLY_CALLS}
    assert codes == {grpc.StatusCode.PERMISSION_DENIED}


def test_both_doors_and_the_hand_off_work_over_tls_and_only_so(secure):
    prompt = token_ids(100, seed=1)
    answer = secure.generate(prompt, {"max_new_tokens": 5})
    assert secure.metric("baton:kv_received_pages_total") == 6
    assert f"curl {secure.url}" in secure.log
    with Client(secure.grpc, KEY, credentials=secure.credentials) as client:
        pieces = client.generate(prompt, max_new_tokens=5, temperature=0)
        assert [token for piece in pieces for token in piece.token_ids] == answer["output_ids"]
    with pytest.raises(requests.ConnectionError):
        requests.get(f"http://127.0.0.1:{secure.port}/ready", timeout=10)
    with Client(secure.grpc, KEY) as client, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        client.model()


def test_a_worker_wants_a_certificate_and_the_launchers_token(secure, certificates):
    secure.headers = bearer(ADMIN_KEY)
    (other, other_key), (chain, key) = (
        [file.read_bytes() for file in pair] for pair in certificates
    )
    for pair, code in (
        ((), grpc.StatusCode.UNAVAILABLE),
        ((other_key, other), grpc.StatusCode.UNAVAILABLE),
        ((key, chain), grpc.StatusCode.UNAUTHENTICATED),
    ):
        credentials = grpc.ssl_channel_credentials(chain, *pair)
        address, name = secure.workers("decode")[0]["address"], "grpc.ssl_target_name_override"
        with grpc.secure_channel(address, credentials, [(name, "baton")]) as channel:
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary("/baton.v1.Member/Metrics")(b"", timeout=10)
            assert refusal.value.code() == code


def test_prompts_are_logged_only_on_request_and_escaped(secure):
    def log_requests(**body):
        secure.headers = bearer(ADMIN_KEY)
        assert secure.post("/configure_logging", body).ok
        secure.headers = bearer(KEY)

    secure.generate("a private word")
    log_requests(log_requests=True)
    secure.generate("a public word\n\x1b[2Jforged")
    log_requests(log_requests=False)
    secure.generate("a private word")
    assert "private word" not in secure.log
    assert r'prompt="a public word\n\u001b[2Jforged"' in secure.log


def test_no_key_shows_anywhere(secure):
    children = psutil.Process(secure.process.pid).children()
    environments = {child.cmdline()[-1]: child.environ() for child in children}
    token = environments["decode"]["BATON_CLUSTER_TOKEN"]
    assert len(token) == 64 and not re.search("key-for", str(environments["decode"]))
    secure.get(f"/v1/models?api_key={KEY}")
    shown = [secure.get(path).text for path in ("/server_info", "/metrics", "/model_info")]
    with grpc.secure_channel(secure.grpc, secure.credentials) as channel:
        ask = channel.unary_unary(f"/{SCHEDULER.full_name}/GetServerInfo")
        shown.append(ask(b"", metadata=tuple(bearer(KEY).items())))
    commands = [child.cmdline() for child in children]
    assert not re.search(f"key-for|{token}", str([shown, secure.log, commands]))


def test_a_request_that_is_not_http_is_not_quoted_in_the_log(split):
    with socket.create_connection(("127.0.0.1", split.port)) as client:
        client.sendall(f"GET / HTTP/1.1\r\nAuthorization : Bearer {KEY}\r\n\r\n".encode())
        assert b" 400 " in client.recv(100)
    assert KEY not in split.log and "not valid HTTP" in split.log


def test_a_wrong_secret_flag_is_not_repeated():
    with pytest.raises(StartupError, match=r"BATON_CLUSTER_TOKEN: must be 16 characters or more$"):
        read_settings({}, {"BATON_CLUSTER_TOKEN": "short secret"})


def test_pickles_are_refused_unread_at_every_socket(split, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    data = pickle.dumps(Payload())
    assert split.post("/generate", data).status_code == 400
    body = generate_body("x", custom_logit_processor=data.hex())
    assert split.post("/generate", body).status_code == 400
    asked = {"messages": [{"role": "user", "content": "x"}], "max_tokens": 1}
    for path, fields in {
        "/v1/chat/completions": asked,
        "/v1/messages": asked,
        "/invocations": {"prompt": "x"},
        "/v1/responses": {"input": "x"},
    }.items():
        reply = split.post(path, fields | {"custom_logit_processor": data.hex()})
        assert reply.status_code == 400 and "runs no code from a request" in reply.text
    inner = [row["address"] for row in split.get("/workers").json()[1:]]
    for address in [split.grpc, *inner]:
        with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError):
            method = "Router/Tokenize" if address == split.grpc else "Member/Metrics"
            channel.unary_unary(f"/baton.v1.{method}")(data, timeout=10)
    for address in inner:
        with socket.socket(socket.AF_UNIX) as raw:
            raw.connect(address.removeprefix("unix:"))
            raw.sendall(data)
    split.assert_unharmed()
    assert not (tmp_path / "ran").exists()


def test_certificate_flags_that_cannot_work_are_named(certificates, tmp_path):
    (chain, key), (_, other_key) = certificates
    locked = tmp_path / "locked"
    lock = "openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:word", "-out", locked
    subprocess.run(lock, check=True)
    for flags, words in (
        ({"ssl_certfile": chain}, "both --ssl-certfile and --ssl-keyfile"),
        ({"ssl_certfile": chain, "ssl_keyfile": tmp_path / "no"}, "--ssl-keyfile .* No such file"),
        ({"ssl_certfile": chain, "ssl_keyfile": other_key}, "a PEM certificate and its key"),
        ({"ssl_certfile": chain, "ssl_keyfile": locked}, "must have no password"),
        ({"ssl_certfile": chain, "ssl_keyfile": key, "ssl_ca_certs": key}, "--ssl-ca-certs must"),
        ({"cluster_certfile": chain, "cluster_keyfile": key}, "needs --cluster-ca-certs"),
        (
            {"cluster_certfile": chain, "cluster_keyfile": key, "cluster_ca_certs": chain},
            "not valid for 'baton'",
        ),
    ):
        with pytest.raises(StartupError, match=words):
            gateway_certificates(Settings(**flags)), cluster_certificates(Settings(**flags))
