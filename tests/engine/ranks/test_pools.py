"""Pages pass between workers of different layouts, and through their tiers."""

import asyncio
from dataclasses import replace

import pytest

from baton.engine.request import Reuse, Source
from tests.rig import heads, models
from tests.rig.engines import computed, eventually, generate, in_loop, run, series, settle, worker
from tests.rig.families import NATIVE
from tests.rig.ranks import assert_close, layout, save_kind, scored

slow = pytest.mark.slow
REQUEST = scored(200, 1, 12)
FLAGS = {"chunked_prefill_size": 64, "mamba_track_interval": 64}


async def hand_off(model, sends, takes, way="nixl", **flags):
    (plain,), _ = await asyncio.to_thread(run, model, [REQUEST], **FLAGS | flags)
    flags = FLAGS | flags | {"kv_transport": way}
    async with (
        worker("prefill", model, **layout(sends) | flags) as prefill,
        worker("decode", model, **layout(takes) | flags) as decode,
    ):
        answer = await generate(decode.engine, replace(REQUEST, sources=[Source(prefill.address)]))
        assert_close([answer], [plain], 1e-3)
        assert series(decode, "baton:kv_received_pages_total", transport=way) == 12
        assert computed(prefill) == 192 and computed(decode) < 64
        await settle(prefill.engine)


@pytest.mark.parametrize(
    ("kind", "sends", "takes"),
    [
        pytest.param(kind, *pair, marks=[slow] * ((kind, *pair) != ("dense", "tp 2", "")))
        for kind in ("dense", "experts", "latent")
        for pair in (("tp 2", ""), ("", "tp 2"))
    ]
    + [pytest.param("dense", "tp 4", "pp 2", marks=slow)],
)
@in_loop
async def test_a_hand_off_matches_one_process(kind, sends, takes, tmp_path):
    await hand_off(save_kind(tmp_path, kind), sends, takes)


@slow
@pytest.mark.parametrize(
    ("name", "sends", "takes", "way"),
    [
        ("gemma3", "pp 2", "tp 2", "nixl"),
        ("qwen3-next", "tp 2", "pp 3", "nixl"),
        ("granite-4-h", "pp 3", "tp 2", "grpc"),
    ],
)
@in_loop
async def test_so_do_windows_and_recurrent_states(name, sends, takes, way, tmp_path):
    model_type, changes = NATIVE[name]
    await hand_off(models.save_random(tmp_path, model_type, **changes), sends, takes, way)


@slow
@in_loop
async def test_and_a_drafters_kv(tiny, tmp_path):
    await hand_off(tiny, "tp 2", "pp 2", **heads.Eagle(tiny).save(tmp_path))


@slow
@in_loop
async def test_a_group_stores_pages_that_any_layout_can_read(tmp_path):
    model = save_kind(tmp_path / "model", "dense")
    flags = FLAGS | {"max_total_tokens": 256, "enable_hierarchical_cache": True}
    flags |= {"hicache_storage_backend": "file", "hicache_storage_dir": str(tmp_path / "pages")}
    flags |= {"hicache_storage_prefetch_policy": "wait_complete"}
    async with worker("decode", model, **flags | layout("tp 2 pp 2")) as group:
        cold = await generate(group.engine, REQUEST)
        await eventually(lambda: len(group.engine.tiers.host.cache.cached) >= 12)
        await generate(group.engine, scored(250, 9, 1))
        again = await generate(group.engine, REQUEST)
        assert (again, again.reuse) == (cold, Reuse(host_tokens=192))
    async with worker("decode", model, **flags) as alone:
        stored = await generate(alone.engine, REQUEST)
        assert stored.reuse == Reuse(storage_tokens=192)
        assert_close([stored], [cold])
