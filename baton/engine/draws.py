"""Draws tokens from the logits as each seat's request says, and reads the scores that it wants."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from baton.engine.passes import Buffers
from baton.engine.plan import Masks
from baton.engine.processors import Processing
from baton.engine.request import Logprobs, Request, Scores
from baton.kernels.buffers import SEAT_SETTINGS


class Draws:
    """What it returns is complete once the device has been waited for."""

    def __init__(self, buffers: Buffers) -> None:
        ops, logits = buffers.ops, buffers.logits
        self._device, self._state = ops.device, buffers.state
        self._logits, self._drawn = logits.data, buffers.drawn
        self._sample = buffers.sampler(logits, buffers.state)
        self._log_softmax = buffers.capture(buffers.picks, lambda b: ops.log_softmax(logits.of(b)))
        self._logprobs: dict[int, Logprobs] = {}
        self._processing = Processing(logits.data, buffers.state.history)

    def seat(self, seat: int, request: Request) -> None:
        state, write = self._state, self._device.write
        sampling, prompt_length = request.sampling, len(request.prompt)
        settings = vars(sampling) | {
            "prompt_length": prompt_length,
            "min_length": prompt_length + sampling.min_new_tokens,
            "biased": bool(sampling.logit_bias),
            "masked": request.guidance is not None,
        }
        record = tuple(settings[name] for name in SEAT_SETTINGS.names or ())
        write(state.settings, (seat,), np.array([record], SEAT_SETTINGS).view(np.uint8))
        if bias := sampling.logit_bias:
            values = torch.tensor(list(map(float, bias.values()))).numpy()
            write(state.bias[seat].zero_(), (np.array(list(bias)),), values)
        if sampling.min_new_tokens:
            stops = np.array(list(sampling.stop_token_ids), np.int64)
            write(state.stops[seat].zero_(), (stops,), np.ones(len(stops), bool))
        self._processing.seat(seat, request)
        self._logprobs.pop(seat, None)
        if request.logprobs:
            self._logprobs[seat] = request.logprobs

    def draw(
        self, seats: np.ndarray, positions: np.ndarray, masks: Masks | None, indexes: np.ndarray
    ) -> tuple[np.ndarray, dict[int, Scores], dict[int, str]]:
        """Each picked row's token; and by its index, its scores and what has failed."""
        if masks and len(masks.seats):
            self._device.write(self._state.allowed, (masks.seats,), masks.bits)
        with self._processing.applied(seats, positions) as failed_rows:
            self._sample()
        failures = {int(indexes[row]): failure for row, failure in failed_rows.items()}
        return self._device.read(self._drawn)[: len(seats)], self._score(seats, indexes), failures

    def score_prompt(self, seat: int, span: range) -> Scores:
        """The picked rows are those positions."""
        self._log_softmax()
        following = self._state.history[seat, span.start + 1 : span.stop + 1]
        return self._read(self._logits[: len(span)], following, self._logprobs[seat])

    def _score(self, seats: np.ndarray, indexes: np.ndarray) -> dict[int, Scores]:
        alike: dict[Logprobs, list[int]] = defaultdict(list)
        for row, seat in enumerate(seats.tolist()) if self._logprobs else ():
            if options := self._logprobs.get(seat):
                alike[Logprobs(options.top, options.token_ids)].append(row)
        if alike:
            self._log_softmax()
        scores = {}
        for options, rows in alike.items():
            picked = self._device.upload(np.array(rows))
            arrays = vars(self._read(self._logits[picked], self._drawn[picked], options)).values()
            for at, row in enumerate(rows):
                scores[int(indexes[row])] = Scores(*(array[at : at + 1] for array in arrays))
        return scores

    def _read(self, logprobs: Tensor, chosen: Tensor, options: Logprobs) -> Scores:
        top, top_ids = logprobs.topk(options.top, dim=1)
        asked = logprobs[:, self._device.upload(np.array(options.token_ids, np.int64))]
        parts = logprobs.gather(1, chosen[:, None].long())[:, 0], top_ids, top, asked
        return Scores(*map(self._device.read, parts))


class Listener(Draws):
    """Of a rank that follows. It only takes the leader's tokens in."""

    def seat(self, seat: int, request: Request) -> None:
        pass

    def score_prompt(self, seat: int, span: range) -> Scores:
        return Scores(*np.zeros((4, 0)))
