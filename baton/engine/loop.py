"""The step loop. Scheduling runs on the event loop, and the model on a thread beside it."""

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

from baton.engine.job import Job, Sink
from baton.engine.plan import Plan, Result
from baton.engine.request import Output, Request
from baton.engine.scheduler import Scheduler

# One step runs while the next is queued behind it, so that the model never waits for Python.
STEPS_IN_FLIGHT = 2


class Engine:
    def __init__(
        self, scheduler: Scheduler, run_step: Callable[[Plan], Result], vocab_size: int
    ) -> None:
        self.scheduler = scheduler
        # Brings a job's pages from its source, and ends with `scheduler.end_fill`.
        self.fetch: Callable[[Job], Coroutine[Any, Any, None]] | None = None
        self._run_step, self._vocab_size = run_step, vocab_size
        self._fills: dict[Job, asyncio.Task[None]] = {}
        self._woken, self._turned = asyncio.Event(), asyncio.Event()
        # Its pages may let a waiting job in, even if no step follows.
        scheduler.on_preempted = self.wake

    def submit(self, request: Request, key: int = 0, sink: Sink | None = None) -> Job:
        """Raises ValueError for what would take a kernel out of its buffers."""
        sampling, logprobs = request.sampling, request.logprobs
        asked = chain(logprobs.token_ids, [max(logprobs.top - 1, 0)]) if logprobs else ()
        ids = [*request.prompt, *request.output, *sampling.logit_bias, *sampling.stop_token_ids]
        if not all(0 <= token < self._vocab_size for token in chain(ids, asked)):
            raise ValueError(f"a token id is outside the vocabulary of {self._vocab_size}")
        job = Job(request, key, sink)
        self.scheduler.add(job)
        self.wake()
        return job

    def abort(self, job: Job) -> None:
        if fill := self._fills.get(job):
            fill.cancel()
        self.scheduler.abort(job)
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    async def turn(self) -> None:
        """Waits until the loop has next run, after which any job may have changed."""
        await self._turned.wait()

    async def flush_cache(self, timeout: float) -> bool:
        """False if requests are still running after the timeout."""
        scheduler = self.scheduler
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not scheduler.idle:
                    await self.turn()
        # Ended jobs only wait for their last step, however long it is.
        while not scheduler.idle:
            if scheduler.waiting or not all(job.ended for job in scheduler.running.values()):
                return False
            await self.turn()
        scheduler.paging.cache.flush()
        return True

    async def run(self) -> None:
        loop, scheduler = asyncio.get_running_loop(), self.scheduler
        device = ThreadPoolExecutor(1, "step")
        flights: deque[asyncio.Future[Result]] = deque()
        async with asyncio.TaskGroup() as fills:
            while True:
                while flights and flights[0].done():
                    deliver(scheduler.commit(flights.popleft().result()))
                for job in scheduler.admit():
                    self._start_fill(fills, job)
                while len(flights) < STEPS_IN_FLIGHT and (plan := scheduler.plan()):
                    flights.append(loop.run_in_executor(device, self._run_step, plan))
                    flights[-1].add_done_callback(lambda _: self.wake())
                self._turned.set()
                self._turned.clear()
                await self._woken.wait()
                self._woken.clear()

    def _start_fill(self, fills: asyncio.TaskGroup, job: Job) -> None:
        def ended(_: object) -> None:
            del self._fills[job]
            self.wake()

        assert self.fetch, "a request has a source, but the engine cannot fetch"
        self._fills[job] = fills.create_task(self.fetch(job))
        self._fills[job].add_done_callback(ended)


def deliver(outputs: list[tuple[Job, Output]]) -> None:
    """Each sink gets all of its outputs in one call."""
    by_sink: dict[Sink, list[Output]] = defaultdict(list)
    for job, output in outputs:
        if job.sink:
            by_sink[job.sink].append(output)
    for sink, its_outputs in by_sink.items():
        sink(its_outputs)
