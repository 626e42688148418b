"""gRPC servers and channels, as every service wants them."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from baton.cluster.tracing import PARENT_KEY, RID_KEY, onward, serving
from baton.cluster.trust import Trust
from baton.config.errors import StartupError
from baton.config.host import is_wildcard, join_address, listen
from baton.config.settings import Role, Settings
from baton.config.tls import SERVICE_NAME, Certificates

# What a call on a broken stream raises. A write to one that has already ended is the second, and a
# call on a closed channel the third.
BROKEN = (grpc.aio.AioRpcError, asyncio.InvalidStateError, grpc.aio.UsageError)
CLOSE_SECONDS = 86400

Context = grpc.aio.ServicerContext[Any, Any]
# From a method's path and a call's metadata, why it may not be made.
Guard = Callable[[str, Mapping[str, Any]], tuple[grpc.StatusCode, str] | None]

OPEN_SERVICES = "/grpc.health.v1.Health/", "/grpc.reflection."
CREDENTIAL = "baton-credential"

# Most messages are a few bytes. gRPC would answer each with a ping, to measure the window that the
# link needs; this one is ample, and fixed.
LEAN = [
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 16 << 20),
    ("grpc.enable_channelz", 0),
]


def pings(every_ms: int, patience_ms: int) -> list[tuple[str, int]]:
    """gRPC's own threads answer them, so a frozen process is silent, and a busy one is not."""
    return [
        ("grpc.keepalive_time_ms", every_ms),
        ("grpc.keepalive_timeout_ms", patience_ms),
        ("grpc.http2.ping_timeout_ms", patience_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


SERVICE_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.http2.max_ping_strikes", 0),
    # So that the requests of a caller that has vanished are dropped.
    *pings(every_ms=5000, patience_ms=10000),
]


class Channel:
    """To another service. Every call carries our credential, and says which request it is for.

    An interceptor could add it too, but would wrap each message of a stream.
    """

    def __init__(self, address: str, trust: Trust) -> None:
        self._channel = open_channel(address, trust.certificates)
        self._metadata = ((CREDENTIAL, trust.sign("call")),)

    async def close(self) -> None:
        """After its calls have ended. A task would take a call's cancellation for its own."""
        await self._channel.close(grace=CLOSE_SECONDS)

    def stub(self, kind: Callable[[Any], Any]) -> Any:
        stub = kind(self._channel)
        for name, method in vars(stub).items():
            setattr(stub, name, partial(self._call, method))
        return stub

    def _call(self, method: Any, *arguments: Any, **options: Any) -> Any:
        return method(*arguments, metadata=self._metadata + onward(), **options)


def open_channel(address: str, tls: Certificates | None, api: Any = grpc.aio) -> Any:
    """`api` is `grpc` itself for a channel whose calls block."""
    options = [
        *pings(every_ms=1000, patience_ms=3000),
        ("grpc.min_reconnect_backoff_ms", 4000),  # Despite its name, the time to connect in.
        ("grpc.max_receive_message_length", -1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),
        *LEAN,
    ]
    if tls is None:
        return api.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(tls.authorities, tls.key, tls.chain)
    name = "grpc.ssl_target_name_override", SERVICE_NAME
    return api.secure_channel(address, credentials, [*options, name])


def add_port(server: Any, address: str, tls: Certificates | None) -> int:
    try:
        if tls is None:
            return int(server.add_insecure_port(address))
        pairs, ca = [(tls.key, tls.chain)], tls.authorities
        credentials = grpc.ssl_server_credentials(pairs, ca, require_client_auth=bool(ca))
        return int(server.add_secure_port(address, credentials))
    except RuntimeError:
        raise StartupError(f"cannot listen on {address}") from None


def describe_failure(error: BaseException) -> str:
    if isinstance(error, grpc.aio.AioRpcError):
        return error.details() or error.code().name
    return str(error) or type(error).__name__


def is_unreachable(error: BaseException) -> bool:
    """Whether the service was not there to answer, rather than refused."""
    codes = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED
    return isinstance(error, grpc.aio.AioRpcError) and error.code() in codes


class Gate(grpc.aio.ServerInterceptor):
    """Refuses a call before its message is read."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        method, metadata = handler_call_details.method, handler_call_details.invocation_metadata
        if method.startswith(OPEN_SERVICES):
            return checking_bytes(await continuation(handler_call_details))
        if not (why := self._guard(method, dict(metadata))):
            handler = checking_bytes(await continuation(handler_call_details))
            return for_its_request(handler, method, dict(metadata))

        async def refuse(requests: Any, context: Context) -> None:
            await context.abort(*why)

        return grpc.stream_stream_rpc_method_handler(refuse)


def kind_of(handler: Any) -> str:
    ways = handler.request_streaming, handler.response_streaming
    return "_".join("stream" if streams else "unary" for streams in ways)


def for_its_request(handler: Any, method: str, metadata: Mapping[str, Any]) -> Any:
    if handler is None or not metadata.keys() & {PARENT_KEY, RID_KEY}:
        return handler

    async def serve(request: Any, context: Context) -> Any:
        with serving(method, metadata):
            return await getattr(handler, kind_of(handler))(request, context)

    return handler._replace(**{kind_of(handler): serve})


def checking_bytes(handler: Any) -> Any:
    """gRPC would end a call whose message it cannot parse as UNKNOWN, and log a traceback."""
    if handler is None or handler.request_streaming:
        return handler
    kind = kind_of(handler)

    async def serve(data: bytes, context: Context) -> Any:
        try:
            request = handler.request_deserializer(data)
        except DecodeError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return await getattr(handler, kind)(request, context)

    return handler._replace(request_deserializer=None, **{kind: serve})


class RpcServer:
    """Binds when it is made, so that a busy port shows before a model is loaded."""

    def __init__(
        self, address: str, guard: Guard, tls: Certificates | None, options: list[tuple[str, int]]
    ) -> None:
        # With gRPC's default, a second server would silently share a busy port.
        options = [("grpc.so_reuseport", 0), *options, *LEAN]
        self._server = grpc.aio.server(options=options, interceptors=[Gate(guard)])
        self.port = add_port(self._server, address, tls)
        self._health = health.aio.HealthServicer()
        self._names: list[str] = []
        # For reflection. Services may come from different pools.
        self._pool = descriptor_pool.DescriptorPool()
        self._describe(health_pb2.DESCRIPTOR)
        self._describe(reflection_pb2.DESCRIPTOR)

    def add(
        self,
        service: str | ServiceDescriptor,
        add_servicer: Callable[[Any, Any], None],
        servicer: object,
    ) -> None:
        """A name is enough for a service of our own."""
        if isinstance(service, str):
            service = descriptor_pool.Default().FindServiceByName(f"baton.v1.{service}")
        add_servicer(servicer, self._server)
        self._names.append(service.full_name)
        self._describe(service.file)

    def _describe(self, file: FileDescriptor) -> None:
        for dependency in file.dependencies:
            self._describe(dependency)
        self._pool.AddSerializedFile(file.serialized_pb)

    async def start(self, serving: bool = True) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server, self._pool)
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


def bind_service(role: Role, settings: Settings, trust: Trust) -> tuple[RpcServer, str]:
    """A server for one of the router's members, and the address at which others reach it."""

    def guard(method: str, metadata: Mapping[str, Any]) -> tuple[grpc.StatusCode, str] | None:
        if trust.accepts(metadata.get(CREDENTIAL, ""), "call"):
            return None
        return grpc.StatusCode.UNAUTHENTICATED, "it has another --cluster-token"

    serve = partial(RpcServer, guard=guard, tls=trust.certificates, options=SERVICE_OPTIONS)
    if settings.socket:
        return serve(f"unix:{settings.socket}"), f"unix:{settings.socket}"
    trust.check_host(settings.host)
    server = serve(free_address(settings.host, settings.port_for(role), "--port"))
    return server, join_address(advertised_host(settings), server.port)
