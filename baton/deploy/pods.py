"""The pod of each service."""

import math
import posixpath
from collections.abc import Iterator

from baton.config.flags import FLAGS, to_text, variable_name
from baton.config.settings import DEFAULT_PORTS, Role
from baton.deploy.catalogue import GKE_GPUS, GPUS
from baton.deploy.endpoint import GENERATION, Endpoint, Json
from baton.deploy.spec import FILE_FLAGS, VARIABLES
from baton.deploy.values import Reference

USER, HOME = 1000, "/home/baton"
FILES = "/etc/baton"
TEMPLATE = "chat-template.jinja"
REDIS_IMAGE, REDIS_USER, REDIS_PORT = "redis:7", 999, 6379
# For a download, and for compiling kernels.
START_SECONDS = 3600
PROBE_SECONDS = 5
# A router serves on for this long, while the cluster learns that it is going.
NOTICE_SECONDS = 5
EXIT_SECONDS = 15
# Launch's own clusters, GKE, and NVIDIA's feature discovery.
GPU = "nvidia.com/gpu"
ONLY_ROUTER = ("port", "grpc_port", "grpc_mode", "api_key", "admin_api_key", *FILE_FLAGS[:3])
# They are read from the endpoint's Secret, if it has them.
OPTIONAL_KEYS = ("BATON_API_KEY", "BATON_ADMIN_API_KEY")
OPTIONAL_HUB_KEYS = ("HF_TOKEN",)
OPTIONAL_S3_KEYS = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    *("AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL"),
)
CONFINED = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}


def service_pod(endpoint: Endpoint, role: Role) -> Json:
    settings, is_worker = endpoint.settings, role in endpoint.bounds
    disks = list(volumes(endpoint, role))
    resources = worker_resources(endpoint, role) if is_worker else modest("500m", "1Gi", "4Gi")
    container = {
        "name": role,
        "image": endpoint.image,
        "imagePullPolicy": "IfNotPresent",
        "args": [role],
        "env": list(environment(endpoint, role)),
        "ports": [{"name": name, "containerPort": n} for name, n in ports(endpoint, role).items()],
        "resources": resources,
        **probes(endpoint, role),
        "volumeMounts": [{"name": disk["name"], "mountPath": path} for path, disk in disks],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": CONFINED,
    }
    if role == "router":
        container["lifecycle"] = {"preStop": {"exec": {"command": ["sleep", str(NOTICE_SECONDS)]}}}
    template = pod(endpoint, role, container, USER)
    template["metadata"]["labels"][GENERATION] = endpoint.generation
    template["spec"] |= {
        "serviceAccountName": endpoint.name,
        "terminationGracePeriodSeconds": grace_seconds(settings.drain_timeout),
        "volumes": [disk for _, disk in disks],
    }
    if role == "tokenizer":
        template["spec"]["initContainers"] = [wait_for_decode(endpoint)]
    if is_worker and endpoint.spec.wants_gpu:
        template["spec"] |= gpu_nodes(endpoint.spec.gpu_type)
    if not is_worker:
        apart = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname"}
        apart |= {"whenUnsatisfiable": "ScheduleAnyway"}
        selector = {"labelSelector": {"matchLabels": endpoint.selector(role)}}
        template["spec"]["topologySpreadConstraints"] = [apart | selector]
    return template


def redis_pod(endpoint: Endpoint) -> Json:
    stored = endpoint.settings.response_store_mb  # Twice that allows for fragments.
    container = {
        "name": "redis",
        "image": REDIS_IMAGE,
        "args": ["redis-server", "--save", "", "--protected-mode", "no"],
        "ports": [{"name": "redis", "containerPort": REDIS_PORT}],
        "resources": modest("100m", f"{128 + stored}Mi", f"{2048 + 2 * stored}Mi"),
        "readinessProbe": probe({"tcpSocket": {"port": REDIS_PORT}}, 3 * PROBE_SECONDS),
        "livenessProbe": probe({"tcpSocket": {"port": REDIS_PORT}}, 60),
        "securityContext": CONFINED,
    }
    return pod(endpoint, "redis", container, REDIS_USER)


def pod(endpoint: Endpoint, component: str, container: Json, user: int) -> Json:
    spec: Json = {
        # A Service called baton would give every pod BATON_PORT=tcp://...
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": user,
            "runAsGroup": user,
            "fsGroup": user,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
    }
    if endpoint.spec.high_priority:
        spec["priorityClassName"] = f"{endpoint.name}-high-priority"
    return {"metadata": endpoint.tags(component), "spec": spec}


def grace_seconds(drain_timeout: float) -> int:
    return NOTICE_SECONDS + math.ceil(drain_timeout) + EXIT_SECONDS


def ports(endpoint: Endpoint, role: Role) -> dict[str, int]:
    if role != "router":
        return {"grpc": DEFAULT_PORTS[role]}
    return {"http": endpoint.settings.port_for(role), "grpc": endpoint.settings.public_grpc_port}


def references(endpoint: Endpoint, role: Role) -> dict[str, Reference]:
    """Routers load no model, and the others meet no client."""
    others = ("hf_token",) if role == "router" else ONLY_ROUTER
    return {name: where for name, where in endpoint.references.items() if name not in others}


def environment(endpoint: Endpoint, role: Role) -> Iterator[Json]:
    flags = {n: v for n, v in endpoint.flags.items() if role == "router" or n not in ONLY_ROUTER}
    secrets = references(endpoint, role)
    flags |= {name: f"{FILES}/{name}" for name in FILE_FLAGS if secrets.pop(name, None)}
    if endpoint.spans_nodes(role):
        mesh = endpoint.meshes[role]
        flags["nnodes"] = mesh.nodes
    # So that a new router never meets an old model's worker.
    flags["cluster_generation"] = endpoint.generation
    if endpoint.has_own_redis:
        flags["redis_url"] = f"redis://{endpoint.name}-redis:{REDIS_PORT}"
    if endpoint.template and role == "tokenizer":
        flags["chat_template"] = f"{FILES}/{TEMPLATE}"
    for name, value in flags.items():
        # Kubernetes would replace $(NAME), by a secret too.
        yield {"name": variable_name(FLAGS[name]), "value": to_text(value).replace("$", "$$")}
    yield {"name": "BATON_ADVERTISE_HOST", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}

    required = {VARIABLES[name]: where for name, where in secrets.items()}
    yield from (from_secret(variable, where) for variable, where in required.items())
    for variable in optional_keys(endpoint, role):
        if variable not in required:
            yield from_secret(variable, Reference(endpoint.secret, variable), optional=True)


def optional_keys(endpoint: Endpoint, role: Role) -> tuple[str, ...]:
    if role == "router":
        return OPTIONAL_KEYS
    paths = endpoint.settings.model_path, endpoint.settings.tokenizer_path
    on_s3 = any(str(path).lower().startswith("s3://") for path in paths)
    return OPTIONAL_HUB_KEYS + (OPTIONAL_S3_KEYS if on_s3 else ())


def from_secret(variable: str, where: Reference, optional: bool = False) -> Json:
    source = {"name": where.secret, "key": where.key, "optional": optional}
    return {"name": variable, "valueFrom": {"secretKeyRef": source}}


def volumes(endpoint: Endpoint, role: Role) -> Iterator[tuple[str, Json]]:
    """Each with the path at which it is mounted."""
    yield HOME, {"name": "home", "emptyDir": {}}
    yield "/tmp", {"name": "tmp", "emptyDir": {}}
    if role in endpoint.bounds:  # UCX and NCCL need more than a container's usual 64 MB.
        yield "/dev/shm", {"name": "shm", "emptyDir": {"medium": "Memory"}}
    for number, folder in enumerate(folders(endpoint)):
        yield folder, {"name": f"folder-{number}", "emptyDir": {}}
    files: list[Json] = [
        {"secret": {"name": where.secret, "items": [{"key": where.key, "path": name}]}}
        for name, where in references(endpoint, role).items()
        if name in FILE_FLAGS
    ]
    if endpoint.template and role == "tokenizer":
        files.append({"configMap": {"name": f"{endpoint.name}-chat-template"}})
    if files:
        yield FILES, {"name": "files", "projected": {"sources": files, "defaultMode": 0o440}}


def folders(endpoint: Endpoint) -> list[str]:
    """Those that flags name for writing, and that would be on the read-only root."""
    named = [value for name, value in endpoint.flags.items() if name.endswith(("_dir", "_folder"))]
    paths = map(posixpath.normpath, (*named, *endpoint.settings.log_requests_target))
    writable = (f"{HOME}/", "/tmp/", "/dev/shm/")
    return sorted({p for p in paths if p.startswith("/") and not f"{p}/".startswith(writable)})


def probes(endpoint: Endpoint, role: Role) -> Json:
    """A kubelet has no client certificate and speaks gRPC only in the clear, unlike our command."""
    own = health_command(role)
    port, given = next(iter(ports(endpoint, role).values())), endpoint.references
    if role == "router":
        scheme = "HTTPS" if "ssl_certfile" in given else "HTTP"
        ready: Json = {"httpGet": {"path": "/ready", "port": port, "scheme": scheme}}
        ready = own if "ssl_ca_certs" in given else ready
        # A router that lacks workers is not ready, and a restart would not mend that.
        alive: Json = {"tcpSocket": {"port": port}}
    else:
        ready = alive = own if "cluster_certfile" in given else {"grpc": {"port": port}}
    return {
        "startupProbe": probe(alive, START_SECONDS),
        "readinessProbe": probe(ready, 3 * PROBE_SECONDS),
        # One that leaves of its own accord is not serving while it drains.
        "livenessProbe": probe(alive, 2 * grace_seconds(endpoint.settings.drain_timeout)),
    }


def health_command(role: Role) -> Json:
    return {"exec": {"command": ["baton", "health", role]}}


def probe(action: Json, patience: int) -> Json:
    tries = math.ceil(patience / PROBE_SECONDS)
    return action | {
        "periodSeconds": PROBE_SECONDS,
        "timeoutSeconds": 10,
        "failureThreshold": tries,
    }


def wait_for_decode(endpoint: Endpoint) -> Json:
    """Else new tokenizers would replace the old ones long before a new model can be served."""
    return {
        "name": "wait-for-decode",
        "image": endpoint.image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sh", "-c", f"until getent hosts {endpoint.name}-decode; do sleep 2; done"],
        "resources": modest("10m", "16Mi", "64Mi"),
        "securityContext": CONFINED,
    }


def modest(cpu: str, memory: str, most_memory: str) -> Json:
    return {"requests": {"cpu": cpu, "memory": memory}, "limits": {"memory": most_memory}}


def worker_resources(endpoint: Endpoint, role: Role) -> Json:
    """A worker takes its threads and its pool's size from these limits."""
    millicores = endpoint.cpus(role)
    cpu = f"{millicores}m" if millicores % 1000 else str(millicores // 1000)
    amounts = {"cpu": cpu, "memory": quantity(endpoint.memory(role))}
    if endpoint.spec.storage:
        amounts["ephemeral-storage"] = quantity(endpoint.spec.storage)
    if endpoint.spec.wants_gpu:
        amounts[GPU] = str(endpoint.meshes[role].per_node)
    if endpoint.site.rdma_resource:
        amounts[endpoint.site.rdma_resource] = "1"
    return {"requests": amounts, "limits": amounts}


def quantity(size: int) -> str:
    units = {"Gi": 2**30, "G": 10**9, "Mi": 2**20, "M": 10**6, "": 1}
    return next(f"{size // each}{unit}" for unit, each in units.items() if size % each == 0)


def gpu_nodes(gpu_type: str | None) -> Json:
    placing: Json = {"tolerations": [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]}
    if gpu_type:
        wanted = {
            "k8s.amazonaws.com/accelerator": [gpu_type],
            "cloud.google.com/gke-accelerator": [GKE_GPUS.get(gpu_type, gpu_type)],
            "nvidia.com/gpu.product": GPUS.get(gpu_type, [gpu_type]),
        }
        # A node need meet only one of them.
        terms = [
            {"matchExpressions": [{"key": label, "operator": "In", "values": values}]}
            for label, values in wanted.items()
        ]
        rule = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        placing["affinity"] = {"nodeAffinity": rule}
    return placing
