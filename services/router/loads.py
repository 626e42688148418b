"""How busy each replica is, for a balancer in front. Without --dp-size all workers are one.

A request is counted at its decode worker. A prefill worker holds a second copy of some, so only the
tokens that it has still to compute are added. What belongs to no replica is dealt out evenly.
"""

from collections.abc import Callable, Collection
from datetime import UTC, datetime
from functools import partial
from statistics import fmean

from msgspec import Struct

from baton.config.host import GB
from baton.services.router.errors import RequestError, unavailable
from baton.services.router.fleet.roster import Roster
from baton.services.router.router import Router
from baton.services.router.speculation import acceptance_of

SECTIONS = ("core", "memory", "spec", "lora", "disagg", "queues", "all")


class Memory(Struct):
    weight_gb: float
    kv_cache_gb: float
    token_capacity: int


class Speculative(Struct):
    accept_length: float
    accept_rate: float


class Lora(Struct):
    slots_used: int
    slots_total: int
    utilization: float


class Disaggregation(Struct):
    """Where the requests that are counted above stand in their hand-off."""

    # As in /model_info.
    mode: str
    prefill_prealloc_queue_reqs: int
    prefill_inflight_queue_reqs: int
    decode_prealloc_queue_reqs: int
    decode_transfer_queue_reqs: int
    decode_retracted_queue_reqs: int


class Queues(Struct):
    waiting: int
    retracted: int
    grammar: int = 0
    paused: int = 0


class Load(Struct, omit_defaults=True):
    """Under SGLang's names."""

    dp_rank: int
    num_running_reqs: int
    num_waiting_reqs: int
    num_total_reqs: int
    # Prompt tokens that some worker has still to compute.
    num_waiting_uncached_tokens: int
    # Slots that requests and pins hold, and the tokens of running and waiting requests.
    num_used_tokens: int
    num_total_tokens: int
    max_total_num_tokens: int
    max_running_requests: int
    token_usage: float
    # The share of the seats or of the pool, whichever is fuller.
    utilization: float
    gen_throughput: float
    cache_hit_rate: float
    memory: Memory | None = None
    speculative: Speculative | None = None
    lora: Lora | None = None
    disaggregation: Disaggregation | None = None
    queues: Queues | None = None


def timestamp() -> str:
    return datetime.now(UTC).isoformat()


def measure(
    router: Router, dp_rank: int | None = None, include: Collection[str] = ()
) -> list[Load]:
    """Of that replica, or of all that run. With nothing to include, each has all sections."""
    roster = router.roster
    roster.replicas.check("dp_rank", dp_rank)
    if unknown := [name for name in include if name not in SECTIONS]:
        raise RequestError("include", f"{unknown[0][:50]!a} is none of {', '.join(SECTIONS)}")
    wanted = SECTIONS if not include or "all" in include else include
    # Zeros would draw a balancer's traffic.
    if not roster.takers:
        raise (roster.pooling_post if roster.pools else roster.decode_post).vacancy
    replicas = {number: links for number, links in enumerate(roster.replicas.members) if links}
    if dp_rank is not None and dp_rank not in replicas:
        raise unavailable(f"replica {dp_rank} is not running")

    # Workers' reports come late, and lack the requests that this router has not yet placed.
    dispatcher = router.dispatcher
    answers = dispatcher.unfinished if roster.pools else sum(map(len, dispatcher.running.values()))
    placed = {
        number: max(
            sum(link.status.running + link.status.waiting for link in links),
            min(sum(roster.board.booked_requests(link.id) for link in links), answers),
        )
        for number, links in replicas.items()
    }
    unplaced, loads = max(answers - sum(placed.values()), 0), []
    for index, number in enumerate(replicas):
        if dp_rank in (None, number):
            share = partial(even_share, index, len(replicas))
            loads.append(load_of(roster, number, placed[number] + share(unplaced), share, wanted))
    return loads


def even_share(index: int, parts: int, total: int) -> int:
    return total // parts + (index < total % parts)


def load_of(
    roster: Roster, number: int, requests: int, share: Callable[[int], int], wanted: Collection[str]
) -> Load:
    links = roster.replicas.members[number]
    decodes, infos = [link.status for link in links], [link.info for link in links]
    prefills = [link.status for link in roster.prefills if link not in roster.takers]
    running, queued = sum(s.running for s in decodes), sum(s.waiting for s in decodes)
    waiting, backlog = requests - running, share(sum(s.backlog_tokens for s in prefills))
    used, retracted = sum(s.used_tokens for s in decodes), sum(s.retracted for s in decodes)
    slots, seats = sum(i.pool_tokens for i in infos), sum(i.max_running_requests for i in infos)
    load = Load(
        dp_rank=number,
        num_running_reqs=running,
        num_waiting_reqs=waiting,
        num_total_reqs=running + waiting,
        num_waiting_uncached_tokens=sum(s.backlog_tokens for s in decodes) + backlog,
        num_used_tokens=used,
        num_total_tokens=sum(s.request_tokens for s in decodes),
        max_total_num_tokens=slots,
        max_running_requests=seats,
        token_usage=used / slots,
        utilization=max(used / slots, running / seats),
        gen_throughput=sum(s.throughput for s in decodes),
        cache_hit_rate=fmean(s.hit_rate for s in decodes),
    )
    if "memory" in wanted:
        load.memory = Memory(
            weight_gb=sum(info.weight_bytes for info in infos) / GB,
            kv_cache_gb=sum(info.pool_bytes for info in infos) / GB,
            token_capacity=slots,
        )
    if "spec" in wanted and any(info.speculation for info in infos):
        load.speculative = Speculative(*acceptance_of(decodes))
    if "lora" in wanted and (room := sum(info.adapter_slots for info in infos)):
        taken = sum(s.adapters_in_use for s in decodes)
        load.lora = Lora(taken, room, taken / room)
    if "disagg" in wanted and prefills:
        load.disaggregation = Disaggregation(
            mode="null",
            prefill_prealloc_queue_reqs=share(sum(s.waiting for s in prefills)),
            prefill_inflight_queue_reqs=share(sum(s.running for s in prefills)),
            decode_prealloc_queue_reqs=queued - retracted,
            decode_transfer_queue_reqs=sum(s.filling for s in decodes),
            decode_retracted_queue_reqs=retracted,
        )
    if "queues" in wanted:
        load.queues = Queues(
            waiting=waiting - retracted,
            retracted=retracted,
            paused=(running + waiting) * roster.served.state.halts,
        )
    return load
