"""Shows progress and tables, and writes JSON."""

import contextlib
import importlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from baton import __version__
from baton.bench.statistics import PERCENTILES, Comparison, Spread, Summary
from baton.config.errors import StartupError

# Raise it when a key of the JSON goes or changes its meaning.
FORMAT_VERSION = 1

RATES = {
    "output": "Output tokens/s",
    "prompt": "Prompt tokens/s",
    "requests": "Requests/s",
    "goodput": "Goodput, requests/s",
}
LATENCIES = {"ttft": "TTFT", "itl": "Inter-token", "tpot": "TPOT", "e2e": "End to end"}
MOST_REASONS = 5


def printable(text: str) -> str:
    """What a server says must not steer the terminal."""
    return "".join(c if c.isprintable() else "?" for c in text)


def figure(value: float) -> str:
    return f"{value:.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"


def with_range(spread: Spread) -> str:
    extent = f" ({figure(spread.low)}-{figure(spread.high)})" if len(spread.rounds) > 1 else ""
    return figure(spread.median) + extent


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, else one line. It redraws rarely, as it shares the measured cores."""
    console = Console(stderr=True)
    if not console.is_terminal:
        print(printable(label), file=sys.stderr)
        yield lambda: None
        return
    text = TextColumn("{task.description}", markup=False)
    columns = text, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, refresh_per_second=1) as bar:
        task = bar.add_task(printable(label), total=total)
        yield lambda: bar.advance(task)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    first, *others = (Text(printable(name)) for name in header)
    columns = (Column(name, justify="right", overflow="fold") for name in others)
    table = Table(Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


def cells(summary: Summary) -> dict[str, str]:
    rates = summary.per_second
    shown = {label: with_range(rates[name]) for name, label in RATES.items() if name in rates}
    for name, percentiles in summary.latency_ms.items():
        label = f"{LATENCIES[name]}, ms, " + "/".join(f"p{rank}" for rank in PERCENTILES)
        shown[label] = " / ".join(figure(percentiles[f"p{rank}"]) for rank in PERCENTILES)
    if summary.cached_tokens is not None and summary.prompt_tokens:
        shown["Prompt tokens cached"] = f"{summary.cached_tokens / summary.prompt_tokens:.0%}"
    if summary.within_slo is not None:
        shown["Within the SLO"] = str(summary.within_slo)
    failed = sum(summary.failures.values())
    return shown | {"Completed": str(summary.completed), "Failed": str(failed)}


def print_comparison(comparison: Comparison) -> None:
    names, columns = list(comparison.summaries), list(map(cells, comparison.summaries.values()))
    fullest_first = sorted(columns, key=len, reverse=True)
    labels = dict.fromkeys(label for column in fullest_first for label in column)
    rows = ([label, *(column.get(label, "-") for column in columns)] for label in labels)
    print_table([comparison.workload, *names], rows)
    lines = []
    if (ratio := comparison.ratio) is not None:
        rate = f"{comparison.counted} tokens/s"
        lines.append(f"{comparison.workload}: {names[0]} has {ratio:.2f}x the best other's {rate}")
    for name, summary in comparison.summaries.items():
        reasons = list(summary.failures.items())
        lines += [f"{name}: {count} failed: {why}" for why, count in reasons[:MOST_REASONS]]
        if rest := sum(count for _, count in reasons[MOST_REASONS:]):
            lines.append(f"{name}: {rest} failed for other reasons, which --output-file lists")
    for line in lines:
        print(printable(line), flush=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None


def check_writable(path: Path | None) -> None:
    """Leaves an earlier result as it is, and no empty file."""
    if path is None:
        return
    with writing(path):
        is_new = not path.exists()
        path.open("a").close()
        if is_new:
            path.resolve().unlink()


def load_plots(path: Path) -> ModuleType:
    """Before a run, so that none is lost for want of its plot."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise StartupError(f"--plot {path}: the name must end in .png, .svg or .pdf")
    check_writable(path)
    try:
        return importlib.import_module("baton.bench.plot")
    except ImportError as error:
        raise StartupError(f"--plot needs matplotlib ({error}): pip install matplotlib") from None


def write_json(path: Path | None, command: str, results: Mapping[str, Any]) -> None:
    if path is None:
        return
    head = {"format_version": FORMAT_VERSION, "baton_version": __version__, "command": command}
    with writing(path):
        path.write_text(json.dumps({**head, **results}, indent=2, default=vars) + "\n")
