"""SGLang's GenerateRequest as the one request, and its answers as SGLang's messages."""

import json
import uuid
from collections.abc import Iterator, Mapping, MutableSequence, Sequence
from typing import Any

import numpy as np
from google.protobuf.json_format import Error, MessageToJson
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct
from google.protobuf.unknown_fields import UnknownFieldSet

from baton.protos.sglang import scheduler_pb2 as pb
from baton.services.router.errors import NO_PAIRING, RequestError, take_unsupported
from baton.services.router.generation import Generation
from baton.services.router.request import (
    Chunk,
    Finish,
    Logprobs,
    Parsing,
    Position,
    Request,
    Scored,
)

NAMES = {"rid": "request_id", "input_ids": "tokenized.input_ids", "ebnf": "ebnf_grammar"}
NAMES["lora_path"] = "lora_id"
NAMES["routed_dp_rank"] = "data_parallel_rank"
UNSUPPORTED = ("mm_inputs", "input_embeds")
# A 0 cannot be told from an absent value. In these it is valid, so it overrides any default.
LITERAL = (
    "temperature",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "min_new_tokens",
    "ignore_eos",
    "no_stop_trim",
    "skip_special_tokens",
)


def read_fields(message: Message, unsupported: Sequence[str]) -> dict[str, Any]:
    """Those that are set. Refuses the unsupported ones that ask for anything."""
    values, blank = {field.name: value for field, value in message.ListFields()}, type(message)()
    take_unsupported(values, {name: (getattr(blank, name),) for name in unsupported})
    return values


def read_params(params: pb.SamplingParams) -> dict[str, Any]:
    for unknown in UnknownFieldSet(params):  # type: ignore[attr-defined]
        problem = f"this version of Baton does not know its field {unknown.field_number}"
        raise RequestError("sampling_params", problem)
    values = {name: getattr(params, name) for name in LITERAL}
    values |= read_fields(params, ())
    return {name.removesuffix("_grammar"): as_in_json(value) for name, value in values.items()}


def as_in_json(value: Any) -> Any:
    match value:
        case float():  # The sender meant 0.7, and its 32 bits say 0.699999988.
            return float(str(np.float32(value)))
        case Struct():  # It has only one kind of number, and a processor will want its token ids.
            try:
                return json.loads(MessageToJson(value), parse_float=whole_if_it_can_be)
            except (ValueError, Error) as error:
                raise RequestError("custom_params", str(error)) from None
        case Mapping():
            return dict(value)
        case MutableSequence():
            return list(value)
    return value


def whole_if_it_can_be(text: str) -> int | float:
    return int(number) if (number := float(text)).is_integer() else number


def read_logprobs(message: pb.GenerateRequest) -> Logprobs:
    top, start = message.top_logprobs_num, message.logprob_start_len
    if top < 0:
        raise RequestError("top_logprobs_num", "must be at least 0")
    if start < -1:
        raise RequestError("logprob_start_len", "must be at least -1")
    return Logprobs(top, list(message.token_ids_logprob), None if start < 0 else start)


def only_scores(message: pb.GenerateRequest) -> bool:
    """Whether it wants some tokens' chances to come next, and no token. One is drawn for that."""
    params = message.sampling_params
    wants_none = params.HasField("max_new_tokens") and not params.max_new_tokens
    return wants_none and message.return_logprob and bool(message.token_ids_logprob)


def read_request(message: pb.GenerateRequest, adapter: str) -> Request:
    if message.disaggregated_params.ListFields():
        raise RequestError("disaggregated_params", NO_PAIRING)
    given = read_fields(message, UNSUPPORTED)
    sampling = read_params(message.sampling_params)
    return Request(
        rid=message.request_id or uuid.uuid4().hex,
        prompt=list(message.tokenized.input_ids),
        sampling=sampling | {"max_new_tokens": 1} if only_scores(message) else sampling,
        route_defaults={"max_new_tokens": None},
        logprobs=read_logprobs(message) if message.return_logprob else None,
        stream=message.stream,
        adapter=adapter,
        replica=given.get("data_parallel_rank"),
        parsing=Parsing(reasons=True, thinking=True) if message.require_reasoning else None,
        logit_processor=message.custom_logit_processor,
        hidden_states="all" if message.return_hidden_states else None,
    )


class Writer:
    def __init__(self, message: pb.GenerateRequest, generations: Sequence[Generation]) -> None:
        self._generations, self._only_scores = generations, only_scores(message)
        self._sent = [0] * len(generations)

    def replies(self, chunk: Chunk) -> Iterator[pb.GenerateResponse]:
        generation, sent = self._generations[chunk.index], self._sent[chunk.index]
        request, answer = generation.request, generation.answer
        if request.stream and chunk.token_ids:
            self._sent[chunk.index] += len(chunk.token_ids)
            ids, fields = self._part(generation, chunk, sent)
            piece = pb.GenerateStreamChunk(token_ids=ids, **fields)
            yield pb.GenerateResponse(request_id=request.rid, chunk=piece)
        if finish := chunk.finish:
            if self._only_scores and finish.reason == "stop":
                finish = Finish("length")
            ids, fields = self._part(generation, answer, 0)
            fields[
                "matched_stop_str" if isinstance(finish.matched, str) else "matched_token_id"
            ] = finish.matched
            if drafts := generation.drafts:
                fields.update(
                    spec_accepted_tokens=drafts.accepted, spec_draft_tokens=drafts.drafted
                )
            if generation.hidden:
                rows = enumerate(generation.hidden.vectors(len(answer.token_ids)))
                states = [pb.HiddenStates(values=row, layer=-1, position=n) for n, row in rows]
                fields["all_hidden_states"] = states
            whole = pb.GenerateComplete(output_ids=ids, finish_reason=finish.reason, **fields)
            yield pb.GenerateResponse(request_id=request.rid, complete=whole)

    def _part(
        self, generation: Generation, part: Chunk, earlier: int
    ) -> tuple[list[int], dict[str, Any]]:
        """Its tokens, and the fields that a chunk and a whole answer share."""
        ids = [] if self._only_scores else part.token_ids
        fields: dict[str, Any] = {
            "index": part.index,
            "prompt_tokens": len(generation.prompt_ids),
            "completion_tokens": earlier + len(ids),
            "reasoning_tokens": min(generation.answer.reasoning_tokens, earlier + len(ids)),
            "cached_tokens": generation.reuse.cached_tokens,
        }
        if options := generation.request.logprobs:
            shown = part.scores[: len(ids)]
            fields["output_logprobs"] = pb.OutputLogProbs(
                token_ids=ids,
                token_logprobs=[at.chosen[1] for at in shown],
                top_logprobs=[row(at.top) for at in shown if options.top],
                token_ids_logprobs=[row(at.asked) for at in part.scores if options.token_ids],
            )
            if (start := options.prompt_start) is not None and not earlier:
                first = generation.prompt_ids[start : start + 1]
                fields["input_logprobs"] = prompt_scores(first, generation.prompt_scores, options)
        return ids, fields


def row(scored: Sequence[Scored]) -> pb.TopLogProbs:
    return pb.TopLogProbs(token_ids=[s[0] for s in scored], values=[s[1] for s in scored])


def prompt_scores(
    unscored: list[int], scores: Sequence[Position], options: Logprobs
) -> pb.InputLogProbs:
    values = [None] * len(unscored) + [at.chosen[1] for at in scores]
    tops: list[list[Scored]] = [*([] for _ in unscored), *(at.top for at in scores)]
    return pb.InputLogProbs(
        token_ids=unscored + [at.chosen[0] for at in scores],
        token_logprobs=[pb.InputTokenLogProb(value=value) for value in values],
        top_logprobs=map(row, tops if options.top else ()),
    )
