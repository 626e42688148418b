"""`baton bench one-batch` and `offline`: the engine alone, beside the machine's limits."""

import asyncio
import secrets
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import numpy as np

from baton.bench import report
from baton.bench.engine import complete, decode_seconds, driving, prefill_seconds, run_together
from baton.bench.limits import Roofline
from baton.bench.load import play
from baton.bench.machine import measure_machine
from baton.bench.report import figure, with_range
from baton.bench.shapes import Shape, chosen_shapes
from baton.bench.statistics import Spread, summarize
from baton.bench.workloads import Chat, Turn, synthetic
from baton.config.devices import choose_device
from baton.config.errors import StartupError
from baton.config.settings import ModelFlags, Settings
from baton.config.speculation_flags import SpeculationFlags
from baton.config.worker_flags import EngineFlags, GpuFlags
from baton.engine.assembly import assemble
from baton.engine.part import keep_to_node
from baton.kernels.backends import gpu_for
from baton.kernels.device import HOST
from baton.models.spec import read_spec

RATE_HEADER = ("Tokens/s", "Limit", "Share")


@dataclass(frozen=True)
class Rate:
    tokens_per_second: Spread
    limit: float
    share: float

    @classmethod
    def of(cls, tokens: int, seconds: Iterable[float], least_seconds: float) -> "Rate":
        spread, limit = Spread.of(tokens / each for each in seconds), tokens / least_seconds
        return cls(spread, limit, spread.median / limit)

    @property
    def cells(self) -> list[str]:
        return [with_range(self.tokens_per_second), figure(self.limit), f"{self.share:.0%}"]


class Bench:
    """A measured machine, and an engine on it."""

    def __init__(self, flags: Namespace, settings: Settings, shapes: Iterable[Shape]) -> None:
        report.check_writable(flags.output_file)
        settings = choose_device(settings)
        spec = read_spec(settings)
        if (longest := max(shape.longest for shape in shapes)) > spec.info.context_length:
            raise StartupError(
                f"a request of {longest} tokens does not fit "
                f"this model's context of {spec.info.context_length}"
            )
        self._flags, self._settings, self._ids = flags, settings, range(spec.info.vocab_size)
        self._seed = secrets.randbits(48) if flags.seed is None else flags.seed
        self._rng = np.random.default_rng(self._seed)

        print("measuring the machine, then loading the model", file=sys.stderr)
        keep_to_node(settings)
        given = (giga and giga * 1e9 for giga in (flags.bandwidth_gbs, flags.matmul_gflops))
        self._machine = machine = measure_machine(gpu_for(settings) or HOST, *given)
        self.roofline = Roofline(
            *(spec.architecture, spec.kv_dtype.itemsize, machine.bytes_per_s, machine.flops),
            (spec.bytes_per_weight, spec.bytes_per_table_weight),
        )
        where = f"Cores: {machine.cores}" if settings.device == "cpu" else f"GPU: {machine.device}"
        print(
            f"{where}. Read bandwidth: {figure(machine.bytes_per_s / 1e9)} GB/s. "
            f"Matmul: {figure(machine.flops / 1e9)} GFLOPS."
        )
        self.engine = assemble(settings).engine

    def rounds(self, shape: Shape) -> Iterator[list[Chat]]:
        return synthetic(shape, self._rng, self._ids)

    def batch(self, shape: Shape) -> list[Turn]:
        return [chat.turns[0] for chat in next(self.rounds(shape))]

    async def warm_up(self, shape: Shape) -> None:
        """A short likeness of the workload pages the weights in and starts the threads."""
        short = Shape(min(shape.chats, 16), min(shape.input_len, 64), min(shape.output_len, 8))
        await run_together(self.engine, self.batch(short))

    def write(self, results: Mapping[str, Any]) -> None:
        groups = ModelFlags, EngineFlags, SpeculationFlags, GpuFlags
        names = (f.name for group in groups for f in fields(group))
        settings = {name: getattr(self._settings, name) for name in names}
        head = {"seed": self._seed, "settings": settings, "machine": self._machine}
        report.write_json(self._flags.output_file, self._flags.mode, {**head, **results})


@dataclass(frozen=True)
class Phase:
    ms: float
    rate: Rate

    @classmethod
    def of(cls, tokens: int, seconds: Sequence[float], least_seconds: float) -> "Phase":
        return cls(1000 * median(seconds), Rate.of(tokens, seconds, least_seconds))


def one_batch(flags: Namespace, settings: Settings) -> None:
    sizes = product(flags.batch_size, flags.input_len, flags.output_len)
    shapes = [Shape(*its_sizes) for its_sizes in sizes]
    bench = Bench(flags, settings, shapes)
    batches, rows = [], []

    async def measure() -> None:
        for shape in shapes:
            phases = await time_batch(bench, shape, flags.rounds)
            sizes = {
                "batch_size": shape.chats,
                "input_len": shape.input_len,
                "output_len": shape.output_len,
            }
            batches.append({**sizes, **phases})
            for name, phase in phases.items():
                rows.append([name, *map(str, sizes.values()), figure(phase.ms), *phase.rate.cells])

    asyncio.run(driving(bench.engine, measure()))
    report.print_table(["Phase", "Batch", "In", "Out", "ms", *RATE_HEADER], rows)
    bench.write({"batches": batches})


async def time_batch(bench: Bench, shape: Shape, rounds: int) -> dict[str, Phase]:
    size, length, least = shape.chats, shape.input_len, bench.roofline.step_seconds
    prefills, steps = [], []
    with report.progress(
        f"batch of {size}, {length} in, {shape.output_len} out", rounds
    ) as advance:
        await bench.warm_up(shape)
        for _ in range(rounds):
            turns = bench.batch(shape)
            prefills.append(await prefill_seconds(bench.engine, turns))
            if shape.output_len > 1:
                # The prompts are cached now, so all of them start decoding at about one time.
                steps.append(median(await decode_seconds(bench.engine, turns)))
            advance()
    phases = {"prefill": Phase.of(size * length, prefills, least(size, 0, length))}
    if steps:
        middle = length + (shape.output_len - 2) // 2
        phases["decode"] = Phase.of(size, steps, least(size, middle, 1))
    return phases


def offline(flags: Namespace, settings: Settings) -> None:
    shapes = chosen_shapes(flags)
    bench = Bench(flags, settings, shapes.values())
    workloads, rows = {}, []

    async def measure() -> None:
        for name, shape in shapes.items():
            await bench.warm_up(shape)
            rounds, send = [], partial(complete, bench.engine)
            for number in range(1, flags.rounds + 1):
                chats = next(bench.rounds(shape))
                label = f"{name}, round {number} of {flags.rounds}"
                with report.progress(label, shape.chats * shape.turns) as advance:
                    rounds.append(await play(chats, shape.concurrency, send, advance))
            seconds, least = [r.seconds for r in rounds], bench.roofline.workload_seconds(shape)
            rate = Rate.of(shape.counted_tokens, seconds, least)
            workloads[name] = {
                "shape": shape,
                "counted": shape.counted,
                "rate": rate,
                "summary": summarize(rounds, slo={}),
            }
            rows.append([name, shape.counted, figure(median(seconds)), *rate.cells])

    asyncio.run(driving(bench.engine, measure()))
    report.print_table(["Workload", "Counted", "Seconds", *RATE_HEADER], rows)
    bench.write({"workloads": workloads})
