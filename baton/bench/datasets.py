"""Reads ShareGPT conversations and Mooncake traces, and replays the traces."""

import gzip
import json
import logging
import zlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.random import Generator

from baton.bench.workloads import Chat, Turn, draw
from baton.config.errors import StartupError

log = logging.getLogger(__name__)

Record = TypeVar("Record")
Length = Annotated[int, Meta(gt=0, lt=2**31)]

BLOCK_TOKENS = 512


class Traced(Struct, frozen=True):
    timestamp: Annotated[float, Meta(ge=0, lt=1e15)]  # ms
    input_length: Length
    output_length: Length
    hash_ids: list[Annotated[int, Meta(ge=0)]]

    def __post_init__(self) -> None:
        if len(self.hash_ids) > -(-self.input_length // BLOCK_TOKENS):
            raise ValueError(
                f"{len(self.hash_ids)} hash_ids are too many for {self.input_length} tokens "
                f"in blocks of {BLOCK_TOKENS}"
            )


class Message(Struct, frozen=True):
    speaker: str = msgspec.field(name="from")
    value: str

    def __post_init__(self) -> None:
        try:
            self.value.encode()
        except UnicodeEncodeError:
            raise ValueError("a message holds half of a surrogate pair") from None


class Conversation(Struct, frozen=True):
    conversations: list[Message]


def read_text(path: Path) -> str:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(
            path, "rt", encoding="utf-8-sig"
        ) as file:
            return file.read()
    except UnicodeDecodeError:
        raise StartupError(f"{path}: save the file as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise StartupError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def read_records(path: Path, kind: type[Record]) -> Iterator[Record]:
    """From one JSON array, or from a record on each line."""
    text = read_text(path)
    is_array = text.lstrip().startswith("[")
    try:
        pieces = json.loads(text) if is_array else text.split("\n")
    except json.JSONDecodeError as error:
        raise StartupError(f"{path}, line {error.lineno}: {complaint(error)}") from None
    for number, piece in enumerate(pieces, 1):
        try:
            if is_array or piece.strip():
                yield msgspec.convert(piece if is_array else json.loads(piece), kind, strict=False)
        except json.JSONDecodeError as error:
            raise StartupError(f"{path}, line {number}: {complaint(error)}") from None
        except msgspec.ValidationError as error:
            place = "record" if is_array else "line"
            raise StartupError(f"{path}, {place} {number}: {error}") from None


def complaint(error: json.JSONDecodeError) -> str:
    return f"not JSON at column {error.colno} ({error.msg})"


def read_trace(path: Path) -> list[Traced]:
    """In order of arrival."""
    if trace := sorted(read_records(path, Traced), key=lambda request: request.timestamp):
        return trace
    raise StartupError(f"{path} has no requests")


def replayed(
    trace: Sequence[Traced], speedup: float, rng: Generator, ids: range
) -> Iterator[list[Chat]]:
    def chat(request: Traced, blocks: dict[int, np.ndarray]) -> Chat:
        named = [blocks[hash_id] for hash_id in request.hash_ids]
        rest = draw(rng, ids, max(0, request.input_length - len(named) * BLOCK_TOKENS))
        prompt = np.concatenate([*named, rest])[: request.input_length]
        arrival = (request.timestamp - trace[0].timestamp) / 1000 / speedup
        return Chat([Turn(prompt, request.output_length)], arrival)

    hash_ids = sorted({hash_id for request in trace for hash_id in request.hash_ids})
    while True:
        blocks = {hash_id: draw(rng, ids, BLOCK_TOKENS) for hash_id in hash_ids}
        yield [chat(request, blocks) for request in trace]


def read_exchanges(path: Path) -> list[tuple[str, str]]:
    """The first question of each conversation that has one with an answer, and that answer."""
    found = [first_exchange(record.conversations) for record in read_records(path, Conversation)]
    exchanges, lack = list(filter(None, found)), 'no message from "human" with an answer'
    if not exchanges:
        raise StartupError(f"{path} has {lack}")
    if skipped := len(found) - len(exchanges):
        first = found.index(None) + 1
        log.warning("%s: skipped %d with %s, first record %d", path, skipped, lack, first)
    return exchanges


def first_exchange(messages: list[Message]) -> tuple[str, str] | None:
    for question, answer in pairwise(messages):
        asks = question.speaker.strip().lower() in ("human", "user")
        answers = answer.speaker.strip().lower() not in ("human", "user", "system")
        if asks and answers and question.value.strip() and answer.value.strip():
            return question.value, answer.value
    return None
