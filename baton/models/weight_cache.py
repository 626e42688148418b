"""What makes a second start fast. All of it can be made again, so deleting it loses nothing.

    weights-4/KEY/matrices    packed matrices in the order of loading, as .npy records: the bytes of
                              a JSON list that describes a matrix's pieces, and then their tensors
    facts-1/KEY               a JSON value that was slow to work out, by all that it depends on
    digest.lock               held by whoever reads a whole checkpoint for its digest

The numbers are the formats' versions. Weights are mapped read-only, so workers on one host share a
copy. They are one file, because only whole aligned runs of 2 MB can be mapped as huge pages.
"""

import contextlib
import fcntl
import hashlib
import json
import logging
import math
import mmap
import operator
import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import torch
from torch import Tensor

from baton.config.host import GB, forget_cached, map_over, prefer_huge_pages
from baton.config.settings import Settings
from baton.kernels.quantized import TENSORS, Quantized, tensors_of
from baton.models.packing import Piece
from baton.models.source import cache_root

log = logging.getLogger(__name__)

# Of each record, in bytes. Its header keeps to that too.
ALIGNMENT = 64

T = TypeVar("T")
# From a way to pack the next matrix, to the packed matrix.
Pack = Callable[[], list[Piece]]
Keep = Callable[[Pack], list[Piece]]


class Mapped:
    """A file of packed matrices, at an address that stays."""

    def __init__(self, path: Path) -> None:
        self.path: Path | None = path
        self._file: BinaryIO | None = path.open("rb", buffering=0)
        self.memory = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self._bytes = np.frombuffer(self.memory, np.uint8)
        prefer_huge_pages(self.memory)

    def holds(self, tensor: Tensor) -> bool:
        offset = tensor.data_ptr() - self._bytes.ctypes.data
        return tensor.is_cpu and 0 <= offset < len(self._bytes)

    def warm(self) -> None:
        """Reads it into memory, so that no step waits for the disk."""
        self._bytes[:: mmap.PAGESIZE].max()

    def become(self, other: "Mapped | None") -> None:
        """Another file of the same layout; or, for None, memory that can be written."""
        assert not other or len(other.memory) == len(self.memory)
        self.path, self._file = (other.path, other._file) if other else (None, None)
        map_over(
            self._bytes.ctypes.data, len(self._bytes), self._file.fileno() if self._file else None
        )
        prefer_huge_pages(self.memory)

    def forget(self) -> None:
        """Gives its memory back. That is free once every worker that shares it has."""
        self.memory.madvise(mmap.MADV_DONTNEED)
        if self._file:
            forget_cached(self._file.fileno())


class WeightCache:
    def __init__(self, settings: Settings) -> None:
        # Of the weights that it has loaded.
        self.mappings: list[Mapped] = []
        self._root = cache_root(settings)
        self._cap = settings.weight_cache_gb * GB

    def has_room(self, size: int) -> bool:
        return size <= self._cap

    def fact(self, causes: object, work_out: Callable[[], str]) -> Any:
        """The value of the JSON text that `work_out` gives, now or gave for the same causes."""
        if (known := self._recall(causes)) is not None:
            return known
        memo, text = self._memo(causes), work_out()
        with contextlib.suppress(OSError):  # `load` warns about a folder that cannot be written.
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_bytes(text.encode())
        return json.loads(text)

    def _memo(self, causes: object) -> Path:
        return self._root / "facts-1" / hashlib.sha256(repr(causes).encode()).hexdigest()

    def _recall(self, causes: object) -> Any:
        with contextlib.suppress(OSError, ValueError):  # Missing or torn.
            return json.loads(self._memo(causes).read_bytes())
        return None

    def file_digest(self, file: Path) -> str:
        def digest() -> str:
            with file.open("rb") as content:
                return json.dumps(hashlib.file_digest(content, "sha256").hexdigest())

        stat = file.stat()
        causes = "sha256", file.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        if known := self._recall(causes):
            return str(known)
        # Of ranks that start together, one reads the whole file.
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # `load` warns of that.
                self._root.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((self._root / "digest.lock").open("w"))
                fcntl.flock(lock, fcntl.LOCK_EX)
            return str(self.fact(causes, digest))

    def load(self, key: str, size: int, read: Callable[[Keep], T]) -> T:
        """`read` must ask for the same matrices in the same order whenever the key is the same."""
        if not self.has_room(size):
            log.info("the weights exceed --weight-cache-gb, so this worker holds its own copy")
            return read(operator.call)
        folder = self._root / "weights-4" / key
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # One worker at a time, so that the first packs and the others only map.
            with (folder / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                folder.touch()
                self._make_room(folder, size)
                with contextlib.suppress(FileNotFoundError, ValueError):  # Missing or torn.
                    return self._map(folder / "matrices", read)
                save_matrices(folder / "matrices", read)
                return self._map(folder / "matrices", read)
        except OSError as error:
            log.warning("this worker holds its own weights, as it cannot cache them: %s", error)
            return read(operator.call)

    def _map(self, path: Path, read: Callable[[Keep], T]) -> T:
        model = read_matrices((mapping := Mapped(path)).memory, read)
        self.mappings.append(mapping)
        return model

    def _make_room(self, own: Path, size: int) -> None:
        """Removes the models, of any format, started longest ago. Who has one mapped keeps it."""
        others = [folder for folder in self._root.glob("weights-*/*") if folder != own]
        for folder in sorted(others, key=lambda folder: -folder.stat().st_mtime):
            with contextlib.suppress(FileNotFoundError):  # Another server is at work on it.
                size += sum(file.stat().st_size for file in folder.iterdir())
            if size > self._cap:
                shutil.rmtree(folder, ignore_errors=True)


def description(piece: Piece) -> dict[str, Any]:
    if isinstance(weight := piece.weight, Tensor):
        return {"outputs": piece.outputs, "form": {}, "tensors": []}
    form = {name: value for name, value in vars(weight).items() if name not in TENSORS}
    return {"outputs": piece.outputs, "form": form, "tensors": list(weight.tensors)}


def save_matrices(path: Path, read: Callable[[Keep], object]) -> None:
    draft = path.with_suffix(".draft")

    def save(array: np.ndarray) -> None:
        np.save(file, array)
        file.write(bytes(-file.tell() % ALIGNMENT))

    def keep(pack: Pack) -> list[Piece]:
        pieces = pack()
        save(np.frombuffer(json.dumps([*map(description, pieces)]).encode(), np.uint8))
        for each in (tensor for _, weight in pieces for tensor in tensors_of(weight)):
            save((each.view(torch.int16) if each.dtype == torch.bfloat16 else each).numpy())
        return [Piece(outputs, torch.empty(0)) for outputs, _ in pieces]

    try:
        with draft.open("wb") as file:
            read(keep)
            file.flush()
            os.fsync(file.fileno())
            # What was written lies in small pages. Read back through a mapping, it gets huge ones.
            forget_cached(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_matrices(memory: mmap.mmap, read: Callable[[Keep], T]) -> T:
    def record() -> Tensor:
        np.lib.format.read_magic(memory)
        shape, _, dtype = np.lib.format.read_array_header_1_0(memory)
        array = np.frombuffer(memory, dtype, math.prod(shape), memory.tell()).reshape(shape)
        memory.seek(array.nbytes + -array.nbytes % ALIGNMENT, os.SEEK_CUR)
        with warnings.catch_warnings(action="ignore"):  # Torch has no read-only tensors.
            tensor = torch.from_numpy(array)
        return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor

    def piece(outputs: int, form: dict[str, Any], tensors: list[str]) -> Piece:
        records: dict[str, Any] = {name: record() for name in tensors}
        return Piece(outputs, Quantized(**form, **records) if form else record())

    def keep(pack: Pack) -> list[Piece]:
        return [piece(**each) for each in json.loads(record().numpy().tobytes())]

    return read(keep)
