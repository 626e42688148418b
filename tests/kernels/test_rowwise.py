"""Matmul, embedding, norms and activations against the reference, at ragged sizes."""

from typing import get_args

import pytest
import torch
from torch.testing import assert_close

from baton.kernels.buffers import Norm
from baton.kernels.forms import Activation
from baton.kernels.reference.ops import ReferenceOps
from tests.rig.tensors import blank, call, fence_stands, fenced, noise, result, rows_of

REFERENCE = ReferenceOps()
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def linear(ops, x, weight, bias):
    return result(ops, "linear", (len(x), len(weight)), fenced(x), ops.pack(weight), bias)


@DTYPES
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 2, 1),
        (3, 1, 16),
        (5, 71, 100),
        (101, 34, 300),
        (7, 2100, 50),
        (33, 800, 40),
        (32, 2100, 70),
        (256, 200, 70),
        (530, 200, 70),
    ],
)
def test_linear_is_the_float32_product(native, dtype, biased, shape):
    count, inputs, outputs = shape
    # Inputs that bfloat16 holds exactly, since one variant rounds them.
    x, weight = noise(count, inputs).bfloat16().float(), noise(outputs, inputs, seed=1).to(dtype)
    bias = noise(outputs, seed=2) if biased else None
    expected = linear(REFERENCE, x, weight.float(), bias)
    assert_close(linear(native(), x, weight, bias), expected, atol=1e-3, rtol=1e-5)


@DTYPES
def test_a_rows_product_depends_on_neither_its_batch_nor_the_threads(native, dtype):
    x, weight, bias = noise(110, 1100), noise(90, 1100, seed=1).to(dtype), noise(90, seed=2)
    together = linear(native(3), x, weight, bias)
    for count in range(1, 14):
        assert torch.equal(linear(native(1), x[-count:], weight, bias), together[-count:])


@DTYPES
@pytest.mark.parametrize("shape", [(1, 3, 7, 1), (100, 3, 18, 21), (16, 2, 64, 80)])
def test_linear_by_head_has_the_bits_of_a_linear_for_each_head(native, dtype, shape):
    def by_head(ops, weights):
        stack = torch.stack([ops.pack(weight) for weight in weights])
        return result(ops, "linear_by_head", (count, heads * outputs), fenced(x), stack)

    count, heads, inputs, outputs = shape
    x = noise(count, heads * inputs).bfloat16().float()
    weights = noise(heads, outputs, inputs, seed=1).to(dtype)
    each = [linear(native(1), *pair, None) for pair in zip(x.chunk(heads, 1), weights, strict=True)]
    together = by_head(native(3), weights)
    assert torch.equal(together, torch.cat(each, 1))
    assert_close(together, by_head(REFERENCE, weights.float()), atol=1e-4, rtol=1e-5)


def test_a_captured_step_follows_the_row_count(native):
    ops, x, weight = native(), rows_of(noise(9, 32)), noise(20, 32, seed=1)
    out, packed = blank(9, 20), ops.pack(weight)
    step = ops.capture(lambda: ops.linear(out, x, packed, None))
    for count in (0, 2, 9):
        x.count[0] = out.count[0] = count
        step()
        assert_close(out.live, x.live @ weight.T)
        assert out.data[count:].isnan().all()


@DTYPES
def test_embed_reads_and_adds_rows_of_a_packed_table(native, dtype):
    ops, table, out = native(), noise(37, 10).to(dtype), blank(3, 10)
    ids, others = torch.tensor([[36, 0, 17], [1, 1, 16]], dtype=torch.int32)
    call(ops, "embed", out, ops.pack(table), ids)
    call(ops, "embed", out, ops.pack(table), others, True)
    assert torch.equal(out.live, table[ids].float() + table[others].float())


def compare(native, run):
    assert_close(run(native()), run(REFERENCE), atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize(("centered", "biased"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("shape", [(70, 70, 1), (36, 12, 1), (576, 576, 1), (66, 33, 3)])
def test_norm_adds_then_normalises_each_run(native, centered, biased, shape):
    def run(ops):
        x, again = fenced(noise(20, width) + 1), fenced(noise(20, width))
        out = result(ops, "norm", (20, width), x, norm, fenced(noise(20, width, seed=3)))
        call(ops, "norm", again, again, norm)
        assert fence_stands(x) and fence_stands(again)
        return out, x.live, again.live

    width, length, runs = shape
    bias = noise(length, seed=2) if biased else None
    norm = Norm(noise(length, seed=1), bias, 1e-5, centered, runs)
    compare(native, run)


@pytest.mark.parametrize("kind", get_args(Activation))
@pytest.mark.parametrize(("width", "gated"), [(37, False), (37, True), (1, True)])
def test_activations_match_also_far_from_zero_and_in_place(native, kind, width, gated):
    def run(ops):
        x, factor = fenced(noise(6, width)), fenced(noise(6, 37, seed=1)) if gated else None
        x.live[:, 0] = torch.tensor([-1e4, -100, -20, 20, 100, 1e4])
        out, over = result(ops, "activate", (6, 37), x, kind, factor), x if width > 1 else factor
        call(ops, "activate", over, x, kind, factor)
        assert torch.equal(over.live, out) and fence_stands(over)
        return out

    compare(native, run)


@pytest.mark.parametrize("width", [1, 37])
def test_add_sums_in_place(native, width):
    first, second = noise(2, 5, width)
    out = fenced(first)
    call(native(), "add", out, fenced(second))
    assert torch.equal(out.live, first + second) and fence_stands(out)


@pytest.mark.parametrize(("soft_cap", "clip"), [(None, None), (30, None), (None, 8), (50.0, 45.0)])
def test_scale_is_exact_to_float32_at_every_size(native, soft_cap, clip):
    values = noise(3, 1001) * torch.logspace(-6, 4, 1001)
    values[0, :4] = torch.tensor([torch.inf, -torch.inf, torch.nan, 0])
    x, expected = fenced(values), fenced(values)
    call(native(), "scale", x, 0.7, soft_cap, clip)
    call(REFERENCE, "scale", expected, 0.7, soft_cap, clip)
    assert_close(x.live, expected.live, atol=0, rtol=5e-7, equal_nan=True)
    assert fence_stands(x)


def test_gather_leaves_a_row_whose_index_is_negative(native):
    def run(ops):
        out, x = fenced(noise(4, 9)), fenced(noise(6, 9, seed=1))
        x.count[0] = 0
        call(ops, "gather", out, x, torch.tensor([5, -1, 0, 5], dtype=torch.int32))
        assert fence_stands(out)
        return out.live

    assert torch.equal(run(native()), run(REFERENCE))


@pytest.mark.parametrize("width", [3, 301, 50257])
def test_log_softmax_is_exact_to_float32(native, width):
    x = rows_of(noise(3, width) * 8)
    expected = x.live.double().log_softmax(1).float()
    call(native(), "log_softmax", x)
    assert_close(x.live, expected, atol=2e-6, rtol=2e-7)
