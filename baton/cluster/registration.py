"""Keeps a service's address and cached pages in Redis, off the step loop."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Collection

import msgspec

from baton.cluster import store
from baton.cluster.trust import Trust
from baton.config.settings import TIERS, Tier

RENEW_SECONDS = 2.0
BATCH_SECONDS = 0.02


class Registration:
    def __init__(self, redis_url: str, member_id: str, address: str, trust: Trust) -> None:
        # Live views.
        self.all_pages: dict[Tier, Collection[bytes]] = {}
        self._redis = store.connect(redis_url)
        self._id = member_id
        self._address, self._signature = address, trust.sign("list", f"{member_id} {address}")
        self._member = store.member_key(member_id)
        self._pages = {tier: store.pages_key(member_id, tier) for tier in TIERS}
        self._version = 0
        self._changes: defaultdict[Tier, dict[bytes, bool]] = defaultdict(dict)
        self._changed = asyncio.Event()

    def page_changed(self, tier: Tier, page_hash: bytes, held: bool) -> None:
        self._changes[tier][page_hash] = held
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
                await self._redis.delete(self._member, *self._pages.values())

    async def _write(self, afresh: bool) -> bool:
        """Sends the changes and renews the expiry. False if Redis had lost the earlier ones."""
        if afresh:  # No use listing every page for a Redis that is still away.
            self._changes.clear()
            await self._redis.ping()
        changes, self._changes = self._changes, defaultdict(dict)
        self._changed.clear()
        added = {tier: [key for key in of if of[key]] for tier, of in changes.items()}
        removed = {tier: [key for key in of if not of[key]] for tier, of in changes.items()}
        if afresh:
            added, removed = {tier: list(keys) for tier, keys in self.all_pages.items()}, {}
        # Starting afresh skips a version, which makes readers load the whole set.
        self._version += 2 if afresh else bool(changes)

        batch = self._redis.pipeline()
        record = msgspec.msgpack.encode(store.Record(self._address, self._version, self._signature))
        batch.set(self._member, record, ex=store.EXPIRY_SECONDS, get=True)
        batch.sadd(store.MEMBERS, self._id)
        for tier in self.all_pages:
            if afresh:
                batch.delete(self._pages[tier])
            if added.get(tier):
                batch.sadd(self._pages[tier], *added[tier])
            if removed.get(tier):
                batch.srem(self._pages[tier], *removed[tier])
            batch.expire(self._pages[tier], store.EXPIRY_SECONDS)
        batch.expire(store.MEMBERS, store.EXPIRY_SECONDS)
        if afresh or changes:
            update = store.Update(self._id, self._version, {} if afresh else added, removed)
            batch.publish(store.UPDATES, msgspec.msgpack.encode(update))
        earlier_record, *_ = await batch.execute()
        return afresh or earlier_record is not None
