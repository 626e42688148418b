"""One way to push blocks: over NIXL when both workers have it, else inside the gRPC message."""

import logging
from collections.abc import Sequence

import numpy as np

from baton.config.errors import StartupError
from baton.protos.prefill_pb2 import Peer
from baton.transfer.nixl import NixlAgent, NixlError

log = logging.getLogger(__name__)


class Transport:
    def __init__(self, choice: str, name: str, arena: np.ndarray, loopback: bool) -> None:
        """`arena` is the pool as [blocks, bytes]."""
        self.block_bytes = arena.shape[1]
        self._arena = arena
        self.nixl: NixlAgent | None = None
        if choice == "grpc":
            return
        try:
            self.nixl = NixlAgent(name, arena, loopback)
        except NixlError as error:
            if choice == "nixl":
                raise StartupError(f"--kv-transport nixl: NIXL does not start: {error}") from None
            log.warning("KV pages will travel over gRPC, because NIXL does not start: %s", error)

    def way_to(self, peer: Peer) -> str:
        return "nixl" if self.nixl and peer.HasField("nixl") else "grpc"

    async def push(self, peer: Peer, blocks: Sequence[int], targets: Sequence[int]) -> bytes:
        """Returns the payload that the peer must pass to `land`."""
        if self.nixl is None or self.way_to(peer) == "grpc":
            return self._arena[blocks].tobytes()
        if len(targets) != len(blocks) or max(targets) >= peer.nixl.blocks:
            raise NixlError("the targets do not fit the offer and the receiver's pool")
        await self.nixl.write(peer, blocks, targets)
        return b""

    def land(self, peer: Peer, targets: Sequence[int], payload: bytes) -> None:
        if self.way_to(peer) == "grpc":
            shape = len(targets), self.block_bytes
            self._arena[targets] = np.frombuffer(payload, np.uint8).reshape(shape)
