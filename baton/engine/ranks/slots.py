"""One layer's experts under --ep-size: those that this rank runs, where all lie, and their load."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from baton.config.mesh import Mesh
from baton.engine.ranks.collectives import Circle, as_bytes
from baton.kernels.buffers import Mixture, Rows
from baton.kernels.forms import Routing
from baton.kernels.ops import Ops
from baton.kernels.quantized import tensors_of
from baton.models.sharding.placement import balanced, share_loads, with_fewest_moves

# The rows that experts take at once.
SLAB = 2048
# Experts move only if the busiest share's load would fall to this part.
WORTH_MOVING = 0.98


class Bench:
    """The buffers in which experts run. Layers of one shape share them."""

    def __init__(self, ops: Ops, width: int, slots: int) -> None:
        device, self.ops = ops.device, ops
        self.count = device.zeros(1, dtype=torch.int32)

        def rows(size: int, dtype: torch.dtype) -> Rows:
            return Rows(
                device.zeros(SLAB, device.row_stride(size), dtype=dtype)[:, :size], self.count
            )

        self.x, self.out = rows(width, ops.dtype), rows(width, ops.dtype)
        self.logits = rows(slots, torch.float32)


class ExpertSlots:
    def __init__(self, mixture: Mixture, placement: np.ndarray, mesh: Mesh, bench: Bench) -> None:
        self.routing, self._mesh, self._bench = mixture.routing, mesh, bench
        self._as_loaded, experts = placement, int(placement.max()) + 1
        self.reset()
        # Tokens by expert: in all, and since the experts were last placed. Choices by share.
        self.tokens, self._lately = np.zeros((2, experts), np.int64)
        self.choices = np.zeros(mesh.ep, np.int64)
        biases = [each for each in (mixture.up_bias, mixture.down_bias) if each is not None]
        self.tensors = [*tensors_of(mixture.up), *tensors_of(mixture.down), *biases]
        # A row's logits name its one slot, whose weight is then exactly 1.
        plain = replace(mixture, routing=Routing(1), choice_bias=None)
        self._mix = bench.ops.capture(
            lambda: bench.ops.mix(bench.out, bench.x, bench.logits, plain), SLAB
        )

    def reset(self) -> None:
        """The slots hold what loading put there."""
        self._place(self._as_loaded)

    def _place(self, placement: np.ndarray) -> None:
        self.placement, self._copies = placement, np.bincount(placement)
        self._by_expert = placement.argsort(kind="stable")
        self._firsts = self._copies.cumsum() - self._copies

    def slots_for(self, experts: np.ndarray, turns: np.ndarray) -> np.ndarray:
        """An expert's copies take turns. They give the same bits."""
        return np.asarray(self._by_expert[self._firsts[experts] + turns % self._copies[experts]])

    def no_rows(self) -> tuple[Tensor, Tensor]:
        """And no weights for them."""
        return self._bench.x.data[:0], self._bench.logits.data.new_empty(0, self.routing.chosen)

    def run(self, rows: Tensor, slots: np.ndarray) -> Tensor:
        """Each row through the expert in that one of this rank's slots."""
        bench, out, order = self._bench, torch.empty_like(rows), slots.argsort(kind="stable")
        upload = bench.ops.device.upload
        for start in range(0, len(rows), SLAB):
            count = len(places := upload(picked := order[start : start + SLAB]))
            bench.count.fill_(count)
            bench.x.data[:count] = rows[places]
            bench.logits.data[:count].zero_().scatter_(1, upload(slots[picked])[:, None], 1.0)
            self._mix()
            out[places] = bench.out.data[:count]
        return out

    def count(self, by_slot: np.ndarray) -> None:
        tokens = np.bincount(self.placement, by_slot).astype(np.int64)
        self.tokens += tokens
        self._lately += tokens
        self.choices += by_slot.reshape(self._mesh.ep, -1).sum(1)

    def loads(self) -> np.ndarray:
        """By share, lately."""
        return share_loads(self.placement, self._lately, self._mesh.ep)

    def rebalance(self, stage: Circle) -> int:
        """All ranks have the same counts, and so one plan. Returns how many slots change."""
        shares, old, moved = self._mesh.ep, self.placement, 0
        new = with_fewest_moves(balanced(self._lately, len(old), shares), old, shares)
        if share_loads(new, self._lately, shares).max() < WORTH_MOVING * self.loads().max():
            (targets,) = (new != old).nonzero()
            self._move(stage, self.slots_for(new[targets], targets), targets)
            self._place(new)
            moved = len(targets)
        self._lately //= 2  # Or one quiet spell would decide the next plan.
        return moved

    def _move(self, stage: Circle, sources: np.ndarray, targets: np.ndarray) -> None:
        """A rank trades with those that have the same columns of their experts."""
        mesh, upload = self._mesh, self._bench.ops.device.upload
        size, pieces = len(self.placement) // mesh.ep, mesh.tp // mesh.ep
        share, piece = divmod(mesh.column, pieces)

        def own_side(ours: np.ndarray, theirs: np.ndarray) -> tuple[Tensor, list[int]]:
            ranks = (theirs // size * pieces + piece)[is_own := ours // size == share]
            slots = ours[is_own][ranks.argsort(kind="stable")] % size
            return upload(slots), np.bincount(ranks, minlength=mesh.tp).tolist()

        (given, sent), (places, taken) = own_side(sources, targets), own_side(targets, sources)
        for tensor in self.tensors:
            rows = as_bytes(tensor.view(size, -1))
            rows[places] = stage.all_to_all(rows[given], sent, taken)
