"""Opens the storage that the flags name."""

from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from baton.config.errors import StartupError
from baton.config.host import GB, cache_home
from baton.config.settings import Settings
from baton.storage import Storage, StorageConfig

GROUP = "baton.storage"
OWN = (
    EntryPoint("file", "baton.storage.files:FileStorage", GROUP),
    EntryPoint("nixl", "baton.storage.nixl:NixlStorage", GROUP),
)


def find_backend(name: str) -> EntryPoint:
    known = {point.name.lower(): point for point in (*entry_points(group=GROUP), *OWN)}
    if name.lower() not in known:
        choices = ", ".join(sorted(known))
        raise StartupError(f"--hicache-storage-backend must be one of {choices}, not {name!r}")
    return known[name.lower()]


def open_storage(settings: Settings, fingerprint: bytes, options: Mapping[str, Any]) -> Storage:
    assert settings.hicache_storage_backend
    backend = find_backend(settings.hicache_storage_backend)
    usual = cache_home() / "baton-pages"
    folder = Path(settings.hicache_storage_dir or usual).expanduser()
    config = StorageConfig(
        folder, fingerprint.hex(), int(settings.hicache_storage_gb * GB), options
    )
    try:
        storage: Storage = backend.load()(config)
    except (OSError, ValueError, ImportError) as error:
        raise StartupError(f"--hicache-storage-backend {backend.name}: {error}") from None
    return storage
