"""Calls to a tokenizer. The tokens of all running outputs travel in batches, on one stream."""

import asyncio
import json
from collections import deque
from collections.abc import Awaitable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol, TypeVar

import grpc

from baton.cluster.rpc import describe_failure
from baton.protos import tokenizer_pb2 as pb
from baton.protos.tokenizer_pb2_grpc import TokenizerStub
from baton.services.router.errors import RequestError, unavailable
from baton.services.router.fleet.link import Link, converse
from baton.services.router.request import Chat

T = TypeVar("T")

# A gRPC server cancels calls when too many wait. One client's batch gets a share of these.
OPEN_CALLS = 64
OPEN_CALLS_OF_A_BATCH = 8


class Reader(Protocol):
    def on_text(self, text: str, stop: pb.StopMatch | None) -> None: ...
    def fail(self, message: str) -> None: ...


class TokenizerLink(Link):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stub: Any = TokenizerStub(self.channel)
        self.vocabulary = pb.Vocabulary()
        self.pieces: Sequence[bytes] = ()
        self.special_ids: set[int] = set()
        self._readers: dict[int, Reader] = {}
        self._calls = asyncio.Semaphore(OPEN_CALLS)
        self._filled = asyncio.Event()
        # The next batch's columns. A message is much slower to append to than a list.
        self._feeds: list[tuple[int, int, bool]] = []
        self._ids: list[int] = []
        self._opens: list[pb.OpenOutput] = []
        self._closes: list[int] = []
        # The keys of each batch that has no reply yet.
        self._sent: deque[Sequence[int]] = deque()

    @property
    def running(self) -> int:
        return len(self._readers)

    async def open(self) -> None:
        self.vocabulary = await self._stub.GetVocabulary(pb.VocabularyRequest())
        self.pieces, self.special_ids = self.vocabulary.pieces, set(self.vocabulary.special_ids)

    def piece(self, token: int) -> bytes:
        return self.pieces[token] if token < len(self.pieces) else b""

    async def encode(self, prompt: str | Chat, most: int, add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            request = pb.EncodeRequest(text=prompt, add_special_tokens=add_special_tokens)
        else:
            conversation = pb.Conversation(
                messages_json=json.dumps(prompt.messages),
                template_kwargs_json=json.dumps(prompt.template_kwargs),
                continue_final_message=prompt.continue_final_message,
            )
            request = pb.EncodeRequest(conversation=conversation)
        request.enough_tokens = most
        return list((await self._ask(self._stub.Encode, request)).ids)

    async def detokenize(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        request = pb.DetokenizeRequest(ids=ids, skip_special_tokens=skip_special_tokens)
        return str((await self._ask(self._stub.Detokenize, request)).text)

    def open_output(self, options: pb.OpenOutput, reader: Reader) -> None:
        self._readers[options.key] = reader
        self._opens.append(options)

    def feed(self, key: int, tokens: list[int], last: bool) -> None:
        self._feeds.append((key, len(tokens), last))
        self._ids += tokens
        self._filled.set()

    def close_output(self, key: int) -> None:
        if self._readers.pop(key, None):
            self._closes.append(key)
            self._filled.set()

    def fail_all(self, message: str) -> None:
        for reader in list(self._readers.values()):
            reader.fail(message)

    async def run(self) -> None:
        await converse(self._stub.Decode(), self._next_batch, self._take)

    async def _next_batch(self) -> pb.DecodeBatch:
        await self._filled.wait()
        self._filled.clear()
        keys, counts, last = zip(*self._feeds, strict=True) if self._feeds else ((), (), ())
        batch = pb.DecodeBatch(
            keys=keys,
            counts=counts,
            ids=self._ids,
            last=last,
            opens=self._opens,
            closes=self._closes,
        )
        self._feeds, self._ids, self._opens, self._closes = [], [], [], []
        self._sent.append(keys)
        return batch

    def _take(self, reply: pb.DeltaBatch) -> None:
        stops = {stop.feed: stop for stop in reply.stops}
        for feed, (key, text) in enumerate(zip(self._sent.popleft(), reply.texts, strict=True)):
            if reader := self._readers.get(key):
                reader.on_text(text, stops.get(feed))

    async def _ask(self, method: Any, request: Any) -> Any:
        try:
            async with self._calls:
                return await method(request)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.INVALID_ARGUMENT:
                raise unavailable(f"the tokenizer failed: {describe_failure(error)}") from None
            field, _, problem = describe_failure(error).partition(": ")
            raise RequestError(field, problem) from None


async def in_turns(calls: Iterator[Awaitable[T]]) -> list[T]:
    """Makes a batch's calls a few at a time, so that other clients' calls get in between."""
    results: list[T] = []
    while few := list(islice(calls, OPEN_CALLS_OF_A_BATCH)):
        results += await asyncio.gather(*few)
    return results
