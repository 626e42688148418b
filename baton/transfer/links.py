"""Notices when pages between two GPUs go over TCP. UCX does that without a word."""

import logging
import os
from collections import Counter

from baton.config.host import rdma_devices
from baton.protos.prefill_pb2 import Peer

log = logging.getLogger(__name__)

# PCIe, NVLink and RDMA are all much faster, for a write that is large enough to tell.
SLOW_BYTES_PER_SECOND = 2e9
TELLING_BYTES = 8 << 20
# The first write also connects.
SLOW_WRITES = 3


class SlowLinks:
    def __init__(self) -> None:
        self.addresses: set[str] = set()
        self._slow_writes: Counter[str] = Counter()

    def observe(self, own: Peer, peer: Peer, way: str, size: int, seconds: float) -> None:
        if not (own.HasField("gpu") and peer.HasField("gpu")) or peer.address in self.addresses:
            return
        if size >= TELLING_BYTES:
            slow = size / seconds < SLOW_BYTES_PER_SECOND
            self._slow_writes[peer.address] = self._slow_writes[peer.address] + 1 if slow else 0
        if reason := self._reason(own, peer, way):
            self.addresses.add(peer.address)
            log.warning("KV pages go from this GPU to that of %s over TCP: %s", peer.id, reason)

    def _reason(self, own: Peer, peer: Peer, way: str) -> str:
        if way == "grpc":
            return "one of the two does not use NIXL"
        if machine_of(own) != machine_of(peer) and not rdma_devices():
            return "it is on another machine, and this one has no RDMA device"
        if self._slow_writes[peer.address] >= SLOW_WRITES:
            return (
                f"or so it seems, at under {SLOW_BYTES_PER_SECOND / 1e9:g} GB/s; check "
                f"--disaggregation-ib-device, and UCX_TLS ({os.environ.get('UCX_TLS', 'unset')})"
            )
        return ""


def machine_of(peer: Peer) -> str:
    return peer.process_space.partition("/")[0]
