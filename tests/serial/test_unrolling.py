"""Each quick way against the plain one that it stands for."""

import copy
import json
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from marshmallow import ValidationError
from marshmallow.validate import Length, Range

import confser as cs
from confser.serial.class_schemas import schema_of
from confser.serial.json_text import decode_json, parse_json
from confser.serial.reader import Reader
from confser.serial.tree import decode
from confser.testing.strategies import configs
from tests.serial.test_adopted import Adam, Model
from tests.serial.zoo import Curve, Everything, Flat, Ramp, Step


@cs.register("unrolled.Mixed")
@dataclass
class Mixed:
    share: Annotated[float, Range(min=0, max=1, max_inclusive=False)] = 0.5
    count: Annotated[int | None, Range(min=1)] = None
    name: Annotated[str, Length(max=2)] = ""
    mode: Literal["a", 1] | str | float = "a"
    part: Model | Curve | None = None
    optimizer: Adam | None = None


VALUES = st.sampled_from(
    [
        *(
            None,
            True,
            0,
            1,
            -1,
            2**70,
            0.0,
            0.5,
            1.0,
            -0.5,
            float("nan"),
            float("inf"),
            "a",
            "abc",
            "é",
            "\ud800",
        ),
        *([], {}, {"rate": 1}, {"@value": 1}, Flat(), Model(0), Step(), Adam()),
        *map(cs.to_dict, (Flat(), Model(), Step())),
    ]
)


def outcome(function, *arguments):
    try:
        return repr(function(*copy.deepcopy(arguments)))
    except (ValidationError, cs.ConfigError) as error:
        return str(error)


@pytest.mark.parametrize("cls", [Mixed, Everything, Step, Ramp])
def test_an_unrolled_schema_gives_the_same_values_and_faults(cls):
    schema = schema_of(cls)
    load, write = schema.unrolled()

    @settings(max_examples=300 if cls is Mixed else 60)
    @given(configs(cls), st.dictionaries(st.sampled_from([*schema.fields, "other"]), VALUES, max_size=2))
    def agree(config, changes):
        tree = decode(cs.to_dict(config)) | changes
        assert outcome(load, tree, Reader()) == outcome(schema.load_any, tree, Reader())
        if cls is Mixed:
            vars(config).update(changes)
        assert outcome(write, config) == outcome(schema.write_any, config)

    agree()


PIECES = ['"a"', '"a"', '":"', '"\\u003a"', '"\\u0061"', '"@float"', '"\\u0040int"']
JSON = st.recursive(
    st.sampled_from([*PIECES, '"nan"', '"1"', "1e999", "NaN", "-0.0", "1e-7", str(2**70), str(-(2**63) - 1)]),
    lambda inner: st.lists(st.tuples(st.sampled_from(PIECES), inner), max_size=3).map(
        lambda pairs: "{" + ", ".join(map(": ".join, pairs)) + "}"
    ),
    max_leaves=5,
)


@settings(max_examples=300)
@given(JSON)
def test_the_quick_parse_misses_no_repeated_key_or_wrapped_value(text):
    assert repr(decode_json(text)) == repr(decode(parse_json(text)))


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_float_is_written_with_all_its_bits(number):
    assert json.loads(cs.to_json(Flat(number)))["value"].hex() == number.hex()
