"""The storage tier's back ends. Another package adds one as a `baton.storage` entry point."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

__all__ = ["Storage", "StorageConfig"]


@dataclass(frozen=True)
class StorageConfig:
    """What an entry point is called with. It raises ValueError or OSError to stop the start."""

    folder: Path
    # Differs between models that cannot share pages.
    namespace: str
    max_bytes: int
    options: Mapping[str, Any]


class Storage(Protocol):
    """Records by 16-byte keys. Several threads call it, and may block. Baton checks each record."""

    # Equal for workers that see the same records.
    id: str

    def keys(self) -> Iterable[bytes]:
        """Least recently used first."""

    def touch(self, key: bytes) -> bool:
        """Counts as a use. False if there is no such record."""

    def read(self, key: bytes, into: memoryview) -> int | None:
        """Copies as much as fits. Returns the record's whole length, or None if there is none."""

    def write(self, key: bytes, record: memoryview) -> Iterable[bytes]:
        """No reader may see a part of it. Returns the keys that were evicted to make room."""

    def delete(self, key: bytes) -> None:
        """The record may be gone already."""
