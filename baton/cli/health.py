"""`baton health` asks the service that runs here, with the same flags, whether it is serving."""

import argparse
import http.client
import ssl
import sys
from typing import Any, get_args

from baton.cli.parser import add_flag
from baton.config.errors import StartupError
from baton.config.host import join_address
from baton.config.parallel_flags import split_address
from baton.config.settings import Role, Settings
from baton.config.tls import cluster_certificates, gateway_certificates

PATIENCE_SECONDS = 5.0
LOOPBACKS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
NOT_SERVING = "it is starting or draining"


def add_command(commands: Any) -> None:
    meaning = "Exit with 0 if the service here is serving. It reads the same BATON_* variables."
    command = commands.add_parser("health", help=meaning, description=meaning)
    command.add_argument(
        "service",
        nargs="?",
        choices=get_args(Role),
        default="router",
        help="(default router, which also speaks for `baton serve`)",
    )
    add_flag(command, "host", "The service's. (default 127.0.0.1)")
    add_flag(command, "port", "The service's, if it is not the usual one.")
    add_flag(command, "socket", "The service's, in place of a port.")
    add_flag(command, "ssl_certfile", "For a router with TLS: the certificate to show it.")
    add_flag(command, "ssl_keyfile", "That certificate's key.")


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    role: Role = arguments.service
    host, port = LOOPBACKS.get(settings.host, settings.host), settings.port_for(role)
    on_socket = settings.socket and role != "router"
    if settings.node_rank and settings.dist_init_addr and "host" not in arguments:
        # Only machine 0 listens, and it serves only while the ranks here do.
        host, on_socket = split_address(settings.dist_init_addr)[0], False
    if not (port or on_socket):
        raise StartupError("--port 0 does not say where the service listens; name its port")
    address = f"unix:{settings.socket}" if on_socket else join_address(host, port)
    fault = ask_router(host, port, settings) if role == "router" else ask_member(address, settings)
    if fault:
        print(f"the {role} service at {address} is not serving: {fault}", file=sys.stderr)
        return 1
    print(f"the {role} service at {address} is serving")
    return 0


def ask_router(host: str, port: int, settings: Settings) -> str:
    """Why it is not serving, or nothing.

    /ready says what its gRPC health service does. gRPC would insist on checking a certificate
    that is made out to the router's public name, by an authority that we may not know.
    """
    connection = http.client.HTTPConnection(host, port, timeout=PATIENCE_SECONDS)
    if gateway_certificates(settings):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        tls.load_cert_chain(str(settings.ssl_certfile), settings.ssl_keyfile)
        connection = http.client.HTTPSConnection(host, port, timeout=PATIENCE_SECONDS, context=tls)
    try:
        connection.request("GET", "/ready")
        status = connection.getresponse().status
    except (OSError, http.client.HTTPException) as error:
        return repr(error)
    known = {200: "", 503: f"{NOT_SERVING}, or has no decode worker or no tokenizer"}
    return known.get(status, f"/ready gave {status}")


def ask_member(address: str, settings: Settings) -> str:
    """Why it is not serving, or nothing."""
    import asyncio

    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
    from grpc_health.v1.health_pb2_grpc import HealthStub

    from baton.cluster.rpc import BROKEN, describe_failure, open_channel

    async def ask() -> str:
        async with open_channel(address, cluster_certificates(settings)) as channel:
            try:
                check = HealthStub(channel).Check
                answer = await check(HealthCheckRequest(), timeout=PATIENCE_SECONDS)
            except BROKEN as error:
                return describe_failure(error)
        return "" if answer.status == HealthCheckResponse.SERVING else NOT_SERVING

    return asyncio.run(ask())
