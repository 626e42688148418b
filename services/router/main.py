"""Starts the router's two doors, and drains them at the end."""

import asyncio
import logging
import signal
import time

from aiohttp import web

from baton.cluster.member import freeze_heap, stop_signal
from baton.cluster.parent import report
from baton.cluster.rpc import RpcServer, free_address
from baton.config.errors import StartupError
from baton.config.host import listen
from baton.config.settings import Settings
from baton.protos.router_pb2_grpc import add_RouterServicer_to_server
from baton.services.router.admission import MOST_BYTES
from baton.services.router.errors import RequestError
from baton.services.router.grpc_api import RouterService
from baton.services.router.http.app import make_app
from baton.services.router.info import banner
from baton.services.router.request import read_sampling
from baton.services.router.router import Router

# For answers that have ended to reach their clients.
CLOSE_SECONDS = 1.0


def check(settings: Settings) -> None:
    if not settings.redis_url and not settings.worker_urls:
        raise StartupError("the router needs --redis-url or --worker-urls to find its services")
    if settings.port == 0:
        raise StartupError("the router needs a fixed --port")
    try:
        read_sampling(settings.preferred_sampling_params or {})
    except RequestError as error:
        raise StartupError(f"--preferred-sampling-params: {error}") from None


async def main(settings: Settings) -> None:
    check(settings)
    router = Router(settings, time.monotonic)
    http_socket = listen(settings.host, settings.port_for("router"), "--port")
    address = free_address(settings.host, settings.public_grpc_port, "--grpc-port")
    rpc = RpcServer(address, MOST_BYTES)
    rpc.add("Router", add_RouterServicer_to_server, RouterService(router))
    await rpc.start(serving=False)

    access_log = logging.getLogger("baton.http")
    access_log.setLevel((settings.log_level_http or settings.log_level).upper())
    http = web.AppRunner(
        make_app(router),
        # A client that leaves cancels its handler, which aborts its work.
        handler_cancellation=True,
        auto_decompress=False,
        shutdown_timeout=CLOSE_SECONDS,
        access_log=access_log,
        access_log_format='%a "%r" %s %Tfs',
    )
    await http.setup()
    await web.SockSite(http, http_socket, backlog=2048).start()

    async with asyncio.TaskGroup() as group:

        def publish_health() -> None:
            group.create_task(rpc.set_serving(router.ready))

        async def start() -> None:
            report("progress", "waiting for the other services")
            await router.start()
            freeze_heap()
            await rpc.set_serving(router.ready)
            report("ready", banner(router))

        router.roster.on_change = publish_health
        roster, starting = group.create_task(router.roster.run()), group.create_task(start())
        received = await stop_signal()
        starting.cancel()
        await rpc.set_serving(False)
        router.phase = "draining"
        if received == signal.SIGTERM:
            ends = router.wait_until_idle(settings.drain_timeout), stop_signal()
            waits = [group.create_task(end) for end in ends]
            for unfinished in (await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED))[1]:
                unfinished.cancel()
        router.dispatcher.fail_all("the server is shutting down")
        await asyncio.gather(http.cleanup(), rpc.stop(CLOSE_SECONDS))
        roster.cancel()
