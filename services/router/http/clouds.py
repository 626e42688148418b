"""The routes that SageMaker and Vertex AI call in a container."""

import os
import re
from typing import Annotated, Any, TypedDict

from aiohttp import web
from msgspec import Meta, Struct

from baton.config.errors import StartupError
from baton.services.router.access import Level
from baton.services.router.errors import RequestError, convert, take_unsupported
from baton.services.router.http import answers, bodies, chat, completions, control, openai, vectors
from baton.services.router.http.exchange import openai_error, read_body, read_hints, reply
from baton.services.router.http.generate import Events
from baton.services.router.http.openapi import REFERENCE
from baton.services.router.http.route import Route
from baton.services.router.http.stream import stream
from baton.services.router.media import Image
from baton.services.router.native import generate
from baton.services.router.native.fields import Json
from baton.services.router.router import Router

# Vertex AI tells a container in these where it will call.
PREDICT_PATH, HEALTH_PATH = "AIP_PREDICT_ROUTE", "AIP_HEALTH_ROUTE"
PATH = re.compile(r"/[\w.~:@/-]*", re.ASCII)
PROMPTS = "text", "input_ids"
OF_AN_INSTANCE = (*PROMPTS, "image_data")
IN_PARAMETERS = {"input_embeds": (), "lora_path": ("",), "return_routed_experts": (False,)}
IN_PARAMETERS["routed_dp_rank"] = (0,)


class Instance(Struct):
    text: str | None = None
    input_ids: list[int] | None = None
    image_data: Image | list[Image] | None = None


class Instances(Struct):
    instances: list[Instance]
    parameters: dict[str, Any] = {}


class Predictions(TypedDict):
    predictions: list[answers.Generated]


def check() -> None:
    for name in PREDICT_PATH, HEALTH_PATH:
        if (path := os.environ.get(name)) and not PATH.fullmatch(path):
            raise StartupError(f"{name}: must be a plain path such as /predict, not {path!r}")


async def invoke(router: Router, request: web.Request) -> web.StreamResponse:
    given = set(await read_body(request))
    if "messages" in given:
        return await chat.complete(router, request)
    if "prompt" in given:
        return await completions.complete(router, request)
    if "input" in given:
        return await vectors.embed(router, request)
    raise RequestError("messages", "give messages for a chat, a prompt, or an input to embed")


async def predict(router: Router, request: web.Request) -> web.StreamResponse:
    """Instances are a batch for /generate, and the parameters are its other fields."""
    given = await read_body(request, json_only=False)
    parameters = convert(given, Instances).parameters
    if not given["instances"]:
        return reply({"predictions": []})
    prompts = read_prompts(given["instances"])
    if misplaced := parameters.keys() & {*OF_AN_INSTANCE, *bodies.SAMPLING}:
        name = min(misplaced)
        place = "instances" if name in OF_AN_INSTANCE else "parameters.sampling_params"
        raise RequestError(f"parameters.{name}", f"belongs in {place}")
    for ours, name in openai.RENAMED.items():
        if name in parameters:
            raise RequestError(f"parameters.{name}", f"is parameters.sampling_params.{ours} here")
    values = {name: value for name, value in parameters.items() if value is not None} | prompts
    try:
        body = generate.read_generate(values)
        requests, _ = generate.read_requests(router.settings, body, read_hints(request, body))
        async with router.call(list(requests)) as call:
            writer = generate.Writer(
                router, body.return_text_in_logprobs, body.return_prompt_token_ids
            )
            if body.stream:
                deltas = router.settings.incremental_streaming_output
                return await stream(request, call, Events(writer, call, deltas, True))
            await call.wait()
            results = [writer.result(g, g.answer, g.answer) for g in call.generations]
            return reply({"predictions": results})
    except RequestError as error:
        name = error.field or ""
        place = "parameters.sampling_params" if name in bodies.SAMPLING else "parameters"
        ours = "instances" if name in OF_AN_INSTANCE else f"{place}.{name}"
        raise error.renamed({name: ours}) from None


def read_prompts(instances: list[Json]) -> Json:
    field = "input_ids" if instances[0].get("text") is None else "text"
    for index, instance in enumerate(instances):
        try:
            take_unsupported(instance, generate.UNSUPPORTED | IN_PARAMETERS)
            if instance.get("sampling_params"):
                raise RequestError("sampling_params", "belongs in parameters, also as a list")
            if [name for name in PROMPTS if instance.get(name) is not None] != [field]:
                raise RequestError(field, "give text or input_ids, the same one in all instances")
        except RequestError as error:
            raise RequestError(f"instances[{index}].{error.field}", error.problem) from None
    return {name: [instance.get(name) for instance in instances] for name in (field, "image_data")}


def either(*kinds: Any) -> Any:
    """msgspec describes no union of objects without a tag. Other routes define these."""
    references = [{"$ref": REFERENCE.format(name=kind.__name__)} for kind in kinds]
    return Annotated[Any, Meta(extra_json_schema={"anyOf": references})]


def routes() -> tuple[Route, ...]:
    paths = " ".join(dict.fromkeys(["/vertex_generate", os.environ.get(PREDICT_PATH, "")])).strip()
    # fmt: off
    usual = (
        Route("GET", "/ping", control.ready,
              summary="Check for SageMaker that requests are taken; 503 if not", gives=None),
        Route("POST", "/invocations", invoke, work="answers", errors=openai_error,
              summary="Answer a conversation, continue a prompt or embed, for SageMaker",
              takes=either(bodies.Chat, bodies.Completion, vectors.Embed),
              refuses=answers.Refusal,
              gives=either(answers.ChatCompletion, answers.Completion, vectors.Embeddings),
              streams=either(answers.ChatChunk, answers.Completion)),
        Route("POST", paths, predict, work="answers",
              summary="Continue texts or token ids, for Vertex AI", takes=Instances,
              gives=Predictions, streams=answers.Generated),
    )
    # Vertex AI's probes send no key.
    health = Route("GET", os.environ.get(HEALTH_PATH, ""), control.ready, Level.OPEN,
                   summary="Check for Vertex AI that requests are taken; 503 if not", gives=None)
    # fmt: on
    return (*usual, health) if health.paths else usual


ROUTES = routes()
