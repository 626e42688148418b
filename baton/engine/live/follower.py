"""Brings a worker to what the state folder's record says. Nothing else changes what it serves."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from baton.cluster.state import Adapter, State, StateFolder
from baton.config.host import return_freed_memory
from baton.engine.assembly import Assembly
from baton.engine.fills.end import FillEnd

log = logging.getLogger(__name__)


class Follower:
    def __init__(
        self,
        built: Assembly,
        fills: FillEnd,
        folder: StateFolder,
        started: State,
        listed: dict[str, Adapter],
    ) -> None:
        """It has loaded the weights of `started`, and `listed` are its --lora-paths."""
        self._built, self._engine, self._weights = built, built.engine, built.weights
        self._fills, self._folder, self._listed = fills, folder, listed
        self.state, self.switches = started, 0
        self.awaits_pages = False
        # Set if it cannot follow, to the reason.
        self.failure, self.has_failed = "", asyncio.Event()
        self._lock, self._has_pool = asyncio.Lock(), True
        # The digest of the weights that wait beside those that are served.
        self._prepared: str | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._paging = built.engine.scheduler.paging
        self._paging.hasher.weights = started.digest
        built.engine.gate.is_closed = started.halts
        self._take_labels(started)

    async def follow(self, abort: bool = False) -> None:
        async with self.switching():
            if abort:
                self._engine.gate.abort_all()

    @contextlib.asynccontextmanager
    async def switching(self) -> AsyncIterator[None]:
        """However the block ends, the worker then follows the record, committed or not."""
        await self._lock.acquire()
        try:
            yield
        finally:
            self._tasks.add(task := asyncio.create_task(self._settle()))
            task.add_done_callback(self._tasks.discard)
        await asyncio.shield(task)

    async def prepare(self, digest: str) -> None:
        """Within `switching`. Raises StartupError."""
        if digest != self._paging.hasher.weights or self._weights.is_released:
            checkpoint = self._folder.checkpoint(digest)
            self._prepared = None
            await asyncio.to_thread(self._weights.load, digest, checkpoint)
            self._prepared = digest

    async def _settle(self) -> None:
        try:
            await self._reach(state := self._folder.read())
            self.state, self._prepared = state, None
            kept = [state.digest, self._paging.hasher.weights]
            await asyncio.to_thread(self._weights.keep_only, kept)
        except Exception as error:  # Whatever it is, a new start reads the record again.
            log.debug("cannot follow the state folder", exc_info=True)
            self.failure = f"it cannot follow the state folder: {error}"
            self.has_failed.set()
        finally:
            return_freed_memory()
            self._lock.release()
            self._engine.wake()

    async def _reach(self, state: State) -> None:
        gate, weights = self._engine.gate, self._weights
        loaded = await self._has_weights_for(state)
        if loaded or state.halts or not self._has_pool:
            in_place = (state.pause or self.state.pause) == "in_place"
            await gate.close(retract=not in_place or "kv_cache" in state.released)
            if self._engine.embedder:
                await self._engine.embedder.rest()
        if loaded:
            await self._switch(state.digest)
        if "weights" in state.released and not weights.is_released:
            await asyncio.to_thread(weights.release)
        if self._has_pool and "kv_cache" in state.released:
            await self._release_pool()
        elif not self._has_pool and "kv_cache" not in state.released:
            self._reclaim_pool()
        self._take_labels(state)
        if not state.halts:
            gate.open()

    async def _has_weights_for(self, state: State) -> bool:
        """While it is halted they may come in many parts, so they are read only when asked for."""
        if "weights" in state.released:
            return False
        if self._prepared != state.digest and not state.halts:
            await self.prepare(state.digest)
        return self._prepared == state.digest

    async def _switch(self, digest: str) -> None:
        await asyncio.to_thread(self._weights.take, digest)
        if digest != self._paging.hasher.weights:
            self._engine.scheduler.change_weights(digest)
            self._engine.flush()
            self.switches += 1

    async def _release_pool(self) -> None:
        cache, tiers = self._paging.cache, self._engine.tiers
        if tiers:
            await tiers.drain()
        self._engine.flush()
        self.awaits_pages = True
        while cache.available < cache.capacity:  # A peer may still read or write those.
            await self._engine.turn()
        self.awaits_pages = False
        self._engine.flush()
        if tiers:
            await tiers.rest()
        self._fills.transport.release()
        self._has_pool = False

    def _reclaim_pool(self) -> None:
        self._fills.transport.reclaim()
        self._fills.transport.describe(self._fills.identity)
        self._has_pool = True

    def _take_labels(self, state: State) -> None:
        self._engine.weight_version, self._engine.gate.state_number = state.version, state.number
        if adapters := self._built.adapters:
            offered = state.adapters_with(self._listed).values()
            adapters.pinned = [each.digest for each in offered if each.pinned]
            self._engine.wake()
