"""The tensors that captured steps point at. Other weights take their place, at their addresses."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from torch import Tensor

from baton.config.errors import StartupError
from baton.kernels.buffers import Mixture
from baton.kernels.device import Device
from baton.models.weight_cache import Mapped


@dataclass
class Resident:
    # In the order of loading.
    tensors: list[Tensor] = field(default_factory=list)
    # What else a capture has taken from the weights.
    forms: list[object] = field(default_factory=list)
    # The files that some of the tensors lie in.
    mappings: Sequence[Mapped] = ()
    # Under --ep-size, by layer: this rank's slots, and the expert in each slot of all ranks.
    experts: dict[tuple[bool, int], tuple[Mixture, np.ndarray]] = field(default_factory=dict)
    # In a pipeline, the checkpoint's tensors that this stage had no use for.
    unread: set[str] = field(default_factory=set)

    @property
    def files(self) -> set[Path]:
        return {each.path for each in self.mappings if each.path}

    def check_fits(self, other: "Resident") -> None:
        ours, theirs = ([(t.shape, t.dtype) for t in each.tensors] for each in (self, other))
        if ours != theirs or self.forms != other.forms:
            raise StartupError(
                "the new weights differ from those that are served in how they are quantized, in "
                "their scales for KV, or in whether the head is tied; that needs a restart"
            )

    def take(self, other: "Resident") -> None:
        """A mapped file is never written: another one is mapped in its place."""
        replaced: set[Mapped] = set()
        for ours, theirs in zip(self.tensors, other.tensors, strict=True):
            own, given = self._mapping_of(ours), other._mapping_of(theirs)
            if own and own not in replaced:
                replaced.add(own)
                own.become(given)
            if not (own and given):
                ours.copy_(theirs)

    def release(self, device: Device) -> None:
        device.release([each for each in self.tensors if not self._mapping_of(each)])
        for mapping in self.mappings:
            mapping.forget()

    def _mapping_of(self, tensor: Tensor) -> Mapped | None:
        return next((each for each in self.mappings if each.holds(tensor)), None)
