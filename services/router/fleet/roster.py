"""Which services there are. Redis or the flags give addresses; only our own streams give life."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from baton.cache.hashing import PageFormat, PageHasher, mismatch
from baton.cluster.mirror import Mirror
from baton.cluster.rpc import BROKEN, describe_failure, open_channel
from baton.config.settings import Settings
from baton.protos.member_pb2 import Description, WatchRequest, WorkerInfo
from baton.protos.member_pb2_grpc import MemberStub
from baton.services.router.errors import unavailable
from baton.services.router.fleet.decode import DecodeLink
from baton.services.router.fleet.link import Link, WorkerLink, read
from baton.services.router.fleet.tokenizer import TokenizerLink
from baton.services.router.placement.board import Board, Worker
from baton.services.router.placement.choice import Policy

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.2


class Roster:
    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        policy = Policy(settings.load_balance_method, settings.handoff, settings.handoff_min_tokens)
        self.board = Board(policy, bool(settings.redis_url), clock)
        self._given = [url.split("://")[-1].rstrip("/") for url in settings.worker_urls]
        url = settings.redis_url
        self.mirror = Mirror(url, self.board.index, self._connect) if url else None
        # By address.
        self.links: dict[str, Link] = {}
        self.tokenizers: list[TokenizerLink] = []
        self.prefills: list[WorkerLink] = []
        self.decodes: list[DecodeLink] = []
        # Both kinds, by id.
        self.workers: dict[str, WorkerLink] = {}
        self.joined = 0
        self.on_change: Callable[[], None] = lambda: None
        # Of the first decode worker. All others must have its page format, even once it is gone:
        # a stray worker with other weights must never come to answer in its place.
        self._standard: WorkerInfo | None = None
        self._hasher: PageHasher | None = None
        self.max_length = 0
        self._addresses: set[str] = set()
        self._tasks = asyncio.TaskGroup()

    @property
    def standard(self) -> WorkerInfo:
        if self._standard is None:
            raise unavailable("no decode worker has joined yet")
        return self._standard

    def tokenizer(self) -> TokenizerLink:
        if not self.tokenizers:
            raise unavailable("no tokenizer is running")
        # Most outputs never reach a tokenizer, so ties are common, and must not all go one way.
        self.tokenizers.append(self.tokenizers.pop(0))
        return min(self.tokenizers, key=lambda link: link.running)

    def page_hashes(self, tokens: Sequence[int], salt: str) -> list[bytes]:
        return self._hasher.extend([], tokens, salt) if self._hasher else []

    async def run(self) -> None:
        async with self._tasks:
            for address in self._given:
                self._connect(address)
            await (self.mirror.run() if self.mirror else asyncio.Event().wait())

    def _connect(self, address: str) -> None:
        if address not in self._addresses:
            self._addresses.add(address)
            self._tasks.create_task(self._keep_connected(address))

    def _listed(self, address: str) -> bool:
        entries = self.mirror.members.values() if self.mirror else ()
        return address in self._given or any(entry.address == address for entry in entries)

    async def _keep_connected(self, address: str) -> None:
        async with open_channel(address) as channel:
            while self._listed(address):
                try:
                    await self._attend(address, channel)
                except* (*BROKEN, ConnectionError) as errors:
                    self._lose(address, errors)
                await asyncio.sleep(RETRY_SECONDS)
            self._addresses.remove(address)
            self.links.pop(address, None)

    async def _attend(self, address: str, channel: grpc.aio.Channel) -> None:
        watch: Any = MemberStub(channel).Watch(WatchRequest())
        try:
            link = self._make_link(address, channel, (await read(watch)).description)
            await link.open()
            self.links[address] = link
            self.joined += 1
            log.debug("%s joined from %s", link.id, address)
            self._review()
            async with asyncio.TaskGroup() as streams:
                streams.create_task(link.run())
                await link.follow(watch, self.board.report)
        finally:
            watch.cancel()

    def _make_link(self, address: str, channel: grpc.aio.Channel, description: Description) -> Link:
        kinds: dict[str, type[Link]] = {"tokenizer": TokenizerLink, "decode": DecodeLink}
        return kinds.get(description.role, WorkerLink)(address, channel, description)

    def _lose(self, address: str, error: BaseException) -> None:
        link = self.links.get(address)
        if link is None or link.state == "dead":
            return
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        link.state, link.reason = "dead", describe_failure(error)
        log.warning("lost %s: %s", link.id, link.reason)
        self._review()
        link.fail_all(f"{link.id} was lost")

    def _review(self) -> None:
        living = [link for link in self.links.values() if link.state != "dead"]
        workers = [link for link in living if isinstance(link, WorkerLink)]
        first = next((link for link in workers if isinstance(link, DecodeLink)), None)
        if first and self._standard is None:
            self._standard = first.info
            self._hasher = PageHasher(PageFormat.of(first.info.page_format))
        if self._standard:
            for link in workers:
                reason = mismatch(link.info.page_format, self._standard.page_format)
                if reason and reason != link.reason:
                    log.error("%s does not match this router's model: its %s", link.id, reason)
                link.state, link.reason = "refused" if reason else "ready", reason

        ready = [link for link in workers if link.state == "ready"]
        self.tokenizers = [link for link in living if isinstance(link, TokenizerLink)]
        self.decodes = [link for link in ready if isinstance(link, DecodeLink)]
        self.prefills = [link for link in ready if link.role == "prefill"]
        self.workers = {link.id: link for link in ready}
        self.board.seat([Worker(link.id, link.role, link.info) for link in ready])
        lengths = (min(d.info.model.context_length, d.info.pool_tokens) for d in self.decodes)
        self.max_length = min(lengths, default=self.max_length)
        self.on_change()
