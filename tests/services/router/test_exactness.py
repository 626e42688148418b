"""Through the real processes, the split server's answers equal the plain one's to the bit."""

import pytest

from tests.rig.models import token_ids
from tests.rig.servers import generate_body

SCORED = {"return_logprob": True, "top_logprobs_num": 2}


def seeded(seed, length, **more):
    return {
        "temperature": 1,
        "sampling_seed": seed,
        "max_new_tokens": length,
        "ignore_eos": True,
    } | more


def essence(answer):
    meta = answer["meta_info"]
    scores = {key: value for key, value in meta.items() if "logprobs" in key}
    return answer["text"], answer["output_ids"], meta["finish_reason"], scores


def test_handed_off_chunked_and_then_cached(split, whole):
    prompt = token_ids(300, seed=10)
    with whole.counting() as plain, split.counting() as grown:
        expected = whole.generate(prompt, seeded(1, 30), **SCORED)
        cold, warm = (split.generate(prompt, seeded(1, 30), **SCORED) for _ in range(2))
        assert essence(cold) == essence(warm) == essence(expected)
        assert grown("baton:kv_received_pages_total", transport="nixl") == 18
        assert grown("baton:prompt_splits_total", engine_type="prefill") == 4
        assert grown("sglang:cached_tokens_total", cache_source="device") == 288
        assert plain("baton:kv_received_pages_total") == plain("baton:prompt_splits_total") == 0
    assert cold["meta_info"]["cached_tokens_details"] is None
    assert warm["meta_info"]["cached_tokens_details"] == {"device": 288, "host": 0, "peer": 0}


def test_preempted_streams_repeat_nothing(split, whole):
    prompts, params = (
        [token_ids(40, seed) for seed in range(20, 26)],
        [seeded(n, 150) for n in range(6)],
    )
    with split.counting() as grown:
        body = generate_body(prompts, **SCORED) | {"sampling_params": params}
        events = split.events("/generate", body)
        preemptions = grown("sglang:num_retracted_requests_total")
    finals = []
    for index, (prompt, sampling) in enumerate(zip(prompts, params, strict=True)):
        own = [event for event in events if event["index"] == index]
        assert [len(event["output_ids"]) for event in own] == list(range(1, 151))
        assert essence(own[-1]) == essence(whole.generate(prompt, sampling, **SCORED))
        finals.append(own[-1]["meta_info"])
    assert preemptions == sum(meta["num_retractions"] for meta in finals) > 0
    assert all(meta["cached_tokens"] == 0 for meta in finals)
    split.assert_unharmed()


def test_each_request_of_a_mixed_batch_equals_its_solo_run(split, whole):
    prompts = [token_ids(length, seed=30) for length in (5, 40, 70, 33)]
    params = [seeded(42, 60), seeded(2, 25, logit_bias={"7": 4}, top_k=9), {"temperature": 0}]
    params.append({"temperature": 1, "max_new_tokens": 60, "ignore_eos": True})
    options = {"return_logprob": [True, True, False, True], "top_logprobs_num": [0, 3, 0, 1]}
    options |= {"logprob_start_len": [-1, 20, -1, -1], "token_ids_logprob": [[1], [], [], [2, 3]]}
    with split.counting() as grown:
        together = split.post(
            "/generate", {"input_ids": prompts, "sampling_params": params} | options
        )
        assert grown("baton:step_requests_total") > 1.3 * grown("baton:steps_total")
    for index in range(3):  # The last has no seed.
        own = {name: values[index] for name, values in options.items()}
        alone = whole.generate(prompts[index], params[index], **own)
        assert essence(together.json()[index]) == essence(alone)


def test_choices_differ_from_each_other_and_repeat(split):
    first, again = (
        [tuple(a["output_ids"]) for a in split.generate([1, 2, 3], seeded(42, 20, n=3))]
        for _ in "12"
    )
    assert first == again and len(set(first)) == 3
    unseeded = [split.generate([1, 2, 3], seeded(None, 20))["output_ids"] for _ in "12"]
    assert unseeded[0] != unseeded[1]


@pytest.mark.parametrize(("length", "pages"), [(1, 0), (16, 0), (17, 1), (32, 1), (33, 2)])
@pytest.mark.parametrize(
    "sampling",
    [{"max_new_tokens": 1}, {"max_new_tokens": 0}, {"logit_bias": {"256": 100}}],
    ids=str,
)
def test_the_first_token_is_no_special_case(split, whole, length, pages, sampling):
    prompt, fields = token_ids(length, seed=40), SCORED | {"cache_salt": f"{length} {sampling}"}
    with split.counting() as grown:
        answer = split.generate(prompt, sampling, **fields)
        assert grown("baton:kv_received_pages_total") == pages
    assert essence(answer) == essence(whole.generate(prompt, sampling, **fields))
    assert len(answer["output_ids"]) == sampling.get("max_new_tokens", 1)


def test_a_tiny_temperature_is_greedy(split):
    params = [{"temperature": t, "max_new_tokens": 20} for t in (0, 1e-30, 1)]
    greedy, tiny, _ = split.post(
        "/generate", {"text": ["abc"] * 3, "sampling_params": params}
    ).json()
    assert greedy["output_ids"] == tiny["output_ids"]
