"""Builds an engine from the flags. Nothing that this imports needs gRPC, protobuf or Redis."""

import contextlib
import logging
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from baton.cache.hashing import PageFormat, PageHasher
from baton.cache.radix import RadixCache
from baton.config.devices import choose_device
from baton.config.host import usable_cores
from baton.config.mesh import check_parallel_flags, for_role
from baton.config.settings import Role, Settings
from baton.config.speculation_flags import WITHOUT_KV, SpeculationFlags
from baton.engine.adapters import Adapters
from baton.engine.live.weights import LiveWeights
from baton.engine.loop import Engine
from baton.engine.media import Embedder
from baton.engine.paging import Paging
from baton.engine.part import (
    PLAIN,
    Part,
    Progress,
    Start,
    load_part,
    part_for,
    pool_tokens,
    retention_for,
    routed_values,
)
from baton.engine.queue import Order
from baton.engine.scheduler import Scheduler
from baton.engine.team import SOLO, Team
from baton.engine.turns import Turns
from baton.kernels.ops import Ops
from baton.models.adapters.slots import Slots
from baton.models.spec import ModelInfo, ModelSpec
from baton.transfer.arena import Arena

if TYPE_CHECKING:
    from baton.models.vision.towers import Tower

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineInfo:
    """Fields of WorkerInfo in protos/member.proto."""

    page_format: PageFormat
    model: ModelInfo
    pool_tokens: int
    pool_bytes: int
    weight_bytes: int
    max_running_requests: int
    chunked_prefill_size: int
    numerics: str
    device: str
    caches_prefixes: bool
    drops_pages: bool
    only_windows: bool
    quantization: str
    speculation: str
    adapter_slots: int
    adapter_fit: str
    routed_values: int


@dataclass(frozen=True)
class Assembly:
    engine: Engine
    arena: Arena
    info: EngineInfo
    turns: Turns | None
    weights: LiveWeights
    slots: Slots | None
    adapters: Adapters | None
    team: Team


def embedder_for(settings: Settings, spec: ModelSpec, ops: Ops, tower: "Tower | None") -> Embedder:
    def enter() -> None:
        ops.device.enter()
        torch.set_num_threads(settings.threads or usable_cores())

    return Embedder(tower, spec.architecture.width, enter)


def assemble(
    settings: Settings,
    progress: Progress = lambda stage: None,
    start: Start = PLAIN,
    team: Team | None = None,
) -> Assembly:
    """Without a team, it starts the other ranks that a decode worker would."""
    with contextlib.ExitStack() as on_failure:
        if not team:
            team, settings = team_for("decode", settings)
            on_failure.callback(team.close)
        with team.starting():
            built = engine_on(load_part(settings, progress, team.begin(start), team), start, team)
        on_failure.pop_all()
    return built


def team_for(role: Role, settings: Settings) -> tuple[Team, Settings]:
    """Meets the other ranks, if there are any. Returns this one's own settings too."""
    if role == "prefill" and settings.speculative_algorithm in WITHOUT_KV:
        settings = replace(settings, **vars(SpeculationFlags()))
    if (mesh := check_parallel_flags(settings, role)).size == 1:
        return SOLO, for_role(settings, role)
    from baton.engine.ranks.group import Group  # It needs gRPC and msgspec.

    group = Group(role, choose_device(for_role(settings, role)), mesh)
    return group, group.settings


def build(settings: Settings, spec: ModelSpec, progress: Progress) -> Assembly:
    return engine_on(part_for(settings, spec, progress, PLAIN, SOLO), PLAIN, SOLO)


def engine_on(part: Part, start: Start, team: Team) -> Assembly:
    settings, spec, layout, limits = part.settings, part.spec, part.layout, part.limits
    if layout.state_blocks and limits.seats < (settings.max_running_requests or 0):
        log.info(
            "%d requests can run at once, as each needs room for its recurrent state; memory, "
            "--max-total-tokens and --max-mamba-cache-size bound that",
            limits.seats,
        )
    retention, info = retention_for(settings, spec, layout), describe(part, start, team)
    cache = RadixCache(part.pages * len(layout.groups), settings.radix_eviction_policy)
    hasher = PageHasher(info.page_format)
    paging = Paging(cache, hasher, info.caches_prefixes, retention, info.pool_tokens)
    turns = Turns(settings.turn_file) if settings.turn_file else None
    run_step = turns.take()(part.runner.run) if turns else part.runner.run
    scheduler = Scheduler(paging, limits, time.monotonic, Order.of(settings))
    engine = Engine(scheduler, run_step, spec.info.vocab_size)
    embedder = embedder_for(settings, spec, part.ops, part.tower)
    engine.embedder, embedder.on_progress = embedder, engine.wake
    engine.flushers.append(embedder.flush)
    arena = team.lead(engine, part)
    if settings.enable_hierarchical_cache:
        from baton.engine.tiers.assembly import add_tiers  # It needs xxhash and msgspec.

        # Each of a group's workers on this machine has a host tier.
        here = sum(team.mesh.at(rank).node == team.mesh.node for rank in team.mesh.leaders)
        sharing = replace(settings, local_workers=settings.local_workers * here)
        add_tiers(engine, arena, layout, hasher.fingerprint, sharing)
    adapters = Adapters(engine, part.shelf) if part.shelf else None
    return Assembly(engine, arena, info, turns, part.weights, part.runner.slots, adapters, team)


def describe(part: Part, start: Start, team: Team) -> EngineInfo:
    settings, spec, layout, limits = part.settings, part.spec, part.layout, part.limits
    retention, room, ops = retention_for(settings, spec, layout), limits.adapters, part.ops
    configs = [each.config_digest[:32] for each in spec.with_kv]
    weights = [each[:32] for each in part.digests[: len(configs)]]
    origin = start.origin.partition("+")[0] or weights[0]
    weights = [origin if each == weights[0] else each for each in weights]
    digests = "+".join(weights), "+".join(configs)
    return EngineInfo(
        page_format=PageFormat(*digests, spec.page_dtype, layout.page_size, ops.page_layout),
        model=spec.info,
        pool_tokens=pool_tokens(settings, spec, layout, part.pages),
        pool_bytes=part.pages * layout.page_bytes,
        weight_bytes=spec.resident_bytes,
        max_running_requests=limits.seats,
        chunked_prefill_size=limits.step_tokens if limits.chunked else -1,
        numerics=ops.numerics + team.mesh.tag,
        device=ops.device.name,
        caches_prefixes=not settings.disable_radix_cache,
        drops_pages=not retention.keeps_all,
        only_windows=all(retention.windows),
        quantization=spec.quantization,
        speculation=settings.speculative_algorithm.upper() if settings.most_drafts else "",
        adapter_slots=room.slots if room else 0,
        adapter_fit=room.fit if room else "",
        routed_values=routed_values(settings, spec),
    )
