"""The experts' load, as a group's first worker reports it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from baton.engine.ranks.exchange import Exchange
from baton.protos.member_pb2 import ExpertLoadResponse


class Load(NamedTuple):
    layer: int
    # By expert, by slot, and twice by share: in all, and lately.
    tokens: np.ndarray
    placement: np.ndarray
    choices: np.ndarray
    lately: np.ndarray


def stage_report(exchange: Exchange | None) -> tuple[int, int, list[Load]]:
    """Its rebalances, the experts that they moved, and the model's own layers."""
    if not exchange:
        return 0, 0, []
    loads = [
        Load(number, layer.tokens, layer.placement, layer.choices, layer.loads())
        for (is_drafter, number), layer in zip(exchange.keys, exchange.layers, strict=True)
        if not is_drafter
    ]
    return exchange.rebalances, exchange.moved, loads


class ExpertLoads(Collector):
    def __init__(self, layers: int, ask_stages: Callable[[], list[Any]]) -> None:
        self._layers, self._ask_stages = layers, ask_stages
        self._latest = self._read()

    def refresh(self) -> None:
        """It waits for other ranks, which a scrape on the event loop must not."""
        self._latest = self._read()

    def response(self) -> ExpertLoadResponse:
        response, loads = ExpertLoadResponse(), {load.layer: load for load in self._read()[2]}
        for load in map(loads.get, range(self._layers)):
            own = response.layers.add()
            own.tokens.extend(load.tokens.tolist() if load else ())
            own.placement.extend(load.placement.tolist() if load else ())
        return response

    def collect(self) -> Iterator[Metric]:
        rebalances, moved, loads = self._latest
        yield CounterMetricFamily("baton:expert_rebalances", "Plans made.", rebalances)
        yield CounterMetricFamily("baton:experts_moved", "Slots that got another.", moved)
        choices = CounterMetricFamily("baton:expert_choices", "In all layers.", labels=["share"])
        for share, count in enumerate(np.sum([load.choices for load in loads], axis=0).tolist()):
            choices.add_metric([str(share)], count)
        yield choices
        mean, most = (sum(float(f(load.lately)) for load in loads) for f in (np.mean, np.max))
        meaning = "The shares' mean load over the busiest one's, lately."
        yield GaugeMetricFamily("sglang:eplb_balancedness", meaning, mean / most if most else 1.0)

    def _read(self) -> tuple[int, int, list[Load]]:
        rebalances, moved, stages = zip(*self._ask_stages(), strict=True)
        return max(rebalances), sum(moved), [Load(*each) for stage in stages for each in stage]
