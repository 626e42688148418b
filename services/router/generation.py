"""One answer on its way: tokens from a decode worker, and their text, to the client."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from baton.engine.request import Reuse
from baton.protos import decode_pb2, generation_pb2, tokenizer_pb2
from baton.services.router.decoding import Decoding
from baton.services.router.failover import Failover
from baton.services.router.fleet.tokenizer import TokenizerLink, Vocabulary
from baton.services.router.hidden import HiddenStates
from baton.services.router.parsing import write_parsing
from baton.services.router.request import Chunk, Finish, Position, Request, Sampling
from baton.services.router.routed import RoutedExperts
from baton.services.router.speculation import Tally
from baton.services.router.timings import Timeline
from baton.services.router.watching import KEYS, Watching
from baton.text import TextStream

# A character has at most four bytes, so at most three tokens of the prompt can be its start.
CONTEXT_TOKENS = 3
NO_TEXT = TextStream((), (), ())


class Observer(Protocol):
    def progressed(self, generation: "Generation", tokens: int) -> None: ...
    def paused(self, generation: "Generation") -> None: ...
    def finished(self, generation: "Generation") -> None: ...


class Generation:
    def __init__(
        self,
        request: Request,
        sampling: Sampling,
        rid: str,
        index: int,
        deliver: Callable[[Chunk], None],
        observer: Observer,
    ) -> None:
        self.request, self.sampling, self.rid = request, sampling, rid
        self._deliver, self._observer = deliver, observer
        self.prompt_ids: list[int] = []
        self.seed = 0
        # Of the worker that has it, or had it last; only under --dp-size.
        self.replica: int | None = None
        # The adapter's digest, and the label of the weights that made the latest token.
        self.adapter = self.weight_version = ""
        self.routed: RoutedExperts | None = None
        self.prompt_scores: list[Position] = []
        self.hidden: HiddenStates | None = None
        self.reuse = Reuse()
        self.drafts: Tally | None = None
        self.vocabulary = Vocabulary.NONE
        # All that is final so far, and the part of it that has not been delivered.
        self.answer = Chunk(index)
        self._undelivered: Chunk | None = None
        self.timeline, self.last_token = Timeline(), 0.0
        self._interval = (sampling.stream_interval or 1) if request.stream else math.inf
        # Until its last token has arrived.
        self._decoding: Decoding | None = None
        self._is_paused = False
        # Text is made here, unless a tokenizer must watch it. A round trip for each step would
        # cost as much as all else that is done for a token.
        self._text = NO_TEXT
        self._watching: Watching | None = None

    @property
    def is_waiting(self) -> bool:
        """Whether no worker has given it a result."""
        return not self._decoding.has_begun if self._decoding else not self.prompt_ids

    @property
    def worker(self) -> str | None:
        """The decode worker that has it, or else the one that gave its first result."""
        link = self._decoding.link if self._decoding else None
        return link.id if link else self.timeline.worker or None

    @property
    def started(self) -> float:
        return self.timeline.started

    @property
    def ended(self) -> float:
        return self.timeline.ended

    @property
    def timings(self) -> dict[str, float]:
        return self.timeline.stages()

    def speculation(self) -> dict[str, Any]:
        return self.drafts.report(len(self.answer.token_ids)) if self.drafts else {}

    def start(
        self,
        prompt_ids: list[int],
        decoding: Decoding,
        vocabulary: Vocabulary,
        watchers: Failover[TokenizerLink],
    ) -> None:
        self.prompt_ids, self.vocabulary, self._decoding = prompt_ids, vocabulary, decoding
        sampling, context = self.sampling, prompt_ids[-CONTEXT_TOKENS:]
        if wanted := self.request.hidden_states:
            self.hidden = HiddenStates(wanted, len(prompt_ids))
        parsing = self.request.parsing
        if parsing and not (parsing.tools or (parsing.reasons and vocabulary.reasoning_format)):
            parsing = None
        if parsing or sampling.stop_strings or sampling.stop_patterns:
            is_constrained = bool(sampling.constraints)
            options = tokenizer_pb2.OpenOutput(
                key=next(KEYS),
                context=context,
                stop=sampling.stop_strings,
                stop_regex=sampling.stop_patterns,
                parsing=write_parsing(parsing, prompt_ids, is_constrained) if parsing else None,
                min_tokens=sampling.min_new_tokens,
                keep_stop=sampling.no_stop_trim,
                skip_special_tokens=sampling.skip_special_tokens,
            )
            self._watching = Watching(watchers, self.rid, self.fail, options, self._settle)
            watchers.start(self._watching)
        else:
            skipped = vocabulary.special_ids if sampling.skip_special_tokens else ()
            self._text = TextStream(vocabulary.pieces, skipped, context)
        self.resume()

    def pause(self) -> bool:
        """Gives up its seat. False if it had none to give."""
        if self._is_paused or not self._decoding:
            return False
        self._is_paused = True
        self._decoding.failover.stop(self._decoding)
        self._observer.paused(self)
        return True

    def resume(self) -> None:
        self._is_paused = False
        if self._decoding:
            self._decoding.failover.start(self._decoding)

    def on_step(self, tokens: list[int], note: decode_pb2.Note | None) -> None:
        chunk = Chunk(self.answer.index, token_ids=tokens)
        if note:
            self._read_note(note, chunk)
        if tokens or chunk.finish:
            self._find_text(chunk)

    def abort(self, message: str) -> None:
        """Ends it after the tokens that have arrived, unless its end is among them."""
        if not self.answer.finish and (self._decoding or not self.prompt_ids):
            self._find_text(Chunk(self.answer.index, finish=Finish("abort", message=message)))

    def fail(self, message: str, status: int | None = 503) -> None:
        """Ends it at once."""
        if not self.answer.finish:
            self._settle(Chunk(self.answer.index, finish=Finish("abort", None, message, status)))

    def _read_note(self, note: decode_pb2.Note, chunk: Chunk) -> None:
        if note.hidden_state and self.hidden:
            self.hidden.rows.append(note.hidden_state)
        if note.routed_experts and self.routed:
            self.routed.data += note.routed_experts
        if logprobs := self.request.logprobs:
            first = (logprobs.prompt_start or 0) + 1 + len(self.prompt_scores)
            scored = self.prompt_ids[first : first + len(note.prompt_scores.chosen)]
            self.prompt_scores += read_scores(note.prompt_scores, scored, logprobs.token_ids)
            chunk.scores = read_scores(note.output_scores, chunk.token_ids, logprobs.token_ids)
        match note.finish.reason:
            case generation_pb2.Finish.STOP:
                chunk.finish = Finish("stop", note.finish.token_id)
            case generation_pb2.Finish.LENGTH:
                chunk.finish = Finish("length")
            case generation_pb2.Finish.ABORT:
                status = None if note.on_request else 400 if note.blames_request else 503
                chunk.finish = Finish("abort", message=note.finish.message, status=status)

    def _find_text(self, chunk: Chunk) -> None:
        tokens = chunk.token_ids
        if chunk.finish:
            self._stop_decoding()
            if chunk.finish.reason == "stop" and not self.sampling.no_stop_trim:
                tokens = tokens[:-1]
        if self._watching:
            self._watching.feed(chunk, tokens)
        else:
            chunk.text = self._text.feed(tokens)
            self._settle(chunk)

    def _settle(self, chunk: Chunk) -> None:
        if chunk.token_ids:
            self._observer.progressed(self, len(chunk.token_ids))
        self.answer.extend(chunk)
        if self.hidden:
            self.hidden.settle(len(self.answer.token_ids))
        if chunk.finish:
            self._stop_decoding()
            if watching := self._watching:
                self._watching = None
                watching.failover.stop(watching)
            self._observer.finished(self)
        if earlier := self._undelivered:
            earlier.extend(chunk)
            chunk, self._undelivered = earlier, None
        if chunk.finish:
            self._deliver(chunk)
            del self._deliver  # Or it and its call would last until the collector finds them.
        elif len(chunk.token_ids) >= self._interval:
            self._deliver(chunk)
        else:
            self._undelivered = chunk

    def _stop_decoding(self) -> None:
        if decoding := self._decoding:
            self._decoding = None
            decoding.failover.stop(decoding)


def read_scores(
    scores: decode_pb2.Scores, tokens: Sequence[int], asked_ids: Sequence[int]
) -> list[Position]:
    top = list(zip(scores.top_ids, scores.top, strict=True))
    width, asked = len(top) // max(len(tokens), 1), iter(scores.asked)
    return [
        Position(chosen, top[n * width : (n + 1) * width], [(t, next(asked)) for t in asked_ids])
        for n, chosen in enumerate(zip(tokens, scores.chosen, strict=True))
    ]
