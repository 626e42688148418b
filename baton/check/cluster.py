"""What this machine offers the services for finding and reaching each other."""

import asyncio
from collections.abc import Iterator

from baton.check.environment import Finding
from baton.cluster.store import OUTAGE, connect
from baton.config.devices import cards
from baton.config.host import rdma_devices, redis_program
from baton.config.settings import Settings
from baton.transfer.nixl import choose_network, package_for, start_agent


def cluster_findings(settings: Settings) -> Iterator[Finding]:
    yield "NIXL", describe_nixl(settings.base_gpu_id if cards() else None)
    yield "RDMA devices", ", ".join(rdma_devices()) or "none"
    yield "Redis", describe_redis(settings.redis_url)


def describe_nixl(gpu: int | None) -> str:
    choose_network(None, loopback=True)
    try:
        agent = start_agent("check", package := package_for(gpu))
    except Exception as error:  # NIXL's exceptions share no base class.
        return f"does not start, so KV pages will travel over gRPC: {error}"
    memories = " and ".join(
        kind.removesuffix("_SEG") for kind in agent.get_backend_mem_types("UCX")
    )
    others = ", ".join(sorted(set(agent.get_plugin_list()) - {"UCX"}))
    return f"{package}; UCX moves {memories}; other back ends: {others or 'none'}"


def describe_redis(url: str | None) -> str:
    if url is None:
        program = redis_program()
        return f"`baton serve` will start {program}" if program else "no server is on the PATH"

    async def version() -> str:
        async with connect(url) as client:
            info = await client.info("server")
        return str(info.get("valkey_version") or info["redis_version"])

    try:
        return f"version {asyncio.run(version())} answers at --redis-url"
    except OUTAGE as error:
        return f"--redis-url does not answer: {error}"
