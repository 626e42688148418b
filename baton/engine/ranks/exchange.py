"""Sends each of a row's choices to the rank with that expert, and brings the results back.

A row's own rank adds them up in the order of their ids, so no bit depends on where an expert lies.
A thread of its own does this, in rounds of one layer. With data-parallel attention, workers step
when they like, and that thread serves the others' rows whatever its own worker is doing.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, as_completed
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from baton.config.mesh import Mesh
from baton.engine.ranks.collectives import Circle
from baton.engine.ranks.slots import Bench, ExpertSlots
from baton.kernels.buffers import Mixture
from baton.kernels.ops import Ops
from baton.models.sharding.shard import LayerKey

# A round waits so long for this rank's own rows: during a step, and for the next one to begin.
PATIENCE_SECONDS, LINGER_SECONDS = 0.1, 0.002
NO_LAYER = -1
# A round holds a rank's choices twice, and twice those of its experts, which may be twice as many.
BUFFERS = 6


@dataclass
class Ask:
    layer: int
    rows: Tensor
    # [rows, chosen]
    experts: np.ndarray
    weights: Tensor
    sums: Future[Tensor] = field(default_factory=Future)


class Exchange:
    def __init__(
        self,
        mesh: Mesh,
        ops: Ops,
        width: Mapping[bool, int],
        experts: Mapping[LayerKey, tuple[Mixture, np.ndarray]],
        circles: tuple[Circle, Circle],
        ring: Callable[[int], None],
        rebalance_every: int | None,
    ) -> None:
        """The circles are the stage's, on the host and on the device. `ring` calls the others'
        `wake`. `ops` are not those of the steps, and `width` is the model's and the drafter's."""
        self._mesh, self._device, (self._counts, self._stage) = mesh, ops.device, circles
        self._ring, self._every, self._dtype = ring, rebalance_every, ops.dtype
        self._failure = Future[Tensor]()
        self.keys, bench = sorted(experts), cache(partial(Bench, ops))
        self.layers = [
            ExpertSlots(mixture, slots, mesh, bench(width[key[0]], len(slots) // mesh.ep))
            for key in self.keys
            for mixture, slots in [experts[key]]
        ]
        self._most_slots = max(len(layer.placement) for layer in self.layers)
        self.steps = self.rebalances = self.moved = 0
        self._served = NO_LAYER
        # Held while the experts' weights are used.
        self.in_use = threading.Lock()
        self._changed = threading.Condition()
        self._ask: Ask | None = None
        self._expected_until = 0.0
        # All ranks fall asleep after the same round, so they count their wakings alike.
        self._wakings = self._rung = 0

    def dispatch(
        self, key: LayerKey, out: Tensor, x: Tensor, chosen: Tensor, weights: Tensor, at: Tensor
    ) -> None:
        """Ranks with the same rows divide them by their position. The others' become zeros."""
        (own,) = (at % self._mesh.parts == self._mesh.part).nonzero(as_tuple=True)
        ask = Ask(
            self.keys.index(key), x[own].to(self._dtype), chosen[own].cpu().numpy(), weights[own]
        )
        self._device.mark()()
        with self._changed:
            self._ask, self._expected_until = ask, math.inf
            self._changed.notify()
        out.zero_()[own] = next(as_completed([ask.sums, self._failure])).result().to(out.dtype)
        self._device.mark()()  # The sums' memory is another stream's.

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        self._expect(math.inf)
        try:
            yield
        finally:
            self._expect(time.monotonic() + LINGER_SECONDS)

    def wake(self, waking: int) -> None:
        with self._changed:
            self._rung = max(self._rung, waking)
            self._changed.notify()

    def run(self) -> None:
        """Until it fails, and so does every dispatch from then on."""
        self._device.enter()
        try:
            with self._device.aside():
                while True:
                    self._sleep()
                    while self._round() and self._mesh.dp > 1:
                        pass
        except Exception as error:
            self._failure.set_exception(error)
            raise

    def _sleep(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._ask or self._rung > self._wakings)
        self._wakings += 1
        if self._mesh.dp > 1 and self._rung < self._wakings:
            self._ring(self._wakings)

    def _expect(self, until: float) -> None:
        with self._changed:
            self._expected_until = until
            self._changed.notify()

    def _await_own(self) -> Ask | None:
        """Its step may itself be waiting for one that needs this round, so not for long."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        with self._changed:
            while not self._ask:
                if (left := min(deadline, self._expected_until) - time.monotonic()) <= 0:
                    self._expected_until = 0.0
                    break
                self._changed.wait(left)
            return self._ask

    def _round(self) -> bool:
        """False if no rank has asked for anything."""
        told, slots = np.zeros(1 + self._most_slots, np.int64), np.zeros(0, np.int64)
        told[0] = ask.layer if (ask := self._await_own()) else NO_LAYER
        if ask:
            turns = np.arange(len(ask.experts))[:, None] + self._mesh.column + self.steps
            slots = self.layers[ask.layer].slots_for(ask.experts, turns).flatten()
            told[1:] = np.bincount(slots, minlength=self._most_slots)
        heard = np.empty((self._mesh.tp, len(told)), np.int64)
        self._counts.gather(torch.from_numpy(heard), torch.from_numpy(told))
        if not (asked := set(heard[:, 0].tolist()) - {NO_LAYER}):
            return False

        # The next layer in the cycle, so that those who are apart fall into step and none starves.
        number = self._served = min(asked, key=lambda n: (n - self._served - 1) % len(self.layers))
        layer, served = self.layers[number], ask if ask and ask.layer == number else None
        counts = heard[:, 1 : 1 + len(layer.placement)] * (heard[:, :1] == number)
        with self.in_use:
            sums = self._trade(layer, counts, served, slots)
            layer.count(counts.sum(0))
            self.steps += number == 0
            if number == 0 and self._every and self.steps % self._every == 0:
                self.moved += sum(each.rebalance(self._stage) for each in self.layers)
                self.rebalances += 1
            self._device.mark()()
        if served:
            self._ask = None
            served.sums.set_result(sums)
        return True

    def _trade(
        self, layer: ExpertSlots, counts: np.ndarray, ask: Ask | None, slots: np.ndarray
    ) -> Tensor:
        """`counts` has each rank's choices of each slot. Returns the sums for this rank's rows."""
        mesh, chosen, upload = self._mesh, layer.routing.chosen, self._device.upload
        by_share, pieces = counts.reshape(mesh.tp, mesh.ep, -1), mesh.tp // mesh.ep
        for_shares, for_us = by_share[mesh.column].sum(1), by_share[:, mesh.column // pieces]
        sent, taken = for_shares.repeat(pieces).tolist(), for_us.sum(1).tolist()

        # Every rank of a share gets that share's choices, by slot.
        runs = np.split(
            slots.argsort(kind="stable") if ask else slots[:0], for_shares.cumsum()[:-1]
        )
        order = np.concatenate([run for run in runs for _ in range(pieces)])
        rows, weights = (ask.rows, ask.weights) if ask else layer.no_rows()
        given = rows[upload(order // chosen)]
        if layer.routing.weighs_inputs:
            given *= weights.flatten()[upload(order), None]
        own_slots = np.tile(np.arange(for_us.shape[1]), mesh.tp).repeat(for_us.flatten())
        results = layer.run(self._stage.all_to_all(given, sent, taken), own_slots)
        back = self._stage.all_to_all(results, taken, sent)

        places = upload(order.argsort(kind="stable").reshape(len(rows), chosen * pieces))
        sums = torch.zeros_like(rows, dtype=torch.float32)
        for column, place in enumerate(places.unbind(1)):
            part = back[place].float()
            sums += (
                part if layer.routing.weighs_inputs else part * weights[:, column // pieces, None]
            )
        return sums
