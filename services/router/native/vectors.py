"""`encode` and `rerank`, and what every route does with a model's vectors."""

import asyncio
import uuid
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import numpy as np
from msgspec import Meta, Struct

from baton.services.router.errors import RequestError, convert, take_unsupported
from baton.services.router.native.fields import Json, Label, request_ids, split_batch
from baton.services.router.pooling import Inputs, Pooled
from baton.services.router.request import Count, Priority, namespace
from baton.services.router.router import Router

T = TypeVar("T")

ROWS_AT_ONCE = 32
UNSUPPORTED: dict[str, tuple[Any, ...]] = {"image_data": (), "video_data": (), "audio_data": ()}
UNSUPPORTED["return_routed_experts"] = (False,)
Dimensions = Annotated[int, Meta(ge=1)]


class Hints(Struct, kw_only=True):
    """What any route for vectors takes."""

    rid: Label | list[Label] = ""
    priority: Priority | None = None
    routed_dp_rank: Count | None = None
    cache_salt: Label = ""
    extra_key: Label = ""
    lora_path: Label = ""
    log_metrics: bool = True


class Encode(Hints):
    # A list within the list is a pair.
    text: str | list[str | tuple[str, str]] | None = None
    input_ids: list[int | list[int]] | None = None
    dimensions: Dimensions | None = None


class Asker:
    """Asks on behalf of one call."""

    def __init__(self, router: Router, hints: Hints, **inputs: Any) -> None:
        """`inputs` are further fields of Inputs."""
        router.require_serving()
        self.info, self._router, self._hints = router.pooling.info, router, hints
        self._inputs: Json = {"replica": hints.routed_dp_rank} | inputs
        self._rid = hints.rid or uuid.uuid4().hex

    async def pool(
        self, name: str, prompts: Sequence[Any], seconds: Sequence[str] | Sequence[int] = ()
    ) -> Pooled:
        hints, rid = self._hints, self._rid
        inputs = Inputs(
            rids=request_ids(rid, len(prompts), is_batch=True),
            rid=rid if isinstance(rid, str) else rid[0],
            name=name,
            prompts=prompts,
            seconds=seconds,
            cache_salt=namespace(hints.cache_salt, hints.extra_key),
            adapter=hints.lora_path,
            priority=hints.priority,
            counted=hints.log_metrics,
            **self._inputs,
        )
        return await self._router.pooling.pool(inputs)

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and self.info.labels:
            raise RequestError("dimensions", "this model gives classes' scores, not embeddings")
        if dimensions is not None and not 0 < dimensions <= self.info.size:
            raise RequestError("dimensions", f"must be from 1 to {self.info.size}")

    def finished(self, pooled: Pooled, dimensions: int | None = None) -> np.ndarray:
        """Cut, and then normalised if the model's are."""
        vectors = pooled.vectors[:, :dimensions]
        if not self.info.normalizes:
            return vectors
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12))

    def require_classes(self) -> None:
        if not self.info.labels:
            raise RequestError(None, "this model gives embeddings, and has no classes or scores")

    def require_ranker(self) -> None:
        self.require_classes()
        if (count := len(self.info.labels)) > 1:
            raise RequestError(None, f"ranking needs a model with one score, and this has {count}")

    def ranking_scores(self, pooled: Pooled) -> list[float]:
        logits = pooled.vectors[:, 0]
        return list((sigmoid(logits) if self.info.ranks_by_sigmoid else logits).tolist())

    def metas(self, pooled: Pooled, is_batch: bool = True) -> list[Json]:
        rids = request_ids(self._rid, len(pooled.vectors), is_batch)
        names = "id", "prompt_tokens", "cached_tokens", "weight_version"
        columns = rids, pooled.prompt_tokens, pooled.cached_tokens, pooled.weight_versions
        rows = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
        return [row | {"e2e_latency": pooled.seconds} for row in rows]


def read_encode(values: Json) -> Encode:
    take_unsupported(values, UNSUPPORTED)
    body = convert(values, Encode)
    if (body.text is None) == (body.input_ids is None):
        raise RequestError("text", "give either text or input_ids")
    return body


async def written(vectors: np.ndarray, write: Callable[[np.ndarray], T]) -> list[T]:
    """Other calls go on meanwhile."""
    rows: list[T] = []
    for start in range(0, len(vectors), ROWS_AT_ONCE):
        rows += map(write, vectors[start : start + ROWS_AT_ONCE])
        await asyncio.sleep(0)
    return rows


async def encode(
    router: Router,
    asker: Asker,
    body: Encode,
    ranks: bool = False,
    write: Callable[[np.ndarray], Any] = np.ndarray.tolist,
) -> Any:
    """One result, or a list for a batch. If it `ranks`, an `embedding` is a single score."""
    name = "input_ids" if body.text is None else "text"
    prompts, is_batch = split_batch(router.settings, name, getattr(body, name))
    are_pairs = isinstance(prompts[0], tuple)
    if ranks:
        asker.require_ranker()
        if not are_pairs:
            raise RequestError(name, "must be a list of pairs, each a query and a document")
    asker.check_dimensions(body.dimensions)
    pooled = await asker.pool(name, *(zip(*prompts, strict=True) if are_pairs else [prompts]))
    vectors = asker.finished(pooled, body.dimensions)
    rows = asker.ranking_scores(pooled) if ranks else await written(vectors, write)
    metas = asker.metas(pooled, is_batch)
    results = [{"embedding": row, "meta_info": meta} for row, meta in zip(rows, metas, strict=True)]
    return results if is_batch else results[0]


def check_copies(router: Router, name: str, shared: Sequence[Any], count: int) -> None:
    if len(shared) * count > router.settings.max_body_bytes:
        raise RequestError(name, "with a copy for each prompt, it passes --max-body-mb")


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(float))))


def softmax(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    """Of each row."""
    weights = np.exp((logits.astype(float) - logits.max(axis=1, keepdims=True)) / temperature)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))
