"""Keeps a service's address and cached pages in Redis, off the step loop."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

import msgspec

from baton.cluster import store

RENEW_SECONDS = 2.0
BATCH_SECONDS = 0.02


class Registration:
    def __init__(self, redis_url: str, member_id: str, address: str) -> None:
        self.all_pages: Callable[[], Iterable[bytes]] = tuple
        self._redis = store.connect(redis_url)
        self._id = member_id
        self._address = address
        self._keys = store.member_key(member_id), store.pages_key(member_id)
        self._version = 0
        self._changes: dict[bytes, bool] = {}
        self._changed = asyncio.Event()

    def page_changed(self, page_hash: bytes, held: bool) -> None:
        self._changes[page_hash] = held
        self._changed.set()

    async def run(self) -> None:
        outages, intact = store.OutageLog(), False
        try:
            while True:
                try:
                    intact = await self._write(afresh=not intact)
                except store.OUTAGE as error:
                    outages.down(error)
                    intact = False
                    await asyncio.sleep(store.RETRY_SECONDS)
                    continue
                finally:
                    store.heed_cancellation()
                outages.up()
                if intact:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(RENEW_SECONDS):
                            await self._changed.wait()
                await asyncio.sleep(BATCH_SECONDS)
        finally:
            with contextlib.suppress(*store.OUTAGE):
                await self._redis.delete(*self._keys)

    async def _write(self, afresh: bool) -> bool:
        """Sends the changes and renews the expiry. False if Redis had lost the earlier ones."""
        changes = dict.fromkeys(self.all_pages(), True) if afresh else self._changes
        self._changes = {}
        self._changed.clear()
        added = [page for page, held in changes.items() if held]
        removed = [page for page, held in changes.items() if not held]
        # Starting afresh skips a version, which makes readers load the whole set.
        self._version += 2 if afresh else bool(changes)

        member, pages = self._keys
        batch = self._redis.pipeline()
        record = msgspec.msgpack.encode(store.Record(self._address, self._version))
        batch.set(member, record, ex=store.EXPIRY_SECONDS, get=True)
        batch.sadd(store.MEMBERS, self._id)
        if afresh:
            batch.delete(pages)
        if added:
            batch.sadd(pages, *added)
        if removed:
            batch.srem(pages, *removed)
        batch.expire(pages, store.EXPIRY_SECONDS)
        batch.expire(store.MEMBERS, store.EXPIRY_SECONDS)
        if afresh or changes:
            update = store.Update(self._id, self._version, [] if afresh else added, removed)
            batch.publish(store.UPDATES, msgspec.msgpack.encode(update))
        earlier_record, *_ = await batch.execute()
        return afresh or earlier_record is not None
