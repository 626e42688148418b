"""OpenAI's routes, through OpenAI's SDK, on a model whose words are known."""

import openai
import pytest

from tests.rig.models import SCRIPT_TEXT, SCRIPT_VOCAB

HELLO = {"model": "any", "prompt": "Hello", "temperature": 0}
CHAT = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}


def both_ways(server, **fields):
    """The choice, once its streamed text has been found to be the same."""
    create = server.openai.completions.create
    [choice] = create(**HELLO | fields).choices
    chunks = [chunk.choices[0] for chunk in create(**HELLO | fields, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [chunk.finish_reason for chunk in chunks[-1:]] == [choice.finish_reason]
    return choice


@pytest.mark.parametrize(
    ("length", "text"), [(1, " world"), (3, " world"), (5, " world\U0001f600"), (16, SCRIPT_TEXT)]
)
def test_the_leading_space_stays_and_no_character_is_cut(scripted, length, text):
    assert both_ways(scripted, max_tokens=length).text == text


@pytest.mark.parametrize(
    ("fields", "ending", "reason", "matched"),
    [
        ({"stop": "wo th"}, " one t", "stop", "wo th"),
        ({"stop": ["three", " one two"]}, "", "stop", " one two"),
        ({"stop": "wo th", "extra_body": {"no_stop_trim": True}}, " one two th", "stop", "wo th"),
        ({"stop": "two threes"}, " one two three", "stop", 3),
        ({"stop": "wo th", "max_tokens": 7}, " one two", "length", None),
        ({"stop": "wo th", "max_tokens": 8}, " one t", "stop", "wo th"),
        ({"stop": ["one", "ree"], "extra_body": {"min_tokens": 6}}, " one two th", "stop", "ree"),
        ({"extra_body": {"stop_token_ids": [SCRIPT_VOCAB.index("▁two")]}}, " one", "stop", 264),
        (
            {"max_tokens": 12, "extra_body": {"ignore_eos": True}},
            " one two three after loop",
            "length",
            None,
        ),
        (
            {"extra_body": {"skip_special_tokens": False, "no_stop_trim": True}},
            " one two three<|end|>",
            "stop",
            3,
        ),
    ],
)
def test_stops(scripted, fields, ending, reason, matched):
    choice = both_ways(scripted, **fields)
    assert (choice.text, choice.finish_reason) == (" world\U0001f600" + ending, reason)
    assert choice.matched_stop == matched


def test_the_other_end_token_ends_too_and_min_tokens_holds_both_off(scripted):
    choice = both_ways(scripted, prompt="<|end|>")
    assert (choice.text, choice.matched_stop) == (" after", 2)
    reply = scripted.openai.completions.create(
        **HELLO, max_tokens=12, extra_body={"min_tokens": 12}
    )
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (12, "length")


def test_a_stop_string_cuts_usage_and_logprobs_and_stops_the_work(scripted):
    extra = {"ignore_eos": True}
    with scripted.counting() as grown:
        reply = scripted.openai.completions.create(
            **HELLO, stop="wo th", logprobs=0, max_tokens=30000, extra_body=extra
        )
        scripted.assert_idle()
        assert grown("baton:computed_tokens_total") < 3000
    assert reply.usage.completion_tokens == len(reply.choices[0].logprobs.tokens) == 8


def test_usage_comes_last_and_counts_the_prompt_once(scripted):
    create = scripted.openai.completions.create
    usage = create(**HELLO, n=3).usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (3, 27, 30)
    *chunks, last = create(**HELLO, n=3, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], usage)
    assert all(chunk.choices and chunk.usage is None for chunk in chunks)
    chunks = create(**HELLO, stream=True, stream_options={"continuous_usage_stats": True})
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 5, 6, 7, 8, 9]


def test_choices_of_one_prompt_are_adjacent_and_each_finishes_once(scripted):
    events = scripted.events(
        "/v1/completions", HELLO | {"prompt": ["Hello two", "<|end|>"], "n": 2}
    )
    for index, text in enumerate([" three", " three", " after", " after"]):
        own = [c for event in events for c in event["choices"] if c["index"] == index]
        assert "".join(choice["text"] for choice in own) == text
        assert [choice["finish_reason"] for choice in own if choice["finish_reason"]] == ["stop"]


def test_a_prompt_is_scored_in_full_also_when_it_is_cached(split):
    text = "A prompt of more than two pages, é included."
    split.generate(text, {"max_new_tokens": 0})
    assert split.generate(text, {"max_new_tokens": 0})["meta_info"]["cached_tokens"] == 32
    first, again = (
        split.openai.completions.create(model="m", prompt=text, echo=True, logprobs=1, max_tokens=0)
        for _ in range(2)
    )
    assert first.choices == again.choices
    assert (first.choices[0].text, first.usage.completion_tokens) == (text, 0)
    scores = first.choices[0].logprobs
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert len(scores.token_logprobs) == len(text.encode()) and max(scores.token_logprobs[1:]) < 0


def test_offsets_point_at_each_token(scripted):
    choice = both_ways(scripted, prompt="one two three Hello", echo=True, logprobs=1)
    scores = choice.logprobs
    found = dict(zip(scores.tokens, scores.text_offset, strict=True))
    assert found["Hello"] == choice.text.index("Hello")
    assert found["bytes:\\xf0"] == found["bytes:\\x80"] == choice.text.index("\U0001f600")
    assert found[" three"] == choice.text.rindex(" three")
    assert both_ways(scripted, logprobs=1).logprobs.text_offset[:2] == [5, 11]


def test_logprobs_stay_finite_under_top_k(split):
    events = split.events("/v1/completions", {"prompt": "abc", "top_k": 1, "logprobs": 5})
    tops = [top for event in events for top in event["choices"][0]["logprobs"]["top_logprobs"]]
    assert tops and all(len(top) == 5 and min(top.values()) > -100 for top in tops)


def test_chat_streams_what_it_answers_with_bytes_for_each_token(scripted):
    create = scripted.openai.chat.completions.create
    reply = create(**CHAT, logprobs=True, top_logprobs=2)
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "Hello" + SCRIPT_TEXT)
    pieces = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert pieces.decode() == choice.message.content + "<|end|>"
    assert all(len(entry.top_logprobs) == 2 for entry in choice.logprobs.content)

    with scripted.openai.chat.completions.stream(**CHAT, logprobs=True, top_logprobs=2) as stream:
        [streamed] = stream.get_final_completion().choices
    assert (streamed.message.content, streamed.finish_reason) == (choice.message.content, "stop")
    assert streamed.logprobs.content == choice.logprobs.content


def test_chat_takes_defaults_from_the_model_and_the_newer_limit_wins(scripted):
    create = scripted.openai.chat.completions.create
    hot = CHAT | {"temperature": 100, "max_tokens": 9, "max_completion_tokens": 2, "seed": 1}
    assert create(**hot).choices[0].message.content == "Hello world"  # top_k is 1
    assert create(**hot, extra_body={"top_k": -1}).choices[0].message.content != "Hello world"


def test_chat_passes_template_options_and_returns_ids(scripted):
    def ask(messages, **extra):
        extra |= {"return_token_ids": True, "return_meta_info": True}
        create = scripted.openai.chat.completions.create
        return create(model="m", messages=messages, extra_body=extra).choices[0]

    open_turn = [*CHAT["messages"], {"role": "assistant", "content": "Hello two"}]
    assert ask(open_turn, continue_final_message=True).message.content == " three"
    choice = ask(CHAT["messages"], chat_template_kwargs={"opening": " one"})
    assert (choice.message.content, choice.token_ids) == (" two three", [264, 265, 3])
    assert choice.prompt_token_ids.count(SCRIPT_VOCAB.index("<s>")) == 1
    assert choice.meta_info["completion_tokens"] == 3
    assert ask([], input_ids=choice.prompt_token_ids).message == choice.message


def test_a_salt_separates_caches(split):
    def cached(**extra):
        extra["return_cached_tokens_details"] = True
        reply = split.openai.completions.create(model="m", prompt="s" * 40, extra_body=extra)
        details = reply.sglext["cached_tokens_details"] or {"device": 0}
        assert details["device"] == reply.usage.prompt_tokens_details.cached_tokens
        return details["device"]

    salts = [{"cache_salt": "a"}, {"extra_key": "a"}, {"cache_salt": "b"}, {"cache_salt": "a"}]
    assert [cached(**salt) for salt in salts] == [0, 0, 0, 32]


def test_models(split):
    [card] = split.openai.models.list()
    assert (card.id, card.max_model_len) == ("tiny", 512)
    assert split.openai.models.retrieve("tiny") == card
    with pytest.raises(openai.NotFoundError) as refusal:
        split.openai.models.retrieve("some/other")
    assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")
