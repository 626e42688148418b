"""Prefetches, pins and releases a prompt's pages. Workers hold the pins, so any router will do."""

import asyncio
from dataclasses import dataclass

import grpc

from baton.cluster.rpc import BROKEN, describe_failure
from baton.protos.decode_pb2 import KeepRequest, ReleaseRequest
from baton.services.router.admission import check_ids
from baton.services.router.dispatcher import Dispatcher
from baton.services.router.errors import RequestError, unavailable
from baton.services.router.fleet.decode import DecodeLink
from baton.services.router.placement.board import Want
from baton.services.router.request import Chat, Prompt, Reuse
from baton.services.router.submission import short_key

RELEASE_SECONDS = 5.0
STATUSES = {grpc.StatusCode.RESOURCE_EXHAUSTED: 429, grpc.StatusCode.INVALID_ARGUMENT: 400}


@dataclass(frozen=True)
class Context:
    """The whole pages of a prompt."""

    tokens: list[int]
    salt: str
    hashes: list[bytes]


class Contexts:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._roster = dispatcher, dispatcher.roster

    async def read(self, prompt: Prompt, salt: str) -> Context:
        standard, most = self._roster.standard, self._roster.max_length
        if not standard.caches_prefixes:
            raise RequestError(None, "a server with --disable-radix-cache keeps no pages")
        field = "messages" if isinstance(prompt, Chat) else "prompt"
        tokens = await self._dispatcher.encode(prompt, most)
        if not 0 < len(tokens) <= most:
            raise RequestError(field, f"must have from 1 to {most} tokens")
        check_ids(field, tokens, standard.model.vocab_size)
        hashes = self._roster.page_hashes(tokens, salt)
        return Context(tokens[: len(hashes) * standard.page_format.page_size], salt, hashes)

    async def keep(self, context: Context, routing_key: str, seconds: float) -> Reuse:
        """In the pool of the decode worker that a request on this prompt would go to now."""
        if not context.hashes:
            return Reuse()
        want = Want(context.hashes, len(context.tokens), 0, short_key(routing_key))
        decode, sources, booking = self._dispatcher.place(want)
        request = KeepRequest(
            token_ids=context.tokens,
            cache_salt=context.salt,
            sources=sources,
            skip_storage=booking.skip_storage,
            pin_seconds=seconds,
        )
        try:
            return Reuse.of((await decode.stub.Keep(request)).reuse)
        except grpc.aio.AioRpcError as error:
            problem = f"{decode.id}: {describe_failure(error)}"
            raise RequestError(None, problem, STATUSES.get(error.code(), 503)) from None
        finally:
            booking.end()

    async def release(self, context: Context) -> bool:
        """False if it had no pin."""

        async def ask(link: DecodeLink) -> int:
            try:
                request = ReleaseRequest(page_hash=context.hashes[-1])
                return int((await link.stub.Release(request, timeout=RELEASE_SECONDS)).pages)
            except BROKEN as error:
                raise unavailable(f"{link.id}: {describe_failure(error)}") from None

        return bool(context.hashes) and any(await asyncio.gather(*map(ask, self._roster.decodes)))
