"""How each kind of block is cut: the smaller block that a rank builds, and its slices.

A block's first matrices are cut by their rows and its last by its columns, so the ranks' outputs
add up to the whole block's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from baton.config.errors import StartupError
from baton.config.mesh import Mesh, divisors, either
from baton.kernels.quantized import BLOCK
from baton.models.architecture import Architecture, Attention, Block, Experts, Latent, Mlp
from baton.models.checkpoint import Shape

MOST_RANKS = 256


@dataclass(frozen=True)
class Slice:
    """Of a part's weight, and so of its bias. In a stack, the experts come before the rows."""

    whole: Shape
    rows: Tensor | None = None
    columns: range | None = None
    experts: Sequence[int] | None = None


@dataclass(frozen=True)
class Cut:
    block: Block
    # By part. Any other part is whole, and so is a block with no slices.
    slices: dict[str, Slice] = field(default_factory=dict)
    heads: range = range(0)


def own_heads(count: int, parts: int, part: int) -> range:
    """With fewer heads than ranks, several ranks have the same one."""
    first = count * part // parts
    return range(first, first + max(count // parts, 1))


def own_width(width: int, parts: int, part: int) -> range:
    """Widths may differ, so that cuts fall between the blocks of quantized inputs."""
    unit = BLOCK if width % BLOCK == 0 and width >= BLOCK * parts else 2
    first, end = (width // unit * n // parts * unit for n in (part, part + 1))
    return range(first, end)


def own_tokens(count: int, parts: int, part: int) -> range:
    """Equally many for each rank, so the last ones may lie past the vocabulary."""
    each = -(-count // parts)
    return range(part * each, (part + 1) * each)


def spread(units: range, size: int, offset: int = 0) -> Tensor:
    return torch.arange(offset + units.start * size, offset + units.stop * size)


def cut_attention(block: Attention, width: int, parts: int, part: int) -> Cut:
    heads, kv_heads = (own_heads(count, parts, part) for count in (block.heads, block.kv_heads))
    sections = [(heads, block.heads)] * (1 + block.gated) + [(kv_heads, block.kv_heads)] * 2
    dim, rows, offset = block.head_dim, [], 0
    for own, count in sections:
        rows.append(spread(own, dim, offset))
        offset += count * dim
    shapes = block.matrices(width)
    slices = {
        "qkv": Slice(shapes["qkv"], torch.cat(rows)),
        "out": Slice(shapes["out"], columns=range(heads.start * dim, heads.stop * dim)),
        "sinks": Slice((block.heads,), spread(heads, 1)),
    }
    if block.qk_norm == "own":
        slices["query_norm"] = Slice((block.heads, dim), spread(heads, 1))
        slices["key_norm"] = Slice((block.kv_heads, dim), spread(kv_heads, 1))
    return Cut(replace(block, heads=len(heads), kv_heads=len(kv_heads)), slices, heads)


def cut_latent(block: Latent, width: int, parts: int, part: int) -> Cut:
    """Every rank computes and keeps the latent itself."""
    heads, shapes, dim = own_heads(block.heads, parts, part), block.matrices(width), block.value_dim
    queries, both = "query_up" if block.query_rank else "queries", block.plain_dim + dim
    slices = {
        queries: Slice(shapes[queries], spread(heads, block.plain_dim + block.rope.dim)),
        "latent_up": Slice((block.heads * both, block.rank), spread(heads, both)),
        "out": Slice(shapes["out"], columns=range(heads.start * dim, heads.stop * dim)),
    }
    return Cut(replace(block, heads=len(heads)), slices, heads)


def mlp_slices(up: Shape, down: Shape, own: range) -> tuple[Slice, Slice]:
    rows = [spread(own, 1, offset) for offset in range(0, up[-2], down[-1])]
    return Slice(up, torch.cat(rows)), Slice(down, columns=own)


def cut_mlp(block: Mlp, width: int, parts: int, part: int) -> Cut:
    own, shapes = own_width(block.width, parts, part), block.matrices(width)
    up, down = mlp_slices(shapes["up"], shapes["down"], own)
    return Cut(replace(block, width=len(own)), {"up": up, "down": down})


def cut_experts(block: Experts, width: int, mesh: Mesh, experts: Sequence[int] | None) -> Cut:
    """With `experts`, the rank has only those, and the other ranks of its share split them."""
    parts = mesh.parts if experts is None else mesh.tp // mesh.ep
    own, shapes = own_width(block.width, parts, mesh.column % parts), block.matrices(width)
    up, down = mlp_slices(shapes["experts_up"], shapes["experts_down"], own)
    slices = {"experts_up": replace(up, experts=experts)}
    slices["experts_down"] = replace(down, experts=experts)
    shared = own_width(block.shared_width, mesh.parts, mesh.part)
    if shared:
        both = mlp_slices(shapes["shared_up"], shapes["shared_down"], shared)
        slices["shared_up"], slices["shared_down"] = both
    return Cut(replace(block, width=len(own), shared_width=len(shared)), slices)


def cut(block: Block, width: int, mesh: Mesh, experts: Sequence[int] | None = None) -> Cut:
    """A recurrent block stays whole: its norm may span all its heads, and its state is saved."""
    match block:
        case Experts() if mesh.parts > 1 or experts is not None:
            return cut_experts(block, width, mesh, experts)
        case Attention() if mesh.parts > 1:
            return cut_attention(block, width, mesh.parts, mesh.part)
        case Latent() if mesh.parts > 1:
            return cut_latent(block, width, mesh.parts, mesh.part)
        case Mlp() if mesh.parts > 1:
            return cut_mlp(block, width, mesh.parts, mesh.part)
    return Cut(block)


def obstacle(models: Sequence[Architecture], parts: int) -> str:
    """What so many ranks cannot split."""
    for layer in (layer for model in models for layer in model.layers):
        if isinstance(mixer := layer.mixer, Attention | Latent):
            if mixer.heads % parts:
                return f"{mixer.heads} attention heads"
            if (kv_heads := mixer.cached[0]) % parts and parts % kv_heads:
                return f"{kv_heads} KV heads"
        for width in (layer.mlp.width, getattr(layer.mlp, "shared_width", 0)):
            if 0 < width < 2 * parts:
                return f"MLP of width {width}"
    return ""


def check_layout(models: Sequence[Architecture], mesh: Mesh, redundant: int) -> None:
    """Of a model and its drafter. A refusal names the sizes that would work."""
    if problem := obstacle(models, mesh.parts):
        sizes = [n * mesh.dp for n in range(1, MOST_RANKS + 1) if not obstacle(models, n)]
        split = f", {mesh.parts} for each worker," * (mesh.dp > 1)
        raise StartupError(
            f"--tp-size {mesh.tp}{split} does not divide this model's {problem}; "
            f"{either(sizes)} would, and --pp-size need not divide anything"
        )
    if mesh.pp > (layers := len(models[0].layers)):
        raise StartupError(
            f"--pp-size {mesh.pp} exceeds the model's layers; 1 to {layers} would do"
        )
    mixtures = [x.mlp for model in models for x in model.layers if isinstance(x.mlp, Experts)]
    for each in mixtures if mesh.ep > 1 else ():
        if (slots := each.count + redundant) % mesh.ep or each.width < 2 * mesh.tp // mesh.ep:
            sizes = [n for n in divisors(mesh.tp) if slots % n == 0]
            more = -(-slots // mesh.ep) * mesh.ep - each.count
            raise StartupError(
                f"--ep-size {mesh.ep} does not divide this model's {each.count} experts"
                + f" and {redundant} redundant ones" * bool(redundant)
                + f"; {either(sizes)} would, or --ep-num-redundant-experts {more}"
            )
