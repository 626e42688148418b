"""What becomes of each key of an endpoint spec."""

import json
import re
import subprocess
from dataclasses import replace
from functools import partial

import pytest

from baton.cli import topology
from baton.config import devices
from baton.config.errors import StartupError
from baton.config.flags import read_settings
from baton.config.host import GB
from baton.deploy import local
from baton.deploy.catalogue import HOSTING_KEYS
from baton.deploy.scaling import Bounds
from baton.deploy.spec import SECRET_FLAGS, read_spec
from tests.rig.pods import SMALLEST, Pod, by_name, render, write_spec
from tests.rig.servers import BATON

STORED = {"enable_hierarchical_cache": True, "hicache_storage_backend": "file"}
REFERENCE = {"secret": "mine", "key": "it"}
# As Launch's client sends it.
LAUNCH_REQUEST = {
    "name": "llama",
    "model_name": "llama-3-8b-instruct",
    "source": "hugging_face",
    "inference_framework": "sglang",
    "inference_framework_image_tag": "1.10",
    "num_shards": 1,
    "quantize": "awq",
    "checkpoint_path": None,
    "metadata": {},
    "post_inference_hooks": ["callback"],
    "endpoint_type": "streaming",
    "cpus": 8,
    "gpus": 1,
    "gpu_type": "nvidia-hopper-h100",
    "memory": "24Gi",
    "storage": "40Gi",
    "nodes_per_worker": 1,
    "optimize_costs": False,
    "min_workers": 1,
    "max_workers": 2,
    "per_worker": 10,
    "labels": {"team": "infra", "product": "chat"},
    "prewarm": True,
    "high_priority": False,
    "billing_tags": {"payer": "hush"},
    "default_callback_url": "https://example.com/hush",
    "default_callback_auth": {"kind": "basic", "username": "me", "password": "hush"},
    "public_inference": True,
    "enable_startup_metrics": False,
    "chat_template_override": None,
    "trust_remote_code": False,
    "tp_size": 1,
    "mem_fraction_static": 0.8,
    "attention_backend": "flashinfer",
    "json_model_override_args": '{"rope_theta": 1}',
    "lora_paths": None,
}


def test_a_launch_request_deploys_as_it_is_with_a_notice_for_each_hosting_key(tmp_path):
    text = json.dumps(LAUNCH_REQUEST, indent="\t").replace("\n", "\r\n")
    (path := tmp_path / "launch.json").write_text(text, encoding="utf-8-sig")
    command = [*BATON, "deploy", path, "--image", "localhost:5000/ml/baton", "-n", "llm"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    manifests = by_name(done.stdout)
    assert {each["metadata"]["namespace"] for each in manifests.values()} == {"llm"}
    decode = Pod(manifests, "llama-decode")
    assert decode.container["image"] == "localhost:5000/ml/baton:1.10"
    flags = read_settings(
        {}, decode.environment({("llama-secrets", "BATON_CLUSTER_TOKEN"): "x" * 16})
    )
    assert flags.model_path == "meta-llama/Meta-Llama-3-8B-Instruct"
    assert flags.served_model_name == "llama-3-8b-instruct"
    assert (flags.device, flags.mem_fraction_static, flags.quantization) == ("cuda", 0.8, "awq")
    for key in (*HOSTING_KEYS, "attention_backend"):
        line = text.count("\n", 0, text.index(f'"{key}"')) + 1
        assert re.search(f"launch.json:{line}: {key}.* no effect", done.stderr)
    assert done.stderr.count("WARNING") == len(HOSTING_KEYS) + 1 == 12
    assert "hush" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_shards": 2, "tp_size": 4}, "is 4, but `num_shards` is 2"),
        ({"nodes_per_worker": 2, "nnodes": 1}, "is 1, but `nodes_per_worker` is 2"),
        ({"num_shards": 1, "gpus": 8}, "`gpus: 1` or a tensor-parallel size of 8 would"),
        ({"tp_size": 16, "gpus": 8}, "`gpus: 16` or `nodes_per_worker: 2` or a"),
        ({"num_shards": 4, "nodes_per_worker": 3}, "4 ranks: 1, 2 or 4 would, not 3"),
        ({"gpus": 4, "pp_size": 3}, "4 GPUs: 1, 2 or 4 would, not 3"),
        ({"gpus": 4, "ep_size": 3}, "1, 2 or 4 would, not 3"),
        ({"gpus": 4, "enable_dp_attention": True, "dp_size": 3}, "1, 2 or 4 would, not 3"),
        ({"gpus": 4, "nodes_per_worker": 2, "prefill_tp_size": 5}, "4 or 8 would"),
        ({"enable_eplb": True}, "above 1"),
        ({"dp_size": 8, "gpus": 8}, "say with `num_shards`"),
        ({"dp_size": 2, "decode_workers": 3}, "both count the decode workers"),
        ({"quantize": "bitsandbytes"}, "docs/quantization.md lists"),
        ({"disaggregation_mode": "decode"}, "is refused"),
        ({"max_worker": 2}, "did you mean max_workers?"),
        ({"gpu": 1}, "did you mean gpus?"),
        ({"context_lenght": 9}, "did you mean context_length?"),
        ({"page_size": 0}, "must be above 0"),
        ({"min_workers": 3, "max_workers": 2}, "must not be below"),
        ({"max_workers": 0}, "must be 1 or more"),
        ({"min_workers": -1}, "must be a whole number"),
        ({"per_worker": 1.5}, "must be a whole number"),
        ({"per_worker": [1]}, "must be a single value"),
        ({"cpus": "eight"}, "must be cores"),
        ({"cpus": 0}, "must be above 0"),
        ({"memory": 24}, "is only 24 bytes"),
        ({"storage": "512m"}, "must be a size"),
        ({"high_priority": "very"}, "must be true or false"),
        ({"gpu_type": "nvidia-tesla-t4"}, "is too old"),
        ({"gpus": 0, "gpu_type": "nvidia-hopper-h100"}, "but `gpus` is 0"),
        ({"gpus": 1, "device": "cpu"}, "asks for a GPU"),
        ({"labels": ["a"]}, "must be a mapping"),
        ({"labels": {"version": 1.10}}, "in quotes"),
        ({"labels": {"team": "a b"}}, "`metadata` takes any text"),
        ({"labels": {"a/b/c": "d"}}, "has the key 'a/b/c'"),
        ({"labels": {"app.kubernetes.io/component": "x"}}, "cannot set"),
        ({"metadata": {"a": "b" * 300_000}}, "has room for"),
        ({"inference_framework_image_tag": "a b"}, "an image's tag"),
        ({"chat_template_override": "chatml"}, "`chat_template` takes a file"),
        ({"chat_template_override": "{% for %}"}, "an error in its line 1"),
        ({"chat_template_override": "{{ 1 }}", "chat_template": "chatml"}, "two templates"),
        ({"chat_template": "no-such.jinja"}, "No such file"),
        ({"model": "other/model"}, "name two models"),
        ({"checkpoint_path": "s3://me:hush@bucket/model"}, "must hold no credentials"),
        ({"api_key": {"name": "hush"}}, "as {secret: NAME, key: KEY}"),
        ({"api_key": {"secret": "Hush hush"}}, "Kubernetes does not allow"),
        ({"api_key": ""}, "must be given a value"),
        (STORED | {"storage": "20Gi"}, "must be above `hicache_storage_gb`"),
        ({"cluster_token": "hush"}, "16 characters or more"),
        ({"hf_token": "hush"}, "as {secret: NAME, key: KEY}"),
        ({"ssl_keyfile": "a.key"}, "must be in a Secret"),
        ({"ssl_certfile": REFERENCE}, "needs `ssl_keyfile` too"),
        ({"grpc_port": 30000}, "two different ports"),
        ({"preferred_sampling_params": {"top_p": 5}}, "top_p"),
    ],
)
def test_a_refusal_names_the_key_and_its_line(tmp_path, keys, message):
    with pytest.raises(StartupError) as refusal:
        render(tmp_path, **keys)
    place = f"spec.yaml:{len(SMALLEST | keys)}: {list(keys)[-1]}"
    assert place in str(refusal.value) and message in str(refusal.value)
    assert "hush" not in str(refusal.value).lower()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_name": "a/b"}, "needs a `name`"),
        ({"name": "a"}, "give `model_name`, `huggingface_repo` or `checkpoint_path`"),
        ({"name": "a", "model_name": "llama-3-8b-instuct"}, r"did you mean llama-3-8b-instruct\?"),
    ],
)
def test_a_spec_needs_a_name_and_a_model(tmp_path, keys, message):
    with pytest.raises(StartupError, match=message):
        read_spec(write_spec(tmp_path, keys))


@pytest.mark.parametrize(
    ("keys", "path", "served"),
    [
        ({"model_name": "a/b"}, "a/b", "a/b"),
        ({"model_name": "Llama-2-7b-chat"}, "meta-llama/Llama-2-7b-chat-hf", "Llama-2-7b-chat"),
        ({"model_name": "mine", "huggingface_repo": "a/b"}, "a/b", "mine"),
        ({"huggingface_repo": "a/b", "checkpoint_path": "s3://c/d"}, "s3://c/d", None),
        ({"model_name": "mine", "model_path": "a/b", "served_model_name": "yours"}, "a/b", "yours"),
    ],
)
def test_where_the_model_comes_from_and_what_it_is_called(tmp_path, keys, path, served):
    flags = read_spec(write_spec(tmp_path, {"name": "a"} | keys)).flags
    assert (flags["model_path"], flags.get("served_model_name")) == (path, served)


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("cpus: 500m", "cpus", 500),
        ("CPUs: 1.5", "cpus", 1500),
        ("memory: 24Gi", "memory", 24 << 30),
        ("memory: 1.5 GB", "memory", 1_500_000_000),
        ("storage: 4e9", "storage", 4_000_000_000),
        ('max-workers: "4"', "max_workers", 4),
        ("high_priority: Yes", "high_priority", True),
        ("inference_framework_image_tag: 0.10", "inference_framework_image_tag", "0.10"),
        ("metadata: {made: 2025-01-02}", "metadata", '{"made": "2025-01-02"}'),
    ],
)
def test_values_as_people_write_them(tmp_path, line, key, value):
    (path := tmp_path / "spec.yaml").write_text(f"name: a\n\nmodel_name: a/b\n{line}\n")
    assert getattr(read_spec(path), key) == value


@pytest.mark.parametrize(
    ("keys", "remark"),
    [
        ({"min_workers": 0}, "min_workers is taken as 1"),
        ({"per_worker": 4}, "per_worker has no effect"),
        ({"max_workers": 4, "prefill_workers": 1}, "prefill does not scale"),
        ({"checkpoint_path": "gs://a/b"}, "huggingface_repo has no effect"),
        ({"checkpoint_path": "/models/a"}, "must be in the image"),
        ({"gpu_type": "nvidia-hoper-h100"}, "did you mean nvidia-hopper-h100?"),
        ({"enable_trace": True}, "add an `otlp_traces_endpoint`"),
        ({"host": "localhost"}, "host has no effect"),
        ({"base_gpu_id": 3}, "base_gpu_id has no effect"),
        ({"node_rank": 1}, "node_rank has no effect"),
        ({"dist_init_addr": "first:5000"}, "dist_init_addr has no effect"),
        ({"dp_size": 2, "max_workers": 4}, "dp_size fixes the number of decode workers"),
        ({"num_shards": 8}, "the ranks compute on CPUs"),
        ({"num_shards": 4, "prefill_tp_size": 1, "decode_tp_size": 2}, "num_shards has no effect"),
    ],
)
def test_a_key_that_does_not_do_just_what_it_says_gets_a_notice(tmp_path, caplog, keys, remark):
    render(tmp_path)
    assert not caplog.text
    render(tmp_path, **keys)
    assert remark in caplog.text


@pytest.mark.parametrize("name", SECRET_FLAGS)
def test_a_secret_that_is_written_out_becomes_a_reference(tmp_path, caplog, name):
    value = json.dumps({"word": "hush-hush-hush-hush"})
    manifests, variable = render(tmp_path, **{name: value}), f"BATON_{name.upper()}"
    assert "hush" not in str(manifests) + caplog.text
    assert f"Secret chat-secrets, as {variable}" in caplog.text
    secrets = {("chat-secrets", key): "x" for key in ("BATON_CLUSTER_TOKEN", variable)}
    assert Pod(manifests, "chat-router").environment(secrets)[variable].startswith("x")
    del secrets["chat-secrets", variable]
    with pytest.raises(KeyError):
        Pod(manifests, "chat-router").environment(secrets)


def plan_here(folder, given=(), **keys):
    overlay = partial(read_settings, dict(given), {})
    return local.plan(
        read_spec(write_spec(folder, SMALLEST | keys)), overlay, topology.settle, folder
    )


def test_one_machine_is_divided_among_the_most_workers(tmp_path, caplog):
    keys = {"min_workers": 2, "max_workers": 3, "cpus": "1500m", "memory": "100M", "gpus": 1}
    settings, scaling = plan_here(tmp_path, **keys, storage="1Gi", max_running_requests=9)
    assert scaling.bounds == {"prefill": Bounds(2, 3), "decode": Bounds(2, 3)}
    assert (scaling.per_worker, settings.threads, settings.memory_gb) == (9, 1, 0.6)
    assert "storage has no effect on one machine" in caplog.text
    assert "gpus has no effect" in caplog.text

    planned = topology.plan_services(replace(settings, threads=999), tmp_path, None)
    workers = [own for _, role, own in planned if role in scaling.bounds]
    assert [(own.local_workers, own.turn_file) for own in workers] == [(6, f"{tmp_path}/turn")] * 6
    router, *others = topology.first_to_start(planned, {"prefill": 2, "decode": 2})
    assert router.settings.wait_for_services == len(others) == 5
    assert len(router.settings.worker_urls) == 7


def test_the_command_line_wins_over_the_spec(tmp_path):
    given = {"decode_workers": 1, "page_size": 8, "threads": 7}
    settings, scaling = plan_here(tmp_path, given, max_workers=3, page_size=32, cpus=1)
    assert (settings.page_size, settings.threads) == (8, 7)
    assert scaling.bounds == {"prefill": Bounds(1, 3), "decode": Bounds(1, 1)}


@pytest.mark.parametrize(("cards", "prefill"), [(1, (0, 0)), (4, (1, 1)), (8, (1, 3))])
def test_prefill_scales_over_the_gpus_that_decode_leaves(tmp_path, monkeypatch, cards, prefill):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(devices, "cards", lambda: [devices.Card("H100", 90, int(80 * GB))] * cards)
    _, scaling = plan_here(tmp_path, max_workers=3, device="cuda")
    assert scaling.bounds == {"prefill": Bounds(*prefill), "decode": Bounds(1, 3)}


def test_one_machine_runs_all_ranks_of_a_worker_with_what_its_pods_would_have(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(local, "usable_cores", lambda: 64)
    keys = {"gpus": 2, "nodes_per_worker": 2, "prefill_tp_size": 1, "cpus": 6, "memory": "100M"}
    settings, _ = plan_here(tmp_path, node_rank=1, **keys)
    assert (settings.tp_size, settings.nnodes, settings.node_rank) == (4, 1, 0)
    assert (settings.threads, settings.memory_gb) == (3, 0.3)
    assert "nodes_per_worker only counts ranks" in caplog.text
    assert "gpus only counts ranks" in caplog.text


def test_prefill_gets_only_whole_groups_of_the_gpus_that_decode_leaves(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(devices, "cards", lambda: [devices.Card("H100", 90, int(80 * GB))] * 7)
    _, scaling = plan_here(tmp_path, max_workers=2, gpus=2, device="cuda")
    assert scaling.bounds == {"prefill": Bounds(1, 1), "decode": Bounds(1, 2)}


@pytest.mark.parametrize(("given", "keys"), [({}, {"dp_size": 2}), ({"dp_size": 2}, {})])
def test_dp_size_fixes_the_decode_workers_of_one_machine(tmp_path, given, keys):
    settings, scaling = plan_here(tmp_path, given, max_workers=3, **keys)
    assert scaling.bounds == {"prefill": Bounds(1, 3), "decode": Bounds(2, 2)}
    assert settings.decode_workers == 2


def test_one_machine_does_not_serve_without_a_key_that_is_in_a_secret(tmp_path, caplog):
    with pytest.raises(StartupError, match=r"spec\.yaml:3: api_key .* BATON_API_KEY is not set"):
        plan_here(tmp_path, api_key=REFERENCE)
    settings, _ = plan_here(tmp_path, {"api_key": "k"}, api_key=REFERENCE, redis_url=REFERENCE)
    assert (settings.api_key, settings.redis_url) == ("k", None)
    assert "BATON_REDIS_URL is not set here" in caplog.text
