"""Updated weights give a fresh worker's bits, for every kind of model and at every point."""

import asyncio
import contextlib
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoModel, AutoModelForCausalLM

from baton.cluster.state import State
from baton.config.errors import StartupError
from baton.engine.request import Logprobs, Request, Sampling
from baton.services.router.errors import RequestError
from baton.services.router.live import halts, weights
from baton.services.router.native import vectors
from baton.services.router.pooling import Inputs
from baton.transfer.arena import Arena
from tests.rig import models, pictures, poolers
from tests.rig.adapters import save_adapter
from tests.rig.engines import eventually, generate, in_loop, running_engine, series, worker
from tests.rig.families import BORROWED, NATIVE
from tests.rig.routers import everything, request, router_of
from tests.rig.servers import free_port

REQUEST = Request(models.token_ids(50, 0), 6, Sampling(temperature=1), logprobs=Logprobs(top=2))
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return models.save_random(tmp_path_factory.mktemp("other"), "llama", seed=1)


@contextlib.asynccontextmanager
async def cluster(model, state, roles=("decode",), **flags):
    async with contextlib.AsyncExitStack() as stack:
        members = [
            await stack.enter_async_context(
                worker(role, model, role == "decode", state_dir=str(state), **flags)
            )
            for role in roles
        ]
        yield await stack.enter_async_context(router_for(state, *members)), *members


def router_for(state, *members):
    return router_of(*members, state_dir=str(state), skip_tokenizer_init=True, handoff="always")


async def fresh(model, asked=REQUEST, **flags):
    async with running_engine(model, **flags) as engine:
        return await generate(engine, asked)


def update(router, model, **options):
    return weights.from_disk(router, weights.FromDisk(model_path=str(model), **options))


async def push(router, tensors, **options):
    with router.changes.incoming(".safetensors") as path:
        safetensors.torch.save_file({name: each.clone() for name, each in tensors.items()}, path)
        await weights.from_file(router, weights.FromTensors(**options), path)


def tensors_of(model):
    return safetensors.torch.load_file(Path(model) / "model.safetensors")


async def tokens_of(router, new=8):
    chunks, *_ = await everything(router, request(REQUEST.prompt, GREEDY | {"max_new_tokens": new}))
    return [token for chunk in chunks for token in chunk.token_ids]


KINDS = {
    "gemma3": {},
    "deepseek-v3": {"quantization": "int4", "kv_cache_dtype": "fp8_e4m3"},
    "qwen3-next": {"weight_cache_gb": 0},
    "gpt-oss": {"kernel_backend": "reference"},
    "llama biased": {"speculative_algorithm": "self", "disable_adaptive_speculation": True},
    "starcoder2": {},
    "qwen2": {
        "kernel_backend": "triton",
        "max_total_tokens": 96,
        "chunked_prefill_size": 64,
        "max_running_requests": 1,
    },
}
QUICK = "gemma3", "deepseek-v3"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in KINDS]
)
@in_loop
async def test_after_an_update_or_a_release_a_worker_gives_a_fresh_ones_bits(name, tmp_path):
    (model_type, sizes), flags = (NATIVE | BORROWED)[name], KINDS[name]
    first, second = (
        models.save_random(tmp_path / str(n), model_type, seed=n, **sizes) for n in (0, 1)
    )
    expected = await fresh(second, **flags)
    async with cluster(first, tmp_path / "state", **flags) as (router, member):
        assert await generate(member.engine, REQUEST) != expected
        await update(router, second)
        assert (got := await generate(member.engine, REQUEST)) == expected
        assert got.reuse.cached_tokens == 0
        await halts.release(router, halts.Parts())
        await halts.resume(router, halts.Parts())
        assert await generate(member.engine, REQUEST) == expected
        if "speculative_algorithm" in flags:  # A drafter on the old weights would agree by chance.
            counts = member.engine.scheduler.counts
            assert counts.accepted_tokens > counts.drafted_tokens / 3


@in_loop
async def test_a_vision_tower_is_updated_too(tmp_path):
    first = pictures.save_seeing(tmp_path / "0", "gemma3")
    changed = {n: t * 1.5 if "vision_tower" in n else t for n, t in tensors_of(first).items()}
    second = shutil.copytree(first, tmp_path / "1")
    safetensors.torch.save_file(changed, second / "model.safetensors")
    seen = pictures.seen(first, [pictures.picture(1, 30, 20)])
    asked = Request(seen.ids, 3, logprobs=Logprobs(), media=seen.media)
    async with cluster(first, tmp_path / "state") as (router, member):
        before = await generate(member.engine, asked)
        await push(router, {n: t for n, t in changed.items() if "vision_tower" in n})
        assert before != await generate(member.engine, asked) == await fresh(second, asked)


@in_loop
async def test_an_embedder_names_the_version_of_each_vector(tmp_path):
    folders = [tmp_path / "0", tmp_path / "1"]
    poolers.save_pooler(folders[0], "bert")
    poolers.add_modules(folders[0], {"pooling_mode_mean_tokens": True})
    shutil.copytree(*folders)
    safetensors.torch.save_file(
        {n: t / 2 for n, t in tensors_of(folders[0]).items()}, folders[1] / "model.safetensors"
    )
    inputs = Inputs("a", (), "input_ids", [[1, 2, 3]])
    async with cluster(folders[1], tmp_path / "fresh") as (router, _):
        expected = await router.pooling.pool(inputs)
    async with cluster(folders[0], tmp_path / "state", ("prefill", "decode")) as (router, *_):
        await update(router, folders[1], weight_version="2")
        got = await router.pooling.pool(inputs)
    assert np.array_equal(got.vectors, expected.vectors)
    assert (expected.weight_versions, got.weight_versions) == (["default"], ["2"])


@pytest.mark.parametrize("tied", [False, True])
@in_loop
async def test_tensors_may_come_in_parts_and_a_paused_worker_loads_them_once(tmp_path, tied):
    first, second = (
        models.save_random(tmp_path / str(n), "llama", seed=n, tie_word_embeddings=tied)
        for n in (0, 1)
    )
    tensors = list(AutoModelForCausalLM.from_pretrained(second).state_dict().items())
    with mock.patch("baton.models.staging.SHARD_BYTES", 50_000):
        async with cluster(first, state := tmp_path / "state") as (router, member):
            await halts.pause(router, halts.Pause())
            for start in range(0, len(tensors), 5):
                await push(router, dict(tensors[start : start + 5]))
            await halts.go_on(router)
            assert await generate(member.engine, REQUEST) == await fresh(second)
            assert series(member, "baton:weight_updates_total") == 1
            [checkpoint] = (state / "checkpoints-1").iterdir()
            before = {file.stat().st_ino for file in checkpoint.glob("*.safetensors")}
            await push(router, {"model.norm.weight": torch.ones(72)})
            [checkpoint] = (state / "checkpoints-1").iterdir()
            assert (
                len({file.stat().st_ino for file in checkpoint.glob("*.safetensors")} - before)
                == 1
                < len(before)
            )


@in_loop
async def test_random_weights_and_other_names_need_all_tensors_in_one_call(tmp_path):
    model_type, sizes = NATIVE["mixtral"]
    model = models.save_random(tmp_path / "model", model_type, **sizes)
    tensors = AutoModelForCausalLM.from_pretrained(model).state_dict()
    assert tensors.keys() != tensors_of(model).keys()
    async with cluster(model, tmp_path / "state", load_format="dummy") as (router, member):
        with pytest.raises(RequestError, match="weights are random; send all"):
            await push(router, {"model.norm.weight": torch.ones(72)})
        await push(router, tensors)
        assert await generate(member.engine, REQUEST) == await fresh(model)


def spoiled(model, folder, change):
    shutil.copytree(model, folder)
    change(tensors := tensors_of(model))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


@in_loop
async def test_a_bad_update_names_its_fault_and_leaves_the_old_weights_serving(
    tiny, other, tmp_path
):
    up = "model.layers.1.mlp.up_proj.weight"
    torn = spoiled(other, tmp_path / "torn", lambda tensors: None)
    (torn / "model.safetensors").write_bytes((torn / "model.safetensors").read_bytes()[:9000])
    folders = {
        "cannot read": torn,
        "lacks layers.1.mlp.up_proj": spoiled(other, tmp_path / "lacks", lambda t: t.pop(up)),
        "holds NaN": spoiled(other, tmp_path / "nan", lambda t: t[up].fill_(torch.nan)),
        "the config needs": spoiled(other, tmp_path / "cut", lambda t: t.update({up: t[up][1:]})),
        "differ in layers": models.save_random(tmp_path / "deep", "llama", num_hidden_layers=3),
        "neither a folder nor": tmp_path / "absent",
    }
    parts = {
        "no tensor lm_hat.weight": {"lm_hat.weight": torch.ones(1)},
        r"but the model's is \[100, 72\]": {up: torch.ones(72, 100)},
        "of torch.int8": {up: torch.ones(100, 72, dtype=torch.int8)},
        "infinity": {up: torch.full((100, 72), torch.inf)},
        "no tensors": {},
        "no tensor x, and as a whole model": {
            "model.embed_tokens.weight": torch.ones(300, 72),
            "x": torch.ones(1),
        },
    }
    async with cluster(tiny, state := tmp_path / "state", ("prefill", "decode")) as (router, *_):
        before = await tokens_of(router)
        for words, given in (folders | parts).items():
            with pytest.raises(RequestError, match=words) as refusal:
                await (push if words in parts else update)(router, given, weight_version="bad")
            assert refusal.value.status == 400
            assert (await tokens_of(router), router.roster.served.version) == (before, "default")
    assert [*(state / "checkpoints-1").iterdir(), *(state / "incoming").iterdir()] == []


@in_loop
async def test_one_workers_refusal_leaves_all_on_the_old_weights(tiny, other, tmp_path):
    async with cluster(tiny, tmp_path, ("prefill", "decode")) as (router, prefill, decode):
        before = await tokens_of(router)
        refusal = mock.Mock(side_effect=StartupError("no room"))
        with (
            mock.patch.object(decode.follower._weights, "load", refusal),
            pytest.raises(RequestError, match="no room"),
        ):
            await update(router, other)
        assert await tokens_of(router) == before
        assert [series(each, "baton:weight_updates_total") for each in (prefill, decode)] == [0, 0]


@in_loop
async def test_a_router_that_stops_before_its_commit_holds_no_request_back(tiny, other, tmp_path):
    async with cluster(tiny, tmp_path) as (router, member):
        before, gate = await tokens_of(router), member.engine.gate
        async with member.engine.between_steps():
            running = asyncio.create_task(tokens_of(router))
            await eventually(lambda: member.engine.scheduler.running)
            updating = asyncio.create_task(update(router, other))
            await eventually(lambda: gate._earlier)
            held = asyncio.create_task(tokens_of(router))
            await eventually(lambda: member.engine.scheduler.waiting)
            updating.cancel()
        assert await running == await held == before


@in_loop
async def test_a_worker_that_missed_the_commit_answers_only_once_it_has_followed(
    tiny, other, tmp_path
):
    expected = (await fresh(other, Request(REQUEST.prompt, 8))).tokens
    async with (
        cluster(tiny, tmp_path) as (router, _),
        worker("decode", tiny, True, state_dir=str(tmp_path)) as late,
    ):
        await update(router, other)
        assert late.status().weights == ""
        async with router_for(tmp_path, late) as second:
            assert await tokens_of(second) == expected


@in_loop
async def test_another_router_learns_of_changes_and_its_requests_are_paused_and_aborted(
    tiny, other, tmp_path
):
    async with cluster(tiny, tmp_path) as (router, member), router_for(tmp_path, member) as second:
        await update(router, other, weight_version=7, keep_pause=True)
        await eventually(lambda: second.roster.served.version == "7")
        waiting = asyncio.create_task(everything(second, request([1, 2], {})))
        await eventually(lambda: member.engine.scheduler.waiting)
        await halts.pause(router, halts.Pause("abort"))
        [chunk], *_ = await waiting
        assert (chunk.finish.reason, chunk.token_ids) == ("abort", [])


@in_loop
async def test_a_worker_with_another_folder_blocks_changes_and_after_one_is_refused(tiny, tmp_path):
    async with (
        cluster(tiny, tmp_path) as (router, member),
        worker("decode", tiny, True) as stray,
        router_for(tmp_path, member, stray) as both,
    ):
        with pytest.raises(RequestError, match=f"{stray.description.id} has another"):
            await halts.pause(both, halts.Pause())
        await weights.relabel(router, weights.Relabel("2"))
        await eventually(lambda: both.roster.links[stray.address].state == "refused")
        assert "--state-dir" in both.roster.links[stray.address].reason


async def paused_midway(router, member, mode):
    """A long answer that has got its first tokens."""
    run_step = member.engine.run_step
    member.engine.run_step = lambda plan: (time.sleep(0.01), run_step(plan))[1]
    answer = asyncio.create_task(tokens_of(router, 100))
    await eventually(lambda: member.engine.scheduler.counts.generated_tokens > 3)
    await halts.pause(router, halts.Pause(mode))
    member.engine.run_step = run_step
    return answer


@pytest.mark.parametrize("mode", ["retract", "in_place", "abort"])
@in_loop
async def test_a_pause_stops_all_steps_and_changes_no_token(tiny, tmp_path, mode):
    expected = (await fresh(tiny, Request(REQUEST.prompt, 100))).tokens
    async with cluster(tiny, tmp_path, ("prefill", "decode")) as (router, _, member):
        scheduler, answer = member.engine.scheduler, await paused_midway(router, member, mode)
        steps, later = scheduler.counts.steps, asyncio.create_task(tokens_of(router))
        await asyncio.sleep(0.2)
        assert (scheduler.counts.steps, later.done(), answer.done()) == (
            steps,
            False,
            mode == "abort",
        )
        assert (len(scheduler.running), scheduler.counts.preemptions) == (
            mode == "in_place",
            mode == "retract",
        )
        assert await router.healthy()
        if mode != "in_place":
            await router.flush_cache(0)
            assert not scheduler.paging.cache.cached
        await halts.go_on(router)
        got = await answer
        assert (got, len(got) < 100) == (expected[: len(got)], mode == "abort")
        assert await later == expected[:8]


@pytest.mark.parametrize("mode", ["retract", "in_place"])
@in_loop
async def test_an_answer_that_is_paused_across_an_update_spoils_no_later_one(
    tiny, other, tmp_path, mode
):
    async with cluster(tiny, tmp_path, enable_hierarchical_cache=True) as (router, member):
        answer = await paused_midway(router, member, mode)
        done, published = member.engine.scheduler.counts.generated_tokens, []
        await update(router, other)
        member.engine.scheduler.paging.cache.watchers.append(
            lambda _, is_new: published.append(is_new)
        )
        await halts.go_on(router)
        tokens = await answer
        resumed = await fresh(other, Request(REQUEST.prompt, 100, output=tokens[:done]))
        assert (tokens[done:] == resumed.tokens) == any(published) == (mode == "retract")
        again = Request([*REQUEST.prompt, *tokens], 4, logprobs=Logprobs())
        assert (got := await generate(member.engine, again)) == await fresh(other, again)
        assert bool(got.reuse.cached_tokens) == (mode == "retract")


@in_loop
async def test_a_pause_amid_a_hand_off_loses_nothing(tiny, tmp_path):
    async with cluster(tiny, tmp_path, ("prefill", "decode")) as (router, prefill, decode):
        async with prefill.engine.between_steps():
            answer = asyncio.create_task(tokens_of(router))
            await eventually(lambda: prefill.engine.scheduler.running)
            await halts.release(router, halts.Parts())
        await halts.resume(router, halts.Parts())
        assert await answer == (await fresh(tiny, Request(REQUEST.prompt, 8))).tokens
        await router.flush_cache(5)
        assert await tokens_of(router) == await answer
        assert series(decode, "baton:kv_received_pages_total", transport="nixl") == 3


@in_loop
async def test_weights_that_were_overwritten_while_released_are_not_taken_for_the_old(
    tiny, other, tmp_path
):
    model = shutil.copytree(tiny, tmp_path / "model")
    async with cluster(model, tmp_path / "state") as (router, member):
        await halts.release(router, halts.Parts(["weights"]))
        shutil.copy(Path(other) / "model.safetensors", model)
        with pytest.raises(RequestError, match="has changed since it was loaded"):
            await halts.resume(router, halts.Parts())
        await update(router, model)
        await halts.resume(router, halts.Parts())
        assert await generate(member.engine, REQUEST) == await fresh(other)
        async with worker("decode", model, state_dir=str(tmp_path / "state")) as restarted:
            assert restarted.description.worker.page_format == member.description.worker.page_format


@in_loop
async def test_a_worker_with_an_adapter_of_the_embedding_restarts_after_an_update(
    tiny, other, tmp_path
):
    save_adapter(tmp_path / "a", tiny, targets=["embed_tokens"])
    flags = {"lora_paths": (f"a={tmp_path}/a",)}
    async with cluster(tiny, tmp_path, **flags) as (router, member):
        await update(router, other)
        async with worker("decode", tiny, state_dir=str(tmp_path), **flags) as restarted:
            assert (
                restarted.description.worker.listed_adapters
                == member.description.worker.listed_adapters
            )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"max_lora_rank": 8}, "rank 8 on all, not rank 4"),
        ({"lora_paths": ("a=b",)}, "files have changed"),
    ],
)
@in_loop
async def test_a_worker_with_other_adapters_is_refused(tiny, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        save_adapter(name, tiny, seed, ["q_proj"])
    async with (
        worker("decode", tiny, True, lora_paths=("a",)) as first,
        worker("prefill", tiny, **{"lora_paths": ("a",)} | flags) as stray,
        router_of(first, stray, skip_tokenizer_init=True) as router,
    ):
        assert words in router.roster.links[stray.address].reason


@in_loop
async def test_an_embedders_adapter_is_chosen_by_its_name(tmp_path):
    poolers.save_pooler(base := tmp_path / "base", "bert")
    poolers.add_modules(base, {"pooling_mode_mean_tokens": True})
    oracle = save_adapter(tmp_path / "a", base, targets=["query"], kind=AutoModel)
    async with cluster(base, tmp_path / "state", lora_paths=(f"a={tmp_path}/a",)) as (router, _):
        body = vectors.read_encode({"input_ids": [1, 2, 3], "lora_path": "a"})
        got = await vectors.encode(router, vectors.Asker(router, body), body)
    expected = oracle(input_ids=torch.tensor([[1, 2, 3]])).last_hidden_state[0].mean(0)
    assert got["embedding"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("event", ["death", "abort"])
@in_loop
async def test_a_drain_ends_with_its_workers_death_or_a_pause_that_aborts(
    tiny, other, tmp_path, event
):
    async with cluster(tiny, tmp_path, ("prefill", "decode")) as (router, prefill, decode):
        async with decode.engine.between_steps():
            running = asyncio.create_task(tokens_of(router))
            await eventually(lambda: decode.engine.scheduler.running)
            updating = asyncio.create_task(update(router, other))
            await eventually(lambda: decode.engine.gate._earlier)
            if event == "death":
                await decode.server.stop()
                with pytest.raises(RequestError, match="nothing has changed"):
                    await updating
                running.cancel()
            else:
                await halts.pause(router, halts.Pause("abort"))
                assert (await running, updating.done()) == ([], True)
        assert series(prefill, "baton:weight_updates_total") == (event == "abort")


@pytest.mark.slow
@in_loop
async def test_a_broadcast_that_is_retried_is_never_taken_for_the_first(tiny, tmp_path):
    shared = {
        "master_address": "127.0.0.1",
        "master_port": free_port(),
        "world_size": 2,
        "backend": "gloo",
    }
    told = weights.FromGroup(
        names=["model.norm.weight"], dtypes=["float32"], shapes=[[72]], group_name="r"
    )
    joining = (
        "from baton.training import join_weights_update_group as join\n"
        "group = join(rank=0, group_name='r', **%r)\n"
        "input()"
    )
    async with cluster(tiny, tmp_path) as (router, _):
        with subprocess.Popen(
            [sys.executable, "-c", joining % shared], stdin=subprocess.PIPE
        ) as trainer:
            await weights.join(router, weights.Join(rank_offset=1, group_name="r", **shared))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(weights.from_group(router, told), 1)
            with pytest.raises(RequestError, match="left unfinished"):
                await weights.from_group(router, told)
            trainer.kill()


@in_loop
async def test_a_router_that_cannot_read_the_record_removes_nothing(tiny, other, tmp_path):
    async with cluster(tiny, tmp_path) as (router, _):
        await update(router, other)
        router.roster.served.take(State())
        (tmp_path / "state.json").write_text('{"format": 2}')
        with pytest.raises(RequestError, match="newer Baton"):
            await halts.go_on(router)
        assert len(list((tmp_path / "checkpoints-1").iterdir())) == 1


@in_loop
async def test_a_released_cluster_can_be_flushed_and_says_if_it_cannot_resume(tiny, tmp_path):
    async with cluster(tiny, tmp_path) as (router, member):
        await halts.release(router, halts.Parts())
        waiting = asyncio.create_task(tokens_of(router))
        await eventually(lambda: member.engine.scheduler.waiting)
        await router.flush_cache(0)
        with (
            mock.patch.object(Arena, "reclaim", side_effect=torch.OutOfMemoryError("it is taken")),
            pytest.raises(RequestError, match=r"exits, since .* it is taken"),
        ):
            await halts.resume(router, halts.Parts())
        assert "it is taken" in await member.trouble()
        waiting.cancel()


@pytest.mark.slow
@in_loop
async def test_a_loop_of_updates_leaves_one_packed_copy_behind(tiny, tmp_path):
    async with cluster(tiny, tmp_path / "state", weight_cache_dir=str(tmp_path)) as (router, _):
        for step in range(3):
            await push(router, {"model.norm.weight": torch.full((72,), 1.0 + step)})
    assert len(list(tmp_path.glob("weights-4/*"))) == 2


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ('{"format": 2}', "format 2, of a newer Baton"),
        ("{", "cannot read"),
        (
            json.dumps(
                {"format": 1, "weights": dict.fromkeys(["digest", "path", "model", "origin"], "x")}
            ),
            "has updated weights of x",
        ),
    ],
)
@in_loop
async def test_a_record_that_is_not_for_this_worker_stops_its_start(tiny, tmp_path, record, words):
    (tmp_path / "state.json").write_text(record)
    with pytest.raises(StartupError, match=words):
        async with worker("decode", tiny, state_dir=str(tmp_path)):
            pass
