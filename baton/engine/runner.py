"""Carries out plans: fills the step buffers, replays the captured ops, and asks for the results.

Only a step with drafts waits for the device. Tokens pass from one step to the next there, in the
history.
"""

import numpy as np

from baton.cache.layout import PoolLayout
from baton.engine.drafts.drafters import drafter_for
from baton.engine.drafts.verifier import Verifier
from baton.engine.draws import Draws, Listener
from baton.engine.inlays import Inlays
from baton.engine.kept import Kept
from baton.engine.passes import Buffers, Passes
from baton.engine.plan import SCORED_ROWS, Limits, Outcome, Plan, Result, Seating
from baton.engine.pooling import PoolingRunner
from baton.engine.request import Scores
from baton.engine.routes import Routes
from baton.engine.steps import rows_between, slots_for
from baton.engine.team import SOLO, Team
from baton.kernels.buffers import Batch
from baton.kernels.ops import Ops
from baton.models.decoder import Model
from baton.models.spec import ModelSpec


class Runner:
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
        """`only_largest` captures one bucket, which takes as much memory as all of them."""
        scales = (spec.kv_scales or model.kv_scales()) if spec.fp8_kv else {}
        self._kept = kept = Kept(spec, layout, pages, limits, scales, ops)
        self._buffers = buffers = Buffers(spec, ops, limits, team, only_largest)
        self._device, self.blocks = ops.device, kept.blocks
        fusion = spec.drafter.architecture.fusion if spec.drafter and limits.drafting.most else None
        self._finishes_all = bool(fusion and not fusion.taps)
        tentative = buffers.tentative.batch, buffers.tentative.rows
        self.slots = slots_for(spec, model, limits, ops.device)
        routes = (
            Routes(spec.architecture, limits.rows, ops.device) if limits.reports_routes else None
        )
        self._routes = routes
        space = buffers.workspace(
            spec.architecture,
            kept.caches,
            kept.states,
            taps=fusion.taps if fusion else (),
            tentative=tentative if kept.states and limits.drafting.most else None,
            low_ranks=self.slots.low_ranks if self.slots else {},
            routes=routes.by_layer if routes else {},
        )
        self._inlays = inlays = Inlays(ops.device, space.inlays.data, limits.seats)

        def recall(batch: Batch) -> None:
            ops.recall(buffers.tokens, batch, buffers.state)

        self._passes = Passes(buffers, model, space, buffers.logits, recall)
        self._draws, self._drafter = (Draws if team.mesh.leads else Listener)(buffers), None
        if spec.drafter and limits.drafting.most:
            self._drafter = drafter_for(spec.drafter, drafter, space, buffers, kept, inlays)
        if limits.drafting.most:
            parts = self._passes, self._draws, kept, inlays, self._drafter, routes
            self._verifier = Verifier(model, space, *parts)

    def run(self, plan: Plan) -> Outcome:
        device, buffers = self._device, self._buffers
        device.enter()
        for seating in plan.seatings:
            self._seat(seating)
        self._kept.map(plan.mappings)
        for seat, at, tokens in plan.jumps:
            self._write_history(seat, at, tokens)
        if plan.firsts is not None:
            device.write(buffers.state.history, (plan.seats, plan.starts), plan.firsts)
        buffers.is_drafting = bool(plan.drafts)
        if plan.drafts:
            return self._verifier.run(plan, plan.drafts)

        (offsets, stops), (drawing,) = self._feed_rows(plan), plan.draws.nonzero()
        seats, positions = plan.seats[drawing], plan.ends[drawing] - 1
        buffers.picks.fill(seats, positions, positions + offsets[drawing])
        buffers.send()
        self._passes.forward()
        for seat, blocks in plan.saves:
            self._kept.save(seat, blocks)
        self._passes.finish()
        hidden = {
            index: self._passes.hidden(span.start + offsets[index], len(span))
            for index, span in plan.shown.items()
        }
        routes = {
            index: self._routes.read(
                span.start - plan.ends[index] + stops[index], span.start + offsets[index], len(span)
            )
            for index, span in plan.routed.items()
            if self._routes
        }
        self._passes.head()
        masks = plan.masks.result() if plan.masks else None
        drawn, scores, failures = self._draws.draw(seats, positions, masks, drawing)
        prompt_scores = {
            index: [
                self._score_prompt(plan.seats[index], span[at : at + SCORED_ROWS], offsets[index])
                for at in range(0, len(span), SCORED_ROWS)
            ]
            for index, span in plan.scored.items()
        }
        if self._drafter:
            self._drafter.follow(
                plan.seats, plan.starts, plan.ends, stops - plan.ends + plan.starts
            )
        wait = device.mark()

        def result() -> Result:
            wait()
            tokens = np.zeros(len(plan.seats), np.int32)
            tokens[drawing] = drawn
            return Result(tokens, scores, prompt_scores, failures, hidden=hidden, routes=routes)

        return result if device.queued else result()

    def _seat(self, seating: Seating) -> None:
        self._write_history(seating.seat, 0, seating.tokens)
        self._draws.seat(seating.seat, seating.request)
        self._kept.restore(seating.seat, seating.state)
        self._inlays.seat(seating)
        if self.slots:
            self.slots.seat(seating.seat, seating.adapter_slot)

    def _write_history(self, seat: int, at: int, tokens: list[int]) -> None:
        places = np.s_[seat, at : at + len(tokens)]
        self._device.write(self._buffers.state.history, places, np.array(tokens, "i4"))

    def _feed_rows(self, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
        """For each seat: from a position to its wanted row, and where its rows end."""
        seats, positions, stops = rows_between(plan.seats, plan.starts, plan.ends)
        reaches = self._inlays.feed(self._buffers.every, seats, positions)

        # A seat's wanted rows run to its end, from the first that is reported on or drawn from.
        is_wanted = np.full(len(seats), self._finishes_all)
        is_wanted[stops - 1] |= plan.draws
        for index, span in (*plan.scored.items(), *plan.shown.items(), *plan.routed.items()):
            is_wanted[span.start - plan.ends[index] + stops[index] : stops[index]] = True
        (rows,) = is_wanted.nonzero()
        self._buffers.wanted.fill(seats[rows], positions[rows], rows, reaches[rows])
        return np.asarray(rows.searchsorted(stops) - plan.ends), stops

    def _score_prompt(self, seat: int, span: range, offset: np.ndarray) -> Scores:
        positions = np.array(span)
        self._buffers.picks.fill(np.full(len(span), seat), positions, positions + offset)
        self._buffers.send()
        self._passes.head()
        return self._draws.score_prompt(seat, span)


def runner_for(spec: ModelSpec) -> type[Runner | PoolingRunner]:
    return PoolingRunner if spec.info.pooling else Runner
