"""What ranks tell each other, as MessagePack. Nothing in it can name code to run."""

from typing import Any

import msgspec
import numpy as np
import torch

from baton.engine.plan import Drafts, Plan, Seating
from baton.engine.request import Request
from baton.media import Media


def pack(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=pack_numbers)


def unpack(data: bytes) -> Any:
    return msgspec.msgpack.decode(data, ext_hook=unpack_array)


def pack_numbers(value: np.ndarray | np.generic) -> object:
    if isinstance(value, np.generic):
        return value.item()
    return msgspec.msgpack.Ext(0, pack((value.dtype.str, value.shape, value.tobytes())))


def unpack_array(code: int, data: memoryview) -> np.ndarray:
    dtype, shape, values = msgspec.msgpack.decode(data)
    return np.frombuffer(values, dtype).reshape(shape).copy()


class Agreeing:
    """The referee of a rank that follows. The leader's decisions overrule it."""

    def accepts(self, seat: int, token: int) -> bool:
        return True

    def masks(self, seats: object) -> None:
        return None


def pack_plan(plan: Plan) -> bytes:
    """Without what only sampling needs."""
    spans = [
        {index: (span.start, span.stop) for index, span in each.items()}
        for each in (plan.scored, plan.shown, plan.routed)
    ]
    drafts = plan.drafts and (plan.drafts.counts, plan.drafts.tokens)
    columns = plan.seats, plan.starts, plan.ends, plan.draws
    others = plan.mappings, plan.jumps, plan.saves, plan.firsts
    return pack((list(map(seating_fields, plan.seatings)), columns, spans, drafts, *others))


def unpack_plan(data: bytes) -> Plan:
    seatings, (seats, starts, ends, draws), spans, drafts, *others = unpack(data)
    mappings, jumps, saves, firsts = others
    scored, shown, routed = ({n: range(*ends) for n, ends in each.items()} for each in spans)
    return Plan(
        *([seating_of(*each) for each in seatings], mappings, seats, starts, ends, draws),
        scored=scored,
        jumps=jumps,
        saves=saves,
        drafts=drafts and Drafts(*drafts),
        shown=shown,
        routed=routed,
        referee=Agreeing(),
        firsts=firsts,
    )


def seating_fields(seating: Seating) -> tuple[object, ...]:
    media = [(m.start, m.length, m.both_ways, m.grid) for m in seating.request.media]
    inlays = [(at, embeddings.numpy()) for at, embeddings in seating.inlays]
    own = seating.seat, seating.tokens, seating.state, seating.adapter_slot
    return *own, seating.request.second_text, media, inlays


def seating_of(
    seat: int,
    tokens: list[int],
    state: list[int],
    adapter_slot: int,
    second_text: int,
    media: list[Any],
    inlays: list[Any],
) -> Seating:
    spans = [Media(start, length, b"", both, tuple(grid)) for start, length, both, grid in media]
    embeddings = [(at, torch.from_numpy(values)) for at, values in inlays]
    request = Request(tokens, 0, second_text=second_text, media=spans)
    return Seating(seat, request, tokens, state, embeddings, adapter_slot)
