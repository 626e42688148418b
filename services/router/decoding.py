"""An answer's attempts on decode workers. Each takes up from the prompt and the tokens so far."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from baton.engine.request import Reuse
from baton.media import Media
from baton.protos.decode_pb2 import Note, Source, Submit
from baton.services.router.failover import Errand, Failover
from baton.services.router.fleet.decode import DecodeLink
from baton.services.router.fleet.replicas import Replicas
from baton.services.router.fleet.served import Served
from baton.services.router.hidden import HiddenStates
from baton.services.router.placement.board import Booking, Want
from baton.services.router.routed import RoutedExperts
from baton.services.router.speculation import Tally
from baton.services.router.timings import Timeline

ATTEMPTS = itertools.count(1)


class Receiver(Protocol):
    rid: str
    reuse: Reuse
    timeline: Timeline
    drafts: Tally | None
    hidden: HiddenStates | None
    routed: RoutedExperts | None
    seed: int
    replica: int | None
    weight_version: str

    def on_step(self, tokens: list[int], note: Note | None) -> None: ...
    def fail(self, message: str, status: int | None) -> None: ...


@dataclass(frozen=True)
class Decoders:
    """What all answers share."""

    failover: Failover[DecodeLink]
    place: Callable[[Want], tuple[DecodeLink, list[Source], Booking]]
    page_hashes: Callable[[Sequence[int], str, Sequence[bytes], Sequence[Media], str], list[bytes]]
    served: Served
    replicas: Replicas


@dataclass(frozen=True)
class Task:
    """What the answers to one prompt share."""

    template: Submit
    want: Want
    # For hashing. Their tensors are in the template.
    media: tuple[Media, ...] = ()
    replica: int | None = None


class Decoding(Errand[DecodeLink]):
    def __init__(self, decoders: Decoders, task: Task, receiver: Receiver) -> None:
        super().__init__(decoders.failover, receiver.rid, receiver.fail)
        self._decoders, self._task, self._receiver = decoders, task, receiver
        self.has_begun = False
        self._tokens: list[int] = []
        self._scored = 0
        # What earlier attempts reported, if any began.
        self._reuse: Reuse | None = None
        self._attempt = 0
        self._booking: Booking | None = None
        self._is_filling = False

    def send(self, links: list[DecodeLink], earlier: DecodeLink | None) -> DecodeLink:
        submit, want = self._write_submit(), self._task.want
        if self._tokens:
            tokens = [*submit.prompt_ids, *self._tokens]
            hashes = self._decoders.page_hashes(
                tokens[:-1], submit.cache_salt, want.hashes, self._task.media, submit.adapter
            )
            want = want._replace(
                hashes=hashes,
                prompt_tokens=len(tokens),
                new_tokens=want.new_tokens - len(self._tokens),
            )
        replicas, pinned = self._decoders.replicas, self._task.replica
        if self.is_suspect or pinned is not None:
            want = want._replace(among={link.id for link in replicas.narrow(links, pinned)})
        link, sources, self._booking = self._decoders.place(want)
        self._receiver.replica = replicas.of(link)
        if earlier:
            submit.sources.add(address=earlier.address, cached_pages=len(want.hashes))
        if not self.is_suspect:  # It must not take a prefill worker with it.
            submit.sources.extend(sources)
        submit.skip_storage = self._booking.skip_storage
        self._attempt, self._is_filling = submit.attempt, True
        self._reuse = self._receiver.reuse if self.has_begun else None
        if link.info.speculation and not self._receiver.drafts:
            self._receiver.drafts = Tally()
        link.submit(submit, self)
        return link

    def recall(self, link: DecodeLink) -> None:
        assert self._booking
        self._booking.end()
        link.abort(self._attempt)

    def on_step(self, tokens: list[int], note: Note | None) -> None:
        if self._is_filling and self._booking:
            self._booking.filled()
            self._is_filling, self.has_begun = False, True
            self.failover.progressed(self)
        self._tokens += tokens
        if tokens and self.link and (version := self.link.weight_version) is not None:
            self._receiver.weight_version = version
        if note:
            self._scored += len(note.prompt_scores.chosen)
            if note.drafted and self._receiver.drafts:
                self._receiver.drafts.count(note.drafted, note.accepted)
            if note.HasField("reuse"):
                self._receiver.reuse = self._merge(Reuse.of(note.reuse))
            if note.HasField("waits") and self.link and not self._receiver.timeline.worker:
                self._receiver.timeline.worker = self.link.id
                self._receiver.timeline.waits.CopyFrom(note.waits)
        self._receiver.on_step(tokens, note)

    def _write_submit(self) -> Submit:
        submit = Submit(attempt=next(ATTEMPTS), output_ids=self._tokens, alone=self.is_suspect)
        submit.MergeFrom(self._task.template)
        submit.sampling.sampling_seed, submit.rid = self._receiver.seed, self.rid
        if self._scored:
            submit.logprobs.prompt_start += self._scored
        if hidden := self._receiver.hidden:
            submit.hidden_start = hidden.resume(len(self._tokens))
        if routed := self._receiver.routed:
            submit.routes_start = routed.resume(len(self._tokens))
        submit.state_number = self._decoders.served.state.number
        return submit

    def _merge(self, reuse: Reuse) -> Reuse:
        """The pages that a later attempt finds are this answer's own work."""
        if self._reuse is None:
            return reuse
        return replace(self._reuse, preemptions=self._reuse.preemptions + reuse.preemptions)
