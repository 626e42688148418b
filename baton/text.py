"""Turns an output's tokens into text as they come. The router and the tokenizer both do it."""

import codecs
from collections.abc import Container, Iterable, Sequence


class TextStream:
    """Holds back only an unfinished character, which may have begun in the `context`."""

    def __init__(
        self, pieces: Sequence[bytes], skipped: Container[int], context: Iterable[int]
    ) -> None:
        self._pieces, self._skipped = pieces, skipped
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self.feed(context)

    def feed(self, tokens: Iterable[int]) -> str:
        data = b""
        for token in tokens:
            # A model's vocabulary may be padded past its tokenizer's.
            if token < len(self._pieces) and token not in self._skipped:
                data += self._pieces[token]
        return self._decode(data)
