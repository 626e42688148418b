"""Which key opens which door."""

import hmac
from enum import Enum, auto
from hashlib import sha256

from baton.config.settings import Settings
from baton.services.router.errors import RequestError


class Level(Enum):
    OPEN = auto()
    NORMAL = auto()
    # The admin key where one is set, else as NORMAL.
    ADMIN = auto()
    # Closed on a server that has no admin key.
    ADMIN_ONLY = auto()


def check_key(settings: Settings, level: Level, authorization: str) -> None:
    key = {
        Level.OPEN: None,
        Level.NORMAL: settings.api_key,
        Level.ADMIN: settings.admin_api_key or settings.api_key,
        Level.ADMIN_ONLY: settings.admin_api_key,
    }[level]
    if key is None and level is Level.ADMIN_ONLY:
        raise RequestError(None, "this needs a server that has an --admin-api-key", 403)
    scheme, _, given = authorization.partition(" ")
    if key and not (hmac.compare_digest(digest(given), digest(key)) and scheme.lower() == "bearer"):
        raise RequestError(None, "Unauthorized", 401)


def digest(key: str) -> bytes:
    """Digests have one length, so the time to compare them does not tell the key's."""
    return sha256(key.strip().encode(errors="surrogateescape")).digest()
