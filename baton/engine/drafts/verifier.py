"""Carries out a step with drafts. Its tokens are those that steps without them would draw.

The model runs once, on all drafts. Then tokens are drawn one position at a time, as always, and a
seat goes on while it draws its drafts.
"""

import time
from collections import defaultdict

import numpy as np

from baton.engine.drafts.drafters import Drafter
from baton.engine.draws import Draws
from baton.engine.inlays import Inlays
from baton.engine.kept import Kept
from baton.engine.passes import Passes
from baton.engine.plan import Drafts, Plan, Result
from baton.engine.request import Scores
from baton.engine.routes import Routes
from baton.engine.steps import rows_between
from baton.models.decoder import Decoder, Model
from baton.models.workspace import Workspace


class Verifier:
    def __init__(
        self,
        model: Model,
        space: Workspace,
        passes: Passes,
        draws: Draws,
        kept: Kept,
        inlays: Inlays,
        drafter: Drafter | None,
        routes: Routes | None,
    ) -> None:
        self._routes = routes
        self._passes, self._draws, self._kept, self._inlays = passes, draws, kept, inlays
        self._drafter, self._buffers = drafter, (buffers := passes.buffers)
        logits, picks, every = buffers.logits, buffers.picks, buffers.every
        # Brings a later position's logits to the first rows, which those before it have left.
        self._bring = buffers.capture(
            picks, lambda batch: buffers.ops.gather(logits.of(batch), logits, picks.rows)
        )
        self._replay = None
        if space.tentative:
            assert isinstance(model, Decoder)
            self._replay = buffers.capture(every, lambda b: model.replay(space, b, every.rows))

    def run(self, plan: Plan, drafts: Drafts) -> Result:
        buffers, counts, began = self._buffers, drafts.counts, time.monotonic()
        (drafting,) = counts.nonzero()
        self._kept.remember(plan.seats[drafting])
        tokens = self._draft(plan, drafts, drafting)
        seconds = time.monotonic() - began

        seats, positions, stops = rows_between(plan.seats, plan.starts, plan.ends + counts)
        firsts, rows = stops - counts - 1, np.arange(len(seats))
        reaches = self._inlays.feed(buffers.every, seats, positions)
        buffers.wanted.fill(seats, positions, rows, reaches)
        by_depth = (rows - firsts.repeat(counts + 1)).argsort(kind="stable")
        buffers.picks.fill(seats[by_depth], positions[by_depth], by_depth)
        if self._replay:
            (noted,) = (counts > 0).repeat(counts + 1).nonzero()
            buffers.tentative.fill(seats[noted], positions[noted], noted)
        buffers.send()
        self._passes.forward()
        buffers.tentative.fill(rows[:0])
        for seat, blocks in plan.saves:
            self._kept.save(seat, blocks)
        self._passes.finish()
        self._passes.head()

        result = Result(np.zeros(len(counts), np.int32), drafting=seconds)
        agreed = self._draw(plan, drafts, tokens, firsts, by_depth.argsort(), result)
        result.accepted.update((n, tokens[n, : agreed[n]].tolist()) for n in drafting.tolist())
        result.hidden.update((n, self._passes.hidden(firsts[n], agreed[n] + 1)) for n in plan.shown)
        if routes := self._routes:
            result.routes.update(
                (n, routes.read(firsts[n], firsts[n], agreed[n] + 1)) for n in plan.routed
            )
        if plan.shown or plan.routed:
            buffers.ops.device.mark()()
        if self._drafter:
            self._drafter.follow(plan.seats, plan.starts, plan.ends + agreed, firsts)
        self._take_back(
            plan.seats[drafting], plan.starts[drafting], counts[drafting], agreed[drafting]
        )
        return result

    def _draft(self, plan: Plan, drafts: Drafts, drafting: np.ndarray) -> np.ndarray:
        buffers, counts = self._buffers, drafts.counts
        if drafts.tokens is not None:
            places = rows_between(plan.seats, plan.ends, plan.ends + counts)[:2]
            given = drafts.tokens[np.arange(drafts.tokens.shape[1]) < counts[:, None]]
            buffers.ops.device.write(buffers.state.history, places, given)
            return drafts.tokens
        assert self._drafter
        tokens = self._drafter.draft(plan.seats, plan.starts, counts)
        if self._drafter.shares_states:
            self._kept.rewind(plan.seats[drafting])
        return tokens

    def _draw(
        self,
        plan: Plan,
        drafts: Drafts,
        tokens: np.ndarray,
        firsts: np.ndarray,
        places: np.ndarray,
        result: Result,
    ) -> np.ndarray:
        """Fills in the result, and returns how many drafts each seat has accepted."""
        buffers, referee = self._buffers, plan.referee
        assert referee
        agreed, live = np.zeros_like(firsts), np.arange(len(firsts))
        scores: dict[int, list[Scores]] = defaultdict(list)
        for depth in range(drafts.counts.max() + 1):
            seats, positions = plan.seats[live], plan.starts[live] + depth
            buffers.picks.fill(seats, positions, places[firsts[live] + depth])
            buffers.send()
            if depth:
                self._bring()
                masks = referee.masks(seats.tolist())
            else:
                masks = plan.masks.result() if plan.masks else None
            drawn, scored, failures = self._draws.draw(seats, positions, masks, live)
            buffers.ops.device.mark()()
            result.tokens[live], agreed[live] = drawn, depth
            result.failures.update(failures)
            for index, each in scored.items():
                scores[index].append(each)

            live = live[drafts.counts[live] > depth]
            if len(live):
                live = live[result.tokens[live] == tokens[live, depth]]
            goes_on = [self._goes_on(plan, index, result) for index in live.tolist()]
            live = live[buffers.team.decide(np.array(goes_on, bool))]
            if not len(live):
                break
        result.scores.update((index, Scores.joined(parts)) for index, parts in scores.items())
        return agreed

    def _goes_on(self, plan: Plan, index: int, result: Result) -> bool:
        assert plan.referee
        try:
            seat, token = int(plan.seats[index]), int(result.tokens[index])
            return index not in result.failures and plan.referee.accepts(seat, token)
        except ValueError as error:
            result.failures[index] = str(error)
            return False

    def _take_back(
        self, seats: np.ndarray, starts: np.ndarray, counts: np.ndarray, agreed: np.ndarray
    ) -> None:
        """A recurrent state that has taken in a rejected draft is made again without it."""
        if self._replay and (short := agreed < counts).any():
            self._kept.rewind(seats[short])
            own, positions, _ = rows_between(
                seats[short], starts[short], (starts + agreed + 1)[short]
            )
            offsets = (counts + 1).cumsum() - counts - 1 - starts
            self._buffers.feed_plainly(
                own, positions, positions + offsets[short].repeat(agreed[short] + 1)
            )
            self._replay()
