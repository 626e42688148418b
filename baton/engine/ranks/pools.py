"""The pools of a worker's ranks as one, for its tiers and its peers."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from baton.config.errors import CannotGoOn, StartupError
from baton.config.host import process_space
from baton.config.settings import Settings
from baton.engine.holding import holding_of
from baton.engine.part import Part
from baton.engine.ranks.calls import Calls, all_results
from baton.engine.team import Team
from baton.protos.prefill_pb2 import Peer
from baton.transfer.arena import Arena
from baton.transfer.nixl import NixlError
from baton.transfer.shards import Holding, Move, moves_between
from baton.transfer.transport import Transport, all_ended


class OwnPool:
    """What a rank does with its own pool when the leader asks."""

    def __init__(self, part: Part, calls: Calls, rank: int) -> None:
        self._settings, self._arena, self._rank = part.settings, part.arena, rank
        calls.work |= {
            "read blocks": self._read,
            "write blocks": self._write,
            "open pool": self._open,
            "describe pool": self._describe,
            "push": self._push,
            "release pool": self._release,
            "reclaim pool": self._reclaim,
        }
        # An agent's connections belong to one event loop.
        self._loop = asyncio.new_event_loop()
        self.run = self._loop.run_forever

    def _read(self, blocks: list[int]) -> bytes:
        self._arena.device.enter()
        return self._arena.read(blocks)

    def _write(self, blocks: list[int], payload: bytes) -> None:
        self._arena.device.enter()
        self._arena.write(blocks, payload)

    def _open(self, name: str) -> None:
        self._arena.device.enter()
        self._name = f"{name}-{self._rank}"
        self._transport = Transport(self._settings, self._name, self._arena)

    def _describe(self) -> bytes:
        own = Peer(
            id=self._name, process_space=process_space(), pid=os.getpid(), gpu=self._arena.gpu
        )
        return self._transport.describe(own).SerializeToString()

    def _push(self, writes: list[tuple[bytes, list[Any]]]) -> None:
        pushing = self._transport.write((Peer.FromString(peer), moves) for peer, moves in writes)
        asyncio.run_coroutine_threadsafe(pushing, self._loop).result()

    def _release(self) -> None:
        self._arena.device.enter()
        self._transport.release()

    def _reclaim(self) -> None:
        self._arena.device.enter()
        self._transport.reclaim()


class SplitArena(Arena):
    """Its blocks are whole ones, which the leader puts together and takes apart."""

    def __init__(self, part: Part, team: Team, calls: Calls, groups: Sequence[int]) -> None:
        """`groups` has the layer group of each block that is in use."""
        own, self.block_bytes = part.arena, part.layout.block_bytes
        self.device, self.count, self.gpu = own.device, own.count, own.gpu
        self.calls, self.ranks, self._groups = calls, team.mesh.crew, groups
        places = map(team.mesh.at, self.ranks)
        self.holdings = tuple(holding_of(part.spec, part.layout, place) for place in places)
        self._whole = (Holding(self.block_bytes),)

    def read(self, blocks: Sequence[int]) -> bytes:
        return self._collect(blocks).tobytes()

    def write(self, blocks: Sequence[int], payload: bytes) -> None:
        whole, writes = np.frombuffer(payload, np.uint8), []
        found = moves_between(self._whole, self.holdings, *self._in_order(blocks))
        for (_, number), moves in found.items():
            own = np.zeros(len(blocks) * self.holdings[number].block_bytes, np.uint8)
            carry(whole, own, moves)
            writes.append(self.calls.start(self.ranks[number], "write blocks", blocks, own.data))
        all_results(writes)

    def copy_out(self, blocks: Sequence[int], rows: Sequence[np.ndarray]) -> None:
        for row, block in zip(rows, self._collect(blocks), strict=True):
            row[:] = block

    def copy_in(self, blocks: Sequence[int], rows: Sequence[np.ndarray]) -> None:
        self.write(blocks, b"".join(row.data for row in rows))

    def _collect(self, blocks: Sequence[int]) -> np.ndarray:
        whole = np.zeros((len(blocks), self.block_bytes), np.uint8)
        found = moves_between(self.holdings, self._whole, *self._in_order(blocks))
        reads = [self.calls.start(self.ranks[n], "read blocks", blocks) for n, _ in found]
        for own, moves in zip(all_results(reads), found.values(), strict=True):
            carry(np.frombuffer(own, np.uint8), whole.reshape(-1), moves)
        return whole

    def _in_order(self, blocks: Sequence[int]) -> tuple[list[int], range, range]:
        return [self._groups[block] for block in blocks], range(len(blocks)), range(len(blocks))


def carry(source: np.ndarray, target: np.ndarray, moves: Sequence[Move]) -> None:
    for here, there, length in moves:
        target[there : there + length] = source[here : here + length]


class SplitTransport(Transport):
    """Each rank has an agent of its own, and pushes its bytes to the ranks that keep them."""

    _arena: SplitArena

    def _start(self, settings: Settings, name: str) -> None:
        self._holdings = self._arena.holdings
        self._each("open pool", name)
        self._locate()

    def _locate(self) -> None:
        self._ranks = list(map(Peer.FromString, self._each("describe pool")))
        self._has_nixl = all(rank.HasField("nixl") for rank in self._ranks)

    def describe(self, identity: Peer) -> Peer:
        del identity.shards[:]
        identity.knows_shards = self._has_nixl
        for number, holding in enumerate(self._holdings if self._has_nixl else ()):
            runs = chain.from_iterable(holding.runs or ())
            own = identity.shards.add(
                rank=self._ranks[number], block_bytes=holding.block_bytes, runs=runs
            )
            own.rank.address = f"{identity.address}/{number}"
        return identity

    def way_to(self, peer: Peer) -> str:
        return "nixl" if self._has_nixl and peer.knows_shards else "grpc"

    def release(self) -> None:
        self._each("release pool")

    def reclaim(self) -> None:
        self._each("reclaim pool")
        self._locate()

    async def _read(self, blocks: Sequence[int]) -> bytes:
        return await asyncio.to_thread(self._arena.read, blocks)

    async def _write_all(self, writes: Mapping[int, list[tuple[Peer, list[Move]]]]) -> None:
        await all_ended(self._write_from(number, own) for number, own in writes.items())

    async def _write_from(self, number: int, writes: list[tuple[Peer, list[Move]]]) -> None:
        asked = [(peer.SerializeToString(), moves) for peer, moves in writes]
        try:
            await asyncio.wrap_future(
                self._arena.calls.start(self._arena.ranks[number], "push", asked)
            )
        except StartupError as error:
            raise NixlError(str(error)) from None
        except CannotGoOn:
            # That rank may yet write, so no fence may be answered. This process is about to end.
            await asyncio.Future()

    def _each(self, name: str, *given: object) -> list[Any]:
        return self._arena.calls.each(self._arena.ranks, name, *given)
