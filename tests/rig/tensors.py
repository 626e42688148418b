"""Op buffers from plain tensors."""

import torch

from baton.kernels.buffers import Batch


def rows_of(values):
    rows = batch_of([0] * len(values), range(len(values))).rows(values.shape[1])
    rows.data.copy_(values)
    return rows


def blank(count, width):
    return rows_of(torch.full((count, width), torch.nan))


def batch_of(seats, positions):
    return Batch(
        *(torch.tensor(list(v), dtype=torch.int32) for v in ([len(seats)], seats, positions))
    )


def call(ops, op, *arguments):
    ops.capture(lambda: getattr(ops, op)(*arguments))()


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
