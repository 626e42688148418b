"""Turns rounds into rates, percentiles and goodput."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from baton.bench.load import Answer, Round
from baton.bench.shapes import Counted

PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Spread:
    """Of one figure over the rounds."""

    median: float
    low: float
    high: float
    rounds: Sequence[float]

    @classmethod
    def of(cls, figures: Iterable[float]) -> Self:
        rounds = list(figures)
        return cls(float(np.median(rounds)), min(rounds), max(rounds), rounds)


@dataclass(frozen=True)
class Summary:
    completed: int
    failures: Mapping[str, int]
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int
    # Of "requests", "prompt" and "output" tokens, and with an SLO "goodput".
    per_second: Mapping[str, Spread]
    within_slo: int | None
    latency_ms: Mapping[str, Mapping[str, float]]


def latencies(answer: Answer) -> dict[str, list[float]]:
    """An answer's samples in ms. A single token has neither a gap nor a time per output token."""
    first, later_tokens = answer.events[0], answer.output_tokens - 1
    seconds = {
        "ttft": [first],
        "itl": [after - before for before, after in pairwise(answer.events)],
        "tpot": [(answer.seconds - first) / later_tokens] if later_tokens > 0 else [],
        "e2e": [answer.seconds],
    }
    return {name: [1000 * sample for sample in samples] for name, samples in seconds.items()}


def pooled_latencies(rounds: Sequence[Round]) -> dict[str, list[float]]:
    pooled: dict[str, list[float]] = {}
    for answer in (answer for played in rounds for answer in played.answers):
        for name, samples in latencies(answer).items():
            pooled.setdefault(name, []).extend(samples)
    return {name: samples for name, samples in pooled.items() if samples}


def summarize(rounds: Sequence[Round], slo: Mapping[str, float]) -> Summary:
    def meets_slo(answer: Answer) -> bool:
        own = latencies(answer)
        return all(sample <= bound for name, bound in slo.items() for sample in own[name])

    def rate(worth: Callable[[Answer], int]) -> Spread:
        return Spread.of(sum(map(worth, played.answers)) / played.seconds for played in rounds)

    answers = [answer for played in rounds for answer in played.answers]
    cached = [answer.cached_tokens for answer in answers if answer.cached_tokens is not None]
    per_second = {
        "requests": rate(lambda answer: 1),
        "prompt": rate(lambda answer: answer.prompt_tokens),
        "output": rate(lambda answer: answer.output_tokens),
    }
    return Summary(
        completed=len(answers),
        failures=dict(Counter(why for played in rounds for why in played.failures).most_common()),
        prompt_tokens=sum(answer.prompt_tokens for answer in answers),
        cached_tokens=sum(cached) if cached else None,
        output_tokens=sum(answer.output_tokens for answer in answers),
        per_second=per_second | ({"goodput": rate(meets_slo)} if slo else {}),
        within_slo=sum(map(meets_slo, answers)) if slo else None,
        latency_ms={name: describe(ms) for name, ms in pooled_latencies(rounds).items()},
    )


def describe(samples: Sequence[float]) -> dict[str, float]:
    percentiles = {f"p{rank}": float(np.percentile(samples, rank)) for rank in PERCENTILES}
    return percentiles | {"mean": float(np.mean(samples)), "max": max(samples)}


@dataclass(frozen=True)
class Comparison:
    """What each server made of one workload."""

    workload: str
    counted: Counted
    rounds: Mapping[str, Sequence[Round]]
    summaries: Mapping[str, Summary]

    @property
    def failed(self) -> bool:
        return any(summary.failures for summary in self.summaries.values())

    @property
    def ratio(self) -> float | None:
        """The first server's median rate over the best other's, unless a request failed."""
        first, *others = (s.per_second[self.counted].median for s in self.summaries.values())
        return first / max(others) if any(others) and not self.failed else None
