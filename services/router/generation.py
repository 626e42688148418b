"""One answer on its way: tokens from a decode worker, and their text, to the client."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from baton.engine.request import Reuse
from baton.protos import decode_pb2, generation_pb2, tokenizer_pb2
from baton.services.router.admission import Admitted
from baton.services.router.fleet.decode import DecodeLink
from baton.services.router.fleet.tokenizer import TokenizerLink
from baton.services.router.placement.board import Booking
from baton.services.router.request import Chunk, Finish, Position, Request, Sampling
from baton.text import TextStream

# A character has at most four bytes, so at most three tokens of the prompt can be its start.
CONTEXT_TOKENS = 3
NO_TEXT = TextStream((), (), ())


class Observer(Protocol):
    def progressed(self, generation: "Generation", tokens: int) -> None: ...
    def finished(self, generation: "Generation") -> None: ...


@dataclass(frozen=True)
class Route:
    decode: DecodeLink
    tokenizer: TokenizerLink | None
    booking: Booking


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
        self.prompt_scores: list[Position] = []
        self.reuse = Reuse()
        # All that is final so far, and the part of it that has not been delivered.
        self.answer = Chunk(index)
        self._undelivered: Chunk | None = None
        self.started = self.last_token = self.ended = 0.0
        self.route: Route | None = None
        self._key = 0
        self._interval = (sampling.stream_interval or 1) if request.stream else math.inf
        # Until its prompt has been computed.
        self._filling: Booking | None = None
        # Text is made here, unless a tokenizer must watch it. A round trip for each step would
        # cost as much as all else that is done for a token.
        self._text = NO_TEXT
        self._watcher: TokenizerLink | None = None
        # Steps whose text the watcher has not sent yet.
        self._untexted: deque[Chunk] = deque()

    def start(self, admitted: Admitted, submit: decode_pb2.Submit, route: Route) -> None:
        self.prompt_ids, self.route, self._key = admitted.prompt_ids, route, submit.attempt
        self._filling = route.booking
        if route.tokenizer:
            self._open_text(route.tokenizer)
        route.decode.submit(submit, self)

    def piece(self, token: int) -> bytes:
        return self.route.tokenizer.piece(token) if self.route and self.route.tokenizer else b""

    def is_special(self, token: int) -> bool:
        return bool(
            self.route and self.route.tokenizer and token in self.route.tokenizer.special_ids
        )

    def on_step(self, tokens: list[int], note: decode_pb2.Note | None) -> None:
        if self._filling:
            self._filling.filled()
            self._filling = None
        chunk = Chunk(self.answer.index, token_ids=tokens)
        if note:
            self._read_note(note, chunk)
        if tokens or chunk.finish:
            self._find_text(chunk)

    def on_text(self, text: str, stop: tokenizer_pb2.StopMatch | None) -> None:
        chunk = self._untexted.popleft()
        chunk.text = text
        if stop:
            del chunk.token_ids[stop.tokens :], chunk.scores[stop.tokens :]
            chunk.finish = Finish("stop", stop.text)
        self._settle(chunk)

    def abort(self, message: str) -> None:
        """Ends it after the tokens that have arrived, unless its end is among them."""
        if self.answer.finish or (self._untexted and self._untexted[-1].finish):
            return
        if self.route:
            self.route.decode.abort(self._key)
        self._find_text(Chunk(self.answer.index, finish=Finish("abort", message=message)))

    def fail(self, message: str, status: int | None = 503) -> None:
        """Ends it at once."""
        if not self.answer.finish:
            self._settle(Chunk(self.answer.index, finish=Finish("abort", None, message, status)))

    def _open_text(self, tokenizer: TokenizerLink) -> None:
        sampling, context = self.sampling, self.prompt_ids[-CONTEXT_TOKENS:]
        if not sampling.stop_strings:
            skipped = tokenizer.special_ids if sampling.skip_special_tokens else ()
            self._text = TextStream(tokenizer.pieces, skipped, context)
            return
        options = tokenizer_pb2.OpenOutput(
            key=self._key,
            context=context,
            stop=sampling.stop_strings,
            min_tokens=sampling.min_new_tokens,
            keep_stop=sampling.no_stop_trim,
            skip_special_tokens=sampling.skip_special_tokens,
        )
        self._watcher = tokenizer
        tokenizer.open_output(options, self)

    def _read_note(self, note: decode_pb2.Note, chunk: Chunk) -> None:
        if logprobs := self.request.logprobs:
            first = (logprobs.prompt_start or 0) + 1 + len(self.prompt_scores)
            scored = self.prompt_ids[first : first + len(note.prompt_scores.chosen)]
            self.prompt_scores += read_scores(note.prompt_scores, scored, logprobs.token_ids)
            chunk.scores = read_scores(note.output_scores, chunk.token_ids, logprobs.token_ids)
        if note.HasField("reuse"):
            self.reuse = Reuse.of(note.reuse)
        match note.finish.reason:
            case generation_pb2.Finish.STOP:
                chunk.finish = Finish("stop", note.finish.token_id)
            case generation_pb2.Finish.LENGTH:
                chunk.finish = Finish("length")
            case generation_pb2.Finish.ABORT:
                chunk.finish = Finish("abort", message=note.finish.message, status=503)

    def _find_text(self, chunk: Chunk) -> None:
        trimmed = chunk.finish and chunk.finish.reason == "stop" and not self.sampling.no_stop_trim
        tokens = chunk.token_ids[:-1] if trimmed else chunk.token_ids
        if self._watcher:
            self._untexted.append(chunk)
            self._watcher.feed(self._key, tokens, last=chunk.finish is not None)
        else:
            chunk.text = self._text.feed(tokens)
            self._settle(chunk)

    def _settle(self, chunk: Chunk) -> None:
        if chunk.token_ids:
            self._observer.progressed(self, len(chunk.token_ids))
        self.answer.extend(chunk)
        if chunk.finish:
            self._let_go()
            self._observer.finished(self)
        if earlier := self._undelivered:
            earlier.extend(chunk)
            chunk, self._undelivered = earlier, None
        if chunk.finish or len(chunk.token_ids) >= self._interval:
            self._deliver(chunk)
        else:
            self._undelivered = chunk

    def _let_go(self) -> None:
        if self.route:
            self.route.booking.end()
            self.route.decode.abort(self._key)
        if self._watcher:
            self._watcher.close_output(self._key)


def read_scores(
    scores: decode_pb2.Scores, tokens: Sequence[int], asked_ids: Sequence[int]
) -> list[Position]:
    top = list(zip(scores.top_ids, scores.top, strict=True))
    width, asked = len(top) // max(len(tokens), 1), iter(scores.asked)
    return [
        Position(chosen, top[n * width : (n + 1) * width], [(t, next(asked)) for t in asked_ids])
        for n, chosen in enumerate(zip(tokens, scores.chosen, strict=True))
    ]
