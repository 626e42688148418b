"""JSON bodies from the schemas of msgspec structs: valid ones, and ones with something broken."""

import copy
import json
import math
import re

import msgspec
from hypothesis import strategies as st

EDGES = [sign * 2**bits + by for bits in (31, 32, 63, 64) for sign in (1, -1) for by in (-1, 0)]
NUMBERS = [-1, 0, 1, 299, 300, 506, 512, *EDGES, 10**400, 0.5, -0.0, 5e-324, 1e30, 1e308]
TEXTS = [
    "",
    "\0",
    "\ud800",
    "a\udfffb",
    "\U0001f600",
    "a:b",
    "%s{0}",
    "<eos>",
    "x" * 1025,
    "9" * 5000,
]
SCALARS = st.one_of(
    st.sampled_from([None, True, False, math.nan, math.inf, -math.inf]),
    st.sampled_from(NUMBERS),
    st.sampled_from(TEXTS),
    # `encode` expands it. Near Python's recursion limit, a value passes some layers and not others.
    (st.integers(940, 1000) | st.sampled_from([100, 400, 10**5])).map("<nested {}>".format),
)
KEYS = st.sampled_from([*TEXTS, "-1", "1", "role", "content", "type", "text", "function", "self"])
ANYTHING = st.one_of(
    SCALARS,
    st.lists(SCALARS | st.lists(SCALARS, max_size=2), max_size=3),
    st.dictionaries(KEYS, SCALARS, max_size=2),
)


def properties(struct):
    _, definitions = msgspec.json.schema_components([struct])
    return definitions[struct.__name__]["properties"]


def valid(struct, hints):
    """`hints` has, by name, the fields whose schema says too little."""
    (root,), definitions = msgspec.json.schema_components([struct])

    def values(schema):
        if "$ref" in schema:
            return values(definitions[schema["$ref"].rpartition("/")[2]])
        if "enum" in schema:
            return st.sampled_from(schema["enum"])
        if "anyOf" in schema:
            return st.one_of(*map(values, schema["anyOf"]))
        match schema.get("type"):
            case "object" if "properties" in schema:
                fields = schema["properties"].items()
                fields = {name: hints[name] if name in hints else values(s) for name, s in fields}
                return objects(fields, schema["required"])
            case "object":
                keys = st.integers(0, 20).map(str)
                return st.dictionaries(
                    keys, values(schema.get("additionalProperties", {})), max_size=3
                )
            case "array":
                return st.lists(
                    values(schema["items"]), min_size=schema.get("minItems", 0), max_size=3
                )
            case "integer":
                bounds = [schema[key] for key in ("minimum", "maximum") if key in schema]
                small = st.integers(max(schema.get("minimum", 0), -1), 8)
                return small | st.sampled_from(bounds) if bounds else small
            case "number":
                least = schema.get("minimum", schema.get("exclusiveMinimum"))
                open_below = "exclusiveMinimum" in schema
                return st.floats(least, schema.get("maximum"), exclude_min=open_below)
            case "string":
                return st.text(min_size=schema.get("minLength", 0), max_size=20)
            case "boolean":
                return st.booleans()
            case "null":
                return st.none()
        assert schema.keys() <= {"default"}, f"no strategy for {schema}"
        return st.integers() | st.text(max_size=5)

    return values(root)


@st.composite
def objects(draw, fields, required):
    """With a few of the optional fields, since all at once would hardly ever agree."""
    some = draw(st.lists(st.sampled_from(list(fields)), max_size=5, unique=True))
    return {name: draw(fields[name]) for name in [*required, *some]}


def merged(*parts):
    return st.tuples(*parts).map(lambda drawn: {k: v for part in drawn for k, v in part.items()})


def places(value):
    """Each (container, key) in a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@st.composite
def broken(draw, bodies, names):
    """Replaces one value at any depth, or adds one under any of the route's `names`."""
    holder = [copy.deepcopy(draw(bodies))]
    taken = list(places(holder))
    container, key = draw(st.sampled_from(taken[::-1]))
    if draw(st.booleans()):
        container = draw(st.sampled_from([c[k] for c, k in taken if isinstance(c[k], dict)]))
        key = draw(st.sampled_from(names) | KEYS)
    value = draw(ANYTHING)
    # Hundreds of answers are valid, and slow.
    container[key] = 2 if key == "n" and value in range(9, 4097) else value
    return holder[0]


def encode(body):
    def nest(match):
        return "[" * int(match[1]) + "]" * int(match[1])

    return re.sub(r'"<nested (\d+)>"', nest, json.dumps(body)).encode()
