"""`generate`: its body as requests, and their answers as results."""

import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any

from msgspec import Meta

from baton.config.settings import Settings
from baton.engine.request import ORIGINS, Reuse
from baton.services.router.errors import RequestError, convert, take_unsupported
from baton.services.router.generation import Generation
from baton.services.router.media import Images, read_embeddings, read_images
from baton.services.router.native import fields
from baton.services.router.native.fields import Json, Label, per_item, request_ids, split_batch
from baton.services.router.request import (
    Chunk,
    Count,
    Embeddings,
    Finish,
    Logprobs,
    Parsing,
    Position,
    Request,
    Scored,
    namespace,
)
from baton.services.router.router import Router

UNSUPPORTED: dict[str, tuple[Any, ...]] = {"video_data": (), "audio_data": ()}
# What a null stands for in a list with an item for each prompt.
ABSENT: dict[str, Any] = {
    "sampling_params": {},
    "return_logprob": False,
    "logprob_start_len": -1,
    "top_logprobs_num": 0,
    "token_ids_logprob": [],
    "cache_salt": "",
    "extra_key": "",
    "lora_path": "",
}
PROMPTS = "text", "input_ids", "input_embeds"
Start = Annotated[int, Meta(ge=-1)]


class Body(fields.Hints):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    input_embeds: list[list[float | list[float]]] | None = None
    image_data: Images = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] = {}
    rid: Label | list[Label] = ""
    stream: bool = False
    return_logprob: bool | list[bool] = False
    logprob_start_len: Start | list[Start] = -1
    top_logprobs_num: Count | list[Count] = 0
    token_ids_logprob: list[int | list[int]] = []
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    cache_salt: Label | list[Label] = ""
    extra_key: Label | list[Label] = ""
    lora_path: Label | list[Label] = ""  # type: ignore[assignment]
    log_metrics: bool = True
    require_reasoning: bool = False


def read_generate(values: Json) -> Body:
    take_unsupported(values, UNSUPPORTED)
    for name in ABSENT.keys() & values.keys():
        if isinstance(values[name], list):
            values[name] = [ABSENT[name] if item is None else item for item in values[name]]
    return convert(values, Body)


def read_requests(settings: Settings, body: Body, hints: Json) -> tuple[Iterator[Request], bool]:
    """And whether it is a batch. Each is made as it is taken."""
    given = [name for name in PROMPTS if getattr(body, name) is not None]
    if len(given) != 1:
        raise RequestError("text", "give one of text, input_ids and input_embeds")
    field, value = given[0], getattr(body, given[0])
    if field == "input_embeds" and value and not (value[0] and isinstance(value[0][0], list)):
        prompts, is_batch = [value], False
    else:
        prompts, is_batch = split_batch(settings, field, value)
    if prompts == [[]] and not hints["turn"]:
        raise RequestError(field, "the prompt is empty")
    embeddings: Sequence[Embeddings | None] = [None] * len(prompts)
    if field == "input_embeds":
        embeddings = list(map(read_embeddings, prompts))
        prompts = [[0] * len(rows) for rows in prompts]
    images = read_images(body.image_data, len(prompts), is_batch)

    def each(name: str) -> list[Any]:
        return per_item(name, getattr(body, name), len(prompts))

    asked, asked_for_each = split_batch(settings, "token_ids_logprob", body.token_ids_logprob)
    asked = per_item(
        "token_ids_logprob", asked if asked_for_each else asked * len(prompts), len(prompts)
    )
    scoring = each("return_logprob"), each("top_logprobs_num"), asked, each("logprob_start_len")
    logprobs = [
        Logprobs(top, ids, None if start < 0 else start) if wanted else None
        for wanted, top, ids, start in zip(*scoring, strict=True)
    ]
    rids = request_ids(body.rid or uuid.uuid4().hex, len(prompts), is_batch)
    salts = map(namespace, each("cache_salt"), each("extra_key"))
    items = zip(rids, prompts, each("sampling_params"), logprobs, salts, strict=True)
    adapters = each("lora_path")
    request = partial(
        Request,
        stream=body.stream,
        counted=body.log_metrics,
        parsing=Parsing(reasons=True, thinking=True) if body.require_reasoning else None,
        **hints,
    )
    return (
        request(
            rid=rid,
            prompt=prompt,
            sampling=sampling,
            logprobs=scores,
            cache_salt=salt,
            images=urls,
            embeddings=rows,
            adapter=adapter,
        )
        for (rid, prompt, sampling, scores, salt), urls, rows, adapter in zip(
            items, images, embeddings, adapters, strict=True
        )
    ), is_batch


class Writer:
    def __init__(self, router: Router, with_text: bool = False, with_prompt: bool = False) -> None:
        self._router, self._settings = router, router.settings
        self._with_text = with_text and not router.settings.skip_tokenizer_init
        self._with_prompt = with_prompt

    def result(self, generation: Generation, shown: Chunk, so_far: Chunk) -> Json:
        """`shown` is all of `so_far`, or its last part."""
        result: Json = {} if self._settings.skip_tokenizer_init else {"text": shown.text}
        result |= {"output_ids": shown.token_ids, "meta_info": self.meta(generation, shown, so_far)}
        return result | {"prompt_token_ids": generation.prompt_ids} if self._with_prompt else result

    def meta(self, generation: Generation, shown: Chunk, so_far: Chunk) -> Json:
        meta: Json = {
            "id": generation.rid,
            "finish_reason": finish_reason(so_far.finish, len(so_far.token_ids)),
            "prompt_tokens": len(generation.prompt_ids),
            "completion_tokens": len(so_far.token_ids),
            "reasoning_tokens": so_far.reasoning_tokens,
            "cached_tokens": generation.reuse.cached_tokens,
            "cached_tokens_details": cached_details(self._router, [generation.reuse]),
            "weight_version": generation.weight_version,
            "num_retractions": generation.reuse.preemptions,
        }
        if generation.replica is not None:
            meta["dp_rank"] = generation.replica
        if so_far.finish:
            meta["e2e_latency"] = generation.ended - generation.started
            meta |= generation.timeline.report() | generation.speculation()
            if generation.hidden:
                meta["hidden_states"] = generation.hidden.report(len(so_far.token_ids))
            if generation.routed:
                meta["routed_experts"] = generation.routed.report(len(so_far.token_ids))
        if options := generation.request.logprobs:
            start, scores = options.prompt_start, generation.prompt_scores
            is_first = len(shown.token_ids) == len(so_far.token_ids)
            unscored = generation.prompt_ids[start : start + 1] if start is not None else []
            meta |= self._scores(
                generation, "input", *((unscored, scores) if is_first else ([], []))
            )
            meta |= self._scores(generation, "output", [], shown.scores)
            meta["output_token_logprobs_length"] = len(so_far.scores)
        return meta

    def _scores(
        self, generation: Generation, side: str, unscored: list[int], scores: Sequence[Position]
    ) -> Json:
        """`unscored` is the first token of the scored part of a prompt."""

        def entry(token: int, logprob: float | None) -> tuple[float | None, int, str | None]:
            text = (
                generation.vocabulary.piece(token).decode(errors="replace")
                if self._with_text
                else None
            )
            return logprob, token, text

        def lists(rows: list[list[Scored]]) -> list[Any]:
            return [None] * len(unscored) + [[entry(*scored) for scored in row] for row in rows]

        options = generation.request.logprobs
        chosen = [*(entry(token, None) for token in unscored), *(entry(*p.chosen) for p in scores)]
        result = {f"{side}_token_logprobs": chosen}
        if options and options.top:
            result[f"{side}_top_logprobs"] = lists([p.top for p in scores])
        if options and options.token_ids:
            result[f"{side}_token_ids_logprobs"] = lists([p.asked for p in scores])
        return result


def finish_reason(finish: Finish | None, length: int) -> Json | None:
    if finish is None:
        return None
    details: dict[str, Json] = {
        "stop": {"matched": finish.matched},
        "length": {"length": length, "ignored_stop": None},
        "abort": {"message": finish.message},
    }
    return {"type": finish.reason} | details[finish.reason]


def cached_details(router: Router, reuses: Sequence[Reuse]) -> Json | None:
    if not any(reuse.cached_tokens for reuse in reuses):
        return None
    counts = [reuse.by_origin for reuse in reuses]
    details: Json = {origin: sum(count[origin] for count in counts) for origin in ORIGINS}
    if backend := router.roster.standard.storage_backend:
        details["storage_backend"] = backend
    elif not details["storage"]:
        del details["storage"]
    return details
