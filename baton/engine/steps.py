"""A step's inputs, and its parts as they are captured: once for each bucket of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.engine.plan import Limits
from baton.kernels.buffers import Batch
from baton.kernels.device import Device
from baton.kernels.ops import Ops
from baton.models.adapters.slots import Slots
from baton.models.decoder import Model
from baton.models.spec import ModelSpec

# In words. Triton compiles a kernel again for a pointer that is less aligned.
ALIGNMENT = 16


def rows_between(
    seats: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's seat and position, and where each seat's rows end."""
    stops = (counts := ends - starts).cumsum()
    return seats.repeat(counts), np.arange(stops[-1]) + (ends - stops).repeat(counts), stops


def slots_for(spec: ModelSpec, model: Model, limits: Limits, device: Device) -> Slots | None:
    room = limits.adapters
    return Slots(model.sites, room, limits.seats, spec.dtype, device) if room else None


class Feed:
    """A batch as the host fills it, with the row of an earlier batch that each row comes from."""

    def __init__(self, buffers: list[Tensor], mirrors: list[np.ndarray], two_way: bool) -> None:
        count, seats, positions, self.rows, reaches, *self.coordinates = buffers
        self.batch = Batch(count, seats, positions, reaches if two_way else None)
        self._mirrors = mirrors

    @property
    def count(self) -> int:
        return int(self._mirrors[0][0])

    def fill(self, *columns: np.ndarray) -> None:
        """Seats, positions, rows, and perhaps reaches and coordinates."""
        self._mirrors[0][0] = count = len(columns[0])
        for mirror, column in zip(self._mirrors[1:], columns, strict=False):
            mirror[:count] = column


class Inputs:
    """Feeds that lie in one buffer, so that a single copy brings them all to the device."""

    def __init__(self, device: Device, capacities: list[int], two_way: bool, axes: int) -> None:
        spans, end, columns = [], 0, 5 + axes
        for size in (size for rows in capacities for size in (1, *[rows] * (columns - 1))):
            spans.append(slice(end, end + size))
            end += -(-size // ALIGNMENT) * ALIGNMENT
        buffer = device.zeros(end, dtype=torch.int32)
        mirror = device.mirror(buffer)
        self.send = partial(device.send, mirror, buffer)
        self.feeds = [
            Feed([buffer[s] for s in own], [mirror[s] for s in own], two_way)
            for own in (spans[at : at + columns] for at in range(0, len(spans), columns))
        ]


def uncaptured(feed: Feed, part: Callable[[Batch], None]) -> Callable[[], None]:
    """For a model that runs as Python."""
    return lambda: part(feed.batch.first(feed.count)) if feed.count else None


def omitted(feed: Feed, part: Callable[[Batch], None]) -> Callable[[], None]:
    """For what a later stage of a pipeline does."""
    return lambda: None


class Captured:
    """Runs a part of the step on what its feed holds, in the smallest bucket that fits."""

    def __init__(
        self, ops: Ops, feed: Feed, part: Callable[[Batch], None], only_largest: bool
    ) -> None:
        buckets = ops.buckets(len(feed.batch.seats))
        self._feed, self._buckets = feed, buckets[-1:] if only_largest else buckets
        self._replays = {
            rows: ops.capture(partial(part, feed.batch.first(rows)), rows)
            for rows in reversed(self._buckets)
        }

    def __call__(self) -> None:
        if count := self._feed.count:
            self._replays[self._buckets[bisect_left(self._buckets, count)]]()
