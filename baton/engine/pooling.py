"""Carries out plans for a model that does not generate. A prompt's last step gives its vector."""

from functools import partial

import numpy as np
import torch

from baton.cache.layout import PoolLayout
from baton.engine.kept import Kept
from baton.engine.plan import Limits, Outcome, Plan, Result
from baton.engine.steps import Captured, Inputs, omitted, rows_between, slots_for
from baton.engine.team import SOLO, Team
from baton.kernels.ops import Ops
from baton.models.decoder import Model
from baton.models.spec import ModelSpec
from baton.models.workspace import Workspace


class PoolingRunner:
    def __init__(
        self,
        spec: ModelSpec,
        model: Model,
        ops: Ops,
        layout: PoolLayout,
        pages: int,
        limits: Limits,
        drafter: Model | None = None,
        team: Team = SOLO,
        only_largest: bool = False,
    ) -> None:
        """It takes what Runner does."""
        architecture, device = spec.architecture, ops.device
        assert architecture.readout and spec.info.pooling and not drafter
        scales = (spec.kv_scales or model.kv_scales()) if spec.fp8_kv else {}
        self._kept = kept = Kept(spec, layout, pages, limits, scales, ops)
        self._device, self.blocks = device, kept.blocks
        self._method = architecture.readout.method
        self._has_types = architecture.token_types > 1

        # All rows, with their tokens' types and ids; those that are pooled; and the seats that end.
        capacities = [limits.rows, limits.rows, min(limits.seats, limits.rows)]
        self._inputs = Inputs(device, capacities, architecture.two_way, axes=2)
        every, wanted, picks = self._inputs.feeds
        self.slots = slots_for(spec, model, limits, device)
        space = Workspace(
            *(architecture, ops, every.batch, limits.max_length, kept.caches, kept.states),
            inlaid=every.rows,
            coordinates=every.coordinates,
            folded=device.zeros(limits.seats, architecture.width, dtype=torch.float32),
            low_ranks=self.slots.low_ranks if self.slots else {},
        )
        self._vectors = vectors = picks.batch.rows(spec.info.pooling.size, device)
        capture = partial(Captured, ops, only_largest=only_largest)
        forward = capture(every, lambda b: model.forward(space, b, every.coordinates[1]))
        self._forward = team.relayed(forward, every, model.share, space)
        last = capture if model.share.is_last else omitted
        self._finish = last(wanted, lambda b: model.finish(space, b, wanted.rows))
        self._head = last(picks, lambda b: model.head(space, vectors, b, picks.rows))

        # By seat: its prompt, that one's length, and where the second text of a pair begins.
        self._prompts: dict[int, list[int]] = {}
        self._lengths, self._seconds = np.zeros((2, limits.seats), np.int64)

    def run(self, plan: Plan) -> Outcome:
        self._device.enter()
        for seating in plan.seatings:
            seat, length = seating.seat, len(seating.tokens)
            self._prompts[seat], self._lengths[seat] = seating.tokens, length
            self._seconds[seat] = (self._has_types and seating.request.second_text) or length
            self._kept.restore(seat, seating.state)
            if self.slots:
                self.slots.seat(seat, seating.adapter_slot)
        self._kept.map(plan.mappings)
        ending = self._feed(plan)
        self._forward()
        for seat, blocks in plan.saves:
            self._kept.save(seat, blocks)
        self._finish()
        self._head()
        vectors = self._device.read(self._vectors.data[: len(ending)])
        result = Result(
            np.zeros_like(plan.seats), hidden=dict(zip(ending, vectors[:, None], strict=True))
        )
        wait = self._device.mark()

        def finished() -> Result:
            wait()
            return result

        return finished if self._device.queued else result

    def _feed(self, plan: Plan) -> list[int]:
        """Returns the indexes of those that end."""
        every, wanted, picks = self._inputs.feeds
        seats, positions, _ = rows_between(plan.seats, plan.starts, plan.ends)
        tokens: list[int] = []
        for seat, start, end in zip(
            *(c.tolist() for c in (plan.seats, plan.starts, plan.ends)), strict=True
        ):
            tokens += self._prompts[seat][start:end]
        lasts, types = self._lengths[seats] - 1, positions >= self._seconds[seats]
        every.fill(seats, positions, np.full(len(seats), -1), lasts, types, np.array(tokens))

        only = {"first": 0, "last": lasts}.get(self._method, positions)
        (rows,) = (positions == only).nonzero()
        wanted.fill(seats[rows], positions[rows], rows, lasts[rows])
        (ending,) = (plan.ends == self._lengths[plan.seats]).nonzero()
        picks.fill(plan.seats[ending])
        self._inputs.send()
        return list(ending.tolist())
