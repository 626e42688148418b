"""/v1/loads, and /get_load, which older balancers poll."""

from collections.abc import Iterator

from aiohttp import web
from msgspec import to_builtins
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from baton import __version__
from baton.services.router.errors import RequestError
from baton.services.router.http.exchange import reply
from baton.services.router.layout import devices
from baton.services.router.loads import Load, measure, timestamp
from baton.services.router.router import Router

PREFIXES = {"memory": "memory_", "disaggregation": "disagg_", "queues": "queues_"}


async def loads(router: Router, request: web.Request) -> web.Response:
    query = request.query
    if (style := query.get("format") or "json") not in ("json", "prometheus"):
        raise RequestError("format", "must be json or prometheus")
    try:
        rank = int(query["dp_rank"]) if query.get("dp_rank") else None
    except ValueError:
        raise RequestError("dp_rank", "must be a whole number") from None
    include = ",".join(query.getall("include", [])).replace(",", " ").split()
    each = measure(router, rank, include)
    if style == "prometheus":
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(text=exposition(each), headers=headers)
    used = devices(router.roster.workers.values())
    cards = [device.partition(" (")[2].removesuffix(")") for device in used if "(" in device]
    return reply(
        {
            "timestamp": timestamp(),
            "version": __version__,
            "accelerator": min(cards, default=None),
            "num_accelerators": len(cards),
            "process_start_time": router.started,
            "loads": each,
        }
    )


def exposition(each: list[Load]) -> str:
    families: dict[str, str] = {}
    for load in each:
        for name, value in gauges(load):
            families.setdefault(name, f"# TYPE sglang_{name} gauge\n")
            families[name] += f'sglang_{name}{{dp_rank="{load.dp_rank}"}} {value}\n'
    return "".join(families.values())


def gauges(load: Load) -> Iterator[tuple[str, float]]:
    core = to_builtins(load)
    sections = {prefix: core.pop(name, {}) for name, prefix in PREFIXES.items()}
    for prefix, values in ({"": core} | sections).items():
        yield from ((prefix + k, v) for k, v in values.items() if k not in ("dp_rank", "mode"))


async def get_load(router: Router, request: web.Request) -> web.Response:
    older = [
        {
            "dp_rank": load.dp_rank,
            "num_reqs": load.num_total_reqs,
            "num_waiting_reqs": load.num_waiting_reqs,
            "num_tokens": load.num_total_tokens,
        }
        for load in measure(router, include=["core"])
    ]
    return reply(older)
