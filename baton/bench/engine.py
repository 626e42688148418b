"""Times an engine in this process, from the outside: requests in, and outputs to a sink."""

import asyncio
import time
from collections.abc import Coroutine, Sequence
from itertools import pairwise
from typing import Any, TypeVar

from baton.bench.load import Answer
from baton.bench.workloads import Turn
from baton.config.errors import StartupError
from baton.engine.loop import Engine
from baton.engine.request import Outputs, Request

Result = TypeVar("Result")
# Seconds after submitting, and what a step gave then.
Delivery = tuple[float, Outputs]


async def driving(engine: Engine, work: Coroutine[Any, Any, Result]) -> Result:
    """Runs the engine until the work is done. A failure of either ends both."""
    steps, task = asyncio.create_task(engine.run()), asyncio.create_task(work)
    try:
        await asyncio.wait([steps, task], return_when=asyncio.FIRST_COMPLETED)
        if steps.done():
            steps.result()
        return task.result()
    finally:
        steps.cancel()
        task.cancel()
        await asyncio.wait([steps, task])


async def run_together(engine: Engine, turns: Sequence[Turn]) -> list[Delivery]:
    """Greedy, and with no stop token."""
    deliveries: list[Delivery] = []
    unfinished, done = set(range(len(turns))), asyncio.Event()

    def sink(outputs: Outputs) -> None:
        deliveries.append((time.perf_counter() - began, outputs))
        unfinished.difference_update(output.key for output in outputs if output.finish)
        if not unfinished:
            done.set()

    requests = []
    for turn in turns:
        assert not isinstance(turn.prompt, str), "the engine has no tokenizer"
        requests.append(Request(turn.prompt.tolist(), turn.output_len))
    began = time.perf_counter()
    try:
        for key, request in enumerate(requests):
            engine.submit(request, key, sink)
    except ValueError as error:
        raise StartupError(str(error)) from None
    await done.wait()
    return deliveries


async def complete(engine: Engine, turn: Turn) -> Answer:
    deliveries = await run_together(engine, [turn])
    times = [at for at, _ in deliveries]
    outputs = [output for _, its_outputs in deliveries for output in its_outputs]
    cached = max((output.reuse.device_tokens for output in outputs if output.reuse), default=0)
    tokens = sum(len(output.tokens) for output in outputs)
    return Answer(times, times[-1], len(turn.prompt), tokens, cached)


async def prefill_seconds(engine: Engine, turns: Sequence[Turn]) -> float:
    """Each prompt gets one token, so that no decoding shares the steps of a later prompt."""
    deliveries = await run_together(engine, [Turn(turn.prompt, 1) for turn in turns])
    return deliveries[-1][0]


async def decode_seconds(engine: Engine, turns: Sequence[Turn]) -> list[float]:
    """The time per token of each step in which the whole batch decoded."""

    def whole(outputs: Outputs) -> bool:
        return len({output.key for output in outputs}) == len(turns)

    steps = [
        (at - before) * len(turns) / sum(len(output.tokens) for output in outputs)
        for (before, earlier), (at, outputs) in pairwise(await run_together(engine, turns))
        if whole(earlier) and whole(outputs)
    ]
    if not steps:
        raise StartupError(
            f"the {len(turns)} requests never decoded in one step; raise --output-len, or make "
            "room with --max-running-requests, --max-total-tokens or --chunked-prefill-size"
        )
    return steps
