"""Copies scattered blocks of the pool to and from one contiguous buffer."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from baton.kernels.triton.launch import Launch, Pointer

LANES = 4096


def gather_blocks(packed: Tensor, pool: Tensor, blocks: Tensor) -> Launch:
    """packed[i] = pool[blocks[i]], where both are [blocks, bytes]."""
    return move(packed, pool, blocks, gather=True)


def scatter_blocks(packed: Tensor, pool: Tensor, blocks: Tensor) -> Launch:
    """pool[blocks[i]] = packed[i]"""
    return move(packed, pool, blocks, gather=False)


def move(packed: Tensor, pool: Tensor, blocks: Tensor, gather: bool) -> Launch:
    words = pool.shape[1] // 4
    pointers = packed.view(torch.int32), pool.view(torch.int32), blocks
    grid = len(blocks), cdiv(words, LANES)
    return Launch(move_blocks, grid, *pointers, WORDS=words, GATHER=gather, LANES=LANES)


@triton.jit
def move_blocks(
    packed: Pointer, pool: Pointer, blocks: Pointer,
    WORDS: tl.constexpr, GATHER: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    word = tl.program_id(1) * LANES + tl.arange(0, LANES)
    in_packed = packed + tl.program_id(0).to(tl.int64) * WORDS + word
    in_pool = pool + tl.load(blocks + tl.program_id(0)).to(tl.int64) * WORDS + word
    if GATHER:
        tl.store(in_packed, tl.load(in_pool, word < WORDS), word < WORDS)
    else:
        tl.store(in_pool, tl.load(in_packed, word < WORDS), word < WORDS)
