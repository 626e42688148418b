"""The device's room for adapters. Captured steps read it, so a slot changes with no new capture."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.config.errors import StartupError
from baton.kernels.buffers import LowRank
from baton.kernels.device import Device
from baton.models.adapters import Room
from baton.models.adapters.sites import Pair, Site

Arranged = dict[tuple[str, str], Pair]


class Slots:
    def __init__(
        self, sites: Sequence[Site], room: Room, seats: int, dtype: torch.dtype, device: Device
    ) -> None:
        self.room, self._dtype, self.device = room, dtype, device
        # Of the modules that an adapter may have, also those of other ranks once they are known.
        self.shapes = {site.module: site.shape for site in sites}
        self._taken = [site for site in sites if room.takes(site.module)]
        self._seats = device.zeros(seats, dtype=torch.int32).fill_(-1)
        # Each row is aligned, or Triton would compile its kernels again for some.
        self._ranks = device.zeros(len(sites), -(-room.slots // 16) * 16, dtype=torch.int32)
        self.low_ranks = {
            site.key: LowRank(
                device.zeros(room.slots, room.rank, site.inputs, dtype=dtype),
                device.zeros(room.slots, room.rank, len(site.columns), dtype=dtype),
                ranks[: room.slots],
                self._seats,
                site.heads,
            )
            for site, ranks in zip(self._taken, self._ranks, strict=False)
        }

    def seat(self, seat: int, slot: int) -> None:
        self.device.write(self._seats, (slice(seat, seat + 1),), np.array([slot], "i4"))

    def arranged(self, pairs: Mapping[str, Pair]) -> Arranged:
        """An adapter's pairs, by module, as `fill` takes them."""
        for module, (down, _) in pairs.items():
            if len(down) > self.room.rank or not self.room.takes(module):
                raise StartupError(f"this worker's slots have no room for {module}")
        found = (site for site in self._taken if site.module in pairs)
        arranged = {site.key: site.arrange(*pairs[site.module]) for site in found}
        # Copies, since a view of a rank's slice would keep the whole.
        own = partial(Tensor.to, dtype=self._dtype, copy=True)
        return {key: (own(down), own(up)) for key, (down, up) in arranged.items()}

    def fill(self, slot: int, adapter: Arranged) -> None:
        """No seat has the slot. Steps on the others go on meanwhile."""
        ranks = [len(adapter[key][0]) if key in adapter else 0 for key in self.low_ranks]
        with self.device.apart():
            for key, (down, up) in adapter.items():
                self.low_ranks[key].down[slot, : len(down)].copy_(down)
                self.low_ranks[key].up[slot, : len(up)].copy_(up)
            self._ranks[: len(ranks), slot].copy_(torch.tensor(ranks))
