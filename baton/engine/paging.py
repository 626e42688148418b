"""Gives jobs their pages: from the cache, from a job that is making them, or new."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count

from baton.cache.hashing import PageHasher
from baton.cache.radix import Label, Page, RadixCache
from baton.cache.retention import Retention, Slot, key_of
from baton.engine.job import Job
from baton.media import Media, splits


@dataclass(frozen=True)
class Claim:
    """What admitting a job would take."""

    # The page from which it goes on, and what it takes from the cache for that.
    start: int
    hits: dict[Slot, Page]
    new: int

    @property
    def cost(self) -> int:
        return self.new + sum(page.holders == 0 for page in self.hits.values())


class Paging:
    def __init__(
        self,
        cache: RadixCache,
        hasher: PageHasher,
        reuse: bool,
        retention: Retention | None = None,
        pool_tokens: int = 0,
    ) -> None:
        self.cache, self.page_size = cache, hasher.page_size
        self.retention = retention or Retention(self.page_size)
        self.pool_tokens = pool_tokens or cache.capacity * self.page_size
        # Lent pages that a peer may still write to, though their fill was given up.
        self.quarantined = 0
        self.keeps_labels = False
        # By block, the layer group that it was last given out for. Ranks divide each differently.
        self.groups = [0] * cache.capacity
        # For the lower tiers: pages that a job has found here, and the keys of one that leaves.
        self.on_hit: Callable[[Iterable[Page]], None] = lambda pages: None
        self.on_release: Callable[[list[bytes]], None] = lambda keys: None
        self._lent = 0
        self.hasher, self._reuses = hasher, reuse
        # Hashes of the pages that admitted jobs are yet to finish.
        self._promised: Counter[bytes] = Counter()

    def tokens_in(self, pages: int) -> int:
        """Their share of the pool, which is measured by the longest request that it holds."""
        return pages * self.pool_tokens // self.cache.capacity

    @property
    def usable(self) -> int:
        """A quarantine may last, so nothing waits for its pages."""
        return self.cache.capacity - self.quarantined

    def could_hold(self, job: Job) -> bool:
        return self.retention.peak(len(job.tokens)) <= self.usable

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def hashes(
        self,
        known: list[bytes],
        tokens: Sequence[int],
        salt: str,
        media: Sequence[Media] = (),
        adapter: str = "",
    ) -> list[bytes]:
        """Without reuse no page gets a hash, so none is ever cached, matched or promised."""
        return self.hasher.extend(known, tokens, salt, media, adapter) if self._reuses else known

    def keys(self, hashes: Sequence[bytes], start: int = 0) -> list[bytes]:
        """Of what it takes to go on after these pages, beside those before `start`."""
        return [key_of(hashes, s) for s in self.retention.slots(start, len(hashes), len(hashes))]

    def cached(
        self, hashes: list[bytes], start: int, media: Sequence[Media]
    ) -> tuple[int, dict[Slot, Page]]:
        """The furthest page that the pool lets a job go on from, and what that takes."""
        cached = self.cache.cached
        end = self.retention.reach(hashes, cached.__contains__, start, media)
        return end, {s: cached[key_of(hashes, s)] for s in self.retention.slots(start, end, end)}

    def claim(self, job: Job) -> Claim:
        start, hits = self.cached(self.reusable(job), 0, job.request.media)
        until, pages = job.reusable_pages(self.page_size), self.pages_for(len(job.tokens))
        return Claim(start, hits, self.retention.cost(start, until, pages))

    def awaits(self, job: Job) -> bool:
        """Whether another job is making pages that this one could use."""
        if job.awaited not in self._promised:
            reusable = self.reusable(job)
            missing = reusable[len(self.cache.match(reusable)) :]
            job.awaited = next((key for key in reversed(missing) if key in self._promised), None)
        return job.awaited is not None

    def reserve(self, job: Job, claim: Claim) -> None:
        self.cache.hold(hits := claim.hits.values())
        if not job.admissions:
            for page in hits:
                page.hits += 1
            self.on_hit(hits)
        self._give(job, claim.hits)
        job.resumes_at = job.reusable_pages(self.page_size)
        pages = self.pages_for(len(job.tokens))
        self.bind(job, self.retention.reserved(claim.start, job.resumes_at, pages))
        job.computed = claim.start * self.page_size
        job.promised = job.hashes[claim.start :]
        self._promised.update(job.promised)

    def bind(self, job: Job, slots: Iterable[Slot]) -> bool:
        """Gives the job those that it lacks; or none, if the pool has too few."""
        lacking = [slot for slot in slots if slot not in job.pages]
        if fits := len(lacking) <= self.cache.available:
            self._give(job, dict(zip(lacking, self.cache.allocate(len(lacking)), strict=True)))
        return fits

    def unbind(self, job: Job, slots: Iterable[Slot]) -> None:
        self.cache.release([job.pages.pop(slot) for slot in slots if slot in job.pages])

    def next_save(self, job: Job, position: int) -> int | None:
        """The first position after this one at which the job's recurrent state is saved."""
        if not self.retention.state_blocks:
            return None
        every, last = self.retention.state_pages * self.page_size, job.resumes_at * self.page_size
        places = [last] if last > position and (self._reuses or job.request.pages_only) else []
        if self._reuses:
            later = count(position - position % every + every, every)
            places.append(next(place for place in later if not splits(job.request.media, place)))
        return min(places, default=None)

    def confirm(self, job: Job, computed: int) -> None:
        """The first `computed` positions are done: cache what this fills, drop what it passes."""
        first, last = job.computed // self.page_size, computed // self.page_size
        job.computed = computed
        if first < last:
            hashes = self._hashes_of(job)
            for number in range(first, min(last, len(hashes))):
                self._publish(job, number)
            if job.promised:
                self._withdraw(job, last - first)
        while job.expiring and job.expiring[0][0] <= computed:
            self.unbind(job, [heappop(job.expiring)[1]])

    def label(self, job: Job, slot: Slot) -> Label | None:
        number, group = slot
        if group or not self.keeps_labels:
            return None
        start, parent = number * self.page_size, job.hashes[number - 1] if number else None
        return Label(parent, job.tokens[start : start + self.page_size])

    def release(self, job: Job) -> None:
        is_one_group = self.retention.keeps_all and len(self.retention.windows) == 1
        self.on_release(job.hashes if is_one_group else self.keys(job.hashes))
        self._withdraw(job, len(job.promised))
        self.cache.release([job.pages[slot] for slot in sorted(job.pages)])
        job.pages, job.expiring, job.computed, job.is_stale = {}, [], 0, False

    def lend(self, pages: Sequence[Page]) -> None:
        """Keeps pages in place for a transfer, whatever becomes of their job."""
        self.cache.hold(pages)
        self._lent += len(pages)

    def take_back(self, pages: Sequence[Page]) -> None:
        self.cache.release(pages)
        self._lent -= len(pages)

    def check_idle(self) -> None:
        held = self.cache.capacity - self.cache.available
        # Several transfers may have borrowed the same page.
        assert self.quarantined <= held <= self._lent, f"{held} pages held, {self._lent} lent"
        assert not self._promised

    def reusable(self, job: Job) -> list[bytes]:
        return self._hashes_of(job)[: job.reusable_pages(self.page_size)]

    def _hashes_of(self, job: Job) -> list[bytes]:
        if job.is_stale:
            return []
        asked = job.request
        return self.hashes(job.hashes, job.tokens, asked.cache_salt, asked.media, asked.adapter)

    def _give(self, job: Job, pages: dict[Slot, Page]) -> None:
        job.pages |= pages
        for (_, group), page in pages.items():
            self.groups[page.block] = group
        for slot in () if self.retention.keeps_all else pages:
            if expiry := self.retention.expiry(slot):
                heappush(job.expiring, (expiry, slot))

    def _publish(self, job: Job, number: int) -> None:
        groups = len(self.retention.windows)
        saved = self.retention.state_blocks if (number, groups) in job.pages else 0
        for group in range(groups + saved):
            if page := job.pages.get(slot := (number, group)):
                page.label = self.label(job, slot)
                self.cache.publish(page, key_of(job.hashes, slot))

    def _withdraw(self, job: Job, pages: int) -> None:
        for page_hash in job.promised[:pages]:
            self._promised[page_hash] -= 1
            if not self._promised[page_hash]:
                del self._promised[page_hash]
        del job.promised[:pages]
