"""Reads the JSON that clients send."""

import json
from itertools import chain
from typing import Any

import msgspec

from baton.services.router.errors import RequestError


def read_object(document: str | bytes, max_depth: int, field: str | None = None) -> dict[str, Any]:
    """Without a field, it is the body."""
    subject = "" if field else "the body "
    too_deep = RequestError(field, f"{subject}nests deeper than --max-json-depth ({max_depth})")
    try:
        # Python's parser takes NaN, so that the check of that field can name it.
        value = json.loads(document)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(field, f"{subject}is not valid JSON: {error}", malformed=True) from None
    if not isinstance(value, dict):
        raise RequestError(field, f"{subject}must be a JSON object", malformed=True)
    if is_deeper(value, max_depth):
        raise too_deep
    for key, item in value.items():
        try:
            msgspec.json.encode([key, item])
        except UnicodeEncodeError:
            raise RequestError(
                field or ascii(key)[1:-1], "holds half of a surrogate pair"
            ) from None
    return value


def is_deeper(value: dict[str, Any], depth: int) -> bool:
    level: list[Any] = [value]
    while level and depth:
        items = chain.from_iterable(v.values() if type(v) is dict else v for v in level)
        level, depth = [item for item in items if type(item) in (dict, list)], depth - 1
    return bool(level)
