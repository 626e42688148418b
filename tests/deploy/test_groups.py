"""The manifests of workers with several ranks, on one node or more."""

import kubernetes_validate
import pytest

from baton.config.mesh import Mesh, check_parallel_flags
from tests.deploy.test_manifests import EVERYTHING, settings_of
from tests.rig.pods import Pod, render

TWO_NODES = {"gpus": 4, "nodes_per_worker": 2}
DECODE = "chat-decode-group"


def pods_of(manifests, role):
    """Those of one worker."""
    if ("Deployment", f"chat-{role}") in manifests:
        return [Pod(manifests, f"chat-{role}")]
    name = f"chat-{role}-group"
    size = manifests["LeaderWorkerSet", name]["spec"]["leaderWorkerTemplate"]["size"]
    return [Pod(manifests, name, node) for node in range(size)]


@pytest.mark.parametrize(
    ("keys", "prefill", "decode"),
    [
        ({"gpus": 8}, Mesh(8), Mesh(8)),
        ({"gpus": 8, "pp_size": 2}, Mesh(4, 2), Mesh(4, 2)),
        ({"gpus": 2, "num_shards": 2, "tp_size": 2}, Mesh(2), Mesh(2)),
        ({"gpus": 4, "decode_tp_size": 1}, Mesh(4), Mesh(1)),
        ({"gpus": 2, "num_shards": 2, "dp_size": 3}, Mesh(2), Mesh(2)),
        ({"device": "cuda", "num_shards": 4, "nnodes": 2}, Mesh(4, nodes=2), Mesh(4, nodes=2)),
        ({"device": "cuda", "nnodes": 2, "pp_size": 2}, Mesh(1, 2, nodes=2), Mesh(1, 2, nodes=2)),
        (TWO_NODES | {"prefill_tp_size": 4}, Mesh(4), Mesh(8, nodes=2)),
        (TWO_NODES | {"prefill_tp_size": 1, "enable_eplb": True}, Mesh(1), Mesh(8, ep=8, nodes=2)),
        ({"gpus": 2, "nnodes": 3, "decode_tp_size": 4}, Mesh(6, nodes=3), Mesh(4, nodes=2)),
    ],
)
def test_each_pod_has_its_place_and_a_gpu_for_each_of_its_ranks(tmp_path, keys, prefill, decode):
    manifests = render(tmp_path, **keys)
    for role, mesh in (("prefill", prefill), ("decode", decode)):
        pods, ranks = pods_of(manifests, role), mesh.per_node
        places = [check_parallel_flags(settings_of(pod), role) for pod in pods]
        assert places == [mesh.at(first) for first in range(0, mesh.size, ranks)]
        wanted = {"cpu": str(8 * ranks), "memory": f"{24 * ranks}Gi", "nvidia.com/gpu": str(ranks)}
        assert [pod.container["resources"]["limits"] for pod in pods] == [wanted] * mesh.nodes


def test_sizes_of_one_change_no_manifest(tmp_path):
    ones = ("num_shards", "nodes_per_worker", "tp_size", "pp_size", "dp_size", "ep_size", "nnodes")
    keys = dict.fromkeys(ones, 1) | {"node_rank": 0, "dist_timeout": 60}
    usual = {"gpus": 1, "max_workers": 3}
    assert render(tmp_path, **usual, **keys) == render(tmp_path, **usual)


def test_dp_size_fixes_the_decode_workers(tmp_path):
    manifests = render(tmp_path, dp_size=3, max_workers=5, num_shards=8, **TWO_NODES)
    assert manifests["LeaderWorkerSet", DECODE]["spec"]["replicas"] == 3
    assert [name for kind, name in manifests if kind.startswith("Horizontal")] == ["chat-prefill"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_routers_are_told_the_dp_size(tmp_path, ranks):
    manifests = render(tmp_path, dp_size=3, gpus=ranks, num_shards=ranks)
    assert settings_of(Pod(manifests, "chat-router")).dp_size == 3
    assert check_parallel_flags(settings_of(Pod(manifests, "chat-decode")), "decode") == Mesh(ranks)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.27", "1.37"])
def test_a_sets_pods_and_all_other_objects_pass_the_strict_schemas(tmp_path, version):
    """Kubernetes' schemas do not have the set itself."""
    manifests = render(tmp_path, **EVERYTHING, **TWO_NODES)
    for role in ("prefill", "decode"):
        made = manifests.pop(("LeaderWorkerSet", f"chat-{role}-group"))
        for part in ("leaderTemplate", "workerTemplate"):
            head = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": made["metadata"]}
            manifests[role, part] = head | {"template": made["spec"]["leaderWorkerTemplate"][part]}
    for each in manifests.values():
        assert kubernetes_validate.validate(each, version, strict=True) == version


def test_only_the_leader_is_probed_and_an_old_group_outlasts_the_old_routers(tmp_path):
    manifests = render(tmp_path, drain_timeout=100, **TWO_NODES)
    leader, follower = pods = pods_of(manifests, "decode")
    meeting = f"{leader.injected['LWS_LEADER_ADDRESS']}:30040"
    assert [settings_of(pod).dist_init_addr for pod in pods] == [meeting] * 2
    assert leader.container["livenessProbe"]["grpc"] == {"port": 30030}
    assert follower.container.keys().isdisjoint({"ports", "startupProbe", "livenessProbe"})
    ready = follower.container["readinessProbe"]
    assert ready["exec"]["command"] == ["baton", "health", "decode"]
    overlap = manifests["Deployment", "chat-tokenizer"]["spec"]["minReadySeconds"]
    assert (ready["successThreshold"] - 1) * ready["periodSeconds"] >= overlap > 100


def test_the_service_finds_leaders_the_budget_all_pods_and_the_autoscaler_the_set(tmp_path):
    manifests = render(tmp_path, max_workers=3, **TWO_NODES)
    pods = pods_of(manifests, "decode") + pods_of(manifests, "prefill")
    service = {"matchLabels": manifests["Service", "chat-decode"]["spec"]["selector"]}
    assert [pod.is_selected(service) for pod in pods] == [True, False, False, False]
    budget = manifests["PodDisruptionBudget", "chat-decode"]["spec"]["selector"]
    assert [pod.is_selected(budget) for pod in pods] == [True, True, False, False]
    target = manifests["HorizontalPodAutoscaler", "chat-decode"]["spec"]["scaleTargetRef"]
    scaled = manifests[target["kind"], target["name"]]
    assert (target["name"], target["apiVersion"]) == (DECODE, scaled["apiVersion"])
    assert "replicas" not in scaled["spec"]


@pytest.mark.parametrize("workers", [1, 4])
def test_ranks_reach_each_other_and_routers_every_worker_of_a_group(tmp_path, workers):
    keys = {"dp_size": workers, "enable_dp_attention": True, "max_workers": 2, "per_worker": 10}
    manifests = render(tmp_path, **keys, **TWO_NODES)
    pods, router = pods_of(manifests, "decode"), Pod(manifests, "chat-router")
    strangers = None, Pod(manifests, "chat-tokenizer")
    for pod in pods:
        assert all(pod.admits(other, port) for other in pods for port in (30040, 45678))
        assert pod.admits(router, 30030) and pod.admits(router, 45678) == (workers > 1)
        assert not any(pod.admits(stranger, 45678) for stranger in strangers)
    metrics = manifests["HorizontalPodAutoscaler", "chat-decode"]["spec"]["metrics"]
    targets = [metric["external"]["target"]["averageValue"] for metric in metrics]
    assert targets == [f"{700 * workers}m", f"{10_000 * workers}m"]


@pytest.mark.slow
def test_a_sets_name_is_no_services_and_leaves_room_for_what_the_controller_adds(tmp_path):
    sets = set()
    for name in ("chat", "a" * 32, "a" * 47, "a" * 48):
        manifests = render(tmp_path, name=name, **TWO_NODES)
        own = {own for kind, own in manifests if kind == "LeaderWorkerSet"}
        assert ("Service", name) in manifests
        assert not any(("Service", each) in manifests for each in own)
        sets |= own
    assert len(sets) == 8 and max(len(f"{name}-9999") for name in sets) <= 52
