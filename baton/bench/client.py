"""Times streamed completions from any OpenAI-compatible server."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any

import aiohttp
import msgspec
from msgspec import Meta, Struct

from baton.bench.load import Answer, RequestFailed
from baton.bench.workloads import Turn

LONGEST_REASON = 300


class Choice(Struct):
    text: str | None = None
    finish_reason: str | None = None


class PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: PromptDetails | None = None


class Event(Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    # Servers put an error's message under "error", or at the top.
    error: Any = None
    message: Any = None

    @property
    def complaint(self) -> Any:
        nested = self.error.get("message") if isinstance(self.error, dict) else None
        return nested or self.error or self.message


class Model(Struct):
    id: str


class Models(Struct):
    data: Annotated[list[Model], Meta(min_length=1)]


def open_session(api_key: str | None, timeout: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # A pool would cap the load, and a server may close an idle connection as it is reused.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=30),
        read_bufsize=1 << 22,  # An event may repeat the whole prompt on one line.
    )


@contextlib.asynccontextmanager
async def call(
    http: aiohttp.ClientSession, method: str, url: str, body: Any = None
) -> AsyncIterator[aiohttp.ClientResponse]:
    """All that can go wrong with a call, or with reading its reply, becomes a RequestFailed."""
    try:
        async with http.request(method, url, json=body, allow_redirects=False) as reply:
            if reply.status != 200:
                text = await reply.text(errors="replace")
                with contextlib.suppress(msgspec.DecodeError):
                    text = msgspec.json.decode(text, type=Event).complaint or text
                raise failure(f"HTTP {reply.status}: {text}")
            yield reply
    except TimeoutError:
        raise failure("timed out") from None
    except msgspec.DecodeError as error:
        raise failure(f"not an OpenAI reply: {error}") from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
        raise failure(str(error) or type(error).__name__) from None


def failure(reason: str) -> RequestFailed:
    return RequestFailed(" ".join(reason.split())[:LONGEST_REASON])


async def first_model(http: aiohttp.ClientSession, url: str) -> str:
    async with call(http, "GET", f"{url}/v1/models") as reply:
        return msgspec.json.decode(await reply.read(), type=Models).data[0].id


@dataclass(frozen=True)
class Server:
    http: aiohttp.ClientSession
    name: str
    url: str
    model: str
    ignore_eos: bool

    async def complete(self, turn: Turn) -> Answer:
        body = {
            "model": self.model,
            "prompt": turn.prompt if isinstance(turn.prompt, str) else turn.prompt.tolist(),
            "max_tokens": turn.output_len,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | ({"ignore_eos": True} if self.ignore_eos else {})
        sent = time.perf_counter()
        async with call(self.http, "POST", f"{self.url}/v1/completions", body) as reply:
            answer = await read_stream(reply.content, sent)
        if self.ignore_eos and answer.output_tokens != turn.output_len:
            raise failure(
                "the answer's length is not max_tokens; "
                "if this server lacks ignore_eos, pass --disable-ignore-eos"
            )
        return answer


async def read_stream(lines: aiohttp.StreamReader, sent: float) -> Answer:
    times: list[float] = []
    usage, ended = None, False
    async for line in lines:
        now = time.perf_counter() - sent
        field, _, data = line.partition(b":")
        if field != b"data":
            continue
        if data.strip() == b"[DONE]":
            ended = True
            break
        event = msgspec.json.decode(data, type=Event)
        if event.complaint:
            raise failure(f"error in the stream: {event.complaint}")
        usage = event.usage or usage
        for choice in event.choices or ():
            if choice.finish_reason in ("abort", "error"):
                raise failure(f"the server ended the answer with {choice.finish_reason}")
            ended |= bool(choice.finish_reason)
            # Empty text may be part of a character. At the end, it only brings the finish reason.
            if choice.text or not choice.finish_reason or not times:
                times.append(now)
    if not (ended and times):
        raise failure("the stream ended before its answer did")
    if usage is None:
        raise failure("the stream has no usage, so its tokens cannot be counted")
    cached = (usage.prompt_tokens_details or PromptDetails()).cached_tokens
    seconds = time.perf_counter() - sent
    return Answer(times, seconds, usage.prompt_tokens, usage.completion_tokens, cached)
