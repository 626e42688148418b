"""The first token after a 2,048-token prefix: computed, and fetched from each place.

    python scripts/figures/cache_speed.py MODEL FOLDER

Each round has a new prefix, and times it cold and then fetched, through all four services. Stored
pages go to FOLDER, and are dropped from the system's file cache before they are read. Linux only.
"""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import requests

URL, PREFIX, ROUNDS = "http://127.0.0.1:30500", 2048, 7


@contextlib.contextmanager
def serving(*flags: str) -> Iterator[None]:
    command = [sys.executable, "-m", "baton", "serve", sys.argv[1], "--port", "30500", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            if not any(line.startswith("curl") for line in launcher.stdout):
                sys.exit("the server did not start")
            yield
        finally:
            launcher.terminate()


def first_token(prefix: list[int]) -> tuple[float, dict]:
    body = {"input_ids": [*prefix, 1], "sampling_params": {"max_new_tokens": 1}}
    began = time.perf_counter()
    meta = requests.post(f"{URL}/generate", json=body, timeout=600).json()["meta_info"]
    return time.perf_counter() - began, meta["cached_tokens_details"]


def new_prefix() -> list[int]:
    return random.choices(range(256), k=PREFIX)


def measure(origin: str, displace: Callable[[], object]) -> None:
    rounds = []
    for _ in range(ROUNDS):
        cold, _ = first_token(prefix := new_prefix())
        displace()
        time.sleep(0.5)
        fetched, details = first_token(prefix)
        assert details[origin] == PREFIX, details
        rounds.append((cold * 1000, fetched * 1000, cold / fetched))
    cold, fetched, ratio = map(statistics.median, zip(*rounds, strict=True))
    worst = min(ratio for *_, ratio in rounds)
    print(f"{origin}: {fetched:.0f} ms, cold {cold:.0f} ms: {ratio:.1f}x (worst {worst:.1f}x)")


def leave_only_the_disk() -> None:
    requests.post(f"{URL}/flush_cache?timeout=10", timeout=60).raise_for_status()
    os.sync()
    for path in Path(sys.argv[2]).rglob("*.kv"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    with serving("--decode-workers", "2", "--load-balance-method", "round_robin"):
        measure("peer", lambda: None)
    tiers = "--enable-hierarchical-cache", "--max-total-tokens", "4096", "--hicache-ratio", "2"
    with serving(*tiers):
        measure("host", lambda: [first_token(new_prefix()) for _ in range(2)])
    for backend in "file", "nixl":
        print(f"With the {backend} back end:")
        with serving(
            *tiers, "--hicache-storage-backend", backend, "--hicache-storage-dir", sys.argv[2]
        ):
            measure("storage", leave_only_the_disk)
