"""`baton serve`: starts each service as a process, keeps them running, and stops them together."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import tempfile
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from baton.cli.children import STOP_SECONDS, Child, start_redis, start_service, stop
from baton.cli.progress import Board
from baton.cli.restarts import Keeper
from baton.cli.topology import (
    Service,
    first_to_start,
    leads_elsewhere,
    of_role,
    plan_services,
    settle,
)
from baton.cluster.trust import Trust
from baton.config.cache import check_cache_flags
from baton.config.errors import StartupError
from baton.config.host import listen, redis_program
from baton.config.mesh import Mesh, check_parallel_flags
from baton.config.settings import Role, Settings
from baton.config.tls import cluster_certificates, gateway_certificates
from baton.deploy.scaling import Scaling
from baton.models.source import draft_settings, fetch_model, fetch_tokenizer, read_config
from baton.services.router import infilling

log = logging.getLogger(__name__)

# A Unix socket's whole path may have about 100 bytes.
LONGEST_FOLDER = 88
NO_REDIS = (
    "found no redis-server or valkey-server, so the router guesses where pages are cached; "
    "install one (apt install redis-server, brew install redis) or pass --redis-url"
)
NO_STATE = (
    "workers lead on several machines, so updates, new adapters and pauses are refused "
    "unless all get a --state-dir that they share"
)


def serve(settings: Settings, scaling: Scaling | None = None) -> int:
    """With `scaling`, the settings' counts of workers are the most that there will be."""
    # What can fail is tried before a download, and in the order of its cost.
    if scaling and settings.nnodes > 1 and not all(b.is_fixed for b in scaling.bounds.values()):
        raise StartupError("--nnodes needs fixed numbers of workers, the same on every machine")
    if not settings.node_rank:
        with listen(settings.host, settings.port_for("router"), "--port"):
            listen(settings.host, settings.public_grpc_port, "--grpc-port").close()
    settings = prepare(settings)
    with private_folder() as folder:
        kind = Outpost if settings.node_rank else Launcher
        return asyncio.run(kind(settings, folder, scaling).run())


def prepare(settings: Settings) -> Settings:
    """Checks the flags, settles what they leave open, and fetches the model."""
    check_parallel_flags(settings, "decode")
    check_parallel_flags(settings, "prefill")
    check_cache_flags(settings)
    settings.check_speculation()
    settings.listed_adapters()
    infilling.check(settings)
    gateway_certificates(settings)
    cluster_certificates(settings)
    if not settings.cluster_token:
        if settings.redis_url or settings.worker_urls:
            log.warning("no other service can join, unless all get the same BATON_CLUSTER_TOKEN")
        settings = replace(settings, cluster_token=secrets.token_hex(32))
    settings = settle(settings)
    if leads_elsewhere(settings) and not settings.state_dir:
        log.warning(NO_STATE)
    read_config(settings)
    if not (settings.skip_tokenizer_init or settings.node_rank):
        fetch_tokenizer(settings)
    for each in filter(None, [draft_settings(settings), settings]):
        fetch_model(each)
    return settings


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """Only its owner can enter it, and so reach the sockets in it."""
    with tempfile.TemporaryDirectory(prefix="baton-") as folder:
        if len(os.fsencode(folder)) > LONGEST_FOLDER:
            raise StartupError(f"{folder} is too long a path for sockets: set a shorter TMPDIR")
        yield Path(folder)


class Launcher:
    def __init__(self, settings: Settings, folder: Path, scaling: Scaling | None) -> None:
        self._settings, self._folder, self._scaling = settings, folder, scaling
        self._planned: list[Service] = []
        self._keepers: dict[Keeper, asyncio.Task[None]] = {}
        self._events: asyncio.Queue[tuple[Keeper | None, str, str]] = asyncio.Queue()

    async def run(self) -> int:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            event = None, "signal", number.name
            asyncio.get_running_loop().add_signal_handler(number, self._events.put_nowait, event)
        try:
            await self._start()
            with contextlib.closing(Board(self._logs_progress())) as board:
                banner = await self._wait_until_ready(board)
            if banner is not None:
                self._announce(board, banner)
                if await self._supervise() == "SIGTERM":
                    await self._drain()
            return 0
        finally:
            for keeper in self._keepers:
                keeper.may_restart.clear()
            await self._stop(lambda role: role == "router")
            await self._stop(lambda role: role != "redis")
            await self._stop(lambda role: True)

    def _logs_progress(self) -> bool:
        return self._settings.log_format == "json"

    def _announce(self, board: Board, banner: str) -> None:
        board.announce(banner)

    async def _start(self) -> None:
        private_redis = None
        if not self._settings.redis_url:
            if program := redis_program():
                start = partial(start_redis, program, path := self._folder / "redis")
                self._keep(await start(), start)
                private_redis = f"unix://{quote(str(path))}"
            else:
                log.warning(NO_REDIS)
        self._planned = plan_services(self._settings, self._folder, private_redis)
        bounds = self._scaling.bounds if self._scaling else {}
        router, *others = first_to_start(self._planned, {r: bounds[r].fewest for r in bounds})
        await self._start_router(router)
        for service in others:
            await self._launch(service)

    async def _start_router(self, router: Service) -> None:
        await self._launch(router)

    async def _launch(self, service: Service) -> Keeper:
        name, role, settings = service
        # A router that comes back must not wait for a service that does not.
        again = replace(settings, wait_for_services=1) if role == "router" else settings
        return self._keep(await start_service(*service), partial(start_service, name, role, again))

    def _keep(self, child: Child, start: Callable[[], Awaitable[Child]]) -> Keeper:
        keeper = Keeper(child, start, lambda *event: self._events.put_nowait(event))
        task = self._keepers[keeper] = asyncio.create_task(keeper.run())
        task.add_done_callback(lambda _: self._events.put_nowait((keeper, "fault", "")))
        return keeper

    async def _wait_until_ready(self, board: Board) -> str | None:
        """The router's banner, or None if a signal came first."""
        loading, banner = [keeper for keeper in self._keepers if keeper.child.line], ""
        for keeper in loading:
            board.show(keeper.name, "starting")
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

    async def _supervise(self) -> str:
        """Until a signal comes, whose name it returns."""
        for each in self._keepers:
            each.may_restart.set()
        async with asyncio.TaskGroup() as group:
            scalers = [group.create_task(scaler) for scaler in self._scalers()]
            while True:
                keeper, event, text = await self._events.get()
                if keeper is None:
                    for scaler in scalers:
                        scaler.cancel()
                    return text
                if event == "fault" and keeper in self._keepers:
                    self._keepers[keeper].result()
                elif event == "error":
                    log.error("%s: %s", keeper.name, text)
                elif event == "ready":
                    log.info("%s is ready%s", keeper.name, " again" if keeper.restarts else "")

    def _scalers(self) -> Iterator[Coroutine[Any, Any, None]]:
        if not self._scaling:
            return
        # Children are forked only to run another program, so gRPC need not prepare for that.
        os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
        from baton.cli.autoscaler import Autoscaler

        for role, bounds in self._scaling.bounds.items():
            if not bounds.is_fixed:
                add, trust = partial(self._add_worker, role), Trust(self._settings)
                scaler = Autoscaler(role, self._scaling, trust, add, self._retire)
                yield scaler.run([keeper for keeper in self._keepers if keeper.role == role])

    async def _add_worker(self, role: Role, place: int) -> Keeper:
        keeper = await self._launch(of_role(self._planned, role)[place])
        keeper.may_restart.set()
        return keeper

    async def _retire(self, keeper: Keeper) -> None:
        await keeper.retire(self._settings.drain_timeout + STOP_SECONDS)
        self._keepers.pop(keeper).cancel()

    def _drains(self, role: str) -> bool:
        return role == "router"

    async def _drain(self) -> None:
        """Until the requests have finished, or another signal comes."""
        keepers = [keeper for keeper in self._keepers if self._drains(keeper.role)]
        for keeper in keepers:
            keeper.may_restart.clear()
        busy = {keeper for keeper in keepers if keeper.is_serving}
        for keeper in busy:
            keeper.child.send(signal.SIGTERM)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_timeout + STOP_SECONDS):
                while busy and (sender := (await self._events.get())[0]):
                    busy.discard(sender)

    async def _stop(self, chosen: Callable[[str], bool]) -> None:
        children = [keeper.child for keeper in self._keepers if chosen(keeper.role)]
        await stop(children, signal.SIGINT, STOP_SECONDS)


class Outpost(Launcher):
    """On a machine other than the first, which has only its part of each worker."""

    async def _start(self) -> None:
        for service in plan_services(self._settings, self._folder, None):
            await self._launch(service)

    def _announce(self, board: Board, banner: str) -> None:
        settings, parts = self._settings, []
        for keeper in self._keepers:
            mesh = Mesh.of(settings, "decode" if keeper.role == "decode" else "prefill")
            last = mesh.rank + mesh.per_node - 1
            ranks = f"ranks {mesh.rank} to {last}" if mesh.per_node > 1 else f"rank {last}"
            parts.append(f"{ranks} of {keeper.name}")
        board.announce(
            f"Baton is ready on machine {settings.node_rank} of {settings.nnodes}, "
            f"with {' and '.join(parts)}; requests go to machine 0"
        )

    def _drains(self, role: str) -> bool:
        return True
