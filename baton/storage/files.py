"""A file for each page, in a folder that several workers and models may share."""

import contextlib
import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from baton.storage import StorageConfig

HEX = "[0-9a-f]"
# Nothing with another name is ever counted or deleted.
PAGE = f"{HEX * 2}/{HEX * 32}.kv"
DRAFT = f"{HEX * 2}/{HEX * 32}.draft"
# Its writer has died.
DRAFT_SECONDS = 600
# A sweep lists the whole folder, so it makes room for many pages.
SWEEP_TO = 0.9


class Entry(NamedTuple):
    used: int
    size: int
    path: Path


class FileStorage:
    def __init__(self, config: StorageConfig) -> None:
        if config.options:
            raise ValueError(f"it has no option {next(iter(config.options))!r}")
        self._root, self._cap = config.folder, config.max_bytes
        self._folder = config.folder / config.namespace
        self._create(secrets.token_hex(8))
        self.id = os.readlink(self._root / "id")

    def keys(self) -> list[bytes]:
        return [bytes.fromhex(entry.path.stem) for entry in sorted(entries(self._folder, PAGE))]

    def touch(self, key: bytes) -> bool:
        try:
            # The file system's own clock is too coarse to order the pages of one prompt.
            os.utime(self._path(key), ns=(time.time_ns(),) * 2)
        except FileNotFoundError:
            return False
        except OSError:  # A folder that is not ours to change still has its pages.
            return self._path(key).exists()
        return True

    def read(self, key: bytes, into: memoryview) -> int | None:
        try:
            with self._path(key).open("rb") as file:
                length = os.fstat(file.fileno()).st_size
                self.read_file(file, into[:length])
        except FileNotFoundError:
            return None
        return length

    def write(self, key: bytes, record: memoryview) -> list[bytes]:
        """Nothing is synced: a file that a power cut has torn fails its checksum."""
        self._create(self.id)  # Somebody may have deleted the folder.
        evicted, path = self._make_room(len(record)), self._path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{secrets.token_hex(16)}.draft")
        try:
            with draft.open("xb") as file:
                self.write_file(file, record)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        return evicted

    def delete(self, key: bytes) -> None:
        self._path(key).unlink(missing_ok=True)

    def read_file(self, file: BinaryIO, into: memoryview) -> None:
        file.readinto(into)  # type: ignore[attr-defined]

    def write_file(self, file: BinaryIO, record: memoryview) -> None:
        file.write(record)

    def _create(self, name: str) -> None:
        # Pages give their prompts away.
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (self._root / "id").symlink_to(name)

    def _path(self, key: bytes) -> Path:
        return self._folder / key.hex()[:2] / f"{key.hex()}.kv"

    def _make_room(self, size: int) -> list[bytes]:
        """All writers add to one count of bytes. It errs on the high side until a sweep."""
        with (self._root / "bytes").open("a+b") as count:
            fcntl.flock(count, fcntl.LOCK_EX)
            count.seek(0)
            text, evicted = count.read(), list[bytes]()
            used = int(text) if text.isdigit() else self._cap
            if used + size > self._cap:
                used, evicted = self._sweep(int(self._cap * SWEEP_TO) - size)
            count.truncate(0)
            count.write(b"%d" % (used + size))
        return evicted

    def _sweep(self, most: int) -> tuple[int, list[bytes]]:
        for draft in entries(self._root, f"{HEX * 32}/{DRAFT}"):
            if draft.used < time.time_ns() - DRAFT_SECONDS * 1e9:
                draft.path.unlink(missing_ok=True)
        pages = sorted(entries(self._root, f"{HEX * 32}/{PAGE}"), reverse=True)
        used, evicted = sum(page.size for page in pages), []
        while pages and used > most:
            page = pages.pop()
            page.path.unlink(missing_ok=True)
            used -= page.size
            evicted.append(bytes.fromhex(page.path.stem))
        return used, evicted


def entries(folder: Path, pattern: str) -> Iterator[Entry]:
    for path in folder.glob(pattern):
        with contextlib.suppress(FileNotFoundError):  # Another worker has just deleted it.
            status = path.stat()
            yield Entry(status.st_mtime_ns, status.st_size, path)
