"""A request's state inside the scheduler."""

from collections.abc import Callable

from baton.cache.radix import Page
from baton.engine.request import Finish, Output, Outputs, Request, Reuse, Scores

Sink = Callable[[Outputs], None]


class Job:
    def __init__(self, request: Request, key: int, sink: Sink | None) -> None:
        self.request, self.key, self.sink = request, key, sink
        # Confirmed tokens, the hashes of their whole pages, and how many have their KV.
        self.tokens = [*request.prompt, *request.output]
        self.hashes: list[bytes] = []
        self.computed = 0
        self.pages: list[Page] = []
        self.seat: int | None = None
        self.ended = False
        self.arrived = 0.0
        self.admissions = 0
        # While a fill is under way, the page at which it ends.
        self.fill_until: int | None = None
        # A page that another job is making, and that this one waits for.
        self.awaited: bytes | None = None
        self.promised: list[bytes] = []
        self.reuse = self._reported_reuse = Reuse()

        self.stops = request.sampling.stop_token_ids
        self.max_length = len(request.prompt) + request.max_new_tokens
        # How many are computed at most. Nothing follows the last token of an answer.
        self.positions = self.max_length - (request.max_new_tokens > 0)
        # Positions whose logits are still to score the prompt token after them.
        start = request.logprobs.prompt_start if request.logprobs else None
        self.unscored = range(0) if start is None else range(start, len(request.prompt) - 1)

    @property
    def reusable_tokens(self) -> int:
        """Hits and fills end before the first position whose logits are wanted."""
        if self.request.for_peer:
            return len(self.tokens)
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def advance(
        self, token: int | None, scores: Scores | None, prompt_scores: list[Scores]
    ) -> Output | None:
        """Takes in a step's results, once `computed` covers that step."""
        self.unscored = self.unscored[sum(len(part.chosen) for part in prompt_scores) :]
        if token is not None:
            self.tokens.append(token)
        stopped = token in self.stops
        self.ended = stopped or (self.computed == self.positions and not self.request.for_peer)
        if token is None and not prompt_scores and not self.ended:
            return None
        reuse = None if self.reuse is self._reported_reuse else self.reuse
        self._reported_reuse = self.reuse
        tokens = () if token is None else (token,)
        finish: Finish | None = "stop" if stopped else "length" if self.ended else None
        return Output(self.key, tokens, scores, prompt_scores, reuse, finish)
