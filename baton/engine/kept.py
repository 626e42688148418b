"""What a model keeps between steps: the pool, its page tables, and each seat's recurrent state."""

import math
from collections.abc import Sequence
from itertools import accumulate, islice, pairwise

import numpy as np
import torch

from baton.cache.layout import Kind, PoolLayout, grouped
from baton.engine.plan import Limits
from baton.kernels.buffers import LayerCache
from baton.kernels.ops import Ops
from baton.models.architecture import Attention, Latent
from baton.models.quantization.kv_scales import KvScales
from baton.models.spec import ModelSpec


def attentions_of(spec: ModelSpec) -> dict[int, tuple[Attention | Latent, Kind]]:
    """A drafter's layers are numbered on from the model's. An encoder's all share the first's."""
    found, first = {}, 0
    for each in spec.with_kv:
        model = each.architecture
        for layer, block in islice(model.attentions(), 1 if model.two_way else None):
            # A window that is as long as the model's context never passes a page.
            window = block.memory if block.memory and block.memory < model.max_positions else None
            found[first + layer] = block, Kind(block.cached, window, each is not spec)
        first += len(model.layers)
    return found


def pool_layout(spec: ModelSpec, page_size: int) -> PoolLayout:
    groups = grouped({layer: kind for layer, (_, kind) in attentions_of(spec).items()})
    state_bytes = 4 * sum(spec.architecture.state_floats)
    return PoolLayout(groups, page_size, spec.kv_dtype.itemsize, state_bytes)


class Kept:
    def __init__(
        self,
        spec: ModelSpec,
        layout: PoolLayout,
        pages: int,
        limits: Limits,
        scales: KvScales,
        ops: Ops,
    ) -> None:
        device, groups = ops.device, len(layout.groups)
        model, dtype = spec.architecture, spec.kv_dtype
        self.blocks = device.zeros(pages * groups, layout.block_bytes, dtype=torch.uint8)
        self._device, seat_pages = device, -(-limits.max_length // layout.page_size)
        self._tables = device.zeros(groups, limits.seats, seat_pages, dtype=torch.int32)
        attentions = attentions_of(spec).items()
        latents = {n: each.rank for n, (each, _) in attentions if isinstance(each, Latent)}

        def cache(layer: int, data: torch.Tensor, table: torch.Tensor) -> LayerCache:
            key, value = scales.get(layer, (1, 1))
            pair = np.array([key, key if layer in latents else value], "f4")
            scaled = device.upload(pair) if dtype.itemsize == 1 else None
            return LayerCache(data, table, ops.page_layout, latents.get(layer, 0), scaled)

        self.caches: dict[int, LayerCache] = {}
        self.draft_caches: dict[int, LayerCache] = {}
        for group, table in zip(layout.groups, self._tables, strict=True):
            if not group.layers:  # They are another stage's.
                continue
            shape = group.shape(layout.page_size)
            pool = self.blocks.view(dtype)[:, : math.prod(shape)].unflatten(1, shape)
            own, first = (
                (self.draft_caches, len(model.layers)) if group.kind.drafts else (self.caches, 0)
            )
            own |= {n - first: cache(n, pool[:, :, at], table) for at, n in enumerate(group.layers)}
        if model.two_way:
            shared = self.caches[0].data, self.caches[0].page_table
            self.caches = {layer: cache(layer, *shared) for layer, _ in model.attentions()}

        # A seat works on a state of its own, in one piece. The pool holds copies, block by block.
        self._seats, self.states = None, {}
        if layout.state_blocks:
            shape = limits.seats, layout.state_blocks, layout.block_bytes
            self._seats = device.zeros(*shape, dtype=torch.uint8)
            floats = self._seats.flatten(1).view(torch.float32)
            spans = enumerate(pairwise(accumulate(model.state_floats, initial=0)))
            self.states = {layer: floats[:, start:stop] for layer, (start, stop) in spans}
            if limits.drafting.most:
                self._before = device.zeros(limits.drafting.seats, *shape[1:], dtype=torch.uint8)
        self._remembered: list[int] = []

    def map(self, mappings: Sequence[tuple[int, int, int, int]]) -> None:
        if mappings:
            seats, numbers, groups, blocks = np.array(mappings).T
            self._device.write(self._tables, (groups, seats, numbers), blocks.astype("i4"))

    def restore(self, seat: int, blocks: Sequence[int]) -> None:
        """With no blocks, to the state before the first token."""
        if self._seats is None:
            return
        if blocks:
            torch.index_select(self.blocks, 0, self._ids(blocks), out=self._seats[seat])
        else:
            self._seats[seat].zero_()

    def save(self, seat: int, blocks: Sequence[int]) -> None:
        assert self._seats is not None
        self.blocks.view(torch.int32).index_copy_(
            0, self._ids(blocks), self._seats[seat].view(torch.int32)
        )

    def remember(self, seats: np.ndarray) -> None:
        """Their states, for `rewind`."""
        if self._seats is not None:
            self._remembered = seats.tolist()
            torch.index_select(
                self._seats, 0, self._ids(self._remembered), out=self._before[: len(seats)]
            )

    def rewind(self, seats: np.ndarray) -> None:
        if self._seats is not None:
            for seat in seats.tolist():
                self._seats[seat].copy_(self._before[self._remembered.index(seat)])

    def _ids(self, blocks: Sequence[int]) -> torch.Tensor:
        return self._device.upload(np.array(blocks, np.int64))
