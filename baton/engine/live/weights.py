"""The weights that an engine's steps read, and how others come to stand in their place."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from baton.config.errors import StartupError
from baton.config.host import return_freed_memory
from baton.config.settings import Settings
from baton.engine.team import Team
from baton.kernels.backends import choose_ops
from baton.kernels.ops import Ops
from baton.models.checkpoint import StoredCheckpoint, digest_of
from baton.models.loading import load_models
from baton.models.resident import Resident
from baton.models.shards import weight_files
from baton.models.share import Share, refuse_surplus
from baton.models.spec import ModelSpec
from baton.models.weight_cache import WeightCache

if TYPE_CHECKING:
    from baton.models.vision.towers import Tower


def tower_for(spec: ModelSpec, ops: Ops, where: torch.device) -> "Tower | None":
    if not spec.info.takes_images:
        return None
    from baton.models.vision.towers import load_tower  # transformers takes seconds to import.

    # On most CPUs, torch is much slower in 16 bits.
    dtype = spec.dtype if ops.device.where.type == "cuda" else torch.float32
    return load_tower(spec.folder, spec.config, where, dtype, spec.info.load_format)


def refuse_unread(by_rank: Sequence[Sequence[str]], folder: Path) -> None:
    """The tensors that no stage of a pipeline has had a use for."""
    refuse_surplus(set.intersection(*map(set, by_rank)), folder)


class LiveWeights:
    """Each rank has its own. The leader's public methods act on all, and take a thread."""

    def __init__(
        self,
        settings: Settings,
        ops: Ops,
        first: ModelSpec,
        first_digest: str,
        resident: Resident,
        share: Share,
        team: Team,
        update: str,
    ) -> None:
        """`first` is as the worker started, with its checkpoint's digest and its update's."""
        self.settings, self.ops, self.resident = settings, ops, resident
        self.first, self.first_digest, self.is_released = first, first_digest, False
        self._share, self._team = share, team
        self._loaded: Resident | None = None
        # The files of packed weights that updates have made, by their digest.
        self._packed = {update: resident.files} if update else {}
        self._all_load = team.everywhere("load weights", self._load)
        self._all_take = team.everywhere("take weights", self._take)
        self._all_release = team.everywhere("release weights", self._release)
        # Drops what has been loaded, and the packed files of all but these updates.
        self.keep_only = team.everywhere("forget weights", self._keep_only)

    def spec(self, checkpoint: Path | None) -> ModelSpec:
        """With None, of the flags' own checkpoint, which a trainer may have overwritten since."""
        if checkpoint:
            return self.first.with_weights(checkpoint)
        spec, cache = self.first, WeightCache(self.settings)
        if spec.info.load_format != "dummy":
            files = weight_files(spec.folder, spec.info.load_format)
            digest = (
                StoredCheckpoint(spec, cache).digest if spec.family else digest_of(files, cache)
            )
            if digest != self.first_digest:
                raise StartupError(
                    f"{spec.folder} has changed since it was loaded; update the weights from disk"
                )
        return spec

    def load(self, digest: str, checkpoint: Path | None) -> None:
        """Into host memory, beside those that are served. Raises StartupError."""
        unread = self._all_load(digest, str(checkpoint or ""))
        refuse_unread(unread, checkpoint or self.first.folder)

    def take(self, digest: str) -> None:
        """What it has last loaded. No step is in flight."""
        with self._team.changing_weights(f"take {digest}"):
            self._all_take()

    def release(self) -> None:
        with self._team.changing_weights("release"):
            self._all_release()

    def _load(self, digest: str, checkpoint: str) -> list[str]:
        spec = self.spec(Path(checkpoint) if checkpoint else None)
        host, cache = torch.device("cpu"), WeightCache(self.settings)
        self.ops.device.enter()
        is_ours = all(each.family for each in filter(None, [spec, spec.drafter]))
        ops = self.ops if is_ours else self._own_ops
        *_, loaded = load_models(spec, ops, cache, 0, lambda stage: None, host, self._share)
        tower = tower_for(spec, ops, host) if self._team.mesh.leads else None
        loaded.tensors += tower.tensors if tower else []
        try:
            self.resident.check_fits(loaded)
        except StartupError:
            self._forget(loaded.files)
            raise
        for mapping in loaded.mappings:
            mapping.warm()
        self._loaded = loaded
        self._packed |= {digest: loaded.files} if digest else {}
        return sorted(loaded.unread)

    def _take(self) -> None:
        assert self._loaded
        device = self.ops.device
        device.enter()
        with self._team.taking_weights():
            device.reclaim(self.resident.tensors)
            self.resident.take(self._loaded)
            self.ops.reread_weights()
            device.mark()()
        self.is_released = False

    def _release(self) -> None:
        self.ops.device.enter()
        with self._team.taking_weights():
            self.resident.release(self.ops.device)
        self.is_released = True
        return_freed_memory()

    def _keep_only(self, digests: Sequence[str]) -> None:
        self._loaded = None
        for digest in self._packed.keys() - set(digests):
            self._forget(self._packed.pop(digest))
        return_freed_memory()

    def _forget(self, packed: set[Path]) -> None:
        """A training loop would fill the cache with weights that nobody starts on again."""
        for file in packed - self.resident.files:
            shutil.rmtree(file.parent, ignore_errors=True)

    @cached_property
    def _own_ops(self) -> Ops:
        """transformers' code runs as it is loaded, and the threads of `ops` are the steps'."""
        return choose_ops(replace(self.settings, threads=1), self.first.dtype)
