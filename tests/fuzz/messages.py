"""Protobuf messages from their descriptors: plausible ones, and ones with some wild fields."""

import math

from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass
from hypothesis import strategies as st

from tests.fuzz.bodies import ANYTHING, broken, encode
from tests.fuzz.routes import HINTS, IDS, INNER_NAMES, MESSAGES


def integers(least, most):
    edges = [n for n in (least, -1, 0, 299, 300, 512, 2**31 - 1, 2**31, most) if least <= n <= most]
    return st.integers(0, 4), st.sampled_from(edges)


DOUBLES = st.just(math.nan) | st.sampled_from([math.inf, -math.inf, -1.0, 5e-324, 1e30, 1e308])
# The plausible values of each type, and the wild ones.
SCALARS = {
    Field.CPPTYPE_BOOL: (st.booleans(), st.booleans()),
    Field.CPPTYPE_INT32: integers(-(2**31), 2**31 - 1),
    Field.CPPTYPE_INT64: integers(-(2**63), 2**63 - 1),
    Field.CPPTYPE_UINT32: integers(0, 2**32 - 1),
    Field.CPPTYPE_UINT64: integers(0, 2**64 - 1),
    Field.CPPTYPE_DOUBLE: (st.floats(0.01, 1), DOUBLES),
    Field.CPPTYPE_FLOAT: (st.floats(0.01, 1), DOUBLES),
    Field.CPPTYPE_STRING: (
        st.text(min_size=1, max_size=20),
        st.sampled_from(["", "\0", "%s{0}", "\U0001f600" * 5000]),
    ),
}


def as_json(values):
    return values.map(lambda value: encode(value).decode())


VARIABLES, CONVERSATION = HINTS["chat_template_kwargs"], MESSAGES.map(lambda turns: {"": turns})
BROKEN_MESSAGES = broken(CONVERSATION, INNER_NAMES).map(
    lambda body: body[""] if isinstance(body, dict) else body
)
# By name, the fields whose type says too little. A plausible message has them all.
USUAL = {
    "prompt_ids": IDS,
    "token_ids": IDS,
    "ids": IDS,
    "max_new_tokens": st.integers(4, 12),
    "role": st.sampled_from(["user", "assistant"]),
    "n": st.integers(1, 3),
    "messages_json": as_json(MESSAGES),
    "template_kwargs_json": as_json(VARIABLES),
    **dict.fromkeys(["json_schema", "parameters_json"], st.just('{"type": "object"}')),
    "regex": st.sampled_from(["[a-z]+", "forced[0-9]"]),
    **dict.fromkeys(["ebnf", "ebnf_grammar"], st.just('root ::= "a" | "b" root')),
    "structural_tag": st.just('{"structures": [{"begin": "<a>"}], "triggers": ["<"]}'),
    "stop_regex": st.sampled_from([[], ["[xy]z+"]]),
    **dict.fromkeys(["custom_logit_processor", "logit_processor"], st.none()),
    **dict.fromkeys(["adapter", "lora_path", "lora_id", "weights", "routes_start"], st.none()),
    **dict.fromkeys(["routed_dp_rank", "data_parallel_rank"], st.just(0)),
    "custom_params_json": st.none(),
    "tool_call_parser": st.just("hermes"),
    "reasoning_parser": st.just("qwen3"),
}
WILD = {
    # Hundreds of answers are valid, and slow.
    "n": st.sampled_from([0, 4097, 2**32 - 1]),
    "messages_json": as_json(BROKEN_MESSAGES | ANYTHING) | st.text(max_size=5),
    "template_kwargs_json": as_json(ANYTHING) | st.text(max_size=5),
    "custom_params": st.dictionaries(st.text(max_size=3), DOUBLES | st.none(), max_size=2),
}
BYTES = st.binary(max_size=20)
ONE_IN_SIX = st.sampled_from([False] * 5 + [True])


def messages(descriptor, places, wild, **usual):
    """A worker dials addresses and writes to folders, so `places` has such fields' only values."""
    usual = USUAL | usual

    def item(draw, field, odd):
        if field.message_type:
            return fields(draw, field.message_type)
        return draw(BYTES if field.type == Field.TYPE_BYTES else SCALARS[field.cpp_type][odd])

    def value(draw, field, odd):
        wraps_its_namesake = field.message_type and field.name in field.message_type.fields_by_name
        if field.name in (hints := WILD if odd else usual) and not wraps_its_namesake:
            return draw(hints[field.name])
        if not field.is_repeated:
            return item(draw, field, odd)
        items = [item(draw, field, odd) for _ in range(draw(st.integers(1, 3)))]
        if field.message_type and field.message_type.GetOptions().map_entry:
            kind = GetMessageClass(field.message_type)
            return {entry.key: entry.value for entry in (kind(**item) for item in items)}
        return items

    def fields(draw, descriptor):
        choices = [list(group.fields) for group in descriptor.oneofs if len(group.fields) > 1]
        chosen = [draw(st.sampled_from(group)) for group in choices]
        chosen = [f for f in chosen if f.containing_oneof.name != "constraint" or draw(ONE_IN_SIX)]
        # More would mostly be refused for the first of them.
        any_field = st.sampled_from([None, *descriptor.fields])
        odd, given = [draw(any_field), draw(any_field)] if wild else [], {}
        for field in descriptor.fields:
            if field.name in places:
                given[field.name] = draw(st.sampled_from(places[field.name]))
            elif field not in chosen and any(field in group for group in choices):
                continue
            elif field in odd:
                if not draw(ONE_IN_SIX):
                    given[field.name] = value(draw, field, True)
            elif field.name in usual or field in chosen or draw(st.booleans()):
                given[field.name] = value(draw, field, False)
        return given

    @st.composite
    def whole(draw):
        return GetMessageClass(descriptor)(**fields(draw, descriptor))

    return whole()
