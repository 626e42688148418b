"""Rope, the KV write and attention, over a shuffled pool that is otherwise full of NaN."""

import pytest
import torch
from torch.testing import assert_close

from baton.kernels.buffers import LayerCache, Scoring
from baton.kernels.reference.ops import ReferenceOps
from tests.rig.tensors import batch_of, blank, call, noise, rows_of

LENGTHS = (530, 1, 257)  # Three segments of keys, and one key past the first.
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def attend(writer, reader, dtype, heads=(6, 2, 64), page_size=16, chunk=1000, change=None):
    """The outputs for three sequences, of which each step takes the next `chunk` tokens."""
    query_heads, kv_heads, dim = heads
    pages = -(-max(LENGTHS) // page_size)
    table = torch.randperm(3 * pages, dtype=torch.int32).view(3, pages)
    pool = torch.full((3 * pages, kv_heads, 2, 2, page_size, dim), torch.nan, dtype=dtype)
    cache, rope = LayerCache(pool[:, :, 1], table, "cpu-1"), noise(530, dim, seed=1).clamp(-1, 1)
    inputs = noise(3, 530, (query_heads + 2 * kv_heads) * dim)
    if change:
        change(inputs)
    outputs = torch.zeros(3, 530, query_heads * dim)
    for start in range(0, max(LENGTHS), chunk):
        spans = [range(start, min(start + chunk, length)) for length in LENGTHS]
        seats = [seat for seat, span in enumerate(spans) for _ in span]
        positions = [position for span in spans for position in span]
        batch, qkv = batch_of(seats, positions), rows_of(inputs[seats, positions])
        out = blank(len(seats), query_heads * dim)
        call(writer, "write_kv", qkv, cache, batch, rope)
        qkv.live.copy_(qkv.live.to(dtype))  # Some variants round the queries.
        call(
            reader,
            "attend",
            out,
            qkv.columns(0, query_heads * dim),
            cache,
            batch,
            Scoring(dim**-0.5),
        )
        outputs[seats, positions] = out.live
    assert pool[:, :, 0].isnan().all()
    return outputs


@DTYPES
@pytest.mark.parametrize("heads", [(6, 2, 64), (3, 3, 12), (8, 1, 80)])
@pytest.mark.parametrize("page_size", [16, 5])
def test_attention_matches_the_reference_and_shares_its_pages(native, dtype, heads, page_size):
    reference, ops = ReferenceOps(), native()
    expected = attend(reference, reference, dtype, heads, page_size)
    assert_close(attend(ops, reference, dtype, heads, page_size), expected, atol=1e-5, rtol=0)

    bound = 1e-5
    if dtype == torch.bfloat16 and ops.numerics.endswith(("amx", "avx512bf16")):
        # They round each weight, by at most 2^-8 of it.
        def unsigned(qkv):
            qkv[..., -heads[1] * heads[2] :].abs_()

        bound += attend(reference, reference, dtype, heads, page_size, change=unsigned) / 2**8
    assert ((attend(reference, ops, dtype, heads, page_size) - expected).abs() <= bound).all()


@DTYPES
@pytest.mark.parametrize(
    ("chunk", "page_size", "threads"), [(1, 16, 1), (1, 16, 2), (3, 16, 4), (7, 1, 3), (260, 48, 2)]
)
def test_bits_depend_on_neither_chunks_nor_pages_nor_threads(
    native, dtype, chunk, page_size, threads
):
    """With few tokens and several threads, the segments of one sequence are spread over them."""
    other = attend(native(threads), native(threads), dtype, page_size=page_size, chunk=chunk)
    assert torch.equal(other, attend(native(), native(), dtype))


def test_a_later_token_cannot_reach_an_earlier_one_even_as_nan(native):
    def poison(qkv):
        qkv[0, -1] = torch.nan

    clean, poisoned = (attend(native(), native(), torch.bfloat16, change=c) for c in (None, poison))
    assert poisoned[0, -1].isnan().all()
    assert torch.equal(poisoned[0, :-1], clean[0, :-1])
