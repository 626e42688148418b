"""`score`: for each item beside a query, the chances of some next tokens, or its classes' scores.

The query is computed once: the items' prompts start together, and wait for the first one's pages.
"""

import uuid
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from baton.services.router.errors import RequestError, convert, take_unsupported
from baton.services.router.info import longest_prompt
from baton.services.router.native import vectors
from baton.services.router.native.fields import Json, Label, request_ids, split_batch
from baton.services.router.request import Logprobs, Request, namespace
from baton.services.router.router import Router

ONE_TOKEN = {"max_new_tokens": 1, "min_new_tokens": 0, "n": 1, "temperature": 0}
NAMES = {"text": "items", "input_ids": "items", "token_ids_logprob": "label_token_ids"}


class Score(vectors.Hints, kw_only=True):
    query: str | list[int] = ""
    items: str | list[str | list[int]]
    label_token_ids: list[int] = []
    apply_softmax: bool = False
    item_first: bool = False
    temperature: Annotated[float, Meta(ge=1e-6, le=1e30)] = 1.0
    model: Label = "default"


@dataclass(frozen=True)
class Scores:
    # A row for each item, and a column for each label.
    scores: list[list[float]]
    prompt_tokens: int
    cached_tokens: int


def read_score(values: Json) -> Score:
    take_unsupported(values, vectors.UNSUPPORTED | {"return_pooled_hidden_states": (False,)})
    return convert(values, Score)


async def score(router: Router, body: Score, **from_headers: Any) -> Scores:
    router.require_serving()
    if body.temperature != 1 and not body.apply_softmax:
        raise RequestError("temperature", "needs apply_softmax")
    if body.items == []:
        return Scores([], 0, 0)
    prompts = read_prompts(router, body)
    if router.roster.pools:
        asker = vectors.Asker(router, body, may_be_cut=False, **from_headers)
        asker.require_classes()
        if body.label_token_ids:
            raise RequestError("label_token_ids", "this model scores its own classes, not tokens")
        pooled = await asker.pool("items", prompts)
        logits = plain = pooled.vectors
        counts = sum(pooled.prompt_tokens), sum(pooled.cached_tokens)
    else:
        logits, counts = await next_logprobs(router, body, prompts, from_headers)
        plain = np.exp(logits)
    rows = vectors.softmax(logits, body.temperature) if body.apply_softmax else plain
    return Scores(rows.tolist(), *counts)


def read_prompts(router: Router, body: Score) -> list[Any]:
    items: list[Any] = split_batch(router.settings, "items", body.items)[0]
    query = body.query or items[0][:0]
    if type(query) is not type(items[0]):
        raise RequestError("items", "must be text if the query is, and else token ids")
    vectors.check_copies(router, "query", query, len(items))
    return [item + query if body.item_first else query + item for item in items]


async def next_logprobs(
    router: Router, body: Score, prompts: list[Any], from_headers: Json
) -> tuple[np.ndarray, tuple[int, int]]:
    if not body.label_token_ids:
        raise RequestError("label_token_ids", "name the tokens whose chances are wanted")
    alike: Json = {
        "logprobs": Logprobs(token_ids=body.label_token_ids),
        "cache_salt": namespace(body.cache_salt, body.extra_key),
        "adapter": body.lora_path,
        "priority": body.priority,
        "counted": body.log_metrics,
        "replica": body.routed_dp_rank,
    }
    rids = request_ids(body.rid or uuid.uuid4().hex, len(prompts), is_batch=True)
    pairs = zip(rids, prompts, strict=True)
    try:
        async with router.call(
            [Request(rid, p, ONE_TOKEN, **alike | from_headers) for rid, p in pairs]
        ) as call:
            await call.wait()
    except RequestError as error:
        raise error.renamed(NAMES) from None
    answers = call.generations
    if not all(each.answer.scores for each in answers):
        raise RequestError(None, "aborted on request")
    longest = max(len(each.prompt_ids) for each in answers)
    if router.settings.allow_auto_truncate and longest == longest_prompt(router.roster):
        raise RequestError("items", "with the query one fills the context, and none is ever cut")
    rows = [[logprob for _, logprob in each.answer.scores[0].asked] for each in answers]
    prompt_tokens = sum(len(each.prompt_ids) for each in answers)
    return np.array(rows), (prompt_tokens, sum(each.reuse.cached_tokens for each in answers))
