"""Keeps one of the launcher's children running."""

import asyncio
import logging
import signal
import time
from collections.abc import Awaitable, Callable

from baton.cli.children import Child, stop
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
        self.may_restart, self.restarts = asyncio.Event(), 0
        self._starting = asyncio.Lock()

    @property
    def is_serving(self) -> bool:
        return self.child.process.returncode is None and not self.child.is_loading

    async def run(self) -> None:
        failures = 0
        while True:
            ready_at, ending = await self._attend()
            self._on_event(self, "exit", ending)
            if ready_at and time.monotonic() - ready_at >= STEADY_SECONDS:
                failures = 0
            while True:
                await self.may_restart.wait()
                pause, failures = PAUSES[min(failures, len(PAUSES) - 1)], failures + 1
                log.error("%s %s; it starts again in %d s", self.name, ending, pause)
                await asyncio.sleep(pause)
                await self.may_restart.wait()
                try:
                    async with self._starting:
                        self.child = await self._start()
                    self.restarts += 1
                    break
                except (StartupError, OSError) as error:
                    ending = f"did not start ({error})"

    async def retire(self, patience: float) -> None:
        """Until the child has handed its requests over and exited, for good."""
        self.may_restart.clear()
        async with self._starting:
            await stop([self.child], signal.SIGTERM, patience)

    async def _attend(self) -> tuple[float | None, str]:
        """Until the child has exited. Returns when it became ready, and how it ended."""
        child = self.child
        ready_at = None if child.line else time.monotonic()
        frost = asyncio.create_task(self._kill_if_frozen())
        try:
            async for event, text in child.events():
                if event == "ready":
                    ready_at = time.monotonic()
                self._on_event(self, event, text)
            ending = describe_exit(await child.process.wait())
            return ready_at, "was killed for being frozen" if frost.done() else ending
        finally:
            frost.cancel()

    async def _kill_if_frozen(self) -> None:
        seconds = 0
        while seconds < FROZEN_SECONDS:
            await asyncio.sleep(1)
            seconds = seconds + 1 if self.child.is_frozen else 0
        self.child.send(signal.SIGKILL)


def describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with {status}"
