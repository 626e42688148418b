"""The text of an answer with stop strings, which a tokenizer makes. Any can take it up."""

import itertools
from collections import deque
from collections.abc import Callable

from baton.protos.tokenizer_pb2 import OpenOutput, StopMatch
from baton.services.router.failover import Errand, Fail, Failover
from baton.services.router.fleet.tokenizer import TokenizerLink, least_busy
from baton.services.router.request import Chunk, Finish

KEYS = itertools.count(1)


class Watching(Errand[TokenizerLink]):
    def __init__(
        self,
        failover: Failover[TokenizerLink],
        rid: str,
        fail: Fail,
        options: OpenOutput,
        settle: Callable[[Chunk], None],
    ) -> None:
        super().__init__(failover, rid, fail)
        self._options, self._key, self._settle = options, options.key, settle
        # Tokens whose text has come, and steps with the tokens whose text has not.
        self._texted: list[int] = []
        self._untexted: deque[tuple[Chunk, list[int]]] = deque()
        self._is_replaying = False

    def feed(self, chunk: Chunk, tokens: list[int]) -> None:
        self._untexted.append((chunk, tokens))
        if self.link:
            self.link.feed(self._key, tokens, last=chunk.finish is not None)

    def send(self, links: list[TokenizerLink], earlier: TokenizerLink | None) -> TokenizerLink:
        link = least_busy(links)
        link.open_output(self._options, self)
        link.feed(self._key, self._texted, last=False)
        self._is_replaying = True
        for chunk, tokens in self._untexted:
            link.feed(self._key, tokens, last=chunk.finish is not None)
        return link

    def recall(self, link: TokenizerLink) -> None:
        link.close_output(self._key)

    def on_text(self, text: str, stop: StopMatch | None) -> None:
        if self._is_replaying:  # That text has been sent, and the same end of it is held again.
            self._is_replaying = False
            if not self._untexted:
                self.failover.progressed(self)
            return
        if self.deaths:
            self.failover.progressed(self)
        chunk, tokens = self._untexted.popleft()
        self._texted += tokens
        chunk.text = text
        if stop:
            del chunk.token_ids[stop.tokens :], chunk.scores[stop.tokens :]
            chunk.finish = Finish("stop", stop.text)
        self._settle(chunk)
