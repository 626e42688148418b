"""/cache/pin, /cache/prefetch and /cache/release, and clearing the storage tier."""

from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta

from baton.services.router.contexts import Context
from baton.services.router.errors import RequestError, convert, take_unsupported
from baton.services.router.http import chat, exchange, openai
from baton.services.router.http.exchange import read_body, reply
from baton.services.router.http.prompting import read_conversation
from baton.services.router.native import fields
from baton.services.router.native.fields import Json, Label
from baton.services.router.native.generate import cached_details
from baton.services.router.request import Prompt, namespace
from baton.services.router.router import Router

USUAL_TTL = 300.0
UNSUPPORTED: dict[str, tuple[Any, ...]] = {"suffix": ("",), "image_data": (), "input_embeds": ()}


class Body(fields.Hints):
    """Other fields are passed over, so that a request's own body will do."""

    prompt: str | list[int] | None = None
    text: str | None = None
    input_ids: list[int] | None = None
    cache_salt: Label = ""
    extra_key: Label = ""
    ttl: Annotated[float, Meta(gt=0)] | None = None


async def read_call(router: Router, request: web.Request) -> tuple[Body, Context]:
    router.require_serving()
    values = await read_body(request)
    take_unsupported(values, chat.UNSUPPORTED | UNSUPPORTED)
    openai.read_model(router, values)
    body = convert(values, Body)
    if (hints := exchange.read_hints(request, body))["turn"]:
        raise RequestError("session_params", "this route takes a whole prompt, not a turn")
    given: list[Prompt] = [p for p in (body.prompt, body.text, body.input_ids) if p is not None]
    if "messages" in values:
        given.append(read_conversation(values))
    if len(given) != 1:
        raise RequestError("prompt", "give one of prompt, text, input_ids and messages")
    salt = namespace(body.cache_salt, body.extra_key)
    return body, await router.contexts.read(
        given[0], salt, body.lora_path, hints["routing_key"], body.priority, hints["replica"]
    )


async def keep(router: Router, context: Context, seconds: float) -> Json:
    reuse = await router.contexts.keep(context, seconds)
    return {
        "tokens": len(context.tokens),
        "cached_tokens": reuse.cached_tokens,
        "cached_tokens_details": cached_details(router, [reuse]),
    }


async def pin(router: Router, request: web.Request) -> web.Response:
    body, context = await read_call(router, request)
    longest = router.settings.max_pin_seconds
    if (ttl := body.ttl or min(USUAL_TTL, longest)) > longest:
        raise RequestError("ttl", f"--max-pin-seconds allows {longest:g}")
    return reply(await keep(router, context, ttl) | {"ttl": ttl})


async def prefetch(router: Router, request: web.Request) -> web.Response:
    body, context = await read_call(router, request)
    if body.ttl:
        raise RequestError("ttl", "only /cache/pin keeps pages for a time")
    return reply(await keep(router, context, 0))


async def release(router: Router, request: web.Request) -> web.Response:
    _, context = await read_call(router, request)
    return reply({"tokens": len(context.tokens) if await router.contexts.release(context) else 0})


async def clear_storage(router: Router, request: web.Request) -> web.Response:
    await router.clear_storage()
    return web.Response(text="Storage cleared.\n")
