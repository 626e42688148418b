"""The mixture of experts: its routing, its grouped matmuls and its exactness."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from baton.kernels.buffers import Mixture
from baton.kernels.forms import Routing
from baton.kernels.reference.ops import ReferenceOps
from tests.rig.tensors import blank, call, fenced, noise, result, rounds, rows_of

REFERENCE = ReferenceOps()
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
EXPERTS = 12
FORMS = {
    "mixtral": (Routing(2), {}),
    "qwen2": (Routing(4, renormalized=False), {"activation": "gelu_tanh"}),
    "deepseek v2": (Routing(3, "softmax", False, 16.0, groups=4, kept_groups=2), {}),
    "deepseek v3": (
        Routing(4, "sigmoid", True, 2.5, groups=3, kept_groups=2, best_of_group=2),
        {"choice_bias": noise(EXPERTS, seed=5) / 4 - 1},
    ),
    "llama 4": (Routing(1, "sigmoid", False, weighs_inputs=True), {}),
    "gpt-oss": (Routing(4), {"clamped": (1.702, 0.8), "biased": True}),
    "all": (Routing(EXPERTS), {}),
}
EACH_FORM = pytest.mark.parametrize("form", FORMS)


def mixture_of(ops, form, dtype, inputs, width):
    """The reference takes the same weights in float32, so that it rounds nothing."""

    def stack(outputs, inputs, seed):
        weights = (noise(EXPERTS, outputs, inputs, seed=seed) * inputs**-0.5).to(dtype)
        return weights.float() if ops is REFERENCE else torch.stack(list(map(ops.pack, weights)))

    routing, options = FORMS[form]
    options = {"activation": "silu", **options}
    if options.pop("biased", False):
        options |= {"up_bias": noise(EXPERTS, 2 * width), "down_bias": noise(EXPERTS, inputs)}
    up, down = stack(2 * width, inputs, 3), stack(inputs, width, 4)
    return Mixture(up, down, width, routing, **options)


def mix(ops, x, logits, form, dtype=torch.float32, width=21):
    mixture = mixture_of(ops, form, dtype, x.shape[1], width)
    return result(ops, "mix", x.shape, fenced(x), fenced(logits), mixture)


@EACH_FORM
def test_mix_names_the_experts_that_the_reference_takes(native, form):
    def named(ops):
        chosen = torch.zeros(23, FORMS[form][0].chosen, dtype=torch.int32)
        mixture, logits = mixture_of(ops, form, torch.float32, 8, 4), noise(23, EXPERTS, seed=1)
        result(ops, "mix", (23, 8), fenced(noise(23, 8)), fenced(logits), mixture, chosen)
        return chosen.tolist()

    assert named(native()) == named(REFERENCE)


@EACH_FORM
def test_route_chooses_and_weighs_as_the_reference(native, form):
    def routed(ops):
        weights = torch.zeros(23, FORMS[form][0].chosen)
        chosen, mixture = weights.int(), mixture_of(ops, form, torch.float32, 8, 4)
        call(ops, "route", chosen, weights, fenced(noise(23, EXPERTS, seed=1)), mixture)
        return chosen, weights

    assert_close(routed(native()), routed(REFERENCE))


@DTYPES
@EACH_FORM
@pytest.mark.parametrize(("count", "inputs", "width"), [(1, 96, 48), (23, 37, 21)])
def test_mix_matches_the_reference(native, dtype, form, count, inputs, width):
    arguments = noise(count, inputs), noise(count, EXPERTS, seed=1), form, dtype, width
    expected = mix(REFERENCE, *arguments)
    bound = float(expected.abs().max()) * (2e-2 if rounds(native(), dtype) else 2e-6)
    assert_close(mix(native(), *arguments), expected, atol=bound, rtol=0)


@EACH_FORM
def test_ties_go_to_the_lowest_id(native, form):
    arguments = noise(20, 8), noise(20, EXPERTS, seed=1).sign(), form
    assert_close(mix(native(), *arguments), mix(REFERENCE, *arguments), atol=1e-4, rtol=0)


@DTYPES
@pytest.mark.parametrize("form", ["gpt-oss", "llama 4"])
def test_a_rows_mix_depends_on_neither_its_batch_nor_the_threads(native, dtype, form):
    x, logits = noise(130, 70), noise(130, EXPERTS, seed=1)
    logits[:, 5] += 3  # It gets more rows than one task takes.
    assert (logits.argmax(1) == 5).sum() > 96
    together = mix(native(3), x, logits, form, dtype, 40)
    for count, threads in [(1, 1), (1, 4), (2, 2), (7, 1), (16, 2), (33, 1)]:
        alone = mix(native(threads), x[-count:], logits[-count:], form, dtype, 40)
        assert torch.equal(alone, together[-count:])


@EACH_FORM
def test_logits_that_are_not_numbers_harm_only_their_own_row(native, form):
    x, logits = noise(7, 20), noise(7, EXPERTS, seed=1)
    clean = mix(native(), x, logits, form, torch.bfloat16)
    logits[0], logits[1, ::2], logits[2], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    poisoned = mix(native(), x, logits, form, torch.bfloat16)
    assert poisoned[0].isnan().all()
    assert torch.equal(poisoned[4:], clean[4:])


def test_layers_of_a_captured_step_share_memory_and_follow_the_row_count(native):
    ops, dtype, forms = native(), torch.bfloat16, [("mixtral", 21), ("gpt-oss", 70)]
    x, logits = noise(9, 20), noise(9, EXPERTS, seed=1)
    expected = x
    for form, width in forms:
        expected = mix(ops, expected, logits, form, dtype, width)

    first, rows, out = rows_of(x), rows_of(logits), blank(9, 20)
    first, rows = (replace(each, count=out.count) for each in (first, rows))
    layers = [mixture_of(ops, form, dtype, 20, width) for form, width in forms]

    def both():
        ops.mix(out, first, rows, layers[0])
        ops.mix(out, out, rows, layers[1])

    step = ops.capture(both)
    for count in (0, 1, 9):
        out.count[0] = count
        step()
        assert torch.equal(out.live, expected[:count])
        assert out.data[count:].isnan().all()
