"""Mixtures of experts: each way of routing, and tiles that are full, partial and absent."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from baton.check.cases.rig import Case, Rig, cases, noise, require, require_close, rigs, underlying
from baton.check.cases.weights import FORMS
from baton.config.settings import Settings
from baton.kernels.buffers import Mixture
from baton.kernels.forms import Activation, Routing
from baton.kernels.quantized import Weight, floats_of
from baton.kernels.reference.ops import ReferenceOps

# The count of experts, their routing, and whether a bias takes part in the choice.
ROUTINGS = {
    "Mixtral": (5, Routing(2), False),
    "Qwen2-MoE": (6, Routing(3, renormalized=False), False),
    "DeepSeek-V2": (9, Routing(3, "softmax", False, 1.5, groups=3, kept_groups=2), False),
    "DeepSeek-V3": (15, Routing(3, "sigmoid", True, 2.5, 5, 2, best_of_group=2), True),
    "Llama-4": (4, Routing(1, "sigmoid", renormalized=False, weighs_inputs=True), False),
    "256 experts": (256, Routing(8, "sigmoid", True, 2.5, 8, 4, best_of_group=2), True),
    "512 experts": (512, Routing(10), False),
}


@dataclass(frozen=True)
class Problem:
    routing: str = "Mixtral"
    widths: tuple[int, int] = (70, 24)  # of a row, and within an expert
    activation: Activation = "silu"
    clamped: bool = False  # It brings biases too, as in gpt-oss.
    far: bool = False
    form: str = ""  # of quantized weights

    def mixture(self, rig: Rig) -> Mixture:
        (experts, routing, biased), (width, inner) = ROUTINGS[self.routing], self.widths

        def matrices(outputs: int, inputs: int) -> Weight:
            if self.form:
                return rig.stack(
                    [FORMS[self.form].draw(outputs, inputs, n) for n in range(experts)]
                )
            stack = rig.stack([*noise(experts, outputs, inputs, seed=outputs) / inputs**0.5])
            far = self.far and not isinstance(rig.ops, ReferenceOps)
            return rig.far(floats_of(stack), rig.dtype) if far else stack

        up, down = matrices(2 * inner, width), matrices(width, inner)
        choice_bias = rig.put(noise(experts, seed=3) / 4) if biased else None
        plain = Mixture(up, down, inner, routing, self.activation, choice_bias=choice_bias)
        if not self.clamped:
            return plain
        up_bias, down_bias = (rig.put(noise(experts, n, seed=n)) for n in (2 * inner, width))
        return replace(plain, up_bias=up_bias, down_bias=down_bias, clamped=(1.702, 1.5))

    def draw(self, rows: int) -> tuple[Tensor, Tensor]:
        """Inputs and logits. The first row's all tie, and the last expert is a favourite."""
        logits = noise(rows, ROUTINGS[self.routing][0], seed=1)
        logits[:, -1] += 1
        logits[0] = 0
        return noise(rows, self.widths[0]), logits

    def mix(self, rig: Rig, x: Tensor, logits: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        batch = rig.batch(range(len(x)))
        out, scores = rig.blank(batch, x.shape[1], dtype), rig.rows(batch, logits, torch.float32)
        rig.run(batch, rig.ops.mix, out, rig.rows(batch, x), scores, self.mixture(rig))
        return underlying(out.data)


def require_right(
    settings: Settings,
    problem: Problem,
    x: Tensor,
    logits: Tensor,
    dtype: torch.dtype,
    margin: int = 0,
) -> None:
    got, expected = (problem.mix(rig, x, logits) for rig in rigs(settings, dtype, margin))
    # The kernels round an expert's hidden values and its results. A sum can cancel, so its error
    # goes by the row's largest value.
    largest = expected.nan_to_num().abs().amax(1, keepdim=True)
    require_close(got, expected, largest * 2 * torch.finfo(dtype).eps)


def mix(
    settings: Settings,
    dtype: torch.dtype = torch.float16,
    rows: int = 9,
    margin: int = 0,
    **form: Any,
) -> None:
    problem = Problem(**form)
    require_right(settings, problem, *problem.draw(rows), dtype, margin)


def mix_names_its_experts(settings: Settings) -> None:
    problem, named = Problem("DeepSeek-V3", widths=(24, 8)), []
    x, logits = problem.draw(9)
    for rig in rigs(settings, torch.float16):
        batch = rig.batch(range(len(x)))
        chosen = rig.put(torch.zeros(len(batch.seats), 3), torch.int32)
        rows = rig.blank(batch, 24), rig.rows(batch, x), rig.rows(batch, logits, torch.float32)
        rig.run(batch, rig.ops.mix, *rows, problem.mixture(rig), chosen)
        named.append(chosen)
    require(torch.equal(*named), "other experts are named than the reference takes")


def route_weighs_them(settings: Settings) -> None:
    problem, routed = Problem("DeepSeek-V3", widths=(24, 8)), []
    _, logits = problem.draw(9)
    for rig in rigs(settings, torch.float16):
        batch = rig.batch(range(len(logits)))
        blank = torch.zeros(len(batch.seats), 3)
        outputs = rig.put(blank, torch.int32), rig.put(blank, torch.float32)
        given = rig.rows(batch, logits, torch.float32), problem.mixture(rig)
        rig.run(batch, rig.ops.route, *outputs, *given)
        routed.append(torch.cat(outputs, 1)[: len(logits)].cpu())
    require(torch.allclose(routed[0], routed[1], atol=1e-5), "it differs from the reference")


def nan_logits_spoil_only_their_row(settings: Settings, routing: str = "Mixtral") -> None:
    problem = Problem(routing, widths=(24, 8))
    x, logits = problem.draw(6)
    logits[1], logits[3, 2], logits[4] = torch.nan, torch.nan, -torch.inf
    require_right(settings, problem, x, logits, torch.float16)


def mix_ignores_the_batch(settings: Settings, routing: str = "Mixtral") -> None:
    rig, _ = rigs(settings, torch.bfloat16)
    problem = Problem(routing, widths=(24, 8))
    x, logits = problem.draw(150)
    together = problem.mix(rig, x, logits, torch.float32)[: len(x)]
    for count in (1, 17):
        alone = problem.mix(rig, x[-count:], logits[-count:], torch.float32)[:count]
        require(torch.equal(alone, together[-count:]), f"{count} rows get other bits alone")


CASES = [
    *cases(
        mix,
        dtype=[torch.bfloat16],
        routing=["Qwen2-MoE", "DeepSeek-V2", "DeepSeek-V3", "Llama-4"],
        activation=["gelu_tanh"],
        clamped=[True],
        margin=[3],
        form=["act-order", "W8A8", "fp8 blocks", "mxfp4"],
    ),
    # More choices than are listed at a time, in more tiles than a band has.
    Case(mix, {"rows": 600, "widths": (40, 8)}),
    Case(mix, {"routing": "256 experts", "rows": 3}, large=True),
    Case(mix, {"routing": "512 experts", "rows": 3}, large=True),
    Case(mix, {"far": True}, large=True),
    # Wide enough for the largest tiles on an H100.
    Case(mix, {"rows": 2, "widths": (8500, 72)}, large=True),
    Case(mix, {"rows": 2, "widths": (72, 4300)}, large=True),
    *cases(nan_logits_spoil_only_their_row, routing=["DeepSeek-V3"]),
    Case(mix_ignores_the_batch),
    Case(mix_names_its_experts),
    Case(route_weighs_them),
    Case(mix_ignores_the_batch, {"routing": "DeepSeek-V3"}, large=True),
]
