"""`stop_regex` against Python's own `re`, and its bounds."""

import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from baton.protos.tokenizer_pb2 import OpenOutput
from baton.services.tokenizer.output import OutputText
from baton.stop_patterns import PatternError, compile_patterns
from tests.rig.work import timed

BYTES = [bytes([byte]) for byte in range(256)]
ATOMS = st.sampled_from([*"abé. ", r"\n", r"\w", r"\S", r"\d", "[^a]", "[A-Z1]", r"[^\sb]", "^"])
SHAPES = "({}){}", "(?:{}|{})", "(?:{})*{}", "{}(?:{})+?", "(?:{}){{1,2}}{}", "(?is:{})?{}"
PATTERNS = st.recursive(
    ATOMS, lambda inner: st.builds(str.format, st.sampled_from(SHAPES), inner, inner), max_leaves=6
)


def run(patterns, text, size=1, **options):
    """What is sent, the stop, and the tokens up to it."""
    output, sent = OutputText(OpenOutput(stop_regex=patterns, **options), BYTES, ()), []
    tokens = text.encode()
    for at in range(0, len(tokens), size):
        delta = output.feed(tokens[at : at + size], last=at + size >= len(tokens))
        sent.append(delta.content)
        if delta.stop or delta.refusal:
            return "".join(sent), delta.stop or delta.refusal, at + delta.stop_tokens
    return "".join(sent), None, len(tokens)


@settings(derandomize=True, max_examples=150, database=None, deadline=None)
@given(
    st.lists(PATTERNS, min_size=1, max_size=2), st.text("abAé1 \n", max_size=10), st.integers(1, 4)
)
def test_however_it_is_cut_the_text_ends_before_the_first_completed_match(patterns, text, size):
    assume(not any(re.fullmatch(pattern, "") for pattern in patterns))
    spans = ((start, end) for end in range(len(text) + 1) for start in range(end))
    matches = (s for s in spans if any(re.compile(p).fullmatch(text, *s) for p in patterns))
    start, end = next(matches, (len(text), len(text)))
    assert run(patterns, text, size) == (
        text[:start],
        text[start:end] or None,
        len(text[:end].encode()),
    )


@pytest.mark.parametrize(
    ("pattern", "text", "options", "expected"),
    [
        (r"\bcat\b", "cats scat cat!", {}, ("cats scat ", "cat", 14)),
        (r"\d$", "1 2", {}, ("1 ", "2", 3)),
        (r"(?m)^Q:", "Q Q:\nQ: x", {}, ("Q Q:\n", "Q:", 7)),
        (r"\d+", "ab 123", {"keep_stop": True}, ("ab 1", "1", 4)),
        (r"\d!", "1! 2! 3!", {"min_tokens": 4}, ("1! ", "2!", 5)),
        (r"b.*d", "abcd", {"stop": ["c"]}, ("ab", "c", 3)),
        (r"<.*>", "a <b c", {}, ("a <b c", None, 6)),
    ],
)
def test_anchors_and_options(pattern, text, options, expected):
    assert {run([pattern], text, size, **options) for size in (1, 2, 99)} == {expected}


def test_only_what_may_yet_match_is_held_back():
    output = OutputText(OpenOutput(stop_regex=[r"\d{3}!"]), BYTES, ())
    sent = [output.feed(text, last=False).content for text in (b"a 1", b"2345", b" b")]
    assert sent == ["a ", "12", "345 b"]


@pytest.mark.parametrize(
    "pattern",
    ["(", "a|", r"(a)\1", "a(?!b)", "a++", "(a{99}){99}", "(){4000000000}a", "a{99999999999}"],
)
def test_a_pattern_that_cannot_be_followed_is_refused(pattern):
    with pytest.raises(PatternError):
        compile_patterns(pattern)


@pytest.mark.parametrize("pattern", ["(a+)+b", "(?s)a.*b", "(a|aa)*(a*)*b"])
def test_time_is_linear_where_re_would_backtrack(pattern):
    def seconds(length):
        spent, result = timed(lambda: run([pattern], "a" * length))
        assert result == ("a" * length, None, length)
        return spent

    assert seconds(8000) < 3 * 8 * seconds(1000)


def test_a_search_that_costs_too_much_ends_its_answer():
    _, refusal, tokens = run(["a{1000}b"], "a" * 5000)
    assert refusal.startswith("stop_regex: ") and tokens < 1000
