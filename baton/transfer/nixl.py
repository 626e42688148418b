"""Pushes blocks into a peer's pool with NIXL WRITEs, over whatever UCX finds fastest."""

import asyncio
import contextlib
import importlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from baton.config.errors import StartupError
from baton.config.host import discard_unsent_on_close, rdma_devices
from baton.protos.prefill_pb2 import NixlPool, Peer
from baton.transfer.arena import Arena
from baton.transfer.shards import Move


class NixlError(Exception):
    pass


@dataclass
class Connection:
    peer_id: str
    # It changes when the peer registers its pool again.
    metadata: bytes
    # Until a write has landed.
    is_new: bool = True
    # NIXL does not connect again by itself.
    is_broken: bool = False


class NixlAgent:
    def __init__(self, name: str, arena: Arena) -> None:
        """Registering the arena does not touch it."""
        self._arena = arena
        try:
            self._agent = start_agent(name, package_for(arena.gpu))
            self.register()
        except Exception as error:  # NIXL's exceptions share no base class.
            raise NixlError(f"{type(error).__name__}: {error}") from error
        self._gpu = arena.gpu
        # By the address at which the peer serves Fill.
        self._connections: dict[str, Connection] = {}
        # Between processes on one host, posting a transfer makes the whole copy.
        self._thread = ThreadPoolExecutor(1, "nixl", arena.device.enter)

    def register(self) -> None:
        arena = self._arena
        region = arena.address, arena.count * arena.block_bytes, arena.gpu or 0, ""
        self._region = self._agent.register_memory([region], memory_kind(arena.gpu))
        metadata = self._agent.get_agent_metadata()
        self.pool = NixlPool(
            agent_metadata=metadata, base_address=arena.address, blocks=arena.count
        )

    def withdraw(self) -> None:
        """Before the arena's memory is released, which RDMA would keep pinned."""
        self._agent.deregister_memory(self._region)

    async def write(self, peer: Peer, moves: Sequence[Move]) -> None:
        """Returns or raises only once nothing more is sent, so it must not be cancelled."""
        run = partial(asyncio.get_running_loop().run_in_executor, self._thread)
        metadata = peer.nixl.agent_metadata
        earlier = connection = self._connections.get(peer.address)
        if connection is None or connection.metadata != metadata or connection.is_broken:
            connection = self._connections[peer.address] = Connection(peer.id, metadata)

        def post() -> tuple[Any, str]:
            if connection is not earlier:
                self._connect(peer, earlier)
            gpu = peer.gpu if peer.HasField("gpu") else None
            local = self._descriptors(self.pool, self._gpu, [(at, n) for at, _, n in moves])
            remote = self._descriptors(peer.nixl, gpu, [(at, n) for _, at, n in moves])
            handle = self._agent.initialize_xfer("WRITE", local, remote, peer.id)
            return handle, self._advance(connection, self._agent.transfer, handle)

        try:
            (handle, state), pause = await run(post), 1e-4
            while state == "PROC":
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, 0.02)
                state = await run(self._advance, connection, self._agent.check_xfer_state, handle)
            await run(handle.release)
            if state != "DONE":
                raise ConnectionError(f"the transfer ended as {state}")
        except Exception as error:
            connection.is_broken = True
            raise NixlError(f"{type(error).__name__}: {error}") from error

    def _connect(self, peer: Peer, earlier: Connection | None) -> None:
        if earlier:
            with contextlib.suppress(Exception):  # After some failures NIXL has done so itself.
                self._agent.remove_remote_agent(earlier.peer_id)
        self._agent.add_remote_agent(peer.nixl.agent_metadata)

    def _advance(self, connection: Connection, step: Callable[[Any], str], handle: Any) -> str:
        state = step(handle)
        # UCX opens its sockets during the first write. What one of them sent after our death, or
        # after a failure, would land in pages that the receiver has taken back.
        if connection.is_new:
            discard_unsent_on_close()
            connection.is_new = state != "DONE"
        return state

    def _descriptors(self, pool: NixlPool, gpu: int | None, spans: list[tuple[int, int]]) -> Any:
        base = pool.base_address
        rows = [(base + at, size, gpu or 0) for at, size in spans]
        return self._agent.get_xfer_descs(rows, memory_kind(gpu))


def memory_kind(gpu: int | None) -> str:
    return "DRAM" if gpu is None else "VRAM"


def package_for(gpu: int | None) -> str:
    """GPU memory needs the build for torch's CUDA."""
    return "nixl_cu" + ("12" if gpu is None else str(torch.version.cuda).partition(".")[0])


def choose_network(ib_devices: str | None, loopback: bool) -> None:
    """UCX reads this when an agent starts. It names a device with its port."""
    if ib_devices:
        names = ib_devices.replace(",", " ").split()
        present = rdma_devices()
        if missing := [name for name in names if name.partition(":")[0] not in present]:
            raise StartupError(
                f"--disaggregation-ib-device {missing[0]}: "
                f"the RDMA devices here are {', '.join(present) or 'none'}"
            )
        os.environ["UCX_NET_DEVICES"] = ",".join(n if ":" in n else f"{n}:1" for n in names)
    elif loopback:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")


def start_agent(name: str, package: str) -> Any:
    try:
        api, bindings = (importlib.import_module(f"{package}.{m}") for m in ("_api", "_bindings"))
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}; pip install {package.replace('_', '-')}") from None
    agent = api.nixl_agent(name, api.nixl_agent_config(backends=[]))
    # The wrapper's own progress thread never sleeps, and it offers no setting for that.
    config = bindings.nixlAgentConfig()
    config.useProgThread = True
    config.pthrDelay = 100_000
    config.syncMode = bindings.NIXL_THREAD_SYNC_STRICT
    agent.agent = bindings.nixlAgent(name, config)
    agent.create_backend("UCX", {"ucx_error_handling_mode": "peer"})
    return agent
