"""Prefetches, pins and releases a prompt's pages. Workers hold the pins, so any router will do."""

import asyncio
import logging
from dataclasses import dataclass

import grpc

from baton.cluster.rpc import BROKEN, describe_failure
from baton.engine.request import Reuse
from baton.protos.decode_pb2 import KeepRequest, ReleaseRequest
from baton.services.router.admission import check_ids
from baton.services.router.dispatcher import Dispatcher
from baton.services.router.errors import RequestError, unavailable
from baton.services.router.fleet.decode import DecodeLink
from baton.services.router.fleet.post import SUSPECT_DEATHS
from baton.services.router.placement.board import Want
from baton.services.router.request import Chat, Prompt
from baton.services.router.submission import short_key

log = logging.getLogger(__name__)

RELEASE_SECONDS = 5.0
# Workers that are asked whether they have room for a pin.
MOST_TRIES = 8
# With windows or state, a pin serves only prompts that go on past it. So it leaves out the last
# token, which is always computed, and the opening of an answer, which the next turn may rewrite.
SPARED_TOKENS = 16
STATUSES = {grpc.StatusCode.RESOURCE_EXHAUSTED: 429, grpc.StatusCode.INVALID_ARGUMENT: 400}


@dataclass(frozen=True)
class Context:
    """The whole pages of a prompt."""

    tokens: list[int]
    salt: str
    adapter: str
    hashes: list[bytes]
    routing_key: str
    priority: int | None
    replica: int | None


class Contexts:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._roster = dispatcher, dispatcher.roster

    async def read(
        self,
        prompt: Prompt,
        salt: str,
        adapter_name: str,
        routing_key: str,
        priority: int | None,
        replica: int | None = None,
    ) -> Context:
        standard, most = self._roster.standard, self._roster.max_length
        if self._roster.pools:
            raise RequestError(None, "only a model that generates has contexts to keep")
        if not standard.caches_prefixes:
            raise RequestError(None, "a server with --disable-radix-cache keeps no pages")
        self._roster.replicas.check("routed_dp_rank", replica)
        adapter = self._roster.served.digest_of(adapter_name)
        field = "messages" if isinstance(prompt, Chat) else "prompt"
        if isinstance(prompt, Chat) and prompt.images:
            raise RequestError(field, "a prompt with images cannot be pinned or prefetched")
        tokens = await self._dispatcher.tokenizing.encode(prompt, most)
        if not 0 < len(tokens) <= most:
            raise RequestError(field, f"must have from 1 to {most} tokens")
        check_ids(field, tokens, standard.model.vocab_size)
        spared = SPARED_TOKENS if standard.drops_pages else 0
        hashes = self._roster.page_hashes(
            tokens[: max(len(tokens) - spared, 0)], salt, (), (), adapter
        )
        return Context(
            tokens[: len(hashes) * standard.page_format.page_size],
            salt,
            adapter,
            hashes,
            routing_key,
            priority,
            replica,
        )

    async def keep(self, context: Context, seconds: float) -> Reuse:
        """Where it is pinned already, or else where a request on this prompt would go now."""
        if not context.hashes:
            return Reuse()
        if seconds and await self.release(context, seconds):
            return Reuse(device_tokens=len(context.tokens))
        want = Want(
            context.hashes,
            len(context.tokens),
            0,
            short_key(context.routing_key),
            (),
            context.adapter,
        )
        full, deaths, post = set[str](), 0, self._roster.decode_post
        failure, narrow = post.vacancy, self._roster.replicas.narrow
        while among := {link.id for link in narrow(await post.wait(), context.replica)} - full:
            decode, sources, booking = self._dispatcher.place(want._replace(among=among))
            request = KeepRequest(
                token_ids=context.tokens,
                cache_salt=context.salt,
                adapter=context.adapter,
                sources=sources,
                pin_seconds=seconds,
                skip_storage=booking.skip_storage,
                priority=self._dispatcher.rank(context.priority),
            )
            try:
                return Reuse.of((await decode.stub.Keep(request)).reuse)
            except grpc.aio.AioRpcError as error:
                status = STATUSES.get(error.code(), 503)
                failure = RequestError(None, f"{decode.id}: {describe_failure(error)}", status)
            finally:
                booking.end()
            if status == 429:
                full.add(decode.id)
            elif status == 503:
                deaths += 1
                await decode.answers()  # Or it could be chosen again before its loss is known.
            if status == 400 or len(full) >= MOST_TRIES or deaths >= SUSPECT_DEATHS:
                break
        raise failure

    async def release(self, context: Context, after_seconds: float = 0) -> bool:
        """False if it has no pin."""

        async def ask(link: DecodeLink) -> int:
            try:
                request = ReleaseRequest(page_hash=context.hashes[-1], after_seconds=after_seconds)
                return int((await link.stub.Release(request, timeout=RELEASE_SECONDS)).pages)
            except BROKEN as error:
                failures.append(f"{link.id}: {describe_failure(error)}")
                return 0

        failures: list[str] = []
        links = self._roster.replicas.narrow(self._roster.decodes, context.replica)
        found = context.hashes and any(await asyncio.gather(*map(ask, links)))
        if failures and not found and not after_seconds:
            raise unavailable(failures[0])
        for failure in failures:
            log.warning("a pin may have been missed at %s", failure)
        return bool(found)
