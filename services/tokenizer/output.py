"""Turns one running output into text that never has to be taken back."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.protos.tokenizer_pb2 import OpenOutput
from baton.text import TextStream


@dataclass(frozen=True)
class Stop:
    text: str
    # Of the tokens just fed, those up to the one that completed it.
    tokens: int


class OutputText:
    def __init__(self, options: OpenOutput, pieces: Sequence[bytes], special: set[int]) -> None:
        skipped = special if options.skip_special_tokens else ()
        self._stream = TextStream(pieces, skipped, options.context)
        self._stops, self._keep_stop = list(options.stop), options.keep_stop
        self._longest_stop = max(map(len, self._stops), default=0)
        self._protected_tokens = options.min_tokens
        # Text that may yet become a stop string.
        self._held = ""

    def feed(self, tokens: Sequence[int], last: bool) -> tuple[str, Stop | None]:
        """A character that is still unfinished after the last token is left out."""
        text = self._held
        for count, token in enumerate(tokens, 1):
            searched = len(text)
            text += self._stream.feed([token])
            self._protected_tokens -= 1
            if self._protected_tokens < 0 and (found := self._first_stop(text, searched)):
                end, start = found
                return text[: end if self._keep_stop else start], Stop(text[start:end], count)
        sure = len(text) if last else self._sure_length(text)
        self._held = text[sure:]
        return text[:sure], None

    def _first_stop(self, text: str, searched: int) -> tuple[int, int] | None:
        """The end and start of the stop string that is completed first, after `searched`."""
        starts = ((text.find(stop, max(0, searched - len(stop) + 1)), stop) for stop in self._stops)
        return min(((at + len(stop), at) for at, stop in starts if at >= 0), default=None)

    def _sure_length(self, text: str) -> int:
        for at in range(max(len(text) - self._longest_stop, 0), len(text)):
            rest = text[at:]
            if any(stop.startswith(rest) for stop in self._stops):
                return at
        return len(text)
