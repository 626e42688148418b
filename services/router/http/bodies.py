"""What routes take, as /openapi.json tells it.

A handler's struct leaves sampling and messages to a second struct. Here the two are joined.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, defstruct
from msgspec.structs import fields

from baton.services.router import request
from baton.services.router.http import cache, chat, completions, openai, tokens
from baton.services.router.http.prompting import Prompting
from baton.services.router.http.response_format import ResponseFormat
from baton.services.router.loads import SECTIONS
from baton.services.router.native import generate

MESSAGES = {f.name: f.type for f in fields(request.Conversation)}
PROMPTING = {f.name: f.type for f in fields(Prompting)} | MESSAGES
SAMPLING = {f.name: f.type for f in fields(request.Sampling)}
OPENAI_SAMPLING = {openai.RENAMED.get(name, name): kind for name, kind in SAMPLING.items()}


def joined(name: str, struct: type[Struct], inner: Mapping[str, Any]) -> type[Struct]:
    """The fields in `inner` show no default, since a route, a flag or the model may set theirs."""
    added = [(key, kind, UNSET) for key, kind in inner.items()]
    return defstruct(name, added, bases=(struct,), kw_only=True)


Sampling: Any = joined("Sampling", Struct, SAMPLING | {"use_remaining_context": bool})
Generate = joined("GenerateBody", generate.Body, {"sampling_params": Sampling | list[Sampling]})
OPENAI = OPENAI_SAMPLING | {"response_format": ResponseFormat}
Completion = joined("CompletionBody", completions.Body, OPENAI)
Chat = joined("ChatBody", chat.Body, PROMPTING | OPENAI | {"max_completion_tokens": request.Count})
Tokenize = joined("TokenizeBody", tokens.Tokenize, MESSAGES)
Context = joined("ContextBody", cache.Body, PROMPTING)


class FlushQuery(Struct):
    timeout: Annotated[
        float, Meta(ge=0, le=86400, description="Seconds to wait for running requests to end.")
    ] = 0


class LoadsQuery(Struct):
    dp_rank: Annotated[int, Meta(ge=0, description="Only this replica.")]
    include: Annotated[str, Meta(description=f"Some of {', '.join(SECTIONS)}, with commas.")]
    format: Annotated[Literal["json", "prometheus"], Meta(description="Prometheus's is text.")]


class MetricsQuery(Struct):
    workers: Annotated[
        Literal["all"], Meta(description="Also the workers that another router reports on.")
    ]
