"""Certificates and keys from the flags, tried when they are read."""

import contextlib
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, Self

from baton.config.errors import StartupError
from baton.config.settings import Settings

# Addresses come and go, so every service's certificate is for this name.
SERVICE_NAME = "baton"


@dataclass(frozen=True)
class Certificates:
    context: ssl.SSLContext
    chain: bytes
    key: bytes = field(repr=False)
    # If there are any, the other side must show a certificate that one of them signed.
    authorities: bytes | None

    @classmethod
    def read(cls, flags: str, chain: str | None, key: str | None, ca: str | None) -> Self | None:
        """`flags` begins the names of the three."""
        if not (chain or key or ca):
            return None
        if not (chain and key):
            raise StartupError(f"TLS needs both {flags}-certfile and {flags}-keyfile")

        def refuse_password() -> NoReturn:
            raise StartupError(f"{flags}-keyfile {key}: the key must have no password")

        def content(flag: str, path: str) -> bytes:
            try:
                return Path(path).read_bytes()
            except OSError as error:
                raise StartupError(f"{flags}-{flag} {path}: {error.strerror}") from None

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        own = content("certfile", chain), content("keyfile", key)
        authorities = content("ca-certs", ca) if ca else None
        wanted = f"{flags}-certfile and {flags}-keyfile must be a PEM certificate and its key"
        try:
            context.load_cert_chain(chain, key, refuse_password)
            if ca:
                wanted = f"{flags}-ca-certs must be PEM certificates"
                context.load_verify_locations(ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except ssl.SSLError as error:
            raise StartupError(f"{wanted}: {error.strerror}") from None
        return cls(context, *own, authorities)


def gateway_certificates(settings: Settings) -> Certificates | None:
    files = settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_ca_certs
    return Certificates.read("--ssl", *files)


def cluster_certificates(settings: Settings) -> Certificates | None:
    files = settings.cluster_certfile, settings.cluster_keyfile, settings.cluster_ca_certs
    if any(files) and not settings.cluster_ca_certs:
        raise StartupError("TLS between services is mutual, so it needs --cluster-ca-certs")
    if certificates := Certificates.read("--cluster", *files):
        try:
            greet_oneself(certificates.context, *map(str, files))
        except ssl.SSLError as error:
            raise StartupError(
                f"--cluster-certfile must be in date, for the DNS name {SERVICE_NAME}, and signed "
                f"by one of --cluster-ca-certs: {error.strerror}"
            ) from None
    return certificates


def greet_oneself(server: ssl.SSLContext, chain: str, key: str, ca: str) -> None:
    """The handshake that two services will make, in memory."""
    client, there, back = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO(), ssl.MemoryBIO()
    client.load_cert_chain(chain, key)
    client.load_verify_locations(ca)
    caller = client.wrap_bio(back, there, server_hostname=SERVICE_NAME)
    for side in (caller, server.wrap_bio(there, back, server_side=True)) * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()
