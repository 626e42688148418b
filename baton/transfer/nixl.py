"""Pushes blocks into a peer's pool with NIXL WRITEs, over whatever UCX finds fastest."""

import asyncio
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from baton.protos.prefill_pb2 import NixlPool, Peer


class NixlError(Exception):
    pass


class NixlAgent:
    def __init__(self, name: str, arena: np.ndarray, loopback: bool) -> None:
        """`arena` is [blocks, bytes]. Registering it does not touch it."""
        if loopback:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        try:
            self._agent = start_agent(name)
            self._agent.register_memory([(arena.ctypes.data, arena.nbytes, 0, "")], "DRAM")
        except Exception as error:  # NIXL's exceptions share no base class.
            raise NixlError(f"{type(error).__name__}: {error}") from error
        self.pool = NixlPool(
            agent_metadata=self._agent.get_agent_metadata(),
            base_address=arena.ctypes.data,
            blocks=len(arena),
        )
        self._block_bytes = arena.shape[1]
        self._peer_at: dict[str, str] = {}
        # Between processes on one host, posting a transfer makes the whole copy.
        self._thread = ThreadPoolExecutor(1, "nixl")

    async def write(self, peer: Peer, blocks: Sequence[int], targets: Sequence[int]) -> None:
        """Returns or raises only once nothing more can land, so it must not be cancelled."""
        run = asyncio.get_running_loop().run_in_executor
        try:
            handle, state = await run(self._thread, self._post, peer, blocks, targets)
            pause = 1e-4
            while state == "PROC":
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, 0.02)
                state = await run(self._thread, self._agent.check_xfer_state, handle)
            await run(self._thread, handle.release)
        except Exception as error:
            raise NixlError(f"{type(error).__name__}: {error}") from error
        if state != "DONE":
            raise NixlError(f"the transfer ended as {state}")

    def _post(self, peer: Peer, blocks: Sequence[int], targets: Sequence[int]) -> tuple[Any, str]:
        if self._peer_at.get(peer.address) != peer.id:
            if replaced := self._peer_at.pop(peer.address, None):
                self._agent.remove_remote_agent(replaced)
            self._agent.add_remote_agent(peer.nixl.agent_metadata)
            self._peer_at[peer.address] = peer.id
        local, remote = self._descriptors(self.pool, blocks), self._descriptors(peer.nixl, targets)
        handle = self._agent.initialize_xfer("WRITE", local, remote, peer.id)
        return handle, self._agent.transfer(handle)

    def _descriptors(self, pool: NixlPool, blocks: Sequence[int]) -> Any:
        rows = [(pool.base_address + n * self._block_bytes, self._block_bytes, 0) for n in blocks]
        return self._agent.get_xfer_descs(rows, "DRAM")


def start_agent(name: str) -> Any:
    from nixl_cu12 import _bindings as bindings
    from nixl_cu12._api import nixl_agent, nixl_agent_config

    agent = nixl_agent(name, nixl_agent_config(backends=[]))
    # The wrapper's own progress thread never sleeps, and it offers no setting for that.
    config = bindings.nixlAgentConfig()
    config.useProgThread = True
    config.pthrDelay = 100_000
    config.syncMode = bindings.NIXL_THREAD_SYNC_STRICT
    agent.agent = bindings.nixlAgent(name, config)
    agent.create_backend("UCX", {"ucx_error_handling_mode": "peer"})
    return agent
