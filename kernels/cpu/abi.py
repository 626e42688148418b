"""Turns buffers into the C values of src/*.h. Every field is 8 bytes wide."""

import ctypes
from functools import cache
from typing import get_args

import torch
from torch import Tensor

from baton.kernels.buffers import (
    Batch,
    Commons,
    Convolution,
    LayerCache,
    LowRank,
    Mixture,
    Norm,
    Recurrence,
    Rows,
    SamplingState,
    Scoring,
)
from baton.kernels.forms import Activation, Folding
from baton.kernels.quantized import Kind, Weight

Argument = Tensor | int | float | tuple["Argument", ...] | None
# As in src/buffers.h.
KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.float8_e4m3fn: 4, torch.float8_e5m2: 6}


def to_c(value: Argument) -> object:
    """A tensor or None becomes a pointer, and a tuple a struct."""
    match value:
        case None:
            return ctypes.c_void_p()
        case Tensor():
            assert value.shape[-1] == 1 or value.stride(-1) == 1, "columns must be adjacent"
            return ctypes.c_void_p(value.data_ptr())
        case int():
            return ctypes.c_int64(value)
        case float():
            return ctypes.c_double(value)
        case tuple():
            fields = [to_c(field) for field in value]
            return struct_of(*map(type, fields))(*fields)


@cache
def struct_of(*types: type) -> type:
    fields = [(f"field{index}", kind) for index, kind in enumerate(types)]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


def rows(x: Rows | None) -> Argument:
    return (x.data, x.count, x.data.shape[1], x.data.stride(0)) if x else (None, None, 0, 0)


def weight(w: Weight) -> Argument:
    """Packed, or a stack of them."""
    if isinstance(w, Tensor):
        return w, *w.shape[-4:-2], KINDS[w.dtype], *[None] * 4, *[0] * 4
    panels, units, _, unit_bytes = w.codes.shape[-4:]
    codes = w.codes, panels, units * unit_bytes // 4, 2 + get_args(Kind).index(w.kind)
    sizes = w.inputs, w.group, w.scales.shape[-3], w.by_row
    return *codes, w.scales, w.zeros, w.factors, w.order, *sizes


def norm(x: Norm) -> Argument:
    return x.weight, x.bias, len(x.weight), x.size, float(x.eps), x.centered


def activation(kind: Activation) -> Argument:
    return get_args(Activation).index(kind)


def folding(kind: Folding) -> Argument:
    return get_args(Folding).index(kind)


def mixture(x: Mixture) -> Argument:
    r = x.routing
    weighing = r.scores == "sigmoid", r.renormalized, float(r.factor), r.weighs_inputs
    routing = r.chosen, r.groups, r.kept_groups, r.best_of_group, x.choice_bias, *weighing
    steepness, limit = x.clamped or (0, 0)
    gating = activation(x.activation), x.clamped is not None, float(steepness), float(limit)
    return weight(x.up), weight(x.down), x.up_bias, x.down_bias, x.width, routing, gating


def low_rank(x: LowRank) -> Argument:
    sizes = *x.down.shape[1:], x.up.shape[2], x.heads
    return x.down, x.up, x.ranks, x.slots, *sizes, KINDS[x.down.dtype]


def convolution(x: Convolution) -> Argument:
    return x.weight, x.bias, len(x.weight), x.weight.stride(0), x.state, *x.state.stride()[:2]


def recurrence(x: Recurrence) -> Argument:
    return x.rates, x.step_bias, x.skips, x.state, x.state.stride(0), *x.state.shape[1:]


def layer_cache(x: LayerCache) -> Argument:
    _, heads, _, page_size, head_dim = x.data.shape
    strides = x.page_table.stride(0), x.data.stride(0), x.data.stride(1)
    stored = KINDS[x.data.dtype], *((1.0, 1.0) if x.scales is None else x.scales.tolist())
    return x.data, x.page_table, *strides, heads, head_dim, page_size, x.latent, *stored


def scoring(x: Scoring) -> Argument:
    return float(x.scale), float(x.soft_cap or 0), x.slopes, x.sinks, x.window or 0, x.chunk or 0


def commons(x: Commons) -> Argument:
    return x.slots, x.rank, len(x.slots) // 2, x.slots.stride(0)


def batch(x: Batch) -> Argument:
    return x.seats, x.positions, x.reaches


def sampling(x: SamplingState) -> Argument:
    return x.settings, x.history, x.history.stride(0), x.bias, x.stops, x.allowed
