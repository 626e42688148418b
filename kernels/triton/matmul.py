"""A matmul whose rows get the same bits in every batch: its tile depends on the weight alone."""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from baton.kernels.buffers import Rows
from baton.kernels.triton.launch import Chip, Launch, Pointer, load, product, store

ROWS, DEPTH = 64, 64
# Programs that start together cover this many tiles of rows, so that their inputs stay in L2.
BAND = 16


def multiply(out: Rows, x: Rows, weight: Tensor, bias: Tensor | None, chip: Chip) -> Launch:
    outputs, inputs = weight.shape
    # One tile of rows must still occupy every processor.
    columns = next((n for n in (128, 64) if outputs >= n * chip.processors), 32)
    return Launch(
        multiply_tile,
        (cdiv(len(out.data), ROWS) * cdiv(outputs, columns),),
        *(out.data, x.data, weight, bias, out.count),
        OUT=out.data.stride(0),
        X=x.data.stride(0),
        OUTPUTS=outputs,
        INPUTS=inputs,
        ROWS=ROWS,
        COLUMNS=columns,
        DEPTH=DEPTH,
        BAND=BAND,
        num_stages=4,
    )


@triton.jit
def multiply_tile(
    out: Pointer, x: Pointer, weight: Pointer, bias: Pointer, count: Pointer,
    OUT: tl.constexpr, X: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    rows = tl.load(count)
    down = tl.cdiv(rows, ROWS)
    if tl.program_id(0) >= down * ACROSS:
        return
    first, place = tl.program_id(0) // (BAND * ACROSS) * BAND, tl.program_id(0) % (BAND * ACROSS)
    band = tl.minimum(down - first, BAND)
    row = ((first + place % band) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = (place // band * COLUMNS + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)

    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)
        a = tl.load(x + row * X + k[None, :], (row < rows) & (k[None, :] < INPUTS), 0.0)
        within = (column < OUTPUTS) & (k[:, None] < INPUTS)
        sums = product(a, tl.load(weight + column * INPUTS + k[:, None], within, 0.0), sums)
    if bias is not None:
        sums += load(bias + column, column < OUTPUTS)
    store(out + row * OUT + column, sums, (row < rows) & (column < OUTPUTS))
