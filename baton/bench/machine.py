"""Measures how fast this machine reads memory and multiplies matrices."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from baton.config.host import available_memory, processor_features, usable_cores
from baton.kernels.device import HOST, Device

BUFFER_BYTES = 2 << 30
ROW_FLOATS = 1 << 14
MATRIX_SIZES = (1024, 2048, 3072)
# torch emulates bfloat16 without one of these, at a rate that says nothing about the machine.
BFLOAT16_INSTRUCTIONS = {"avx512_bf16", "amx_bf16", "bf16"}
GPU_MATRIX_SIZES = (4096, 8192)
# A GPU is given the work this many times in a row, so that the wait for it hardly counts.
GPU_REPEATS = 20


@dataclass(frozen=True)
class Machine:
    device: str
    cores: int
    bytes_per_s: float
    flops: float


def measure_machine(
    device: Device, bytes_per_s: float | None = None, flops: float | None = None
) -> Machine:
    """Measures what is not given."""
    cores, threads = usable_cores(), torch.get_num_threads()
    if device.where.type != "cpu":
        bytes_per_s = bytes_per_s or gpu_bandwidth(device)
        flops = flops or max(gpu_matmul_rates(device))
    torch.set_num_threads(cores)
    try:
        rates = bytes_per_s or read_bandwidth(), flops or max(matmul_rates())
        return Machine(device.name, cores, *rates)
    finally:
        torch.set_num_threads(threads)


def best_seconds(work: Callable[[], object], passes: int, device: Device = HOST) -> float:
    repeats = 1 if device.where.type == "cpu" else GPU_REPEATS

    def timed() -> float:
        device.mark()()
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        device.mark()()
        return (time.perf_counter() - began) / repeats

    return min(timed() for _ in range(passes))


def read_bandwidth(most_bytes: int = BUFFER_BYTES) -> float:
    rows = min(most_bytes, available_memory() // 4) // (4 * ROW_FLOATS)
    # Pages that were never written are all one page, which the cache would hold.
    buffer = HOST.zeros(rows, ROW_FLOATS, dtype=torch.float32).fill_(1)
    vector = torch.ones(ROW_FLOATS)
    # A matrix-vector product walks several rows at once, which many processors prefetch better.
    readers: list[Callable[[], object]] = [
        buffer.sum,
        partial(torch.mv, buffer, vector),
        partial(np.matmul, buffer.numpy(), vector.numpy()),
    ]
    return buffer.nbytes / min(best_seconds(read, passes=5) for read in readers)


def matmul_rates(sizes: tuple[int, ...] = MATRIX_SIZES) -> Iterator[float]:
    has_bfloat16 = BFLOAT16_INSTRUCTIONS & processor_features()
    for size in sizes:
        left, right = torch.rand(2, size, size)
        products: list[Callable[[], object]] = [partial(torch.mm, left, right)]
        if has_bfloat16:
            products.append(partial(torch.mm, left.bfloat16(), right.bfloat16()))
        products.append(partial(np.matmul, left.numpy(), right.numpy()))
        # Small products get more passes, to outlast the other library's spinning threads.
        passes = 2 * (max(sizes) // size) ** 2
        yield from (2 * size**3 / best_seconds(product, passes) for product in products)


def gpu_bandwidth(device: Device, size: int = BUFFER_BYTES) -> float:
    buffer = device.zeros(size // (2 * ROW_FLOATS), ROW_FLOATS, dtype=torch.bfloat16).normal_()
    readers: list[Callable[[], object]] = [
        buffer.view(torch.float32).sum,
        partial(torch.mm, buffer[:1].clone(), buffer.t()),
    ]
    return buffer.nbytes / min(best_seconds(read, 3, device) for read in readers)


def gpu_matmul_rates(device: Device, sizes: tuple[int, ...] = GPU_MATRIX_SIZES) -> Iterator[float]:
    """On random values, since a GPU clocks higher on zeros than it can on a model."""
    for size in sizes:
        left, right = device.zeros(2, size, size, dtype=torch.bfloat16).normal_()
        yield 2 * size**3 / best_seconds(partial(torch.mm, left, right.t()), 3, device)
