"""The blocks that treat each token alone: one MLP, or a mixture of many."""

import torch

from baton.kernels.buffers import Mixture, Rows
from baton.models import architecture
from baton.models.reader import Reader
from baton.models.workspace import Step


class Mlp:
    def __init__(self, block: architecture.Mlp, reader: Reader, prefix: str = "") -> None:
        self._block = block
        self._up, self._down = reader.linear(f"{prefix}up"), reader.linear(f"{prefix}down")

    def run(self, step: Step, out: Rows, x: Rows) -> None:
        width, gated = self._block.width, self._block.gated
        up, activated = step.rows("up", width * (1 + gated)), step.rows("activated", width)
        step.linear(up, x, self._up)
        factor = up.columns(width, 2 * width) if gated else None
        step.ops.activate(activated, up.columns(0, width), self._block.activation, factor)
        step.linear(out, activated, self._down)


class Experts:
    def __init__(self, block: architecture.Experts, reader: Reader) -> None:
        self._layer = reader.layer or 0
        self._count, self._router = block.count, reader.linear("router")
        shapes, parts = block.matrices(reader.model.width), ("experts_up", "experts_down")
        up, down = (reader.matrix(part, shapes[part]) for part in parts)
        up_bias, down_bias = (reader.bias(part, shapes[part][:-1]) for part in parts)
        self._mixture = Mixture(
            *(up, down, block.width, block.routing, block.activation, up_bias, down_bias),
            choice_bias=reader.floats("choice_bias", (block.count,)) if block.choice_bias else None,
            clamped=block.clamped,
        )
        shared = architecture.Mlp(block.shared_width, block.activation)
        self._shared = Mlp(shared, reader, "shared_") if block.shared_width else None
        self._shared_gate = reader.linear("shared_gate") if block.shared_gate else None

    def run(self, step: Step, out: Rows, x: Rows) -> None:
        step.linear(logits := step.rows("routing", self._count, torch.float32), x, self._router)
        self._mix(step, out, x, logits)
        if not self._shared:
            return
        self._shared.run(step, shared := step.rows("shared", out.data.shape[1]), x)
        if self._shared_gate:
            step.linear(gate := step.rows("shared gate", 1, torch.float32), x, self._shared_gate)
            step.ops.activate(shared, gate, "sigmoid", shared)
        step.ops.add(out, shared)

    def _mix(self, step: Step, out: Rows, x: Rows, logits: Rows) -> None:
        step.ops.mix(out, x, logits, self._mixture, step.space.routes.get(self._layer))
