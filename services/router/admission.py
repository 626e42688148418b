"""Checks a request against the model, so that nothing a client sends can harm a worker."""

from collections.abc import Iterable
from dataclasses import dataclass

from baton.config.settings import Settings
from baton.protos.member_pb2 import ModelInfo
from baton.services.router.errors import RequestError
from baton.services.router.request import Chat, Request, Sampling, read_sampling

# SGLang's clients expect a prompt to leave this many tokens of the context free.
PROMPT_MARGIN = 6
MOST_LOGPROBS = 1 << 22


@dataclass(frozen=True)
class Admitted:
    prompt_ids: list[int]
    max_new_tokens: int


def resolve_sampling(request: Request, model: ModelInfo, settings: Settings) -> Sampling:
    preferred = settings.preferred_sampling_params or {}
    sampling = read_sampling(request.route_defaults, preferred, request.sampling)

    check_ids("logit_bias", sampling.logit_bias, model.vocab_size)
    check_ids("stop_token_ids", sampling.stop_token_ids, model.vocab_size)
    if logprobs := request.logprobs:
        check_ids("token_ids_logprob", logprobs.token_ids, model.vocab_size)
        if logprobs.top > model.vocab_size:
            raise RequestError("top_logprobs_num", f"the vocabulary has {model.vocab_size} tokens")
    if sampling.stop_strings and settings.skip_tokenizer_init:
        raise RequestError("stop", "a server with --skip-tokenizer-init takes only stop_token_ids")
    return sampling


def check_ids(field: str, ids: Iterable[int], vocab_size: int) -> None:
    for token in ids:
        if not 0 <= token < vocab_size:
            raise RequestError(field, f"token id {token} is not in 0..{vocab_size - 1}")


def admit(
    request: Request,
    sampling: Sampling,
    prompt_ids: list[int],
    vocab_size: int,
    max_length: int,
    truncate: bool,
) -> Admitted:
    field = {str: "text", Chat: "messages", list: "input_ids"}[type(request.prompt)]
    if not prompt_ids:
        raise RequestError(field, "the prompt is empty")
    check_ids(field, prompt_ids, vocab_size)

    longest = max_length - PROMPT_MARGIN
    limit = f"this model's maximum context length is {max_length} tokens"
    if len(prompt_ids) > longest and not truncate:
        raise RequestError(
            field, f"{limit}, and a prompt may have {longest}, but this one has {len(prompt_ids)}"
        )
    prompt_ids = prompt_ids[:longest]
    length, asked = len(prompt_ids), sampling.max_new_tokens
    if asked is not None and length + asked > max_length and not truncate:
        raise RequestError(
            "max_new_tokens",
            f"{limit}, but the request needs {length + asked}: "
            f"{length} in the prompt and {asked} for the answer",
        )
    new = max_length - length if asked is None else min(asked, max_length - length)
    if sampling.min_new_tokens > new:
        raise RequestError("min_new_tokens", f"the answer may have at most {new} tokens")

    if logprobs := request.logprobs:
        start = length if logprobs.prompt_start is None else logprobs.prompt_start
        if start > length:
            raise RequestError("logprob_start_len", f"the prompt has only {length} tokens")
        values = (length - start + new) * (1 + logprobs.top + len(logprobs.token_ids))
        if values > MOST_LOGPROBS:
            raise RequestError(
                "top_logprobs_num" if logprobs.top else "token_ids_logprob",
                f"this asks for {values} log-probabilities, and an answer may have {MOST_LOGPROBS}",
            )
    return Admitted(prompt_ids, new)
