"""What one process holds of a worker: its weights, its pool and its captured steps."""

import contextlib
import gc
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from baton.cache.layout import PoolLayout
from baton.cache.retention import Retention
from baton.config.cache import check_cache_flags
from baton.config.devices import choose_device
from baton.config.errors import StartupError
from baton.config.host import confine, cpus_of_node
from baton.config.mesh import Mesh
from baton.config.settings import Settings
from baton.engine.adapters import Shelf
from baton.engine.holding import own_layout
from baton.engine.kept import pool_layout
from baton.engine.live.weights import LiveWeights, refuse_unread, tower_for
from baton.engine.memory import SAVED, gpu_pool_pages, most_seats, pool_pages
from baton.engine.plan import Drafting, Limits
from baton.engine.pooling import PoolingRunner
from baton.engine.routes import chosen_experts
from baton.engine.runner import Runner, runner_for
from baton.engine.team import Team
from baton.engine.trial import compare_with_reference
from baton.kernels.backends import choose_ops
from baton.kernels.ops import Ops
from baton.models.adapters import Room
from baton.models.adapters.files import adapter_bytes
from baton.models.adapters.peft import room_for
from baton.models.decoder import Model
from baton.models.drafting.spec import with_drafter
from baton.models.loading import load_models
from baton.models.spec import ModelSpec, read_spec
from baton.models.weight_cache import WeightCache
from baton.transfer.arena import Arena, arena_for

if TYPE_CHECKING:
    from baton.models.vision.towers import Tower


log = logging.getLogger(__name__)

Progress = Callable[[str], None]
# With recurrent state, each seat that drafts needs room for a second copy of it.
REWOUND_SEATS = 8


@dataclass(frozen=True)
class Start:
    """What a worker begins with, beside its flags."""

    # In place of the model's own weights, and the digest under which those name pages.
    checkpoint: Path | None = None
    origin: str = ""
    # Of that checkpoint, if it is an update.
    digest: str = ""
    # The folder of staged adapters.
    adapters: Path = Path()


PLAIN = Start()


@dataclass(frozen=True)
class Part:
    settings: Settings
    spec: ModelSpec
    ops: Ops
    # Of whole pages. The arena has this process's bytes of them.
    layout: PoolLayout
    pages: int
    arena: Arena
    limits: Limits
    runner: Runner | PoolingRunner
    # Of the weights of the model, and of a drafter if it has one here.
    digests: list[str]
    weights: LiveWeights
    tower: "Tower | None"
    shelf: Shelf | None


def keep_to_node(settings: Settings) -> None:
    if len(settings.numa_node) > 1:
        raise StartupError("--numa-node: a lone worker takes one node")
    if settings.numa_node:
        confine(cpus_of_node(settings.numa_node[0]))


def retention_for(settings: Settings, spec: ModelSpec, layout: PoolLayout) -> Retention:
    chunk, size = settings.chunked_prefill_size, layout.page_size
    windows = tuple(group.kind.window for group in layout.groups)
    whole = Retention(size, windows, layout.state_blocks, -(-settings.mamba_track_interval // size))
    assert chunk, "choose_device sets it"
    return (
        replace(whole, step_tokens=chunk + spec.architecture.two_way_span) if chunk > 0 else whole
    )


def pool_tokens(settings: Settings, spec: ModelSpec, layout: PoolLayout, pages: int) -> int:
    """The longest request that fits. With windows it is longer than all layers could hold."""
    most = max(pages * layout.page_size, spec.info.context_length)
    return retention_for(settings, spec, layout).longest(pages * len(layout.groups), most)


def limits_for(
    settings: Settings, spec: ModelSpec, layout: PoolLayout, pages: int, room: Room | None
) -> Limits:
    chunk, most = settings.chunked_prefill_size, settings.max_prefill_tokens
    assert chunk and settings.max_running_requests, "choose_device sets them"
    seats = min(settings.max_running_requests, most_seats(layout, pages))
    if layout.state_blocks and settings.max_mamba_cache_size:
        seats = min(seats, settings.max_mamba_cache_size)
    return Limits(
        seats=seats,
        step_tokens=min(chunk, most) if chunk > 0 else most,
        chunked=chunk > 0 and not spec.architecture.two_way,
        max_length=min(spec.info.context_length, pool_tokens(settings, spec, layout, pages)),
        span=spec.architecture.two_way_span,
        drafting=Drafting(
            most=settings.most_drafts,
            seats=REWOUND_SEATS if layout.state_blocks else seats,
            by_ngram=settings.speculative_algorithm == "ngram",
            adaptive=not settings.disable_adaptive_speculation,
        ),
        adapters=room,
        reports_routes=bool(routed_values(settings, spec)),
        stages=settings.pp_size,
        micro_batch=settings.pp_max_micro_batch_size,
    )


def routed_values(settings: Settings, spec: ModelSpec) -> int:
    if not settings.enable_return_routed_experts:
        return 0
    if not (chosen := chosen_experts(spec.architecture)) or spec.info.pooling:
        problem = "this model has no experts, does not generate, or runs on transformers' code"
        raise StartupError(f"--enable-return-routed-experts: {problem}")
    return len(spec.architecture.layers) * max(chosen.values())


@contextlib.contextmanager
def explaining_memory(settings: Settings) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise StartupError(
            f"GPU {settings.base_gpu_id} ran out of memory for {settings.model_path}; use "
            "--tp-size or --cpu-offload-gb, or lower --chunked-prefill-size, "
            "--max-running-requests, --context-length or --mem-fraction-static"
        ) from None


def load_part(settings: Settings, progress: Progress, start: Start, team: Team) -> Part:
    check_cache_flags(settings)
    settings.check_speculation()
    keep_to_node(settings)
    settings = choose_device(settings)
    with explaining_memory(settings):
        spec = with_drafter(settings, read_spec(settings, start.checkpoint))
        return part_for(settings, spec, progress, start, team)


def part_for(
    settings: Settings, spec: ModelSpec, progress: Progress, start: Start, team: Team
) -> Part:
    """Every rank of a team calls it, and each waits here for the others."""
    if not spec.architecture.reuses_prefixes:
        if settings.enable_hierarchical_cache:
            raise StartupError("--enable-hierarchical-cache: this model can reuse no prefix")
        settings = replace(settings, disable_radix_cache=True)
    if settings.device == "cuda" and team.mesh.ep > 1 and chosen_experts(spec.architecture):
        log.info("steps use no CUDA graph, as the rows for each rank's experts vary")
        settings = replace(settings, disable_cuda_graph=True)
    ops, whole = choose_ops(settings, spec.dtype), pool_layout(spec, settings.page_size)
    share, layout = team.share(settings, spec, ops), own_layout(spec, whole, team.mesh)
    cache, where, room = WeightCache(settings), ops.device.where, room_for(settings, spec)
    load = partial(load_models, spec, ops, cache, settings.cpu_offload_gb, progress, where, share)
    tower = tower_for(spec, ops, where) if team.mesh.leads else None
    spec = replace(spec, tower_bytes=tower.bytes if tower else 0)
    size = share.resident_bytes(spec)
    if ops.device.memory():
        model, drafter, resident = load()
        progress("compiling kernels and measuring a step")
        pages = profile(settings, spec, model, drafter, ops, layout, room, team, size)
    else:  # A model that is too large is refused before it is read.
        shared = bool(ops.weight_layout) and cache.has_room(size)
        pages = pool_pages(for_one_rank(settings, team.mesh), layout, size, shared)
        model, drafter, resident = load()
    resident.tensors += tower.tensors if tower else []
    pages = min(team.gather("pages", pages))
    refuse_unread(team.gather("unread", sorted(resident.unread)), spec.folder)
    limits = limits_for(settings, spec, layout, pages, room)
    form = model.digest, spec.config_digest, spec.page_dtype, layout.page_size
    team.check_alike("weights, config, dtype and page size", form)
    own = spec.drafter
    team.check_alike("drafter", (drafter.digest, own.config_digest) if drafter and own else None)
    team.check_alike("flags", limits)
    team.loaded(resident)

    progress("capturing steps")
    runner = runner_for(spec)(spec, model, ops, layout, pages, limits, drafter, team)
    if settings.kernel_backend == "triton":
        progress("comparing with the reference ops")
        compare_with_reference(runner, spec, model, ops, layout, limits, team)
    read = team.from_leader("adapter", partial(adapter_bytes, folder=start.adapters))
    shelf = Shelf(runner.slots, read, settings.max_loaded_loras, team) if runner.slots else None
    live = LiveWeights(settings, ops, spec, model.digest, resident, share, team, start.digest)
    digests = [each.digest for each in (model, drafter) if each]
    pool = whole, pages, arena_for(runner.blocks, ops.device)
    return Part(settings, spec, ops, *pool, limits, runner, digests, live, tower, shelf)


def for_one_rank(settings: Settings, mesh: Mesh) -> Settings:
    """With its share of the host's memory, and of the leader's host tier."""
    memory = settings.memory_gb and settings.memory_gb / mesh.per_node
    return replace(settings, memory_gb=memory, hicache_size=settings.hicache_size / len(mesh.crew))


def profile(
    settings: Settings,
    spec: ModelSpec,
    model: Model,
    drafter: Model | None,
    ops: Ops,
    layout: PoolLayout,
    room: Room | None,
    team: Team,
    weight_bytes: int,
) -> int:
    """Runs the largest step beside a pool of one page, and returns the pages that then fit."""
    ops.device.memory()  # What loading took for a while does not count.
    pages = (settings.max_total_tokens or 2**40) // layout.page_size or 1
    limits = limits_for(settings, spec, layout, pages + SAVED * layout.state_pages, room)
    # The seats' recurrent states are counted with the pool.
    limits = replace(limits, seats=1) if layout.state_bytes else limits
    runner_for(spec)(spec, model, ops, layout, 1, limits, drafter, team, only_largest=True)
    gc.collect()
    memory = ops.device.memory()
    assert memory
    memory = replace(memory, peak=memory.peak + team.exchange_bytes(spec, limits.rows))
    freed = model.offload.freed_bytes if model.offload else 0
    return gpu_pool_pages(settings, layout, weight_bytes - freed, memory)
