import asyncio
import gzip
import json

import numpy as np
import pytest

from baton.bench.datasets import Traced, read_exchanges, read_trace, replayed
from baton.bench.load import Answer, play
from baton.bench.shapes import Shape
from baton.bench.workloads import paced, sampled, synthetic
from baton.config.errors import StartupError

IDS = range(10, 200)
LINE = '{"timestamp": 5, "input_length": 600, "output_length": 3, "hash_ids": [7, 8]}'


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_turns_extend_a_prompt_whose_prefix_only_its_group_shares(rng):
    chats = next(synthetic(Shape(3, 4, 1, groups=2, prefix_len=16, turns=2), rng, IDS))
    prompts = [[tuple(turn.prompt) for turn in chat.turns] for chat in chats]
    assert all(len(second) == 24 and first == second[:20] for first, second in prompts)
    assert [len({first[:end] for first, _ in prompts}) for end in (16, 20)] == [2, 6]
    assert {token for _, second in prompts for token in second} <= set(IDS)


def test_a_trace_keeps_its_times_and_its_equal_blocks(rng):
    trace = [Traced(1000, 1100, 1, [1, 2]), Traced(5000, 600, 1, [1, 3])]
    rounds = replayed(trace, 8, rng, IDS)
    chats, later = next(rounds), next(rounds)
    a, b, a_later = (chat.turns[0].prompt.tolist() for chat in [*chats, later[0]])
    assert ([chat.arrival for chat in chats], len(a), len(b)) == ([0, 0.5], 1100, 600)
    assert a[:512] == b[:512] != a_later[:512] and a[512:600] != b[512:]


def test_arrivals_are_poisson_at_the_rate(rng):
    chats = next(paced(synthetic(Shape(4000, 1, 1), rng, IDS), 50, rng))
    gaps = np.diff([chat.arrival for chat in chats])
    assert [gaps.mean(), gaps.std()] == pytest.approx([1 / 50, 1 / 50], rel=0.1)


def test_no_question_repeats_before_all_were_asked(rng, sharegpt):
    rounds = sampled(read_exchanges(sharegpt), 3, lambda question, answer: 1, rng)
    first, second, third = ({chat.turns[0].prompt for chat in next(rounds)} for _ in range(3))
    assert len(first | second) == 6 and third == first


@pytest.mark.parametrize(("concurrency", "most"), [(2, 2), (None, 5)])
def test_concurrency_counts_chats_whose_turns_run_in_sequence(rng, concurrency, most):
    running, seen = [], []

    async def send(turn):
        running.append(turn)
        seen.append(len(running))
        await asyncio.sleep(0)
        running.pop()
        return Answer([1], 1, 1, 1)

    chats = next(synthetic(Shape(5, 1, 1, turns=3), rng, IDS))
    played = asyncio.run(play(chats, concurrency, send))
    assert (max(seen), len(played.answers)) == (most, 15)


def test_bom_crlf_blank_lines_and_gzip_change_nothing(tmp_path, sharegpt):
    def untidy(lines):
        return ("\ufeff\r\n" + "\r\n \r\n".join(lines) + "\r\n\r\n").encode()

    (tmp_path / "trace.gz").write_bytes(gzip.compress(untidy([LINE, LINE])))
    assert read_trace(tmp_path / "trace.gz") == [Traced(5, 600, 3, [7, 8])] * 2
    records = json.loads(sharegpt.read_text())
    for lines in json.dumps(records, indent=1).splitlines(), map(json.dumps, records):
        (tmp_path / "untidy").write_bytes(untidy(lines))
        assert read_exchanges(tmp_path / "untidy") == [(f"Q{n}", "a" * n) for n in range(1, 7)]


def test_an_exchange_starts_at_the_first_question_and_a_skip_is_reported(tmp_path, caplog):
    speakers = ["system", "gpt", "human", "gpt", "human", "gpt"]
    messages = [{"from": speaker, "value": str(n)} for n, speaker in enumerate(speakers)]
    records = [{"conversations": messages[:3]}, {"conversations": messages}]
    (tmp_path / "file").write_text(json.dumps(records))
    assert read_exchanges(tmp_path / "file") == [("2", "3")]
    assert "skipped 1 " in caplog.text and "record 1" in caplog.text


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_trace, f"{LINE}\n\n{LINE[:-1]}", ", line 3: "),
        (read_trace, LINE.replace("600", "-1"), ", line 1: .*input_length"),
        (read_trace, LINE.replace("600", "512"), ", line 1: 2 hash_ids are too many"),
        (read_trace, "\n", " has no requests"),
        (read_trace, "é", ": save the file as UTF-8"),
        (read_exchanges, '[{"conversations": []}, {"id": 1}]', ", record 2: .*conversations"),
        (read_exchanges, '[{"conversations": []},\n\n{]', ", line 3: "),
        (
            read_exchanges,
            r'{"conversations": [{"from": "a", "value": "\ud83d"}]}',
            ", line 1: .*half",
        ),
        (read_exchanges, "[]", " has no message"),
    ],
)
def test_a_bad_file_is_named_with_the_place(tmp_path, read, text, message):
    (tmp_path / "file").write_text(text, encoding="latin-1")
    with pytest.raises(StartupError, match=f"/file{message}"):
        read(tmp_path / "file")
