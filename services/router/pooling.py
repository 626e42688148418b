"""The life of a call to a model that does not generate. Its prompts travel in slices."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np

from baton.cluster.member import first_of
from baton.cluster.tracing import PARENT, TRACING
from baton.config.logs import REQUEST_ID
from baton.protos.member_pb2 import PoolingInfo
from baton.protos.pooling_pb2 import PoolRequest, Prompts
from baton.protos.tokenizer_pb2 import EncodeBatchRequest
from baton.services.router.admission import check_ids, check_priority
from baton.services.router.asking import Asking
from baton.services.router.dispatcher import Dispatcher
from baton.services.router.errors import RequestError, unavailable
from baton.services.router.fleet.link import WorkerLink
from baton.services.router.fleet.tokenizer import in_turns

# Of a slice, for a tokenizer and for a worker: a few steps' worth. Other calls get in between.
SLICE_CHARACTERS, SLICE_TEXTS = 1 << 16, 512
SLICE_TOKENS = {"cpu": 2048, "cuda": 32768}
# For each worker, so that it has the next when one ends.
SLICES_IN_FLIGHT = 2
# A wider vector counts as several, since it is their text that takes the router's time.
VALUES_OF_AN_ANSWER = 1024


@dataclass(frozen=True)
class Inputs:
    rid: str
    # Those of its prompts, by which it can be aborted too.
    rids: Sequence[str]
    # The client's name for the prompts, which are all texts or all lists of ids.
    name: str
    prompts: Sequence[Any]
    # For pairs: each text's second, or the position at which that begins among the ids.
    seconds: Sequence[Any] = ()
    cache_salt: str = ""
    adapter: str = ""  # its name
    priority: int | None = None
    replica: int | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    trace_parent: str = ""
    counted: bool = True
    # Under --allow-auto-truncate.
    may_be_cut: bool = True
    # With the number of prompts that have just been pooled.
    on_progress: Callable[[int], None] = lambda count: None


@dataclass(frozen=True)
class Pooled:
    """By prompt."""

    vectors: np.ndarray
    prompt_tokens: list[int]
    cached_tokens: list[int]
    weight_versions: list[str]
    seconds: float


class Pooling:
    def __init__(self, dispatcher: Dispatcher, clock: Callable[[], float]) -> None:
        self._dispatcher, self._roster, self._clock = dispatcher, dispatcher.roster, clock
        self._workers = Asking(self._roster.pooling_post, least_booked, dispatcher.metrics)
        # By a call's id: all its ids, and what ends it early.
        self.running: dict[str, tuple[list[str], asyncio.Future[RequestError]]] = {}

    @property
    def info(self) -> PoolingInfo:
        if not self._roster.pools:
            problem = "this model generates; to have its embeddings, serve it with --is-embedding"
            raise RequestError(None, problem)
        return self._roster.standard.model.pooling

    async def pool(self, inputs: Inputs) -> Pooled:
        dispatcher, rid = self._dispatcher, inputs.rid
        self._check(inputs)
        stop = asyncio.Future[RequestError]()
        self.running[rid] = [rid, *inputs.rids], stop

        async def stopped() -> None:
            raise await stop

        REQUEST_ID.set(rid)
        try:
            with TRACING.within("request", inputs.trace_parent or PARENT.get(), {"baton.rid": rid}):
                async with dispatcher.chore(len(inputs.prompts)) as has_begun:
                    pooled: Pooled = await first_of(self._run(inputs, has_begun), stopped())
        finally:
            del self.running[rid]
        dispatcher.request_log.pooled(inputs, pooled)
        if inputs.counted:
            dispatcher.metrics.pooled(inputs, pooled)
        return pooled

    async def probe(self) -> None:
        await self._run(Inputs("", (), "input_ids", [[0]]), lambda: None)

    def abort(self, is_meant: Callable[[str], bool]) -> bool:
        """Ends each call with such an id, and says whether there was one."""
        return self._stop(is_meant, RequestError(None, "aborted on request"))

    def fail_all(self, message: str) -> None:
        self._stop(lambda rid: True, unavailable(message))

    def _stop(self, is_meant: Callable[[str], bool], error: RequestError) -> bool:
        meant = [stop for rids, stop in self.running.values() if any(map(is_meant, rids))]
        for stop in (stop for stop in meant if not stop.done()):
            stop.set_result(error)
        return bool(meant)

    def _check(self, inputs: Inputs) -> None:
        settings, weight = self._dispatcher.settings, -(-self.info.size // VALUES_OF_AN_ANSWER)
        check_priority(settings, inputs.priority)
        self._roster.replicas.check("routed_dp_rank", inputs.replica)
        if inputs.rid in self.running:
            raise RequestError("rid", f"a request with the id {inputs.rid!r} is running")
        if not inputs.prompts:
            raise RequestError(inputs.name, "there is no prompt")
        if len(inputs.prompts) > (most := max(settings.max_batch_answers // weight, 1)):
            raise RequestError(inputs.name, f"--max-batch-answers allows {most} of these vectors")

    async def _run(self, inputs: Inputs, has_begun: Callable[[], None]) -> Pooled:
        adapter, served = self._roster.served.digest_of(inputs.adapter), self._roster.served
        began, prompts = self._clock(), await self._encode(inputs)
        lengths, ends = prompts.lengths[:], [0, *accumulate(prompts.lengths)]
        vectors, cached = np.empty((len(lengths), self.info.size), "f4"), [0] * len(lengths)
        slices = slices_of(lengths, SLICE_TOKENS[self._roster.standard.device.partition(":")[0]])
        priority, versions = self._dispatcher.rank(inputs.priority), [served.version] * len(lengths)
        narrow = partial(self._roster.replicas.narrow, number=inputs.replica)

        async def send() -> None:
            for own in slices:
                request = PoolRequest(
                    cache_salt=inputs.cache_salt,
                    priority=priority,
                    adapter=adapter,
                    state_number=served.state.number,
                )
                request.prompts.lengths.extend(lengths[own])
                request.prompts.second_texts.extend(prompts.second_texts[own])
                request.prompts.ids.extend(prompts.ids[ends[own.start] : ends[own.stop]])
                reply = await self._workers.ask(partial(WorkerLink.pool, request=request), narrow)
                vectors[own] = np.frombuffer(reply.vectors, "<f4").reshape(vectors[own].shape)
                cached[own] = reply.cached_tokens
                if reply.HasField("weight_version"):
                    versions[own] = [reply.weight_version] * len(reply.cached_tokens)
                self._dispatcher.last_output = self._clock()
                has_begun()
                inputs.on_progress(len(reply.cached_tokens))

        try:
            async with asyncio.TaskGroup() as senders:
                for _ in range(min(SLICES_IN_FLIGHT * len(self._roster.takers) + 1, len(lengths))):
                    senders.create_task(send())
        except* RequestError as errors:
            raise errors.exceptions[0] from None
        return Pooled(vectors, lengths, cached, versions, self._clock() - began)

    async def _encode(self, inputs: Inputs) -> Prompts:
        """One token too many shows that a prompt does not fit."""
        most = self._roster.max_length
        kept = most + (not (self._dispatcher.settings.allow_auto_truncate and inputs.may_be_cut))
        texts, seconds = inputs.prompts, inputs.seconds
        if isinstance(texts[0], str):
            prompts = await self._tokenize(inputs, kept)
        else:
            prompts = Prompts(
                lengths=[min(len(ids), kept) for ids in texts],
                second_texts=seconds or [0] * len(texts),
            )
            # The last stays, since it is mostly the token that closes a prompt.
            ids = list(chain.from_iterable(each[:-1][: kept - 1] + each[-1:] for each in texts))
            check_ids(inputs.name, ids, self._roster.standard.model.vocab_size)
            prompts.ids.extend(ids)
        for index, length in enumerate(prompts.lengths):
            if not 0 < length <= most:
                too_long = f"this model's maximum context length is {most} tokens, and it has more"
                too_long += "; --allow-auto-truncate would cut it" * inputs.may_be_cut
                name = f"{inputs.name}[{index}]" if texts[1:2] else inputs.name
                raise RequestError(name, too_long if length else "the prompt is empty")
        return prompts

    async def _tokenize(self, inputs: Inputs, kept: int) -> Prompts:
        tokenizing, texts, seconds = self._dispatcher.tokenizing, inputs.prompts, inputs.seconds
        tokenizing.require(inputs.name)
        sizes = [len(text) + SLICE_CHARACTERS // SLICE_TEXTS for text in texts]
        for index, second in enumerate(seconds):
            sizes[index] += len(second)
        requests = (
            EncodeBatchRequest(
                texts=texts[own],
                second_texts=seconds[own],
                most_tokens=kept,
                lower_case=self.info.lowers_case,
            )
            for own in slices_of(sizes, SLICE_CHARACTERS)
        )
        prompts = Prompts()
        for part in await in_turns(map(tokenizing.encode_batch, requests)):
            prompts.MergeFrom(part)
        return prompts


def slices_of(sizes: Sequence[int], most: int) -> Iterator[slice]:
    """Each has one item at least."""
    start = total = 0
    for index, size in enumerate(sizes):
        if total and total + size > most:
            yield slice(start, index)
            start, total = index, 0
        total += size
    yield slice(start, len(sizes))


def least_booked(links: list[WorkerLink]) -> WorkerLink:
    return min(links, key=lambda link: max(link.booked_tokens, link.status.backlog_tokens))
