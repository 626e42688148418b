"""What each HTTP route takes."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

from hypothesis import strategies as st

from baton.services.router.http import (
    cache,
    chat,
    completions,
    control,
    openai,
    parsers,
    sessions,
    tokens,
    vectors,
)
from baton.services.router.http.anthropic import bodies as anthropic
from baton.services.router.http.anthropic import reading
from baton.services.router.http.prompting import Prompting
from baton.services.router.http.responses import body as responses
from baton.services.router.live import adapters, halts, weights
from baton.services.router.native import generate, scores
from baton.services.router.profile import Profile
from baton.services.router.request import UNSUPPORTED_SAMPLING, Message, Part, Sampling
from baton.services.tokenizer.parsing import REASONING_FORMATS, TOOL_FORMATS
from tests.fuzz import agents
from tests.fuzz.agents import TEXT
from tests.fuzz.bodies import ANYTHING, encode, merged, properties, valid
from tests.rig.models import SIZES, VOCAB

IDS = st.sampled_from([1, 17, 70]).flatmap(
    lambda least: st.binary(min_size=least, max_size=least + 20).map(list)
) | st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=4)
ROW = st.floats(-9, 9).map(lambda number: [number] * SIZES["hidden_size"])
ROWS = st.lists(ROW, min_size=1, max_size=3)
LENGTH = st.integers(0, 12)
CALL = st.fixed_dictionaries({"arguments": ANYTHING.map(lambda value: encode(value).decode())})
MESSAGE = valid(
    Message,
    {
        "role": st.sampled_from(["user", "assistant", "developer", "forbidden"]) | TEXT,
        "type": st.just("text"),
        "text": TEXT,
        "tool_calls": st.lists(st.fixed_dictionaries({"function": CALL}), max_size=2),
    },
)
MESSAGES = st.lists(MESSAGE, min_size=1, max_size=3)
HINTS = agents.HINTS | {
    "n": st.integers(1, 3),
    "ttl": st.floats(0, 100, exclude_min=True),
    "chat_template_kwargs": st.dictionaries(st.just("opening") | TEXT, TEXT | ANYTHING, max_size=2),
    **dict.fromkeys(["profile_prefix", "profile_id"], st.text("ab.-", max_size=4)),
    "output_dir": st.none(),
    # The fuzzers' models take only text, so no made-up URL is ever fetched.
    "image_data": st.none(),
    # `prompts` gives exactly one of these.
    **dict.fromkeys(["prompt", "text", "input_ids", "messages", "tokens"], st.none()),
    "input_embeds": st.none(),
    **dict.fromkeys(["return_hidden_states", "return_routed_experts"], st.just(False)),
    # Without a GPU the default back end joins no group, so no made-up address is dialled.
    **dict.fromkeys(["lora_path", "backend"], st.none()),
    "routed_dp_rank": st.just(0),
    "master_address": st.just("127.0.0.1"),
    "keep_pause": st.just(False),
}
SAMPLING = merged(st.fixed_dictionaries({"max_new_tokens": LENGTH}), valid(Sampling, HINTS))
OPENAI_SAMPLING = SAMPLING.map(lambda given: {openai.RENAMED.get(k, k): given[k] for k in given})
OPENAI_NAMES = [*openai.RENAMED.values(), *openai.UNSUPPORTED, *chat.UNSUPPORTED, "response_format"]
INNER_NAMES = [name for struct in (Sampling, Message, Part) for name in properties(struct)]
INNER_NAMES += agents.NAMES.split()
NOTHING = st.just({})
STREAM = st.fixed_dictionaries({"stream": st.booleans()})


@dataclass(frozen=True)
class Entry:
    bodies: st.SearchStrategy = field(default_factory=lambda: NOTHING)
    # Keys that mean something somewhere in its body.
    names: tuple = ("unknown",)
    _: KW_ONLY
    # The route that lets the server go on afterwards.
    undo: str = ""
    examples: int = 10
    # The least share of its valid requests that gets a 200.
    served: float = 0.5
    # Whether it is for the fuzzers' own server, which knows formats of calls, reasoning and infill.
    needs_formats: bool = False
    # From the server, a name for its path that exists.
    name: Callable = lambda server: "tiny"
    # From the server, fields that refer to what it holds.
    known: Callable = lambda server: {}


def new_response(server, background=True):
    body = {"input": "x", "max_output_tokens": 2, "background": background}
    return server.post("/v1/responses", body).json()["id"]


def new_session(server):
    return server.post("/open_session", {"timeout": 60}).json()


def in_session(server):
    return {"session_params": {"id": new_session(server), "offset": 0}}


def prompts(**kinds):
    return st.one_of(*(st.fixed_dictionaries({name: kinds[name]}) for name in kinds))


def batch(item):
    return item | st.lists(item, min_size=1, max_size=3)


def taking(struct, *parts, names=(), examples=40, hints=(), **options):
    bodies = merged(valid(struct, HINTS | dict(hints)), *parts)
    return Entry(bodies, (*properties(struct), *names, *INNER_NAMES), examples=examples, **options)


def some_sampling(*left_out, **renamed):
    return OPENAI_SAMPLING.map(
        lambda given: {renamed.get(k, k): given[k] for k in given if k not in left_out}
    )


FORMAT = prompts(response_format=agents.RESPONSE_FORMAT)
CHAT = taking(
    chat.Body,
    valid(Prompting, HINTS),
    prompts(messages=MESSAGES, input_ids=IDS),
    NOTHING | agents.CHAT_CALLS | FORMAT,
    OPENAI_SAMPLING,
    STREAM,
    names=[*OPENAI_NAMES, *properties(Prompting), "max_completion_tokens"],
    examples=100,
    needs_formats=True,
    known=in_session,
)
COMPLETION = taking(
    completions.Body,
    prompts(prompt=batch(TEXT) | batch(IDS))
    | st.fixed_dictionaries({"prompt": TEXT, "suffix": TEXT}),
    st.one_of(NOTHING, NOTHING, FORMAT),
    OPENAI_SAMPLING,
    STREAM,
    names=OPENAI_NAMES,
    examples=100,
    hints={"suffix": st.none()},
    needs_formats=True,
    known=in_session,
)
OUTPUT_FORMAT = agents.SCHEMA.map(lambda schema: {"type": "json_schema", "schema": schema})
ANTHROPIC = {
    "hints": {"text": TEXT, "schema": agents.SCHEMA, "tools": st.none(), "tool_choice": st.none()},
    "names": [*reading.UNSUPPORTED, *anthropic.AS_IN_CHAT, *properties(anthropic.ClientTool)],
    "needs_formats": True,
}
TURNS = prompts(messages=agents.TURNS), NOTHING | agents.ANTHROPIC_CALLS
INSTANCES = st.one_of(
    st.lists(prompts(text=TEXT), max_size=3), st.lists(prompts(input_ids=IDS), max_size=3)
)


def pooling(struct, *parts, **hints):
    usual = {"dimensions": st.integers(1, 72), "rid": TEXT}
    return taking(struct, *parts, names=["image_data"], examples=20, hints=usual | hints)


PAIRS = st.lists(st.lists(TEXT, min_size=2, max_size=2), min_size=1, max_size=3)
CONTEXT = prompts(prompt=TEXT | IDS, text=TEXT, input_ids=IDS, messages=MESSAGES)
# By a route's first path.
ENTRIES = {
    "/generate": taking(
        generate.Body,
        prompts(text=batch(TEXT), input_ids=batch(IDS), input_embeds=batch(ROWS)),
        st.fixed_dictionaries({"sampling_params": SAMPLING, "return_logprob": st.booleans()}),
        STREAM,
        names=[*generate.UNSUPPORTED, *UNSUPPORTED_SAMPLING, "use_remaining_context"],
        examples=100,
        known=in_session,
    ),
    "/v1/embeddings": pooling(vectors.Embed, prompts(input=batch(TEXT) | batch(IDS))),
    "/encode": pooling(vectors.Encode, prompts(text=batch(TEXT), input_ids=batch(IDS))),
    "/classify": pooling(vectors.Encode, prompts(text=batch(TEXT) | PAIRS), dimensions=st.none()),
    "/v1/classify": pooling(vectors.Classify, prompts(input=batch(TEXT) | batch(IDS))),
    "/v1/rerank": pooling(vectors.Rerank, query=TEXT, documents=st.lists(TEXT, min_size=1)),
    "/v1/score": pooling(
        scores.Score,
        st.fixed_dictionaries({"label_token_ids": IDS, "apply_softmax": st.just(True)}),
        query=TEXT,
        items=batch(TEXT),
    ),
    "/v1/completions": COMPLETION,
    "/v1/chat/completions": CHAT,
    "/invocations": Entry(
        CHAT.bodies | COMPLETION.bodies,
        (*CHAT.names, "input"),
        examples=20,
        served=0.3,
        needs_formats=True,
    ),
    "/vertex_generate": Entry(
        st.fixed_dictionaries(
            {
                "instances": INSTANCES,
                "parameters": merged(prompts(sampling_params=SAMPLING), STREAM),
            }
        ),
        (*properties(generate.Body), *generate.UNSUPPORTED, *INNER_NAMES),
        examples=20,
    ),
    "/v1/messages": taking(
        anthropic.MessagesBody, *TURNS, some_sampling("n", "stop"), STREAM, **ANTHROPIC
    ),
    "/v1/messages/count_tokens": taking(anthropic.CountBody, *TURNS, examples=10, **ANTHROPIC),
    "/v1/responses": taking(
        responses.Body,
        prompts(input=TEXT | agents.ITEMS),
        NOTHING | agents.RESPONSE_CALLS | prompts(text=prompts(format=OUTPUT_FORMAT)),
        some_sampling("n", max_tokens="max_output_tokens"),
        STREAM,
        names=[*responses.UNSUPPORTED, *sorted(responses.SHARED), "call_id", "output", "summary"],
        hints=dict.fromkeys(["tools", "previous_response_id", "summary"], st.none())
        | {"effort": st.sampled_from(["none", "high"])},
        needs_formats=True,
        known=lambda server: {"previous_response_id": new_response(server, background=False)},
    ),
    "/v1/responses/{id}": Entry(name=new_response),
    "/v1/responses/{id}/cancel": Entry(name=new_response),
    "/v1/responses/{id}/input_items": Entry(name=new_response),
    "/parse_function_call": taking(
        parsers.ParseCalls,
        prompts(text=agents.MARKED),
        prompts(tool_call_parser=st.sampled_from(list(TOOL_FORMATS))),
    ),
    "/separate_reasoning": taking(
        parsers.SeparateReasoning,
        prompts(text=agents.MARKED),
        prompts(reasoning_parser=st.sampled_from(list(REASONING_FORMATS))),
        examples=20,
    ),
    "/open_session": taking(sessions.OpenSession, examples=10),
    "/close_session": taking(
        sessions.CloseSession, examples=10, known=lambda server: {"session_id": new_session(server)}
    ),
    "/tokenize": taking(tokens.Tokenize, prompts(prompt=batch(TEXT), messages=MESSAGES)),
    "/detokenize": taking(tokens.Detokenize, prompts(tokens=batch(IDS))),
    "/cache/pin": taking(cache.Body, CONTEXT),
    "/cache/prefetch": taking(cache.Body, CONTEXT),
    "/cache/release": taking(cache.Body, CONTEXT),
    "/abort_request": taking(control.Abort, examples=20),
    "/configure_logging": taking(control.Logging, examples=20),
    # One profile runs at a time, so most of these are refused.
    "/start_profile": taking(Profile, examples=10, served=0),
    "/stop_profile": Entry(served=0),
    "/start_expert_distribution_record": Entry(served=0),
    "/stop_expert_distribution_record": Entry(served=0),
    "/dump_expert_distribution_record": Entry(served=0),
    "/pause_generation": taking(halts.Pause, examples=5, undo="/continue_generation"),
    "/continue_generation": Entry(),
    "/release_memory_occupation": taking(halts.Parts, examples=5, undo="/resume_memory_occupation"),
    "/resume_memory_occupation": taking(halts.Parts, examples=5),
    "/update_weight_version": taking(weights.Relabel, examples=5),
    # No made-up adapter, checkpoint, tensor or group exists.
    **{
        path: taking(body, examples=5, served=0)
        for path, body in {
            "/load_lora_adapter": adapters.Load,
            "/load_lora_adapter_from_tensors": adapters.LoadTensors,
            "/unload_lora_adapter": adapters.Unload,
            "/update_weights_from_disk": weights.FromDisk,
            "/update_weights_from_tensor": weights.FromTensors,
            "/update_weights_from_distributed": weights.FromGroup,
            "/init_weights_update_group": weights.Join,
            "/destroy_weights_update_group": weights.Group,
            "/get_weights_by_name": weights.Read,
        }.items()
    },
    # The server has no storage tier.
    "/hicache/storage-backend/clear": Entry(served=0),
    "/v1/models/{id:.+}": Entry(examples=20),
    "/flush_cache": Entry(examples=20),
    "/v1/models": Entry(),
    "/model_info": Entry(),
    "/server_info": Entry(),
    "/health": Entry(),
    "/health_generate": Entry(),
    "/ready": Entry(),
    "/ping": Entry(),
    "/metrics": Entry(),
    "/workers": Entry(),
    "/v1/loads": Entry(),
    "/get_load": Entry(),
    "/openapi.json": Entry(),
    "/": Entry(),
}
