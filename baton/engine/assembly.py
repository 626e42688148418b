"""Builds an engine from the flags."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from baton.cache.hashing import PageHasher
from baton.cache.layout import PoolLayout
from baton.cache.radix import RadixCache
from baton.config.errors import StartupError
from baton.config.host import confine, cpus_of_node, usable_cores
from baton.config.settings import Settings
from baton.engine.loop import Engine
from baton.engine.memory import pool_pages
from baton.engine.paging import Paging
from baton.engine.plan import Limits
from baton.engine.runner import Runner
from baton.engine.scheduler import Scheduler
from baton.engine.turns import Turns
from baton.kernels.backends import choose_ops
from baton.kernels.buffers import PAGE_LAYOUT
from baton.models.spec import ModelSpec, read_spec
from baton.models.weight_cache import WeightCache
from baton.models.weights import load_weights
from baton.protos.member_pb2 import PageFormat, WorkerInfo


@dataclass(frozen=True)
class Assembly:
    engine: Engine
    arena: np.ndarray
    info: WorkerInfo
    turns: Turns | None


def pool_layout(spec: ModelSpec, page_size: int) -> PoolLayout:
    """Every layer of today's families keeps all its KV, so they form one group."""
    model = spec.architecture
    groups = (tuple(range(model.layers)),)
    return PoolLayout(groups, model.kv_heads, model.head_dim, page_size, spec.dtype.itemsize)


def keep_to_node(settings: Settings) -> None:
    if len(settings.numa_node) > 1:
        raise StartupError("--numa-node: a lone worker takes one node")
    if settings.numa_node:
        confine(cpus_of_node(settings.numa_node[0]))


def assemble(settings: Settings, progress: Callable[[str], None] = lambda stage: None) -> Assembly:
    keep_to_node(settings)
    spec, weight_cache = read_spec(settings), WeightCache(settings)
    layout = pool_layout(spec, settings.page_size)
    shared = weight_cache.has_room(spec.weight_bytes)
    pages = pool_pages(settings, layout, spec.weight_bytes, shared)
    threads = settings.threads or usable_cores()
    ops = choose_ops(settings.kernel_backend, settings.cpu_variant, threads)
    weights = load_weights(spec, ops, weight_cache, progress)

    chunk, most = settings.chunked_prefill_size, settings.max_prefill_tokens
    limits = Limits(
        seats=min(settings.max_running_requests, pages),
        step_tokens=min(chunk, most) if chunk > 0 else most,
        chunked=chunk > 0,
        max_length=min(spec.info.context_length, pages * layout.page_size),
    )
    page_format = PageFormat(
        weights=weights.digest[:32],
        config=spec.config_digest[:32],
        dtype=str(spec.dtype).removeprefix("torch."),
        page_size=layout.page_size,
        layout=PAGE_LAYOUT,
    )
    info = WorkerInfo(
        page_format=page_format,
        model=spec.info,
        pool_tokens=pages * layout.page_size,
        pool_bytes=pages * layout.page_bytes,
        weight_bytes=spec.weight_bytes,
        max_running_requests=limits.seats,
        numerics=ops.numerics,
        caches_prefixes=not settings.disable_radix_cache,
    )
    cache = RadixCache(pages, len(layout.groups))
    paging = Paging(cache, PageHasher(page_format), info.caches_prefixes)
    runner = Runner(spec, weights, ops, layout, pages, limits)
    turns = Turns(settings.turn_file) if settings.turn_file else None
    run_step = turns.take()(runner.run) if turns else runner.run
    engine = Engine(Scheduler(paging, limits, time.monotonic), run_step, spec.info.vocab_size)
    return Assembly(engine, runner.arena, info, turns)
