"""Models that four ranks can divide, and what their answers are compared by."""

import json

import numpy as np

from baton.engine.request import Logprobs, Request, Sampling
from tests.rig import families, models

# With fewer KV heads than four ranks, and a vocabulary that no number of ranks divides.
DIVISIBLE = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 64}
DIVISIBLE |= {"num_hidden_layers": 3, "vocab_size": 301}
KINDS = {
    "dense": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "experts": ("qwen2_moe", families.NATIVE["qwen2-moe"][1] | {"num_experts": 8}),
    "latent": ("deepseek_v3", families.NATIVE["deepseek-v3"][1] | {"num_key_value_heads": 4}),
}


def save_kind(folder, kind, **changes):
    model_type, own = KINDS[kind]
    return models.save_random(folder, model_type, **DIVISIBLE | own | changes)


def scored(length, seed, new=8, prompt_start=None, **fields):
    logprobs = Logprobs(top=3, token_ids=(0, 150, 299), prompt_start=prompt_start)
    sampling = Sampling(temperature=seed % 2 * 0.8, seed=seed)
    return Request(models.token_ids(length, seed), new, sampling, logprobs=logprobs, **fields)


REQUESTS = [scored(70, 0, prompt_start=0), scored(41, 1), scored(1, 2), scored(100, 3, 12)]


def assert_close(answers, expected, tolerance=2e-4):
    """The same tokens, with logprobs that differ only in rounding."""
    assert [each.tokens for each in answers] == [each.tokens for each in expected]
    for answer, plain in zip(answers, expected, strict=True):
        rows = zip(*(each.prompt_scores + each.scores for each in (answer, plain)), strict=True)
        for (chosen, _, top, asked), (usual, _, usual_top, usual_asked) in rows:
            got, wanted = [chosen, *top, *asked], [usual, *usual_top, *usual_asked]
            np.testing.assert_allclose(got, wanted, atol=tolerance, rtol=0)


def layout(text):
    """The flags for such as "tp 2 pp 2"."""
    words = text.split()
    flags = {f"{name}_size": int(size) for name, size in zip(words[::2], words[1::2], strict=True)}
    return flags | ({"enable_dp_attention": True} if "dp_size" in flags else {})


def stream_while(server, body, strike):
    """The last event of an answer, which has only begun when `strike` is called."""
    with server.post("/generate", body | {"stream": True}, stream=True) as reply:
        events = (line for line in reply.iter_lines() if line.startswith(b"data: {"))
        next(events)
        strike()
        *_, last = events
    return json.loads(last.removeprefix(b"data: "))
