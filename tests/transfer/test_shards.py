"""Between any two layouts, each rank gets exactly the bytes that it keeps."""

from itertools import product

import numpy as np
import pytest

from baton.config.mesh import Mesh
from baton.engine.holding import holding_of
from baton.engine.kept import pool_layout
from baton.engine.ranks.pools import carry
from baton.models.spec import read_spec
from baton.transfer.shards import Holding, moves_between
from tests.rig import models
from tests.rig.engines import settings_for
from tests.rig.families import NATIVE

MESHES = [Mesh(), Mesh(tp=2), Mesh(tp=6), Mesh(pp=2), Mesh(tp=2, pp=2)]


@pytest.mark.parametrize("name", ["llama", "gemma3", "deepseek-v3", "granite-4-h"])
def test_every_byte_arrives_once(name, tmp_path):
    model_type, changes = NATIVE[name]
    spec = read_spec(settings_for(models.save_random(tmp_path, model_type, **changes)))
    layout = pool_layout(spec, 16)
    groups = range(len(layout.groups) + layout.state_blocks)
    whole = np.random.default_rng(0).integers(1, 256, (len(groups), layout.block_bytes), np.uint8)

    def pools(mesh):
        holdings = tuple(holding_of(spec, layout, mesh.at(rank)) for rank in range(mesh.size))
        own = np.zeros((mesh.size, len(groups), max(h.block_bytes for h in holdings)), np.uint8)
        for rank, holding in enumerate(holdings):
            for group, at, place, length in holding.runs:
                own[rank, group, place : place + length] = whole[group, at : at + length]
        return holdings, [x[:, : h.block_bytes] for x, h in zip(own, holdings, strict=True)]

    for (senders, sent), (receivers, expected) in product(map(pools, MESHES), repeat=2):
        got = [np.zeros(each.size, np.uint8) for each in expected]
        found = moves_between(senders, receivers, groups, groups, groups[::-1])
        for (sender, receiver), moves in found.items():
            carry(sent[sender].flatten(), got[receiver], moves)
        assert [each.tobytes() for each in got] == [each[::-1].tobytes() for each in expected]
        moved = sum(move.length for moves in found.values() for move in moves)
        assert moved == sum(map(np.count_nonzero, expected))


def test_ranks_with_the_same_bytes_share_the_sending():
    alike = (Holding(64),) * 2
    assert set(moves_between(alike, alike, [0], [0], [0])) == {(0, 0), (1, 1)}


@pytest.mark.parametrize("numbers", [[0, 0, 60, 8], [0, 0, 0]])
def test_a_peers_runs_must_lie_in_its_blocks(numbers):
    with pytest.raises(ValueError, match=r"beyond its blocks|shorter"):
        Holding.of(64, numbers)
