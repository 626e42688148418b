"""What one placement costs, with its booking, among 1,000 workers and a million indexed pages.

    python scripts/figures/placement_cost.py

Prompts have 12,000 tokens. Every worker holds their first 32 pages, eight share each storage, and
all report loads and paces of their own. Each prompt is placed once, so its pages are not in the
processor's cache.
"""

import random
import statistics
import time

from baton.protos.member_pb2 import Paces, PageFormat, Status, WorkerInfo
from baton.services.router.placement.board import Board, Want, Worker
from baton.services.router.placement.choice import Policy

WORKERS, PAGES, PROMPT_PAGES, SHARED_PAGES = 1000, 1_000_000, 749, 32
rng = random.Random(0)


def pages(count: int) -> list[bytes]:
    return [rng.randbytes(16) for _ in range(count)]


def worker(number: int) -> Worker:
    info = WorkerInfo(
        page_format=PageFormat(page_size=16),
        pool_tokens=400_000,
        max_running_requests=256,
        caches_prefixes=True,
        storage_id=f"host {number // 8}",
    )
    return Worker(str(number), "decode" if number % 2 else "prefill", info)


def measure(board: Board, kind: str, prompts: list[list[bytes]]) -> None:
    spent = []
    for prompt in prompts:
        want = Want([bytes(bytearray(page)) for page in prompt], 12_000, 300)
        began = time.perf_counter()
        board.place(want)
        spent.append((time.perf_counter() - began) * 1000)
    tail = statistics.quantiles(spent, n=100)[-1]
    print(f"{kind}: median {statistics.median(spent):.2f} ms, 99th percentile {tail:.2f} ms")


def main() -> None:
    board, shared = Board(Policy(), True, time.monotonic), pages(SHARED_PAGES)
    board.seat(workers := [worker(number) for number in range(WORKERS)])
    for one in workers:
        board.index.add(one.id, "device", shared)
        usual = {"compute": 6e-5, "host": 1e-5, "storage": 1e-4, "peer": 1e-5, "step": 0.015}
        paces = Paces(**{name: pace * rng.uniform(1, 2) for name, pace in usual.items()})
        board.report(one.id, Status(running=rng.randrange(20), paces=paces))
    own = PROMPT_PAGES - SHARED_PAGES
    held = [shared + pages(own) for _ in range(PAGES // own + 1)]
    for prompt in held:
        for tier in "device", "host", "storage":
            board.index.add(rng.choice(workers).id, tier, prompt)
    measure(board, "New but for the shared pages", [shared + pages(own) for _ in range(1000)])
    measure(board, "Held whole, in all three tiers", held[:1000])


if __name__ == "__main__":
    main()
