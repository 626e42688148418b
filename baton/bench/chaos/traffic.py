"""Seeded requests of mixed kinds, and what a client sees of their answers."""

import json
import random
import string
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from baton.bench.client import call, failure

Json = dict[str, Any]

KINDS = {"stream": 4, "openai": 2, "batch": 2, "abort": 1, "disconnect": 1}
PREFIXES, LONGEST_PREFIX, LONGEST_QUESTION, LONGEST_ANSWER = 8, 300, 400, 250


@dataclass(frozen=True)
class Order:
    kind: str
    body: Json
    # The events after which an "abort" or a "disconnect" comes.
    patience: int


@dataclass
class Seen:
    """Of one answer."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    scores: list[Any] = field(default_factory=list)
    prompt_scores: list[Any] = field(default_factory=list)
    # The finish reason and the usage; None if the client cut it short.
    end: Any = None

    def agrees_with(self, whole: "Seen") -> bool:
        if self.end is not None:
            return self == whole
        return (
            whole.text.startswith(self.text)
            and self.tokens == whole.tokens[: len(self.tokens)]
            and self.scores == whole.scores[: len(self.scores)]
        )

    def take(self, event: Json) -> None:
        meta = event["meta_info"]
        self.text += event["text"]
        self.tokens += event["output_ids"]
        self.scores += zip(
            *(meta.get(f"output_{n}_logprobs", ()) for n in ("token", "top")), strict=True
        )
        self.prompt_scores += meta.get("input_token_logprobs", ())
        if meta["finish_reason"]:
            self.end = meta["finish_reason"], meta["prompt_tokens"], meta["completion_tokens"]

    def take_openai(self, event: Json) -> None:
        [choice] = event["choices"]
        self.text += choice["text"]
        self.tokens += choice["token_ids"]
        if choice["finish_reason"]:
            counts = event["usage"]["prompt_tokens"], event["usage"]["completion_tokens"]
            self.end = {"type": choice["finish_reason"], "matched": choice["matched_stop"]}, *counts


def draw_orders(rng: random.Random, count: int) -> list[Order]:
    def text(most: int) -> str:
        return "".join(rng.choices(string.ascii_lowercase + " " * 6, k=rng.randint(1, most)))

    prefixes, orders = [text(LONGEST_PREFIX) for _ in range(PREFIXES)], []
    for kind in rng.choices(list(KINDS), list(KINDS.values()), k=count):
        prompts = [rng.choice(prefixes) + text(LONGEST_QUESTION) for _ in range(2)]
        seed, length = rng.getrandbits(32), rng.randint(1, LONGEST_ANSWER)
        sampling: Json = {"temperature": rng.choice([0, 0.7, 1.3]), "ignore_eos": True}
        sampling |= rng.choice([{}, {"top_k": 20, "top_p": 0.9}, {"min_p": 0.02}])
        sampling |= rng.choice([{}, {"frequency_penalty": 0.5}, {"repetition_penalty": 1.2}])
        sampling |= rng.choice([{}, {"stop": [text(2), text(2) + "e"]}])
        body: Json
        if kind == "openai":
            body = sampling | {"prompt": prompts[0], "seed": seed, "max_tokens": length}
            body |= {"return_token_ids": True, "stream_options": {"continuous_usage_stats": True}}
        else:
            sampling |= {"sampling_seed": seed, "max_new_tokens": length}
            body = {"text": prompts[0], "sampling_params": sampling}
            if kind == "batch":
                body = {"text": prompts, "sampling_params": sampling | {"n": 2}}
            if rng.random() < 0.3:
                body |= {"return_logprob": True, "top_logprobs_num": 2}
                body |= rng.choice([{}, {"logprob_start_len": 0}])
        orders.append(Order(kind, body | {"stream": kind != "batch"}, rng.randint(1, length)))
    return orders


async def send(
    http: aiohttp.ClientSession, url: str, order: Order, rid: str, disturbed: bool
) -> list[Seen]:
    """Raises RequestFailed. An undisturbed request is never cut short, and has pages of its own."""
    body = order.body | {"rid": rid, "cache_salt": "" if disturbed else "undisturbed"}
    path = "/v1/completions" if order.kind == "openai" else "/generate"
    async with call(http, "POST", url + path, body) as reply:
        if order.kind == "batch":
            results = await reply.json()
            answers = [Seen() for _ in results]
            for answer, result in zip(answers, results, strict=True):
                answer.take(result)
            return answers
        seen, events, was_aborted = Seen(), 0, False
        async for line in reply.content:
            if not line.startswith(b"data: {"):
                continue
            if "error" in (event := json.loads(line[6:])):
                raise failure(f"error in the stream: {event['error']['message']}")
            (seen.take_openai if order.kind == "openai" else seen.take)(event)
            if disturbed and (events := events + 1) == order.patience:
                if order.kind == "disconnect":
                    return [seen]
                if was_aborted := order.kind == "abort":
                    async with call(http, "POST", f"{url}/abort_request", {"rid": rid}):
                        pass
    if seen.end is None:
        raise failure("the stream ended before its answer did")
    if was_aborted and seen.end[0]["type"] == "abort":
        seen.end = None
    return [seen]
