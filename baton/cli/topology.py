"""Which services `baton serve` starts, and where each worker computes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from baton.cli.shares import deal_nodes, share_cores, share_gpus
from baton.config.devices import check_gpus, choose_device, gpu_ids
from baton.config.errors import StartupError
from baton.config.host import GB, available_memory, join_address
from baton.config.mesh import Mesh, for_worker
from baton.config.parallel_flags import split_address
from baton.config.settings import Role, Settings


class Service(NamedTuple):
    name: str
    role: Role
    settings: Settings


def settle(settings: Settings, prefills: int = 1) -> Settings:
    """Chooses the device and the numbers of workers: so many for prefill, if GPUs last."""
    settings = replace(settings, decode_workers=count_decodes(settings))
    if settings.decode_workers == settings.prefill_workers == 0:
        raise StartupError("--decode-workers and --prefill-workers cannot both be 0")
    settings = choose_device(settings)
    if settings.prefill_workers is None:
        settings = replace(settings, prefill_workers=count_prefills(settings, prefills))
    check_room(settings)
    return settings


def count_decodes(settings: Settings) -> int:
    replicas, asked = settings.dp_size, settings.decode_workers
    if replicas == 1 or settings.enable_dp_attention:
        return asked
    if asked not in (1, replicas):
        raise StartupError(
            f"--dp-size {replicas} means {replicas} decode workers, "
            f"but --decode-workers says {asked}; give only one of them"
        )
    return replicas


def count_prefills(settings: Settings, most: int) -> int:
    """Across machines it depends on the flags alone, so that all come to the same."""
    asked = int(bool(settings.prefill_tp_size or not settings.decode_workers))
    if settings.nnodes > 1:
        return most * asked
    if settings.device == "cpu":
        return most
    left = len(gpu_ids(settings)) - settings.decode_workers * local_ranks(settings, "decode")
    return min(most, max(left // local_ranks(settings, "prefill"), asked))


def local_ranks(settings: Settings, role: Role) -> int:
    return Mesh.of(settings, role).per_node


def worker_roles(settings: Settings) -> list[Role]:
    """One for each group of ranks."""
    prefills: list[Role] = ["prefill"] * (settings.prefill_workers or 0)
    decodes: list[Role] = ["decode"] * settings.decode_workers
    return prefills + decodes


def is_exposed(settings: Settings) -> bool:
    """Services listen beyond this machine only to join a cluster that others are to reach."""
    return bool(settings.advertise_host and settings.redis_url)


def leads_elsewhere(settings: Settings) -> bool:
    """Whether the router has to reach a worker on another machine."""
    meshes = (Mesh.of(settings, role) for role in worker_roles(settings))
    return any(mesh.at(mesh.leaders[-1]).node for mesh in meshes)


def check_room(settings: Settings) -> None:
    roles = worker_roles(settings)
    for role in dict.fromkeys(reversed(roles)):
        check_gpus(settings, role, local_ranks(settings, role))
    if (address := settings.dist_init_addr) and split_address(address)[1] + len(roles) > 1 << 16:
        raise StartupError(f"--dist-init-addr: {len(roles)} workers need as many ports from it on")
    if leads_elsewhere(settings) and not is_exposed(settings):
        raise StartupError(
            "with --enable-dp-attention some of these workers lead on other machines, where the "
            "router must find them: give every machine --redis-url and its own --advertise-host"
        )


def place_workers(settings: Settings, folder: Path) -> list[dict[str, Any]]:
    """For each group, prefill first: its NUMA nodes, and its first GPU or its turn file."""
    sizes = [local_ranks(settings, role) for role in worker_roles(settings)]
    nodes = deal_nodes(settings.numa_node, sizes)
    if settings.device == "cuda":
        places = share_gpus(gpu_ids(settings), sizes, settings.prefill_workers or 0)
    else:
        places = share_cores(settings, nodes, sizes, folder)
    return [place | {"numa_node": own} for place, own in zip(places, nodes, strict=True)]


def meeting_place(settings: Settings, number: int) -> str | None:
    if not settings.dist_init_addr:
        return None
    host, port = split_address(settings.dist_init_addr)
    return join_address(host, port + number)


def plan_workers(settings: Settings, folder: Path) -> list[Service]:
    """Prefill workers are listed first, and numbered last."""
    planned: list[Service] = []
    roles, places = worker_roles(settings), iter(place_workers(settings, folder))
    for role, count in Counter(roles).items():
        before = settings.decode_workers if role == "prefill" else 0
        first_rank = settings.worker_rank + before * Mesh.of(settings, "decode").dp
        for index in range(count):
            own = replace(
                replace(settings, **next(places)),
                worker_rank=first_rank + index * Mesh.of(settings, role).dp,
                dist_init_addr=meeting_place(settings, before + index),
            )
            planned.append(Service(name_of(role, index, count), role, own))
    return planned


def name_of(role: Role, index: int, count: int) -> str:
    return f"{role}-{index}" if count > 1 else role


def plan_services(settings: Settings, folder: Path, private_redis: str | None) -> list[Service]:
    """The router first. Machines other than the first have only their part of each worker."""
    # Measured once, so that all workers divide the same amount.
    shared = replace(
        settings,
        redis_url=settings.redis_url or private_redis,
        state_dir=settings.state_dir or str(folder / "state"),
        memory_gb=settings.memory_gb or available_memory() / GB,
        local_workers=len(worker_roles(settings)),
    )
    inner = replace(shared, port=0)
    if settings.load_format != "remote_instance":  # Its workers ask the seed's router.
        inner = replace(inner, api_key=None, admin_api_key=None)
    count = settings.tokenizer_worker_num * (not settings.skip_tokenizer_init)
    tokenizers = [Service(name_of("tokenizer", n, count), "tokenizer", inner) for n in range(count)]
    services = ([] if settings.node_rank else tokenizers) + plan_workers(inner, folder)
    if not is_exposed(settings):
        services = [
            Service(name, role, replace(own, host="127.0.0.1", socket=str(folder / name)))
            for name, role, own in services
        ]
    if settings.node_rank:
        return services
    # A replica's number is its place in this list.
    urls = urls_of(sorted(services, key=lambda service: service.role != "decode"))
    router = replace(
        shared,
        worker_urls=(() if is_exposed(settings) else urls) + settings.worker_urls,
        wait_for_services=len(members_of(services)),
    )
    return [Service("router", "router", router), *services]


def members_of(services: list[Service]) -> list[Settings]:
    """As the router counts them: with data-parallel attention, several in a group."""
    return [
        for_worker(own, number)
        for _, role, own in services
        for number in range(1 if role == "tokenizer" else Mesh.of(own, role).dp)
    ]


def urls_of(services: list[Service]) -> tuple[str, ...]:
    return tuple(f"unix:{member.socket}" for member in members_of(services))


def first_to_start(services: list[Service], fewest: Mapping[Role, int]) -> list[Service]:
    """Those that start at once. The other workers keep their shares of the machine for later."""
    router, *others = services
    spare = [s for role, count in fewest.items() for s in of_role(others, role)[count:]]
    first = [service for service in others if service not in spare]
    # With Redis they announce themselves. Without, the router keeps trying their sockets.
    unlisted = urls_of([service for service in spare if service.settings.redis_url])
    urls = tuple(url for url in router.settings.worker_urls if url not in unlisted)
    settings = replace(router.settings, worker_urls=urls, wait_for_services=len(members_of(first)))
    return [router._replace(settings=settings), *first]


def of_role(services: list[Service], role: Role) -> list[Service]:
    return [service for service in services if service.role == role]
