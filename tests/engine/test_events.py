"""The KV event stream, as a ZeroMQ client sees it."""

from itertools import dropwhile

import msgspec
import pytest
import zmq.asyncio

from baton.config.errors import StartupError
from baton.config.settings import Settings
from baton.engine.events import EventStream
from baton.engine.request import Request
from tests.rig.engines import eventually, generate, in_loop, worker
from tests.rig.models import token_ids
from tests.rig.servers import free_port


@in_loop
async def test_a_subscriber_can_follow_the_tiers_and_replay_what_it_missed(tiny):
    port, replay_port, prompt = free_port(), free_port(), token_ids(40, seed=0)
    config = {
        "publisher": "zmq",
        "endpoint": f"tcp://127.0.0.1:{port}",
        "bind": True,
        "replay_endpoint": f"tcp://127.0.0.1:{replay_port}",
        "topic": "kv",
    }
    flags = {"kv_events_config": config, "worker_rank": 1, "enable_hierarchical_cache": True}
    context = zmq.asyncio.Context()
    async with worker("decode", tiny, **flags) as member:
        subscriber, asker = context.socket(zmq.SUB), context.socket(zmq.DEALER)
        subscriber.subscribe(b"kv")
        subscriber.connect(f"tcp://127.0.0.1:{port + 1}")
        asker.connect(f"tcp://127.0.0.1:{replay_port + 1}")
        while not await subscriber.poll(100):  # A subscription takes a moment to arrive.
            await member.engine.flush_cache(1)
        await generate(member.engine, Request(prompt, 1))
        await eventually(lambda: len(member.engine.tiers.host.cache.cached) == 2)
        await member.engine.flush_cache(5)

        messages, events = [], []
        while len(events) < 9:
            messages.append(await subscriber.recv_multipart())
            seconds, more, rank = msgspec.msgpack.decode(messages[-1][2])
            assert (type(seconds), rank) == (float, 1)
            events = list(dropwhile({"type": "AllBlocksCleared"}.__eq__, events + more))
        await asker.send_multipart([b"", b"junk"])
        await asker.send_multipart([b"", messages[0][1]])
        for message in [*messages, [b"", b"\xff" * 8, b""]]:
            assert await asker.recv_multipart() == [b"", *message]
        hashes = member.engine.scheduler.paging.hashes([], prompt, "")
    context.destroy(linger=0)

    first, second = (int.from_bytes(page[:8], "big", signed=True) for page in hashes)
    blocks = (first, None, prompt[:16]), (second, first, prompt[16:32])
    assert events == [
        *(
            {
                "type": "BlockStored",
                "block_hashes": [block],
                "parent_block_hash": parent,
                "token_ids": tokens,
                "block_size": 16,
                "lora_id": None,
                "medium": medium,
            }
            for medium in ("GPU", "CPU_PINNED")
            for block, parent, tokens in blocks
        ),
        *(
            {"type": "BlockRemoved", "block_hashes": [block], "medium": medium}
            for medium in ("GPU", "CPU_PINNED")
            for block in (second, first)
        ),
        {"type": "AllBlocksCleared"},
    ]
    numbers = [int.from_bytes(number) for _, number, _ in messages]
    assert numbers == list(range(numbers[0], numbers[-1] + 1))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"publisher": "kafka"}, "kafka"),
        ({"topics": ""}, "topics"),
        ({"format": "dynamo"}, "dynamo"),
        ({"publisher": "zmq", "endpoint": "nowhere"}, "cannot use an endpoint"),
    ],
)
def test_a_bad_config_is_named(config, words):
    with pytest.raises(StartupError, match=f"--kv-events-config.*{words}"):
        EventStream.open(Settings(kv_events_config=config))
