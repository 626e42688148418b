"""A worker's registration and a router's mirror, on a real Redis."""

import asyncio

import pytest
from redis import Redis

from baton.cluster.mirror import Mirror
from baton.cluster.registration import Registration
from tests.rig.engines import eventually


def test_the_mirror_follows_changes_outages_and_departures(redis, monkeypatch):
    # Often enough to see the emptied Redis before the worker writes to it again.
    monkeypatch.setattr("baton.cluster.mirror.SURVEY_SECONDS", 0.2)
    held, addresses = {b"a"}, []

    async def main():
        worker = Registration(redis.url, "decode-1", "there:1")
        worker.all_pages = held.copy
        mirror = Mirror(redis.url, addresses.append)

        async def change(page, present):
            (held.add if present else held.remove)(page)
            worker.page_changed(page, present)
            await eventually(
                lambda: "decode-1" in mirror.members and mirror.members["decode-1"].pages == held
            )

        async with asyncio.TaskGroup() as group:
            registering, following = (
                group.create_task(worker.run()),
                group.create_task(mirror.run()),
            )
            await change(b"b", True)
            await change(b"a", False)

            redis.running.stop()
            await eventually(lambda: mirror.outages.count == 1)
            assert mirror.members["decode-1"].pages == held
            redis.start()
            await change(b"c", True)

            with Redis.from_url(redis.url) as direct:
                assert all(0 < direct.ttl(key) <= 15 for key in direct.scan_iter())
                direct.flushall()
            await eventually(lambda: not mirror.members)
            await change(b"d", True)

            registering.cancel()
            await eventually(lambda: not mirror.members)
            following.cancel()

    asyncio.run(main())
    assert set(addresses) == {"there:1"}


@pytest.mark.parametrize("side", ["worker", "router"])
def test_both_sides_stop_whenever_they_are_cancelled(redis, side):
    async def main():
        for turns in range(150):
            worker, mirror = Registration(redis.url, "a", "b:1"), Mirror(redis.url, print)
            task = asyncio.create_task((worker if side == "worker" else mirror).run())
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task], timeout=5)
            assert task.cancelled(), turns

    asyncio.run(main())
