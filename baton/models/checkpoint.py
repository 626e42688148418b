"""Tensors by the decoder's own part names: from safetensors files, or made up."""

import zlib
from hashlib import sha256
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.config.errors import StartupError
from baton.models.architecture import Family
from baton.models.source import read_json
from baton.models.weight_cache import WeightCache


class Checkpoint(Protocol):
    digest: str

    def read(self, part: str, layer: int | None, kind: str, shape: tuple[int, ...]) -> Tensor:
        """`kind` is "weight" or "bias"."""


class SafetensorsCheckpoint:
    def __init__(self, folder: Path, family: Family, cache: WeightCache) -> None:
        self._folder, self._family = folder, family
        self._stored: dict[str, tuple[Path, str]] = {}
        files = weight_files(folder)
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    names = tensors.keys()
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {file}: {error}") from None
            self._stored |= {name.removeprefix(family.prefix): (file, name) for name in names}
        self.digest = sha256("".join(map(cache.file_digest, files)).encode()).hexdigest()

    def read(self, part: str, layer: int | None, kind: str, shape: tuple[int, ...]) -> Tensor:
        names = [f"{name}.{kind}" for name in self._family.names[part].format(layer=layer).split()]
        pieces = [self._tensor(name) for name in names]
        if self._family.transposed and layer is not None:
            pieces = [piece.t() for piece in pieces]
        if sum(map(len, pieces)) != shape[0] or any(p.shape[1:] != shape[1:] for p in pieces):
            found = " + ".join(str(list(piece.shape)) for piece in pieces)
            raise StartupError(f"{names[0]} is {found}, but the config makes it {list(shape)}")
        return torch.cat(pieces)

    def _tensor(self, name: str) -> Tensor:
        if name not in self._stored:
            raise StartupError(f"the checkpoint in {self._folder} lacks {name}")
        file, stored_name = self._stored[name]
        # Opened for each tensor, so that what has been read does not stay mapped.
        with safe_open(file, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(stored_name)
        return tensor


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise StartupError(
        f"{folder} has no safetensors weights; convert them, or pass --load-format dummy"
    )


class DummyCheckpoint:
    """Random weights that are the same in every worker with one kind of device."""

    def __init__(self, where: torch.device) -> None:
        self._where = where
        self.digest = f"dummy-2-{where.type}"

    def read(self, part: str, layer: int | None, kind: str, shape: tuple[int, ...]) -> Tensor:
        seed = zlib.crc32(f"{part}.{layer}.{kind}".encode())
        generator = torch.Generator(self._where).manual_seed(seed)
        centre = 1.0 if part.endswith("norm") and kind == "weight" else 0.0
        values = torch.empty(shape, device=self._where)
        # A matrix keeps its input's size, so that every block matters to the logits.
        reach = (3 / shape[1]) ** 0.5 if len(shape) == 2 else 0.2
        return values.uniform_(centre - reach, centre + reach, generator=generator)
