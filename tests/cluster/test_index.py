"""A worker's registration and a router's mirror, on a real Redis."""

import asyncio
import random
import shutil
from itertools import takewhile

import pytest
from redis import Redis

from baton.cluster import store
from baton.cluster.index import Index
from baton.cluster.mirror import Mirror
from baton.cluster.registration import Registration
from baton.cluster.trust import Trust
from baton.config.errors import StartupError
from baton.config.settings import TIERS, Settings
from tests.rig.certificates import make_certificate
from tests.rig.engines import eventually
from tests.rig.servers import TOKEN, free_port, redis_server

TRUST = Trust(Settings(cluster_token=TOKEN))


@pytest.fixture(params=["redis-server", "valkey-server"])
def redis(request):
    if not shutil.which(request.param):
        pytest.skip(f"{request.param} is not on the PATH")
    with redis_server(program=request.param) as running:
        yield running


def test_the_mirror_follows_changes_outages_and_departures(redis, monkeypatch):
    # Often enough to see the emptied Redis before the worker writes to it again.
    monkeypatch.setattr("baton.cluster.mirror.SURVEY_SECONDS", 0.2)
    held, addresses = {b"a"}, []

    async def main():
        worker = Registration(redis.url, "decode-1", "there:1", TRUST)
        worker.all_pages = {"device": held, "storage": {b"z"}}
        mirror = Mirror(redis.url, index := Index(10, float), TRUST, addresses.append)

        async def change(page, present):
            (held.add if present else held.remove)(page)
            worker.page_changed("device", page, present)
            await eventually(lambda: index.pages("decode-1", "device") == held)
            assert index.pages("decode-1", "storage") == {b"z"}

        async with asyncio.TaskGroup() as group:
            registering, following = (
                group.create_task(worker.run()),
                group.create_task(mirror.run()),
            )
            await change(b"b", True)
            await change(b"a", False)

            redis.running.stop()
            await eventually(lambda: mirror.outages.count == 1)
            assert index.pages("decode-1", "device") == held
            redis.start()
            await change(b"c", True)

            with Redis.from_url(redis.url) as direct:
                assert all(0 < direct.ttl(key) <= 15 for key in direct.scan_iter())
                direct.flushall()
            await eventually(lambda: not mirror.members)
            await change(b"d", True)

            registering.cancel()
            await eventually(lambda: not mirror.members)
            assert not index.reaches([b"b"]).any()
            following.cancel()

    asyncio.run(main())
    assert set(addresses) == {"there:1"}


@pytest.mark.parametrize("side", ["worker", "router"])
def test_both_sides_stop_whenever_they_are_cancelled(redis, side):
    async def main():
        for turns in range(150):
            worker = Registration(redis.url, "a", "b:1", TRUST)
            mirror = Mirror(redis.url, Index(10, float), TRUST, print)
            task = asyncio.create_task((worker if side == "worker" else mirror).run())
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task], timeout=5)
            assert task.cancelled(), turns

    asyncio.run(main())


def test_a_missed_update_makes_the_mirror_read_the_sets_again(redis):
    async def main():
        worker, held = Registration(redis.url, "decode-1", "there:1", TRUST), {b"a"}
        worker.all_pages = {"host": held}
        mirror = Mirror(redis.url, index := Index(10, float), TRUST, print)
        tasks = [asyncio.create_task(side.run()) for side in (worker, mirror)]
        await eventually(lambda: index.pages("decode-1", "host") == held)
        index.replace("decode-1", "host", {b"stale"})
        mirror.members["decode-1"].version -= 1
        with Redis.from_url(redis.url) as direct:
            direct.publish(store.UPDATES, b"not an update")
        held.add(b"b")
        worker.page_changed("host", b"b", True)
        await eventually(lambda: index.pages("decode-1", "host") == held)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    asyncio.run(main())


def test_a_password_and_tls_come_from_the_url(tmp_path):
    (certificate, key), port = make_certificate(tmp_path, "IP:127.0.0.1"), free_port()
    tls = "--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key

    async def main():
        url = f"rediss://:p%40ss@127.0.0.1:{port}/3?ssl_ca_certs={certificate}"
        worker = Registration(url, "decode-1", "there:1", TRUST)
        worker.all_pages = {"device": {b"a"}}
        mirror = Mirror(url, index := Index(10, float), TRUST, print)
        stranger = Mirror(url.replace("p%40ss", "wrong"), Index(10, float), TRUST, print)
        tasks = [asyncio.create_task(side.run()) for side in (worker, mirror, stranger)]
        await eventually(lambda: index.pages("decode-1", "device") and stranger.outages.count)
        assert (mirror.outages.count, stranger.members) == (0, {})
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    with redis_server(*tls, "--tls-auth-clients", "no", "--requirepass", "p@ss"):
        asyncio.run(main())


def test_a_misspelt_option_of_the_url_stops_the_start():
    with pytest.raises(StartupError, match=r"--redis-url.*ssl_ca_cert"):
        Mirror("rediss://127.0.0.1:1?ssl_ca_cert=x", Index(10, float), TRUST, print)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("holes", [False, True])
def test_the_reach_of_every_worker_equals_a_plain_count(seed, holes, monkeypatch):
    if holes:  # A stride passes over those that are shorter than itself.
        monkeypatch.setattr("baton.cluster.index.STRIDE", 1)
    rng, index, path = random.Random(seed), Index(10, float), [bytes([n]) for n in range(70)]
    storages = {f"w{n}": rng.choice(["", f"own{n}", "shared"]) for n in range(rng.randint(1, 20))}
    index.add("gone", "device", path)
    index.guess("gone", path)
    index.drop("gone")
    slots = index.seat(storages, 1000)
    truth = {(worker, layer): set() for worker in storages for layer in (*TIERS, "guess")}
    for _ in range(150):
        worker, layer = rng.choice(list(truth))
        keys = path[rng.choice([0, rng.randrange(70) * holes]) : rng.randrange(71)]
        if layer == "guess":
            index.guess(worker, keys)
        elif layer == "storage" and not storages[worker]:
            continue
        elif rng.random() < 0.3:
            gone = keys[-2:] if holes else path[len(keys) :]
            index.remove(worker, layer, gone)
            truth[worker, layer] -= set(gone)
            continue
        else:
            index.add(worker, layer, keys)
        truth[worker, layer] |= set(keys)

    for worker, reaches in zip(storages, index.reaches(path)[:, slots].T.tolist(), strict=True):
        held, counts = set(), []
        for layer in (*TIERS, "guess"):
            sharing = [w for w in storages if storages[w] == storages[worker]]
            held.update(*(truth[w, layer] for w in (sharing if layer == "storage" else [worker])))
            counts.append(len(list(takewhile(held.__contains__, path))))
        assert reaches == counts


def test_guesses_expire_and_are_bounded():
    now = [0.0]
    index = Index(5, lambda: now[0])
    index.seat({"w": ""}, most_guesses=2)
    index.guess("w", [b"a"])
    assert index.reaches([b"a"])[3, 0] == 1
    now[0] = 11
    assert index.reaches([b"a"])[3, 0] == 0
    for page in range(9):
        index.guess("w", [bytes([page])])
    assert [index.reaches([bytes([page])])[3, 0] for page in (0, 8)] == [0, 1]
