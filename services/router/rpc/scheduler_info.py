"""What /model_info, /server_info and /v1/loads say, as SGLang's messages."""

import json
import time
from statistics import fmean
from typing import Any

from msgspec import to_builtins

from baton import __version__
from baton.protos.sglang import scheduler_pb2 as pb
from baton.services.router import info
from baton.services.router.loads import Load, timestamp
from baton.services.router.router import Router

# What a gateway applies to a request that leaves them out.
SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
LIMITS = ("max_total_num_tokens", "max_req_len", "max_req_input_len")


def model_info(router: Router) -> pb.GetModelInfoResponse:
    roster, identity = router.roster, info.model_info(router)
    model, vocabulary = roster.standard.model, roster.vocabulary
    preferred = identity.pop("preferred_sampling_params") or {}
    defaults = router.chat_defaults() | {k: v for k, v in preferred.items() if v is not None}
    return pb.GetModelInfoResponse(
        **known_to(pb.GetModelInfoResponse, identity),
        # A gateway would send `mm_inputs`, which this door refuses.
        supports_vision=False,
        num_labels=len(labels := model.pooling.labels),
        id2label_json=json.dumps(dict(enumerate(labels))) if labels else "",
        max_context_length=roster.max_length,
        max_req_input_len=info.longest_prompt(roster),
        vocab_size=model.vocab_size,
        eos_token_ids=dict.fromkeys([*model.eos_token_ids, *vocabulary.end_ids]),
        bos_token_id=vocabulary.bos_id,
        pad_token_id=vocabulary.pad_id,
        preferred_sampling_params=json.dumps(preferred) if preferred else "",
        default_sampling_params_json=json.dumps(
            {name: defaults[name] for name in SAMPLING_DEFAULTS if name in defaults}
        ),
    )


def server_info(router: Router) -> pb.GetServerInfoResponse:
    values, now, dispatcher = info.server_info(router), time.time(), router.dispatcher
    silence = time.monotonic() - dispatcher.last_output
    reply = pb.GetServerInfoResponse(
        max_total_num_tokens=values["max_total_num_tokens"],
        active_requests=len(dispatcher.running),
        last_receive_timestamp=now - silence if dispatcher.last_output else 0,
        uptime_seconds=now - router.started,
        sglang_version=__version__,
        server_type="grpc",
        is_paused=values["is_paused"],
    )
    reply.server_args.update(to_builtins(values))
    reply.scheduler_info.update({name: values[name] for name in LIMITS})
    reply.start_time.FromNanoseconds(round(router.started * 1e9))
    return reply


def loads(each: list[Load]) -> pb.GetLoadsResponse:
    aggregate = pb.AggregateMetrics(
        total_running_reqs=sum(load.num_running_reqs for load in each),
        total_waiting_reqs=sum(load.num_waiting_reqs for load in each),
        total_reqs=sum(load.num_total_reqs for load in each),
        avg_token_usage=fmean(load.token_usage for load in each),
        avg_throughput=fmean(load.gen_throughput for load in each),
        avg_utilization=fmean(load.utilization for load in each),
    )
    return pb.GetLoadsResponse(
        timestamp=timestamp(),
        version=__version__,
        dp_rank_count=len(each),
        loads=[pb.SchedulerLoad(**known_to(pb.SchedulerLoad, to_builtins(load))) for load in each],
        aggregate=aggregate,
    )


def known_to(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in kind.DESCRIPTOR.fields_by_name}
