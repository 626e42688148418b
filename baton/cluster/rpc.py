"""gRPC servers and channels, as every service wants them."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton.config.errors import StartupError
from baton.config.host import is_wildcard, join_address, listen
from baton.config.settings import Role, Settings

# What a call on a broken stream raises. A write to one that has already ended is the second.
BROKEN = (grpc.aio.AioRpcError, asyncio.InvalidStateError)

Context = grpc.aio.ServicerContext[Any, Any]


# Most messages are a few bytes. gRPC would answer each with a ping, to measure the window that the
# link needs; this one is ample, and fixed.
LEAN = [
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 16 << 20),
    ("grpc.enable_channelz", 0),
]


def open_channel(address: str) -> grpc.aio.Channel:
    options = [
        ("grpc.max_receive_message_length", -1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),
        *LEAN,
    ]
    return grpc.aio.insecure_channel(address, options)


def describe_failure(error: BaseException) -> str:
    if isinstance(error, grpc.aio.AioRpcError):
        return error.details() or error.code().name
    return str(error) or type(error).__name__


class RpcServer:
    """Binds when it is made, so that a busy port shows before a model is loaded."""

    def __init__(self, address: str, max_message_bytes: int = -1) -> None:
        # With gRPC's default, a second server would silently share a busy port.
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", max_message_bytes)]
        self._server = grpc.aio.server(options=[*options, *LEAN])
        try:
            self.port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise StartupError(f"cannot listen on {address}") from None
        self._health = health.aio.HealthServicer()
        self._names: list[str] = []

    def add(self, name: str, add_servicer: Callable[[Any, Any], None], servicer: object) -> None:
        add_servicer(servicer, self._server)
        self._names.append(f"baton.v1.{name}")

    async def start(self, serving: bool = True) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        await self.set_serving(serving)
        await self._server.start()

    async def set_serving(self, serving: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", *self._names):
            await self._health.set(name, states.SERVING if serving else states.NOT_SERVING)

    async def stop(self, grace: float = 0) -> None:
        await self._server.stop(grace)


def free_address(host: str, port: int, flag: str) -> str:
    """Tries the port first, because gRPC does not say why it cannot bind."""
    listen(host, port, flag).close()
    return join_address(host, port)


def advertised_host(settings: Settings) -> str:
    if settings.advertise_host:
        return settings.advertise_host
    # An address, not a name: a container's host name often resolves only inside it.
    wildcard = is_wildcard(settings.host)
    return socket.gethostbyname(socket.gethostname()) if wildcard else settings.host


def bind_service(role: Role, settings: Settings) -> tuple[RpcServer, str]:
    """A server for one of the router's members, and the address at which others reach it."""
    if settings.socket:
        return RpcServer(f"unix:{settings.socket}"), f"unix:{settings.socket}"
    server = RpcServer(free_address(settings.host, settings.port_for(role), "--port"))
    return server, join_address(advertised_host(settings), server.port)
