"""Measures running servers in turn on the same random prompts, and prints their median rates."""

import argparse
import json
import random
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor


def complete(url: str, prompt: list[int], length: int) -> None:
    body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        *_, last = (line for line in response if line.startswith(b"data: {"))
    if json.loads(last[6:]).get("usage", {}).get("completion_tokens") != length:
        raise SystemExit(f"{url} did not give {length} tokens: {last.decode()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+", metavar="URL")
    for name, default in {"clients": 1, "input": 64, "output": 128, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    options = parser.parse_args()

    seconds: dict[str, list[float]] = {url: [] for url in options.urls}
    for _ in range(options.rounds):
        ids = range(1000, 40000)
        prompts = [random.choices(ids, k=options.input) for _ in range(options.clients)]
        for url, times in seconds.items():
            started = time.perf_counter()
            with ThreadPoolExecutor(options.clients) as clients:
                for job in [clients.submit(complete, url, p, options.output) for p in prompts]:
                    job.result()
            times.append(time.perf_counter() - started)
    for url, times in seconds.items():
        rate = options.clients / statistics.median(times)
        print(
            f"{url}  {rate * options.output:.1f} output, {rate * options.input:.1f} prompt tokens/s"
        )


if __name__ == "__main__":
    main()
