"""Keeps some layers' matrices in host memory, and brings each to the device just ahead of its use.

The layers take turns in two slots. While one computes from its slot, the next is copied into the
other. They are spread evenly, so that the layers between them hide the copy too.
"""

import math
from functools import partial

import torch
from torch import Tensor

from baton.config.errors import StartupError
from baton.config.host import GB
from baton.kernels.device import QueuedDevice
from baton.kernels.ops import Ops
from baton.models.architecture import Architecture

SLOTS = 2


class Offload:
    def __init__(
        self, model: Architecture, dtype: torch.dtype, gigabytes: float, device: QueuedDevice
    ) -> None:
        layer_bytes = model.layer_parameters * dtype.itemsize
        # The last layer is computed by two captures, which no copy can span.
        count, movable = math.ceil(gigabytes * GB / layer_bytes) + SLOTS, model.layers - 1
        if count > movable:
            most = max(movable - SLOTS, 0) * layer_bytes / GB
            raise StartupError(
                f"--cpu-offload-gb {gigabytes:g}: this model can free at most {most:.3g} GB"
            )
        self.freed_bytes = (count - SLOTS) * layer_bytes
        self._device = device
        self._layers = [(n + 1) * movable // count - 1 for n in range(count)]
        self._slots = [
            {
                name: device.zeros(*shape, dtype=dtype)
                for name, shape in model.layer_matrices().items()
            }
            for _ in range(SLOTS)
        ]
        self._copies: dict[int, list[tuple[Tensor, Tensor]]] = {n: [] for n in self._layers}

    def place(self, layer: int | None, part: str, matrix: Tensor) -> Tensor:
        """Where the step will find the matrix."""
        if layer not in self._copies:
            return matrix.to(self._device.where)
        slot = self._slots[self._layers.index(layer) % SLOTS][part]
        self._copies[layer].append((slot, self._device.staged(matrix)))
        return slot

    def before(self, layer: int, ops: Ops) -> None:
        if layer == 0:
            ops.call(partial(self._fetch, self._layers[0]))
        if layer in self._copies:
            ops.call(self._device.join)
            if layer != self._layers[-1]:
                ops.call(partial(self._fetch, self._layers[self._layers.index(layer) + 1]))

    def _fetch(self, layer: int) -> None:
        copies = self._copies[layer]
        self._device.fork(lambda: [slot.copy_(kept, non_blocking=True) for slot, kept in copies])
