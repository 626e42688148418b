"""What a spec comes to on one machine."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.config.errors import StartupError
from baton.config.host import GB, available_memory, usable_cores
from baton.config.mesh import Mesh
from baton.config.settings import Settings
from baton.deploy.layout import Layout, lay_out
from baton.deploy.scaling import Bounds, Scaling
from baton.deploy.spec import VARIABLES, WORKERS, Spec

OF_A_CLUSTER = (
    *("gpu_type", "storage", "high_priority", "labels", "metadata"),
    "inference_framework_image_tag",
)
# Where they are not given, `baton serve` makes its own, or does without and is no less safe.
DISPENSABLE = ("cluster_token", "redis_url", "hf_token")

# Lays the command line and the environment over some flags.
Overlay = Callable[[Mapping[str, Any]], Settings]
# Chooses the device, and up to so many prefill workers.
Settle = Callable[[Settings, int], Settings]


def plan(spec: Spec, overlay: Overlay, settle: Settle, folder: Path) -> tuple[Settings, Scaling]:
    """Settings for the most workers that there may be, and how their number changes."""
    layout = lay_out(spec)
    beneath: dict[str, Any] = {"decode_workers": None} | layout.flags
    if spec.gpus == 0:
        beneath["device"] = "cpu"
    if spec.chat_template_override:
        (file := folder / "chat-template.jinja").write_bytes(spec.chat_template_override.encode())
        beneath["chat_template"] = str(file)
    settings = overlay(beneath)
    if settings.disaggregation_mode != "null":
        raise StartupError("--spec runs a whole endpoint, so it takes no --disaggregation-mode")
    check_references(spec, settings)
    for key in OF_A_CLUSTER:
        spec.notice(key, "has no effect on one machine")
    if settings.nnodes == 1 and any(mesh.nodes > 1 for mesh in layout.meshes.values()):
        for key in ("nodes_per_worker", "nnodes"):
            spec.notice(key, "only counts ranks on one machine: all of a worker's run here")

    prefill, decode = map(spec.bounds, (settings.prefill_workers, settings.decode_workers))
    if settings.dp_size > 1 and not settings.enable_dp_attention:
        decode = spec.bounds(settings.dp_size)
    asked = decode.most if settings.decode_workers is None else settings.decode_workers
    settings = settle(replace(settings, decode_workers=asked), prefill.most)
    prefills = settings.prefill_workers or 0
    prefill = Bounds(min(prefill.fewest, prefills), prefills)
    if spec.gpus and settings.device == "cpu":
        effect = "has no effect" if spec.gpus == 1 else "only counts ranks"
        spec.notice("gpus", f"{effect}: the workers here compute on the CPU")
    settings = with_resources(spec, layout, settings)
    assert settings.max_running_requests
    per_worker = spec.per_worker or settings.max_running_requests
    return settings, Scaling({"prefill": prefill, "decode": decode}, per_worker)


def with_resources(spec: Spec, layout: Layout, settings: Settings) -> Settings:
    """As much as the workers' pods would have together, as far as the machine has it."""
    pods = {role: max(mesh.nodes // settings.nnodes, 1) for role, mesh in layout.meshes.items()}
    if spec.cpus and not settings.threads:
        ranks = max(Mesh.of(settings, role).per_node for role in pods)
        cores = min(spec.cpus * max(pods.values()) // 1000, usable_cores())
        settings = replace(settings, threads=max(cores // ranks, 1))
    if spec.memory and not settings.memory_gb:
        total = sum(getattr(settings, f"{role}_workers") * pods.get(role, 1) for role in WORKERS)
        settings = replace(settings, memory_gb=min(spec.memory * total, available_memory()) / GB)
    return settings


def check_references(spec: Spec, settings: Settings) -> None:
    """A server that was meant to have a key or a certificate must not start without it."""
    for name in spec.references:
        if not (getattr(settings, name, None) or os.environ.get(VARIABLES[name])):
            lack = f"is in a Kubernetes Secret, and {VARIABLES[name]} is not set here"
            if name not in DISPENSABLE:
                raise StartupError(f"{spec.origins[name]} {lack}")
            spec.notice(name, f"{lack}, so it has no effect")
