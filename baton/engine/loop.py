"""The step loop. Scheduling runs on the event loop, and the model on a thread beside it."""

import asyncio
import contextlib
import operator
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np

from baton.engine.drafts.referee import JobReferee
from baton.engine.fills.order import fill_order
from baton.engine.gate import Gate
from baton.engine.job import Job, Sink
from baton.engine.plan import Masks, Outcome, Plan, Result
from baton.engine.request import Blame, Outputs, Request, Source
from baton.engine.scheduler import Deliveries, Scheduler
from baton.engine.tiers.lower import LowerTiers

if TYPE_CHECKING:
    from baton.engine.guides.guides import Guides
    from baton.engine.media import Embedder


class StepThread:
    """Runs plans in order. An executor's futures would cost as much as planning a step.

    A second thread waits for a GPU's results, so that the first can launch the next step meanwhile.
    """

    def __init__(self, run_step: Callable[[Plan], Outcome], on_result: Callable[[], None]) -> None:
        self._plans: SimpleQueue[Plan | None] = SimpleQueue()
        self._waits: SimpleQueue[Callable[[], Result] | None] = SimpleQueue()
        self._results: deque[Result | Exception] = deque()
        self.launch = self._plans.put
        self._announce = partial(asyncio.get_running_loop().call_soon_threadsafe, on_result)
        for name, work in (
            ("step", partial(self._serve, self._plans, run_step)),
            ("results", partial(self._serve, self._waits, operator.call)),
        ):
            threading.Thread(target=work, name=name, daemon=True).start()

    def results(self) -> Iterator[Result]:
        while self._results:
            if isinstance(result := self._results.popleft(), Exception):
                raise result
            yield result

    def close(self) -> None:
        self._plans.put(None)
        self._waits.put(None)

    def _serve(self, queue: SimpleQueue[Any], work: Callable[[Any], Outcome]) -> None:
        while item := queue.get():
            try:
                if callable(outcome := work(item)):
                    self._waits.put(outcome)
                    continue
                self._results.append(outcome)
            except Exception as error:
                self._results.append(error)
            with contextlib.suppress(RuntimeError):  # The event loop has closed.
                self._announce()


class Engine:
    def __init__(
        self, scheduler: Scheduler, run_step: Callable[[Plan], Outcome], vocab_size: int
    ) -> None:
        self.scheduler = scheduler
        self.tiers: LowerTiers | None = None
        # Asks a peer for a job's pages. False if a late write may spoil them.
        self.ask: Callable[[Job, Source], Awaitable[bool]] | None = None
        self.guides: Guides | None = None
        self.embedder: Embedder | None = None
        # In order: whatever holds pages comes before the cache that it holds them in.
        self.flushers: list[Callable[[], None]] = [scheduler.paging.cache.flush]
        self.run_step, self.vocab_size = run_step, vocab_size
        self._fills: dict[Job, asyncio.Task[None]] = {}
        self._compiles: dict[Job, asyncio.Task[None]] = {}
        # Is told of each plan before it is run.
        self.announce: Callable[[Plan], None] = lambda plan: None
        self.before_seating: list[Callable[[], None]] = []
        self.gate = Gate(self)
        # The label that an update has given the weights.
        self.weight_version: str | None = None
        self._holds = 0
        self._woken, self._turned = asyncio.Event(), asyncio.Event()
        # Its pages may let a waiting job in, even if no step follows.
        scheduler.on_preempted = self.wake

    def submit(self, request: Request, key: int = 0, sink: Sink | None = None) -> Job:
        """Raises ValueError for what would take a kernel out of its buffers."""
        sampling, logprobs = request.sampling, request.logprobs
        asked = chain(logprobs.token_ids, [max(logprobs.top - 1, 0)]) if logprobs else ()
        ids = [*request.prompt, *request.output, *sampling.logit_bias, *sampling.stop_token_ids]
        ids += asked
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise ValueError(f"a token id is outside the vocabulary of {self.vocab_size}")
        if request.guidance and not (self.guides and self.guides.lexicon):
            raise ValueError("this worker has not been told the tokenizer that a grammar needs")
        if request.adapter and not self.scheduler.limits.adapters:
            raise ValueError("this worker was started without --enable-lora")
        if request.routes_start is not None and not self.scheduler.limits.reports_routes:
            raise ValueError("this worker does not report routed experts")
        job = Job(request, key, sink)
        self.scheduler.add(job)
        if request.guidance:
            self._compiles[job] = asyncio.create_task(self._find_guide(job))
        self.wake()
        return job

    async def _find_guide(self, job: Job) -> None:
        assert self.guides
        try:
            job.guide = await self.guides.start(job.request)
        except ValueError as error:
            self.fail(job, str(error))
        self._compiles.pop(job, None)
        self.wake()

    def fail(self, job: Job, failure: str, blames: Blame = "request") -> None:
        if not job.ended:  # An abort may cross the error.
            self.abort(job)
            deliver({job.sink: Outputs(others=[job.fail(failure, blames)])})

    def abort(self, job: Job) -> None:
        if task := self._fills.get(job) or self._compiles.pop(job, None):
            task.cancel()
        self.scheduler.abort(job)
        self.wake()

    async def stop_fills(self) -> None:
        """Their jobs go back to the queue."""
        if fills := dict(self._fills):
            for task in fills.values():
                task.cancel()
            await asyncio.wait(fills.values())
        for job in fills:
            if job.fill_until is not None:
                self.scheduler.end_fill(job, spoiled=True)

    def wake(self) -> None:
        self._woken.set()

    async def turn(self) -> None:
        """Waits until the loop has next run, after which any job may have changed."""
        await self._turned.wait()

    @contextlib.asynccontextmanager
    async def between_steps(self) -> AsyncIterator[None]:
        """No step is in flight inside the block."""
        self._holds += 1
        try:
            while self.scheduler.in_flight:
                await self.turn()
            yield
        finally:
            self._holds -= 1
            self.wake()

    async def flush_cache(self, timeout: float) -> bool:
        """False if requests are still running after the timeout."""
        is_retracted = self.gate.is_closed and not self.scheduler.running
        if may := is_retracted or await self._rests(timeout):
            self.flush()
        return may

    def flush(self) -> None:
        for flush in self.flushers:
            flush()

    async def _rests(self, timeout: float) -> bool:
        scheduler = self.scheduler
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not scheduler.idle:
                    await self.turn()
        if self.tiers:
            await self.tiers.drain()
        # Ended jobs only wait for their last step, however long it is.
        while not scheduler.idle:
            if scheduler.waiting or not all(job.ended for job in scheduler.running.values()):
                return False
            await self.turn()
        return True

    async def run(self) -> None:
        scheduler = self.scheduler
        referee = JobReferee(scheduler.running, self._masks_for)
        with contextlib.closing(StepThread(lambda plan: self.run_step(plan), self.wake)) as device:
            async with asyncio.TaskGroup() as fills:
                if self.tiers:
                    fills.create_task(self.tiers.run())
                while True:
                    for result in device.results():
                        deliver(scheduler.commit(result))
                    for review in self.before_seating:
                        review()
                    for job in scheduler.admit():
                        self._start_fill(fills, job)
                    is_held = self._holds or self.gate.is_closed
                    most = 0 if is_held else scheduler.limits.steps_in_flight
                    while scheduler.in_flight < most and (plan := scheduler.plan()):
                        self.announce(plan)
                        device.launch(replace(plan, referee=referee) if plan.drafts else plan)
                    self._send_masks()
                    self._turned.set()
                    self._turned.clear()
                    await self._woken.wait()
                    self._woken.clear()

    def _send_masks(self) -> None:
        if self.guides and (unmasked := self.scheduler.unmasked()):
            masks, jobs = unmasked
            masks.set_result(self._masks_for(jobs))

    def _masks_for(self, jobs: Sequence[Job]) -> Masks:
        assert self.guides
        bits = self.guides.masks([job.guide for job in jobs if job.guide])
        return Masks(np.array([job.seat for job in jobs], np.int64), bits)

    def _start_fill(self, fills: asyncio.TaskGroup, job: Job) -> None:
        def ended(fill: asyncio.Task[None]) -> None:
            if self._fills.get(job) is fill:  # A job whose pages were spoiled may have its next.
                del self._fills[job]
            self.wake()

        self._fills[job] = fills.create_task(self._fill(job), context=job.context)
        self._fills[job].add_done_callback(ended)

    async def _fill(self, job: Job) -> None:
        sound = True
        for place in fill_order(job, self.scheduler.paging.page_size):
            if isinstance(place, Source):
                assert self.ask, "a request has a source, but the engine has no peers"
                if not (sound := await self.ask(job, place)):
                    break
            elif self.tiers:
                await self.tiers.load(job, place)
        if sound and job.unread_media:
            assert self.embedder
            try:
                await self.embedder.prepare(job)
            except ValueError as error:
                self.fail(job, str(error))
        self.scheduler.end_fill(job, spoiled=not sound)


def deliver(deliveries: Deliveries) -> None:
    for sink, outputs in deliveries.items():
        if sink:
            sink(outputs)
