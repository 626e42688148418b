"""What `docker-compose config` makes of the files in deploy/. test_stack.py runs it."""

import re
import subprocess
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest

from baton.cli.main import make_parser
from baton.config.cache import check_cache_flags
from baton.config.flags import read_settings, variable_name
from baton.config.settings import Settings
from tests.rig.containers import DOCKERFILE, OWNED_FOLDERS, resolve
from tests.rig.servers import ROOT

ROLES = "router", "tokenizer", "prefill", "decode"
WORKERS = ROLES[2:]
GPU, GRAFANA = "compose.gpu.yaml", "compose.grafana.yaml"


def settings_of(service):
    given = vars(make_parser().parse_args(service["command"]))
    return read_settings(given, service["environment"])


def having(services, condition):
    return {name for name, service in services.items() if condition(service)}


def mounting(services, volume):
    return having(services, lambda each: volume in [v["source"] for v in each["volumes"]])


@pytest.mark.parametrize("profile", [None, "monitoring"])
@pytest.mark.parametrize("files", [(), (GPU,), (GRAFANA,), (GPU, GRAFANA)], ids=str)
def test_every_combination_is_valid_and_publishes_only_what_it_says(files, profile):
    services = resolve(*files, profile=profile)
    own = {*ROLES, "redis"}
    assert services.keys() == own | ({"prometheus", "grafana"} if profile else set())
    published = {"router", "grafana"} if profile and GRAFANA in files else {"router"}
    assert having(services, lambda each: "ports" in each) == published
    assert {port["host_ip"] for name in published for port in services[name]["ports"]} == {
        "127.0.0.1"
    }
    assert having(services, lambda each: each["healthcheck"]["test"]) == services.keys()

    target = services["router"]["build"]["target"]
    assert target == ("cuda" if GPU in files else "cpu")
    assert re.search(f"^FROM .* AS {target}$", DOCKERFILE, re.M)
    assert having(services, lambda each: each["image"] == f"baton:{target}") == own
    flags = set(map(variable_name, fields(Settings)))
    for role in ROLES:
        assert {key for key in services[role]["environment"] if key.startswith("BATON_")} <= flags
        check_cache_flags(settings_of(services[role]))


def test_the_image_has_the_extras_and_owns_every_volume_that_is_written_to():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    cpu, cuda = (set(names.split(",")) for names in re.findall(r"/source\[(.*)\]", DOCKERFILE))
    assert cuda == cpu | {"cuda13"} <= extras["optional-dependencies"].keys()
    volumes = [volume for service in resolve().values() for volume in service["volumes"]]
    assert {v["target"] for v in volumes if not v.get("read_only")} == set(OWNED_FOLDERS)


def test_a_service_gets_time_to_drain_and_workers_outlast_the_router():
    services = resolve()
    for role in ROLES:
        grace = float(services[role]["stop_grace_period"].removesuffix("s"))
        assert grace > settings_of(services[role]).drain_timeout + 5
    assert services["router"]["depends_on"].keys() >= set(ROLES[1:])


def test_a_file_of_settings_reaches_the_services_and_each_secret_only_those_that_need_it():
    lines = (
        "MODEL=org/model",
        "",
        "HF_TOKEN=hf_token",
        "BATON_CONTEXT_LENGTH=4096",
        """FLAGS=--dtype bfloat16 --json-model-override-args '{"rope_theta": 5}'""",
        "BATON_LOCAL_WORKERS=7",
        "DECODE_WORKERS=3",
        "BATON_API_KEY='the $key'",
        "BATON_ADMIN_API_KEY=admin-key",
        "BATON_CLUSTER_TOKEN=sixteen-characters",
        "GRAFANA_PASSWORD=dashboards",
    )
    services = resolve(profile="monitoring", dotenv="\r\n".join(lines).encode("utf-8-sig"))
    decode = settings_of(services["decode"])
    assert (decode.model_path, decode.context_length) == ("org/model", 4096)
    assert (decode.dtype, decode.json_model_override_args) == ("bfloat16", {"rope_theta": 5})
    assert (services["decode"]["deploy"]["replicas"], decode.local_workers) == (3, 7)

    def given(value):
        return having(services, lambda each: value in each.get("environment", {}).values())

    assert given("hf_token") == given("sixteen-characters") == set(ROLES)
    assert given("the $key") == given("admin-key") == {"router"}
    assert given("dashboards") == {"grafana"}
    assert mounting(services, "router-secrets") == {"router"}
    assert mounting(services, "cluster-secret") == set(ROLES)


def test_scaling_changes_no_container_that_runs():
    scaled = resolve(dotenv=b"PREFILL_WORKERS=0\nDECODE_WORKERS=2\n")
    assert [scaled[role]["deploy"].pop("replicas") for role in WORKERS] == [0, 2]
    usual = resolve()
    assert [usual[role]["deploy"].pop("replicas") for role in WORKERS] == [1, 1]
    assert scaled == usual


def test_the_monitors_reach_no_worker_and_mount_files_that_exist():
    services = resolve(profile="monitoring")
    assert having(services, lambda each: "default" in each["networks"]) == {*ROLES, "redis"}
    monitors = having(services, lambda each: "monitoring" in each["networks"])
    assert monitors == {"router", "prometheus", "grafana"}
    binds = [v for name in monitors for v in services[name]["volumes"] if v["type"] == "bind"]
    assert binds and all(Path(volume["source"]).exists() for volume in binds)


def test_only_workers_get_gpus_and_what_rdma_needs():
    services = resolve(GPU)
    assert mounting(services, "/dev/infiniband") == mounting(services, "locks") == set(WORKERS)
    assert having(services, lambda each: each.get("ipc") == "host") == set(WORKERS)
    for service in map(services.get, WORKERS):
        [gpus] = service["deploy"]["resources"]["reservations"]["devices"]
        assert (gpus["capabilities"], gpus["count"]) == (["gpu"], -1)
        assert service["ulimits"]["memlock"] == -1
        assert int(service["shm_size"]) >= 2**30
        settings = settings_of(service)
        assert (settings.device, settings.local_workers, settings.turn_file) == ("cuda", 1, None)


def test_grafanas_password_is_made_once_unless_one_is_given(tmp_path):
    def password(**variables):
        grafana = resolve(profile="monitoring", **variables)["grafana"]
        environment = grafana["environment"] | {"GF_PATHS_DATA": tmp_path, "PATH": "/usr/bin:/bin"}
        output = subprocess.check_output(
            [*grafana["entrypoint"], "env"], env=environment, text=True
        )
        return re.search("^GF_SECURITY_ADMIN_PASSWORD=(.*)", output, re.M)[1]

    file = tmp_path / "admin-password"
    assert (password(GRAFANA_PASSWORD="mine"), file.exists()) == ("mine", False)
    assert password() == password() == file.read_text()
    assert (len(file.read_text()), file.stat().st_mode & 0o777) == (48, 0o600)
