"""Engines and workers inside the test's own process."""

import asyncio
import contextlib
import functools
import os
from dataclasses import dataclass, field

from baton.config.settings import Settings
from baton.engine.assembly import assemble
from baton.engine.process import start_worker
from baton.engine.request import Reuse
from baton.protos.decode_pb2_grpc import add_DecodeServicer_to_server
from baton.services.decode.service import DecodeService


def in_loop(test):
    return functools.wraps(test)(lambda **given: asyncio.run(asyncio.wait_for(test(**given), 60)))


def settings_for(model, **flags):
    usual = {"weight_cache_dir": os.environ["BATON_WEIGHT_CACHE_DIR"], "max_total_tokens": 8192}
    return Settings(model_path=str(model), **usual | flags)


@dataclass
class Answer:
    """Two answers are equal when their tokens and all their logprobs are, to the bit."""

    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    prompt_scores: list = field(default_factory=list)
    finish: str | None = None
    reuse: Reuse = field(default=Reuse(), compare=False)

    def take(self, output):
        self.tokens += output.tokens
        self.scores += rows(output.scores) if output.scores else []
        self.prompt_scores += [row for part in output.prompt_scores for row in rows(part)]
        self.reuse, self.finish = output.reuse or self.reuse, output.finish


def rows(scores):
    """For each position: (chosen, top ids, top, asked)."""
    return list(zip(*(array.tolist() for array in vars(scores).values()), strict=True))


async def generate(engine, request):
    answer, outputs = Answer(), asyncio.Queue()
    job = engine.submit(request, sink=outputs.put_nowait)
    try:
        while not answer.finish:
            for output in await outputs.get():
                answer.take(output)
    finally:
        engine.abort(job)
    return answer


async def settle(engine):
    """Waits for the engine to be idle, with every page back."""
    cache = engine.scheduler.paging.cache
    await eventually(lambda: engine.scheduler.idle and cache.available == cache.capacity)


async def eventually(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)


@contextlib.asynccontextmanager
async def running_engine(model, **flags):
    built = assemble(settings_for(model, **flags))
    with contextlib.closing(built.team):
        async with asyncio.TaskGroup() as group:
            loop = group.create_task(built.engine.run())
            yield built.engine
            await settle(built.engine)
            loop.cancel()


def run(model, *rounds, **flags):
    """Runs each round's requests together on one new engine. Returns the answers and the counts."""

    async def main():
        async with running_engine(model, **flags) as engine:
            answers = []
            for requests in rounds:
                answers += await asyncio.gather(*(generate(engine, r) for r in requests))
        return answers, engine.scheduler.counts

    return asyncio.run(main())


@contextlib.asynccontextmanager
async def worker(role, model, serves=False, **flags):
    """With a real gRPC server and a real NIXL agent; and, if it `serves`, fit for a router."""
    member = await start_worker(role, settings := settings_for(model, **{"port": 0} | flags))
    if serves:
        member.server.add("Decode", add_DecodeServicer_to_server, DecodeService(member, settings))
    await member.server.start()
    async with asyncio.TaskGroup() as group:
        tasks = list(map(group.create_task, member.work()))
        try:
            yield member
            await member.before_stop()
        finally:
            for task in tasks:
                task.cancel()
            await member.server.stop()
            member.team.close()


def computed(member):
    return member.engine.scheduler.counts.computed_tokens


def series(member, name, **labels):
    return member.metrics.get_sample_value(name, labels) or 0
