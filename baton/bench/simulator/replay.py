"""Sends a trace through the router's placement to simulated workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import numpy as np

from baton.bench.datasets import BLOCK_TOKENS, Traced
from baton.bench.simulator.clock import Clock
from baton.bench.simulator.model import Costs, Layout
from baton.bench.simulator.worker import Worker, World
from baton.bench.statistics import describe
from baton.engine.request import Outputs, Request, Source
from baton.protos.member_pb2 import PageFormat, WorkerInfo
from baton.services.router.placement import board
from baton.services.router.placement.choice import Policy


@dataclass
class Answer:
    traced: Traced
    arrived: float
    booking: board.Booking
    first: float | None = None
    last: float = 0.0
    cached_tokens: int = 0

    @property
    def latency_ms(self) -> dict[str, float]:
        assert self.first is not None
        first, last = (self.first - self.arrived) * 1000, (self.last - self.arrived) * 1000
        tpot = (last - first) / max(self.traced.output_length - 1, 1)
        return {"ttft": first, "tpot": tpot, "e2e": last}


@dataclass(frozen=True)
class Outcome:
    hit_rate: float
    latency_ms: dict[str, dict[str, float]]
    # Requests a second, and their share of all.
    goodput: float
    within_slo: float
    # The busiest worker over its role's mean: in computed tokens, and in output tokens.
    busiest_prefill: float | None
    busiest_decode: float | None


def prompt_of(traced: Traced, number: int) -> list[int]:
    """Blocks have odd tokens, and what a request has beyond its blocks even ones. Answers are 0."""
    tokens: list[int] = []
    for block in traced.hash_ids:
        tokens += [2 * block + 1] * BLOCK_TOKENS
    return (tokens + [2 * number + 2] * (traced.input_length - len(tokens)))[: traced.input_length]


def survey(trace: Sequence[Traced], page_size: int) -> tuple[int, float]:
    """The tokens of all distinct pages, and the hit rate of one cache that forgets nothing."""
    seen: set[tuple[int, int]] = set()
    per_block, hits = BLOCK_TOKENS // page_size, 0
    for traced in trace:
        pages = [(block, part) for block in traced.hash_ids for part in range(per_block)]
        usable = pages[: (traced.input_length - 1) // page_size]
        hits += len(list(takewhile(seen.__contains__, usable)))
        seen.update(pages[: traced.input_length // page_size])
    return len(seen) * page_size, hits * page_size / sum(t.input_length for t in trace)


class Replay:
    def __init__(self, layout: Layout, costs: Costs, policy: Policy) -> None:
        clock = Clock()
        self._world = world = World(clock, layout, costs, board.Board(policy, True, clock))
        info = WorkerInfo(
            page_format=PageFormat(page_size=layout.page_size),
            pool_tokens=layout.pool_tokens,
            host_tokens=layout.host_tokens,
            storage_id="shared" if layout.storage_tokens else "",
            max_running_requests=layout.seats,
            caches_prefixes=True,
        )
        counts = {"prefill": layout.prefill_workers, "decode": layout.decode_workers}
        self._roles = {
            role: [Worker(f"{role}-{number}", world) for number in range(count)]
            for role, count in counts.items()
        }
        seated = [board.Worker(w.id, role, info) for role, of in self._roles.items() for w in of]
        world.workers = {worker.id: worker for of in self._roles.values() for worker in of}
        world.board.seat(seated)
        self._hasher, self._sink = world.hasher(), self._take
        self._answers: list[Answer] = []
        self._on_answer: Callable[[], None] = lambda: None

    def run(
        self,
        trace: Sequence[Traced],
        speedup: float,
        slo: Mapping[str, float],
        on_answer: Callable[[], None] = lambda: None,
    ) -> Outcome:
        clock, self._on_answer = self._world.clock, on_answer
        for traced in trace:
            arrival = (traced.timestamp - trace[0].timestamp) / 1000 / speedup
            clock.after(arrival, partial(self._dispatch, traced))
        clock.run()
        assert all(worker.scheduler.idle for worker in self._world.workers.values())

        latencies = [answer.latency_ms for answer in self._answers]
        met = sum(all(own[name] <= bound for name, bound in slo.items()) for own in latencies)
        cached = sum(answer.cached_tokens for answer in self._answers)
        prefills, decodes = ([w.scheduler.counts for w in of] for of in self._roles.values())
        return Outcome(
            hit_rate=cached / sum(traced.input_length for traced in trace),
            latency_ms={name: describe([own[name] for own in latencies]) for name in latencies[0]},
            goodput=met / max(answer.last for answer in self._answers),
            within_slo=met / len(trace),
            busiest_prefill=busiest([counts.computed_tokens for counts in prefills]),
            busiest_decode=busiest([counts.generated_tokens for counts in decodes]),
        )

    def _dispatch(self, traced: Traced) -> None:
        number, world = len(self._answers), self._world
        prompt = prompt_of(traced, number)
        hashes = self._hasher.extend([], prompt[:-1], "")
        booking = world.board.place(board.Want(hashes, len(prompt), traced.output_length))
        self._answers.append(Answer(traced, world.clock(), booking))
        sources = [Source(*source) for source in booking.sources]
        request = Request(
            prompt, traced.output_length, sources=sources, skip_storage=booking.skip_storage
        )
        world.workers[booking.decode].submit(request, number, self._sink)

    def _take(self, outputs: Outputs) -> None:
        for output in outputs.others:
            answer, now = self._answers[output.key], self._world.clock()
            if output.reuse:
                answer.cached_tokens = output.reuse.cached_tokens
            if answer.first is None:
                answer.first = now
                answer.booking.filled()
            if output.finish:
                answer.last = now
                answer.booking.end()
                self._on_answer()


def busiest(work: Sequence[int]) -> float | None:
    return float(max(work) / np.mean(work)) if any(work) else None
