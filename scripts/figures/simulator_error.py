"""Sends one trace through a real prefill and decode worker, and through the simulator.

    python scripts/figures/simulator_error.py MODEL

Each worker has one thread. The simulator's costs are measured on the server first.
The trace is 20 chats of 3 turns on a common first block, with more pages than the pools hold.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import requests
from cache_speed import URL, serving

SIZES = ["--max-total-tokens", "12288", "--context-length", "4096", "--page-size", "16"]
SIZES += ["--chunked-prefill-size", "512"]
SECONDS = 150


def bench(folder: Path, *arguments: object) -> dict:
    command = [sys.executable, "-m", "baton", "bench", *arguments, "--output-file", folder / "out"]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return json.loads((folder / "out").read_text())


def load(folder: Path, *flags: object) -> dict:
    [workload] = bench(folder, "serving", "--base-url", URL, *flags)["workloads"].values()
    return next(iter(workload["servers"].values()))


def measure_costs(folder: Path) -> list[object]:
    def latencies(clients: int, requests_each: int, out: int) -> dict:
        sizes = "--random-input-len", 1536, "--random-output-len", out
        counts = "--max-concurrency", clients, "--num-prompts", clients * requests_each
        return load(folder, *sizes, *counts)["latency_ms"]

    alone, together = latencies(1, 9, 32), latencies(4, 1, 400)
    stream_ms = max(together["itl"]["p50"] - alone["itl"]["p50"], 0) / 3
    memory = requests.get(f"{URL}/server_info", timeout=9).json()["internal_states"][0][
        "memory_usage"
    ]
    return [
        *("--prefill-rate", 1536 / alone["ttft"]["p50"] * 1000),
        *("--step-ms", alone["itl"]["p50"] - stream_ms, "--stream-ms", stream_ms),
        *("--kv-kb", memory["kvcache"] * 1e6 / memory["token_capacity"], "--peer-gbs", 3),
    ]


def write_trace(path: Path) -> None:
    rng, lines = random.Random(0), []
    for chat in range(1, 21):
        at = rng.uniform(0, SECONDS - 50)
        for turn in range(1, 4):
            blocks = [0, *range(10 * chat, 10 * chat + turn)]
            sizes = {"input_length": 512 * len(blocks) + 8, "output_length": rng.randint(16, 96)}
            lines.append(json.dumps({"timestamp": at * 1000, "hash_ids": blocks, **sizes}))
            at += rng.uniform(8, 40)
    path.write_text("\n".join(lines))


def main(folder: Path) -> None:
    write_trace(trace := folder / "trace")
    with serving("--threads", "1", *SIZES):
        costs = measure_costs(folder)
        requests.post(f"{URL}/flush_cache?timeout=10", timeout=60).raise_for_status()
        real = load(folder, "--dataset-name", "mooncake", "--dataset-path", trace)
    # All memory is in the pools.
    room = 2 * 12288 / (512 * 61)
    cluster = "--prefill-workers", 1, "--decode-workers", 1, "--memory-room", room, *SIZES
    simulated = bench(folder, "simulate", trace, "--policy", "auto", *cluster, *costs)
    outcome = simulated["policies"]["auto"]
    pairs = {"hit rate": (real["cached_tokens"] / real["prompt_tokens"], outcome["hit_rate"])}
    for name, rank in ("ttft", "mean"), ("ttft", "p90"), ("tpot", "mean"), ("e2e", "mean"):
        pairs[f"{name} {rank}, ms"] = (
            real["latency_ms"][name][rank],
            outcome["latency_ms"][name][rank],
        )
    print(*costs)
    for name, (measured, guessed) in pairs.items():
        print(
            f"{name}: real {measured:.3f}, simulated {guessed:.3f} ({guessed / measured - 1:+.0%})"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
