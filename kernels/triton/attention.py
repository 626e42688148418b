"""Causal attention over paged KV, with a running softmax in base 2. tiles.py lists the work.

Of a tile's n splits, number s takes every n-th block of keys from block s on. So a split's keys
depend on no length, and the splits are even whatever the window.
"""

import math
from collections.abc import Callable, Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from baton.kernels.buffers import Batch, LayerCache, Rows, Scoring
from baton.kernels.triton.launch import Block, Blocks, Launch, Pointer, narrowed, product, store
from baton.kernels.triton.rowwise import sigmoid
from baton.kernels.triton.tiles import TileList, read_item

LOG2_E = tl.constexpr(math.log2(math.e))
# The peak of no scores. Were it infinite, a block that is wholly masked would make NaN.
NO_PEAK = tl.constexpr(-1e30)


def attend(
    out: Rows,
    queries: Rows,
    cache: LayerCache,
    batch: Batch,
    scoring: Scoring,
    tiles: TileList,
    scratch: Callable[[str, int, torch.dtype], Tensor],
) -> Iterator[Launch]:
    (rows, width), (_, kv_heads, _, page_size, dim) = out.data.shape, cache.data.shape
    heads, tiling = width // dim, tiles.tiling
    sums = scratch("partial sums", tiles.partial_rows * width, torch.float32)
    masses = scratch("partial masses", tiles.partial_rows * heads * 2, torch.float32)
    lanes = max(next_power_of_2(dim), 16)
    shared = {"OUT": out.data.stride(0), "HEADS": heads, "DIM": dim, "LANES": lanes}

    # One program for each item of a usual batch. They loop if there are more.
    usual = min(rows, 512) if tiling.rows < 64 else cdiv(rows, tiles.tokens)
    programs = usual * kv_heads * (tiling.splits if tiling.fixed else 1) + tiling.programs
    yield Launch(
        attend_items,
        (programs,),
        *(out.data, sums, masses, queries.data, cache.data, cache.page_table),
        *(batch.seats, batch.positions, tiles.items, tiles.counts, scoring.sinks, scoring.slopes),
        QUERIES=queries.data.stride(0),
        BLOCK=cache.data.stride(0),
        HEAD=cache.data.stride(1),
        TABLE=cache.page_table.stride(0),
        KV_HEADS=kv_heads,
        PAGE=page_size,
        SCALE=scoring.scale,
        WINDOW=scoring.window,
        CAP=scoring.soft_cap,
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        ALWAYS_MASK=tiling.fixed or scoring.window is not None,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **shared,
    )
    yield Launch(
        merge_splits,
        (min(rows * heads, (8 if tiling.fixed else 2) * tiling.programs),),
        *(out.data, sums, masses, tiles.items, tiles.merges, tiles.counts),
        TOKENS=tiles.tokens,
        SPLITS=tiling.splits,
        TOGETHER=max(min(64 // tiling.splits, next_power_of_2(heads)), 1),
        num_warps=8,
        **shared,
    )


@triton.jit
def attend_items(
    out: Pointer, partial_sums: Pointer, partial_masses: Pointer, queries: Pointer,
    pool: Pointer, page_table: Pointer, seats: Pointer, positions: Pointer,
    items: Pointer, counts: Pointer, sinks: Pointer, slopes: Pointer,
    OUT: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr, HEAD: tl.constexpr,
    TABLE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    PAGE: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, LANES: tl.constexpr, ALWAYS_MASK: tl.constexpr,
) -> None:  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    count = tl.load(counts)
    for work in range(tl.program_id(0), count * KV_HEADS, tl.num_programs(0)):
        # Last first, since a prompt's later tiles have more keys.
        row, tokens, split, splits, part = read_item(items, count - 1 - work // KV_HEADS)
        token, lane = tl.arange(0, ROWS) // GROUP, tl.arange(0, LANES)[None, :]
        head = work % KV_HEADS * GROUP + tl.arange(0, ROWS) % GROUP
        mask, column = (token < tokens)[:, None] & (lane < DIM), head[:, None] * DIM + lane
        q = tl.load(queries + (row + token).to(tl.int64)[:, None] * QUERIES + column, mask, 0.0)

        peak, total = tl.full([ROWS], NO_PEAK, tl.float32), tl.zeros([ROWS], tl.float32)
        if sinks is not None:  # A sink is a key with no value.
            peak = tl.where(split == 0, tl.load(sinks + head) * LOG2_E, peak)
            total = tl.where(split == 0, 1.0, total)
        state = peak, total, tl.zeros([ROWS, LANES], tl.float32)

        first = tl.load(positions + row)
        oldest = tl.maximum(first + 1 - WINDOW, 0) if WINDOW is not None else 0
        tile = q, first + token, head, oldest, first + tokens
        pages = pool + work % KV_HEADS * HEAD, page_table + tl.load(seats + row) * TABLE
        masked_from = oldest // KEYS
        if not ALWAYS_MASK:
            masked_from = (first + 1) // KEYS
            for block in range(split, masked_from, splits):
                state = absorb(
                    state, tile, pages, slopes, block,
                    BLOCK, PAGE, DIM, SCALE, WINDOW, CAP, KEYS, MASKED=False,
                )  # fmt: skip
        begin = masked_from + (split + splits - masked_from % splits) % splits
        for block in range(begin, tl.cdiv(first + tokens, KEYS), splits):
            state = absorb(
                state, tile, pages, slopes, block,
                BLOCK, PAGE, DIM, SCALE, WINDOW, CAP, KEYS, MASKED=True,
            )  # fmt: skip

        peak, total, sums = state
        if splits == 1:
            to = out + (row + token).to(tl.int64)[:, None] * OUT + column
            store(to, sums / tl.where(token < tokens, total, 1.0)[:, None], mask)
        else:
            at = (part + split * tokens + token).to(tl.int64) * HEADS + head
            tl.store(partial_sums + at[:, None] * DIM + lane, sums, mask)
            tl.store(partial_masses + 2 * at, peak, token < tokens)
            tl.store(partial_masses + 2 * at + 1, total, token < tokens)


@triton.jit
def absorb(
    state: Blocks, tile: Blocks, pages: Blocks, slopes: Pointer, block: Block,
    BLOCK: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, CAP: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
) -> Blocks:  # fmt: skip
    """Adds a block of keys to each row's largest score, sum of weights and weighted values."""
    peak, total, sums = state
    q, position, head, oldest, end = tile
    pool, table = pages
    key, lane = block * KEYS + tl.arange(0, KEYS), tl.arange(0, q.shape[1])[None, :]
    # Slots outside the tile's keys may hold anything, so they are never read.
    held = (key >= oldest) & (key < end) if MASKED else tl.full([KEYS], True, tl.int1)
    page = tl.load(table + key // PAGE, held, 0).to(tl.int64)
    at, mask = (
        pool + (page * BLOCK + key % PAGE * DIM)[:, None] + lane,
        held[:, None] & (lane < DIM),
    )

    scores = product(q, tl.trans(tl.load(at, mask, 0.0)), None)
    if CAP is not None:
        scores = (2 * sigmoid(scores * (2 * SCALE / CAP)) - 1) * (CAP * LOG2_E)
    else:
        scores *= SCALE * LOG2_E
    age = position[:, None] - key[None, :]
    if slopes is not None:
        scores -= (tl.load(slopes + head) * LOG2_E)[:, None] * age
    if MASKED:
        visible = (age >= 0) & (age < WINDOW) if WINDOW is not None else age >= 0
        scores = tl.where(visible, scores, -float("inf"))

    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, earlier = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    values = tl.load(at + PAGE * DIM, mask, 0.0)
    sums = product(narrowed(weights, values.dtype), values, sums * earlier[:, None])
    return new_peak, total * earlier + tl.sum(weights, 1), sums


@triton.jit
def merge_splits(
    out: Pointer, partial_sums: Pointer, partial_masses: Pointer,
    items: Pointer, merges: Pointer, counts: Pointer,
    OUT: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, LANES: tl.constexpr,
    TOKENS: tl.constexpr, SPLITS: tl.constexpr, TOGETHER: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some heads of one token at a time."""
    ACROSS: tl.constexpr = (HEADS + TOGETHER - 1) // TOGETHER
    count = tl.load(counts + 1)
    for work in range(tl.program_id(0), TOKENS * count * ACROSS, tl.num_programs(0)):
        row, tokens, _, splits, part = read_item(items, tl.load(merges + work // ACROSS % count))
        token = work // ACROSS // count
        if token < tokens:
            head = work % ACROSS * TOGETHER + tl.arange(0, TOGETHER)[:, None]
            split, lane = tl.arange(0, SPLITS)[None, :], tl.arange(0, LANES)[None, :]
            at = (part + split * tokens + token).to(tl.int64) * HEADS + head
            made = (split < splits) & (head < HEADS)
            peaks = tl.load(partial_masses + 2 * at, made, NO_PEAK)
            scales = tl.exp2(peaks - tl.max(peaks, 1)[:, None])
            total = tl.sum(tl.load(partial_masses + 2 * at + 1, made, 1.0) * scales, 1)
            within = made[:, :, None] & (lane < DIM)[:, None, :]
            sums = tl.load(partial_sums + at[:, :, None] * DIM + lane[:, None, :], within, 0.0)
            merged = tl.sum(sums * scales[:, :, None], 1) / total[:, None]
            to = out + (row + token).to(tl.int64) * OUT + head * DIM + lane
            store(to, merged, (head < HEADS) & (lane < DIM))
