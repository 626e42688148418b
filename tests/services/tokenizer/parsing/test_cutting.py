"""No result depends on how the text was cut, and no work grows faster than the text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.services.tokenizer.parsing import REASONING_FORMATS
from tests.rig.work import timed
from tests.services.tokenizer.parsing.samples import (
    STYLES,
    calls_of,
    joined,
    parse,
    parser_of,
    text_of,
    write_calls,
)

SCRAPS = [*"{}[]()\"'\\,:=<> \n1é", "get", "get_more", "text", "tags", "null", "\\u00", '"""']
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)
OPTIONAL = {"text": st.text(), "count": st.integers(), "tags": st.lists(VALUES, max_size=2)}
CALLS = st.lists(
    st.tuples(st.just("get_more"), st.fixed_dictionaries({}, optional=OPTIONAL)),
    min_size=1,
    max_size=2,
)
CUTS = st.lists(st.integers(1, 12), min_size=1, max_size=6)
SAMPLE = [("get", {}), ("get_more", {"text": "a", "tags": [1, {"b": "c"}], "note": None})]


def cut(text, lengths):
    pieces = []
    while text:
        length = lengths[len(pieces) % len(lengths)]
        pieces, text = [*pieces, text[:length]], text[length:]
    return pieces


def check_cuts(make, text, lengths, is_cut=False):
    """Both before and after the end, as a tokenizer that takes over needs."""
    whole, streamed = make(), make()
    early = whole.feed(text)
    assert joined(p for piece in cut(text, lengths) for p in streamed.feed(piece)) == early
    assert streamed.is_reasoning == whole.is_reasoning
    late = whole.finish(is_cut)
    assert streamed.finish(is_cut) == late
    return joined(early + late)


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=10, deadline=None)
@given(CALLS, CUTS)
def test_calls_are_read_back_however_they_are_cut(style, calls, lengths):
    text = "<think>Hm.</think>\n\nSo: " + write_calls(style, calls)
    pieces = check_cuts(lambda: parser_of(style, "qwen3"), text, lengths)
    assert pieces[:2] == [("reasoning", "Hm."), ("content", "So:")]
    assert calls_of(pieces) == calls


def check_garbage(style, data):
    reasoning = data.draw(st.sampled_from(["", *REASONING_FORMATS]))
    switches = {"separates": data.draw(st.booleans())}
    sample = write_calls(style, SAMPLE)
    scraps = st.sampled_from(SCRAPS + sorted(parser_of(style, reasoning).markers))
    halves = st.integers(0, len(sample)).flatmap(lambda n: st.sampled_from(cut(sample, [n + 1])))
    text, is_cut = "".join(data.draw(st.lists(scraps | halves))), data.draw(st.booleans())
    pieces = check_cuts(
        lambda: parser_of(style, reasoning, **switches), text, data.draw(CUTS), is_cut
    )
    if not is_cut:
        assert all(isinstance(arguments, dict) for _, arguments in calls_of(pieces))
    if not reasoning and not text_of(pieces, "call"):
        assert text_of(pieces, "content") == text


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=15, deadline=None)
@given(st.data())
def test_garbage_reads_the_same_however_it_is_cut(style, data):
    check_garbage(style, data)


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=300, deadline=None)
@given(st.data())
def test_much_garbage_reads_the_same_however_it_is_cut(style, data):
    check_garbage(style, data)


def seconds_for(style, write, size, piece):
    text, parser = write(size), parser_of(style, "qwen3")
    pieces = (text[at : at + piece] for at in range(0, len(text), piece))
    return timed(lambda: parse(parser, pieces))


def check_linear(style, write, size=1 << 20, piece=64):
    """A sixteenth of the text takes a 256th of the time if the work is quadratic."""
    small, _ = seconds_for(style, write, size // 16, piece)
    large, pieces = seconds_for(style, write, size, piece)
    assert large < 64 * small + 0.05
    return pieces


@pytest.mark.parametrize("style", STYLES)
def test_a_megabyte_argument_takes_linear_time(style):
    pieces = check_linear(style, lambda n: write_calls(style, [("get_more", {"text": "a" * n})]))
    assert calls_of(pieces) == [("get_more", {"text": "a" * (1 << 20)})]


def runs_of(style):
    call = write_calls(style, [("get_more", {"tags": [0]})])
    head = call[: call.index("get_more")]
    return {
        "content": lambda n: "a <b [{ " * (n // 8),
        "reasoning": lambda n: "<think>" + "a </t" * (n // 5) + " " * n + "a",
        "whitespace": lambda n: (" " * (n // 4)).join(["", "a", head, call, "a"]),
        "spaced value": lambda n: call.replace("0]", " " * n + "0]"),
        "number": lambda n: call.replace("0]", "0." + "1" * n + "]"),
        "nesting": lambda n: call.replace("0]", "[" * (n // 8)),
        "escapes": lambda n: write_calls(style, [("get_more", {"text": '"\n<a' * (n // 8)})]),
        "untyped": lambda n: write_calls(style, [("get", {"a": '["' + "a" * n})]),
        "false starts": lambda n: (head + '"arguments": {"a": \'') * (n // 256),
        "calls": lambda n: write_calls(style, [("get", {})] * (n // 256)),
    }


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("piece", [16, 1 << 30])
def test_long_runs_of_anything_take_linear_time(style, piece):
    for write in runs_of(style).values():
        assert check_linear(style, write, 1 << 18, piece)
