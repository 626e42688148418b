"""Tensors by the decoder's own part names: from a checkpoint's files, or made up."""

import json
import math
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from baton.config.errors import StartupError
from baton.kernels.quantized import Quantized, Weight
from baton.models.architecture import Attention, Block, Readout, Recurrent
from baton.models.family import Names, Stored, in_layer
from baton.models.gguf.tensors import GgufTensors
from baton.models.quantization.kv_scales import NAME as KV_SCALE
from baton.models.quantization.kv_scales import KvScales, stored_scales
from baton.models.quantization.matrix import Matrix
from baton.models.quantization.readers import CODES, OTHERS, weight_of
from baton.models.quantization.schemes import Scheme
from baton.models.shards import Shards, weight_files
from baton.models.spec import ModelSpec
from baton.models.weight_cache import WeightCache

# What stands before the names that families give.
PREFIXES = re.compile(r"^((model|transformer|language_model|text_model|bert|roberta)\.)*")
# The first BERT checkpoints' words for a norm's tensors.
GREEK = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
# What checkpoints carry beside the language model: buffers, drafting heads, towers, and scales for
# arithmetic that is finer here.
EXTRAS = re.compile(
    r".*\.(inv_freq|cos_cached|sin_cached|attn\.bias|attn\.masked_bias)"
    r"|.*\.(q_scale|prob_scale|[qkv]_zero_point)"
    r"|(mtp|visual|vision_tower|vision_model|multi_modal_projector|connector)\..*"
)
# Where a family has a module for each expert, transformers holds these, and can save them.
STACKED: Names = {
    "router": in_layer("mlp", "gate"),
    "experts_up": Stored(in_layer("mlp.experts", "gate_up_proj"), bare=True),
    "experts_down": Stored(in_layer("mlp.experts", "down_proj"), bare=True),
}
# The reverse, since quantizers take only modules.
UNSTACKED: Names = {
    "experts_up": in_layer("feed_forward.experts.{expert}", "gate_proj up_proj"),
    "experts_down": in_layer("feed_forward.experts.{expert}", "down_proj"),
}
HEAD = "lm_head.weight"

Shape = tuple[int, ...]
Read = Callable[[], Tensor | Matrix]


@dataclass(frozen=True)
class Wanted:
    part: str
    layer: int | None
    kind: str  # "weight" or "bias"
    shape: Shape
    block: Block | None = None
    # Of a stack, only these, in this order.
    experts: Sequence[int] | None = None
    # Only a slice of it will be used, so joined modules are not copied.
    is_sliced: bool = False


class Checkpoint(Protocol):
    digest: str
    folder: Path

    def find(self, wanted: Wanted) -> Read:
        """A way to read it, which a worker with packed weights does not take."""

    def kv_scales(self) -> KvScales: ...

    def surplus(self) -> set[str]:
        """The tensors that nobody has asked for, and that would matter."""


def usual_name(stored: str) -> str:
    name = PREFIXES.sub("", stored)
    return next((name.replace(old, new) for old, new in GREEK.items() if name.endswith(old)), name)


def digest_of(files: list[Path], cache: WeightCache) -> str:
    return sha256("".join(map(cache.file_digest, files)).encode()).hexdigest()


class Named:
    """A checkpoint's tensors, by the names that transformers or the files give them."""

    def __init__(self, spec: ModelSpec) -> None:
        files = weight_files(spec.folder, spec.info.load_format)
        self._shards = open_shards(files, spec)
        self._stored = {usual_name(name): name for name in self._shards.names}
        self.embedding, self._is_tied = spec.embedding_name or "", spec.architecture.tied_head

    def stored_as(self, name: str) -> list[str]:
        """A tied head and its embedding stand for each other, unless the files have both."""
        name = usual_name(name)
        if self._is_tied and name in (HEAD, self.embedding):
            both = [self._stored[each] for each in (self.embedding, HEAD) if each in self._stored]
            if len(both) < 2 or torch.equal(*map(self._shards.read, both)):
                return both
        return [self._stored[name]] if name in self._stored else []

    def get(self, name: str) -> Weight | None:
        return next(map(self._shards.read, self.stored_as(name)), None)


def open_shards(files: list[Path], spec: ModelSpec) -> Any:
    return GgufTensors(files[0], spec.config) if files[0].suffix == ".gguf" else Shards(files)


class StoredCheckpoint:
    def __init__(self, spec: ModelSpec, cache: WeightCache) -> None:
        assert spec.family
        files = weight_files(spec.folder, spec.info.load_format)
        self._spec, self._names, self._spare = spec, dict(spec.family.names), spec.family.spare
        self._shards = open_shards(files, spec)
        # Some checkpoints of int8 or fp8 have no word of it in their config.
        self._scheme = spec.scheme or Scheme("", spec.rounding.method if spec.rounding else "int8")
        if readout := spec.architecture.readout:
            files += self._name_dense_layers(readout)
        self._stored = {usual_name(name): name for name in self._shards.names}
        self._unused = {n for n in self._stored if not (readout and n.startswith("lm_head."))}
        self.digest, self.folder = digest_of(files, cache), spec.folder
        is_stacked = any(name.endswith(".mlp.experts.gate_up_proj") for name in self._stored)
        is_whole = not spec.architecture.fusion
        if is_stacked and is_whole and "{expert}" in str(self._names.get("experts_up")):
            self._names |= STACKED
        if any(".feed_forward.experts.0." in name for name in self._stored):
            self._names |= UNSTACKED
        is_head_quantized = {"lm_head.scales", "lm_head.weight_scale"} & self._unused
        is_tied = spec.architecture.tied_head and is_whole and not readout
        self.has_own_head = is_tied and bool(is_head_quantized)
        if is_tied and HEAD in self._stored and not self.has_own_head:
            self._look_at_head(cache)

    def _name_dense_layers(self, readout: Readout) -> list[Path]:
        """Returns the files of those that have their own."""
        files = []
        for number, dense in enumerate(readout.layers):
            self._names[f"dense {number}"] = f"{number}/" * bool(dense.folder) + dense.module
            if dense.folder:
                files += (own := weight_files(self._spec.folder / dense.folder, "auto"))
                self._shards.include(str(number), own)
        return files

    def _look_at_head(self, cache: WeightCache) -> None:
        """It may be a copy of the embedding, the only copy, or trained apart despite the config."""
        head = self._stored[HEAD]
        embedding = self._stored.setdefault(f"{self._names['embedding']}.weight", head)

        def differs() -> str:
            return json.dumps(not torch.equal(*map(self._shards.read, (head, embedding))))

        self.has_own_head = cache.fact(("own head", self.digest), differs)
        self._unused.discard(HEAD)

    def find(self, wanted: Wanted) -> Read:
        stored = self._names[wanted.part]
        stored = Stored(stored) if isinstance(stored, str) else stored

        def modules(expert: int = 0) -> list[dict[str, str]]:
            names = stored.modules.format(layer=wanted.layer, expert=expert).split()
            return [self._take(name, stored.bare, wanted.kind) for name in names]

        if "{expert}" not in stored.modules:
            read = partial(self._read, modules(), stored, wanted, wanted.shape)
            return lambda: of_experts(read(), wanted.experts)
        count, shape = wanted.shape[0], wanted.shape[1:]
        reads = [partial(self._read, modules(n), stored, wanted, shape) for n in range(count)]
        return lambda: stacked([reads[n]() for n in wanted.experts or range(count)])

    def kv_scales(self) -> KvScales:
        """One for each head becomes the largest of them."""
        return stored_scales(
            self._stored, lambda name: float(self._shards.read(self._stored[name]).max())
        )

    def surplus(self) -> set[str]:
        model = self._spec.architecture
        drafts = range(len(model.layers), len(model.layers) + model.draft_layers)
        spare = tuple(f"layers.{layer}." for layer in drafts)
        patterns = EXTRAS.pattern, KV_SCALE.pattern, self._spare

        def is_spare(name: str) -> bool:
            if name.startswith(spare) or any(re.fullmatch(each, name) for each in patterns):
                return True
            # AutoGPTQ gives every module a bias.
            return name.endswith(".bias") and not self._shards.read(self._stored[name]).any()

        return {self._stored[name] for name in self._unused if not is_spare(name)}

    def _take(self, module: str, bare: bool, kind: str) -> dict[str, str]:
        """The stored names of a module's bias, or of its weight and whatever goes with that."""
        ends = (*CODES, *OTHERS) if kind == "weight" else (kind,)
        names = {end: f"{module}_{end}" if bare else f"{module}.{end}" for end in ends}
        names |= {"weight": module} if bare and kind == "weight" else {}
        found = {end: self._stored[name] for end, name in names.items() if name in self._stored}
        if found.keys() <= set(OTHERS):
            raise StartupError(f"the checkpoint in {self._spec.folder} lacks {names[kind]}")
        self._unused.difference_update(names.values())
        return found

    def _read_module(self, names: dict[str, str], transposed: bool) -> Weight:
        tensors = {end: self._shards.read(name) for end, name in names.items()}
        if isinstance(first := next(iter(tensors.values())), Quantized) or "bias" in tensors:
            return first  # type: ignore[no-any-return]
        if transposed and "weight" in tensors:
            tensors = {end: each.mT if each.ndim > 1 else each for end, each in tensors.items()}
        try:
            return weight_of(tensors, self._scheme)
        except (KeyError, RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            name = next(iter(names.values()))
            raise StartupError(f"cannot read the quantized {name}: {problem}") from None

    def _read(
        self, modules: list[dict[str, str]], stored: Stored, wanted: Wanted, shape: Shape
    ) -> Tensor | Matrix:
        block = wanted.block

        def converted(tensor: Tensor) -> Tensor:
            parts = stored.convert(tensor, block) if stored.convert else tensor
            return joined(parts) if isinstance(parts, list) else parts

        pieces = [self._read_module(names, stored.transposed) for names in modules]
        floats = [piece for piece in pieces if isinstance(piece, Tensor)]
        stays_apart = wanted.is_sliced and pieces[1:] and not stored.convert and len(shape) == 2
        try:
            is_plain = len(floats) == len(pieces) and not stays_apart
            whole = joined(floats) if is_plain else Matrix.of(pieces)
            if math.prod(whole.shape) == math.prod(shape):
                whole = converted(whole) if isinstance(whole, Tensor) else whole.arranged(converted)
            if whole.shape == shape and all(
                len(p) == later_rows(block, len(pieces[0])) for p in pieces[1:]
            ):
                return whole
        except (RuntimeError, IndexError, ValueError):  # Torch's words for shapes that do not fit.
            pass
        firsts = (next(iter(names.values())) for names in modules)
        found = (f"{name} is {list(p.shape)}" for name, p in zip(firsts, pieces, strict=True))
        raise StartupError(f"{' and '.join(found)}, but the config needs {list(shape)} of that")


def of_experts(stack: Tensor | Matrix, experts: Sequence[int] | None) -> Tensor | Matrix:
    if experts is None:
        return stack
    take = itemgetter(list(experts))
    return take(stack) if isinstance(stack, Tensor) else stack.arranged(take)


def stacked(experts: list[Tensor | Matrix]) -> Tensor | Matrix:
    floats = [each for each in experts if isinstance(each, Tensor)]
    return torch.stack(floats) if len(floats) == len(experts) else Matrix.stack(experts)


def later_rows(block: Block | None, first: int) -> int:
    """Of each piece but the first. The sum alone would pass errors that cancel."""
    match block:
        case Attention():
            return block.kv_heads * block.head_dim
        case Recurrent():
            return 2 * block.heads
    return first


def joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces) if pieces[1:] else pieces[0]


class DummyCheckpoint:
    """Random weights that are the same in every worker with one kind of device."""

    def __init__(self, where: torch.device) -> None:
        self._where, self.folder = where, Path()
        self.digest = f"dummy-3-{where.type}"

    def find(self, wanted: Wanted) -> Read:
        return lambda: of_experts(self.make(wanted), wanted.experts)

    def kv_scales(self) -> KvScales:
        return {}

    def surplus(self) -> set[str]:
        return set()

    def make(self, wanted: Wanted) -> Tensor:
        seed = zlib.crc32(f"{wanted.part}.{wanted.layer}.{wanted.kind}".encode())
        generator = torch.Generator(self._where).manual_seed(seed)
        is_weight = wanted.kind == "weight"
        centre = 1.0 if is_weight and wanted.part.endswith("norm") else 0.0
        values = torch.empty(wanted.shape, device=self._where)
        # A matrix keeps its input's size, so that every block matters to the logits.
        reach = (3 / wanted.shape[-1]) ** 0.5 if is_weight and wanted.shape[1:] else 0.2
        return values.uniform_(centre - reach, centre + reach, generator=generator)
