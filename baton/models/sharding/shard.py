"""One rank's share of a model: its stage's layers, and a part of each block and table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from baton.config.mesh import Mesh
from baton.kernels.buffers import Rows
from baton.kernels.ops import Ops
from baton.kernels.quantized import Weight
from baton.models.adapters.sites import Site
from baton.models.architecture import Architecture, Block, Experts, Mlp
from baton.models.blocks import BLOCKS, FeedForward, Mixer, mlp
from baton.models.reader import Reader
from baton.models.sharding.cuts import Cut, Slice, cut, own_tokens
from baton.models.sharding.placement import balanced, in_order
from baton.models.sharding.slices import SlicedReader
from baton.models.share import LookUp, Project, Share
from baton.models.spec import ModelSpec
from baton.models.workspace import Step

# Raised whenever a rank's slices change, since packed ones are stored.
CUTS_VERSION = 1

# Whether it is a drafter's, and its number.
LayerKey = tuple[bool, int]
# Sets the first rows from the second, by their experts, their weights and their positions.
Dispatch = Callable[[LayerKey, Tensor, Tensor, Tensor, Tensor, Tensor], None]


class Parts(Protocol):
    """The ranks that split a layer. Both are called as ops are, and give all ranks equal bits."""

    def sum(self, ops: Ops, x: Rows) -> None: ...

    def join(self, ops: Ops, out: Rows, x: Rows) -> None:
        """Their x side by side, as far as out reaches."""


@dataclass(frozen=True, eq=False)
class Shard(Share):
    mesh: Mesh
    parts: Parts
    dispatch: Dispatch
    # A head that drafts looks tokens up in the last stage.
    lends_embedding: bool = False
    is_drafter: bool = False
    # With --ep-size: the spare slots, whether experts will move, and the loads to begin by.
    redundant: int = 0
    moves: bool = False
    loads: Mapping[int, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        mesh, loads = self.mesh, {layer: each.tolist() for layer, each in self.loads.items()}
        experts = (mesh.tp, mesh.ep, mesh.column, self.redundant, loads) if mesh.ep > 1 else ()
        place = CUTS_VERSION, mesh.parts, mesh.part, mesh.pp, mesh.stage, self.lends_embedding
        vars(self).update(
            key=sha256(repr((place, experts)).encode()).hexdigest(),
            split=mesh.parts,
            is_first=mesh.stage == 0,
            is_last=mesh.stage == mesh.pp - 1,
            has_embedding=mesh.stage == 0 or (self.lends_embedding and mesh.stage == mesh.pp - 1),
        )

    def layers(self, model: Architecture) -> range:
        return self.mesh.layers(len(model.layers))

    def weight_bytes(self, spec: ModelSpec) -> int:
        model, held = spec.architecture, 0
        for index in self.layers(model):
            layer = model.layers[index]
            mixer, own = (self._cut(index, b, model.width).block for b in (layer.mixer, layer.mlp))
            if isinstance(own, Experts) and self.mesh.ep > 1:
                own = replace(own, count=(own.count + self.redundant) // self.mesh.ep)
            held += replace(layer, mixer=mixer, mlp=own).parameters(model.width)  # type: ignore[arg-type]
        ends = self.has_embedding + self.is_last
        tables = min(ends * model.vocab_size * model.width, model.table_parameters)
        held += model.table_parameters if model.fusion else tables // self.mesh.parts
        matrices = (spec.weight_bytes - spec.tower_bytes) * held // model.matrix_parameters
        return matrices + spec.tower_bytes

    def of_drafter(self, drafter: ModelSpec) -> Share | None:
        """One with KV of its own lies in the last stage."""
        if drafter.shares_kv:
            return replace(self, is_drafter=True)
        own = replace(self, mesh=replace(self.mesh, pp=1), is_drafter=True, loads={})
        return own if self.is_last else None

    def placement(self, layer: int, experts: int) -> np.ndarray:
        """As it is loaded."""
        if layer in self.loads:
            return balanced(self.loads[layer], experts + self.redundant, self.mesh.ep)
        return in_order(experts, experts + self.redundant)

    def block(self, reader: Reader, layer: int, described: Block) -> Any:
        if not (own := self._cut(layer, described, reader.model.width)).slices:
            return super().block(reader, layer, described)
        facts = vars(reader.at(layer, own.block))
        sliced = SlicedReader(**facts, whole=described, slices=own.slices, heads=own.heads)
        if isinstance(own.block, Experts) and self.mesh.ep > 1:
            writable = ("experts_up", "experts_down") if self.moves else ()
            built: Any = Dispatched(own.block, replace(sliced, writable=writable), self)
        else:
            built = BLOCKS[type(described)](own.block, sliced)
        if self.mesh.parts == 1:
            return built
        return (SummedMlp if isinstance(described, Mlp | Experts) else SummedMixer)(
            built, self.parts
        )

    def of_tables(self, reader: Reader) -> Reader:
        if self.mesh.parts == 1:
            return reader
        tokens, own = reader.model.vocab_size, self._tokens(reader.model.vocab_size)
        rows = torch.arange(own.start, own.stop).clamp(max=tokens - 1)
        table = Slice((tokens, reader.model.width), rows)
        return SlicedReader(**vars(reader), slices={"embedding": table, "head": table})

    def look_up(self, table: Weight, tokens: int) -> LookUp:
        if self.mesh.parts == 1:
            return super().look_up(table, tokens)
        own = self._tokens(tokens)

        def look_up(step: Step, out: Rows, ids: Tensor) -> None:
            rows, is_own = step.tensor("own rows", 1, torch.int32)[:, 0], step.rows("is own", 1)

            def find() -> None:
                shifted = ids[: len(rows)] - own.start
                torch.clamp(shifted, 0, len(own) - 1, out=rows)
                is_own.data[:, 0] = shifted == rows

            step.ops.call(find)
            step.ops.embed(out, table, rows)
            step.ops.activate(out, is_own, "identity", out)
            self.parts.sum(step.ops, out)

        return look_up

    def project(
        self, table: Weight, tokens: int, bias: Tensor | None, sites: Sequence[Site]
    ) -> Project:
        if self.mesh.parts == 1:
            return super().project(table, tokens, bias, sites)
        count = len(self._tokens(tokens))
        project_own = super().project(table, count, bias, sites)

        def project(step: Step, out: Rows, x: Rows) -> None:
            own = Rows(step.tensor("own logits", count, torch.float32), out.count)
            project_own(step, own, x)
            self.parts.join(step.ops, out, own)

        return project

    def check_rest(self, reader: Reader) -> None:
        """What one stage leaves may be another's."""
        if self.mesh.pp == 1:
            super().check_rest(reader)
        else:
            reader.resident.unread = reader.checkpoint.surplus()

    def _tokens(self, tokens: int) -> range:
        return own_tokens(tokens, self.mesh.parts, self.mesh.part)

    def _cut(self, layer: int, described: Block, width: int) -> Cut:
        mesh, experts = self.mesh, None
        if isinstance(described, Experts) and mesh.ep > 1:
            shares = self.placement(layer, described.count).reshape(mesh.ep, -1)
            experts = shares[mesh.column * mesh.ep // mesh.tp].tolist()
        return cut(described, width, mesh, experts)


class SummedMixer:
    def __init__(self, part: Mixer, parts: Parts) -> None:
        self._part, self._parts = part, parts
        self.write, self.carried = part.write, part.carried

    def read(self, step: Step, out: Rows, carried: Rows) -> None:
        self._part.read(step, out, carried)
        self._parts.sum(step.ops, out)


class SummedMlp:
    def __init__(self, part: FeedForward, parts: Parts) -> None:
        self._part, self._parts = part, parts

    def run(self, step: Step, out: Rows, x: Rows) -> None:
        self._part.run(step, out, x)
        self._parts.sum(step.ops, out)


class Dispatched(mlp.Experts):
    """Its stacks hold the rank's slots. It chooses each row's experts, and has them run."""

    def __init__(self, block: Experts, reader: Reader, shard: Shard) -> None:
        super().__init__(block, reader)
        key = shard.is_drafter, self._layer
        reader.resident.experts[key] = self._mixture, shard.placement(self._layer, block.count)
        self._dispatch = partial(shard.dispatch, key)

    def _mix(self, step: Step, out: Rows, x: Rows, logits: Rows) -> None:
        count, routes = self._mixture.routing.chosen, step.space.routes.get(self._layer)
        chosen = step.tensor("chosen", count, torch.int32) if routes is None else routes
        weights = step.tensor("weights of the chosen", count, torch.float32)
        step.ops.route(chosen, weights, logits, self._mixture)

        def dispatch() -> None:
            rows = int(x.count)
            given = out.data, x.data, chosen, weights, step.batch.positions
            self._dispatch(*(each[:rows] for each in given))

        step.ops.call(dispatch)
