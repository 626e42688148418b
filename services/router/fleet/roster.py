"""Which services there are. Redis or the flags give addresses; only our own streams give life."""

import asyncio
import contextlib
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Sequence

from baton.cache.hashing import PageFormat, PageHasher, mismatch
from baton.cluster.mirror import Mirror
from baton.cluster.rpc import BROKEN, Channel, describe_failure, is_unreachable
from baton.cluster.trust import Trust
from baton.config.mesh import for_role
from baton.config.settings import Settings
from baton.media import Media
from baton.protos.member_pb2 import Description, WatchRequest, WorkerInfo
from baton.protos.member_pb2_grpc import MemberStub
from baton.protos.weights_pb2 import FollowRequest
from baton.services.router.errors import unavailable
from baton.services.router.fleet.decode import DecodeLink
from baton.services.router.fleet.link import RETRY_SECONDS, Link, WorkerLink, read
from baton.services.router.fleet.post import Post
from baton.services.router.fleet.replicas import Replicas
from baton.services.router.fleet.served import Served
from baton.services.router.fleet.tokenizer import TokenizerLink, Vocabulary
from baton.services.router.placement.board import Board, Worker
from baton.services.router.placement.choice import Policy

log = logging.getLogger(__name__)


class Roster:
    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self.router_id = f"router-{secrets.token_hex(4)}"
        policy = Policy(settings.load_balance_method, settings.handoff, settings.handoff_min_tokens)
        self.board = Board(policy, bool(settings.redis_url), clock)
        self._given = [url.split("://")[-1].rstrip("/") for url in settings.worker_urls]
        url, self.trust = settings.redis_url, Trust(settings)
        self.mirror = Mirror(url, self.board.index, self.trust, self._connect) if url else None
        # By address.
        self.links: dict[str, Link] = {}
        patience = settings.failover_timeout
        self.tokenizer_post = Post[TokenizerLink]("tokenizer", patience, self.review)
        self.decode_post = Post[DecodeLink]("decode worker", patience, self.review)
        # For a model that does not generate: the prefill workers, or with none the decode workers.
        # Under --dp-size it is the other way round.
        self.pooling_post = Post[WorkerLink]("worker", patience, self.review)
        self.prefills: list[WorkerLink] = []
        self.replicas = Replicas(for_role(settings, "decode").dp_size, self._given)
        # Both kinds, by id.
        self.workers: dict[str, WorkerLink] = {}
        self.joined = 0
        self.losses: Counter[str] = Counter()
        self.watchers: list[Callable[[], None]] = []
        # With a service's id and the reason, before its requests move.
        self.on_crash: Callable[[str, str], None] = lambda service, reason: None
        self.vocabulary, self.served = Vocabulary.NONE, Served(settings)
        # Workers that are being asked to follow the record.
        self._urged: set[WorkerLink] = set()
        # Of the first worker to take requests. All others must have its page format, even once it
        # is gone: a stray worker with other weights must never come to answer in its place.
        self._standard: WorkerInfo | None = None
        self._hasher: PageHasher | None = None
        self.max_length = 0
        # Those that are being called, and why the last try to join failed.
        self._addresses: dict[str, str] = {}
        self._tasks, self._is_closing = asyncio.TaskGroup(), False

    @property
    def standard(self) -> WorkerInfo:
        if self._standard is None:
            raise unavailable("no decode worker has joined yet")
        return self._standard

    @property
    def tokenizers(self) -> list[TokenizerLink]:
        return self.tokenizer_post.links

    @property
    def decodes(self) -> list[DecodeLink]:
        return self.decode_post.links

    @property
    def pools(self) -> bool:
        """Whether the model gives vectors, and does not generate."""
        return bool(self._standard and self._standard.model.HasField("pooling"))

    @property
    def takers(self) -> Sequence[WorkerLink]:
        """The workers that requests go to."""
        return self.pooling_post.links if self.pools else self.decodes

    def page_hashes(
        self,
        tokens: Sequence[int],
        salt: str,
        known: Sequence[bytes] = (),
        media: Sequence[Media] = (),
        adapter: str = "",
    ) -> list[bytes]:
        if not self._hasher:
            return []
        self._hasher.weights = self.served.state.digest
        return self._hasher.extend([*known], tokens, salt, media, adapter)

    async def run(self) -> None:
        async with self._tasks:
            try:
                for address in self._given:
                    self._connect(address)
                await (self.mirror.run() if self.mirror else asyncio.Event().wait())
            finally:
                self._is_closing = True

    def _connect(self, address: str) -> None:
        if address not in self._addresses:
            self._addresses[address] = ""
            self._tasks.create_task(self._keep_connected(address))

    def _listed(self, address: str) -> bool:
        entries = self.mirror.members.values() if self.mirror else ()
        return address in self._given or any(entry.address == address for entry in entries)

    async def _keep_connected(self, address: str) -> None:
        channel = Channel(address, self.trust)
        while self._listed(address):
            try:
                await self._attend(address, channel)
            except* (*BROKEN, ConnectionError) as errors:
                if not self._is_closing:
                    self._lose(address, errors)
            if self._is_closing:  # A stream that it has cut may raise in place of the cancellation.
                return
            await asyncio.sleep(RETRY_SECONDS)
        del self._addresses[address]
        self.links.pop(address, None)
        await channel.close()

    async def _attend(self, address: str, channel: Channel) -> None:
        challenge = secrets.token_hex(16)
        request = WatchRequest(challenge=challenge, router_id=self.router_id)
        watch = channel.stub(MemberStub).Watch(request)
        try:
            first = await read(watch)
            if not self.trust.accepts(first.proof, "answer", challenge):
                raise ConnectionRefusedError("it lacks this --cluster-token")
            link = self._make_link(address, channel, first.description)
            link.status = first
            link.state = "leaving" if first.leaving else "ready"
            await link.open()
            self.links[address] = link
            self.joined += 1
            level = logging.INFO if self.losses else logging.DEBUG
            log.log(level, "%s joined from %s", link.id, address)
            self.review()
            async with asyncio.TaskGroup() as streams:
                streams.create_task(link.run())
                await link.follow(watch, self._take_status)
        finally:
            watch.cancel()

    def _make_link(self, address: str, channel: Channel, description: Description) -> Link:
        kinds: dict[str, type[Link]] = {"tokenizer": TokenizerLink, "decode": DecodeLink}
        return kinds.get(description.role, WorkerLink)(address, channel, description)

    def _take_status(self, link: Link) -> None:
        self.board.report(link.id, link.status)
        if isinstance(link, WorkerLink) and link.status.state_number > self.served.state.number:
            self.review()
        if link.status.leaving and link.state == "ready":
            log.info("%s is leaving", link.id)
            link.state = "leaving"
            self.review()

    def _lose(self, address: str, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        link = self.links.get(address)
        if link is None or link.state == "dead":
            self._note_refusal(address, error)
            return
        has_crashed = link.state != "leaving"
        link.state, link.reason = "dead", describe_failure(error)
        level = logging.WARNING if has_crashed else logging.INFO
        log.log(level, "lost %s: %s", link.id, link.reason)
        self.losses[link.role] += has_crashed
        if has_crashed:
            self.on_crash(link.id, link.reason)
        for other in self.links.values():
            if other.role == link.role and other.state != "dead":
                other.doubts += 1
                self._tasks.create_task(self._dispel_doubt(other))
        self.review()

    async def _dispel_doubt(self, link: Link) -> None:
        if await link.answers():
            link.doubts -= 1
            self._announce()

    def _note_refusal(self, address: str, error: BaseException) -> None:
        """A service that is starting or dead cannot be reached, which is no news."""
        is_expected = address in self.links or address in self._given
        reason = describe_failure(error)
        if not (is_unreachable(error) and is_expected) and reason != self._addresses[address]:
            log.warning("cannot use the service at %s: %s", address, reason)
            self._addresses[address] = reason

    def review(self) -> None:
        living = [link for link in self.links.values() if link.state in ("ready", "refused")]
        workers = [link for link in living if isinstance(link, WorkerLink)]
        able = (w for w in workers if w.role == "decode" or w.info.model.HasField("pooling"))
        first = next(able, None)
        if first and self._standard is None:
            self._standard = first.info
            self.served.learn(first.info)
            self.replicas.count = max(self.replicas.count, first.info.group.dp_size)
            self._hasher = PageHasher(PageFormat.of(first.info.page_format))
        for link in workers:
            self.served.catch_up(link)
        if self._standard:
            for link in workers:
                reason = mismatch(link.info.page_format, self._standard.page_format)
                reason = reason or self.served.objection(link)
                if reason and reason != link.reason:
                    log.error("%s does not match this router's model: its %s", link.id, reason)
                link.state, link.reason = "refused" if reason else "ready", reason

        ready = [link for link in workers if link.state == "ready"]
        self.tokenizer_post.fill([link for link in living if isinstance(link, TokenizerLink)])
        self.decode_post.fill([link for link in ready if isinstance(link, DecodeLink)])
        self.prefills = [link for link in ready if link.role == "prefill"]
        poolers: list[WorkerLink] = [*self.decodes] if self.replicas.count > 1 else self.prefills
        self.pooling_post.fill((poolers or ready) if self.pools else [])
        self.replicas.seat(self.takers)
        self.workers = {link.id: link for link in ready}
        self.board.seat([Worker(link.id, link.role, link.info) for link in ready])
        lengths = (min(t.info.model.context_length, t.info.pool_tokens) for t in self.takers)
        self.max_length = min(lengths, default=self.max_length)
        self.vocabulary = next((link.vocabulary for link in self.tokenizers), self.vocabulary)
        for link in set(filter(self._lags, ready)) - self._urged:
            self._urged.add(link)
            self._tasks.create_task(self._urge(link))
        self._announce()

    def _lags(self, link: WorkerLink) -> bool:
        is_behind = link.status.state_number < self.served.state.number
        return is_behind and link.state == "ready" and not self._is_closing

    async def _urge(self, link: WorkerLink) -> None:
        """It has missed a commit, and holds our requests back until it follows."""
        while self._lags(link):
            with contextlib.suppress(*BROKEN):
                await link.weights.Follow(FollowRequest())
            await asyncio.sleep(RETRY_SECONDS)
        self._urged.remove(link)

    def _announce(self) -> None:
        self.tokenizer_post.stir()
        self.decode_post.stir()
        self.pooling_post.stir()
        for watcher in self.watchers:
            watcher()
