"""What routes give, as /openapi.json tells it.

Handlers write plain dictionaries, and a test holds those to these shapes.
"""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from baton.services.router.loads import Load

Reason = Literal["stop", "length", "abort"]
Seconds = Annotated[float, Meta(description="Seconds.")]
Scored = Annotated[
    tuple[float | None, int, str | None], Meta(description="A logprob, a token id, and its text.")
]


class Timings(TypedDict):
    """Where an answer's time went. The stages add up to all of it."""

    tokenize: Seconds
    queue: Seconds
    fill: Seconds
    first_token: Seconds
    decode: Seconds


class Workers(TypedDict):
    """The worker that generated an answer, and those that pushed KV pages to it."""

    decode: str | None
    fill: list[str]


class CachedTokens(TypedDict):
    """Where the prompt tokens that no worker had to compute were found."""

    device: int
    host: int
    peer: int
    storage: NotRequired[int]
    storage_backend: NotRequired[str]


class FinishReason(TypedDict):
    type: Reason
    matched: NotRequired[int | str | None]
    length: NotRequired[int]
    ignored_stop: NotRequired[None]
    message: NotRequired[str]


class Speculation(TypedDict, total=False):
    spec_accept_length: float
    spec_accept_rate: float
    spec_verify_ct: int
    spec_num_proposed_drafts: int
    spec_num_correct_drafts: int
    spec_draft_token_num: int
    spec_accept_token_num: int
    spec_correct_drafts_histogram: list[int]


Routed = Annotated[str, Meta(description="[positions, layers, experts] of int32, in base64.")]


class MetaInfo(Speculation):
    id: str
    finish_reason: FinishReason | None
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    cached_tokens: int
    cached_tokens_details: CachedTokens | None
    weight_version: str
    num_retractions: int
    dp_rank: NotRequired[int]
    e2e_latency: NotRequired[Seconds]
    timings: NotRequired[Timings]
    workers: NotRequired[Workers]
    input_token_logprobs: NotRequired[list[Scored]]
    input_top_logprobs: NotRequired[list[list[Scored] | None]]
    input_token_ids_logprobs: NotRequired[list[list[Scored] | None]]
    output_token_logprobs: NotRequired[list[Scored]]
    output_top_logprobs: NotRequired[list[list[Scored]]]
    output_token_ids_logprobs: NotRequired[list[list[Scored]]]
    output_token_logprobs_length: NotRequired[int]
    hidden_states: NotRequired[list[Any]]
    routed_experts: NotRequired[Routed]


class Generated(TypedDict):
    """One answer. A batch gives a list of these, and its events have an index."""

    text: NotRequired[str]
    output_ids: list[int]
    meta_info: MetaInfo
    prompt_token_ids: NotRequired[list[int]]
    index: NotRequired[int]


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    reasoning_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class Extensions(TypedDict, total=False):
    cached_tokens_details: CachedTokens | None
    spec_tokens_details: Speculation | list[Speculation]
    routed_experts: Routed | list[Routed]
    timings: Timings
    workers: Workers


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: Usage | None
    metadata: NotRequired[dict[str, str]]
    sglext: NotRequired[Extensions]


class Choice(TypedDict):
    index: int
    finish_reason: Reason | Literal["tool_calls"] | None
    matched_stop: NotRequired[int | str | None]
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]
    hidden_states: NotRequired[list[float]]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Choice):
    text: str
    logprobs: TextLogprobs | None


class Completion(Envelope):
    choices: list[TextChoice]


class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(TypedDict):
    content: list[ChosenLogprob]


class CalledFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCall(TypedDict):
    """In a stream, only a call's first delta has its id, type and name."""

    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: CalledFunction


class Said(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None
    tool_calls: list[ToolCall] | None
    hidden_states: list[float]


class ChatChoice(Choice):
    message: Said
    logprobs: ChatLogprobs | None
    meta_info: NotRequired[MetaInfo]


class ChatCompletion(Envelope):
    choices: list[ChatChoice]


class DeltaChoice(Choice):
    delta: Said
    logprobs: ChatLogprobs | None


class ChatChunk(Envelope):
    choices: list[DeltaChoice]


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]


class Tokens(TypedDict):
    tokens: list[int | list[int]]
    count: int | list[int]
    max_model_len: int


class Text(TypedDict):
    text: str | list[str]


class ParsedCall(TypedDict):
    tool_index: Annotated[int, Meta(description="Its place among the tools.")]
    name: str
    parameters: Annotated[str, Meta(description="JSON.")]


class ParsedCalls(TypedDict):
    normal_text: str
    calls: list[ParsedCall]


class SeparatedReasoning(TypedDict):
    reasoning_text: str
    text: str


class Kept(TypedDict):
    """The tokens of a context's whole pages."""

    tokens: int
    cached_tokens: NotRequired[int]
    cached_tokens_details: NotRequired[CachedTokens | None]
    ttl: NotRequired[Seconds]


class ModelInfo(TypedDict):
    model_path: str
    served_model_name: str
    tokenizer_path: str
    is_generation: bool
    preferred_sampling_params: dict[str, Any] | None
    weight_version: str
    load_format: str
    reasoning_parser: str | None
    tool_call_parser: str | None
    disaggregation_mode: str
    has_image_understanding: bool
    has_audio_understanding: bool
    model_type: str
    architectures: list[str]


class Loads(TypedDict):
    timestamp: str
    version: str
    accelerator: str | None
    num_accelerators: int
    process_start_time: float
    loads: list[Load]


class OlderLoad(TypedDict):
    dp_rank: int
    num_reqs: int
    num_waiting_reqs: int
    num_tokens: int


class Pair(TypedDict):
    """What a worker has pushed to one other."""

    peer: str
    transport: Literal["nixl", "grpc"]
    fills: int
    bytes: int


class Rank(TypedDict):
    rank: int
    node: int
    stage: int
    pid: int
    device: str
    weight_bytes: int


class RankGroup(TypedDict):
    """The processes that hold a model together. Only this worker's ranks are listed."""

    id: str
    tp_size: int
    pp_size: int
    ep_size: int
    dp_size: int
    dp_rank: int
    nnodes: int
    reduction: str | None
    ranks: list[Rank]


class WorkerFacts(TypedDict, total=False):
    dp_rank: int
    group: RankGroup
    device: str
    numerics: str
    kv_transport: str
    booked_requests: int
    waiting: int
    used_tokens: int
    evictable_tokens: int
    pool_tokens: int
    cache_hit_rate: float
    throughput: float
    indexed_pages: int
    indexed_host_pages: int
    indexed_storage_pages: int
    pairs: list[Pair]
    weights: Annotated[str | None, Meta(description="The digest of an update, if it has one.")]
    adapters: list[str]


class Service(WorkerFacts):
    """Only prefill and decode workers have all of the keys."""

    id: str
    role: Literal["router", "tokenizer", "prefill", "decode"]
    host: str
    pid: int
    state: Literal["starting", "ready", "draining", "refused", "leaving", "dead"]
    running: int
    address: NotRequired[str]
    reason: NotRequired[str | None]


class Fault(TypedDict):
    message: str
    object: NotRequired[Literal["error"]]
    type: NotRequired[str]
    param: NotRequired[str | None]
    code: NotRequired[int | str | None]
    retryable: NotRequired[bool]


class Refusal(TypedDict):
    """The keys beside `error` come under /v1, and with every 503."""

    error: str | Fault
    object: NotRequired[Literal["error"]]
    message: NotRequired[str]
    type: NotRequired[str]
    param: NotRequired[str | None]
    code: NotRequired[int]
