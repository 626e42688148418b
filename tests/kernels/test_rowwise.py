"""Matmul, embedding, norms and activations against the reference, at ragged sizes."""

import pytest
import torch
from torch.testing import assert_close

from baton.kernels.buffers import Norm
from baton.kernels.reference.ops import ReferenceOps
from tests.rig.tensors import blank, call, noise, rows_of

REFERENCE = ReferenceOps()
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def linear(ops, x, weight, bias):
    out = blank(len(x), len(weight))
    call(ops, "linear", out, rows_of(x), ops.pack(weight), bias)
    return out.live


@DTYPES
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 2, 1), (5, 72, 100), (101, 34, 300), (7, 2100, 50), (33, 800, 40), (32, 2100, 70)]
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


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(("width", "size"), [(70, 70), (36, 12), (576, 576)])
def test_norm_adds_then_normalises_each_run(native, centered, width, size):
    def run(ops):
        x, out = rows_of(noise(20, width) + 1), blank(20, width)
        norm = Norm(noise(size, seed=1), noise(size, seed=2) if centered else None, 1e-5, centered)
        call(ops, "norm", out, x, norm, rows_of(noise(20, width, seed=3)))
        return out.live, x.live

    compare(native, run)


@pytest.mark.parametrize("kind", ["silu", "gelu_tanh", "gelu"])
@pytest.mark.parametrize("gated", [False, True])
def test_activations_match_also_far_from_zero(native, kind, gated):
    def run(ops):
        x, out = noise(5, 74 if gated else 37), blank(5, 37)
        x[0, :6] = torch.tensor([-1e4, -100, -20, 20, 100, 1e4])
        call(ops, "activate", out, rows_of(x), kind)
        return out.live

    compare(native, run)


@pytest.mark.parametrize("width", [3, 301, 50257])
def test_log_softmax_is_exact_to_float32(native, width):
    x = rows_of(noise(3, width) * 8)
    expected = x.live.double().log_softmax(1).float()
    call(native(), "log_softmax", x)
    assert_close(x.live, expected, atol=2e-6, rtol=2e-7)
