"""The one request that every dialect turns into, and the pieces of its answer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from baton.media import Media
from baton.services.router.errors import RequestError, convert, take_unsupported
from baton.services.router.hidden import Wanted
from baton.services.router.turn import Turn
from baton.stop_patterns import PatternError, compile_patterns

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]

CONSTRAINTS = "json_schema", "regex", "ebnf", "structural_tag"
UNSUPPORTED_SAMPLING: dict[str, tuple[Any, ...]] = {
    "beam_width": (1,),
    "watermark": (False,),
}


class Sampling(Struct, frozen=True, forbid_unknown_fields=True):
    """Under SGLang's names."""

    # None is the rest of the context.
    max_new_tokens: Count | None = 128
    min_new_tokens: Count = 0
    temperature: Annotated[float, Meta(ge=0, le=1e30)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = -1
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] = 1.0
    logit_bias: dict[int, Annotated[float, Meta(ge=-1e30, le=1e30)]] = {}
    sampling_seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    n: Annotated[int, Meta(ge=1)] = 1
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    # Text is the tokens' own bytes, so this changes nothing, as with SGLang's fast tokenizers.
    spaces_between_special_tokens: bool = True
    stream_interval: Annotated[int, Meta(ge=1)] | None = None
    # At most one of these four.
    json_schema: str | dict[str, Any] = ""
    regex: str = ""
    ebnf: str = ""
    structural_tag: str | dict[str, Any] = ""
    stop_regex: str | list[str] = []
    thinking_budget: Count | None = None
    custom_params: dict[str, Any] = {}

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-6

    @property
    def constraints(self) -> dict[str, str]:
        given = {name: getattr(self, name) for name in CONSTRAINTS if getattr(self, name) != ""}
        return {name: v if isinstance(v, str) else json.dumps(v) for name, v in given.items()}

    @property
    def stop_patterns(self) -> list[str]:
        patterns = [self.stop_regex] if isinstance(self.stop_regex, str) else self.stop_regex
        return [pattern for pattern in patterns if pattern]

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


def read_sampling(*layers: Mapping[str, Any]) -> Sampling:
    """Later layers win. A null is an absent value, except for max_new_tokens."""
    values: dict[str, Any] = {}
    for layer in layers:
        given = {k: v for k, v in layer.items() if v is not None or k == "max_new_tokens"}
        if given.pop("use_remaining_context", False):
            given.setdefault("max_new_tokens", None)
        values |= given
    take_unsupported(values, UNSUPPORTED_SAMPLING)
    sampling = convert(values, Sampling)
    if sampling.top_k == 0 and not sampling.greedy:
        raise RequestError("top_k", "must be -1 (off) or at least 1")
    try:
        compile_patterns(*sampling.stop_patterns)
    except PatternError as error:
        raise RequestError("stop_regex", str(error)) from None
    return sampling


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    # URLs or base64. Each is a part {"type": "image"} in the messages, so logs hold none of them.
    images: tuple[str, ...] = field(default=(), repr=False)


Prompt = str | Chat | list[int]


@dataclass(frozen=True)
class Embeddings:
    whole: Media
    width: int


class ImageUrl(Struct):
    url: str


class Part(Struct):
    type: str
    text: str | None = None
    image_url: ImageUrl | str | None = None


class Message(Struct):
    role: Annotated[str, Meta(min_length=1)]
    content: str | list[Part] | None = None
    tool_calls: list[dict[str, Any]] | None = None


class Conversation(Struct):
    messages: Annotated[list[Message], Meta(min_length=1)]


def read_chat(messages: Any, template_kwargs: dict[str, Any], continue_final: bool) -> Chat:
    """Checks the keys that every template reads, and passes the others on."""
    checked, images = convert({"messages": messages}, Conversation).messages, []
    messages = list(messages)
    for index, message in enumerate(checked):
        if not isinstance(message.content, list):
            continue
        parts = list(messages[index]["content"])
        for place, part in enumerate(message.content):
            if part.type == "image_url" and (image := part.image_url) is not None:
                images.append(image if isinstance(image, str) else image.url)
                parts[place] = {"type": "image"}
            elif part.type != "text" or part.text is None:
                problem = "a part must be a text with its text, or an image_url with its image_url"
                raise RequestError(
                    f"messages[{index}].content", f"{problem}, not {part.type[:64]!r}"
                )
        messages[index] = messages[index] | {"content": parts}
    return Chat(messages, template_kwargs, continue_final, tuple(images))


def namespace(cache_salt: str, extra_key: str) -> str:
    """One salt for both fields, which no other pair of values has."""
    both = json.dumps([cache_salt, extra_key]).encode()
    return sha256(both).hexdigest() if cache_salt or extra_key else ""


@dataclass(frozen=True)
class Logprobs:
    top: int = 0
    token_ids: Sequence[int] = ()
    # Prompt tokens after this position are scored too.
    prompt_start: int | None = None


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    strict: bool = False


@dataclass(frozen=True)
class Parsing:
    """What an answer may hold beside its content. protos/tokenizer.proto has the meanings."""

    reasons: bool = False
    thinking: bool | None = None
    separates: bool = False
    tools: Sequence[Tool] = ()
    required: bool = False
    parallel: bool = True


@dataclass(frozen=True)
class Request:
    rid: str
    prompt: Prompt
    # What the client gave, and what its route assumes. Both are under Sampling's names.
    sampling: Mapping[str, Any]
    route_defaults: Mapping[str, Any] = field(default_factory=dict)
    logprobs: Logprobs | None = None
    cache_salt: str = ""
    stream: bool = False
    # Its name.
    adapter: str = ""
    # Whether it shows in the request metrics.
    counted: bool = True
    # The router's own. It is not logged, and neither the queue's cap nor a drain applies to it.
    is_probe: bool = False
    priority: int | None = None
    routing_key: str = ""
    # The one of --dp-size that is to have it.
    replica: int | None = None
    # For the request series.
    labels: Mapping[str, str] = field(default_factory=dict)
    # The client's own span, as a W3C traceparent.
    trace_parent: str = ""
    parsing: Parsing | None = None
    logit_processor: str = ""
    turn: Turn | None = None
    # For a prompt of text or ids. A chat has its own.
    images: tuple[str, ...] = field(default=(), repr=False)
    # With them, the prompt is a 0 for each row.
    embeddings: Embeddings | None = None
    hidden_states: Wanted | None = None
    routed_experts: bool = False
    # Of a text that has been encoded already, together with others.
    encoded: list[int] = field(default_factory=list, repr=False)

    @property
    def all_images(self) -> tuple[str, ...]:
        return self.prompt.images if isinstance(self.prompt, Chat) else self.images


# A token's id and its log-probability.
Scored = tuple[int, float]


@dataclass(frozen=True)
class Position:
    chosen: Scored
    top: list[Scored]
    asked: list[Scored]


@dataclass(frozen=True)
class Finish:
    reason: Literal["stop", "length", "abort"]
    matched: int | str | None = None
    message: str = ""
    # For an abort that is the server's fault.
    status: int | None = None


class Piece(NamedTuple):
    """The text of a `call` is its tool's name. The `arguments` after it add up to a JSON object."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class Chunk(Struct, gc=False):
    """The next part of one answer."""

    index: int
    text: str = ""
    token_ids: list[int] = []
    scores: list[Position] = []
    finish: Finish | None = None
    # Of a parsed answer, whose `text` is only its content.
    parsed: list[Piece] = []
    reasoning_tokens: int = 0
    repaired_calls: int = 0

    @property
    def pieces(self) -> list[Piece]:
        """In order, and none is empty. Neighbours of one kind belong together, except for calls."""
        return self.parsed or ([Piece("content", self.text)] if self.text else [])

    def extend(self, later: "Chunk") -> None:
        self.parsed += later.parsed
        self.reasoning_tokens += later.reasoning_tokens
        self.repaired_calls += later.repaired_calls
        self.text += later.text
        self.token_ids += later.token_ids
        self.scores += later.scores
        self.finish = later.finish
