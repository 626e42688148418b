"""PEFT's adapters give PEFT's logprobs, and those that could not are refused by name."""

import asyncio
import contextlib
import json
import shutil
import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM

from baton.cluster.state import StateFolder
from baton.config.errors import StartupError
from baton.engine.assembly import assemble
from baton.engine.live.service import stage_adapter
from baton.engine.part import Start
from baton.engine.request import Logprobs, Request, Sampling
from baton.models.adapters.base import Base
from baton.models.spec import read_spec
from tests.rig import models, poolers
from tests.rig.adapters import edit_config, logprobs_of, save_adapter
from tests.rig.engines import eventually, generate, in_loop, settings_for, settle
from tests.rig.families import NATIVE

# Between them they have every way in which modules are joined and rearranged.
USUAL = {"llama", "gpt2", "gemma3", "phi3", "glm4", "deepseek-v3", "qwen3-next", "granite-4-h"}
FORMS = [
    {},
    {"r": 20, "use_rslora": True, "lora_alpha": 3},
    {"r": 3, "rank_pattern": {r"1\..*": 9}, "alpha_pattern": {r"0\..*": 2, "lm_head": 11}},
]


def build(model, state, **flags):
    folder = StateFolder(state)
    usual = {"enable_lora": True, "dtype": "float32", "max_total_tokens": 2048}
    built = assemble(settings_for(model, **usual | flags), start=Start(adapters=folder.adapters))
    return built, lambda path: stage_adapter(str(path), built, folder)


@contextlib.asynccontextmanager
async def running(engine):
    async with asyncio.TaskGroup() as group:
        loop = group.create_task(engine.run())
        yield lambda requests: asyncio.gather(*(generate(engine, each) for each in requests))
        await settle(engine)
        loop.cancel()


def requests_for(digests, new=8, **fields):
    return [
        Request(
            models.token_ids(20 + 17 * (n % 4), n),
            new,
            Sampling(temperature=1, seed=n),
            logprobs=Logprobs(top=2),
            adapter=digest,
            **fields,
        )
        for n, digest in enumerate(digests)
    ]


@pytest.fixture(scope="module")
def three(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for n, form in enumerate(FORMS):
        save_adapter(root / str(n), tiny, n, **form)
    return [root / str(n) for n in range(len(FORMS))]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in USUAL)) for n in NATIVE]
)
@in_loop
async def test_a_mixed_batch_gives_pefts_logprobs_and_each_request_its_own_bits(name, tmp_path):
    model_type, changes = NATIVE[name]
    base = models.save_random(tmp_path / "base", model_type, **changes)
    oracles = [save_adapter(tmp_path / str(n), base, n, **form) for n, form in enumerate(FORMS)]
    oracles.append(
        AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    )
    flags = {
        "chunked_prefill_size": 48,
        "disable_radix_cache": True,
        "context_length": 60 if "longrope" in name else None,
    }
    built, stage = build(base, tmp_path / "state", **flags)
    requests = requests_for([*(stage(tmp_path / str(n)) for n in range(len(FORMS))), ""])
    requests = [replace(each, prompt=each.prompt[:50]) for each in requests]
    async with running(built.engine) as answer:
        alone = [(await answer([each]))[0] for each in requests]
        built.engine.run_step = step = mock.Mock(wraps=built.engine.run_step)
        together = await answer(requests * 2)
        assert together == alone * 2
        assert max(len(call.args[0].seats) for call in step.call_args_list) > len(requests)
    for request, got, oracle in zip(requests, together, oracles, strict=False):
        expected = logprobs_of(oracle, request.prompt, got.tokens)
        assert_close(torch.tensor([row[0] for row in got.scores]), expected, atol=2e-3, rtol=0)
        if request.adapter:
            plain = logprobs_of(oracles[-1], request.prompt, got.tokens)
            assert (expected - plain).abs().max() > 0.02


@in_loop
async def test_an_encoders_adapter_gives_pefts_vector(tmp_path):
    poolers.save_pooler(base := tmp_path / "base", "bert")
    poolers.add_modules(base, {"pooling_mode_mean_tokens": True})
    oracle = save_adapter(tmp_path / "adapter", base, kind=AutoModel)
    built, stage = build(base, tmp_path / "state")
    prompt, outputs = models.token_ids(30, 0), asyncio.Queue()
    async with running(built.engine):
        built.engine.submit(
            Request(prompt, 0, adapter=stage(tmp_path / "adapter")), 0, outputs.put_nowait
        )
        [output] = await outputs.get()
    expected = oracle(input_ids=torch.tensor([prompt])).last_hidden_state[0].mean(0).detach()
    assert_close(torch.tensor(output.hidden[0]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "flags",
    [
        {"speculative_algorithm": "self", "speculative_draft_model_quantization": "int8"},
        {"speculative_algorithm": "standalone"},
        {"max_total_tokens": 128},
        {"max_loras_per_batch": 1, "max_loaded_loras": 1},
    ],
    ids=["self", "standalone", "preempted", "one slot"],
)
@pytest.mark.parametrize("quantization", ["none", "w8a8_int8"])
@in_loop
async def test_drafts_preemption_and_paging_change_no_bit(
    tiny, three, tmp_path, flags, quantization
):
    if flags.get("speculative_algorithm") == "standalone":
        flags = flags | {"speculative_draft_model_path": tiny}
    elif quantization != "none":
        flags = {name: value for name, value in flags.items() if "quantization" not in name}
    flags = flags | {"disable_adaptive_speculation": "speculative_algorithm" in flags}
    answers = []
    for own in {}, flags:
        built, stage = build(tiny, tmp_path, dtype="bfloat16", quantization=quantization, **own)
        async with running(built.engine) as answer:
            answers.append(await answer(requests_for([*map(stage, three), ""] * 2, new=30)))
    assert answers[0] == answers[1]
    counts = built.engine.scheduler.counts
    ran = {"speculative_algorithm": counts.accepted_tokens, "max_total_tokens": counts.preemptions}
    ran["max_loras_per_batch"] = built.adapters.loads >= 3 > len(built.adapters.resident)
    assert ran[next(iter(flags))]


@in_loop
async def test_over_a_quantized_base_an_adapter_does_what_it_does_in_peft(tiny, tmp_path):
    oracle = save_adapter(tmp_path / "a", tiny, lora_alpha=16)
    built, stage = build(tiny, tmp_path / "state", quantization="int8")
    [request] = requests_for([stage(tmp_path / "a")], new=40)
    async with running(built.engine) as answer:
        [got] = await answer([request])
    expected = logprobs_of(oracle, request.prompt, got.tokens)
    with oracle.disable_adapter():
        effect = (logprobs_of(oracle, request.prompt, got.tokens) - expected).abs().median()
    assert (torch.tensor([row[0] for row in got.scores]) - expected).abs().median() < effect / 10


@in_loop
async def test_200_adapters_are_served_through_8_slots(tiny, tmp_path):
    save_adapter(folder := tmp_path / "a", tiny, targets=["q_proj", "down_proj"])
    built, stage = build(tiny, tmp_path / "state", max_loaded_loras=16)
    digests = []
    for n in range(200):
        edit_config(folder, lora_alpha=1 + n / 4)
        digests.append(stage(folder))
    requests = [requests_for([digest], new=4)[0] for digest in digests]
    async with running(built.engine) as answer:
        together = await answer(requests)
        assert (built.adapters.loads, len(built.adapters.resident)) == (200, 8)
        assert len({str(each.scores) for each in together}) == 200
        assert [(await answer([each]))[0] for each in requests[::20]] == together[::20]


@in_loop
async def test_steady_traffic_on_the_slots_starves_no_adapter_and_spares_a_pinned_one(
    tiny, three, tmp_path
):
    built, stage = build(tiny, tmp_path, max_loras_per_batch=2)
    pinned, busy, rare = map(stage, three)
    built.adapters.pinned = [pinned]
    async with running(built.engine) as answer:

        async def flood(new):
            while not done.is_set():
                await answer(requests_for([busy], new))

        done = asyncio.Event()
        floods = asyncio.gather(flood(37), flood(50))
        await answer(requests_for([busy]))
        [got] = await answer(requests_for([rare]))
        done.set()
        await floods
    assert got.finish == "length"
    assert pinned in built.adapters.resident


@in_loop
async def test_an_adapter_that_is_slow_or_lost_holds_up_only_its_own_requests(
    tiny, three, tmp_path
):
    built, stage = build(tiny, tmp_path)
    good, lost, damaged = map(stage, three)
    (tmp_path / "adapters-1" / lost).unlink()
    (tmp_path / "adapters-1" / damaged).write_bytes(b"torn")
    async with running(built.engine) as answer:
        got = await answer(requests_for([lost, good, damaged, ""]))
        assert [each.finish for each in got] == ["abort", "length", "abort", "length"]
        fill, release = built.slots.fill, threading.Event()
        built.slots.fill = lambda *arguments: (release.wait(), fill(*arguments))
        slow = asyncio.ensure_future(answer(requests_for([stage(three[1])])))
        assert await answer(requests_for([good, ""]))
        assert not slow.done()
        release.set()
        assert (await slow)[0].finish == "length"


@in_loop
async def test_an_urgent_request_takes_the_slot_of_the_least_urgent(tiny, three, tmp_path):
    built, stage = build(tiny, tmp_path, max_loras_per_batch=2, enable_priority_scheduling=True)
    digests, counts = [*map(stage, three)], built.engine.scheduler.counts
    older, lowest = (requests_for([digests[n]], 900, priority=p) for n, p in ((0, 995), (1, 0)))
    async with running(built.engine) as answer:
        expected, begun = (
            await answer(older + lowest),
            asyncio.ensure_future(answer(older + lowest)),
        )
        await eventually(lambda: len(built.engine.scheduler.running) == 2)
        await answer(requests_for(digests[2:], 2, priority=1000))
        assert not begun.done()
        assert await begun == expected
        assert (
            [each.reuse.preemptions for each in await begun] == [0, counts.displacements] == [0, 1]
        )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("phi", {"targets": ["q_proj", "lm_head"]}),
        ("mixtral", {"targets": ["q_proj", "gate"]}),
        (
            "qwen3-moe",
            {
                "targets": ["q_proj"],
                "target_parameters": ["mlp.gate.weight"],
                "alpha_pattern": {"gate.weight": 9},
            },
        ),
        ("llama tied, sharded", {"targets": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"targets": ["q_proj"], "init_lora_weights": "mica"}),
        ("llama", {"targets": ["q_proj"], "init_lora_weights": "nora"}),
    ],
    ids=str,
)
@in_loop
async def test_rarer_forms_give_pefts_logprobs_too(tmp_path, name, options):
    base = models.save_random(tmp_path / "base", NATIVE[name][0], **NATIVE[name][1])
    oracle = save_adapter(tmp_path / "a", base, **options)
    built, stage = build(base, tmp_path / "state")
    [request] = requests_for([stage(tmp_path / "a")])
    async with running(built.engine) as answer:
        [got] = await answer([request])
    expected = logprobs_of(oracle, request.prompt, got.tokens)
    assert_close(torch.tensor([row[0] for row in got.scores]), expected, atol=1e-3, rtol=0)


def test_the_weights_of_routed_experts_are_refused(tmp_path):
    base = models.save_random(tmp_path / "base", NATIVE["mixtral"][0], **NATIVE["mixtral"][1])
    save_adapter(tmp_path / "a", base, targets=["q_proj"], target_parameters=["experts.down_proj"])
    with pytest.raises(StartupError, match="routed expert"):
        build(base, tmp_path / "state")[1](tmp_path / "a")


def test_a_saved_embedding_may_be_rounded_but_not_trained(tiny, staging, tmp_path):
    save_adapter(tmp_path, tiny, targets=["embed_tokens"])
    name = "base_model.model.model.embed_tokens.base_layer.weight"
    with_tensors(lambda t: t.update({name: t[name].bfloat16()}))(tmp_path)
    assert staging(tmp_path)
    with_tensors(lambda t: t.update({name: t[name].float() * 1.002}))(tmp_path)
    with pytest.raises(StartupError, match="it replaces"):
        staging(tmp_path)


def with_tensors(change):
    def edit(folder):
        tensors = load_file(folder / "adapter_model.safetensors")
        change(tensors)
        save_file(tensors, folder / "adapter_model.safetensors")

    return edit


def base_of(folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    return load_file(f"{config['base_model_name_or_path']}/model.safetensors")


NORM = "base_model.model.model.norm.weight"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
FAULTS = {
    "uses DoRA": {"use_dora": True},
    "rank 65, and --max-lora-rank is 64": {"r": 65},
    "replaces base_model.model.model.norm.weight": {"modules_to_save": ["model.norm"]},
    "replaces base_model.model.lm_head.weight": {"modules_to_save": ["lm_head"]},
    "replaces base_model.model.model.norm.weight of": lambda folder: (
        edit_config(folder, modules_to_save=["norm"]),
        with_tensors(lambda t: t.update({NORM: base_of(folder)["model.norm.weight"]}))(folder),
    ),
    "trained tokens": {"trainable_token_indices": [1]},
    "init_lora_weights is 'pissa'": lambda folder: edit_config(folder, init_lora_weights="pissa"),
    "peft_type is IA3": lambda folder: edit_config(folder, peft_type="IA3"),
    "rank 5 needs": lambda folder: edit_config(folder, r=5),
    "not valid": lambda folder: edit_config(folder, alpha_pattern={"(": 1}),
    "only one of the two": with_tensors(lambda t: t.pop(f"{QUERY}.lora_B.weight")),
    "NaN": with_tensors(lambda t: t[f"{QUERY}.lora_A.weight"].fill_(torch.nan)),
    "has no adapter_model": lambda folder: (folder / "adapter_model.safetensors").unlink(),
    "cannot read": lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"torn"),
    "adapter_config.json": lambda folder: (folder / "adapter_config.json").unlink(),
}


@pytest.fixture(scope="module")
def staging(tiny, tmp_path_factory):
    return build(tiny, tmp_path_factory.mktemp("state"))[1]


@pytest.mark.parametrize("words", FAULTS)
def test_what_cannot_be_applied_exactly_is_refused_by_name(tiny, staging, tmp_path, words):
    fault = FAULTS[words]
    save_adapter(tmp_path, tiny, targets=["q_proj"], **{} if callable(fault) else fault)
    if callable(fault):
        fault(tmp_path)
    with pytest.raises(StartupError, match=words):
        staging(tmp_path)


@pytest.mark.parametrize(
    "sizes", [{}, {"intermediate_size": 64}, {"num_hidden_layers": 3}], ids=str
)
def test_an_adapter_of_another_base_is_refused(staging, tmp_path, sizes):
    other = models.save_random(tmp_path / "other", "llama", seed=1, **sizes)
    save_adapter(tmp_path / "a", other, targets=["up_proj"])
    if sizes:  # Its shapes alone must tell.
        shutil.rmtree(other)
    with pytest.raises(StartupError, match=f"for another base, {other}"):
        staging(tmp_path / "a")


@pytest.mark.parametrize(
    ("trained_on", "is_same"),
    [
        ("unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit", True),
        ("RedHatAI/Llama-3.1-8B-Instruct-quantized.w4a16", True),
        ("/on/another/machine", True),
        ("meta-llama/Llama-3.1-8B", False),
        ("meta-llama/Meta-Llama-3-8B-Instruct", False),
    ],
)
def test_ids_on_the_hub_are_compared_without_their_packaging(tiny, trained_on, is_same):
    spec = read_spec(settings_for(tiny))
    served = replace(spec, info=replace(spec.info, model_path="meta-llama/Llama-3.1-8B-Instruct"))
    with contextlib.nullcontext() if is_same else pytest.raises(StartupError, match=trained_on):
        Base(served).check_name(trained_on)


def test_the_digest_is_of_the_content_whatever_the_folder_or_the_format(staging, three, tmp_path):
    copy = shutil.copytree(three[0], tmp_path / "copy")
    torch.save(load_file(copy / "adapter_model.safetensors"), copy / "adapter_model.bin")
    (copy / "adapter_model.safetensors").unlink()
    assert staging(copy) == staging(three[0]) != staging(three[1])


def test_slots_have_room_only_for_the_target_modules(tiny, three, tmp_path):
    built, stage = build(tiny, tmp_path, lora_target_modules=("qkv_proj",))
    assert len(built.slots.low_ranks) == 6
    with pytest.raises(StartupError, match="--lora-target-modules leaves out"):
        stage(three[0])
    with pytest.raises(StartupError, match="no room for lm_head"):
        built.slots.arranged({"lm_head": (torch.ones(1, 72), torch.ones(1, 300))})
