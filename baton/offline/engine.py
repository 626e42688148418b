"""`baton.Engine`. docs/python.md describes it."""

import asyncio
import gc
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from msgspec import to_builtins

from baton import images
from baton.config.errors import suggest
from baton.config.flags import ALIASES, NAMES, to_text
from baton.offline.batches import Batch, StreamedBatch, width_for
from baton.offline.cluster import running, settings_for
from baton.offline.live import LiveCalls
from baton.offline.thread import Resident, as_builtin
from baton.progress import counting
from baton.services.router import info
from baton.services.router.errors import RequestError, convert
from baton.services.router.native import scores, vectors
from baton.services.router.native.fields import Json, OpenSession
from baton.services.router.native.generate import UNSUPPORTED, Body
from baton.services.router.profile import Profile
from baton.services.router.request import read_chat

T = TypeVar("T")

# A batch of so many prompts shows its progress.
BIG_BATCH = 100
GENERATE_OPTIONS = {*Body.__struct_fields__, *UNSUPPORTED, "progress_bar"} - {"text"}
ENCODE_OPTIONS = {*vectors.Encode.__struct_fields__, *vectors.UNSUPPORTED, "progress_bar"} - {
    "text"
}


class Engine(LiveCalls):
    """A model for this program. `flags` are those of `baton serve`, such as `page_size=32`."""

    _running = staticmethod(running)

    def __init__(self, model_path: Any = None, **flags: Any) -> None:
        check_keywords(flags, {*NAMES, "config"})
        given = {
            ALIASES.get(k, k): v
            for k, v in ({"model_path": model_path} | flags).items()
            if v is not None
        }
        if isinstance(named := given.get("lora_paths"), dict):
            given["lora_paths"] = [{"lora_name": k, "lora_path": str(v)} for k, v in named.items()]
        words = {k: to_text(tuple(v) if isinstance(v, list) else v) for k, v in given.items()}
        self._resident = Resident(self._running(settings_for(words)))
        self._router, self._run = self._resident.value, self._resident.run
        self._window = asyncio.Semaphore(width_for(self._router))
        self._batches, self._lock = weakref.WeakSet[Batch](), threading.Lock()
        self._close = weakref.finalize(self, self._resident.close)

    def shutdown(self) -> None:
        """Ends all calls, and returns once every process has. It also runs at exit."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Json | Sequence[Json] | None = None,
        input_ids: Sequence[Any] | None = None,
        image_data: Any = None,
        **options: Any,
    ) -> Any:
        """A result of /generate, or a list of them; with `stream=True`, an iterator of events."""
        batch = self._batch(prompt, sampling_params, input_ids, image_data, options)
        if isinstance(batch, StreamedBatch):
            return self._resident.iterate(batch, self)
        with progress("Generating", batch.size, options) as advance:
            return self._run(batch.results(advance))

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Json | Sequence[Json] | None = None,
        input_ids: Sequence[Any] | None = None,
        image_data: Any = None,
        **options: Any,
    ) -> Any:
        """For a stream, await this and then use `async for`."""
        batch = self._batch(prompt, sampling_params, input_ids, image_data, options)
        if isinstance(batch, StreamedBatch):
            return self._resident.iterate_async(batch, self)
        with progress("Generating", batch.size, options) as advance:
            return await self._resident.run_async(batch.results(advance))

    def _batch(self, text: Any, sampling: Any, ids: Any, pictures: Any, options: Json) -> Batch:
        check_keywords(options, GENERATE_OPTIONS)
        values = {"text": text, "sampling_params": sampling, "input_ids": plain(ids)}
        values |= options | {"image_data": images.named(pictures)}
        values["input_embeds"] = plain(options.get("input_embeds"))
        with builtin_errors():
            kind = StreamedBatch if options.get("stream") else Batch
            batch = kind(self._router, self._window, values)
        with self._lock:
            self._batches.add(batch)
        return batch

    def encode(self, prompt: Any = None, image_data: Any = None, **options: Any) -> Any:
        """A result of /encode, or a list of them."""
        return self._run(self._encode(prompt, options | {"image_data": image_data}))

    async def async_encode(self, prompt: Any = None, image_data: Any = None, **options: Any) -> Any:
        work = self._encode(prompt, options | {"image_data": image_data})
        return await self._resident.run_async(work)

    def rerank(self, prompt: Sequence[Sequence[str]], **options: Any) -> Any:
        """For each pair of a query and a document, in order: its score, as `embedding`."""
        return self._run(self._encode(prompt, options, ranks=True))

    async def async_rerank(self, prompt: Sequence[Sequence[str]], **options: Any) -> Any:
        return await self._resident.run_async(self._encode(prompt, options, ranks=True))

    async def _encode(self, text: Any, options: Json, ranks: bool = False) -> Any:
        check_keywords(options, ENCODE_OPTIONS)
        values = options | {"text": text, "input_ids": plain(options.get("input_ids"))}
        body = vectors.read_encode(without_nulls(values))
        prompts = body.text or body.input_ids or ""
        size = 1 if isinstance(prompts, str) or isinstance(prompts[0], int) else len(prompts)
        with progress("Encoding", size, options) as advance:
            asker = vectors.Asker(self._router, body, on_progress=advance)
            return await vectors.encode(self._router, asker, body, ranks)

    def score(
        self,
        query: str | Sequence[int] | None = None,
        items: Any = None,
        label_token_ids: Sequence[int] | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
        temperature: float = 1.0,
    ) -> scores.Scores:
        """As /v1/score. The result has `scores` and `prompt_tokens`."""
        asked = query, items, label_token_ids, apply_softmax, item_first, temperature
        return self._run(self._score(*asked))

    async def async_score(
        self,
        query: str | Sequence[int] | None = None,
        items: Any = None,
        label_token_ids: Sequence[int] | None = None,
        apply_softmax: bool = False,
        item_first: bool = False,
        temperature: float = 1.0,
    ) -> scores.Scores:
        asked = query, items, label_token_ids, apply_softmax, item_first, temperature
        return await self._resident.run_async(self._score(*asked))

    async def _score(self, *asked: Any) -> scores.Scores:
        names = "query", "items", "label_token_ids", "apply_softmax", "item_first", "temperature"
        values = without_nulls(dict(zip(names, map(plain, asked), strict=True)))
        return await scores.score(self._router, scores.read_score(values))

    def tokenize(
        self, prompt: str | Sequence[Json], chat_template_kwargs: Json | None = None
    ) -> list[int]:
        """Of a text; or of messages, up to where the assistant answers."""
        with builtin_errors():
            variables = chat_template_kwargs or {}
            asked = prompt if isinstance(prompt, str) else read_chat(prompt, variables, False)
        return self._run(self._router.tokenize(asked))

    def detokenize(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._run(self._router.detokenize("ids", list(plain(ids)), skip_special_tokens))

    def open_session(
        self,
        capacity_of_str_len: int = 0,
        session_id: str | None = None,
        streaming: bool = False,
        timeout: float | None = None,
    ) -> str:
        values = {"session_id": session_id, "streaming": streaming, "timeout": timeout}
        with builtin_errors():
            body = convert(without_nulls(values), OpenSession)
        name, sessions = body.session_id or uuid.uuid4().hex, self._router.dispatcher.sessions
        self._call(sessions.open, name, body.streaming, body.timeout)
        return name

    def close_session(self, session_id: str) -> None:
        self._call(self._router.dispatcher.sessions.close, session_id)

    def abort_request(self, rid: str = "", abort_all: bool = False) -> None:
        """Ends the requests whose id begins with `rid`, also those that still wait in a batch."""
        if rid or abort_all:
            prefix = "" if abort_all else rid
            with self._lock:
                for batch in self._batches:
                    batch.aborted += (prefix,)
            self._call(self._router.abort, prefix)

    def flush_cache(self, timeout: float = 0.0) -> None:
        """Raises ValueError if requests still run after so many seconds."""
        self._run(self._router.flush_cache(timeout))

    def get_server_info(self) -> Json:
        return dict(to_builtins(self._call(info.server_info, self._router)))

    def get_model_info(self) -> Json:
        return self._call(info.model_info, self._router)

    def start_profile(self, **options: Any) -> None:
        with builtin_errors():
            profile = convert(without_nulls(options), Profile, strict=False)
        self._run(self._router.start_profile(profile))

    def stop_profile(self) -> list[str]:
        """The files that were written."""
        return self._run(self._router.stop_profile())

    def start_expert_distribution_record(self) -> None:
        self._run(self._router.experts.start())

    def stop_expert_distribution_record(self) -> None:
        self._run(self._router.experts.stop())

    def dump_expert_distribution_record(self) -> Json:
        """Written as JSON, it is a file for `init_expert_location`."""
        return self._run(self._router.experts.dump())

    def freeze_gc(self) -> None:
        """Spares this process's present objects all later collections, as the services' are."""
        gc.collect()
        gc.freeze()

    def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        async def call() -> T:
            return function(*arguments)

        return self._run(call())


def check_keywords(given: Json, known: set[str]) -> None:
    for name in given.keys() - known:
        raise TypeError(f"unexpected keyword argument {name!r}{suggest(name, known)}")


def without_nulls(values: Json) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def plain(values: Any) -> Any:
    """Arrays and tensors as lists, also within one."""
    if isinstance(values, list | tuple) and values and hasattr(values[0], "tolist"):
        return [*map(plain, values)]
    return values.tolist() if hasattr(values, "tolist") else values


def progress(title: str, size: int, options: Json) -> Any:
    shown = options.get("progress_bar")
    return counting(title, size, size >= BIG_BATCH if shown is None else shown)


@contextmanager
def builtin_errors() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise as_builtin(error) from None
