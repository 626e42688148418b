"""/openapi.json is valid, names every route, and is true of real requests and answers."""

import asyncio
import time

import jsonschema
import pytest
import requests
from openapi_spec_validator import validate

from baton.config.settings import Settings
from baton.services.router.http.app import ROUTES, describe, make_app
from baton.services.router.router import Router
from tests.rig.poolers import POOLERS
from tests.rig.servers import strict_json

TEXT = "Enough text to fill a few pages, so that some are cached."
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": TEXT}]}]
SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
SCORED |= {"token_ids_logprob": [5], "return_prompt_token_ids": True}
SHORT = {"sampling_params": {"max_new_tokens": 2}}
EXTRAS = {"max_tokens": 2, "seed": 1, "return_token_ids": True}
EXTRAS |= {"return_cached_tokens_details": True, "return_timings": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}
FUNCTION = {"name": "f", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
HI = [{"role": "user", "content": "hi"}]
CALLS = {"messages": HI, "max_tokens": 50, "tools": TOOLS, "tool_choice": "required"}
USES = CALLS | {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}
RESPONSE = {"input": "hi", "max_output_tokens": 2}
RESPONSE_CALLS = RESPONSE | {"tools": [{"type": "function"} | FUNCTION], "tool_choice": "required"}
RESPONSE_CALLS |= {"max_output_tokens": 50}
# By a route's first path. Between them, they get every optional part of an answer.
BODIES = {
    "/generate": [
        {"text": TEXT} | SHORT | SCORED,
        {"text": [TEXT, TEXT]} | SHORT,
        {"input_ids": [[1], [2]], "stream": True} | SHORT,
    ],
    "/v1/completions": [
        {"prompt": TEXT, "echo": True, "logprobs": 1} | EXTRAS,
        {"prompt": [[1, 2]]} | EXTRAS | STREAM,
    ],
    "/v1/chat/completions": [
        {"messages": MESSAGES, "logprobs": True, "top_logprobs": 1, "return_meta_info": True}
        | EXTRAS,
        {"messages": MESSAGES} | EXTRAS | STREAM,
        {"messages": HI, "max_tokens": 2, "response_format": {"type": "json_object"}},
        CALLS,
        CALLS | STREAM,
    ],
    "/v1/responses": [
        body | {"stream": streams}
        for body in (RESPONSE, RESPONSE_CALLS)
        for streams in (False, True)
    ],
    "/v1/messages": [
        body | {"stream": streams}
        for body in ({"messages": MESSAGES, "max_tokens": 2, "seed": 1}, USES)
        for streams in (False, True)
    ],
    "/v1/messages/count_tokens": [{"messages": MESSAGES, "system": TEXT}],
    "/invocations": [{"messages": MESSAGES} | EXTRAS, {"prompt": TEXT} | EXTRAS | STREAM],
    "/vertex_generate": [
        {"instances": [{"text": TEXT}], "parameters": SHORT | {"stream": streams}}
        for streams in (False, True)
    ],
    "/v1/embeddings": [{"input": ["a", "b"]}, {"input": [1], "encoding_format": "base64"}],
    "/encode": [{"text": "a", "dimensions": 2}, {"input_ids": [[1], [2]]}],
    "/classify": [{"text": "a"}, {"text": [["a", "b"]]}],
    "/v1/classify": [{"input": ["a", "b"]}],
    "/v1/rerank": [
        {"query": "a", "documents": ["b"], "return_documents": b} for b in (True, False)
    ],
    "/v1/score": [{"query": "a", "items": ["b"], "label_token_ids": [1, 2]}],
    "/parse_function_call": [{"text": "[f()]", "tools": TOOLS, "tool_call_parser": "pythonic"}],
    "/separate_reasoning": [{"text": "<think>a</think>b", "reasoning_parser": "qwen3"}],
    "/open_session": [{"capacity_of_str_len": 1, "timeout": 1}],
    "/close_session": [{"session_id": "nobody"}],
    "/tokenize": [{"prompt": ["a", "b"]}, {"messages": MESSAGES}],
    "/detokenize": [{"tokens": [70]}, {"tokens": [[70], [71]]}],
    "/cache/pin": [{"text": TEXT, "ttl": 0.01}],
    "/cache/prefetch": [{"messages": MESSAGES}],
    "/cache/release": [{"text": TEXT}],
    "/abort_request": [{"rid": "nobody"}],
}


@pytest.fixture(scope="module")
def document(split):
    return split.get("/openapi.json").json()


def problems(document, value, content, media="application/json"):
    """A key that the schema does not name counts as one."""
    schemas = document["components"]["schemas"]
    closed = {name: schemas[name] | {"additionalProperties": False} for name in schemas}
    schema = content[media]["schema"] | {"components": {"schemas": closed}}
    errors = jsonschema.Draft202012Validator(schema).iter_errors(value)
    return [jsonschema.exceptions.best_match([error]).message for error in errors]


def assert_declared(document, operation, reply):
    content = operation["responses"]["200" if reply.ok else "default"]["content"]
    media = reply.headers.get("Content-Type", "").partition(";")[0]
    assert media in content if reply.content else not content
    values = [reply.text] if reply.content else []
    if media == "text/event-stream":
        values = [line[6:] for line in reply.text.split("\n") if line.startswith("data: {")]
        assert values
    for value in values:
        value = value if media in ("text/plain", "text/html") else strict_json(value)
        assert problems(document, value, content, media) == []


def test_it_is_valid(document):
    validate(document)


def test_it_has_every_route_that_is_served_and_no_other(document):
    app = make_app(Router(Settings(), time.monotonic))
    served = {(r.resource.canonical, r.method.lower()) for r in app.router.routes()}
    paths = document["paths"]
    described = {(path, method) for path in paths for method in paths[path]}
    assert described == served - {("/{path}", "*")}


def test_it_says_which_key_a_route_takes(document):
    for path, keys in {
        "/ready": [],
        "/model_info": ["api_key"],
        "/workers": ["admin_api_key"],
    }.items():
        assert document["paths"][path]["get"]["security"] == [{key: []} for key in keys]


@pytest.mark.parametrize(("flag", "url"), [("", "/"), ("/llm", "/llm"), ("llm/", "/llm")])
def test_its_server_is_the_root_path(flag, url):
    reply = asyncio.run(describe(Router(Settings(fastapi_root_path=flag), time.monotonic), None))
    assert strict_json(reply.body)["servers"] == [{"url": url}]


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.paths.split()[0])
def test_real_requests_and_answers_fit_their_schemas(request, split, whole, document, route):
    path, method = route.paths.split()[0].replace(":.+", ""), route.methods.split()[-1]
    operation = document["paths"][path][method.lower()]
    # The server has no admin key, storage tier or experts. There, it is the refusal that must fit.
    is_refused = operation["x-key-level"] == "admin only" or path.startswith("/hicache")
    is_refused |= path.endswith("_expert_distribution_record")
    for body in BODIES[path] if route.takes and not is_refused else [None]:
        if body:
            assert problems(document, body, operation["requestBody"]["content"]) == []
        name = "tiny"
        if path.startswith("/v1/responses/"):
            name = split.post("/v1/responses", RESPONSE | {"background": True}).json()["id"]
        # The words about tools, byte by byte, would not fit the other's pool.
        server = whole if body and "tools" in body else split
        server = request.getfixturevalue(POOLERS[path]) if path in POOLERS else server
        url = server.url + path.replace("{id}", name)
        for each in route.methods.split():
            reply = requests.request(each, url, json=body, params={"timeout": 20}, timeout=60)
            assert reply.ok != is_refused, reply.text
            assert_declared(document, document["paths"][path][each.lower()], reply)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"text": "x", "sampling_params": {"top_p": 7}}),
        ("/generate", {"text": 5}),
        ("/v1/completions", {"max_tokens": 1}),
        ("/v1/completions", {"prompt": "x", "max_tokens": -1}),
        ("/v1/chat/completions", {"messages": [{"content": "no role"}]}),
        ("/v1/chat/completions", {"messages": MESSAGES, "seed": "one"}),
        ("/v1/chat/completions", CALLS | {"tools": [{"function": {"name": "a b"}}]}),
        ("/v1/responses", RESPONSE | {"max_output_tokens": -1}),
        ("/v1/messages", {"messages": MESSAGES}),
        ("/v1/messages", USES | {"tools": [{"type": "bash_20250124", "name": "bash"}]}),
        ("/invocations", {"prompt": 5}),
        ("/vertex_generate", {"instances": ["x"]}),
    ],
)
def test_the_server_and_the_schema_refuse_the_same_body(split, document, path, body):
    operation, reply = document["paths"][path]["post"], split.post(path, body)
    assert reply.status_code == 400
    assert problems(document, body, operation["requestBody"]["content"])
    assert_declared(document, operation, reply)
