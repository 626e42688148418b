"""A GPU's buffers at real sizes, on torch's meta device. Reading a value from there raises."""

from unittest.mock import patch

import torch

from baton.check.models import dummy_spec
from baton.engine.assembly import pool_layout
from baton.engine.plan import Limits
from baton.engine.runner import Runner
from baton.kernels.device import QueuedDevice
from baton.models.checkpoint import DummyCheckpoint
from baton.models.weights import load_weights


class MetaDevice(QueuedDevice):
    where = torch.device("meta")

    def read(self, buffer):
        return torch.zeros_like(buffer, device="cpu").numpy()


def meta_runner(ops, model, limits: Limits, pages=1000):
    spec = dummy_spec(model, ops.dtype)
    with patch.object(DummyCheckpoint, "read", lambda *a: torch.empty(a[-1], device="meta")):
        weights = load_weights(spec, ops, None, 0, lambda stage: None)
    return Runner(spec, weights, ops, pool_layout(spec, 16), pages, limits)
