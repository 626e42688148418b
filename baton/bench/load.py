"""Plays one round of a workload against anything that answers turns."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from baton.bench.workloads import Chat, Turn


@dataclass(frozen=True)
class Answer:
    # Seconds after sending: when each event with tokens came, and when the answer ended.
    events: Sequence[float]
    seconds: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None = None


@dataclass(frozen=True)
class Round:
    seconds: float
    answers: Sequence[Answer]
    failures: Sequence[str]


class RequestFailed(Exception):
    """Its text is the reason under which the request is counted."""


async def play(
    chats: Sequence[Chat],
    concurrency: int | None,
    send: Callable[[Turn], Awaitable[Answer]],
    on_request: Callable[[], None] = lambda: None,
) -> Round:
    answers: list[Answer] = []
    failures: list[str] = []
    places = asyncio.Semaphore(concurrency or len(chats))

    async def converse(chat: Chat) -> None:
        await asyncio.sleep(began + chat.arrival - time.perf_counter())
        async with places:
            for turn in chat.turns:
                try:
                    answers.append(await send(turn))
                except RequestFailed as failure:
                    failures.append(str(failure))
                on_request()

    began = time.perf_counter()
    await asyncio.gather(*map(converse, chats))
    return Round(time.perf_counter() - began, answers, failures)
