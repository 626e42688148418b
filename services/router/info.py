"""What the router says about the model, itself and the other services."""

import json
import os
import shlex
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from baton import __version__
from baton.cluster.rpc import advertised_host
from baton.config.flags import option_name, to_text
from baton.config.host import GB, is_wildcard, join_address
from baton.config.settings import TIERS, Settings
from baton.protos.member_pb2 import Pair, Status
from baton.services.router import layout
from baton.services.router.admission import PROMPT_MARGIN
from baton.services.router.fleet.link import Link, WorkerLink
from baton.services.router.fleet.roster import Roster
from baton.services.router.router import Router
from baton.services.router.speculation import acceptance_of

Json = dict[str, Any]
# SGLang's flags that its clients read back.
ASSUMED: Json = {"enable_metrics": True, "enable_cache_report": True}


def model_info(router: Router) -> Json:
    settings, roster, model = router.settings, router.roster, router.roster.standard.model
    updated = roster.served.state.weights
    return {
        "model_path": (updated and updated.path) or model.model_path,
        "served_model_name": router.model_name,
        "tokenizer_path": roster.vocabulary.path or model.model_path,
        "is_generation": not roster.pools,
        "preferred_sampling_params": settings.preferred_sampling_params,
        "weight_version": roster.served.version,
        "load_format": model.load_format,
        "reasoning_parser": roster.vocabulary.reasoning_format or None,
        "tool_call_parser": roster.vocabulary.tool_format or None,
        # The router is one whole server to its clients, however it is split inside.
        "disaggregation_mode": "null",
        "has_image_understanding": model.takes_images,
        "has_audio_understanding": False,
        "model_type": model.model_type,
        "architectures": list(model.architectures),
    }


def longest_prompt(roster: Roster) -> int:
    return roster.max_length - (0 if roster.pools else PROMPT_MARGIN)


def kv_transport(workers: Iterable[WorkerLink]) -> str:
    return "nixl" if all(link.info.kv_transport == "nixl" for link in workers) else "grpc"


def server_info(router: Router) -> Json:
    settings, roster, standard = router.settings, router.roster, router.roster.standard
    identity = model_info(router)
    resolved = {
        **{key: identity[key] for key in ("model_path", "served_model_name", "tokenizer_path")},
        **{key: identity[key] for key in ("reasoning_parser", "tool_call_parser")},
        "weight_version": roster.served.version,
        "enable_lora": bool(standard.adapter_slots),
        "port": settings.port_for("router"),
        "grpc_port": settings.public_grpc_port,
        "device": standard.device.partition(":")[0],
        "chunked_prefill_size": standard.chunked_prefill_size,
        "max_running_requests": standard.max_running_requests,
        "kernel_backend": standard.numerics.partition("-")[0],
        "model_impl": standard.model.model_impl,
        "dtype": standard.page_format.dtype.partition(" ")[0],
        "page_size": standard.page_format.page_size,
        "context_length": standard.model.context_length,
        "kv_transport": kv_transport(roster.workers.values()),
        **layout.sizes(roster),
    }
    states = [
        {
            "last_gen_throughput": link.status.throughput,
            "effective_max_running_requests_per_dp": link.info.max_running_requests,
            "memory_usage": {
                "weight": round(link.info.weight_bytes / GB, 2),
                "kvcache": round(link.info.pool_bytes / GB, 2),
                "token_capacity": link.info.pool_tokens,
            },
        }
        | (
            {"avg_spec_accept_length": acceptance_of([link.status])[0]}
            if link.info.speculation
            else {}
        )
        for replica in roster.replicas.members
        for link in replica
    ]
    return (
        ASSUMED
        | settings.redacted()
        | resolved
        | {
            "version": __version__,
            "cache_index": "redis" if roster.mirror else "none",
            "max_total_num_tokens": standard.pool_tokens,
            "max_req_len": roster.max_length,
            "max_req_input_len": longest_prompt(roster),
            "launch_command": launch_command(settings),
            "startup_time": router.startup_seconds,
            "has_chat_template": roster.vocabulary.has_chat_template,
            "is_embedding": roster.pools,
            "is_paused": roster.served.state.halts,
            "kv_events": settings.kv_events_config,
            "internal_states": states,
        }
    )


def launch_command(settings: Settings) -> str:
    """A command that sets the same flags, with no secret in it."""
    words = ["baton", "serve" if settings.wait_for_services else "router"]
    for flag, value in zip(fields(settings), settings.redacted().values(), strict=True):
        if value != flag.default:
            values = (
                value if isinstance(value, tuple) else [] if value is True else [to_text(value)]
            )
            words += [option_name(flag), *map(str, values)]
    return shlex.join(words)


def workers(router: Router) -> list[Json]:
    own = {
        "id": router.id,
        "role": "router",
        "host": advertised_host(router.settings),
        "pid": os.getpid(),
        "state": "ready" if router.phase == "serving" else router.phase,
        "running": router.dispatcher.unfinished,
    }
    return [own, *(describe(link, router.roster) for link in router.roster.links.values())]


def describe(link: Link, roster: Roster) -> Json:
    row: Json = {
        "id": link.id,
        "role": link.role,
        "host": link.description.host,
        "pid": link.description.pid,
        "state": link.state,
        "running": link.running if link.state != "dead" else 0,
        "address": link.address,
        "reason": link.reason or None,
    }
    if isinstance(link, WorkerLink):
        row["numerics"], row["kv_transport"] = link.info.numerics, link.info.kv_transport
        names = "indexed_pages", "indexed_host_pages", "indexed_storage_pages"
        for name, tier in zip(names, TIERS, strict=True):
            row[name] = len(roster.board.index.pages(link.id, tier))
        row["device"] = link.info.device
        row["booked_requests"] = roster.board.booked_requests(link.id)
        status = Status() if link.state == "dead" else link.status
        for name in ("waiting", "used_tokens", "evictable_tokens", "throughput"):
            row[name] = getattr(status, name)
        row["pool_tokens"], row["cache_hit_rate"] = link.info.pool_tokens, status.hit_rate
        row["weights"], adapters = link.status.weights or None, roster.served.adapters.items()
        row["adapters"] = [name for name, each in adapters if each.digest in status.adapters]
        row["pairs"] = pairs(link, roster) if link.state != "dead" else []
        optional = {"dp_rank": roster.replicas.of(link), "group": layout.describe_group(link)}
        row |= {name: value for name, value in optional.items() if value is not None}
    return row


def pairs(link: WorkerLink, roster: Roster) -> list[Json]:
    """How it pushes pages to each other worker, and how many it has."""
    pushed = defaultdict(Pair, {pair.peer: pair for pair in link.status.pairs})
    return [
        {
            "peer": peer.id,
            "transport": kv_transport([link, peer]),
            "fills": pushed[peer.id].fills,
            "bytes": pushed[peer.id].bytes,
        }
        for peer in roster.workers.values()
        if peer is not link
    ]


def first_request(roster: Roster) -> tuple[str, Json]:
    question, labels = "What is the capital of France?", roster.standard.model.pooling.labels
    if not roster.tokenizers and roster.pools:
        return "/encode", {"input_ids": [1, 2, 3]}
    if not roster.tokenizers:
        return "/generate", {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 8}}
    if len(labels) == 1:
        return "/v1/rerank", {"query": question, "documents": ["Cats purr.", "It is Paris."]}
    if roster.pools:
        return "/v1/classify" if labels else "/v1/embeddings", {"input": question}
    if roster.vocabulary.has_chat_template:
        messages = [{"role": "user", "content": question}]
        return "/v1/chat/completions", {"messages": messages, "max_tokens": 64}
    return "/v1/completions", {"prompt": "The capital of France is"}


def describe_pooling(roster: Roster) -> str:
    pooling = roster.standard.model.pooling
    kind = "scores" if pooling.labels else "normalised values" if pooling.normalizes else "values"
    return f"{pooling.size} {kind} for up to {roster.max_length} tokens, pooled by {pooling.method}"


def banner(router: Router) -> str:
    """What start-up chose, and a first request to paste."""
    settings, roster, standard = router.settings, router.roster, router.roster.standard
    host = "127.0.0.1" if is_wildcard(settings.host) else settings.host
    scheme = "https" if settings.ssl_certfile else "http"
    url = f"{scheme}://{join_address(host, settings.port_for('router'))}"
    path, body = first_request(roster)
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' if settings.api_key else ""
    counts = len(roster.tokenizers), len(roster.prefills), len(roster.decodes)
    devices = sorted({link.info.device for link in (*roster.decodes, *roster.prefills)})
    where = "the CPU" if devices == ["cpu"] else ", ".join(devices)
    tiers = "the pool"
    if standard.host_tokens:
        tiers += f", host memory ({standard.host_tokens} tokens)"
    if standard.storage_backend:
        tiers += f", storage ({standard.storage_backend})"
    calls, reasoning = roster.vocabulary.tool_format, roster.vocabulary.reasoning_format
    formats = f"tool calls: {calls or 'none'}"
    if roster.vocabulary.describes_tools:
        formats += " (the chat template ignores tools, so Baton describes them)"
    model = standard.model.model_type + " with images" * standard.model.takes_images
    if standard.model.model_impl == "transformers":
        model += ", on transformers' code, which is slower than Baton's own"
    drafters = {link.info.speculation for link in roster.decodes} - {""}
    model += f", quantized ({standard.quantization})" * bool(standard.quantization)
    model += f", speculating with {' and '.join(sorted(drafters))}" * bool(drafters)
    if slots := standard.adapter_slots:
        model += f", with {len(roster.served.adapters)} adapters for {slots} slots"
    output = f"parsers       {formats}; reasoning: {reasoning or 'none'}"
    output = f"output        {describe_pooling(roster)}" if roster.pools else output
    stands_by = ", standing by" if roster.replicas.count == 1 else "; prefill stands by"
    standby = stands_by * bool(roster.pools and roster.prefills and roster.decodes)
    spread = f"\n  layout        {words}" if (words := layout.in_words(roster)) else ""
    return f"""\
Baton serves {router.model_name}
  model         {model}
  topology      router, {counts[0]} tokenizer, {counts[1]} prefill, {counts[2]} decode{standby}\
{spread}
  kernels       {standard.numerics} on {where}, in {standard.page_format.dtype}
  memory        {standard.weight_bytes / GB:.2f} GB of weights; for each worker up to \
{standard.pool_bytes / GB:.2f} GB of KV ({standard.pool_tokens} tokens)
  KV transport  {kv_transport(roster.workers.values())}
  cache tiers   {tiers}
  cache index   {"redis" if roster.mirror else "none"}
  {output}
  HTTP          {url}
  gRPC          {join_address(host, settings.public_grpc_port)}

curl {url}{path}{key} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"""
