"""The router as its doors see it: its state, its health, and the calls that act on the cluster."""

import asyncio
import contextlib
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from itertools import chain
from typing import Any, Literal

from baton.cluster.rpc import BROKEN, describe_failure
from baton.config.errors import StartupError
from baton.config.settings import Settings
from baton.protos.member_pb2 import ClearStorageRequest, FlushCacheRequest
from baton.services.router import profile
from baton.services.router.admission import check_ids
from baton.services.router.archive import Archive
from baton.services.router.call import Call
from baton.services.router.contexts import Contexts
from baton.services.router.dispatcher import Dispatcher
from baton.services.router.errors import RequestError, unavailable
from baton.services.router.experts import ExpertRecord
from baton.services.router.fleet.link import WorkerLink
from baton.services.router.fleet.roster import Roster
from baton.services.router.live.changes import Changes
from baton.services.router.pooling import Pooling
from baton.services.router.request import Prompt, Request

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05
TOKENIZE_TOKENS = 1 << 20
# A worker waits for its last step before it flushes.
FLUSH_SECONDS = 60.0


class Router:
    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self.settings, self._clock = settings, clock
        self.started, self.startup_seconds = time.time(), 0.0
        self.phase: Literal["starting", "serving", "draining"] = "starting"
        self.roster = Roster(settings, clock)
        self.id = self.roster.router_id
        self.dispatcher = Dispatcher(settings, self.roster, clock)
        self.contexts = Contexts(self.dispatcher)
        self.pooling = Pooling(self.dispatcher, clock)
        self.changes = Changes(self.dispatcher)
        self.experts = ExpertRecord(self.roster)
        self.archive = Archive(settings, self.id, self.dispatcher.metrics.registry, clock)
        self._clients = 0

    @property
    def staffed(self) -> bool:
        roster = self.roster
        return bool(roster.takers and (roster.tokenizers or self.settings.skip_tokenizer_init))

    @property
    def ready(self) -> bool:
        return self.phase == "serving" and self.staffed

    @property
    def model_name(self) -> str:
        return self.settings.served_model_name or self.roster.standard.model.model_path

    def chat_defaults(self) -> dict[str, Any]:
        from_model = self.settings.sampling_defaults == "model"
        defaults = dict(self.roster.standard.model.sampling_defaults) if from_model else {}
        # transformers writes 0 for no top-k.
        return defaults | {"top_k": int(defaults.get("top_k", 0)) or -1, "max_new_tokens": None}

    def configure_logging(self, **changes: Any) -> None:
        settings = replace(self.settings, **changes)
        try:
            self.dispatcher.request_log.configure(settings)
        except StartupError as error:
            raise RequestError(None, str(error)) from None
        self.settings = settings

    def require_serving(self) -> None:
        if self.phase != "serving":
            raise unavailable(f"the server is {self.phase}")

    def call(self, requests: Sequence[Request]) -> AbstractAsyncContextManager[Call]:
        self.require_serving()
        return self.dispatcher.call(requests)

    async def tokenize(self, prompt: Prompt, add_special_tokens: bool = True) -> list[int]:
        most = max(self.roster.max_length, TOKENIZE_TOKENS)
        if (
            len(ids := await self.dispatcher.tokenizing.encode(prompt, most, add_special_tokens))
            > most
        ):
            raise RequestError("prompt", f"has more than {most} tokens")
        return ids

    async def detokenize(self, field: str, ids: list[int], skip_special_tokens: bool) -> str:
        check_ids(field, ids, self.roster.standard.model.vocab_size)
        return await self.dispatcher.tokenizing.decode(field, ids, skip_special_tokens)

    async def start(self) -> None:
        """Returns once enough services have joined, and a trial request has passed."""
        while self.phase == "starting":
            await asyncio.sleep(POLL_SECONDS)
            if self.staffed and self.roster.joined >= self.settings.wait_for_services:
                try:
                    if not (self.settings.skip_tokenizer_init or self.roster.pools):
                        await self.dispatcher.compiling.prepare()
                    if self.roster.served.state.halts:
                        log.warning("the state folder says that generation is paused")
                    elif not self.settings.skip_server_warmup:
                        await self._probe()
                except RequestError as error:
                    if error.status == 503:  # A service has just left.
                        continue
                    raise StartupError(f"with these flags every request fails: {error}") from None
                self.phase, self.startup_seconds = "serving", time.time() - self.started

    async def healthy(self) -> bool:
        """Whether a token comes in time. Any request's will do, so that a busy server passes."""
        if not self.ready or self.roster.served.state.halts:
            return self.ready
        timeout = float(os.environ.get("SGLANG_HEALTH_CHECK_TIMEOUT", 20))
        asked, probe = self._clock(), asyncio.create_task(self._probe())
        try:
            while not probe.done() and self.dispatcher.last_output < asked:
                if self._clock() > asked + timeout:
                    return False
                await asyncio.wait([probe], timeout=POLL_SECONDS)
            return not probe.done() or probe.exception() is None
        finally:
            probe.cancel()

    async def _probe(self) -> None:
        if self.roster.pools:
            await self.pooling.probe()
            return
        sampling = {"max_new_tokens": 1, "min_new_tokens": 0, "n": 1, "sampling_seed": 0}
        request = Request(uuid.uuid4().hex, [0], sampling, counted=False, is_probe=True)
        async with self.dispatcher.call([request]) as call:
            await call.wait()

    @contextlib.contextmanager
    def attending(self) -> Iterator[None]:
        """Around a client's call until its last byte, or background work. A drain waits for it."""
        self._clients += (counts := self.phase == "serving")
        try:
            yield
        finally:
            self._clients -= counts

    def abort(self, rid_prefix: str) -> None:
        self.dispatcher.abort(rid_prefix)
        self.pooling.abort(lambda rid: rid.startswith(rid_prefix))

    def fail_all(self, message: str) -> None:
        self.dispatcher.fail_all(message)
        self.pooling.fail_all(message)

    async def drain(self) -> None:
        await self._wait_for(lambda: not self._clients, self.settings.drain_timeout)

    def _is_idle(self) -> bool:
        answers = chain.from_iterable(self.dispatcher.running.values())
        return not self.pooling.running and all(answer.request.is_probe for answer in answers)

    async def _wait_for(self, condition: Callable[[], bool], timeout: float) -> bool:
        deadline = self._clock() + timeout
        while not condition():
            if self._clock() >= deadline:
                return False
            await asyncio.sleep(POLL_SECONDS)
        return True

    async def flush_cache(self, timeout: float) -> None:
        async def flush(link: WorkerLink) -> None:
            try:
                request = FlushCacheRequest(timeout_seconds=timeout)
                await link.member.FlushCache(request, timeout=timeout + FLUSH_SECONDS)
            except BROKEN as error:
                raise RequestError(None, f"{link.id}: {describe_failure(error)}") from None
            self.roster.board.index.forget_guesses(link.id)

        state = self.roster.served.state
        is_retracted = state.halts and (state.pause != "in_place" or "kv_cache" in state.released)
        if not (is_retracted or await self._wait_for(self._is_idle, timeout)):
            raise RequestError(None, "requests are running; give a timeout to wait for them")
        await asyncio.gather(*map(flush, self.roster.workers.values()))

    async def start_profile(self, asked: profile.Profile) -> None:
        self.require_serving()
        await profile.start_profile(self.roster.workers.values(), asked)

    async def stop_profile(self) -> list[str]:
        self.require_serving()
        return await profile.stop_profile(self.roster.workers.values())

    async def clear_storage(self) -> None:
        if not (links := [link for link in self.roster.workers.values() if link.info.storage_id]):
            raise RequestError(None, "no worker has a --hicache-storage-backend")
        for link in links:
            try:
                await link.member.ClearStorage(ClearStorageRequest(), timeout=FLUSH_SECONDS)
            except BROKEN as error:
                raise unavailable(f"{link.id}: {describe_failure(error)}") from None
