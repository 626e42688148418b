"""The network that UCX is told to use, and the warning about GPUs that talk over TCP."""

import os
from unittest.mock import patch

import pytest

from baton.config import host
from baton.config.errors import StartupError
from baton.protos.prefill_pb2 import Peer
from baton.transfer.links import SlowLinks
from baton.transfer.nixl import choose_network

HERE = Peer(id="here", address="a", gpu=0, process_space="one/1")
BESIDE = Peer(id="beside", address="b", gpu=1, process_space="one/2")
AWAY = Peer(id="away", address="c", gpu=0, process_space="two/1")
FAST, SLOW = (10**8, 0.01), (10**8, 0.1)


@pytest.fixture
def adapters(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "ROOT", tmp_path)
    with patch.dict(os.environ):
        yield lambda *names: [
            (tmp_path / "sys/class/infiniband" / n).mkdir(parents=True) for n in names
        ]


def test_the_named_adapters_reach_ucx_with_their_ports(adapters):
    adapters("mlx5_0", "mlx5_1")
    choose_network("mlx5_0, mlx5_1:2", loopback=True)
    assert os.environ["UCX_NET_DEVICES"] == "mlx5_0:1,mlx5_1:2"
    with pytest.raises(StartupError, match="mlx5_7: the RDMA devices here are mlx5_0, mlx5_1"):
        choose_network("mlx5_0,mlx5_7", loopback=False)


@pytest.mark.parametrize(
    ("peer", "way", "rdma", "writes", "reason"),
    [
        (BESIDE, "nixl", False, [SLOW, FAST, SLOW, SLOW, (1000, 1)], None),
        (AWAY, "nixl", True, [FAST], None),
        (Peer(address="a CPU"), "grpc", False, [SLOW] * 3, None),
        (BESIDE, "grpc", True, [FAST] * 2, "does not use NIXL"),
        (AWAY, "nixl", False, [FAST], "this one has no RDMA device"),
        (AWAY, "nixl", True, [SLOW] * 4, "check --disaggregation-ib-device"),
    ],
)
def test_a_pair_of_gpus_on_tcp_gets_one_warning(adapters, caplog, peer, way, rdma, writes, reason):
    adapters(*["mlx5_0"] * rdma)
    links = SlowLinks()
    for size, seconds in writes:
        links.observe(HERE, peer, way, size, seconds)
    assert [reason in message for message in caplog.messages] == [True] * bool(reason)
    assert len(links.addresses) == bool(reason)
