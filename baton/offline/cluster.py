"""A router in this process, with services that a supervisor starts for it and keeps running."""

import asyncio
import contextlib
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from baton.cluster.member import first_of
from baton.cluster.tracing import TRACING
from baton.config.errors import StartupError
from baton.config.flags import read_settings, to_environment
from baton.config.logs import TextLines
from baton.config.settings import Settings
from baton.services.router.router import Router

log = logging.getLogger(__name__)

# The program is the only client, and feeds its batches a few at a time.
DEFAULTS = {"log_level": "warning", "max_queued_requests": 2**30, "max_batch_answers": 2**30}
STOP_SECONDS = 20.0


def settings_for(given: Mapping[str, Any]) -> Settings:
    settings = read_settings(given, os.environ, DEFAULTS)
    if settings.disaggregation_mode != "null":
        raise StartupError("--disaggregation-mode is for servers; this starts both roles")
    if settings.node_rank:
        raise StartupError(
            "--node-rank: requests go to machine 0; on the others, run `baton serve` with its flags"
        )
    return settings


class Supervisor:
    """The process of baton.cli.supervisor. Nothing of the program's own code runs in it."""

    def __init__(self, settings: Settings) -> None:
        self.folder: Path | None = None
        self._line, theirs = socket.socketpair()
        with theirs:
            arguments = "-P", "-m", "baton.cli.supervisor", str(theirs.fileno()), str(os.getpid())
            # In a session of its own, so that Ctrl-C ends only the call that it interrupts.
            self._process = subprocess.Popen(
                [sys.executable, *arguments],
                env=os.environ | to_environment(settings),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )

    async def __aenter__(self) -> "Supervisor":
        self._reader, self._writer = await asyncio.open_connection(sock=self._line, limit=1 << 24)
        return self

    async def next_event(self) -> Any:
        line = await self._reader.readline()
        event, content = (
            json.loads(line) if line else ("error", "the services' supervisor has ended")
        )
        if event == "error":
            raise StartupError(content)
        return content

    async def __aexit__(self, *exception: object) -> None:
        self._process.send_signal(signal.SIGINT)
        deadline = time.monotonic() + STOP_SECONDS
        while self._process.poll() is None:
            if time.monotonic() > deadline:
                self._process.kill()
            await asyncio.sleep(0.01)
        self._writer.close()
        if self.folder:  # It is left only if the supervisor was killed.
            shutil.rmtree(self.folder, ignore_errors=True)


@contextlib.asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Router]:
    """Raises StartupError. After the block, every process has ended."""
    show_logs(settings)
    TRACING.start("router", settings)
    async with Supervisor(settings) as supervisor:
        router = Router(read_settings({}, await supervisor.next_event()), time.monotonic)
        supervisor.folder = Path(str(router.settings.socket)).parent
        tasks = [asyncio.create_task(router.roster.run())]
        try:
            await supervisor.next_event()
            await first_of(router.start(), supervisor.next_event())
            tasks.append(asyncio.create_task(fail_without(supervisor, router)))
            yield router
        finally:
            close(router, "the engine has been shut down")
            await router.archive.close()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            TRACING.flush()


async def fail_without(supervisor: Supervisor, router: Router) -> None:
    try:
        await supervisor.next_event()
    except StartupError as error:
        log.error("%s", error)
        close(router, str(error))


def close(router: Router, reason: str) -> None:
    router.phase = "draining"
    router.fail_all(reason)
    router.roster.tokenizer_post.give_up()


def show_logs(settings: Settings) -> None:
    """Python shows warnings by itself. A program that has handlers keeps them."""
    logger = logging.getLogger("baton")
    logger.setLevel(settings.log_level.upper())
    if logger.level < logging.WARNING and not logger.hasHandlers():
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(TextLines("router"))
