"""Groups of real processes give one process's logprobs, and their own bits whatever the batch."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from baton.cluster.state import StateFolder
from baton.config.errors import StartupError
from baton.engine.assembly import assemble
from baton.engine.drafts.drafters import Drafter
from baton.engine.live.service import stage_adapter
from baton.engine.part import Start
from baton.engine.request import Logprobs, Request
from tests.rig import heads, models, pictures, poolers, rewritten
from tests.rig.adapters import save_adapter
from tests.rig.engines import generate, in_loop, run, running_engine, settings_for, settle
from tests.rig.families import NATIVE
from tests.rig.quantizers import Compressed, Fp8Blocks, Integers, quantized
from tests.rig.ranks import REQUESTS, assert_close, layout, save_kind, scored

slow = pytest.mark.slow
TP_AND_PP = layout("tp 2 pp 2")
ALWAYS = {"disable_adaptive_speculation": True, "speculative_num_steps": 3}
LAYOUTS = [
    (kind, sizes)
    for kind in ("dense", "experts", "latent")
    for sizes in ("tp 2", "tp 4", "pp 2", "tp 2 pp 2", "tp 2 ep 2", "tp 4 ep 2", "tp 2 pp 2 ep 2")
    if kind != "dense" or "ep" not in sizes
]
USUAL = ("latent", "tp 2 pp 2 ep 2")


@pytest.mark.parametrize(
    ("kind", "sizes"), [pytest.param(*each, marks=[slow] * (each != USUAL)) for each in LAYOUTS]
)
@in_loop
async def test_a_layout_matches_one_process_and_is_exact_within_itself(kind, sizes, tmp_path):
    model = save_kind(tmp_path, kind)
    plain, _ = await asyncio.to_thread(run, model, REQUESTS)
    flags = layout(sizes) | {"chunked_prefill_size": 48, "max_total_tokens": 208}
    async with running_engine(model, **flags) as engine:
        counts = engine.scheduler.counts
        alone = [await generate(engine, request) for request in REQUESTS]
        assert_close(alone, plain)
        assert counts.hit_tokens == 0 and counts.split_prompts
        assert await asyncio.gather(*(generate(engine, each) for each in REQUESTS * 2)) == alone * 2
        assert counts.hit_tokens and counts.batched_jobs > counts.steps
    # A pipeline changes no arithmetic at all.
    assert (alone == plain) == (sizes == "pp 2")


@slow
@in_loop
async def test_gloo_gives_the_bits_of_shared_memory(tmp_path):
    model, answers, ways = save_kind(tmp_path, "dense"), [], []
    for avoids in (False, True):
        built = assemble(settings_for(model, tp_size=4, disable_custom_all_reduce=avoids))
        loop = asyncio.create_task(built.engine.run())
        answers.append(await asyncio.gather(*(generate(built.engine, each) for each in REQUESTS)))
        ways.append(built.team.description().reduction)
        loop.cancel()
        built.team.close()
    assert answers[0] == answers[1] and ways == ["shared memory", "gloo"]


@slow
@pytest.mark.parametrize("name", [*NATIVE, *rewritten.REWRITTEN])
def test_every_family(name, tmp_path):
    model_type, changes, *how = (NATIVE | rewritten.REWRITTEN)[name]
    model = models.save_random(tmp_path / "saved", model_type, **changes)
    model = rewritten.rewrite(model, tmp_path / "rewritten", *how) if how else model
    flags = {"chunked_prefill_size": 48, "mamba_track_interval": 32}
    plain, _ = run(model, REQUESTS, **flags)
    # Two stages cost two more processes, so only some have them: every kind of wiring and cache.
    staged = {"gpt2", "gemma3", "phi", "command-r7b", "exaone4", "qwen3-next", "granite-4-h"}
    sizes = TP_AND_PP if name in staged else layout("tp 2")
    sizes = sizes | {"ep_size": 2} if name in ("gpt-oss", "llama4", "dbrx") else sizes
    answers, counts = run(model, REQUESTS, REQUESTS[3:], **flags | sizes)
    assert_close(answers, plain + plain[3:], 1e-3)
    assert counts.hit_tokens


@slow
@pytest.mark.parametrize("model_type", ["gemma3", "qwen2_5_vl"])
def test_images_reach_the_first_stage(model_type, tmp_path):
    model = pictures.save_seeing(tmp_path, model_type)
    seen = pictures.seen(model, [pictures.picture(1, 30, 20)], "Look at {} and say what it is.")
    requests = [replace(REQUESTS[1], prompt=seen.ids, media=seen.media)]
    assert_close(run(model, requests, **TP_AND_PP)[0], run(model, requests)[0], 1e-3)


@slow
@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_models_that_do_not_generate(model_type, tmp_path):
    poolers.save_pooler(tmp_path, model_type)
    prompts = [models.token_ids(50, 0), (models.token_ids(9, 1), 4), models.token_ids(30, 2)]
    flags = {"is_embedding": True, "chunked_prefill_size": 32}
    plain, vectors = (
        poolers.pooled(tmp_path, prompts, **flags | own)[0] for own in ({}, TP_AND_PP)
    )
    torch.testing.assert_close(vectors, plain, atol=1e-4, rtol=0)


@slow
@pytest.mark.parametrize(
    ("kind", "quantizer", "sizes"),
    [
        ("dense", Integers("awq"), "tp 4"),
        ("dense", Compressed("W8A16"), "tp 2"),
        ("experts", Fp8Blocks(weight_block_size=(32, 64)), "tp 4 ep 2"),
    ],
    ids=["AWQ", "W8A16", "FP8"],
)
def test_quantized_checkpoints_keep_their_codes(kind, quantizer, sizes, tmp_path, capfd):
    widths = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 256}
    widths |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
    source = save_kind(tmp_path / "source", kind, **widths)
    packed, values = quantized(source, tmp_path, quantizer)

    def logprobs(model, **flags):
        [answer], _ = run(model, [scored(90, 0, 1, prompt_start=0)], **flags)
        return np.array([chosen for chosen, *_ in answer.prompt_scores])

    # Inputs are rounded to int8, so the least difference in a sum can change the next one's.
    meant, alone, split = logprobs(values), logprobs(packed), logprobs(packed, **layout(sizes))
    assert np.median(abs(split - meant)) < 1.5 * np.median(abs(alone - meant)) < meant.std() / 10
    assert "rounded to int8" not in capfd.readouterr().err


@slow
@pytest.mark.parametrize("name", ["llama", "gpt2", "deepseek-v3", "qwen3-next"])
@in_loop
async def test_adapters_are_sliced_like_their_modules(name, tmp_path):
    model_type, changes = NATIVE[name]
    model, folder = (
        models.save_random(tmp_path / "base", model_type, **changes),
        StateFolder(tmp_path),
    )
    save_adapter(tmp_path / "adapter", model)
    answers = []
    for flags in ({}, TP_AND_PP):
        settings = settings_for(model, enable_lora=True, **flags)
        built = assemble(settings, start=Start(adapters=folder.adapters))
        digest = stage_adapter(str(tmp_path / "adapter"), built, folder)
        requests = [replace(REQUESTS[0], adapter=digest), REQUESTS[0]]
        loop = asyncio.create_task(built.engine.run())
        answers.append(await asyncio.gather(*(generate(built.engine, each) for each in requests)))
        await settle(built.engine)
        loop.cancel()
        built.team.close()
    assert_close(answers[1], answers[0], 1e-3)
    assert answers[1][0].tokens != answers[1][1].tokens


@slow
@pytest.mark.parametrize(
    ("head", "family", "changes", "own", "sizes"),
    [
        (heads.Eagle, "llama", {}, {}, "tp 2 pp 2"),
        (heads.Eagle3, "llama", {"num_hidden_layers": 8}, {}, "tp 2 pp 2"),
        (heads.NextN, "deepseek-v3", {}, {"first_k_dense_replace": 0}, "tp 2 pp 2 ep 2"),
        (heads.QwenNextN, "qwen3-next", {}, {"layer_types": ["full_attention"]}, "tp 2 pp 2"),
    ],
    ids=["EAGLE", "EAGLE3", "DeepSeek", "Qwen3-Next"],
)
def test_a_head_drafts_what_it_drafts_in_one_process(
    head, family, changes, own, sizes, tmp_path, monkeypatch
):
    def noted(*given, draft=Drafter.draft):
        drafts[-1].append((tokens := draft(*given)).tolist())
        return tokens

    model_type, usual = NATIVE[family]
    model = models.save_random(tmp_path / "model", model_type, **usual | changes)
    flags, drafts, answers = head(model, **own).save(tmp_path / "head") | ALWAYS, [], []
    monkeypatch.setattr(Drafter, "draft", noted)
    for each in ({}, layout(sizes)):
        drafts.append([])
        answers.append(run(model, [scored(45, 1, 16)], chunked_prefill_size=16, **flags | each)[0])
    assert_close(*answers, 1e-3)
    assert drafts[0] == drafts[1] and len(drafts[0]) > 10


@slow
@pytest.mark.parametrize("algorithm", ["self", "standalone", "ngram"])
def test_accepted_drafts_change_no_bit(algorithm, tmp_path):
    model_type, changes = NATIVE["granite-4-h" if algorithm == "self" else "llama"]
    model = models.save_random(tmp_path, model_type, **changes)
    own = {
        "self": {"speculative_draft_model_quantization": "int8"},
        "standalone": {"speculative_draft_model_path": model},
    }.get(algorithm, {})
    looping = Request([5, 6] * 9, 30, replace(REQUESTS[0].sampling, logit_bias={5: 9, 6: 9}))
    requests = [*REQUESTS, replace(looping, logprobs=Logprobs())]
    plain, _ = run(model, requests, **TP_AND_PP)
    flags = TP_AND_PP | ALWAYS | own | {"speculative_algorithm": algorithm}
    answers, counts = run(model, requests, **flags)
    assert answers == plain and counts.accepted_tokens > 5


@slow
@in_loop
async def test_the_last_stage_reports_every_stages_experts_and_the_hidden_states(tmp_path):
    model, reports = save_kind(tmp_path, "experts"), []
    for flags in ({}, layout("tp 2 pp 2 ep 2")):
        async with running_engine(model, enable_return_routed_experts=True, **flags) as engine:
            outputs = asyncio.Queue()
            request = Request(models.token_ids(30, 0), 1, routes_start=0, hidden_start=0)
            engine.submit(request, sink=outputs.put_nowait)
            reports += await outputs.get()
    plain, split = reports
    assert plain.routes.shape == (30, 3, 3) and split.routes.tolist() == plain.routes.tolist()
    np.testing.assert_allclose(split.hidden, plain.hidden, atol=1e-4)


@slow
@in_loop
async def test_a_pipeline_has_a_step_for_each_stage_in_flight(tmp_path):
    flags = {"pp_size": 3, "chunked_prefill_size": 16}
    async with running_engine(save_kind(tmp_path, "dense"), **flags) as engine:
        scheduler, announce, seen = engine.scheduler, engine.announce, []

        def noted(plan):
            seen.append((scheduler.in_flight, len(plan.seats), bool(plan.draws.all())))
            announce(plan)

        engine.announce = noted
        await generate(engine, scored(200, 0, 1))
        assert max(seen)[0] == 3
        seen.clear()
        await asyncio.gather(*(generate(engine, scored(16, n, 20)) for n in range(6)))
        # Though their prompts ended one by one, they come to decode in pairs.
        assert seen.count((3, 2, True)) > 30


@slow
def test_a_tensor_that_no_stage_has_a_place_for_is_refused(tmp_path):
    path = f"{save_kind(tmp_path, 'dense')}/model.safetensors"
    extra = {"model.layers.0.mlp.side_proj.weight": torch.ones(2, 2)}
    safetensors.torch.save_file(safetensors.torch.load_file(path) | extra, path)
    with pytest.raises(StartupError, match=r"has model\.layers\.0\.mlp\.side_proj\.weight, for"):
        run(tmp_path, pp_size=2)


@slow
@pytest.mark.parametrize("sizes", ["tp 2 ep 2", "pp 2"])
def test_the_gpu_path_in_the_interpreter(sizes, tmp_path):
    pytest.importorskip("triton")
    model = save_kind(tmp_path, "experts", num_hidden_layers=2, num_experts=4)
    requests = [scored(20, 0, 2, prompt_start=0)]
    small = {"kernel_backend": "triton", "max_total_tokens": 32, "max_running_requests": 2}
    [answer], _ = run(model, requests, **small | layout(sizes), dtype="float16")
    [plain], _ = run(model, requests)
    errors = [
        abs(a[0] - b[0]) for a, b in zip(answer.prompt_scores, plain.prompt_scores, strict=True)
    ]
    assert answer.tokens == plain.tokens and np.median(errors) < 0.01
