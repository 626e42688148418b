"""Reading JSON bodies, and writing JSON and errors in each dialect's shape."""

import asyncio
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web

from baton.cluster.tracing import PARENT_KEY
from baton.config.settings import Settings
from baton.services.router.documents import read_object
from baton.services.router.errors import NO_PAIRING, RequestError
from baton.services.router.fleet.replicas import Replicas
from baton.services.router.native.fields import Hints, Json, Label, own_hints

PAIRING = "bootstrap_host", "bootstrap_port", "bootstrap_room"
SETTINGS = web.AppKey("settings", Settings)
REPLICAS = web.AppKey("replicas", Replicas)
RANK_HEADER = "X-Data-Parallel-Rank"


async def read_body(request: web.Request, json_only: bool = True) -> Json:
    """Nulls at the top are left out, since clients send them for absent values."""
    if json_only and request.content_type != "application/json":
        raise RequestError("Content-Type", "must be application/json")
    read_replica(request)
    settings = request.app[SETTINGS]
    too_large = RequestError(None, f"the body passes --max-body-mb ({settings.max_body_mb})", 413)
    if (request.content_length or 0) > settings.max_body_bytes:
        raise too_large
    try:
        async with asyncio.timeout(settings.client_timeout):
            document = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except TimeoutError:
        problem = f"the body took longer than --client-timeout ({settings.client_timeout:g} s)"
        raise RequestError(None, problem, 408) from None
    except (web.RequestPayloadError, ConnectionError) as error:
        raise RequestError(None, f"the body cannot be read: {error}", malformed=True) from None
    body = read_object(document, settings.max_json_depth)
    for field in PAIRING:
        if body.get(field) is not None:
            raise RequestError(field, NO_PAIRING)
    return {key: value for key, value in body.items() if value is not None}


def read_replica(request: web.Request) -> Json:
    """The field of a request that the header sets, over the body's."""
    if (text := request.headers.get(RANK_HEADER)) is None:
        return {}
    number = int(text) if text.isascii() and text.isdecimal() and len(text) < 10 else -1
    request.app[REPLICAS].check(RANK_HEADER, number)
    return {"replica": number}


def read_labels(request: web.Request, labels: dict[str, str]) -> dict[str, str]:
    """The allowed ones of these, and of the header's."""
    settings, headers = request.app[SETTINGS], request.headers
    allowed = settings.tokenizer_metrics_allowed_custom_labels
    if allowed and (text := headers.get(header := settings.tokenizer_metrics_custom_labels_header)):
        try:
            document = text.encode(errors="surrogateescape")
            labels = msgspec.json.decode(document, type=dict[str, Label]) | labels
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise RequestError(header, "must be a JSON object of short texts") from None
    return {name: value for name, value in labels.items() if name in allowed}


def read_hints(request: web.Request, body: Hints) -> dict[str, Any]:
    """Fields of Request, from the body or else from headers."""
    headers = request.headers
    return own_hints(body) | {
        "routing_key": body.routing_key or headers.get("x-sgl-routing-key") or body.session_id,
        "labels": read_labels(request, body.custom_labels),
        "trace_parent": headers.get(PARENT_KEY, ""),
        **read_replica(request),
    }


def reply(content: Any, status: int = 200) -> web.Response:
    body, headers = msgspec.json.encode(content), {"Retry-After": "1"} if status == 503 else None
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def flat_error(error: RequestError) -> Json:
    phrase = HTTPStatus(error.status).phrase
    return {
        "object": "error",
        "message": str(error),
        "type": phrase
        if error.malformed
        else phrase.replace(" ", "").removesuffix("Error") + "Error",
        "param": error.field,
        "code": error.status,
    }


def openai_error(error: RequestError, code: str | None = None) -> Json:
    """SGLang's flat keys, and OpenAI's object beside them."""
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    nested = {"message": str(error), "type": kind, "param": error.field, "code": code}
    return flat_error(error) | {"error": nested}


def native_error(error: RequestError) -> Json:
    if error.status == HTTPStatus.SERVICE_UNAVAILABLE:
        return flat_error(error) | {"error": {"message": str(error)}}
    plain = error.malformed or error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
    return {"error": str(error) if plain else {"message": str(error)}}


def native_stream_error(error: RequestError) -> Json:
    event = {"message": str(error), "type": "server_error", "code": error.status}
    return event | {"retryable": error.status == HTTPStatus.SERVICE_UNAVAILABLE}
