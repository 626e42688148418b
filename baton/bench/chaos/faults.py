"""What is done to the services, and its undoing."""

import asyncio
import contextlib
import random
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from baton.bench.chaos.cluster import Cluster, Service

# One is over before the router notices it, and the other is not.
SPELLS = 1.0, 6.0
AIM_SECONDS = 1.0
IN_TRANSFER = {
    "prefill": "baton:fills_being_served",
    "decode": "sglang:num_decode_transfer_queue_reqs",
}


@dataclass(frozen=True)
class Fault:
    action: str
    victim: Service
    seconds: float
    # Whether it waits for the victim to be in the middle of a fill.
    aimed: bool

    async def strike(self) -> None:
        victim = self.victim
        await victim.series()  # Its counters may die with it.
        if self.aimed and (name := IN_TRANSFER.get(victim.role)):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(AIM_SECONDS):
                    while not (await victim.series())[name]:
                        await asyncio.sleep(0.001)
        if self.action == "partition":
            assert victim.host
            victim.host.plug(False)
        elif self.action == "freeze":
            victim.process.send_signal(signal.SIGSTOP)
        else:
            victim.is_meant_to_run = False
            victim.process.send_signal(signal.SIGKILL if self.action == "kill" else signal.SIGTERM)

    async def heal(self) -> None:
        victim = self.victim
        if victim.is_meant_to_run:
            await asyncio.sleep(self.seconds)
            victim.process.send_signal(signal.SIGCONT)
            if victim.host:
                victim.host.plug(True)
        else:
            await asyncio.to_thread(victim.process.wait)
            victim.start()


def draw_faults(rng: random.Random, cluster: Cluster) -> Iterator[Fault]:
    """From a shuffled deck, so that a short run too has every action on every role."""
    roles = "decode", "prefill", "tokenizer"
    deck = [*product(("kill", "freeze", "restart"), (*roles, "redis")), ("kill", "decode")]
    if cluster.of("decode")[0].host:
        deck += product(["partition"], roles)
    while True:
        for action, role in rng.sample(deck, len(deck)):
            seconds = rng.choices(SPELLS, weights=(1, 2))[0]
            aimed = role == "prefill" or rng.random() < 0.5
            yield Fault(action, rng.choice(cluster.of(role)), seconds, aimed)
