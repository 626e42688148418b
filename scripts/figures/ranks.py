"""Two ranks with a thread each, beside one worker with two threads. And what each rank holds.

    python scripts/figures/ranks.py MODEL [ROUNDS] [WORKLOAD...]

A rank's memory is its resident set after the race, with its KV and its interpreter.
"""

import contextlib
import subprocess
import sys

import psutil
import requests
from servers import serving

LAYOUTS = {
    "tp2": "--tp-size 2 --threads 1",
    "pp2": "--pp-size 2 --threads 1",
    "alone": "--threads 2",
}


def mapped_weights(pid: int) -> int:
    return sum(m.rss for m in psutil.Process(pid).memory_maps() if m.path.endswith("/matrices"))


def main(model: str, rounds: str = "3", *workloads: str) -> None:
    with contextlib.ExitStack() as stack:
        urls = {
            name: stack.enter_context(
                serving(model, 31000 + 10 * n, "--prefill-workers", "0", *flags.split())
            )
            for n, (name, flags) in enumerate(LAYOUTS.items())
        }
        race = [sys.executable, "-m", "baton", "bench", "serving", "--rounds", rounds, "--preset"]
        race += [*(workloads or ("solo", "batch", "long")), "--base-url"]
        subprocess.run([*race, *(f"{name}={url}" for name, url in urls.items())], check=True)
        for name, url in urls.items():
            (row,) = (r for r in requests.get(f"{url}/workers").json() if r["role"] == "decode")
            for pid in [rank["pid"] for rank in (row.get("group") or {"ranks": [row]})["ranks"]]:
                weights, whole = mapped_weights(pid), psutil.Process(pid).memory_info().rss
                print(f"{name}: {weights / 1e9:.3f} GB of weights, {whole / 1e9:.3f} GB in all")


if __name__ == "__main__":
    main(*sys.argv[1:])
