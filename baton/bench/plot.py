"""Draws servers' rates and the distributions of their latencies, and the simulator's figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from baton.bench.report import LATENCIES, RATES, figure, printable, writing
from baton.bench.statistics import Comparison, pooled_latencies

DRAWN = ("ttft", "itl", "e2e")


def save_plot(path: Path, comparisons: Sequence[Comparison]) -> None:
    # A server's name may have dollar signs.
    with rc_context({"text.parse_math": False}), writing(path):
        page = Figure(figsize=(14, 3 * len(comparisons)), layout="constrained")
        grid = page.subplots(len(comparisons), 1 + len(DRAWN), squeeze=False)
        for comparison, (bars, *curves) in zip(comparisons, grid, strict=True):
            draw_rates(bars, comparison)
            draw_latencies(curves, comparison)
        page.savefig(path)


def save_bars(path: Path, title: str, charts: Mapping[str, Mapping[str, float]]) -> None:
    with rc_context({"text.parse_math": False}), writing(path):
        page = Figure(figsize=(14, 3), layout="constrained")
        page.suptitle(printable(title))
        for axes, (unit, bars) in zip(page.subplots(1, len(charts)), charts.items(), strict=True):
            labels = [f"{name}\n{figure(value)}" for name, value in bars.items()]
            axes.barh(labels, list(bars.values()), color=[f"C{n}" for n in range(len(bars))])
            axes.invert_yaxis()
            axes.set(xlabel=unit)
        page.savefig(path)


def draw_rates(axes: Axes, comparison: Comparison) -> None:
    """The bars are also the legend of their row."""
    labels = []
    for index, (name, summary) in enumerate(comparison.summaries.items()):
        rate, failed = summary.per_second[comparison.counted], sum(summary.failures.values())
        extent = [[rate.median - rate.low], [rate.high - rate.median]]
        axes.barh(index, rate.median, xerr=extent, color=f"C{index}")
        note = f", {failed} failed" if failed else ""
        labels.append(f"{printable(name)}\n{figure(rate.median)}{note}")
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.set(title=comparison.workload, xlabel=RATES[comparison.counted])


def draw_latencies(row: Sequence[Axes], comparison: Comparison) -> None:
    ranks = np.linspace(0, 100, 501)
    by_server = list(map(pooled_latencies, comparison.rounds.values()))
    for axes, name in zip(row, DRAWN, strict=True):
        for index, samples in enumerate(by_server):
            if name in samples:
                axes.plot(np.percentile(samples[name], ranks), ranks, color=f"C{index}")
        axes.set(xlabel=f"{LATENCIES[name]}, ms", ylabel="Percentile", xlim=(0, None))
        axes.grid(alpha=0.3)
        axes.set_visible(bool(axes.lines))
