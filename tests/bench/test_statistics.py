import pytest

from baton.bench.load import Answer, Round
from baton.bench.statistics import Comparison, Spread, summarize

QUICK = Answer([0.125, 0.25, 0.625], 0.625, prompt_tokens=10, output_tokens=5)
LATE = Answer([1.0], 1.0, prompt_tokens=10, output_tokens=1)


def test_rates_are_by_round_and_latencies_are_pooled():
    summary = summarize([Round(1, [QUICK], []), Round(2, [LATE], []), Round(5, [QUICK], [])], {})
    assert summary.per_second["output"] == Spread(1, 0.5, 5, [5, 0.5, 1])
    medians = {name: figures["p50"] for name, figures in summary.latency_ms.items()}
    assert medians == {"ttft": 125, "itl": 250, "tpot": 125, "e2e": 625}
    assert summary.latency_ms["ttft"]["p90"] == pytest.approx(825)


@pytest.mark.parametrize(
    ("slo", "good"),
    [({"e2e": 1000}, 2), ({"ttft": 500}, 1), ({"tpot": 100}, 1), ({"ttft": 500, "tpot": 100}, 0)],
)
def test_goodput_counts_answers_within_every_bound(slo, good):
    summary = summarize([Round(4, [QUICK, LATE], ["refused"])], slo)
    assert summary.per_second["goodput"].median == good / 4


def test_the_ratio_is_to_the_best_other_and_a_failure_voids_it():
    def ratio(*rounds):
        summaries = {str(n): summarize([played], {}) for n, played in enumerate(rounds)}
        return Comparison("any", "output", {}, summaries).ratio

    assert ratio(Round(1, [QUICK], []), Round(4, [QUICK], []), Round(2, [QUICK], [])) == 2
    assert ratio(Round(1, [QUICK], []), Round(2, [QUICK], ["refused"])) is None
