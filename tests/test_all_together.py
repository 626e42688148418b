"""Drawn combinations of all features give the answers of a plain run.

That has the same weights and ranks, and nothing else: no stage, batch, chunk, cache, draft,
hand-off or death. tests/engine/ranks ties each layout to one process.
"""

import os
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from tests.rig import models
from tests.rig.adapters import save_adapter
from tests.rig.live import KEY
from tests.rig.ranks import save_kind, stream_while
from tests.rig.servers import Server, generate_body

pytestmark = pytest.mark.slow
SEED, PATTERN = 13, r'\{"name": "[a-z]{3,9}", "numbers": \[[0-9]{2}, [0-9]{2}\]\}'
MOVING = "--enable-eplb --ep-num-redundant-experts 2 --eplb-rebalance-num-iterations 20"
# A model, what decides its rounding, and what must not.
LAYOUTS = [
    ("dense", "--tp 2", ""),
    ("dense", "", "--pp-size 3"),
    ("dense", "--tp 2", "--pp-size 2"),
    ("experts", "--tp 2", "--dp 2"),
    ("experts", "--tp 2 --ep 2", MOVING),
    ("latent", "--tp 2 --ep 2", "--pp-size 2"),
    ("latent", "--tp 2 --dp 2 --enable-dp-attention", MOVING),
    ("latent", "--tp 2 --dp 2 --enable-dp-attention", "--pp-size 2"),
]


class Draw(NamedTuple):
    layout: tuple[str, str, str]
    quantization: str
    speculation: str
    adapters: bool
    grammar: bool
    tiers: bool
    hand_off: bool
    kill: bool


def draws():
    """Each layout with the features that a coin picks, and with the others. Last, all at once."""
    rng = random.Random(SEED)
    for layout in LAYOUTS:
        on = [rng.random() < 0.5 for _ in Draw._fields[1:]]
        for quantized, drafts, *others in (on, [not each for each in on]):
            quantization = rng.choice(["int8", "int4", "fp8"]) if quantized else "none"
            algorithms = ["ngram", "standalone"] + ["self"] * (not quantized)
            yield Draw(layout, quantization, rng.choice(algorithms) if drafts else "none", *others)
    yield Draw(LAYOUTS[-2], "int8", "standalone", *[True] * 5)


def name_of(draw):
    on = [name for name, value in draw._asdict().items() if value is True]
    words = [*draw.layout, draw.quantization, draw.speculation, *on]
    return " ".join(filter(None, words)).replace(MOVING, "eplb").replace("--", "")


def bodies_for(draw):
    """The last is long, and repeats itself so that there is something to draft."""
    bodies, stem = [], models.token_ids(70, 0)
    for n in range(6):
        sampling = {"max_new_tokens": 60, "temperature": n % 2, "sampling_seed": n}
        sampling |= {"regex": PATTERN} if draw.grammar and n < 3 else {"ignore_eos": True}
        fields = {"return_logprob": n % 3 > 0} | (
            {"lora_path": "a"} if draw.adapters and n % 2 else {}
        )
        bodies.append(generate_body(stem + models.token_ids(9 * n, n), sampling, **fields))
    bodies[-1]["sampling_params"] |= {"max_new_tokens": 700, "logit_bias": {"5": 12, "6": 12}}
    return bodies


def gist(answer):
    return answer["output_ids"], answer["meta_info"].get("output_token_logprobs")


def ask(server, body):
    reply = server.post("/generate", body)
    assert reply.status_code == 200, reply.text
    return gist(reply.json())


def test_every_two_features_meet():
    columns = [
        [each not in (False, "none") for each in column] for column in zip(*draws(), strict=True)
    ]
    for n, first in enumerate(columns[1:], 2):
        for second in columns[n:]:
            assert len(set(zip(first, second, strict=True))) == 4


@pytest.mark.parametrize("draw", list(draws()), ids=name_of)
def test_a_combination_answers_as_its_plain_run(draw, tmp_path):
    (kind, rounding, placing), bodies = draw.layout, bodies_for(draw)
    model = save_kind(tmp_path / "model", kind)
    same = f"{rounding} --quantization {draw.quantization}"
    if draw.adapters:
        save_adapter(tmp_path / "a", model)
        same += f" --enable-lora --lora-paths a={tmp_path / 'a'}"
    alone = "--prefill-workers 0 --disable-radix-cache --chunked-prefill-size -1"
    with Server.launch(model, f"{same} {alone}") as server:
        plain = [ask(server, body) for body in bodies]
    if draw.grammar:
        assert re.fullmatch(PATTERN, models.byte_tokenizer().decode(plain[0][0][:-1]))

    flags = f"{same} {placing} --chunked-prefill-size 32 --admin-api-key {KEY}"
    flags += " --handoff always" if draw.hand_off else " --prefill-workers 0"
    if draw.speculation != "none":
        flags += f" --speculative-algorithm {draw.speculation} --disable-adaptive-speculation"
        flags += f" --speculative-draft-model-path {model}" * (draw.speculation == "standalone")
    if draw.tiers:
        flags += (
            " --enable-hierarchical-cache --hicache-storage-backend file --max-total-tokens 4096"
        )
        flags += (
            f" --hicache-storage-dir {tmp_path} --hicache-storage-prefetch-policy wait_complete"
        )
    with Server.launch(model, flags) as server, ThreadPoolExecutor(len(bodies)) as pool:
        server.headers = {"Authorization": f"Bearer {KEY}"}
        assert list(pool.map(ask, [server] * len(bodies), bodies)) == plain
        assert bool(server.metric("baton:accepted_tokens_total")) == (draw.speculation != "none")
        assert bool(server.metric("baton:experts_moved_total")) == (MOVING in placing)
        assert server.metric("baton:kv_received_pages_total") or not draw.hand_off
        assert server.metric("baton:fill_fallbacks_total") == 0
        if draw.tiers:
            server.assert_idle()
            assert server.post("/flush_cache").status_code == 200
            again = server.post("/generate", bodies[1]).json()
            assert gist(again) == plain[1]
            assert again["meta_info"]["cached_tokens_details"]["storage"] >= 64
        if draw.kill:
            victim = next(row for row in server.workers("decode") if row.get("dp_rank", 0) == 0)
            pid = random.Random(name_of(draw)).choice(victim["group"]["ranks"])["pid"]
            body = bodies[-1] | {"routed_dp_rank": 0}
            last = stream_while(server, body, lambda: os.kill(pid, signal.SIGKILL))
            assert gist(last) == plain[-1] and server.metric("baton:failovers_total")
