"""Runs `baton check`. With --gpu it imports nothing beyond the engine's libraries."""

import gc
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from baton.bench.report import printable
from baton.check.environment import Finding, compute_findings
from baton.config.devices import choose_device, interpreting
from baton.config.errors import StartupError
from baton.config.settings import Settings

# A name, and a function that returns a remark or raises.
Check = tuple[str, Callable[[], str | None]]


def check_environment(settings: Settings) -> int:
    from baton.check.cluster import cluster_findings

    show(compute_findings(settings))
    show(cluster_findings(settings))
    return 0


def check_gpu(settings: Settings, text: str) -> int:
    """A figure that misses its target is marked, but only a failure makes the status 1."""
    device = "cpu" if interpreting() else "cuda"
    try:
        settings = choose_device(replace(settings, device=device, kernel_backend="triton"))  # type: ignore[arg-type]
    except StartupError as error:
        raise StartupError(str(error).replace("--device cuda", "--gpu")) from None
    show(compute_findings(settings))
    checks = [check for check in gpu_checks(settings) if text in check[0]]
    if not checks:
        raise StartupError(f"--only {text}: no check has such a name")
    if interpreting():
        print("\nThis is Triton's interpreter, on tiny sizes: the figures mean nothing.")
    print()
    began, failures = time.monotonic(), sum(not passes(*check) for check in checks)
    print(f"\n{failures} of {len(checks)} failed, in {time.monotonic() - began:.0f} s.")
    return int(failures > 0)


def gpu_checks(settings: Settings) -> list[Check]:
    from baton.check.cases import CASES
    from baton.check.speed import FULL, TRIAL, Benchmark

    benchmark = Benchmark(settings, TRIAL if interpreting() else FULL)
    cases = (case for case in CASES if not (case.large and interpreting()))
    return [*((case.name, partial(case.run, settings)) for case in cases), *benchmark.checks()]


def passes(name: str, run: Callable[[], str | None]) -> bool:
    began, passed = time.monotonic(), True
    try:
        remark = run()
    except Exception as error:  # Whatever torch or Triton raises, the other checks still tell more.
        remark, passed = f"{type(error).__name__}: {error}", False
    gc.collect()
    line = f"{'ok' if passed else 'FAILED':6} {time.monotonic() - began:5.1f} s  {name}"
    print(f"{line}: {remark}" if remark else line, flush=True)
    return passed


def show(findings: Iterable[Finding]) -> None:
    for topic, found in findings:
        print(f"{topic:14}{printable(found)}", flush=True)
