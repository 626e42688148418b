"""In bfloat16 a seeded answer is the same, to the bit, however it came to be computed."""

from dataclasses import replace

import pytest

from baton.cache.layout import Group
from baton.engine import part
from baton.engine.request import Logprobs, Request, Sampling
from tests.rig import models
from tests.rig.engines import run

SAMPLINGS = [
    Sampling(),
    Sampling(temperature=1.0, seed=1),
    Sampling(temperature=0.8, top_k=20, top_p=0.9, seed=2, repetition_penalty=1.3),
    Sampling(temperature=1.5, min_p=0.05, seed=3, frequency_penalty=0.5, presence_penalty=0.5),
    Sampling(temperature=1.0, seed=4, logit_bias={9: 6.0}, stop_token_ids={9}, min_new_tokens=12),
    Sampling(temperature=1.0, seed=5),
]
LOGPROBS = [Logprobs(), Logprobs(top=5), Logprobs(2, (3, 4), 40), Logprobs(), Logprobs(1), None]
REQUESTS = [
    Request(models.token_ids(length, seed), new, sampling, logprobs=logprobs)
    for seed, (length, new, sampling, logprobs) in enumerate(
        zip([1, 33, 150, 64, 17, 100], [70, 60, 50, 80, 40, 90], SAMPLINGS, LOGPROBS, strict=True)
    )
]
PLAIN = {"chunked_prefill_size": -1, "disable_radix_cache": True}


@pytest.fixture(scope="module", params=["tiny", pytest.param("real", marks=pytest.mark.slow)])
def compute(request, tiny):
    model = tiny if request.param == "tiny" else models.from_hub(models.SMOL)
    return lambda *rounds, **flags: run(model, *rounds, dtype="bfloat16", **flags)


@pytest.fixture(scope="module")
def alone(compute):
    answers, counts = compute(*([request] for request in REQUESTS), **PLAIN)
    assert counts.batched_jobs == counts.steps
    assert counts.split_prompts == counts.hit_tokens == counts.preemptions == 0
    assert len(answers[2].prompt_scores) == 109 and len(answers[4].tokens) > 12
    return answers


def test_batched_equals_alone(compute, alone):
    answers, counts = compute(REQUESTS, **PLAIN)
    assert answers == alone
    assert counts.batched_jobs > 3 * counts.steps


@pytest.mark.parametrize("size", [7, 64])
def test_chunked_equals_whole(compute, alone, size):
    answers, counts = compute(REQUESTS, chunked_prefill_size=size)
    assert answers == alone
    assert counts.split_prompts >= 150 // size


def test_cached_equals_cold(compute, alone):
    answers, _ = compute(REQUESTS, REQUESTS)
    assert answers == alone + alone
    # Whole pages, before the last prompt token and before the first position that is scored.
    assert [a.reuse.device_tokens for a in answers] == [0] * 6 + [0, 32, 32, 48, 16, 96]


def test_preempted_equals_undisturbed(compute, alone):
    answers, counts = compute(REQUESTS, max_total_tokens=256, chunked_prefill_size=32)
    assert answers == alone
    assert counts.preemptions == sum(answer.reuse.preemptions for answer in answers) > 0
    assert all(answer.reuse.device_tokens == 0 for answer in answers)


@pytest.mark.parametrize("flags", [{"threads": 1}, {"threads": 3}, {"page_size": 1}], ids=str)
def test_threads_and_page_size_change_nothing(compute, alone, flags):
    assert compute(REQUESTS, **flags)[0] == alone


def test_layers_in_two_groups_equal_one(compute, alone, monkeypatch):
    def halves(spec, page_size):
        layout = one_group(spec, page_size)
        layers, kind = layout.groups[0]
        made.append(replace(layout, groups=(Group(layers[1::2], kind), Group(layers[::2], kind))))
        return made[-1]

    one_group, made = part.pool_layout, []
    monkeypatch.setattr(part, "pool_layout", halves)
    assert compute(REQUESTS, REQUESTS)[0] == alone + alone
    assert made


def test_a_request_resumed_from_its_output_goes_on_the_same(compute, alone):
    resumed = [replace(r, output=a.tokens[:9]) for r, a in zip(REQUESTS, alone, strict=True)]
    for answer, whole in zip(compute(resumed)[0], alone, strict=True):
        assert (answer.tokens, answer.scores) == (whole.tokens[9:], whole.scores[9:])


def test_a_prefix_shared_by_requests_that_arrive_together_is_computed_once(compute):
    requests = [Request(models.token_ids(160, 0) + models.token_ids(10, n), 1) for n in range(1, 9)]
    answers, counts = compute(requests, chunked_prefill_size=64)
    assert counts.computed_tokens == 160 + 8 * 10
    assert answers == compute(requests, **PLAIN)[0]


def test_a_salt_and_an_answers_own_pages_decide_what_is_reused(compute):
    first = Request(models.token_ids(20, 0), 30)
    [answer], _ = compute([first])
    turn = Request([*first.prompt, *answer.tokens, 1], 1)
    answers, _ = compute([first], [replace(turn, cache_salt="other")], [turn])
    assert [answer.reuse.device_tokens for answer in answers] == [0, 0, 48]
