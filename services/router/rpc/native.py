"""Baton's own gRPC contract."""

import uuid
from typing import Any

from baton.cluster.rpc import Context
from baton.protos import router_pb2 as pb
from baton.protos.generation_pb2 import Finish, SamplingParams, TokenIds
from baton.protos.router_pb2_grpc import RouterServicer
from baton.services.router.access import Level
from baton.services.router.documents import read_object
from baton.services.router.errors import RequestError
from baton.services.router.generation import Generation
from baton.services.router.request import (
    Chunk,
    Logprobs,
    Parsing,
    Position,
    Prompt,
    Request,
    Scored,
    namespace,
    read_chat,
)
from baton.services.router.router import Router
from baton.services.router.rpc.door import Door
from baton.services.router.rpc.vectors import embed_batch

NAMES = {
    "top_logprobs_num": "logprobs.top",
    "token_ids_logprob": "logprobs.token_ids",
    "logprob_start_len": "logprobs.prompt_start",
    "chat_template_kwargs": "template_kwargs_json",
    "custom_params": "custom_params_json",
}
REASONS = {"stop": Finish.STOP, "length": Finish.LENGTH, "abort": Finish.ABORT}
LEVELS = {
    "Generate": Level.NORMAL,
    "Embed": Level.NORMAL,
    "Tokenize": Level.NORMAL,
    "Detokenize": Level.NORMAL,
    "GetModel": Level.NORMAL,
    "Abort": Level.ADMIN,
}


class RouterService(RouterServicer):
    def __init__(self, router: Router) -> None:
        self._router, self._door = router, Door(router, NAMES)

    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with (
            self._door.attending(context),
            self._router.call([read_request(self._router, message)]) as call,
        ):
            sent = [0] * len(call.generations)
            async for chunk in call.chunks():
                reply = write_response(call.generations[chunk.index], chunk, sent[chunk.index])
                sent[chunk.index] = reply.usage.completion_tokens
                await self._door.write(context, reply)

    async def Embed(self, message: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with self._door.attending(context):
            return await embed_batch(self._router, message)

    async def Tokenize(self, message: pb.TokenizeRequest, context: Context) -> TokenIds:
        async with self._door.attending(context), self._router.dispatcher.chore():
            return TokenIds(ids=await self._router.tokenize(read_prompt(self._router, message)))

    async def Detokenize(self, message: TokenIds, context: Context) -> pb.Text:
        async with self._door.attending(context), self._router.dispatcher.chore():
            return pb.Text(text=await self._router.detokenize("ids", list(message.ids), True))

    async def Abort(self, message: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        async with self._door.attending(context):
            if message.rid:
                self._router.abort(message.rid)
            return pb.AbortResponse()

    async def GetModel(self, message: pb.GetModelRequest, context: Context) -> pb.Model:
        async with self._door.attending(context):
            roster = self._router.roster
            size = roster.standard.model.vocab_size
            return pb.Model(
                name=self._router.model_name, max_tokens=roster.max_length, vocab_size=size
            )


def read_prompt(router: Router, message: Any) -> Prompt:
    match message.WhichOneof("prompt"):
        case "text":
            return str(message.text)
        case "input_ids":
            return list(message.input_ids.ids)
        case None:
            raise RequestError("prompt", "none is set")
    chat = message.chat
    document, depth = chat.template_kwargs_json or "{}", router.settings.max_json_depth
    variables = read_object(document, depth, "template_kwargs_json")
    messages = [{"role": turn.role, "content": turn.content} for turn in chat.messages]
    return read_chat(messages, variables, chat.continue_final_message)


def read_params(params: SamplingParams, max_depth: int) -> dict[str, Any]:
    given = {field.name: value for field, value in params.ListFields()}
    containers = {"logit_bias": dict, "stop": list, "stop_regex": list, "stop_token_ids": list}
    if "custom_params_json" in given:
        document = given.pop("custom_params_json") or "{}"
        given["custom_params"] = read_object(document, max_depth, "custom_params_json")
    return given | {name: kind(given[name]) for name, kind in containers.items() if name in given}


def read_request(router: Router, message: pb.GenerateRequest) -> Request:
    asked = message.logprobs
    start = asked.prompt_start if asked.HasField("prompt_start") else None
    logprobs = Logprobs(asked.top, list(asked.token_ids), start)
    return Request(
        rid=message.rid or uuid.uuid4().hex,
        prompt=read_prompt(router, message),
        sampling=read_params(message.sampling, router.settings.max_json_depth),
        route_defaults=router.chat_defaults() if message.HasField("chat") else {},
        logprobs=logprobs if message.HasField("logprobs") else None,
        cache_salt=namespace(message.cache_salt, ""),
        stream=True,
        adapter=message.lora_path,
        priority=message.priority if message.HasField("priority") else None,
        routing_key=message.routing_key,
        replica=message.routed_dp_rank if message.HasField("routed_dp_rank") else None,
        parsing=Parsing(reasons=True, thinking=message.require_reasoning or None)
        if message.HasField("chat") or message.require_reasoning
        else None,
        logit_processor=message.custom_logit_processor,
    )


def write_response(generation: Generation, chunk: Chunk, sent: int) -> pb.GenerateResponse:
    def logprob(scored: Scored) -> pb.Logprob:
        return pb.Logprob(
            token_id=scored[0], logprob=scored[1], piece=generation.vocabulary.piece(scored[0])
        )

    def position(at: Position) -> pb.TokenLogprobs:
        top, asked = map(logprob, at.top), map(logprob, at.asked)
        return pb.TokenLogprobs(chosen=logprob(at.chosen), top=top, asked=asked)

    reply = pb.GenerateResponse(
        rid=generation.request.rid,
        index=chunk.index,
        text=chunk.text,
        weight_version=generation.weight_version,
        token_ids=chunk.token_ids,
        logprobs=map(position, chunk.scores),
        prompt_logprobs=map(position, () if sent else generation.prompt_scores),
        usage=pb.Usage(
            prompt_tokens=len(generation.prompt_ids),
            completion_tokens=sent + len(chunk.token_ids),
            reasoning_tokens=min(generation.answer.reasoning_tokens, sent + len(chunk.token_ids)),
            cached_tokens=generation.reuse.cached_tokens,
        ),
    )
    if finish := chunk.finish:
        reply.finish.reason, reply.finish.message = REASONS[finish.reason], finish.message
        if isinstance(finish.matched, int):
            reply.finish.token_id = finish.matched
        elif finish.matched is not None:
            reply.finish.text = finish.matched
    return reply
