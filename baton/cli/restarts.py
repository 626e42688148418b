"""Keeps one of the launcher's children running."""

import asyncio
import logging
import signal
import time
from collections.abc import Awaitable, Callable

from baton.cli.children import Child
from baton.config.errors import StartupError

log = logging.getLogger(__name__)

# Seconds before each further start. A child that has served for a while begins again at the first.
PAUSES = (0, 1, 2, 4, 8, 16, 30)
STEADY_SECONDS = 10.0
# By then routers have moved its requests. Only its death frees its memory and its address.
FROZEN_SECONDS = 10


class Keeper:
    def __init__(
        self,
        child: Child,
        start: Callable[[], Awaitable[Child]],
        on_event: Callable[["Keeper", str, str], None],
    ) -> None:
        self.child, self._start, self._on_event = child, start, on_event
        self.name, self.role = child.name, child.role
        self.restarts = False
        self._failures = 0

    async def run(self) -> None:
        while True:
            ready_at, ending = await self._attend()
            self._on_event(self, "exit", ending)
            if ready_at and time.monotonic() - ready_at >= STEADY_SECONDS:
                self._failures = 0
            while not await self._restart(ending):
                if not self.restarts:
                    return
                ending = "did not start"

    async def _attend(self) -> tuple[float | None, str]:
        """Until the child has exited. Returns when it became ready, and how it ended."""
        child = self.child
        ready_at = None if child.line else time.monotonic()
        frost = asyncio.create_task(self._kill_if_frozen())
        try:
            async for event, text in child.events():
                if event == "ready":
                    ready_at, child.is_loading = time.monotonic(), False
                self._on_event(self, event, text)
            status = await child.process.wait()
            return ready_at, "was killed for being frozen" if frost.done() else describe_exit(
                status
            )
        finally:
            frost.cancel()

    async def _kill_if_frozen(self) -> None:
        seconds = 0
        while seconds < FROZEN_SECONDS:
            await asyncio.sleep(1)
            seconds = seconds + 1 if self.child.is_frozen else 0
        self.child.send(signal.SIGKILL)

    async def _restart(self, ending: str) -> bool:
        if self.restarts:
            pause = PAUSES[min(self._failures, len(PAUSES) - 1)]
            self._failures += 1
            log.error("%s %s; it starts again in %d s", self.name, ending, pause)
            await asyncio.sleep(pause)
        if not self.restarts:
            return False
        try:
            self.child = await self._start()
        except (StartupError, OSError) as error:
            log.error("%s: %s", self.name, error)
            return False
        return True


def describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
