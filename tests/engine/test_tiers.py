"""Pages from the host tier, from storage and from a peer's lower tiers give the same bits."""

import asyncio
import errno
import shutil
import threading
from dataclasses import replace
from unittest.mock import Mock

import pytest

from baton.config.errors import StartupError
from baton.engine.assembly import assemble
from baton.engine.request import Logprobs, Request, Reuse, Sampling, Source
from baton.storage.files import FileStorage
from tests.rig.engines import (
    computed,
    eventually,
    generate,
    in_loop,
    run,
    series,
    settings_for,
    settle,
    worker,
)
from tests.rig.models import token_ids

PROMPT = token_ids(200, seed=0)
REQUEST = Request(PROMPT, 20, Sampling(temperature=1.0, seed=7), logprobs=Logprobs(top=2))
PLAIN = {"dtype": "bfloat16", "max_total_tokens": 320}
HOST = PLAIN | {"enable_hierarchical_cache": True, "hicache_ratio": 4}


@pytest.fixture(scope="module")
def cold(tiny):
    return run(tiny, [REQUEST], **PLAIN)[0][0]


@pytest.fixture
def stored(tmp_path):
    return HOST | {"hicache_storage_backend": "file", "hicache_storage_dir": str(tmp_path)}


async def crowd_out(member):
    """Leaves nothing of earlier requests in the pool."""
    await asyncio.sleep(0.2)
    await generate(member.engine, Request(token_ids(319, seed=100 + computed(member)), 0))
    await settle(member.engine)


async def store(tiny, flags):
    """Returns the files of the prompt's pages, in order."""
    async with worker("decode", tiny, **flags) as member:
        await generate(member.engine, REQUEST)
        return member.engine.scheduler.paging.hashes([], PROMPT, "")


def hold_back(monkeypatch, owner, method):
    gate, entered, real = threading.Event(), threading.Event(), getattr(owner, method)

    def held(*arguments):
        entered.set()
        gate.wait(60)
        return real(*arguments)

    monkeypatch.setattr(owner, method, held)
    return gate, entered


@pytest.mark.parametrize(
    ("policy", "uses", "host_tokens"),
    [
        ("write_through", 1, 192),
        ("write_back", 1, 192),
        ("write_through_selective", 1, 0),
        ("write_through_selective", 2, 192),
    ],
)
@in_loop
async def test_the_host_tier_serves_what_its_policy_copied(tiny, cold, policy, uses, host_tokens):
    async with worker("decode", tiny, hicache_write_policy=policy, **HOST) as member:
        for _ in range(uses):
            await generate(member.engine, REQUEST)
        await crowd_out(member)
        before, answer = computed(member), await generate(member.engine, REQUEST)
        assert (answer, answer.reuse) == (cold, Reuse(host_tokens=host_tokens))
        assert computed(member) - before == 219 - host_tokens
        assert await member.engine.flush_cache(5)
        assert series(member, "sglang:hicache_host_used_tokens") == 0


@pytest.mark.slow
@in_loop
async def test_the_gpu_path_copies_pages_both_ways(tiny, interpreted):
    flags = HOST | {"kernel_backend": "triton", "max_total_tokens": 48, "dtype": "float16"}
    request = Request(PROMPT[:35], 1, logprobs=Logprobs(top=2))
    async with worker(
        "decode", tiny, max_running_requests=1, chunked_prefill_size=32, **flags
    ) as w:
        first = await generate(w.engine, request)
        await eventually(lambda: len(w.engine.tiers.host.cache.cached) == 2)
        await generate(w.engine, Request(PROMPT[1:41], 0))
        again = await generate(w.engine, request)
        assert (again, again.reuse) == (first, Reuse(host_tokens=32))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["file", "nixl"])
@pytest.mark.parametrize("policy", ["write_through", "write_back"])
@in_loop
async def test_a_chats_answer_is_reused_after_a_restart(tiny, cold, stored, backend, policy):
    flags = stored | {"hicache_storage_backend": backend, "hicache_write_policy": policy}
    await store(tiny, flags)
    turn = replace(REQUEST, prompt=[*PROMPT, *cold.tokens, 1, 2])
    async with worker("decode", tiny, **flags) as member, worker("decode", tiny, **PLAIN) as plain:
        await eventually(lambda: series(member, "baton:kv_stored_tokens") == 208)
        answer = await generate(member.engine, turn)
        assert answer == await generate(plain.engine, turn)
        assert (answer.reuse, computed(member)) == (Reuse(storage_tokens=208), 14 + 19)


@in_loop
async def test_one_prompt_comes_from_all_three_tiers(tiny, cold, stored):
    await store(tiny, stored)
    async with worker("decode", tiny, **stored) as member:
        await generate(member.engine, Request(PROMPT[:97], 0))
        await crowd_out(member)
        await generate(member.engine, Request(PROMPT[:33], 0))
        answer = await generate(member.engine, REQUEST)
        assert (answer, answer.reuse) == (cold, Reuse(32, host_tokens=64, storage_tokens=96))


@in_loop
async def test_a_host_tier_no_larger_than_the_pool_still_passes_a_whole_prompt(
    tiny, cold, stored, monkeypatch
):
    await store(tiny, stored)
    gate, _ = hold_back(monkeypatch, FileStorage, "write_file")  # A write holds part of the tier.
    async with worker("decode", tiny, **stored | {"hicache_ratio": 1}) as member:
        await crowd_out(member)
        await asyncio.sleep(0.2)
        asyncio.get_running_loop().call_later(0.2, gate.set)
        answer = await generate(member.engine, REQUEST)
        assert (answer, answer.reuse) == (cold, Reuse(storage_tokens=192))


@pytest.mark.parametrize("tier", ["host", "storage"])
@in_loop
async def test_a_holder_brings_pages_up_for_a_peer(tiny, cold, stored, tier):
    async with (
        worker("decode", tiny, **stored) as holder,
        worker("decode", tiny, **PLAIN) as decode,
    ):
        await generate(holder.engine, Request(PROMPT[:100], 0))
        await (crowd_out(holder) if tier == "host" else holder.engine.flush_cache(5))
        before, source = computed(holder), Source(holder.address, cached_pages=12)
        answer = await generate(decode.engine, replace(REQUEST, sources=[source]))
        assert (answer, answer.reuse, computed(holder)) == (cold, Reuse(peer_tokens=96), before)
        await settle(holder.engine)


@in_loop
async def test_a_holder_waits_for_its_own_copies_to_make_room_for_peers(tiny, cold, monkeypatch):
    async with (
        worker("decode", tiny, **HOST) as holder,
        worker("decode", tiny, **PLAIN) as first,
        worker("decode", tiny, **PLAIN) as second,
    ):
        await generate(holder.engine, Request(PROMPT[:100], 0))
        await eventually(lambda: len(holder.engine.tiers.host.cache.cached) == 6)
        gate, _ = hold_back(monkeypatch, holder.fills.transport._arena, "copy_out")
        await crowd_out(holder)
        monkeypatch.setattr(holder.engine, "submit", loads := Mock(wraps=holder.engine.submit))
        request = replace(REQUEST, sources=[Source(holder.address, cached_pages=6)])
        answers = asyncio.gather(*(generate(peer.engine, request) for peer in (first, second)))
        await eventually(lambda: series(holder, "baton:fills_being_served") == 2)
        await eventually(lambda: holder.engine.scheduler.awaits_copies)
        gate.set()
        assert [(a, a.reuse) for a in await answers] == [(cold, Reuse(peer_tokens=96))] * 2
        assert (loads.call_count, series(holder, "baton:peer_loads_refused_total")) == (1, 0)


@in_loop
async def test_prefill_computes_only_what_a_third_worker_lacks(tiny, cold):
    async with (
        worker("decode", tiny, **PLAIN) as holder,
        worker("prefill", tiny, **PLAIN) as prefill,
        worker("decode", tiny, **PLAIN) as decode,
    ):
        await generate(holder.engine, Request(PROMPT[:100], 0))
        sources = [Source(holder.address, cached_pages=12), Source(prefill.address)]
        answer = await generate(decode.engine, replace(REQUEST, sources=sources))
        assert (answer, answer.reuse, computed(prefill)) == (cold, Reuse(peer_tokens=96), 96)


DAMAGE = {
    "torn": lambda record, other: record[:-1],
    "corrupt": lambda record, other: record[:-1] + bytes([record[-1] ^ 1]),
    "foreign": lambda record, other: other,
    "newer": lambda record, other: record[:8] + b"\2" + record[9:80],
}


@pytest.mark.parametrize("fault", DAMAGE)
@in_loop
async def test_a_bad_file_is_a_miss_and_a_log_line(tiny, cold, stored, tmp_path, caplog, fault):
    hashes = await store(tiny, stored)
    path, other = (next(tmp_path.rglob(f"{hashes[n].hex()}.kv")) for n in (5, 6))
    sound, damaged = path.read_bytes(), DAMAGE[fault](path.read_bytes(), other.read_bytes())
    path.write_bytes(damaged)
    async with worker("decode", tiny, **stored) as member:
        answer = await generate(member.engine, REQUEST)
        assert (answer, answer.reuse) == (cold, Reuse(storage_tokens=80))
        assert series(member, "baton:storage_faults_total", fault=fault) == 1
    assert f"{hashes[5].hex()} is {fault}" in caplog.text
    assert path.read_bytes() == (damaged if fault == "newer" else sound)


@in_loop
async def test_storage_is_passed_over_by_whoever_is_told_to(tiny, cold, stored):
    await store(tiny, stored)
    async with (
        worker("prefill", tiny, **stored) as prefill,
        worker("decode", tiny, **stored) as decode,
    ):
        sources = [Source(prefill.address, 0, pages, skip_storage=True) for pages in (12, None)]
        answer = await generate(decode.engine, replace(REQUEST, sources=sources, skip_storage=True))
        assert (answer, answer.reuse, computed(prefill)) == (cold, Reuse(), 192)


@in_loop
async def test_another_model_shares_the_folder_and_no_page(tiny, stored):
    await store(tiny, stored)
    async with worker("decode", tiny, **stored | {"dtype": "float32"}) as member:
        assert (await generate(member.engine, REQUEST)).reuse == Reuse()


@in_loop
async def test_a_full_disk_stops_write_back_until_it_has_room(
    tiny, cold, stored, tmp_path, monkeypatch, caplog
):
    def write_file(self, file, record):
        file.write(record[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    await store(tiny, stored)
    monkeypatch.setattr("baton.engine.tiers.stored.PAUSE_SECONDS", 0.05)
    async with worker("decode", tiny, **stored) as member:
        with monkeypatch.context() as full:
            full.setattr(FileStorage, "write_file", write_file)
            await crowd_out(member)
            await eventually(
                lambda: series(member, "baton:storage_faults_total", fault="unwritable") > 1
            )
            answer = await generate(member.engine, REQUEST)
            assert (answer, answer.reuse) == (cold, Reuse(storage_tokens=192))
            assert len(list(tmp_path.rglob("*.kv"))) == 13
        await eventually(lambda: len(list(tmp_path.rglob("*.kv"))) == 13 + 19)
    assert caplog.text.count("No space left") == 1
    assert not list(tmp_path.rglob("*.draft"))


@in_loop
async def test_storage_at_its_cap_keeps_a_prefix_in_use_and_evicts_leaves_first(
    tiny, stored, tmp_path, monkeypatch
):
    monkeypatch.setattr("baton.engine.tiers.stored.TOUCH_SECONDS", 0)
    flags = stored | {"hicache_storage_gb": 20 * 3200 / 1e9}
    async with worker("decode", tiny, **flags) as member:
        for seed in range(1, 12):
            await generate(member.engine, Request(PROMPT[:64] + token_ids(65, seed), 0))
            await member.before_stop()
    assert 12 < len(list(tmp_path.rglob("*.kv"))) <= 20
    async with worker("decode", tiny, **flags) as member:
        assert (await generate(member.engine, REQUEST)).reuse == Reuse(storage_tokens=64)


@pytest.mark.parametrize("policy", ["best_effort", "timeout", "wait_complete"])
@in_loop
async def test_a_stalled_read_holds_up_no_step_and_a_request_only_as_its_policy_says(
    tiny, cold, stored, monkeypatch, policy
):
    await store(tiny, stored)
    gate, entered = hold_back(monkeypatch, FileStorage, "read_file")
    timeouts = {"prefetch_timeout_base": 0.2, "prefetch_timeout_per_ki_token": 0}
    flags = {
        "hicache_storage_prefetch_policy": policy,
        "hicache_storage_backend_extra_config": timeouts,
    }
    flags |= {"schedule_policy": "lpm", "chunked_prefill_size": 32}
    async with worker("decode", tiny, **stored | flags) as member:
        await eventually(lambda: series(member, "baton:kv_stored_tokens"))
        waiting = asyncio.create_task(generate(member.engine, REQUEST))
        await eventually(entered.is_set)
        assert len((await generate(member.engine, Request([1, 2], 30))).tokens) == 30
        waits = policy == "wait_complete"
        await asyncio.wait([waiting], timeout=1 if waits else 20)
        assert waiting.done() != waits
        gate.set()
        assert (await waiting, (await waiting).reuse) == (cold, Reuse(storage_tokens=192 * waits))
        assert series(member, "baton:storage_timeouts_total") == (not waits)
        await settle(member.engine)


@in_loop
async def test_a_waiting_jobs_pages_are_read_ahead(tiny, cold, stored):
    await store(tiny, stored)
    flags = {"hicache_storage_prefetch_policy": "best_effort", "max_running_requests": 1}
    async with worker("decode", tiny, **stored | flags) as member:
        seat = member.engine.submit(Request([1], 0, pages_only=True))
        waiting = asyncio.create_task(generate(member.engine, REQUEST))
        await eventually(lambda: series(member, "sglang:hicache_host_used_tokens") == 192)
        member.engine.abort(seat)
        assert (await waiting, (await waiting).reuse) == (cold, Reuse(storage_tokens=192))


@in_loop
async def test_a_stalled_copy_down_holds_up_nothing_and_its_late_bytes_are_dropped(
    tiny, cold, monkeypatch
):
    async with worker("decode", tiny, **HOST) as member:
        gate, entered = hold_back(monkeypatch, member.fills.transport._arena, "copy_out")
        await generate(member.engine, REQUEST)
        assert len((await generate(member.engine, Request([1], 318))).tokens) == 318
        assert entered.is_set()
        gate.set()
        await eventually(lambda: series(member, "baton:pages_not_copied_total", tier="host") == 13)
        answer = await generate(member.engine, REQUEST)
        assert (answer, answer.reuse) == (cold, Reuse())


@in_loop
async def test_a_new_job_lets_the_pages_that_it_evicts_be_copied_first(tiny, cold, monkeypatch):
    async with worker("decode", tiny, **HOST) as member:
        gate, _ = hold_back(monkeypatch, member.fills.transport._arena, "copy_out")
        await generate(member.engine, REQUEST)
        asyncio.get_running_loop().call_later(0.5, gate.set)
        await crowd_out(member)
        answer = await generate(member.engine, REQUEST)
        assert (answer, answer.reuse) == (cold, Reuse(host_tokens=192))


@in_loop
async def test_a_late_load_for_an_aborted_job_spoils_no_other(tiny, cold, monkeypatch):
    other = replace(REQUEST, prompt=token_ids(90, seed=9))
    async with worker("decode", tiny, **HOST) as member, worker("decode", tiny, **PLAIN) as plain:
        await generate(member.engine, REQUEST)
        await crowd_out(member)
        gate, entered = hold_back(monkeypatch, member.fills.transport._arena, "copy_in")
        job = member.engine.submit(REQUEST)
        await eventually(entered.is_set)
        member.engine.abort(job)
        expected = await generate(plain.engine, other)
        assert await generate(member.engine, other) == expected
        gate.set()
        await settle(member.engine)
        again = await generate(member.engine, other)
        assert (again, again.reuse) == (expected, Reuse(device_tokens=80))


@pytest.mark.parametrize("loss", ["cleared", "deleted"])
@in_loop
async def test_a_prefix_that_storage_has_lost_is_stored_again_at_its_next_use(
    tiny, stored, tmp_path, loss
):
    async with worker("decode", tiny, **stored) as member:
        await generate(member.engine, Request(PROMPT[:65], 0))
        await member.before_stop()
        await (
            member.engine.tiers.storage.clear()
            if loss == "cleared"
            else asyncio.to_thread(shutil.rmtree, tmp_path)
        )
        await generate(member.engine, REQUEST)
    async with worker("decode", tiny, **stored) as member:
        assert (await generate(member.engine, REQUEST)).reuse == Reuse(storage_tokens=192)


@in_loop
async def test_a_flush_that_gives_up_on_storage_leaks_no_page(tiny, stored, monkeypatch):
    monkeypatch.setattr("baton.engine.tiers.lower.DRAIN_SECONDS", 0.1)
    gate, entered = hold_back(monkeypatch, FileStorage, "write_file")
    async with worker("decode", tiny, hicache_write_policy="write_back", **stored) as member:
        await generate(member.engine, REQUEST)
        assert await member.engine.flush_cache(5)
        await eventually(entered.is_set)
        gate.set()
        host = member.engine.tiers.host.cache
        await eventually(lambda: host.available == host.capacity)


@in_loop
async def test_a_job_whose_second_fill_follows_its_first_at_once_can_be_aborted(
    tiny, cold, monkeypatch
):
    async def spoil(job, source):
        member.engine.wake()  # So the loop runs before the first fill's task is seen to be done.
        return False

    async with worker("decode", tiny, **HOST) as member:
        await generate(member.engine, REQUEST)
        await crowd_out(member)
        tiers, member.engine.ask = member.engine.tiers, spoil
        gate, entered = hold_back(monkeypatch, member.fills.transport._arena, "copy_in")

        async def load(job, tier, real=tiers.load):
            await (real(job, tier) if job.admissions == 2 else asyncio.sleep(0))

        tiers.load = load
        job = member.engine.submit(replace(REQUEST, sources=[Source("peer", cached_pages=9)]))
        await eventually(entered.is_set)
        member.engine.abort(job)
        gate.set()
        await settle(member.engine)
        assert await generate(member.engine, REQUEST) == cold


@in_loop
async def test_only_a_pin_that_is_in_the_way_is_broken(tiny):
    async with worker("decode", tiny, max_pinned_fraction=0.5, **PLAIN) as member:
        for tokens, seconds in (PROMPT[:64], 60), (token_ids(64, seed=3), 600):
            job = member.engine.submit(Request(tokens, 0, pages_only=True))
            await eventually(lambda job=job: job.computed == 64)
            member.pins.pin(job, seconds)
            member.engine.abort(job)
        await generate(member.engine, Request(PROMPT + PROMPT[:100], 1))
        assert (member.pins.broken, len(member.pins.pages)) == (1, 4)


PLUGIN = """
class Memory:
    id, records = "memory", {}
    def __init__(self, config):
        assert config.options == {"colour": "blue"}
    def keys(self):
        return list(self.records)
    def touch(self, key):
        return key in self.records
    def read(self, key, into):
        into[:] = self.records[key]
        return len(into)
    def write(self, key, record):
        self.records[key] = bytes(record)
        return ()
    def delete(self, key):
        del self.records[key]
"""


@in_loop
async def test_another_package_supplies_a_back_end(tiny, cold, tmp_path, monkeypatch):
    (tmp_path / "pages_in_memory.py").write_text(PLUGIN)
    (about := tmp_path / "pages_in_memory-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: pages-in-memory\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[baton.storage]\nmemory = pages_in_memory:Memory\n")
    monkeypatch.syspath_prepend(tmp_path)
    flags = HOST | {"hicache_storage_backend": "memory"}
    flags["hicache_storage_backend_extra_config"] = {"colour": "blue", "prefetch_timeout_base": 9}
    await store(tiny, flags)
    async with worker("decode", tiny, **flags) as member:
        answer = await generate(member.engine, REQUEST)
        assert (answer, answer.reuse) == (cold, Reuse(storage_tokens=192))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"enable_hierarchical_cache": False}, "needs --enable-hierarchical-cache"),
        (
            {"hicache_storage_backend": None},
            "--hicache-storage-dir needs --hicache-storage-backend",
        ),
        ({"hicache_storage_backend": "mooncake"}, "one of file, nixl, not 'mooncake'"),
        ({"hicache_storage_dir": f"{__file__}/pages"}, "Not a directory"),
        ({"hicache_storage_gb": 1e-6}, "less than two pages"),
        ({"hicache_storage_backend_extra_config": {"typo": 1}}, "no option 'typo'"),
        ({"hicache_storage_backend_extra_config": {"prefetch_timeout_base": -1}}, "timeout_base"),
        ({"hicache_size": 1e-6}, "less than the pool's"),
        ({"hicache_size": 1e6}, "not enough memory"),
        ({"disable_radix_cache": True}, "--disable-radix-cache"),
    ],
)
def test_flags_that_cannot_work_stop_the_start(tiny, stored, flags, words):
    with pytest.raises(StartupError, match=words):
        assemble(settings_for(tiny, **stored | flags))


def test_on_a_cpu_the_pool_and_the_host_tier_share_one_budget(tiny):
    flags = {"max_total_tokens": None, "memory_gb": 0.41}
    alone = assemble(settings_for(tiny, **flags)).engine.scheduler.paging.cache.capacity
    engine = assemble(settings_for(tiny, enable_hierarchical_cache=True, **flags)).engine
    pool, host = engine.scheduler.paging.cache.capacity, engine.tiers.host.cache.capacity
    assert (pool, host) == (alone // 3, alone // 3 * 2)


@in_loop
async def test_a_salt_separates_tenants_in_every_tier(tiny, stored):
    async def reuse(member, salt, **fields):
        return (await generate(member.engine, replace(REQUEST, cache_salt=salt, **fields))).reuse

    async with worker("decode", tiny, **stored) as member:
        await reuse(member, "ours")
        assert await reuse(member, "ours") == Reuse(device_tokens=192)
        assert await reuse(member, "theirs 1") == Reuse()
        await crowd_out(member)
        assert await reuse(member, "theirs 2") == Reuse()
        await crowd_out(member)
        assert await reuse(member, "ours") == Reuse(host_tokens=192)
        async with worker("decode", tiny, **PLAIN) as peer:
            sources = [Source(member.address, cached_pages=12)]
            assert await reuse(peer, "ours", sources=sources) == Reuse(peer_tokens=192)
            assert await reuse(peer, "", sources=sources) == Reuse()
    async with worker("decode", tiny, **stored) as member:
        assert await reuse(member, "") == Reuse()
        assert await reuse(member, "ours") == Reuse(storage_tokens=192)
