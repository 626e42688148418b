"""`baton bench serving`: servers take turns on the same requests."""

import asyncio
import secrets
from argparse import Namespace
from collections.abc import Callable, Sequence

import aiohttp
import numpy as np

from baton.bench import report
from baton.bench.client import Server, first_model, open_session
from baton.bench.datasets import read_exchanges, read_trace, replayed
from baton.bench.load import RequestFailed, Round, play
from baton.bench.shapes import chosen_shapes
from baton.bench.statistics import Comparison, summarize
from baton.bench.workloads import Turn, Workload, paced, sampled, synthetic
from baton.config.errors import StartupError
from baton.config.settings import Settings

# Flags that change no figure, or are secret. The rest are recorded.
UNRECORDED = ("command", "mode", "api_key", "base_url", "output_file", "plot")


def serving(flags: Namespace) -> int:
    if len(dict(flags.base_url)) < len(flags.base_url):
        raise StartupError("--base-url: two servers have one name; give each as NAME=URL")
    report.check_writable(flags.output_file)
    plots = flags.plot and report.load_plots(flags.plot)
    if flags.seed is None:
        flags.seed = secrets.randbits(48)
    servers, comparisons = asyncio.run(compare_all(flags, chosen_workloads(flags)))

    recorded = {name: value for name, value in vars(flags).items() if name not in UNRECORDED}
    recorded["dataset_path"] = flags.dataset_path and str(flags.dataset_path)
    recorded["request_rate"] = flags.request_rate if flags.request_rate < np.inf else None
    results = {
        "flags": recorded,
        "servers": {server.name: {"url": server.url, "model": server.model} for server in servers},
        "workloads": {
            c.workload: {"counted": c.counted, "ratio": c.ratio, "servers": c.summaries}
            for c in comparisons
        },
    }
    report.write_json(flags.output_file, "serving", results)
    if plots:
        plots.save_plot(flags.plot, comparisons)
    return int(any(comparison.failed for comparison in comparisons))


def chosen_workloads(flags: Namespace) -> list[Workload]:
    rng, ids, name = (
        np.random.default_rng(flags.seed),
        range(*flags.token_range),
        flags.dataset_name,
    )
    if not ids:
        raise StartupError("--token-range: LOW must be below HIGH")
    if name not in ("sharegpt", "mooncake"):
        return [
            Workload(
                its_name,
                paced(synthetic(shape, rng, ids), flags.request_rate, rng),
                shape.concurrency,
                shape.counted,
            )
            for its_name, shape in chosen_shapes(flags).items()
        ]
    if flags.dataset_path is None:
        raise StartupError(f"--dataset-name {name} needs --dataset-path")
    if name == "mooncake":
        trace = read_trace(flags.dataset_path)[: flags.num_prompts]
        rounds = replayed(trace, flags.mooncake_speedup, rng, ids)
    else:
        lengths = output_lengths(flags)
        rounds = sampled(read_exchanges(flags.dataset_path), flags.num_prompts, lengths, rng)
    return [Workload(name, paced(rounds, flags.request_rate, rng), flags.max_concurrency)]


def output_lengths(flags: Namespace) -> Callable[[str, str], int | None]:
    """From a ShareGPT question and answer to the tokens to ask for, or None if they do not fit."""
    fixed, context = flags.sharegpt_output_len, flags.sharegpt_context_len
    if fixed and not context:
        return lambda question, answer: fixed
    if not flags.tokenizer:
        without = "" if context else ", or --sharegpt-output-len"
        raise StartupError(f"counting the tokens of a conversation needs --tokenizer{without}")
    from baton.services.tokenizer.loading import load_tokenizer

    tokenizer = load_tokenizer(Settings(model_path=flags.tokenizer))

    def length(question: str, answer: str) -> int | None:
        tokens: int = fixed or len(tokenizer.encode(answer, add_special_tokens=False))
        return None if context and len(tokenizer.encode(question)) + tokens > context else tokens

    return length


async def compare_all(
    flags: Namespace, workloads: Sequence[Workload]
) -> tuple[list[Server], list[Comparison]]:
    async with open_session(flags.api_key, flags.request_timeout) as http:
        servers = [await connect(http, name, url, flags) for name, url in flags.base_url]
        comparisons = []
        for workload in workloads:
            comparisons.append(await compare(servers, workload, flags))
            report.print_comparison(comparisons[-1])
    return servers, comparisons


async def connect(http: aiohttp.ClientSession, name: str, url: str, flags: Namespace) -> Server:
    # Too short to leave anything in a prefix cache that a measured prompt could use.
    prompt = "Hello" if flags.dataset_name == "sharegpt" else np.full(4, flags.token_range[1] - 1)
    try:
        model = flags.model or await first_model(http, url)
        server = Server(http, name, url, model, not flags.disable_ignore_eos)
        for _ in range(flags.warmup_requests):
            await server.complete(Turn(prompt, 8))
    except RequestFailed as failure:
        about_ids = any(word in str(failure) for word in ("token id", "vocab"))
        hint = " (see --token-range)" if about_ids else ""
        raise StartupError(report.printable(f"cannot use {url}: {failure}{hint}")) from None
    return server


async def compare(servers: Sequence[Server], workload: Workload, flags: Namespace) -> Comparison:
    rounds: dict[str, list[Round]] = {server.name: [] for server in servers}
    for number in range(1, flags.rounds + 1):
        chats = next(workload.rounds)
        for server in servers:
            await asyncio.sleep(flags.pause if len(servers) > 1 else 0)
            label = f"{workload.name}, round {number} of {flags.rounds}: {server.name}"
            with report.progress(label, sum(len(chat.turns) for chat in chats)) as advance:
                played = await play(chats, workload.concurrency, server.complete, advance)
            rounds[server.name].append(played)
    slo = dict(flags.goodput or ())
    summaries = {name: summarize(its_rounds, slo) for name, its_rounds in rounds.items()}
    return Comparison(workload.name, workload.counted, rounds, summaries)
