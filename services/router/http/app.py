"""The route table: who may call what, and in which shape errors go back."""

import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import product
from typing import Literal

from aiohttp import HttpVersion11, web
from aiohttp.typedefs import Handler as Next

from baton.services.router.access import Level, check_key
from baton.services.router.errors import RequestError
from baton.services.router.http import cache, chat, completions, control, generate, tokens
from baton.services.router.http.exchange import SETTINGS, native_error, openai_error, reply
from baton.services.router.router import Router

log = logging.getLogger(__name__)


Handler = Callable[[Router, web.Request], Awaitable[web.StreamResponse]]


@dataclass(frozen=True)
class Route:
    methods: str
    paths: str
    handler: Handler
    level: Level = Level.NORMAL
    # What it asks of the other services, if that takes a place in the queue.
    work: Literal["answers", "chore"] | None = None


ROUTES = (
    Route("POST PUT", "/generate", generate.generate, work="answers"),
    Route("POST", "/v1/completions", completions.complete, work="answers"),
    Route("POST", "/v1/chat/completions", chat.complete, work="answers"),
    Route("GET", "/v1/models", control.models),
    Route("GET", "/v1/models/{id:.+}", control.model),
    Route("POST", "/tokenize /v1/tokenize", tokens.tokenize, work="chore"),
    Route("POST", "/detokenize /v1/detokenize", tokens.detokenize, work="chore"),
    Route("POST", "/cache/pin", cache.pin, work="chore"),
    Route("POST", "/cache/prefetch", cache.prefetch, work="chore"),
    Route("POST", "/cache/release", cache.release),
    Route("GET", "/model_info /get_model_info", control.model_info),
    Route("GET", "/server_info /get_server_info", control.server_info),
    Route("GET HEAD", "/health", control.health, Level.OPEN),
    Route("GET HEAD", "/health_generate", control.health_generate, Level.OPEN),
    Route("GET HEAD", "/ready", control.ready, Level.OPEN),
    Route("GET", "/metrics", control.metrics, Level.OPEN),
    Route("GET", "/workers", control.workers, Level.ADMIN),
    Route("GET POST", "/flush_cache", control.flush_cache, Level.ADMIN),
    Route("POST", "/hicache/storage-backend/clear", cache.clear_storage, Level.ADMIN),
    Route("POST", "/abort_request", control.abort_request, Level.ADMIN),
    Route("GET POST", "/configure_logging", control.configure_logging, Level.ADMIN_ONLY),
)


async def meet_expectation(request: web.Request) -> None:
    """Others may be ignored. aiohttp quotes them in a refusal, which fails if they are no text."""
    if request.version == HttpVersion11 and request.headers["Expect"].lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0  # The response itself has not begun.


def make_app(router: Router) -> web.Application:
    root = f"/{router.settings.fastapi_root_path.strip('/')}".rstrip("/")
    routes: dict[web.AbstractRoute, Route] = {}

    async def enter(request: web.Request) -> web.StreamResponse:
        route = routes[request.match_info.route]
        if route.level is not Level.NORMAL:
            return await route.handler(router, request)
        if route.work:  # Before the body is parsed, since an overload is mostly refusals.
            router.dispatcher.require_room()
        place = router.dispatcher.chore if route.work == "chore" else contextlib.nullcontext
        with router.attending():
            async with place():
                response = await route.handler(router, request)
            with contextlib.suppress(ConnectionError):  # The client has left.
                await response.prepare(request)
                await response.write_eof()
            return response

    async def refuse(request: web.Request) -> web.StreamResponse:
        methods = {r.method for r in routes if r.resource and r.resource.canonical == request.path}
        raise web.HTTPMethodNotAllowed(request.method, methods) if methods else web.HTTPNotFound()

    @web.middleware
    async def guard(request: web.Request, handler: Next) -> web.StreamResponse:
        route = routes.get(request.match_info.route)
        level = (
            route.level if route else Level.OPEN if request.method == "OPTIONS" else Level.NORMAL
        )
        try:
            check_key(router.settings, level, request.headers.get("Authorization", ""))
            return await handler(request)
        except RequestError as refusal:
            error = refusal
        except web.HTTPException as refusal:
            error = RequestError(None, refusal.text or refusal.reason, refusal.status)
        except Exception:
            log.exception("a request failed")
            error = RequestError(None, "the router failed; its log says why", 500)
        is_openai = request.path.startswith(("/v1/", f"{root}/v1/"))
        return reply(openai_error(error) if is_openai else native_error(error), error.status)

    app = web.Application(middlewares=[guard], client_max_size=router.settings.max_body_bytes)
    app[SETTINGS] = router.settings
    # A proxy may or may not strip its prefix.
    for prefix, route in product({"", root}, ROUTES):
        for path, method in product(route.paths.split(), route.methods.split()):
            added = app.router.add_route(
                method, prefix + path, enter, expect_handler=meet_expectation
            )
            routes[added] = route
    app.router.add_route("*", "/{path:(?s:.*)}", refuse, expect_handler=meet_expectation)
    return app
