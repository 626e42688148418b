"""Before a GPU serves, its captured steps and the reference ops run the same small batch."""

from dataclasses import replace

import numpy as np

from baton.cache.layout import PoolLayout
from baton.config.errors import StartupError
from baton.engine.plan import Limits, Plan, Result, Seating
from baton.engine.pooling import PoolingRunner
from baton.engine.request import Logprobs, Request
from baton.engine.runner import Runner, runner_for
from baton.engine.team import SOLO, Team
from baton.kernels.ops import Ops
from baton.kernels.reference.ops import ReferenceOps
from baton.models.decoder import Model
from baton.models.spec import ModelSpec

# The first is long enough for its keys to be split.
PROMPT_LENGTHS = (150, 2, 21)
COMPARED_TOKENS = 512
# 16-bit rounding makes a few hundredths, and a wrong kernel about 1.
TOLERANCE = 0.2


def compare_with_reference(
    runner: Runner | PoolingRunner,
    spec: ModelSpec,
    model: Model,
    ops: Ops,
    layout: PoolLayout,
    limits: Limits,
    team: Team = SOLO,
) -> float:
    """Returns the largest relative difference between their logits."""
    room = len(runner.blocks) // len(layout.groups)
    lengths = [min(PROMPT_LENGTHS[0], limits.max_length - 1, room * layout.page_size)]
    pages = -(-lengths[0] // layout.page_size)
    if min(limits.seats, limits.rows, room // pages) >= 3:
        lengths += [min(length, lengths[0]) for length in PROMPT_LENGTHS[1:]]
    small = Limits(len(lengths), min(limits.rows, 256), True, lengths[0] + 1)
    sizes = pages, len(layout.groups), small.rows, spec.info.vocab_size
    plans = trial_plans(lengths, *sizes, whole=spec.architecture.two_way)
    plain = ReferenceOps(ops.device)
    reference = runner_for(spec)(spec, model, plain, layout, 3 * pages, small, team=team)
    results = results_of(runner, plans), results_of(reference, plans)
    if not team.mesh.leads:
        return 0.0
    got, expected = map(logits_of, results)

    errors = np.linalg.norm(got - expected, axis=1) / (np.linalg.norm(expected, axis=1) + 1e-3)
    if not errors.max() <= TOLERANCE:
        finite = np.isfinite(errors.max())
        raise StartupError(
            f"on {ops.device.name}, the logits of a trial batch "
            + (f"differ from the reference ops' by {errors.max():.0%}" if finite else "overflow")
            + f" in {spec.dtype_name}; `baton check --gpu` names the kernel at fault, if any, "
            "and --kernel-backend reference runs the model without them"
        )
    return float(errors.max())


def trial_plans(
    lengths: list[int], pages: int, groups: int, rows: int, vocab: int, whole: bool = False
) -> list[Plan]:
    """All but each prompt's last token in chunks; the last tokens together; the first's alone.

    Or each prompt `whole`, for an encoder.
    """

    def plan(seats: list[int], starts: list[int], ends: list[int], draws: bool) -> Plan:
        columns = np.array(seats), np.array(starts), np.array(ends), np.full(len(seats), draws)
        return Plan([], [], *columns, {})

    seats, lasts = list(range(len(lengths))), [length - 1 for length in lengths]
    plans = [
        plan([seat], [start], [min(start + rows, lasts[seat])], False)
        for seat in seats
        for start in range(0, lasts[seat], rows)
    ]
    plans += [plan(seats, lasts, lengths, True), plan([0], lasts[:1], lengths[:1], True)]
    if whole:
        plans = [plan([seat], [0], [length], False) for seat, length in enumerate(lengths)]

    random = np.random.default_rng(0)
    asked = Logprobs(token_ids=tuple(random.integers(vocab, size=COMPARED_TOKENS).tolist()))
    prompts = [random.integers(vocab, size=length).tolist() for length in lengths]
    seatings = [Seating(n, Request(p, 1, logprobs=asked), p) for n, p in enumerate(prompts)]
    blocks = np.arange(len(seats) * pages * groups).reshape(len(seats), pages, groups)
    mappings = [(seat, n, group, int(block)) for (seat, n, group), block in np.ndenumerate(blocks)]
    return [replace(plans[0], seatings=seatings, mappings=mappings), *plans[1:]]


def results_of(runner: Runner | PoolingRunner, plans: list[Plan]) -> list[Result]:
    return [outcome() if callable(outcome) else outcome for outcome in map(runner.run, plans)]


def logits_of(results: list[Result]) -> np.ndarray:
    """For each token that is drawn, about their mean; or else all vectors, as one row."""
    if vectors := [vector for result in results for vector in result.hidden.values()]:
        return np.concatenate(vectors, axis=1)
    rows = np.array([scores.asked[0] for result in results for scores in result.scores.values()])
    return np.asarray(rows - rows.mean(axis=1, keepdims=True))
