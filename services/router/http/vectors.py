"""The routes for embeddings, classes, ranks and scores."""

import base64
import time
import uuid
from typing import Annotated, Any, Literal, NotRequired, TypedDict, TypeVar

import msgspec
import numpy as np
from aiohttp import web
from msgspec import Meta

from baton.cluster.tracing import PARENT_KEY
from baton.services.router.errors import RequestError, convert, take_unsupported
from baton.services.router.http import openai
from baton.services.router.http.exchange import read_body, read_labels, read_replica, reply
from baton.services.router.http.route import Route
from baton.services.router.native import scores, vectors
from baton.services.router.native.fields import Json, Label, split_batch
from baton.services.router.native.vectors import Asker, Dimensions, Encode, Hints
from baton.services.router.router import Router

B = TypeVar("B")


class Classify(Hints, kw_only=True):
    input: str | list[str | int | list[int]]
    model: Label = "default"


class Embed(Classify, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Dimensions | None = None


class Rerank(Hints, kw_only=True):
    query: str
    documents: list[str]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = True


class VectorMeta(TypedDict):
    id: str
    prompt_tokens: int
    cached_tokens: int
    weight_version: str
    e2e_latency: float


class Encoded(TypedDict):
    """A batch gives a list of these. A classifier's `embedding` has its classes' logits."""

    embedding: list[float]
    meta_info: VectorMeta


class PromptUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: Literal[0]
    total_tokens: int
    prompt_tokens_details: dict[str, int]


class Listed(TypedDict):
    id: str
    object: Literal["list", "scoring"]
    created: int
    model: str
    usage: PromptUsage


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | Annotated[str, Meta(description="Little-endian float32, in base64.")]


class Embeddings(Listed):
    data: list[Embedding]


class Classified(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classes(Listed):
    data: list[Classified]


class ScoredItems(Listed):
    scores: list[list[float]]


class Ranked(TypedDict):
    score: float
    document: NotRequired[str]
    index: int
    meta_info: VectorMeta


def from_headers(request: web.Request) -> Json:
    parent = request.headers.get(PARENT_KEY, "")
    return {"labels": read_labels(request, {}), "trace_parent": parent} | read_replica(request)


async def read(router: Router, request: web.Request, kind: type[B]) -> B:
    openai.read_model(router, values := await read_body(request))
    take_unsupported(values, vectors.UNSUPPORTED | {"instruct": ("",)})
    return convert(values, kind)


def listed(router: Router, model: str, prefix: str, prompt_tokens: int, cached: int) -> Json:
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 0, "total_tokens": prompt_tokens}
    return {
        "id": f"{prefix}-{uuid.uuid4().hex}",
        "object": "list",
        "created": int(time.time()),
        "model": router.model_name if model == "default" else model,
        "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}},
    }


def as_json(vector: np.ndarray) -> Any:
    return msgspec.Raw(msgspec.json.encode(vector.tolist()))


def as_base64(vector: np.ndarray) -> Any:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


async def encode(router: Router, request: web.Request) -> web.Response:
    body = vectors.read_encode(await read_body(request, json_only=False))
    asker = Asker(router, body, **from_headers(request))
    if request.path.endswith("/classify"):
        asker.require_classes()
    return reply(await vectors.encode(router, asker, body, write=as_json))


async def embed(router: Router, request: web.Request) -> web.Response:
    body = await read(router, request, Embed)
    asker = Asker(router, body, **from_headers(request))
    if asker.info.labels:
        raise RequestError(None, "this model gives scores; use /v1/classify or /v1/rerank")
    asker.check_dimensions(body.dimensions)
    pooled = await asker.pool("input", split_batch(router.settings, "input", body.input)[0])
    write = as_base64 if body.encoding_format == "base64" else as_json
    rows = await vectors.written(asker.finished(pooled, body.dimensions), write)
    data = [{"object": "embedding", "index": n, "embedding": row} for n, row in enumerate(rows)]
    counts = sum(pooled.prompt_tokens), sum(pooled.cached_tokens)
    return reply(listed(router, body.model, "embd", *counts) | {"data": data})


async def classify(router: Router, request: web.Request) -> web.Response:
    body = await read(router, request, Classify)
    asker = Asker(router, body, **from_headers(request))
    asker.require_classes()
    pooled = await asker.pool("input", split_batch(router.settings, "input", body.input)[0])
    chances = (vectors.softmax if asker.info.labels_compete else vectors.sigmoid)(pooled.vectors)
    labels, best = asker.info.labels, pooled.vectors.argmax(axis=1)
    data = [
        {"index": n, "label": labels[best[n]], "probs": row, "num_classes": len(labels)}
        for n, row in enumerate(chances.tolist())
    ]
    counts = sum(pooled.prompt_tokens), sum(pooled.cached_tokens)
    return reply(listed(router, body.model, "classify", *counts) | {"data": data})


async def rerank(router: Router, request: web.Request) -> web.Response:
    body = await read(router, request, Rerank)
    router.require_serving()
    if not router.roster.pools:
        raise RequestError(None, "this model generates; /v1/score gives its chances of yes and no")
    asker, count = Asker(router, body, **from_headers(request)), len(body.documents)
    asker.require_ranker()
    vectors.check_copies(router, "query", body.query, count)
    pooled = await asker.pool("documents", [body.query] * count, body.documents)
    ranks, metas = asker.ranking_scores(pooled), asker.metas(pooled)
    # By the logits, which still differ where their sigmoids have all reached 1.
    order = (-pooled.vectors[:, 0]).argsort(kind="stable")[: body.top_n].tolist()
    return reply(
        [
            {"score": ranks[n], "index": n, "meta_info": metas[n]}
            | ({"document": body.documents[n]} if body.return_documents else {})
            for n in order
        ]
    )


async def score(router: Router, request: web.Request) -> web.Response:
    openai.read_model(router, values := await read_body(request))
    body = scores.read_score(values)
    result = await scores.score(router, body, **from_headers(request))
    head = listed(router, body.model, "score", result.prompt_tokens, result.cached_tokens)
    return reply(head | {"object": "scoring", "scores": result.scores})


# fmt: off
ROUTES: tuple[Route, ...] = (
    Route("POST", "/v1/embeddings", embed, work="answers",
          summary="Embed texts or token ids, as at OpenAI", takes=Embed, gives=Embeddings),
    Route("POST PUT", "/encode", encode, work="answers",
          summary="Give each prompt's vector", takes=Encode, gives=Encoded | list[Encoded]),
    Route("POST PUT", "/classify", encode, work="answers",
          summary="Give each prompt's class logits or reward", takes=Encode,
          gives=Encoded | list[Encoded]),
    Route("POST", "/v1/classify", classify, work="answers",
          summary="Give each prompt's label and probabilities", takes=Classify, gives=Classes),
    Route("POST PUT", "/v1/rerank", rerank, work="answers",
          summary="Order documents by how well they fit a query", takes=Rerank, gives=list[Ranked]),
    Route("POST", "/v1/score", score, work="answers",
          summary="Score labels after a query and each item", takes=scores.Score,
          gives=ScoredItems),
)
# fmt: on
