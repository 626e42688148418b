"""Serves each router's stream of requests."""

import asyncio
from collections.abc import AsyncIterator

from baton.cluster.rpc import Context
from baton.engine.job import Job
from baton.engine.loop import Engine
from baton.engine.request import Outputs
from baton.protos import decode_pb2 as pb
from baton.protos.decode_pb2_grpc import DecodeServicer
from baton.services.decode.wire import read_submit, write_refusal, write_steps


class DecodeService(DecodeServicer):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def Run(self, commands: AsyncIterator[pb.Command], context: Context) -> None:  # type: ignore[override]
        stream = RouterStream(self._engine)
        writer = asyncio.create_task(stream.write_to(context))
        try:
            async for command in commands:
                stream.obey(command)
        finally:
            writer.cancel()
            stream.abort_all()


class RouterStream:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._jobs: dict[int, Job] = {}
        # One object for all jobs, which lets the scheduler group them cheaply.
        self._sink = self._take
        # Unbounded, so that a slow router never stalls a step.
        self._steps: asyncio.Queue[pb.Step] = asyncio.Queue()

    def obey(self, command: pb.Command) -> None:
        if command.HasField("submit"):
            attempt = command.submit.attempt
            try:
                request = read_submit(command.submit)
                self._jobs[attempt] = self._engine.submit(request, attempt, self._sink)
            except ValueError as error:
                self._steps.put_nowait(write_refusal(attempt, str(error)))
        elif job := self._jobs.pop(command.abort, None):
            self._engine.abort(job)

    def abort_all(self) -> None:
        for job in self._jobs.values():
            self._engine.abort(job)

    async def write_to(self, context: Context) -> None:
        while True:
            await context.write(await self._steps.get())

    def _take(self, outputs: Outputs) -> None:
        for output in outputs.others:
            if output.finish:
                del self._jobs[output.key]
        for step in write_steps(outputs):
            self._steps.put_nowait(step)
