"""Runs the models that draft. They sample as the verifier will, with each position's own noise."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from baton.engine.inlays import Inlays
from baton.engine.kept import Kept
from baton.engine.passes import Buffers, Passes
from baton.engine.steps import rows_between
from baton.kernels.buffers import Batch
from baton.models.decoder import Model
from baton.models.drafting.heads import Head
from baton.models.spec import ModelSpec
from baton.models.workspace import Step, Workspace


class Drafter:
    """A copy of the model, which writes to the model's KV. The verifier writes it all again."""

    # How far the token that a row takes is ahead of the row's position.
    shift = 0

    def __init__(
        self,
        spec: ModelSpec,
        model: Model | None,
        space: Workspace,
        buffers: Buffers,
        inlays: Inlays,
    ) -> None:
        self._buffers, self._inlays, described = buffers, inlays, spec.architecture
        self.shares_states = spec.shares_kv
        device, picks, logits = buffers.ops.device, buffers.picks.batch, buffers.logits
        fusion, vocab_size = described.fusion, logits.data.shape[1]
        width = fusion.own_tokens if fusion and fusion.own_tokens else described.vocab_size
        own, ids = logits, getattr(model, "token_ids", None)
        self._spread: tuple[Tensor, Tensor, Tensor] | None = None
        if width != vocab_size or ids is not None:
            own, logits = picks.rows(width, device), picks.rows(vocab_size, device)
            ids = torch.arange(min(width, vocab_size)) if ids is None else ids
            columns = own.data[:, : len(ids)]
            self._spread = logits.data.fill_(-torch.inf), ids.to(device.where), columns

        state = buffers.state
        shifted = replace(state, history=state.history[:, self.shift :])
        self._recall = buffers.capture(
            buffers.every, lambda batch: buffers.ops.recall(buffers.tokens, batch, shifted)
        )
        self._last_token = described.vocab_size - 1 if described.vocab_size < vocab_size else None
        self._passes = Passes(buffers, model, space, own)
        # A grammar's mask is for one position, and only the verifier has it.
        unmasked = replace(state, allowed=torch.full_like(state.allowed, -1))
        self._sample = buffers.sampler(logits, unmasked)

    def draft(self, seats: np.ndarray, lasts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """[seats, most]: the tokens after those at `lasts`. They are in the history too."""
        buffers, device, pending = self._buffers, self._buffers.ops.device, []
        for depth in range(counts.max()):
            live = counts > depth
            own, positions, rows = seats[live], lasts[live] + depth, np.arange(live.sum())
            if self.shares_states:
                reaches = self._inlays.feed(buffers.every, own, positions)
            else:  # As `follow` wrote its keys.
                buffers.feed_plainly(own, reaches := positions - self.shift, np.full(len(own), -1))
            buffers.wanted.fill(own, positions - self.shift, rows, reaches)
            buffers.picks.fill(own, positions, rows)
            buffers.send()
            self._advance(own)
            self._passes.head()
            if self._spread:
                logits, ids, columns = self._spread
                logits[: len(own)].index_copy_(1, ids, columns[: len(own)])
            self._sample()
            pending.append((live, device.read(buffers.drawn)))
        device.mark()()
        tokens = np.zeros((len(seats), len(pending)), np.int32)
        for depth, (live, drawn) in enumerate(pending):
            tokens[live, depth] = drawn[: live.sum()]
        return tokens

    def follow(
        self, seats: np.ndarray, starts: np.ndarray, ends: np.ndarray, rows: np.ndarray
    ) -> None:
        """Is told what a step has computed for good, and each seat's first row in that step."""

    def _advance(self, seats: np.ndarray) -> None:
        self._forward()
        self._passes.finish()

    def _forward(self) -> None:
        self._recall()
        if self._last_token:
            self._buffers.tokens.clamp_(max=self._last_token)
        self._passes.forward()


class Standalone(Drafter):
    """A smaller model, with KV of its own."""

    def __init__(
        self, spec: ModelSpec, model: Model, space: Workspace, buffers: Buffers, inlays: Inlays
    ) -> None:
        super().__init__(spec, model, space, buffers, inlays)
        # By seat, where the KV ends that drafting has just left.
        self._drafted = np.zeros(len(buffers.state.history), np.int64)

    def draft(self, seats: np.ndarray, lasts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        self._drafted[seats] = lasts + counts
        return super().draft(seats, lasts, counts)

    def follow(
        self, seats: np.ndarray, starts: np.ndarray, ends: np.ndarray, rows: np.ndarray
    ) -> None:
        starts, self._drafted[seats] = self._drafted[seats].clip(starts, ends), 0
        own, positions, _ = rows_between(seats, starts, ends)
        if len(own):
            self._buffers.feed_plainly(own, positions, np.full(len(own), -1))
            self._forward()


class FromFeatures(Drafter):
    """EAGLE or NEXTN. Its KV at a position is from the model's features there and the next token.

    So a page's last slot may be for another token than follows here, which only makes drafts worse.
    """

    shift = 1

    def __init__(
        self,
        spec: ModelSpec,
        head: Head,
        space: Workspace,
        buffers: Buffers,
        inlays: Inlays,
        source: Workspace,
    ) -> None:
        super().__init__(spec, head, space, buffers, inlays)
        every, device = buffers.every, buffers.ops.device

        def take(batch: Batch) -> None:
            head.take(Step(space, batch), source.features, every.rows)

        self._take = buffers.capture(every, take)
        self._features = head.features(Step(space, every.batch)).data
        self._output = head.output(space)
        # By seat, the features that the next draft goes on from.
        shape = len(buffers.state.history), spec.architecture.width
        self._latest, self._upload = device.zeros(*shape, dtype=torch.float32), device.upload

    def follow(
        self, seats: np.ndarray, starts: np.ndarray, ends: np.ndarray, rows: np.ndarray
    ) -> None:
        own, positions, stops = rows_between(seats, starts, ends)
        self._buffers.feed_plainly(
            own, positions, positions + (rows - starts).repeat(ends - starts)
        )
        self._take()
        self._latest[self._upload(seats)] = self._features[self._upload(stops - 1)]
        self._forward()

    def _advance(self, seats: np.ndarray) -> None:
        self._features[: len(seats)] = self._latest[places := self._upload(seats)]
        super()._advance(seats)
        self._latest[places] = self._output[: len(seats)].float()


def drafter_for(
    spec: ModelSpec,
    model: Model | None,
    source: Workspace,
    buffers: Buffers,
    kept: Kept,
    inlays: Inlays,
) -> Drafter:
    """`source` is the workspace of the model that it drafts for. With no model, it only listens."""
    if spec.shares_kv or not model:
        return Drafter(spec, model, source, buffers, inlays)
    space = buffers.workspace(spec.architecture, kept.draft_caches, {})
    if isinstance(model, Head):
        return FromFeatures(spec, model, space, buffers, inlays, source)
    return Standalone(spec, model, space, buffers, inlays)
