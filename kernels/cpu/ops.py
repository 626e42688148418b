"""`Ops` on the native kernels. A captured step is one C call, made with the GIL released."""

import ctypes
import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from baton.config.host import allowed_cpus, confine, spread_over_nodes
from baton.kernels.buffers import (
    Batch,
    Commons,
    Convolution,
    LayerCache,
    LowRank,
    Mixture,
    Norm,
    PageLayout,
    Recurrence,
    Rows,
    SamplingState,
    Scoring,
)
from baton.kernels.cpu import abi
from baton.kernels.device import HOST, Action
from baton.kernels.forms import Activation, Folding
from baton.kernels.quantized import Weight

# Raised whenever a kernel's rounding changes.
KERNEL_VERSION = 6
PANEL = 16


class Handle:
    """A pool or a program, and the tensors that it points into."""

    def __init__(self, library: ctypes.CDLL, kind: str) -> None:
        new = library[f"baton_new_{kind}"]
        new.restype = ctypes.c_void_p
        self.pointer = ctypes.c_void_p(new())
        self.kept: list[object] = []
        # Not at exit, when another thread may still be inside a step.
        weakref.finalize(self, library[f"baton_free_{kind}"], self.pointer).atexit = False


def in_panels(matrix: Tensor, unit: int, multiple: int = 1) -> Tensor:
    """[panels, units, 16 outputs, inputs in a unit], with the inputs padded to the multiple."""
    outputs, inputs = matrix.shape
    padding = 0, -inputs % multiple, 0, -outputs % PANEL
    padded = functional.pad(matrix, padding) if any(padding) else matrix
    units: Tensor = padded.unflatten(1, (-1, unit)).unflatten(0, (-1, PANEL))
    return units.transpose(1, 2).contiguous()


class NativeOps:
    weight_layout: str | None = "panels-2"
    page_layout: PageLayout = "cpu-1"
    device, dtype = HOST, torch.float32

    def __init__(self, library: ctypes.CDLL, variant: str, threads: int) -> None:
        self.numerics = f"native-{KERNEL_VERSION}-{variant}"
        self._library, library.baton_program_size.restype = library, ctypes.c_int64
        self._pool = Handle(library, "pool")
        # A thread reads the same part of a matrix at every step, so it keeps to one NUMA node.
        allowed = allowed_cpus()
        self._callers_cpus, *others = spread_over_nodes(threads, allowed)
        self._caller: int | None = None
        for cpus in others:
            confine(cpus)
            library.baton_add_thread(self._pool.pointer)
        confine(allowed)
        self._recording: Handle | None = None
        # Each after so many of the program's ops.
        self._calls: list[tuple[int, Action | None]] = []

    def pack(self, weight: Weight) -> Weight:
        if isinstance(weight, Tensor):  # Sixteen words are one tile for AMX.
            per_word = 4 // weight.itemsize
            return in_panels(weight, per_word, PANEL * per_word)
        packed = {
            "codes": in_panels(weight.codes, 1 if weight.kind == "fp8" else 4),
            "scales": in_panels(weight.scales, 1),
            "factors": functional.pad(weight.factors, (0, -len(weight) % PANEL)),
        }
        if weight.zeros is not None:
            packed["zeros"] = in_panels(weight.zeros, 1)
        return weight.with_tensors(packed)

    def reread_weights(self) -> None:
        pass

    def buckets(self, capacity: int) -> list[int]:
        return [capacity]

    def capture(self, step: Callable[[], None], rows: int = 0) -> Action:
        program = self._recording = Handle(self._library, "program")
        calls = self._calls = []
        try:
            step()
        finally:
            self._recording = None
        calls.append((self._library.baton_program_size(program.pointer), None))

        def replay() -> None:
            if self._caller != threading.get_native_id():  # It is the pool's first thread.
                self._caller = threading.get_native_id()
                confine(self._callers_cpus)
            first = 0
            for end, action in calls:
                if first < end:
                    stretch = ctypes.c_int64(first), ctypes.c_int64(end)
                    self._library.baton_replay(self._pool.pointer, program.pointer, *stretch)
                if action:
                    action()
                first = end

        return replay

    def call(self, action: Action) -> None:
        """It cuts the step into two C calls."""
        assert self._recording, "ops are called inside capture()"
        self._calls.append((self._library.baton_program_size(self._recording.pointer), action))

    def sum_ranks(self, x: Rows, commons: Commons) -> None:
        """x becomes the sum of all ranks' x, in their order."""
        self._add("sum_ranks", abi.rows(x), abi.commons(commons))

    def join_ranks(self, out: Rows, x: Rows, commons: Commons) -> None:
        """All ranks' x side by side, as far as out reaches."""
        self._add("join_ranks", abi.rows(out), abi.rows(x), abi.commons(commons))

    def _add(self, op: str, *arguments: abi.Argument) -> None:
        assert self._recording, "ops are called inside capture()"
        self._recording.kept.append(arguments)
        self._library[f"baton_{op}"](self._recording.pointer, *map(abi.to_c, arguments))

    def embed(self, out: Rows, table: Weight, ids: Tensor, add: bool = False) -> None:
        self._add("embed", abi.rows(out), abi.weight(table), ids, add)

    def linear(self, out: Rows, x: Rows, weight: Weight, bias: Tensor | None) -> None:
        self._add("linear", abi.rows(out), abi.rows(x), abi.weight(weight), bias)

    def linear_by_head(self, out: Rows, x: Rows, weights: Weight) -> None:
        self._add("linear_by_head", abi.rows(out), abi.rows(x), abi.weight(weights), len(weights))

    def adapt(self, out: Rows, x: Rows | Tensor, adapters: LowRank, batch: Batch) -> None:
        given = (abi.rows(x), None) if isinstance(x, Rows) else (abi.rows(None), x)
        self._add("adapt", abi.rows(out), *given, abi.low_rank(adapters), abi.batch(batch))

    def norm(self, out: Rows, x: Rows, norm: Norm, addend: Rows | None = None) -> None:
        self._add("norm", abi.rows(out), abi.rows(x), abi.norm(norm), abi.rows(addend))

    def activate(self, out: Rows, x: Rows, kind: Activation, factor: Rows | None = None) -> None:
        self._add("activate", abi.rows(out), abi.rows(x), abi.activation(kind), abi.rows(factor))

    def add(self, out: Rows, x: Rows) -> None:
        self._add("add", abi.rows(out), abi.rows(x))

    def scale(
        self, x: Rows, factor: float, soft_cap: float | None = None, clip: float | None = None
    ) -> None:
        self._add("scale", abi.rows(x), float(factor), float(soft_cap or 0), float(clip or 0))

    def gather(self, out: Rows, x: Rows, rows: Tensor) -> None:
        self._add("gather", abi.rows(out), abi.rows(x), rows)

    def mix(
        self, out: Rows, x: Rows, logits: Rows, mixture: Mixture, chosen: Tensor | None = None
    ) -> None:
        self._add("mix", abi.rows(out), abi.rows(x), abi.rows(logits), abi.mixture(mixture), chosen)

    def route(self, chosen: Tensor, weights: Tensor, logits: Rows, mixture: Mixture) -> None:
        self._add("route", chosen, weights, abi.rows(logits), abi.mixture(mixture))

    def convolve(self, out: Rows, x: Rows, convolution: Convolution, batch: Batch) -> None:
        buffers = abi.rows(out), abi.rows(x), abi.convolution(convolution), abi.batch(batch)
        self._add("convolve", *buffers)

    def recur(
        self,
        out: Rows,
        qkv: tuple[Rows, Rows, Rows],
        steps: Rows,
        strengths: Rows | None,
        recurrence: Recurrence,
        batch: Batch,
    ) -> None:
        inputs = tuple(map(abi.rows, (*qkv, steps, strengths)))
        self._add("recur", abi.rows(out), inputs, abi.recurrence(recurrence), abi.batch(batch))

    def fold(self, state: Tensor, x: Rows, kind: Folding, batch: Batch) -> None:
        self._add("fold", state, state.stride(0), abi.rows(x), abi.folding(kind), abi.batch(batch))

    def write_kv(self, qkv: Rows, cache: LayerCache, batch: Batch, angles: Rows | None) -> None:
        buffers = abi.rows(qkv), abi.layer_cache(cache), abi.batch(batch), abi.rows(angles)
        self._add("write_kv", *buffers)

    def attend(
        self, out: Rows, queries: Rows, cache: LayerCache, batch: Batch, scoring: Scoring
    ) -> None:
        buffers = abi.rows(out), abi.rows(queries), abi.layer_cache(cache), abi.batch(batch)
        self._add("attend", *buffers, abi.scoring(scoring))

    def recall(self, out: Tensor, batch: Batch, state: SamplingState) -> None:
        self._add("recall", out, batch.count, abi.batch(batch), abi.sampling(state))

    def sample(self, out: Tensor, logits: Rows, batch: Batch, state: SamplingState) -> None:
        self._add("sample", out, abi.rows(logits), abi.batch(batch), abi.sampling(state))

    def log_softmax(self, x: Rows) -> None:
        self._add("log_softmax", abi.rows(x))
