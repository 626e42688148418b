"""Attention over a shuffled pool, in which every slot that no token may see holds NaN."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.check.cases.rig import Case, Rig, cases, noise, require, require_close, rigs
from baton.config.settings import Settings
from baton.kernels.buffers import Scoring

LONGEST = 1200
# The positions that each seat computes. Few and long ones make it split the keys.
BATCHES = {
    "decode": [range(n - 1, n) for n in (1, 17, 700, 64, 65)],
    "mixed": [range(70), range(899, 900), range(37, 40), range(1100, 1140), range(1)],
    "long": [range(5, 1060), range(300, 301)],
}
OPTIONS = ("window", "soft cap", "sinks", "ALiBi")


@dataclass(frozen=True)
class Problem:
    heads: tuple[int, int, int]  # of queries, of keys and values, and their size
    page_size: int = 16
    options: tuple[str, ...] = ()
    far: bool = False

    def scoring(self, rig: Rig) -> Scoring:
        count, _, dim = self.heads
        return Scoring(
            dim**-0.5,
            soft_cap=1.5 if "soft cap" in self.options else None,
            slopes=rig.put(0.5 ** torch.arange(1.0, count + 1))
            if "ALiBi" in self.options
            else None,
            window=200 if "window" in self.options else None,
            sinks=rig.put(noise(count) * 3) if "sinks" in self.options else None,
        )

    def attend(self, rig: Rig, spans: list[range], unseen: float, signs: bool = True) -> Tensor:
        """Without `signs`, of the values' magnitudes."""
        (heads, kv_heads, dim), pages = self.heads, -(-LONGEST // self.page_size)
        scoring, table = self.scoring(rig), noise(len(spans) * pages).argsort().view(-1, pages)
        pool = torch.full((table.numel(), kv_heads, 2, 2, self.page_size, dim), unseen)
        queries = []
        for seat, span in enumerate(spans):
            seen = torch.arange(max(span.start + 1 - (scoring.window or LONGEST), 0), span.stop)
            kv = noise(LONGEST, kv_heads, 2, dim, seed=seat)[seen]
            kv[:, :, 1] = kv[:, :, 1] if signs else kv[:, :, 1].abs()
            pool[table[seat, seen // self.page_size], :, 1, :, seen % self.page_size] = kv
            queries.append(noise(LONGEST, heads * dim, seed=~seat)[span.start : span.stop] * 2)

        cache = rig.cache(pool, table, self.far)
        seats = [seat for seat, span in enumerate(spans) for _ in span]
        batch = rig.batch(seats, [position for span in spans for position in span])
        out, rows = rig.blank(batch, heads * dim), rig.rows(batch, torch.cat(queries))
        rig.run(batch, rig.ops.attend, out, rows, cache, batch, scoring)
        return out.data


def attention(
    settings: Settings,
    dtype: torch.dtype = torch.bfloat16,
    heads: tuple[int, int, int] = (8, 2, 128),
    page_size: int = 16,
    options: tuple[str, ...] = (),
    batches: tuple[str, ...] = ("decode", "mixed"),
    exact: bool = False,
    far: bool = False,
) -> None:
    rig, reference = rigs(replace(settings, enable_deterministic_inference=exact), dtype)
    problem = Problem(heads, page_size, options, far)
    for spans in (BATCHES[name] for name in batches):
        # Each weight is rounded, and so is each of the two results, by half of eps at most.
        bound = problem.attend(reference, spans, 0.0, signs=False) * 1.5 * torch.finfo(dtype).eps
        expected = problem.attend(reference, spans, 0.0)
        require_close(problem.attend(rig, spans, torch.nan), expected, bound + 1e-5)


def exact_attention_ignores_the_chunks(settings: Settings, options: tuple[str, ...] = ()) -> None:
    rig, _ = rigs(replace(settings, enable_deterministic_inference=True), torch.bfloat16)
    problem = Problem((8, 2, 128), options=options)
    whole = problem.attend(rig, [range(310, 350), range(600, 601)], torch.nan)
    for span in (range(310, 311), range(319, 322), range(327, 350)):
        part = problem.attend(rig, [span], torch.nan)[: len(span)]
        same = torch.equal(part, whole[span.start - 310 : span.stop - 310])
        require(same, f"tokens {span.start} to {span[-1]} get other bits in a chunk of their own")


CASES = [
    *cases(
        attention,
        dtype=[torch.float16],
        heads=[(7, 1, 64), (3, 3, 12), (2, 1, 256)],
        page_size=[5],
        far=[True],
        options=[("window",), OPTIONS[1:]],
    ),
    Case(attention, {"heads": (1, 1, 64), "batches": ("long",)}),
    Case(attention, {"exact": True, "options": OPTIONS}),
    *cases(exact_attention_ignores_the_chunks, options=[OPTIONS]),
]
