"""What OpenAI's two completion routes share: fields, usage, and the frame around choices."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

from aiohttp import web
from msgspec import Meta, Struct

from baton.services.router.call import Call
from baton.services.router.errors import RequestError, take_unsupported
from baton.services.router.generation import Generation
from baton.services.router.http import exchange
from baton.services.router.http.response_format import read_response_format
from baton.services.router.http.stream import DONE, frame, stream, template
from baton.services.router.native import fields
from baton.services.router.native.fields import Json, Label
from baton.services.router.native.generate import cached_details
from baton.services.router.request import (
    CONSTRAINTS,
    UNSUPPORTED_SAMPLING,
    Chunk,
    Piece,
    Request,
    Sampling,
)
from baton.services.router.router import Router

UNSUPPORTED = UNSUPPORTED_SAMPLING
# Sampling's fields that OpenAI names otherwise.
RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Body(fields.Hints, kw_only=True):
    model: Label = "default"
    n: Annotated[int, Meta(ge=1)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    rid: Label | list[Label] = ""
    cache_salt: Label | list[Label] = ""
    extra_key: Label | list[Label] = ""
    return_token_ids: bool = False
    return_prompt_token_ids: bool = False
    return_cached_tokens_details: bool = False
    return_spec_tokens_details: bool = False
    return_timings: bool = False


def check_values(router: Router, values: Json, unsupported: Mapping[str, tuple[Any, ...]]) -> None:
    take_unsupported(values, {**UNSUPPORTED, **unsupported})
    read_model(router, values)
    if values.get("return_hidden_states") is True:  # These routes give only that one.
        values["return_hidden_states"] = "last"


def read_model(router: Router, values: Json) -> None:
    """Sets `lora_path`, if `model` is `base:adapter`, or an id of /v1/models."""
    model, served = values.get("model"), router.roster.served
    if not isinstance(model, str) or not (":" in model or served.knows(model)):
        return
    if model == router.model_name:
        return
    if served.knows(model):
        name = values.get("lora_path") or model
    elif model.startswith(own := f"{router.model_name}:"):
        name = model.removeprefix(own).strip()
    else:
        name = model.partition(":")[2].strip()
    if name and isinstance(name, str):
        try:
            served.digest_of(name)
        except RequestError as error:
            raise error.renamed({"lora_path": "model"}) from None
        values["lora_path"] = name


def pick_sampling(values: Json, names: Mapping[str, str]) -> Json:
    given = {field: values.get(names.get(field, field)) for field in Sampling.__struct_fields__}
    sampling = {field: value for field, value in given.items() if value is not None}
    for field, value in read_response_format(values.get("response_format")).items():
        if clashes := [name for name in CONSTRAINTS if sampling.get(name, "") != ""]:
            raise RequestError("response_format", f"cannot be enforced together with {clashes[0]}")
        sampling[field] = value
    return sampling


def client_names(values: Json, names: Mapping[str, str]) -> dict[str, str]:
    """For errors: the fields of the one request, as this client knows them."""
    formatted = read_response_format(values.get("response_format"))
    return {**names, **dict.fromkeys(formatted, "response_format")}


class Responder:
    """A route gives the objects' names and the shape of a choice."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    # A streamed choice that adds nothing.
    no_choice: ClassVar[Json]

    def __init__(self, router: Router, body: Body, response_id: str) -> None:
        self.router, self.body = router, body
        model = router.model_name if body.model == "default" else body.model
        self.head = {"id": response_id, "created": int(time.time()), "model": model}

    async def prepare(self, call: Call) -> None:
        """Runs before anything is sent."""

    def content(self, generation: Generation, chunk: Chunk, first: bool) -> Json:
        raise NotImplementedError

    def bare_piece(self, chunk: Chunk) -> Piece | None:
        """Its one piece, if the event for that differs from others of its kind only in the text."""
        return Piece("content", chunk.text) if chunk.text else None

    def opening(self, index: int) -> Iterator[Json]:
        """Streamed choices that come before any text."""
        return iter(())

    async def respond(
        self, request: web.Request, requests: Sequence[Request], names: Mapping[str, str]
    ) -> web.StreamResponse:
        try:
            async with self.router.call(requests) as call:
                await self.prepare(call)
                if self.body.stream:
                    return await stream(request, call, Events(self, call))
                await call.wait()
                choices = [self.choice(g, g.answer, first=True) for g in call.generations]
                answers = [generation.answer for generation in call.generations]
                counts = [len(answer.token_ids) for answer in answers]
                reasoning = sum(answer.reasoning_tokens for answer in answers)
                whole: Json = {"object": self.whole_object, "choices": choices}
                whole |= {"usage": usage(call.by_prompt, sum(counts), reasoning)} | self.trailer(
                    call
                )
                return exchange.reply(self.head | whole)
        except RequestError as error:
            raise error.renamed(names) from None

    def choice(self, generation: Generation, chunk: Chunk, first: bool) -> Json:
        body, finish = self.body, chunk.finish
        choice: Json = {"index": chunk.index, "finish_reason": finish and finish.reason}
        choice |= self.content(generation, chunk, first)
        choice["matched_stop"] = finish and finish.matched
        if finish and generation.hidden:
            last = generation.hidden.last(len(generation.answer.token_ids))
            choice.get("delta", choice)["hidden_states"] = last
        if body.return_token_ids:
            choice["token_ids"] = chunk.token_ids
        if first and (body.return_token_ids or body.return_prompt_token_ids):
            choice["prompt_token_ids"] = generation.prompt_ids
        return choice

    def trailer(self, call: Call) -> Json:
        last = max(call.generations, key=lambda generation: generation.last_token)
        trailer: Json = {"metadata": {"weight_version": last.weight_version}}
        extras = call.generations[0].timeline.report() if self.body.return_timings else {}
        if self.body.return_cached_tokens_details:
            details = cached_details(self.router, [first.reuse for first, *_ in call.by_prompt])
            extras["cached_tokens_details"] = details
        if self.body.return_spec_tokens_details and call.generations[0].drafts:
            reports = [generation.speculation() for generation in call.generations]
            extras["spec_tokens_details"] = reports if reports[1:] else reports[0]
        if routed := [
            g.routed.report(len(g.answer.token_ids)) for g in call.generations if g.routed
        ]:
            extras["routed_experts"] = routed if routed[1:] else routed[0]
        return trailer | {"sglext": extras} if extras else trailer


class Events:
    """A streamed answer."""

    def __init__(self, responder: Responder, call: Call) -> None:
        self._responder, self._call, body = responder, call, responder.body
        self._options, self._with_ids = body.stream_options, body.return_token_ids
        self._head = responder.head | {"object": responder.chunk_object}
        self._counts = [0] * len(call.generations)
        self._reasoning = [0] * len(call.generations)
        # By choice and kind of piece, where events hold nothing but text.
        self._templates: dict[tuple[int, str], Callable[[str], bytes]] = {}

    def events(self, chunk: Chunk) -> bytes:
        index, responder = chunk.index, self._responder
        first = not self._counts[index]
        self._counts[index] += len(chunk.token_ids)
        self._reasoning[index] += chunk.reasoning_tokens
        piece = None if chunk.finish else responder.bare_piece(chunk)
        if piece and (write := self._templates.get((index, piece.kind))):
            return write(piece.text)

        generation, continuous = self._call.generations[index], self._options.continuous_usage_stats
        counts = self._counts[index], self._reasoning[index]
        so_far = usage([[generation]], *counts) if continuous else None

        def event(choice: Json) -> Json:
            return self._head | {"choices": [choice], "usage": so_far}

        if piece and not (continuous or self._with_ids or generation.request.logprobs):

            def event_with(text: str) -> Json:
                alike = Chunk(index, text, parsed=[Piece(piece.kind, text)])
                return event(responder.choice(generation, alike, first=False))

            self._templates[index, piece.kind] = template(event_with)
        choices = list(responder.opening(index)) if first else []
        if first or chunk.pieces or chunk.scores or chunk.finish or self._with_ids:
            choices.append(responder.choice(generation, chunk, first))
        events = [*map(event, choices)]
        if chunk.finish:
            events[-1]["metadata"] = {"weight_version": generation.weight_version}
        return frame(events)

    def closing(self) -> bytes:
        trailer, asked = self._responder.trailer(self._call), self._options.include_usage
        if not asked and "sglext" not in trailer:
            return DONE
        counts = sum(self._counts), sum(self._reasoning)
        total = usage(self._call.by_prompt, *counts) if asked else None
        # Clients that did not ask for the usage index the choices of every event.
        choices = [] if asked else [self._responder.no_choice]
        return frame([self._head | {"choices": choices, "usage": total} | trailer]) + DONE

    def failure(self, error: RequestError) -> bytes:
        return frame([{"error": exchange.flat_error(error)}]) + DONE


def usage(
    by_prompt: Sequence[Sequence[Generation]], completion_tokens: int, reasoning_tokens: int = 0
) -> Json:
    """A prompt counts once, however many answers it has."""
    prompt_tokens = sum(len(answers[0].prompt_ids) for answers in by_prompt)
    cached = sum(answers[0].reuse.cached_tokens for answers in by_prompt)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "reasoning_tokens": reasoning_tokens,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }
