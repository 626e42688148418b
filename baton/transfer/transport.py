"""One way to push blocks: over NIXL when both workers have it, else inside the gRPC message."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Mapping, Sequence

from baton.config.errors import StartupError
from baton.config.host import is_loopback
from baton.config.settings import Settings
from baton.protos.prefill_pb2 import Peer
from baton.transfer.arena import Arena
from baton.transfer.links import SlowLinks
from baton.transfer.nixl import NixlAgent, NixlError, choose_network
from baton.transfer.shards import Holding, Holdings, Move, moves_between

log = logging.getLogger(__name__)


def start_nixl(settings: Settings, name: str, arena: Arena) -> NixlAgent | None:
    if (choice := settings.kv_transport) == "grpc":
        return None
    is_private = is_loopback(settings.host) and settings.nnodes == 1
    choose_network(settings.disaggregation_ib_device, is_private)
    try:
        return NixlAgent(name, arena)
    except NixlError as error:
        if choice == "nixl":
            raise StartupError(f"--kv-transport nixl: NIXL does not start: {error}") from None
        log.warning("KV pages will travel over gRPC, because NIXL does not start: %s", error)
        return None


def processes_of(peer: Peer) -> list[Peer]:
    """Those that hold its pool, as far as it uses NIXL."""
    return [shard.rank for shard in peer.shards] or [peer]


async def all_ended(writes: Iterable[Awaitable[object]]) -> None:
    """Raises the first failure, but only once no other write goes on."""
    for outcome in await asyncio.gather(*writes, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


class Transport:
    """Of a pool in this process."""

    def __init__(
        self, settings: Settings, name: str, arena: Arena, groups: Sequence[int] | None = None
    ) -> None:
        """`groups` has the layer group of each block that is in use."""
        self.block_bytes, self.slow_links = arena.block_bytes, SlowLinks()
        self._arena, self._groups = arena, groups or [0] * arena.count
        self._holdings: Holdings = (Holding(arena.block_bytes),)
        self._start(settings, name)

    def _start(self, settings: Settings, name: str) -> None:
        self._nixl = start_nixl(settings, name, self._arena)

    def describe(self, identity: Peer) -> Peer:
        """Tells where its pool is now."""
        if self._nixl:
            identity.nixl.CopyFrom(self._nixl.pool)
            identity.knows_shards = True
        return identity

    def way_to(self, peer: Peer) -> str:
        return "nixl" if self._nixl and (peer.HasField("nixl") or peer.shards) else "grpc"

    def release(self) -> None:
        """Frees the pool's memory."""
        if self._nixl:
            self._nixl.withdraw()
        self._arena.release()

    def reclaim(self) -> None:
        self._arena.reclaim()
        if self._nixl:
            self._nixl.register()

    async def push(self, peer: Peer, blocks: Sequence[int], targets: Sequence[int]) -> bytes:
        """Returns the payload that the peer must pass to `land`.

        The blocks' steps have been committed, so the kernels that wrote them have ended.
        """
        if not len(blocks) == len(targets) == len(set(targets)):
            raise ValueError(f"the offer needs {len(blocks)} different targets")
        if not blocks:  # Every window has passed these pages.
            return b""
        if self.way_to(peer) == "grpc":
            return await self._read(blocks)
        receivers = processes_of(peer)
        if max(targets) >= (size := min(each.nixl.blocks for each in receivers)):
            raise ValueError(f"block {max(targets)} is outside a pool of {size}")
        theirs = tuple(Holding.of(shard.block_bytes, shard.runs) for shard in peer.shards)
        groups = [self._groups[block] for block in blocks]
        whole = (Holding(self.block_bytes),)
        writes: dict[int, list[tuple[Peer, list[Move]]]] = defaultdict(list)
        found = moves_between(self._holdings, theirs or whole, groups, blocks, targets)
        for (sender, receiver), moves in found.items():
            writes[sender].append((receivers[receiver], moves))
        await self._write_all(writes)
        return b""

    async def _read(self, blocks: Sequence[int]) -> bytes:
        return self._arena.read(blocks)

    async def _write_all(self, writes: Mapping[int, list[tuple[Peer, list[Move]]]]) -> None:
        await self.write(writes.get(0, []))

    async def write(self, writes: Iterable[tuple[Peer, Sequence[Move]]]) -> None:
        assert self._nixl
        await all_ended(self._nixl.write(peer, moves) for peer, moves in writes)

    def land(self, peer: Peer, targets: Sequence[int], payload: bytes) -> None:
        if self.way_to(peer) == "grpc":
            if len(payload) != (size := len(targets) * self.block_bytes):
                raise ValueError(f"the sender pushed {len(payload)} bytes, not {size}")
            if targets:
                self._arena.write(targets, payload)
