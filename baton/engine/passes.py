"""The buffers that a worker's models share, and each model's captured passes over them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.engine.plan import Limits
from baton.engine.steps import Captured, Inputs, omitted, uncaptured
from baton.engine.team import Team
from baton.kernels.buffers import Batch, LayerCache, Rows, SamplingState
from baton.kernels.device import Action
from baton.kernels.ops import Ops
from baton.models.architecture import Architecture
from baton.models.decoder import Model
from baton.models.spec import ModelSpec
from baton.models.workspace import Workspace


class Buffers:
    def __init__(
        self, spec: ModelSpec, ops: Ops, limits: Limits, team: Team, only_largest: bool
    ) -> None:
        self.ops, self.team, self._positions = ops, team, limits.max_length
        # Then every stage of a pipeline goes on from each token that is drawn.
        self.is_drafting = False
        device, vocab_size, drafting = ops.device, spec.architecture.vocab_size, limits.drafting
        self.capture = partial(Captured, ops, only_largest=only_largest)
        # A drafter reads the token after each position, so there is one more.
        self.state = SamplingState.allocate(limits.seats, limits.max_length + 1, vocab_size, device)

        ropes = (rope for each in spec.with_kv for rope in each.architecture.ropes)
        axes = 3 * any("mrope_section" in rope.parameters for rope in ropes)
        tentative = min(drafting.seats * (drafting.most + 1), limits.picked_rows) or 1
        capacities = [limits.rows, limits.rows, limits.picked_rows, tentative]
        inputs = Inputs(device, capacities, bool(limits.span), axes)
        # All rows; those whose logits are wanted; those whose logits are being computed; and
        # those that a recurrent state may have to forget.
        self.every, self.wanted, self.picks, self.tentative = inputs.feeds
        self.send = inputs.send
        self.tokens = device.zeros(limits.rows, dtype=torch.int32)
        self.drawn = device.zeros(limits.picked_rows, dtype=torch.int32)
        self.logits = self.picks.batch.rows(vocab_size, device)

    def workspace(
        self,
        model: Architecture,
        caches: Mapping[int, LayerCache],
        states: Mapping[int, Tensor],
        **options: Any,
    ) -> Workspace:
        every = self.every
        kept = caches, states, every.rows, every.coordinates
        return Workspace(model, self.ops, every.batch, self._positions, *kept, **options)

    def sampler(self, logits: Rows, state: SamplingState) -> Action:
        """The leader draws, so that no two ranks can disagree on a token."""
        picks, team = self.picks, self.team

        def sample(batch: Batch) -> None:
            self.ops.sample(self.drawn, logits.of(batch), batch, state)

        def lead() -> None:
            draw()
            if picks.count:
                team.tell(self.drawn[: picks.count], self.is_drafting)

        def follow() -> None:
            if picks.count and team.tell(drawn := self.drawn[: picks.count], self.is_drafting):
                batch = picks.batch.first(picks.count)
                state.history[batch.seats, batch.positions + 1] = drawn

        if not team.mesh.leads:
            return follow
        draw = self.capture(picks, sample)
        return lead if len(team.mesh.crew) > 1 else draw

    def feed_plainly(self, seats: np.ndarray, positions: np.ndarray, rows: np.ndarray) -> None:
        """Sends rows as if there were no media: each reaches to its position, and turns by it."""
        self.every.fill(seats, positions, rows, *[positions] * 4)
        self.send()


class Passes:
    def __init__(
        self,
        buffers: Buffers,
        model: Model | None,
        space: Workspace,
        logits: Rows,
        first: Callable[[Batch], None] | None = None,
    ) -> None:
        """`first` has ops to run before the model's. None is a model in a later stage."""
        self.buffers, every, wanted, picks = buffers, buffers.every, buffers.wanted, buffers.picks
        self.forward: Action
        if model is None:
            self.forward = self.finish = self.head = lambda: None
            return
        part = buffers.capture if model.is_captured else uncaptured
        apart = buffers.capture(every, first) if first and not model.is_captured else None

        def forward(batch: Batch) -> None:
            if first:
                apart() if apart else first(batch)
            model.forward(space, batch, buffers.tokens)

        self.forward = buffers.team.relayed(part(every, forward), every, model.share, space)
        last = part if model.share.is_last else omitted
        self.finish = last(wanted, lambda batch: model.finish(space, batch, wanted.rows))
        self.head = last(picks, lambda batch: model.head(space, logits, batch, picks.rows))
        self._hidden = partial(model.hidden, space)

    def hidden(self, row: int, count: int) -> np.ndarray:
        """Of rows of `finish`. It is complete once the device has been waited for."""
        return self.buffers.ops.device.read(self._hidden()[row : row + count].float())
