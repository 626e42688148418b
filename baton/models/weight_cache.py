"""Packed weights on disk, mapped read-only: workers on one host share a copy and restart fast.

    weights-1/KEY/NAME.npy    one packed matrix; bfloat16 is stored as int16
    digests-1/KEY             the SHA-256 of a checkpoint file, by its path, size and times

The numbers are the formats' versions. All of it can be made again, so deleting it loses nothing.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from baton.config.host import GB
from baton.config.settings import Settings

log = logging.getLogger(__name__)

# From a matrix's name and a way to pack it, to the packed matrix.
Keep = Callable[[str, Callable[[], Tensor]], Tensor]


class WeightCache:
    def __init__(self, settings: Settings) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "baton"
        self._root = Path(settings.weight_cache_dir or home).expanduser()
        self._cap = settings.weight_cache_gb * GB

    def has_room(self, size: int) -> bool:
        return size <= self._cap

    def file_digest(self, file: Path) -> str:
        stat = file.stat()
        identity = repr((file.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        memo = self._root / "digests-1" / hashlib.sha256(identity.encode()).hexdigest()
        with contextlib.suppress(OSError):
            if len(digest := memo.read_text()) == 64:
                return digest
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        with contextlib.suppress(OSError):  # `open` warns about a folder that cannot be written.
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(digest)
        return digest

    @contextlib.contextmanager
    def open(self, key: str, size: int) -> Iterator[Keep]:
        """One worker at a time, so that the first packs and the others only map."""
        folder = self._root / "weights-1" / key
        on_disk = self.has_room(size)
        if not on_disk:
            log.info("the weights exceed --weight-cache-gb, so this worker holds its own copy")

        def give_up(error: OSError) -> None:
            nonlocal on_disk
            on_disk = False
            log.warning("this worker holds its own weights, as it cannot cache them: %s", error)

        def keep(name: str, pack: Callable[[], Tensor]) -> Tensor:
            path = folder / f"{name}.npy"
            with contextlib.suppress(OSError, ValueError, EOFError):  # Missing or torn.
                return map_tensor(path)
            packed = pack()
            if on_disk:
                try:
                    save_tensor(path, packed)
                    return map_tensor(path)
                except OSError as error:
                    give_up(error)
            return packed

        with contextlib.ExitStack() as stack:
            if on_disk:
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    fcntl.flock(stack.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX)
                    folder.touch()
                    self._make_room(folder, size)
                except OSError as error:
                    give_up(error)
            yield keep

    def _make_room(self, own: Path, size: int) -> None:
        """Removes the models that were started longest ago. Who has one mapped keeps it."""
        others = [folder for folder in own.parent.iterdir() if folder != own]
        for folder in sorted(others, key=lambda folder: -folder.stat().st_mtime):
            size += sum(file.stat().st_size for file in folder.glob("*.npy"))
            if size > self._cap:
                shutil.rmtree(folder, ignore_errors=True)


def save_tensor(path: Path, tensor: Tensor) -> None:
    draft = path.with_suffix(".draft")
    try:
        with draft.open("wb") as file:
            np.save(file, (tensor.view(torch.int16) if tensor.itemsize == 2 else tensor).numpy())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def map_tensor(path: Path) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # Torch has no read-only tensors.
        tensor = torch.from_numpy(np.load(path, mmap_mode="r"))
    return tensor.view(torch.bfloat16) if tensor.itemsize == 2 else tensor
