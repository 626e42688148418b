"""Gives jobs their pages: from the cache, from a job that is making them, or new."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton.cache.hashing import PageHasher
from baton.cache.radix import Label, Page, RadixCache
from baton.engine.job import Job


@dataclass(frozen=True)
class Claim:
    """What admitting a job would take."""

    hits: list[Page]
    new: int

    @property
    def cost(self) -> int:
        return self.new + sum(page.holders == 0 for page in self.hits)


class Paging:
    def __init__(self, cache: RadixCache, hasher: PageHasher, reuse: bool) -> None:
        self.cache = cache
        self.page_size = hasher.page_size
        # Lent pages that a peer may still write to, though their fill was given up.
        self.quarantined = 0
        self.keeps_labels = False
        # For the lower tiers: pages that a job has found here, and the path of one that leaves.
        self.on_hit: Callable[[list[Page]], None] = lambda pages: None
        self.on_release: Callable[[list[bytes]], None] = lambda hashes: None
        self._lent = 0
        self._hasher = hasher if reuse else None
        # Hashes of the pages that admitted jobs are yet to finish.
        self._promised: Counter[bytes] = Counter()

    @property
    def usable(self) -> int:
        """A quarantine may last, so nothing waits for its pages."""
        return self.cache.capacity - self.quarantined

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def hashes(self, known: list[bytes], tokens: Sequence[int], salt: str) -> list[bytes]:
        """Without reuse no page gets a hash, so none is ever cached, matched or promised."""
        return self._hasher.extend(known, tokens, salt) if self._hasher else known

    def claim(self, job: Job) -> Claim:
        hits = self.cache.match(self.reusable(job))
        return Claim(hits, self.pages_for(len(job.tokens)) - len(hits))

    def awaits(self, job: Job) -> bool:
        """Whether another job is making pages that this one could use."""
        if job.awaited not in self._promised:
            reusable = self.reusable(job)
            missing = reusable[len(self.cache.match(reusable)) :]
            job.awaited = next((key for key in reversed(missing) if key in self._promised), None)
        return job.awaited is not None

    def reserve(self, job: Job, claim: Claim) -> None:
        self.cache.hold(claim.hits)
        if not job.admissions:
            for page in claim.hits:
                page.hits += 1
            self.on_hit(claim.hits)
        job.pages = claim.hits + self.cache.allocate(claim.new)
        job.computed = len(claim.hits) * self.page_size
        job.promised = job.hashes[len(claim.hits) :]
        self._promised.update(job.promised)

    def confirm(self, job: Job, computed: int) -> None:
        """The job's first `computed` positions have their KV: cache the pages that this fills."""
        first, last = job.computed // self.page_size, computed // self.page_size
        job.computed = computed
        if first < last:
            hashes = self.hashes(job.hashes, job.tokens, job.request.cache_salt)
            for number in range(first, min(last, len(hashes))):
                job.pages[number].label = self.label(job, number)
                self.cache.publish(job.pages[number], hashes[number])
            if job.promised:
                self._withdraw(job, last - first)

    def label(self, job: Job, number: int) -> Label | None:
        if not self.keeps_labels:
            return None
        start, parent = number * self.page_size, job.hashes[number - 1] if number else None
        return Label(parent, job.tokens[start : start + self.page_size])

    def release(self, job: Job) -> None:
        self.on_release(job.hashes)
        self._withdraw(job, len(job.promised))
        self.cache.release(job.pages)
        job.pages, job.computed = [], 0

    def lend(self, path: Sequence[Page]) -> None:
        """Keeps pages in place for a transfer, whatever becomes of their job."""
        self.cache.hold(path)
        self._lent += len(path)

    def take_back(self, path: Sequence[Page]) -> None:
        self.cache.release(path)
        self._lent -= len(path)

    def check_idle(self) -> None:
        held = self.cache.capacity - self.cache.available
        # Several transfers may have borrowed the same page.
        assert self.quarantined <= held <= self._lent, f"{held} pages held, {self._lent} lent"
        assert not self._promised

    def reusable(self, job: Job) -> list[bytes]:
        hashes = self.hashes(job.hashes, job.tokens, job.request.cache_salt)
        return hashes[: job.reusable_tokens // self.page_size]

    def _withdraw(self, job: Job, count: int) -> None:
        for page_hash in job.promised[:count]:
            self._promised[page_hash] -= 1
            if not self._promised[page_hash]:
                del self._promised[page_hash]
        del job.promised[:count]
