"""The route table: who may call what, and in which shape errors go back."""

import contextlib
import functools
import logging
from itertools import product
from typing import Any

from aiohttp import HttpVersion11, web
from aiohttp.typedefs import Handler as Next

from baton.services.router.access import Level, check_key
from baton.services.router.errors import RequestError
from baton.services.router.http import (
    answers,
    anthropic,
    bodies,
    cache,
    chat,
    clouds,
    completions,
    control,
    experts,
    generate,
    live,
    loads,
    openapi,
    page,
    parsers,
    responses,
    sessions,
    tokens,
    vectors,
)
from baton.services.router.http.exchange import (
    REPLICAS,
    SETTINGS,
    native_error,
    openai_error,
    reply,
)
from baton.services.router.http.lacking import refuse_if_lacking
from baton.services.router.http.route import Route
from baton.services.router.native.fields import Json
from baton.services.router.profile import Profile
from baton.services.router.router import Router

log = logging.getLogger(__name__)


def root_path(router: Router) -> str:
    return f"/{router.settings.fastapi_root_path.strip('/')}".rstrip("/")


@functools.cache
def description(root: str) -> Json:
    return openapi.document(ROUTES, root)


async def describe(router: Router, request: web.Request) -> web.Response:
    return reply(description(root_path(router)))


# fmt: off
ROUTES: tuple[Route, ...] = (
    Route("POST PUT", "/generate", generate.generate, work="answers",
          summary="Continue text or token ids", takes=bodies.Generate,
          gives=answers.Generated | list[answers.Generated], streams=answers.Generated),
    Route("POST", "/v1/completions", completions.complete, work="answers",
          summary="Continue a prompt, as at OpenAI", takes=bodies.Completion,
          gives=answers.Completion, streams=answers.Completion),
    Route("POST", "/v1/chat/completions", chat.complete, work="answers",
          summary="Answer a conversation, as at OpenAI", takes=bodies.Chat,
          gives=answers.ChatCompletion, streams=answers.ChatChunk),
    Route("GET", "/v1/models", control.models,
          summary="List the model and its adapters; 503 until ready", gives=answers.Models),
    Route("GET", "/v1/models/{id:.+}", control.model,
          summary="Show the model with this name", gives=answers.Model),
    Route("POST", "/tokenize /v1/tokenize", tokens.tokenize, work="chore",
          summary="Turn text or messages into ids", takes=bodies.Tokenize, gives=answers.Tokens),
    Route("POST", "/detokenize /v1/detokenize", tokens.detokenize, work="chore",
          summary="Turn ids into text", takes=tokens.Detokenize, gives=answers.Text),
    Route("POST", "/cache/pin", cache.pin, work="chore",
          summary="Keep a context cached for a time", takes=bodies.Context, gives=answers.Kept),
    Route("POST", "/cache/prefetch", cache.prefetch, work="chore",
          summary="Bring a context into the cache", takes=bodies.Context, gives=answers.Kept),
    Route("POST", "/cache/release", cache.release,
          summary="End a context's pin", takes=bodies.Context, gives=answers.Kept),
    Route("GET", "/model_info /get_model_info", control.model_info,
          summary="Show the model's paths, names and architecture", gives=answers.ModelInfo),
    Route("GET", "/server_info /get_server_info", control.server_info,
          summary="Show the flags without secrets, and the limits", gives=dict[str, Any]),
    Route("GET", "/v1/loads", loads.loads, query=bodies.LoadsQuery,
          summary="Show the load of each replica", gives=answers.Loads),
    Route("GET", "/get_load", loads.get_load,
          summary="Show the load in the form that older balancers read",
          gives=list[answers.OlderLoad]),
    Route("GET", "/openapi.json", describe,
          summary="Describe these routes", gives=dict[str, Any]),
    Route("GET HEAD", "/", page.show, Level.OPEN,
          summary="Open the page with the live services and a chat", gives="text/html"),
    Route("GET HEAD", "/health", control.health, Level.OPEN,
          summary="Check that a token is generated; 503 if not", gives=None),
    Route("GET HEAD", "/health_generate", control.health_generate, Level.OPEN,
          summary="Check that a token is generated; 503 if not", gives=None),
    Route("GET HEAD", "/ready", control.ready, Level.OPEN,
          summary="Check that requests are taken; 503 if not", gives=None),
    Route("GET", "/metrics", control.metrics, Level.OPEN,
          summary="Give every service's series to Prometheus", query=bodies.MetricsQuery,
          gives="text/plain"),
    Route("GET", "/workers", control.workers, Level.ADMIN,
          summary="List the services and their load", gives=list[answers.Service]),
    Route("GET POST", "/flush_cache", control.flush_cache, Level.ADMIN,
          summary="Empty all pools and host tiers", query=bodies.FlushQuery, gives="text/plain"),
    Route("POST", "/hicache/storage-backend/clear", cache.clear_storage, Level.ADMIN,
          summary="Delete this model's stored pages", gives="text/plain"),
    Route("POST", "/abort_request", control.abort_request, Level.ADMIN,
          summary="End the requests whose id begins with rid", takes=control.Abort, gives=None),
    Route("GET POST", "/configure_logging", control.configure_logging, Level.ADMIN_ONLY,
          summary="Change what this router logs", takes=control.Logging, gives=None),
    Route("GET POST", "/start_profile", control.start_profile, Level.ADMIN_ONLY,
          summary="Start every worker's profiler", takes=Profile, gives="text/plain"),
    Route("GET POST", "/stop_profile", control.stop_profile, Level.ADMIN_ONLY,
          summary="Stop the profilers, and name their files", gives="text/plain"),
    *vectors.ROUTES, *live.ROUTES, *experts.ROUTES,
    *responses.ROUTES, *anthropic.ROUTES, *parsers.ROUTES, *sessions.ROUTES, *clouds.ROUTES,
)
# fmt: on


async def meet_expectation(request: web.Request) -> None:
    """Others may be ignored. aiohttp quotes them in a refusal, which fails if they are no text."""
    if request.version == HttpVersion11 and request.headers["Expect"].lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0  # The response itself has not begun.


def credentials(request: web.Request) -> str:
    """Anthropic's clients send the key in a header of their own."""
    headers = request.headers
    return headers.get("Authorization") or f"Bearer {headers.get('x-api-key', '')}"


def make_app(router: Router) -> web.Application:
    root = root_path(router)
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
            if not route:  # Before the key, since which one SGLang wants there depends on the path.
                refuse_if_lacking(request.path.removeprefix(root))
            check_key(router.settings, level, credentials(request))
            return await handler(request)
        except RequestError as refusal:
            error = refusal
        except web.HTTPException as refusal:
            error = RequestError(None, refusal.text or refusal.reason, refusal.status)
        except Exception:
            log.exception("a request failed")
            error = RequestError(None, "the router failed; its log says why", 500)
        is_openai = request.path.startswith(("/v1/", f"{root}/v1/"))
        shape = (route and route.errors) or (openai_error if is_openai else native_error)
        return reply(shape(error), error.status)

    app = web.Application(middlewares=[guard], client_max_size=router.settings.max_body_bytes)
    app[SETTINGS], app[REPLICAS] = router.settings, router.roster.replicas
    # A proxy may or may not strip its prefix.
    for prefix, route in product({"", root}, ROUTES):
        paths = [prefix + path for path in route.paths.split()]
        if prefix and route.paths == "/":
            paths.append(prefix)
        for path, method in product(paths, route.methods.split()):
            added = app.router.add_route(method, path, enter, expect_handler=meet_expectation)
            routes[added] = route
    app.router.add_route("*", "/{path:(?s:.*)}", refuse, expect_handler=meet_expectation)
    return app
