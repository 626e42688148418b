"""Which key opens which door."""

import hmac
from enum import Enum, auto

from baton.config.settings import Settings


class Level(Enum):
    OPEN = auto()
    NORMAL = auto()
    # The admin key where one is set, else as NORMAL.
    ADMIN = auto()


def allows(settings: Settings, level: Level, authorization: str) -> bool:
    keys = {Level.NORMAL: settings.api_key, Level.ADMIN: settings.admin_api_key or settings.api_key}
    if (key := keys.get(level)) is None:
        return True
    scheme, _, given = authorization.partition(" ")
    same = hmac.compare_digest(*(t.encode(errors="surrogateescape") for t in (given.strip(), key)))
    return same and scheme.lower() == "bearer"
