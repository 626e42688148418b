"""What one process holds of a model. `Share` is all of it, and `sharding/` has the rest."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from baton.config.errors import StartupError
from baton.kernels.buffers import Rows
from baton.kernels.quantized import Weight
from baton.models.adapters.sites import Site
from baton.models.architecture import Architecture, Block
from baton.models.blocks import BLOCKS
from baton.models.packing import Piece
from baton.models.reader import Linear, Reader
from baton.models.spec import ModelSpec
from baton.models.workspace import Step

# From tokens to their embeddings, and from hidden states to logits. The second argument is set.
LookUp = Callable[[Step, Rows, Tensor], None]
Project = Callable[[Step, Rows, Rows], None]


class Share:
    # Tells its packed weights from those of other shares.
    key = ""
    # Whether it has the first layer, and the last.
    is_first = is_last = True
    has_embedding = True
    # The ranks that split each layer.
    split = 1

    def layers(self, model: Architecture) -> range:
        return range(len(model.layers))

    def weight_bytes(self, spec: ModelSpec) -> int:
        return spec.weight_bytes

    def resident_bytes(self, spec: ModelSpec) -> int:
        """With the drafter's."""
        own = spec.drafter and self.of_drafter(spec.drafter)
        return self.weight_bytes(spec) + (
            own.weight_bytes(spec.drafter) if spec.drafter and own else 0
        )

    def of_drafter(self, drafter: ModelSpec) -> "Share | None":
        """None if it holds nothing of it."""
        return self

    def block(self, reader: Reader, layer: int, described: Block) -> Any:
        return BLOCKS[type(described)](described, reader.at(layer, described))

    def of_tables(self, reader: Reader) -> Reader:
        """For the embedding and the head."""
        return reader

    def look_up(self, table: Weight, tokens: int) -> LookUp:
        """Of a table that `of_tables` has read, in a vocabulary of so many tokens."""
        return lambda step, out, ids: step.ops.embed(out, table, ids)

    def project(
        self, table: Weight, tokens: int, bias: Tensor | None, sites: Sequence[Site]
    ) -> Project:
        linear = Linear([Piece(tokens, table)], bias, sites)
        return lambda step, out, x: step.linear(out, x, linear)

    def check_rest(self, reader: Reader) -> None:
        refuse_surplus(reader.checkpoint.surplus(), reader.checkpoint.folder)


WHOLE = Share()


def refuse_surplus(names: set[str], folder: Path) -> None:
    if names:
        others = f" and {len(names) - 1} more" * (len(names) > 1)
        raise StartupError(
            f"the checkpoint in {folder} has {min(names)}{others}, "
            "for which its config has no place"
        )
