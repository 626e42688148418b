"""The manifests' own containers, probes and autoscaling queries, at work without a cluster."""

import contextlib
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import yaml

from baton.bench.chaos.network import private_network
from tests.rig.clients import Clients
from tests.rig.containers import USER, Stack
from tests.rig.models import save_random, token_ids
from tests.rig.pods import Pod, render
from tests.rig.programs import program
from tests.rig.servers import BATON, ROOT, TOKEN, Process, Server, free_port, wait_for

pytestmark = pytest.mark.slow

SECRETS = {("chat-secrets", "BATON_CLUSTER_TOKEN"): TOKEN, ("keys", "api"): "the-key"}
PATIENCE = 240


class RunningPod(Server):
    """A pod's container, as a service of compose's would be started."""

    def __init__(self, stack, manifests, name, folder, host_name=None, node=0):
        self.pod = pod = Pod(manifests, name, node)
        self.role = pod.container["name"]
        volumes = {volume["name"]: volume for volume in pod.spec.get("volumes", ())}
        mounts = {m["mountPath"]: volumes[m["name"]] for m in pod.container.get("volumeMounts", ())}
        bound = [{"type": "bind", "source": folder / "models", "target": "/models"}]
        for path, content in (pod.files(SECRETS) if mounts else {}).items():
            (file := folder / path.lstrip("/")).parent.mkdir(exist_ok=True)
            file.write_text(content)
        is_baton = pod.container["image"].startswith("baton:")
        assert not is_baton or pod.spec["securityContext"]["runAsUser"] == int(USER)
        address = f"10.99.0.{len(stack.containers) + 2}"
        stack.services[host_name or name] = {
            "read_only": pod.container["securityContext"]["readOnlyRootFilesystem"],
            "init": True,
            "entrypoint": ["baton"] if is_baton else [],
            "command": pod.container["args"],
            "environment": pod.environment(SECRETS, address),
            "tmpfs": [path for path, volume in mounts.items() if "emptyDir" in volume],
            "volumes": bound,
        }
        self.container = stack.start(host_name or name)
        assert self.container.address == address
        self.url, self.headers = f"http://{address}:30000", {"Authorization": "Bearer the-key"}

    def passes(self, kind):
        probe, host = self.pod.container[f"{kind}Probe"], self.container.address
        assert self.container.process.poll() is None
        with contextlib.suppress(OSError):
            if get := probe.get("httpGet"):
                return requests.get(f"http://{host}:{get['port']}{get['path']}", timeout=10).ok
            if "exec" in probe:
                return not self.container.run(*probe["exec"]["command"]).returncode
            if "tcpSocket" in probe:
                socket.create_connection((host, probe["tcpSocket"]["port"]), 10).close()
                return True
            # In a new process, since this one's gRPC threads may be outside the namespace.
            flags = f"--host={host}", f"--port={probe['grpc']['port']}"
            return not subprocess.run([*BATON, "health", self.role, *flags]).returncode
        return False

    def wait_until_ready(self):
        for kind in ("startup", "readiness", "liveness"):
            wait_for(lambda kind=kind: self.passes(kind), PATIENCE)


def run_in_cluster(scenario, folder):
    with (
        private_network() as network,
        ThreadPoolExecutor(1, initializer=network.enter_hub) as hub,
        Stack({}, network, folder) as stack,
    ):
        try:
            hub.submit(scenario, stack).result()
        finally:
            print(*(f"--- {each.name}\n{each.log}" for each in stack.containers), sep="\n")


@pytest.mark.usefixtures("namespaces")
def test_the_pods_serve_and_a_new_model_starts_beside_the_old_without_meeting_it(tmp_path):
    def generation(name, **keys):
        save_random(tmp_path / "models" / name, "llama", seed=len(name))
        keys |= {"huggingface_repo": None, "checkpoint_path": f"/models/{name}", "model_name": name}
        return render(tmp_path, api_key={"secret": "keys", "key": "api"}, **keys)

    old = generation("old")
    new = generation("$(HOME)", prefill_workers=0, chat_template_override="$(HOME) {{ 6 * 7 }}")

    def scenario(stack):
        def start(manifests, part, prefix=""):
            return RunningPod(stack, manifests, f"chat-{part}", tmp_path, f"{prefix}chat-{part}")

        parts = "router", "tokenizer", "prefill", "decode"
        old_router, *others = (start(old, part, "old-") for part in parts)
        redis = start(old, "redis")
        for pod in (*others, old_router):
            pod.wait_until_ready()
        assert redis.passes("readiness") and redis.passes("liveness")
        wait_for(lambda: old_router.workers("prefill"), PATIENCE)
        before = old_router.generate(token_ids(40, 0), {"max_new_tokens": 20})["output_ids"]
        assert old_router.metric("baton:kv_received_pages_total", transport="nixl") == 2
        assert requests.get(f"{old_router.url}/v1/models", timeout=60).status_code == 401

        router = start(new, "router")
        wait_for(lambda: router.passes("liveness"), PATIENCE)
        wait_for(lambda: all(part in router.container.log for part in parts[1:]), PATIENCE)
        assert not router.passes("readiness") and len(router.get("/workers").json()) == 1
        (init,) = Pod(new, "chat-tokenizer").spec["initContainers"]
        assert router.container.run("timeout", "1", *init["command"]).returncode == 124
        start(new, "decode")
        assert router.container.run(*init["command"]).returncode == 0
        start(new, "tokenizer")
        router.wait_until_ready()

        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        chat = router.post("/v1/chat/completions", body).json()
        assert (chat["model"], chat["usage"]["prompt_tokens"]) == ("$(HOME)", len("$(HOME) 42"))
        for each, is_old in ((router, False), (old_router, True)):
            answer = each.generate(token_ids(40, 0), {"max_new_tokens": 20})["output_ids"]
            assert (answer == before) == is_old and len(each.workers("decode")) == 1
        assert [pod.container.terminate() for pod in (old_router, others[-1])] == [0, 0]

    run_in_cluster(scenario, tmp_path)


@pytest.mark.usefixtures("namespaces")
def test_a_worker_on_two_nodes_takes_a_hand_off_and_its_pods_leave_together(tmp_path):
    save_random(tmp_path / "models" / "chat", "llama")
    keys = {"huggingface_repo": None, "checkpoint_path": "/models/chat", "gpus": 0}
    keys |= {
        "nodes_per_worker": 2,
        "prefill_tp_size": 1,
        "api_key": {"secret": "keys", "key": "api"},
    }
    manifests, group = render(tmp_path, **keys), "chat-decode-group"

    def scenario(stack):
        # It starts before its leader's name resolves.
        follower = RunningPod(stack, manifests, group, tmp_path, node=1)
        parts = "redis", "tokenizer", "prefill", "router"
        *_, router = [RunningPod(stack, manifests, f"chat-{part}", tmp_path) for part in parts]
        assert not follower.passes("readiness")
        address = follower.pod.injected["LWS_LEADER_ADDRESS"]
        leader = RunningPod(stack, manifests, group, tmp_path, address)
        leader.wait_until_ready()
        assert follower.passes("readiness")
        router.wait_until_ready()
        wait_for(lambda: router.workers("prefill"), PATIENCE)
        sampling = {"max_new_tokens": 20, "ignore_eos": True}
        assert len(router.generate(token_ids(40, 0), sampling)["output_ids"]) == 20
        assert router.metric("baton:kv_received_pages_total", transport="nixl") == 2
        assert len(router.workers("decode")) == 1
        assert follower.container.terminate() == leader.container.process.wait(PATIENCE) == 0

    run_in_cluster(scenario, tmp_path)


def test_prometheus_answers_what_the_autoscalers_ask_and_counts_a_worker_once(scripted, tmp_path):
    """One router stands in for two of this endpoint's, and for two other endpoints' routers."""
    owners = ("llm", "chat"), ("llm", "chat"), ("llm", "other"), ("other", "chat")
    targets = [
        {
            "targets": [f"127.0.0.1:{scripted.port}"],
            "labels": {"namespace": namespace, "service": service, "pod": str(number)},
        }
        for number, (namespace, service) in enumerate(owners)
    ]
    job = {"job_name": "endpoints", "scrape_interval": "2s", "static_configs": targets}
    (config := tmp_path / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    flags = f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/data"
    adapter = yaml.safe_load((ROOT / "deploy/kubernetes/prometheus-adapter.yaml").read_text())
    rules = {rule["name"]["as"]: rule for rule in adapter["rules"]["external"]}
    asked = {
        metric["external"]["metric"]["name"]: metric["external"]["metric"]["selector"]
        for (kind, _), each in render(tmp_path, max_workers=2).items()
        if kind == "HorizontalPodAutoscaler"
        for metric in each["spec"]["metrics"]
    }
    assert asked.keys() == rules.keys()

    def ask(path, parameters):
        reply = requests.get(f"http://{address}/api/v1/{path}", parameters, timeout=60)
        assert reply.ok, reply.text
        return reply.json()["data"]

    def value(name, namespace="llm"):
        labels = asked[name]["matchLabels"] | {"namespace": namespace}
        matchers = ",".join(f'{label}="{text}"' for label, text in labels.items())
        query = rules[name]["metricsQuery"].replace("<<.LabelMatchers>>", matchers)
        results = ask("query", {"query": query})["result"]
        assert len(results) <= 1
        return float(results[0]["value"][1]) if results else None

    scripted.assert_idle()
    with Process([program("prometheus"), *flags, f"--web.listen-address={address}"]) as prometheus:
        prometheus.wait_for_log("Server is ready")
        wait_for(lambda: all(value(name) == 0 for name in rules), PATIENCE)
        for name, rule in rules.items():
            assert ask("series", {"match[]": rule["seriesQuery"]})
            assert value(name, namespace="empty") is None
        wait_for(lambda: len(ask("series", {"match[]": "up"})) == len(owners), PATIENCE)

        # Two have seats, and the third waits.
        with Clients(scripted, 3, prompt=400, answer=2000) as clients:
            clients.count = 3
            wait_for(lambda: value("baton_decode_requests") == 3, PATIENCE)
            assert 0 < wait_for(lambda: value("baton_decode_kv_usage"), PATIENCE) <= 1
        assert 0 < wait_for(lambda: value("baton_prefill_queue_seconds"), PATIENCE) < PATIENCE
    scripted.assert_idle()
