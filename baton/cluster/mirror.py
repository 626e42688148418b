"""A router's in-memory copy of what Redis holds, so that no request waits on Redis."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from baton.cluster import store
from baton.cluster.index import Index
from baton.cluster.trust import Trust
from baton.config.settings import TIERS

log = logging.getLogger(__name__)

# Members announce their arrival and their changes, so a survey is only for departures and gaps.
SURVEY_SECONDS = 5.0


@dataclass
class Entry:
    address: str
    version: int


class Mirror:
    def __init__(
        self, redis_url: str, index: Index, trust: Trust, on_address: Callable[[str], None]
    ) -> None:
        self.members: dict[str, Entry] = {}
        self.outages = store.OutageLog()
        self._redis = store.connect(redis_url)
        self._index, self._trust, self._on_address = index, trust, on_address
        # Ids whose records were passed over, so that each is logged once.
        self._strangers: set[str] = set()

    async def run(self) -> None:
        while True:
            try:
                await self._follow()
            except store.OUTAGE as error:
                store.heed_cancellation()
                self.outages.down(error)
                await asyncio.sleep(store.RETRY_SECONDS)

    async def _follow(self) -> None:
        async with self._redis.pubsub(ignore_subscribe_messages=True) as updates:
            await updates.subscribe(store.UPDATES)
            while True:
                await self._survey()
                self.outages.up()
                until = time.monotonic() + SURVEY_SECONDS
                while (left := until - time.monotonic()) > 0:
                    store.heed_cancellation()
                    if message := await updates.get_message(timeout=left):
                        await self._apply(message["data"])

    async def _apply(self, message: bytes) -> None:
        try:
            update = msgspec.msgpack.decode(message, type=store.Update)
        except msgspec.DecodeError as error:
            log.warning("passing over a message on %s: %s", store.UPDATES, error)
            return
        if update.member_id in self._strangers:
            return
        entry = self.members.get(update.member_id)
        if entry is None or update.version > entry.version + 1:
            await self._load(update.member_id)
        elif update.version == entry.version + 1:
            entry.version = update.version
            for tier in TIERS:
                self._index.add(update.member_id, tier, update.added.get(tier, ()))
                self._index.remove(update.member_id, tier, update.removed.get(tier, ()))

    async def _survey(self) -> None:
        """Finds who has come or expired, and whose updates were missed."""
        listed: Any = await self._redis.smembers(store.MEMBERS)
        ids = [member_id.decode(errors="replace") for member_id in listed]
        records: Any = await self._redis.mget(map(store.member_key, ids)) if ids else []
        self._strangers.intersection_update(ids)
        for member_id in self.members.keys() - ids:
            self._drop(member_id)
        for member_id, stored in zip(ids, records, strict=True):
            entry = self.members.get(member_id)
            if stored is None:
                self._drop(member_id)
                await self._redis.srem(store.MEMBERS, member_id)
            elif (record := self._read(member_id, stored)) and (
                entry is None or entry.version < record.version
            ):
                await self._load(member_id)

    def _drop(self, member_id: str) -> None:
        self.members.pop(member_id, None)
        self._index.drop(member_id)

    async def _load(self, member_id: str) -> None:
        batch = self._redis.pipeline()
        batch.get(store.member_key(member_id))
        for tier in TIERS:
            batch.smembers(store.pages_key(member_id, tier))
        stored, *tiers = await batch.execute()
        if stored is not None and (record := self._read(member_id, stored)):
            self.members[member_id] = Entry(record.address, record.version)
            for tier, pages in zip(TIERS, tiers, strict=True):
                self._index.replace(member_id, tier, set(pages))
            self._on_address(record.address)

    def _read(self, member_id: str, stored: bytes) -> store.Record | None:
        """Whoever can write to Redis must not be able to choose whom the router calls."""
        with contextlib.suppress(ValueError):
            record = msgspec.msgpack.decode(stored, type=store.Record)
            if self._trust.accepts(record.signature, "list", f"{member_id} {record.address}"):
                return record
        if member_id not in self._strangers:
            log.warning("passing over %a in Redis: it lacks this --cluster-token", member_id)
        self._strangers.add(member_id)
        return None
