"""An endpoint spec: the keys of Scale Launch's SGLang endpoint request, and any flag."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from baton.config.documents import Entry, read_document
from baton.config.errors import StartupError, suggest
from baton.config.flags import (
    FLAGS,
    NAMES,
    full_name,
    is_set,
    read_entries,
    value_type,
    variable_name,
)
from baton.config.settings import Role
from baton.deploy import values
from baton.deploy.catalogue import GPUS, HOSTING_KEYS, MODELS, OLD_GPUS
from baton.deploy.scaling import Bounds
from baton.deploy.values import Reference

log = logging.getLogger(__name__)

READERS: dict[str, Callable[[Entry], Any]] = {
    "name": values.name,
    "model_name": values.text,
    "huggingface_repo": values.text,
    "checkpoint_path": values.text,
    "min_workers": values.count,
    "max_workers": values.positive,
    "per_worker": values.positive,
    "cpus": values.millicores,
    "memory": values.size,
    "storage": values.size,
    "gpus": values.count,
    "gpu_type": values.label_value,
    "nodes_per_worker": values.positive,
    "num_shards": values.positive,
    "high_priority": values.switch,
    "labels": values.labels,
    "metadata": values.json_object,
    "chat_template_override": values.template,
    "inference_framework_image_tag": values.image_tag,
}
# Keys that are other names for flags.
FLAG_KEYS = {"quantize": "quantization"}
WORKERS: tuple[Role, ...] = ("prefill", "decode")
SECRET_FLAGS = tuple(name for name, flag in FLAGS.items() if flag.metadata["secret"])
FILE_FLAGS = tuple(
    f"{door}_{file}" for door in ("ssl", "cluster") for file in ("certfile", "keyfile", "ca_certs")
)
# What a spec may give by reference, and the variable that each becomes.
VARIABLES = {name: variable_name(FLAGS[name]) for name in (*SECRET_FLAGS, *FILE_FLAGS)}
VARIABLES["hf_token"] = "HF_TOKEN"


@dataclass(frozen=True)
class Spec:
    # Fields of Settings.
    flags: dict[str, Any]
    references: dict[str, Reference]
    # For each key that was given, its place and spelling, such as "spec.yaml:7: gpus".
    origins: dict[str, str]

    name: str
    model_name: str | None = None
    huggingface_repo: str | None = None
    checkpoint_path: str | None = None
    min_workers: int = 1
    max_workers: int | None = None
    per_worker: int | None = None
    # Of each of a worker's pods, in millicores and bytes.
    cpus: int | None = None
    memory: int | None = None
    storage: int | None = None
    gpus: int | None = None
    gpu_type: str | None = None
    nodes_per_worker: int | None = None
    num_shards: int | None = None
    high_priority: bool = False
    labels: dict[str, str] = field(default_factory=dict)
    # As JSON.
    metadata: str | None = None
    chat_template_override: str | None = None
    inference_framework_image_tag: str | None = None

    @property
    def wants_gpu(self) -> bool:
        return bool(self.gpus or self.gpu_type or self.flags.get("device") == "cuda")

    @property
    def copies(self) -> int | None:
        """The decode workers that `dp_size` asks for, unless it divides one worker's ranks."""
        size = self.flags.get("dp_size", 1)
        return size if size > 1 and not self.flags.get("enable_dp_attention") else None

    def fixed(self, role: Role) -> int | None:
        """The number of a role's workers, if a flag gives it."""
        return self.flags.get(f"{role}_workers", self.copies if role == "decode" else None)

    def bounds(self, fixed: int | None) -> Bounds:
        """Of a role's workers, unless a flag has fixed their number."""
        if fixed is not None:
            return Bounds(fixed, fixed)
        fewest = max(self.min_workers, 1)
        return Bounds(fewest, self.max_workers or fewest)

    def refuse(self, key: str, complaint: str) -> NoReturn:
        raise StartupError(f"{self.origins[key]} {complaint}")

    def notice(self, key: str, remark: str) -> None:
        if key in self.origins:
            log.warning("%s %s", self.origins[key], remark)


def read_spec(path: str | Path) -> Spec:
    given: dict[str, Any] = {}
    flags, references, origins = [], {}, {}
    for entry in read_document(path):
        key, origin = FLAG_KEYS.get(entry.key, entry.key), f"{entry.where}: {entry.key}"
        try:
            check_known(key)
            if not is_set(key, entry) or (entry.value in ({}, []) and key not in NAMES):
                continue
            origins[full_name(key) if key in NAMES else key] = origin
            if key in HOSTING_KEYS:
                log.warning("%s has no effect: %s", origin, HOSTING_KEYS[key])
            elif key in READERS:
                given[key] = READERS[key](entry)
            elif is_reference(entry):
                references[key] = values.reference(entry, VARIABLES[key])
            else:
                flags.append(entry if key == entry.key else replace(entry, key=key, where=origin))
        except ValueError as error:
            raise StartupError(f"{origin} {error}") from None
    if "name" not in given:
        raise StartupError(f"{path}: the endpoint needs a `name`")
    spec = Spec(read_entries(flags), references, origins, **given)
    check_features(spec)
    check_workers(spec)
    check_gpus(spec)
    if not (model := model_path(spec)):
        raise StartupError(f"{path}: give `model_name`, `huggingface_repo` or `checkpoint_path`")
    spec.flags["model_path"] = model
    if spec.model_name:
        spec.flags.setdefault("served_model_name", spec.model_name)
    return spec


def check_known(key: str) -> None:
    """A flag's prefix will not do here, where `gpu` is far likelier a slip than an abbreviation."""
    if key not in (known := [*READERS, *FLAG_KEYS, *HOSTING_KEYS, *VARIABLES, *NAMES]):
        raise ValueError(f"is neither a key of a spec nor a flag{suggest(key, known)}")


def is_reference(entry: Entry) -> bool:
    if entry.key not in VARIABLES:
        return False
    if entry.key not in FLAGS:
        return True
    takes_mapping = value_type(FLAGS[entry.key])[0] is dict
    return isinstance(entry.value, dict) and ("secret" in entry.value or not takes_mapping)


def check_features(spec: Spec) -> None:
    if spec.chat_template_override and "chat_template" in spec.flags:
        spec.refuse("chat_template", "and `chat_template_override` name two templates")
    if spec.flags.get("disaggregation_mode", "null") != "null":
        spec.refuse("disaggregation_mode", "is refused: an endpoint has workers of both roles")


def check_workers(spec: Spec) -> None:
    if spec.max_workers and spec.max_workers < spec.min_workers:
        spec.refuse("max_workers", f"must not be below `min_workers`, which is {spec.min_workers}")
    if spec.min_workers == 0:
        spec.notice("min_workers", "is taken as 1: a router with no decode worker is not ready")
    if spec.flags.get("decode_workers") == spec.flags.get("prefill_workers") == 0:
        spec.refuse("decode_workers", "and `prefill_workers` cannot both be 0")
    if spec.copies and spec.fixed("decode") != spec.copies:
        complaint = f"and `dp_size`, which is {spec.copies}, both count the decode workers"
        spec.refuse("decode_workers", f"{complaint}: give one")
    if spec.origins.keys() & {"min_workers", "max_workers"}:
        for role in WORKERS:
            spec.notice(f"{role}_workers", f"fixes their number, so {role} does not scale")
        if spec.copies:
            spec.notice("dp_size", "fixes the number of decode workers, so decode does not scale")
    if spec.bounds(spec.fixed("decode")).is_fixed:
        spec.notice("per_worker", "has no effect: the number of decode workers is fixed")


def check_gpus(spec: Spec) -> None:
    if spec.gpus == 0 and spec.wants_gpu:
        spec.refuse("gpu_type" if spec.gpu_type else "device", "asks for a GPU, but `gpus` is 0")
    if spec.wants_gpu and spec.flags.get("device") == "cpu":
        spec.refuse("device", "is cpu, but the spec asks for a GPU")
    if spec.gpu_type in OLD_GPUS:
        spec.refuse("gpu_type", f"is too old: Baton needs Ampere or newer, such as {min(GPUS)}")


def model_path(spec: Spec) -> str | None:
    """As in Launch, a path or a repository wins, and `model_name` then only names the model."""
    own = "checkpoint_path" if spec.checkpoint_path else "huggingface_repo"
    source = spec.checkpoint_path or spec.huggingface_repo
    if spec.checkpoint_path:
        spec.notice("huggingface_repo", "has no effect: the model comes from `checkpoint_path`")
    if source and spec.flags.get("model_path", source) != source:
        spec.refuse("model_path", f"and `{own}` name two models")
    if source := source or spec.flags.get("model_path"):
        if re.match(r"\w+://[^/]*@", source):
            key = own if own in spec.origins else "model_path"
            spec.refuse(key, "must hold no credentials: give them as the store's own variables")
        return source
    if not (name := spec.model_name) or "/" in name:
        return name
    if name.lower() not in MODELS:
        complaint = f"is not a name that Baton knows{suggest(name.lower(), MODELS)}"
        spec.refuse("model_name", f"{name!r} {complaint}; add a `huggingface_repo`")
    return MODELS[name.lower()]
