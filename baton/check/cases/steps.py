"""Whole engines: buckets, graphs, the overlapped loop and offloading."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from baton.bench.engine import driving
from baton.check.cases.rig import Case, cases, require
from baton.check.models import TINY, dummy_worker
from baton.config.host import GB
from baton.config.settings import Settings
from baton.engine.assembly import Assembly
from baton.engine.loop import Engine
from baton.engine.request import Logprobs, Outputs, Request, Sampling
from baton.kernels.device import QueuedDevice
from baton.kernels.forms import Routing
from baton.models.architecture import (
    Architecture,
    Attention,
    Dense,
    Experts,
    Latent,
    Mlp,
    Readout,
    Recurrent,
    Rope,
)

SMALL: dict[str, Any] = {
    "max_total_tokens": 96,
    "max_running_requests": 4,
    "chunked_prefill_size": 40,
}
REQUESTS = [
    Request(range(100, 100 + length), new, sampling, logprobs=Logprobs(top=2))
    for length, new, sampling in [
        (30, 6, Sampling()),
        (1, 3, Sampling(temperature=1, seed=1, frequency_penalty=1, logit_bias={7: 2})),
        (47, 4, Sampling(temperature=0.8, top_k=20, seed=2)),
    ]
]
ROPE, MLP = Rope(8, {"rope_type": "default", "rope_theta": 500.0}), Mlp(100, "gelu_tanh", False)
EXPERTS = Experts(6, 20, "silu", Routing(6), shared_width=28, shared_gate=True)
DELTA, MAMBA = Recurrent("delta", 4, 2, 12, 10, 4), Recurrent("mamba", 4, 1, 12, 10, 4)
BLOCKS = {
    "llama": TINY,
    "qwen": replace(TINY, biased=("qkv",), tied_head=True).with_attention(qk_norm="shared"),
    "gpt2": replace(TINY, norm="layer", learned_positions=True)
    .with_mlp(MLP)
    .with_attention(rope=None),
    "gemma": replace(TINY, wiring="around", embedding_scale=8.0, logit_cap=3.0).with_mixers(
        {0: Attention(3, 1, 24, ROPE, window=20, gated=True, sharpening=(16, 0.1))}
    ),
    "deepseek": TINY.with_mixers(
        dict.fromkeys([0, 1], Latent(3, 32, 24, 12, 10, ROPE, 0.2))
    ).with_mlp(EXPERTS),
    "hybrid": replace(TINY, layers=TINY.layers[:1] * 3).with_mixers({0: DELTA, 2: MAMBA}),
    "encoder": replace(
        TINY.with_mlp(Mlp(100, "gelu", False)).with_attention(rope=None, kv_heads=3),
        norm="layer",
        wiring="through",
        learned_positions=True,
        max_positions=96,
        tied_head=True,
        two_way=True,
        token_types=2,
        readout=Readout("mean", (Dense("pooler", 10, True, "tanh"), Dense("score", 3, False))),
    ),
    "embedder": replace(TINY, tied_head=True, readout=Readout("last")),
}


def small_worker(settings: Settings, model: Architecture = TINY, **flags: Any) -> Assembly:
    return dummy_worker(replace(settings, **SMALL | flags), model)


def device_of(worker: Assembly) -> QueuedDevice:
    assert isinstance(worker.arena.device, QueuedDevice)
    return worker.arena.device


def answers(engine: Engine, *rounds: Sequence[Request]) -> list[list[object]]:
    """Each request's tokens and logprobs. Those of a round are sent together."""

    async def answer(request: Request) -> list[object]:
        queue: asyncio.Queue[Outputs] = asyncio.Queue()
        engine.submit(request, sink=queue.put_nowait)
        parts: list[object] = []
        while True:
            for output in await queue.get():
                tops = output.scores.top.tolist() if output.scores else [None] * len(output.tokens)
                parts += zip(output.tokens, tops, strict=True)
                if output.finish:
                    return parts

    async def in_turn() -> list[list[object]]:
        return [each for own in rounds for each in await asyncio.gather(*map(answer, own))]

    return asyncio.run(driving(engine, in_turn()))


def model(
    settings: Settings, dtype: torch.dtype = torch.bfloat16, blocks: str = "llama", **flags: Any
) -> None:
    dummy_worker(replace(settings, **SMALL | flags), BLOCKS[blocks], dtype)


def graphs_change_nothing(settings: Settings) -> None:
    exact = replace(settings, enable_deterministic_inference=True)
    replaying, launching = (small_worker(exact, disable_cuda_graph=off) for off in (False, True))
    require(device_of(replaying).graphs > device_of(launching).graphs == 0, "the flag is ignored")
    same = answers(replaying.engine, REQUESTS) == answers(launching.engine, REQUESTS)
    require(same, "answers differ under --disable-cuda-graph")


def exact_answers_ignore_the_batch(settings: Settings) -> None:
    exact = replace(settings, enable_deterministic_inference=True)
    alone = answers(small_worker(exact, disable_radix_cache=True).engine, *zip(REQUESTS))
    engine = small_worker(exact, chunked_prefill_size=21).engine
    require(answers(engine, REQUESTS, REQUESTS) == alone * 2, "answers differ in a batch")
    counts = engine.scheduler.counts
    ran = counts.batched_jobs > counts.steps and counts.split_prompts and counts.hit_tokens
    require(ran, f"no batch, chunk or cache hit came about: {counts}")


def offloading_changes_nothing(settings: Settings) -> None:
    exact, deep = (
        replace(settings, enable_deterministic_inference=True),
        replace(TINY, layers=TINY.layers[:1] * 5),
    )
    sizes = 0, deep.layers[0].parameters(deep.width) / GB
    holding, offloading = (small_worker(exact, deep, cpu_offload_gb=size) for size in sizes)
    require(device_of(offloading).forks > device_of(holding).forks == 0, "the flag is ignored")
    same = answers(holding.engine, REQUESTS[:1]) == answers(offloading.engine, REQUESTS[:1])
    require(same, "answers differ under --cpu-offload-gb")


def drafts_change_nothing(settings: Settings, by: str = "self", blocks: str = "llama") -> None:
    exact = replace(settings, enable_deterministic_inference=True)
    flags = {"speculative_algorithm": by, "speculative_num_steps": 2}
    engine = small_worker(exact, BLOCKS[blocks], disable_adaptive_speculation=True, **flags).engine
    plain = answers(small_worker(exact, BLOCKS[blocks]).engine, REQUESTS)
    require(answers(engine, REQUESTS) == plain, "answers differ with speculation")
    counts = engine.scheduler.counts
    ran = counts.accepted_tokens if by == "self" else counts.drafted_tokens
    require(ran, f"drafts had no part in them: {counts}")


def memory_comes_back(settings: Settings) -> None:
    exact = replace(settings, enable_deterministic_inference=True, disable_radix_cache=True)
    holding, releasing = (small_worker(exact, BLOCKS["qwen"]) for _ in range(2))
    weights = releasing.weights
    weights.release()
    releasing.arena.release()
    sizes = [each.untyped_storage().nbytes() for each in weights.resident.tensors]
    require(not any(sizes), f"{sum(sizes)} bytes of weights are still held")
    weights.load("", None)
    weights.take("")
    releasing.arena.reclaim()
    same = answers(holding.engine, REQUESTS[:1]) == answers(releasing.engine, REQUESTS[:1])
    require(same, "answers differ after memory was released")


CASES = [
    *cases(model, dtype=[torch.float16], blocks=["qwen", "gpt2", "encoder"]),
    *(
        Case(model, {"blocks": name}, large=True)
        for name in ("gemma", "deepseek", "hybrid", "embedder")
    ),
    Case(model, {"quantization": "int4", "kv_cache_dtype": "fp8_e4m3"}),
    Case(model, {"quantization": "w8a8_int8", "blocks": "deepseek"}, large=True),
    Case(drafts_change_nothing, large=True),
    Case(drafts_change_nothing, {"by": "nextn", "blocks": "hybrid"}, large=True),
    Case(graphs_change_nothing),
    Case(exact_answers_ignore_the_batch),
    Case(offloading_changes_nothing),
    Case(memory_comes_back),
]
