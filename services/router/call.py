"""The answers to one client call, on their way to the task that writes them."""

import asyncio
from collections.abc import AsyncIterator, Callable

from baton.services.router.errors import RequestError
from baton.services.router.generation import Generation
from baton.services.router.request import Chunk

# Says whether it has dealt with the chunk. It runs amid all other requests, so it must not raise.
Shortcut = Callable[[Chunk], bool]

# With this many unread chunks, beyond two for each answer, a call's answers pause.
BACKLOG = 2048


class Call:
    """The answers of one prompt are adjacent."""

    def __init__(self) -> None:
        self.by_prompt: list[list[Generation]] = []
        self.generations: list[Generation] = []
        self._queue: asyncio.Queue[Chunk] = asyncio.Queue()
        self._shortcut: Shortcut | None = None
        self._paused: list[Generation] = []

    @property
    def is_probe(self) -> bool:
        return all(generation.request.is_probe for generation in self.generations)

    def deliver(self, chunk: Chunk) -> None:
        if chunk.finish or not self._shortcut or not self._shortcut(chunk):
            self._shortcut = None  # Until the reader has caught up, to keep the order.
            self._queue.put_nowait(chunk)
            lags = self._queue.qsize() > BACKLOG + 2 * len(self.generations)
            if lags and (generation := self.generations[chunk.index]).pause():
                self._paused.append(generation)

    async def chunks(self, shortcut: Shortcut | None = None) -> AsyncIterator[Chunk]:
        """Raises RequestError if an answer fails.

        While the reader waits, each chunk but an answer's last is first offered to the shortcut.
        Waking a task for every token would cost more than all else that is done for it.
        """
        unfinished = len(self.generations)
        while unfinished:
            while self._paused and self._queue.empty():
                self._paused.pop().resume()
            self._shortcut = shortcut if self._queue.empty() else None
            try:
                chunk = await self._queue.get()
            finally:
                self._shortcut = None
            if chunk.finish:
                unfinished -= 1
                if chunk.finish.status:
                    raise RequestError(None, chunk.finish.message, chunk.finish.status)
            yield chunk

    async def wait(self) -> None:
        async for _ in self.chunks():
            pass
