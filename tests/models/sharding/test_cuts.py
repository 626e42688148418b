"""How blocks, quantized matrices and experts are divided, with no second process."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from baton.check.cases.weights import FORMS
from baton.check.models import LLAMA_8B, SHAPE_1B, dummy_spec, llama
from baton.config.errors import StartupError
from baton.config.mesh import Mesh
from baton.config.settings import Settings
from baton.kernels.forms import Routing
from baton.models.architecture import Experts
from baton.models.quantization.matrix import Matrix
from baton.models.sharding import placement, slices
from baton.models.sharding.cuts import check_layout, own_width
from baton.models.sharding.shard import Shard

MIXTURE = LLAMA_8B.with_mlp(Experts(6, 128, "silu", Routing(2)), where=[1])


@pytest.mark.parametrize(
    ("model", "mesh", "message"),
    [
        (
            LLAMA_8B,
            Mesh(tp=3),
            "--tp-size 3 does not .* 32 attention heads; 1, 2, 4, 8, 16 or 32 would",
        ),
        (llama(9, 96, 99, 1, 12, 3, 8), Mesh(tp=4), "3 KV heads; 1, 3, 6 or 12 would"),
        (llama(9, 96, 99, 1, 3, 3, 8), Mesh(tp=4, dp=2), "4, 2 for each worker, .* 2 or 6 would"),
        (LLAMA_8B, Mesh(pp=33), "--pp-size 33 exceeds .* 1 to 32 would"),
        (MIXTURE, Mesh(tp=4, ep=4), "6 experts; 1 or 2 would, or --ep-num-redundant-experts 2"),
    ],
)
def test_a_refusal_names_the_sizes_that_would_do(model, mesh, message):
    with pytest.raises(StartupError, match=message):
        check_layout([model], mesh, 0)


def test_those_sizes_do():
    for mesh in (Mesh(tp=32), Mesh(tp=2, pp=32), Mesh(tp=4, ep=4)):
        check_layout([MIXTURE], mesh, 2)


@pytest.mark.parametrize(("width", "parts"), [(29568, 8), (2880, 8), (100, 4), (64, 4), (6, 3)])
def test_widths_are_cut_nearly_evenly_and_between_blocks_where_they_can_be(width, parts):
    spans = [own_width(width, parts, part) for part in range(parts)]
    assert [n for span in spans for n in span] == list(range(width))
    unit = 32 if width > 100 else 2
    assert all(span.start % unit == 0 and abs(len(span) - width / parts) < unit for span in spans)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("columns", [range(128), range(96, 256), range(34, 46), range(24, 200)])
def test_quantized_columns_keep_their_values_or_say_that_they_do_not(form, columns, caplog):
    whole = FORMS[form].draw(24, 256, 0)
    slices.warn_of_rounding.cache_clear()
    [part] = slices.columns_of(Matrix.of([whole]), columns).pieces(lambda weight: weight)
    expected = whole.dequantized()[:, columns.start : columns.stop]
    is_cut = (
        columns.start % 32 and columns.start // whole.group != (columns.stop - 1) // whole.group
    )
    assert bool(caplog.messages) == bool(is_cut or whole.order is not None)
    if caplog.messages:
        assert (part.dequantized() - expected).abs().max() <= expected.abs().max() / 120
    else:
        assert torch.equal(part.dequantized(), expected) and part.kind == whole.kind


@pytest.mark.parametrize("mesh", [Mesh(tp=2), Mesh(pp=2)])
def test_each_of_two_ranks_counts_on_half_of_the_weights(mesh):
    spec = dummy_spec(SHAPE_1B, torch.bfloat16, Settings())
    shares = [Shard(mesh.at(rank), None, None) for rank in range(2)]
    assert [2 * share.weight_bytes(spec) for share in shares] == [spec.weight_bytes] * 2
    assert shares[0].key != shares[1].key


@pytest.mark.parametrize("seed", range(20))
def test_a_placement_has_every_expert_and_evens_the_load(seed):
    loads = np.random.default_rng(seed).pareto(1.5, 60)
    old, new = placement.in_order(60, 72), placement.balanced(loads, 72, 8)
    assert set(new) == set(range(60)) and np.bincount(new).max() <= 8
    peak, before = (placement.share_loads(each, loads, 8).max() for each in (new, old))
    assert peak <= min(before, 1.35 * loads.sum() / 8)
    moved = placement.with_fewest_moves(new, old, 8).reshape(8, -1)
    assert np.sort(moved).flatten().tolist() == new.tolist()
    staying = [set(a) & set(b) for a, b in zip(moved, old.reshape(8, -1), strict=True)]
    assert (moved.flatten() == old).sum() == sum(map(len, staying))


def test_three_busy_experts_are_evened_out_over_two_shares():
    loads = np.array([0, 9, 0, 9, 0, 0, 9, 0])
    assert placement.share_loads(placement.balanced(loads, 10, 2), loads, 2).tolist() == [13.5] * 2


def test_a_record_of_loads_is_read_or_refused_with_what_it_needs(tmp_path):
    model, path = replace(MIXTURE, layers=MIXTURE.layers[:2]), tmp_path / "record.json"

    def read(rows, **options):
        path.write_text(json.dumps({"logical_count": rows}, indent=1), **options)
        return {n: each.tolist() for n, each in placement.read_loads(str(path), model).items()}

    assert read([[], [0, 1, 2, 3, 4, 5]], encoding="utf-8-sig", newline="\r\n") == {1: [*range(6)]}
    for rows in ([[1] * 6], [[], [1] * 5], [[], [-1] * 6], [[], ["a"] * 6], [[], [1] * 6, []], 3):
        with pytest.raises(StartupError, match="needs a `logical_count` with a list for each of"):
            read(rows)
    with pytest.raises(StartupError, match=r"--init-expert-location: .*absent\.json"):
        placement.read_loads(str(tmp_path / "absent.json"), model)
