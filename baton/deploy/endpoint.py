"""What a spec comes to in a cluster, where it leaves some things open and cannot set others."""

import hashlib
import json
import logging
import re
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from baton.config.cache import check_cache_flags
from baton.config.errors import StartupError, suggest
from baton.config.host import GB, is_wildcard
from baton.config.parallel_flags import ParallelFlags
from baton.config.settings import ModelFlags, Role, Settings, TokenizerFlags
from baton.deploy.catalogue import GPUS
from baton.deploy.layout import lay_out
from baton.deploy.scaling import Bounds
from baton.deploy.spec import FILE_FLAGS, SECRET_FLAGS, VARIABLES, WORKERS, Spec
from baton.deploy.values import Reference
from baton.services.router import infilling
from baton.services.router.errors import RequestError
from baton.services.router.request import read_sampling
from baton.services.tokenizer.loading import read_template

log = logging.getLogger(__name__)

Json = dict[str, Any]

NAME, INSTANCE, COMPONENT = (f"app.kubernetes.io/{k}" for k in ("name", "instance", "component"))
GENERATION = "baton/generation"
# A Service's name may have 63, and ours have endings.
LONGEST_NAME = 48
# Of routers and of tokenizers, so that one can be away.
COPIES = 2
# A rank's millicores and bytes, with a GPU and without.
USUAL_CPUS = {True: 8000, False: 4000}
USUAL_MEMORY = {True: 24 << 30, False: 16 << 30}
OF_ONE_MACHINE = (
    *("socket", "advertise_host", "worker_urls", "wait_for_services", "local_workers"),
    *("turn_file", "numa_node", "base_gpu_id", "gpu_id_step"),
)
# Services that differ in one of these must not meet.
OF_A_GENERATION = (
    *(flag.name for group in (ModelFlags, TokenizerFlags) for flag in fields(group)),
    *("page_size", "device", "kernel_backend", "cluster_generation"),
)


@dataclass(frozen=True)
class Site:
    """What differs between clusters, and so is no part of a spec."""

    namespace: str | None = None
    repository: str = "baton"
    # A device plugin's name for an RDMA adapter.
    rdma_resource: str | None = None


class Endpoint:
    def __init__(self, spec: Spec, site: Site) -> None:
        self.spec, self.site, self.name = spec, site, object_name(spec)
        self.secret = f"{self.name}-secrets"
        layout = lay_out(spec)
        self.meshes = layout.meshes
        self.flags, self.references = self._separate_secrets(layout.flags)
        self._adapt_flags()
        self.settings = Settings(**self.flags)
        self.template = self._read_template()
        self.bounds: dict[Role, Bounds] = {role: spec.bounds(spec.fixed(role)) for role in WORKERS}
        for role in WORKERS:
            self.flags.pop(f"{role}_workers", None)
        if not self.bounds["decode"].most:  # So that workers refuse a model that generates.
            self.flags["decode_workers"] = 0
        tokenizers = self.flags.pop("tokenizer_worker_num", COPIES)
        self.copies: dict[Role, int] = {"router": COPIES, "tokenizer": tokenizers}
        usual_tag = "cuda" if spec.wants_gpu else "cpu"
        self.image = f"{site.repository}:{spec.inference_framework_image_tag or usual_tag}"
        self._check()

    @property
    def roles(self) -> list[Role]:
        tokenizers = not self.settings.skip_tokenizer_init
        wanted: dict[Role, bool] = {"router": True, "tokenizer": tokenizers}
        wanted |= {role: bounds.most > 0 for role, bounds in self.bounds.items()}
        return [role for role in wanted if wanted[role]]

    @property
    def has_own_redis(self) -> bool:
        return "redis_url" not in self.references

    @cached_property
    def generation(self) -> str:
        flags = {name: self.flags[name] for name in OF_A_GENERATION if name in self.flags}
        ways_to_meet = [self.references.get(name) for name in VARIABLES if is_for_meeting(name)]
        return digest([flags, self.image, self.template, ways_to_meet])[:8]

    def spans_nodes(self, role: Role) -> bool:
        return role in self.meshes and self.meshes[role].nodes > 1

    def cpus(self, role: Role) -> int:
        return self.spec.cpus or USUAL_CPUS[self.spec.wants_gpu] * self.meshes[role].per_node

    def memory(self, role: Role) -> int:
        return self.spec.memory or USUAL_MEMORY[self.spec.wants_gpu] * self.meshes[role].per_node

    def selector(self, component: str | None = None) -> dict[str, str]:
        return {NAME: "baton", INSTANCE: self.name} | ({COMPONENT: component} if component else {})

    def tags(self, component: str | None = None) -> Json:
        """The labels and annotations of an object or a pod."""
        notes = {"baton/name": self.spec.name, "baton/metadata": self.spec.metadata}
        return {
            "labels": self.spec.labels | self.selector(component),
            "annotations": {key: note for key, note in notes.items() if note},
        }

    def _separate_secrets(self, given: Json) -> tuple[Json, dict[str, Reference]]:
        flags, references = dict(given), dict(self.spec.references)
        for name in FILE_FLAGS:
            if name in flags:
                self.spec.refuse(name, "must be in a Secret here, as {secret: NAME, key: KEY}")
        for name in SECRET_FLAGS:
            if flags.pop(name, None) is not None:
                references[name] = Reference(self.secret, VARIABLES[name])
                where = f"the Secret {self.secret}, as {VARIABLES[name]}"
                self.spec.notice(name, f"is left out of the manifests: put its value in {where}")
        references.setdefault("cluster_token", Reference(self.secret, VARIABLES["cluster_token"]))
        return flags, references

    def _adapt_flags(self) -> None:
        for name in OF_ONE_MACHINE:
            self.spec.notice(name, "has no effect: each service has a pod of its own")
            self.flags.pop(name, None)
        if all(mesh.size == 1 for mesh in self.meshes.values()):
            for flag in fields(ParallelFlags):
                self.flags.pop(flag.name, None)
            if self.spec.copies:
                self.flags["dp_size"] = self.spec.copies
        elif self.spec.gpus is None and not self.spec.wants_gpu and "device" not in self.flags:
            log.warning("the ranks compute on CPUs, as the spec has no `gpus` and no `gpu_type`")
        if not is_wildcard(self.flags.setdefault("host", "0.0.0.0")):
            self.spec.notice("host", "has no effect: a pod listens on all its addresses")
            self.flags["host"] = "0.0.0.0"
        # With `auto`, a pod whose GPU does not work would compute on the CPU.
        self.flags["device"] = "cuda" if self.spec.wants_gpu else "cpu"

    def _read_template(self) -> str | None:
        if name := self.flags.pop("chat_template", None):
            try:
                return read_template(name)
            except StartupError as error:
                self.spec.refuse("chat_template", f"cannot be put in the manifests: {error}")
        return self.spec.chat_template_override

    def _check(self) -> None:
        spec, settings = self.spec, self.settings
        check_cache_flags(settings)
        settings.check_speculation()
        for key in spec.labels.keys() & {NAME, INSTANCE, COMPONENT, GENERATION}:
            spec.refuse("labels", f"cannot set {key}, by which Baton's objects find their pods")
        if settings.port == 0 or settings.public_grpc_port in (settings.port_for("router"), 65536):
            key = "grpc_port" if settings.grpc_port else "port"
            spec.refuse(key, "must give the router two different ports from 1 to 65535")
        try:
            read_sampling(settings.preferred_sampling_params or {})
        except RequestError as error:
            spec.refuse("preferred_sampling_params", f"would stop every router: {error}")
        if settings.completion_template.lower() not in ("auto", *infilling.TEMPLATES):
            if not settings.completion_template.startswith("/"):
                names = ", ".join(infilling.TEMPLATES)
                spec.refuse("completion_template", f"must be an absolute path, or one of {names}")
            spec.notice("completion_template", "is a file, so it must be in the image")
        for door, needed in (("ssl", 2), ("cluster", 3)):
            files = [name for name in FILE_FLAGS if name.startswith(door)]
            given = [name for name in files if name in self.references]
            if given and (lacking := [name for name in files[:needed] if name not in given]):
                spec.refuse(given[0], f"needs `{lacking[0]}` too")
        for path in {settings.model_path, settings.tokenizer_path}:
            if path and path.startswith(("/", ".", "~")):
                log.warning("%s is a folder, so it must be in the image, or on a volume", path)
        if settings.init_expert_location != "trivial":
            spec.notice("init_expert_location", "is a file, so it must be in the image")
        pages = settings.hicache_storage_gb * GB if settings.hicache_storage_backend else 0
        if spec.storage and spec.storage <= pages:
            spec.refuse("storage", "must be above `hicache_storage_gb`, or workers are evicted")
        if "otlp_traces_endpoint" not in self.flags and settings.enable_trace:
            spec.notice("enable_trace", "sends to localhost: add an `otlp_traces_endpoint`")
        if spec.gpu_type and spec.gpu_type not in GPUS:
            remark = f"is not one of Launch's{suggest(spec.gpu_type, GPUS)}"
            spec.notice("gpu_type", f"{remark}, so a node's label must have just this value")


def is_for_meeting(name: str) -> bool:
    return name == "redis_url" or name.startswith("cluster_")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()


def shortened(stem: str, whole: str, length: int) -> str:
    return f"{stem[: length - 7].rstrip('-')}-{digest(whole)[:6]}"


def object_name(spec: Spec) -> str:
    """A name that Kubernetes would refuse is respelled, and stays different from every other."""
    if re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", spec.name) and len(spec.name) <= LONGEST_NAME:
        return spec.name
    words = "-".join(re.findall("[a-z0-9]+", spec.name.lower()))
    stem = words if words[:1].isalpha() else f"baton-{words}"
    name = shortened(stem, spec.name, LONGEST_NAME)
    spec.notice("name", f"is not one that a Service may have, so the objects are called {name}")
    return name
