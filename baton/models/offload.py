"""Keeps some layers' matrices in host memory, and brings each to the device just ahead of its use.

The layers take turns in two slots. While one computes from its slot, the next is copied into the
other. They are spread evenly, so that the layers between them hide the copy too.
"""

from functools import partial

from torch import Tensor

from baton.config.errors import StartupError
from baton.config.host import GB
from baton.kernels.device import QueuedDevice
from baton.kernels.ops import Ops
from baton.models.architecture import Architecture

SLOTS = 2


class Offload:
    def __init__(
        self,
        model: Architecture,
        held: range,
        weight_bytes: float,
        gigabytes: float,
        device: QueuedDevice,
    ) -> None:
        """Of the layers that this process holds. `weight_bytes` is what one weight takes here."""
        sizes = [layer.parameters(model.width) for layer in model.layers]
        # The last layer is computed by two captures, which no copy can span.
        self._first, movable, most = held.start, len(held) - 1, 0.0
        for count in range(SLOTS + 1, movable + 1):
            self._layers = [held[(n + 1) * movable // count - 1] for n in range(count)]
            moved = [sizes[layer] for layer in self._layers]
            most = max(most, (sum(moved) - SLOTS * max(moved)) * weight_bytes)
            if most >= gigabytes * GB:
                break
        else:
            raise StartupError(
                f"--cpu-offload-gb {gigabytes:g}: this model can free at most {most / GB:.3g} GB"
            )
        self.freed_bytes, self._device = 0, device
        # A slot has as many places of each shape and type as any of its layers needs.
        self._places: dict[object, Tensor] = {}
        self._copies: dict[int, list[tuple[Tensor, Tensor]]] = {n: [] for n in self._layers}

    def place(self, layer: int | None, matrix: Tensor) -> tuple[Tensor, Tensor] | None:
        """If it is offloaded: where the step will find the matrix, and where it is kept."""
        if layer not in self._copies:
            return None
        form = matrix.shape, matrix.dtype
        earlier = sum((kept.shape, kept.dtype) == form for _, kept in self._copies[layer])
        key = self._layers.index(layer) % SLOTS, form, earlier
        if key in self._places:
            self.freed_bytes += matrix.nbytes
        else:
            self._places[key] = self._device.zeros(*matrix.shape, dtype=matrix.dtype)
        self._copies[layer].append((self._places[key], self._device.staged(matrix)))
        return self._copies[layer][-1]

    def before(self, layer: int, ops: Ops) -> None:
        if layer == self._first:
            ops.call(partial(self._fetch, self._layers[0]))
        if layer in self._copies:
            ops.call(self._device.join)
            if layer != self._layers[-1]:
                ops.call(partial(self._fetch, self._layers[self._layers.index(layer) + 1]))

    def _fetch(self, layer: int) -> None:
        copies = self._copies[layer]
        self._device.fork(lambda: [slot.copy_(kept, non_blocking=True) for slot, kept in copies])
