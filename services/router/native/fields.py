"""The fields that several bodies have, and how one value stands for a whole batch."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from baton.config.settings import Settings
from baton.services.router.errors import RequestError
from baton.services.router.request import Count, Priority
from baton.services.router.turn import Turn

Json = dict[str, Any]
T = TypeVar("T")
# An id or a salt, of which each item of a batch gets a copy.
Label = Annotated[str, msgspec.Meta(max_length=1024)]


class SessionParams(Struct, frozen=True, forbid_unknown_fields=True):
    id: Label | None = None
    rid: str | None = None
    offset: int | None = None
    drop_previous_output: bool | None = None
    replace: bool | None = None
    # It changes nothing: a turn's pages always enter the cache.
    share_history: bool | None = None


class Hints(Struct, kw_only=True):
    """What any route that generates takes, for all of a call's requests."""

    priority: Priority | None = None
    routing_key: Label = ""
    routed_dp_rank: Count | None = None
    custom_labels: dict[str, Label] = {}
    custom_logit_processor: str = ""
    # Only keeps requests together. It is `session_params` that has a history.
    session_id: Label = ""
    session_params: SessionParams | None = None
    return_hidden_states: bool | Literal["last"] = False
    return_routed_experts: bool = False
    # The name of an adapter.
    lora_path: Label = ""


def own_hints(body: Hints) -> dict[str, Any]:
    """Fields of Request."""
    return {
        "priority": body.priority,
        "routing_key": body.routing_key or body.session_id,
        "replica": body.routed_dp_rank,
        "logit_processor": body.custom_logit_processor,
        "adapter": body.lora_path,
        "routed_experts": body.return_routed_experts,
        "turn": read_turn(body),
        "hidden_states": {True: "all", False: None, "last": "last"}[body.return_hidden_states],
    }


def read_turn(body: Hints) -> Turn | None:
    params = body.session_params
    if not params or not any(msgspec.structs.astuple(params)):
        return None
    if body.session_id:
        raise RequestError("session_id", "cannot be given together with session_params")
    if not params.id:
        raise RequestError("session_params.id", "give the id that /open_session returned")
    if params.replace:
        problem = "no turn is ever removed; to branch, give the rid of an earlier one"
        raise RequestError("session_params.replace", problem)
    drops_output = bool(params.drop_previous_output)
    return Turn(params.id, params.rid or None, params.offset or 0, drops_output)


def split_batch(settings: Settings, field: str, value: str | list[Any]) -> tuple[list[Any], bool]:
    """The prompts in a text, a list of ids, or a list of either; and whether it was a batch."""
    kinds = set(map(type, value)) if isinstance(value, list) else set()
    if len(kinds) > 1:
        raise RequestError(field, "all items must be of one type", malformed=True)
    is_batch = bool(kinds - {int})
    if is_batch and len(value) > settings.max_batch_answers:
        raise RequestError(field, f"--max-batch-answers allows {settings.max_batch_answers} items")
    return list(value) if is_batch else [value], is_batch


def request_ids(rid: str | list[str], count: int, is_batch: bool) -> list[str]:
    if isinstance(rid, str):
        return [f"{rid}_{index}" for index in range(count)] if is_batch else [rid]
    return per_item("rid", rid, count)


def per_item(field: str, value: T | list[T], count: int) -> list[T]:
    """One value for all items of a batch, or one for each."""
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise RequestError(field, f"has {len(value)} items, but there are {count} prompts")
    return value


class OpenSession(Struct):
    capacity_of_str_len: Annotated[
        Count, msgspec.Meta(description="It has no effect, as in SGLang.")
    ] = 0
    session_id: Label = ""
    streaming: bool = False
    timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None
