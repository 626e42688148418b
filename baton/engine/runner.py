"""Carries out plans: fills the step buffers, replays the captured ops, and reads the results."""

import numpy as np
import torch
from torch import Tensor

from baton.cache.layout import PoolLayout
from baton.engine.plan import Limits, Plan, Result, Seating
from baton.engine.request import Logprobs, Scores
from baton.kernels.buffers import Batch, LayerCache, SamplingState, zeros
from baton.kernels.ops import Ops
from baton.models.decoder import Decoder
from baton.models.spec import ModelSpec
from baton.models.weights import Weights

# A prompt is scored this many rows at a time, since a row of logits is a whole vocabulary.
SCORED_ROWS = 64


class Runner:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        ops: Ops,
        layout: PoolLayout,
        pages: int,
        limits: Limits,
    ) -> None:
        model, groups = spec.architecture, len(layout.groups)
        pool = zeros(pages * groups, *layout.block_shape, dtype=spec.dtype)
        self.arena = pool.flatten(1).view(torch.uint8).numpy()  # [blocks, bytes]
        seat_pages = -(-limits.max_length // layout.page_size)
        tables = zeros(groups, limits.seats, seat_pages, dtype=torch.int32)
        caches = {
            layer: LayerCache(pool[:, :, place], table)
            for group, table in zip(layout.groups, tables, strict=True)
            for place, layer in enumerate(group)
        }
        layer_caches = [caches[layer] for layer in range(model.layers)]
        state = SamplingState.allocate(limits.seats, limits.max_length, model.vocab_size)

        # All rows; those whose logits are wanted; and those whose logits are being computed.
        batch, wanted = Batch.allocate(limits.rows), Batch.allocate(limits.rows)
        picks = Batch.allocate(max(limits.seats, SCORED_ROWS))
        tokens, wanted_rows = torch.zeros(2, limits.rows, dtype=torch.int32)
        pick_rows, drawn = torch.zeros(2, len(picks.seats), dtype=torch.int32)
        picked, logits = picks.rows(model.width), picks.rows(model.vocab_size)
        decoder = Decoder(model, weights, ops, batch, wanted, limits.max_length)
        self._forward = ops.capture(lambda: decoder.forward(tokens, wanted_rows, layer_caches))
        self._head = ops.capture(lambda: decoder.head(logits, picked, pick_rows))
        self._sample = ops.capture(lambda: ops.sample(drawn, logits, picks, state))
        self._log_softmax = ops.capture(lambda: ops.log_softmax(logits))

        self._state, self._logits = state, logits.data
        self._batch, self._wanted, self._picks = map(BatchWriter, (batch, wanted, picks))
        self._tables, self._history = tables.numpy(), state.history.numpy()
        self._tokens, self._wanted_rows = tokens.numpy(), wanted_rows.numpy()
        self._pick_rows, self._drawn = pick_rows.numpy(), drawn.numpy()
        self._logprobs: dict[int, Logprobs] = {}

    def run(self, plan: Plan) -> Result:
        for seating in plan.seatings:
            self._seat(seating)
        if plan.mappings:
            entries = np.array(plan.mappings).T
            self._tables[:, entries[0], entries[1]] = entries[2:]

        # Each seat's rows end at `stops`, so a position plus its seat's offset is its row.
        counts = plan.ends - plan.starts
        stops = counts.cumsum()
        offsets = stops - plan.ends
        seats, positions = plan.seats.repeat(counts), np.arange(stops[-1]) - offsets.repeat(counts)
        self._batch.fill(seats, positions)
        self._tokens[: len(seats)] = self._history[seats, positions]

        # A seat's wanted rows run to its end, from the first that is scored or drawn from.
        is_wanted = np.zeros(len(seats), bool)
        is_wanted[stops - 1] = plan.draws
        for index, span in plan.scored.items():
            is_wanted[span.start + offsets[index] : stops[index]] = True
        (rows,) = is_wanted.nonzero()
        self._wanted.fill(seats[rows], positions[rows])
        self._wanted_rows[: len(rows)] = rows
        self._forward()

        offsets = rows.searchsorted(stops) - plan.ends  # Now among the wanted rows.
        tokens, scores = self._draw(plan, offsets)
        prompt_scores = {
            index: [
                self._score_prompt(plan.seats[index], span[at : at + SCORED_ROWS], offsets[index])
                for at in range(0, len(span), SCORED_ROWS)
            ]
            for index, span in plan.scored.items()
        }
        return Result(tokens, scores, prompt_scores)

    def _seat(self, seating: Seating) -> None:
        seat, request, state = seating.seat, seating.request, self._state
        sampling, prompt_length = request.sampling, len(request.prompt)
        self._history[seat, : len(seating.tokens)] = seating.tokens
        settings = vars(sampling) | {
            "prompt_length": prompt_length,
            "min_length": prompt_length + sampling.min_new_tokens,
            "biased": bool(sampling.logit_bias),
        }
        state.records[seat] = tuple(settings[name] for name in state.records.dtype.names or ())
        if bias := sampling.logit_bias:
            state.bias[seat].zero_()[list(bias)] = torch.tensor(list(map(float, bias.values())))
        if sampling.min_new_tokens:
            state.stops[seat].zero_()[list(sampling.stop_token_ids)] = True
        self._logprobs.pop(seat, None)
        if request.logprobs:
            self._logprobs[seat] = request.logprobs

    def _draw(self, plan: Plan, offsets: np.ndarray) -> tuple[np.ndarray, dict[int, Scores]]:
        tokens, (indexes,) = np.zeros(len(plan.seats), np.int32), plan.draws.nonzero()
        if not len(indexes):
            return tokens, {}
        seats, positions = plan.seats[indexes], plan.ends[indexes] - 1
        self._compute_logits(seats, positions, offsets[indexes])
        self._sample()
        drawn = tokens[indexes] = self._drawn[: len(indexes)]
        # The next step, which may be planned already, finds its tokens here.
        self._history[seats, positions + 1] = drawn

        seated = enumerate(seats.tolist()) if self._logprobs else ()
        wanted = [(row, seat) for row, seat in seated if seat in self._logprobs]
        if wanted:
            self._log_softmax()
        scores = {
            int(indexes[row]): read_scores(self._logits[[row]], drawn[[row]], self._logprobs[seat])
            for row, seat in wanted
        }
        return tokens, scores

    def _score_prompt(self, seat: int, span: range, offset: np.ndarray) -> Scores:
        positions = np.array(span)
        self._compute_logits(np.full(len(span), seat), positions, offset)
        self._log_softmax()
        following = self._history[seat, positions + 1]
        return read_scores(self._logits[: len(span)], following, self._logprobs[seat])

    def _compute_logits(
        self, seats: np.ndarray, positions: np.ndarray, offsets: np.ndarray
    ) -> None:
        self._picks.fill(seats, positions)
        self._pick_rows[: len(seats)] = positions + offsets
        self._head()


class BatchWriter:
    def __init__(self, batch: Batch) -> None:
        self._count, self._seats, self._positions = (part.numpy() for part in vars(batch).values())

    def fill(self, seats: np.ndarray, positions: np.ndarray) -> None:
        self._count[0] = len(seats)
        self._seats[: len(seats)] = seats
        self._positions[: len(seats)] = positions


def read_scores(logprobs: Tensor, chosen: np.ndarray, options: Logprobs) -> Scores:
    top, top_ids = logprobs.topk(options.top, dim=1)
    values = logprobs.numpy()
    asked = values[:, list(options.token_ids)]
    return Scores(values[np.arange(len(chosen)), chosen], top_ids.numpy(), top.numpy(), asked)
