"""What ranks do together with tensors: over gloo or NCCL, or through the memory of one host.

Sums go in rank order, whatever their size, so a row's bits depend on no other row. Only a GPU
that need not be exact leaves the order to NCCL.
"""

import mmap
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from baton.config.errors import CannotGoOn
from baton.kernels.buffers import Commons, Rows
from baton.kernels.cpu.ops import NativeOps
from baton.kernels.ops import Ops

# It declares few of its types.
c10d: Any = torch.distributed

# Only what is written takes memory.
SLOT_BYTES = 1 << 34


def as_bytes(tensor: Tensor) -> Tensor:
    """Its rows. gloo does not know every type."""
    return tensor.view(torch.uint8)


class Circle:
    """Some of a group's ranks. All make the same calls in the same order, each from one thread."""

    def __init__(
        self,
        store: Any,
        ranks: Sequence[int],
        rank: int,
        where: torch.device,
        host: str,
        timeout: float,
    ) -> None:
        """For tensors in that place. `host` is this rank's address."""
        self.size, self.rank, self.where = len(ranks), ranks.index(rank), where
        patience = timedelta(seconds=timeout)
        if where.type == "cuda":
            options = c10d.ProcessGroupNCCL.Options()
            options._timeout = patience
            self._backend = c10d.ProcessGroupNCCL(store, self.rank, self.size, options)
            self.sum(torch.zeros(1, device=where))  # It connects now, and not within a graph.
        else:
            gloo = c10d.ProcessGroupGloo
            options = gloo._Options()
            options._devices, options._threads = [gloo.create_device(hostname=host)], 1
            options._timeout = patience
            self._backend = gloo(store, self.rank, self.size, options)
        self._sending: tuple[Any, Tensor] | None = None

    def sum(self, tensor: Tensor) -> None:
        """In no fixed order."""
        self._do(self._backend.allreduce, [tensor])

    def gather(self, out: Tensor, own: Tensor) -> None:
        """`out` has one more size in front. Both are contiguous."""
        self._do(self._backend._allgather_base, as_bytes(out).view(-1), as_bytes(own).view(-1))

    def broadcast(self, tensor: Tensor) -> None:
        """The first rank's."""
        self._do(self._backend.broadcast, as_bytes(tensor), 0)

    def all_to_all(self, rows: Tensor, sent: list[int], taken: list[int]) -> Tensor:
        """So many rows go to each rank, and come from each."""
        out = rows.new_empty(sum(taken), rows.shape[1])
        self._do(self._backend.alltoall_base, as_bytes(out), as_bytes(rows), taken, sent)
        return out

    def send(self, tensor: Tensor, rank: int) -> None:
        """It waits only for the send before this one. The tensor must not change meanwhile."""
        if self._sending:
            self._try(self._sending[0].wait)
        self._sending = self._try(self._backend.send, [tensor], rank, 0), tensor

    def receive(self, tensor: Tensor, rank: int) -> None:
        self._do(self._backend.recv, [tensor], rank, 0)

    def _do(self, call: Callable[..., Any], *given: object) -> None:
        """On a GPU, only the stream waits."""
        self._try(lambda: call(*given).wait())

    def _try(self, call: Callable[..., Any], *given: object) -> Any:
        try:
            return call(*given)
        except RuntimeError as error:
            raise CannotGoOn(f"another rank does not answer ({error})") from None


class OverCircle:
    """The `Parts` of a layer, for any back end."""

    def __init__(self, circle: Circle, is_exact: bool) -> None:
        self._circle, self._is_exact = circle, is_exact
        self.way = "nccl" if circle.where.type == "cuda" else "gloo"
        self._room = torch.empty(0, dtype=torch.uint8)

    def sum(self, ops: Ops, x: Rows) -> None:
        def in_any_order() -> None:
            self._circle.sum(adjacent := x.data.contiguous())
            if adjacent is not x.data:
                x.data.copy_(adjacent)

        def add_up(own: Tensor, parts: Tensor) -> None:
            own.copy_(parts[0])
            for part in parts[1:]:
                own.add_(part)

        ops.call(self._with_parts(ops, x, add_up) if self._is_exact else in_any_order)

    def join(self, ops: Ops, out: Rows, x: Rows) -> None:
        def line_up(own: Tensor, parts: Tensor) -> None:
            places = out.data[: len(own)].split(own.shape[1], dim=1)
            for place, part in zip(places, parts, strict=False):
                place.copy_(part[:, : place.shape[1]])

        ops.call(self._with_parts(ops, x, line_up))

    def _with_parts(
        self, ops: Ops, x: Rows, use: Callable[[Tensor, Tensor], None]
    ) -> Callable[[], None]:
        """A graph takes its whole bucket, and must find its memory where it was."""
        size, device = self._circle.size, ops.device
        if len(self._room) < (needed := size * x.data.numel() * x.data.itemsize):
            self._room = device.zeros(needed, dtype=torch.uint8)
        room = self._room[:needed].view(x.data.dtype)

        def act() -> None:
            own = x.data if device.queued else x.live
            parts = room[: size * own.numel()].view(size, *own.shape)
            self._circle.gather(parts, own.contiguous())
            use(own, parts)

        return act


class OverMemory:
    """The same for the native kernels on one host, within their captured steps."""

    way = "shared memory"

    def __init__(self, file: int, region: int, regions: int, rank: int, ranks: int) -> None:
        """The file has a region for each set of ranks that sum together."""
        size = (1 + 2 * ranks) * SLOT_BYTES
        os.ftruncate(file, regions * size)
        memory = mmap.mmap(file, size, offset=region * size)
        self._commons = Commons(
            torch.frombuffer(memory, dtype=torch.uint8).view(-1, SLOT_BYTES), rank
        )

    def sum(self, ops: Ops, x: Rows) -> None:
        assert isinstance(ops, NativeOps) and 4 * x.data.numel() <= SLOT_BYTES
        ops.sum_ranks(x, self._commons)

    def join(self, ops: Ops, out: Rows, x: Rows) -> None:
        assert isinstance(ops, NativeOps) and 4 * x.data.numel() <= SLOT_BYTES
        ops.join_ranks(out, x, self._commons)


def hand_on(line: Circle, tensors: Sequence[Tensor], rows: int) -> None:
    """To the next stage of a pipeline, as one message. The last stage is the line's first rank."""
    line.send(torch.cat([as_bytes(each[:rows]) for each in tensors], dim=1), line.rank - 1)


def take_over(line: Circle, tensors: Sequence[Tensor], rows: int) -> None:
    places = [as_bytes(each[:rows]) for each in tensors]
    widths = [place.shape[1] for place in places]
    line.receive(message := places[0].new_empty(rows, sum(widths)), line.rank + 1)
    for place, part in zip(places, message.split(widths, dim=1), strict=True):
        place.copy_(part)
