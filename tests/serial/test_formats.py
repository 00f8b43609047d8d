import copy
import json
import math
import re

import jsonschema
import marshmallow
import ml_dtypes
import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from confser.errors import ConfigError
from confser.serial import (
    Opaque,
    from_dict,
    from_json,
    from_msgpack,
    json_schema,
    marshmallow_schema,
    texts,
    to_dict,
    to_json,
    to_msgpack,
)
from confser.serial.problems import MAX_DEPTH
from confser.testing import assert_round_trips
from confser.testing.strategies import configs
from tests.serial.test_fields import RICH
from tests.serial.zoo import Curve, Everything, Flat, Later, Plan, Ramp, Step


def test_every_field_is_written_in_declared_order():
    assert to_json(Ramp(2, label="é")) == (
        '{\n  "@class": "zoo.Ramp",\n  "@version": 1,\n  "label": "é",\n  "start": 2,\n  "stop": 10,\n'
        '  "then": null\n}'
    )


def test_both_formats_hold_the_same_standard_tree():
    assert json.loads(to_json(RICH), parse_constant=pytest.fail) == to_dict(RICH)
    assert msgpack.unpackb(to_msgpack(RICH)) == to_dict(RICH)
    assert to_dict(RICH)["by_step"] == {"3": -0.0}


@pytest.mark.parametrize("cls", [Everything, Plan, Later])
@given(data=st.data())
def test_any_config_round_trips(cls, data):
    assert_round_trips(data.draw(configs(cls)))


@pytest.mark.parametrize("dtype", ["bool", "uint64", "float16", "float32", "complex64", ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3), (9, 9)])
def test_arrays_keep_their_bits(dtype, shape):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, size, "uint8")
    array = raw.view(dtype).reshape(shape).T
    loaded = from_json(to_json(Everything(array=array))).array
    assert (loaded.dtype, loaded.shape, loaded.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_large_and_small_integers_in_one_array_stay_exact():
    array = np.array([2**64 - 1, 1], "uint64")
    assert from_json(to_json(Everything(array=array))).array.tolist() == [2**64 - 1, 1]


def test_data_that_looks_like_markup_stays_data():
    extras = {"a": {"@class": "zoo.Flat"}, "b": {"@float": "nan"}, "c": {1: "x", "1": "y"}, "@map": ()}
    assert from_msgpack(to_msgpack(Everything(extras=extras))).extras == extras


def test_lists_and_mappings_of_configs_are_documents():
    document = {"a": [Flat(), Step()], "b": {2: Flat(2)}}
    assert from_json(to_json(document)) == document
    with pytest.raises(ConfigError, match='"@class" key'):
        from_json('{"value": 1}')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_load_however_an_editor_saved_them(encoding):
    text = '{"$schema": "curve.json",\r\n"@class": "zoo.Flat", "label": "é", "value": 2}\r\n'
    assert from_json(text.encode(encoding)) == from_json("\ufeff" + text) == Flat(2.0, label="é")


def test_all_faults_come_in_one_report():
    text = """{"@class": "zoo.Plan", "steps": [
        {"@class": "zoo.Step", "bta": 0.5, "size": 1, "size": 2},
        {"@class": "zoo.Step", "beta": 1.5, "rate": {"@class": "zoo.Rmp"}},
        {"@class": "zoo.Step", "beta": 1e999, "rate": {"@class": "zoo.Ramp"}},
        {"@class": "zoo.Step", "rate": {"@class": "zoo.Ramp", "start": 11}},
        {"@class": "zoo.Step", "@version": 3},
        {"rate": {"value": 0.5}}]}"""
    with pytest.raises(ConfigError) as caught:
        from_json(text)
    expected = [
        "9 problems:",
        "steps[0].bta: Step has no such field; did you mean 'beta'?",
        "steps[0].size: this key is given more than once",
        "steps[1].beta: 1.5 is not below 1",
        "steps[1].rate: unknown tag 'zoo.Rmp'; did you mean 'zoo.Ramp'",
        "steps[2].beta: '1e999' is too large for a float",
        "steps[2].rate.start: missing; Ramp needs an integer here",
        "steps[3].rate: stop (10) must be after start (11)",
        "steps[4]: zoo.Step was written as version 3, but the installed class is version 1",
        "steps[5].rate: {'value': ...} needs a \"@class\" key that names a Curve",
    ]
    for line, start in zip(str(caught.value).splitlines(), expected, strict=True):
        assert line.strip().startswith(start)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('{\n  "a": }', "line 2, column 8"),
        ('{"a": 1,}', "comma"),
        ('{// note\n"a": 1}', "JSON has no comments"),
        (" ", "empty"),
        ('{"a": "é"}'.encode("cp1252"), "save the file as UTF-8"),
        ("9" * 5000, "not valid JSON"),
        ("[" * 100_000, "nested more than"),
        (None, "not JSON text"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_json_names_its_cause(data, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        from_json(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (to_msgpack(Flat())[:-1], "incomplete"),
        (to_msgpack(Flat()) + b"1", "extra data"),
        (b"\x91" * 100_000, "nested more than"),
        (b"\xdd\xff\xff\xff\xff", "exceeds"),
        (msgpack.packb({"@class": "zoo.Flat", "value": msgpack.ExtType(1, b"")}), "extension type 1"),
        (b"\x83\xa6@class\xa8zoo.Flat\xa5value\x01\xa5value\x02", "value: this key is given more than once"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_msgpack_names_its_cause(data, message):
    with pytest.raises(ConfigError, match=message):
        from_msgpack(data)


def test_messages_are_short_and_hold_no_control_characters():
    with pytest.raises(ConfigError) as caught:
        from_dict({"@class": "zoo.Flat", **{f"\x1b[2J{n}" + "x" * 1000: 1 for n in range(500)}})
    assert "\x1b" not in str(caught.value)
    assert str(caught.value).startswith("500 problems, of which these are the first 50:")
    assert len(str(caught.value)) < 10_000


def test_whatever_is_written_can_be_read_at_the_depth_limit():
    config = Later()
    for _ in range(MAX_DEPTH - 1):
        config = Later(config)
    assert from_json(to_json(config)) == config
    with pytest.raises(ConfigError, match="nested more than"):
        to_json(Later(config))
    with pytest.raises(ConfigError, match="nested more than"):
        from_dict([to_dict(config)])


def test_a_list_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    for build in (from_dict, to_dict, lambda value: Everything(extras={"a": value})):
        with pytest.raises(ConfigError, match="nested more than"):
            build(loop)


def test_the_size_limit_holds_both_ways(monkeypatch):
    text, packed = to_json(RICH), to_msgpack(RICH)
    monkeypatch.setattr(texts, "MAX_BYTES", 100)
    for function, argument in [
        (to_json, RICH),
        (to_msgpack, RICH),
        (from_json, text),
        (from_msgpack, packed),
    ]:
        with pytest.raises(ConfigError, match="the limit is 100"):
            function(argument)


def test_an_unknown_class_loads_on_request_and_writes_back_unchanged():
    inner = {"@class": "zoo.Slope", "start": {"@float": "inf"}}
    unknown = {"x": [inner], "@class": "gone.Curve", "@version": 7, "y": {"@map": [[1, 2.0]]}}
    tree = to_dict(Step()) | {"rate": unknown}
    loaded = from_dict(tree, opaque=True)
    assert isinstance(loaded.rate, Opaque)
    assert (loaded.rate.tag, loaded.rate.version, list(loaded.rate.fields)) == ("gone.Curve", 7, ["x", "y"])
    assert to_json(loaded) == json.dumps(tree, indent=2)
    assert copy.deepcopy(loaded) == loaded


WORDS = st.sampled_from(
    [
        *("@class", "@version", "@float", "@int", "@bytes", "@array", "@map", "dtype", "shape", "data"),
        *("zoo.Everything", "zoo.Flat", "zoo.Ramp", "nan", "float32", "bfloat16", "value", "start", "1"),
    ]
)
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.binary() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


def places(tree):
    for key in range(len(tree)) if isinstance(tree, list) else tree if isinstance(tree, dict) else ():
        yield tree, key
        yield from places(tree[key])


def refused_or_sound(load, data, opaque):
    try:
        loaded = load(data, opaque=opaque)
    except ConfigError:
        return
    assert from_json(to_json(loaded), opaque=opaque) == loaded


@settings(max_examples=500)
@given(st.data(), JUNK, st.booleans())
def test_a_damaged_tree_gives_a_config_error_or_a_sound_config(data, junk, opaque):
    tree = to_dict([RICH, Everything(array=[1, 2], by_pair={(1, 2): "red"})])
    holder, key = data.draw(st.sampled_from(list(places(tree))))
    holder[key] = junk
    refused_or_sound(from_dict, tree, opaque)


@pytest.mark.parametrize(
    ("dump", "load"), [(lambda c: to_json(c).encode(), from_json), (to_msgpack, from_msgpack)]
)
def test_damaged_bytes_give_a_config_error_or_a_sound_config(dump, load):
    rng, clean = np.random.default_rng(0), dump(RICH)
    for position in range(len(clean)):
        damaged = clean[:position] + rng.bytes(rng.integers(3)) + clean[position + 1 :]
        refused_or_sound(load, damaged, opaque=position % 2 == 0)


@pytest.mark.parametrize("cls", [Everything, Plan, Curve])
def test_json_schema_accepts_what_is_written(cls):
    schema = json.loads(json.dumps(json_schema(cls), allow_nan=False))
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)

    @given(configs(cls))
    def accepts(config):
        validator.validate(to_dict(config))

    accepts()


@pytest.mark.parametrize(
    "step",
    [
        {"beta": 1},
        {"bta": 0.5},
        {"size": [1, 0]},
        {"size": 1.5},
        {"@version": 2},
        {"rate": {"@class": "zoo.Step"}},
        {"rate": {"@class": "zoo.Ramp"}},
        {"rate": {"value": 1}},
    ],
    ids=str,
)
def test_json_schema_refuses_what_loading_refuses(step):
    validator = jsonschema.Draft202012Validator(json_schema(Step))
    assert validator.is_valid({"@class": "zoo.Step", "rate": {"@class": "zoo.Slope", "start": 1}})
    assert not validator.is_valid({"@class": "zoo.Step", **step})
    with pytest.raises(ConfigError):
        from_dict({"@class": "zoo.Step", **step})


def test_the_marshmallow_schema_nests_in_a_users_own():
    request = marshmallow.Schema.from_dict({"step": marshmallow.fields.Nested(marshmallow_schema(Step))})()
    step = Step(Flat(math.inf))
    assert request.dump({"step": step}) == {"step": to_dict(step)}
    assert request.load({"step": to_dict(step)}) == {"step": step}
    assert request.validate({"step": {"@class": "zoo.Step", "beta": 2}}) == {
        "step": {"beta": ["2.0 is not below 1"]}
    }
