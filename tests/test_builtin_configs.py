"""Holds every class that is registered under "confser." to the same standard."""

import json
from functools import cache

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import confser as cs
from confser.testing import assert_round_trips
from confser.testing.strategies import configs

BUILT_IN = cs.registered_classes("confser")
every_class = pytest.mark.parametrize("cls", BUILT_IN.values(), ids=BUILT_IN.keys())


@cache
def schema():
    return json.loads(json.dumps(cs.json_schema(cs.Config), allow_nan=False))


@every_class
def test_its_tag_is_its_name(cls):
    assert cs.tag_of(cls) == f"confser.{cls.__name__}"


@every_class
@settings(max_examples=10)
@given(data=st.data())
def test_it_round_trips_and_fits_its_json_schema(cls, data):
    config = data.draw(configs(cls))
    assert_round_trips(config)
    own_schema = {"$ref": f"#/$defs/{cs.tag_of(cls)}", "$defs": schema()["$defs"]}
    validator = jsonschema.Draft202012Validator(own_schema)
    validator.validate(cs.to_dict(config))
    assert not validator.is_valid(cs.to_dict(config) | {"no_such_field": 1})


def test_the_json_schema_is_valid():
    jsonschema.Draft202012Validator.check_schema(schema())
