"""`baton serve`: starts every service as a process of its own, and stops them together."""

import asyncio
import contextlib
import logging
import os
import signal
import tempfile
from pathlib import Path

from baton.cli.children import Child, start_redis, start_service
from baton.cli.progress import Board
from baton.cli.topology import plan_services, settle
from baton.config.cache import check_cache_flags
from baton.config.errors import StartupError
from baton.config.host import listen
from baton.config.settings import Settings
from baton.models.source import fetch_model, fetch_tokenizer, read_config

log = logging.getLogger(__name__)

STOP_SECONDS = 3.0
# A Unix socket's whole path may have about 100 bytes.
LONGEST_FOLDER = 88
# Without a prefill worker or Redis, requests still succeed.
NEEDED_ROLES = ("router", "tokenizer", "decode")
NO_REDIS = (
    "found no redis-server or valkey-server, so the router guesses where pages are cached; "
    "install one (apt install redis-server, brew install redis) or pass --redis-url"
)


def serve(settings: Settings) -> int:
    # What can fail is tried before a download, and in the order of its cost.
    with listen(settings.host, settings.port_for("router"), "--port"):
        listen(settings.host, settings.public_grpc_port, "--grpc-port").close()
    check_cache_flags(settings)
    settings = settle(settings)
    read_config(settings)
    if not settings.skip_tokenizer_init:
        fetch_tokenizer(settings)
    fetch_model(settings)
    # Only its owner can enter this folder, and so reach the sockets in it.
    with tempfile.TemporaryDirectory(prefix="baton-") as folder:
        if len(os.fsencode(folder)) > LONGEST_FOLDER:
            raise StartupError(f"{folder} is too long a path for sockets: set a shorter TMPDIR")
        return asyncio.run(Launcher(settings, Path(folder)).run())


class Launcher:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self._settings, self._folder = settings, folder
        self._children: list[Child] = []
        self._events: asyncio.Queue[tuple[Child | None, str, str]] = asyncio.Queue()
        self._watchers: list[asyncio.Task[None]] = []

    async def run(self) -> int:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            event = None, "signal", number.name
            asyncio.get_running_loop().add_signal_handler(number, self._events.put_nowait, event)
        try:
            await self._start()
            with contextlib.closing(Board()) as board:
                banner = await self._wait_until_ready(board)
            if banner:
                print(banner, flush=True)
                await self._supervise()
            return 0
        finally:
            await self._stop([child for child in self._children if child.role == "router"])
            await self._stop([child for child in self._children if child.role != "redis"])
            await self._stop(self._children)

    async def _start(self) -> None:
        private_redis = None
        if not self._settings.redis_url:
            if started := await start_redis(self._folder):
                redis, private_redis = started
                self._adopt(redis)
            else:
                log.warning(NO_REDIS)
        for service in plan_services(self._settings, self._folder, private_redis):
            self._adopt(await start_service(*service))

    def _adopt(self, child: Child) -> None:
        async def watch() -> None:
            async for event, text in child.events():
                self._events.put_nowait((child, event, text))
            self._events.put_nowait((child, "exit", describe_exit(await child.process.wait())))

        self._children.append(child)
        self._watchers.append(asyncio.create_task(watch()))

    async def _wait_until_ready(self, board: Board) -> str | None:
        """The router's banner, or None if a signal came first."""
        loading, banner = {child for child in self._children if child.line}, None
        for child in filter(loading.__contains__, self._children):
            board.show(child.name, "starting")
        while loading:
            sender, event, text = await self._events.get()
            if sender is None:
                return None
            if event in ("error", "exit"):
                raise StartupError(text if event == "error" else f"{sender.name} {text}")
            board.show(sender.name, "ready" if event == "ready" else text, event == "ready")
            if event == "ready":
                loading.remove(sender)
                banner = text if sender.role == "router" else banner
        return banner

    async def _supervise(self) -> None:
        while True:
            child, event, text = await self._events.get()
            if child is None:
                if text == "SIGTERM":
                    await self._drain()
                return
            if event != "exit":
                log.error("%s: %s", child.name, text)
                continue
            others = (c for c in self._children if c.role == child.role)
            if child.role in NEEDED_ROLES and all(c.process.returncode is not None for c in others):
                raise StartupError(f"{child.name} {text}, so the server stops")
            log.error("%s %s; serving goes on without it", child.name, text)

    async def _drain(self) -> None:
        """Until the router has finished its requests, or another signal comes."""
        router = next(child for child in self._children if child.role == "router")
        router.send(signal.SIGTERM)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_timeout + STOP_SECONDS):
                while (await self._events.get())[0] not in (None, router):
                    pass

    async def _stop(self, children: list[Child]) -> None:
        for number in (signal.SIGINT, signal.SIGKILL):
            for child in children:
                child.send(number)
            with contextlib.suppress(TimeoutError):
                exits = asyncio.gather(*(child.process.wait() for child in children))
                await asyncio.wait_for(exits, STOP_SECONDS)


def describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
