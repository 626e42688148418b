"""`Embed`, in Baton's contract and in SGLang's."""

from collections.abc import Sequence
from typing import Any

from baton.protos import router_pb2 as own
from baton.protos.sglang import scheduler_pb2 as sglang
from baton.services.router.errors import RequestError
from baton.services.router.native.vectors import Asker, Hints, written
from baton.services.router.router import Router
from baton.services.router.rpc.scheduler_generate import read_fields


async def embed_batch(router: Router, message: own.EmbedRequest) -> own.EmbedResponse:
    priority = message.priority if message.HasField("priority") else None
    dimensions = message.dimensions if message.HasField("dimensions") else None
    scope: dict[str, Any] = {"cache_salt": message.cache_salt, "lora_path": message.lora_path}
    asker = Asker(router, Hints(rid=message.rid, priority=priority, **scope))
    asker.check_dimensions(dimensions)
    texts, seconds = message.texts[:], message.second_texts[:]
    if bool(texts) == bool(message.input_ids):
        raise RequestError("texts", "give either texts or input_ids")
    if seconds and len(seconds) != len(texts):
        raise RequestError("second_texts", "give one for each of the texts")
    prompts: Sequence[Any] = texts or [each.ids[:] for each in message.input_ids]
    pooled = await asker.pool("texts" if texts else "input_ids", prompts, seconds)
    reply, counts = own.EmbedResponse(), iter(pooled.prompt_tokens)
    versions = iter(pooled.weight_versions)
    await written(
        asker.finished(pooled, dimensions),
        lambda row: reply.vectors.add(
            values=row.tolist(), prompt_tokens=next(counts), weight_version=next(versions)
        ),
    )
    return reply


async def embed_one(router: Router, message: sglang.EmbedRequest) -> sglang.EmbedResponse:
    # Here a rank of 0 cannot be told from none, so it pins nothing.
    replica = read_fields(message, ("mm_inputs",)).get("data_parallel_rank")
    hints = Hints(rid=message.request_id, routed_dp_rank=replica)
    asker, texts = Asker(router, hints), message.texts[:]
    if ids := message.tokenized.input_ids[:]:
        pooled = await asker.pool("input_ids", [ids], [second_text(message.token_type_ids[:], ids)])
    elif len(texts) == 1 + message.is_cross_encoder and not message.token_type_ids:
        pooled = await asker.pool("texts", texts[:1], texts[1:])
    else:
        raise RequestError(
            "input_ids", "give these, or else one text, or two with is_cross_encoder"
        )
    (vector,), (count,) = asker.finished(pooled).tolist(), pooled.prompt_tokens
    return sglang.EmbedResponse(embedding=vector, embedding_dim=len(vector), prompt_tokens=count)


def second_text(types: list[int], ids: list[int]) -> int:
    first = types.count(0)
    if types and (not first or types != [0] * first + [1] * (len(ids) - first)):
        raise RequestError("token_type_ids", "must have a 0 or 1 for each token, the zeros first")
    return first
