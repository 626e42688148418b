"""The routes that record the load of experts."""

from typing import Annotated, Literal, TypedDict

from aiohttp import web
from msgspec import Meta

from baton.services.router.access import Level
from baton.services.router.http.exchange import reply
from baton.services.router.http.route import Route
from baton.services.router.router import Router


class ExpertPlacement(TypedDict):
    id: str
    role: Literal["prefill", "decode"]
    ep_size: int
    placement: Annotated[
        list[list[int]], Meta(description="By layer: the expert in each slot, share by share.")
    ]


class ExpertDistribution(TypedDict):
    logical_count: Annotated[
        list[list[int]], Meta(description="By layer and expert: the tokens that chose it.")
    ]
    groups: list[ExpertPlacement]


async def start(router: Router, request: web.Request) -> web.Response:
    await router.experts.start()
    return web.Response(text="Start recording the expert distribution.\n")


async def stop(router: Router, request: web.Request) -> web.Response:
    await router.experts.stop()
    return web.Response(text="Stop recording the expert distribution.\n")


async def dump(router: Router, request: web.Request) -> web.Response:
    return reply(await router.experts.dump())


# fmt: off
ROUTES = (
    Route("GET POST", "/start_expert_distribution_record", start, Level.ADMIN,
          summary="Begin to count the tokens that choose each expert", gives="text/plain"),
    Route("GET POST", "/stop_expert_distribution_record", stop, Level.ADMIN,
          summary="End that count", gives="text/plain"),
    Route("GET POST", "/dump_expert_distribution_record", dump, Level.ADMIN,
          summary="Give that count, and where the experts are", gives=ExpertDistribution),
)
# fmt: on
