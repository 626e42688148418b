"""Whole engines: buckets, graphs, the overlapped loop and offloading."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from baton.bench.engine import driving
from baton.check.cases.rig import Case, cases, require
from baton.check.models import TINY, dummy_engine
from baton.config.host import GB
from baton.config.settings import Settings
from baton.engine.loop import Engine
from baton.engine.request import Logprobs, Outputs, Request, Sampling
from baton.models.architecture import Architecture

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
BLOCKS: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen": {"qk_norm": True, "biased": ("qkv",), "tied_head": True},
    "gpt2": {"rope": None, "gated": False, "layer_norm": True, "activation": "gelu_tanh"},
}


def small_engine(settings: Settings, model: Architecture = TINY, **flags: Any) -> Engine:
    return dummy_engine(replace(settings, **SMALL | flags), model)


def answers(engine: Engine, *rounds: Sequence[Request]) -> list[list[object]]:
    """Each request's tokens and logprobs. Those of a round are sent together."""

    async def answer(request: Request) -> list[object]:
        queue: asyncio.Queue[Outputs] = asyncio.Queue()
        engine.submit(request, sink=queue.put_nowait)
        parts: list[object] = []
        while True:
            for output in await queue.get():
                parts += [*output.tokens, *(output.scores.top.tolist() if output.scores else ())]
                if output.finish:
                    return parts

    async def in_turn() -> list[list[object]]:
        return [each for own in rounds for each in await asyncio.gather(*map(answer, own))]

    return asyncio.run(driving(engine, in_turn()))


def model(settings: Settings, dtype: torch.dtype = torch.bfloat16, blocks: str = "llama") -> None:
    dummy_engine(replace(settings, **SMALL), replace(TINY, **BLOCKS[blocks]), dtype)


def graphs_change_nothing(settings: Settings) -> None:
    exact = replace(settings, enable_deterministic_inference=True)
    replayed, launched = (
        answers(small_engine(exact, disable_cuda_graph=off), REQUESTS) for off in (False, True)
    )
    require(replayed == launched, "answers differ under --disable-cuda-graph")


def exact_answers_ignore_the_batch(settings: Settings) -> None:
    exact = replace(settings, enable_deterministic_inference=True)
    alone = answers(small_engine(exact, disable_radix_cache=True), *zip(REQUESTS))
    engine = small_engine(exact, chunked_prefill_size=21)
    require(answers(engine, REQUESTS, REQUESTS) == alone * 2, "answers differ in a batch")
    counts = engine.scheduler.counts
    ran = counts.batched_jobs > counts.steps and counts.split_prompts and counts.hit_tokens
    require(ran, f"no batch, chunk or cache hit came about: {counts}")


def offloading_changes_nothing(settings: Settings) -> None:
    exact, deep = replace(settings, enable_deterministic_inference=True), replace(TINY, layers=5)
    held, offloaded = (
        answers(small_engine(exact, deep, cpu_offload_gb=size / GB), REQUESTS[:1])
        for size in (0, deep.layer_parameters)
    )
    require(held == offloaded, "answers differ under --cpu-offload-gb")


CASES = [
    *cases(model, dtype=[torch.float16], blocks=["qwen", "gpt2"]),
    Case(graphs_change_nothing),
    Case(exact_answers_ignore_the_batch),
    Case(offloading_changes_nothing),
]
