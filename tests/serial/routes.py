import io
import json

import jsonschema

import confser as cs

ROUTES = [
    (cs.to_json, cs.from_json),
    (cs.to_msgpack, cs.from_msgpack),
    (cs.to_yaml, cs.from_yaml),
    (cs.to_dict, cs.from_dict),
]


def twins(config):
    """What comes back through each format, once what is written is seen to fit the class's JSON Schema."""
    schema = json.loads(json.dumps(cs.json_schema(type(config)), allow_nan=False))
    jsonschema.Draft202012Validator(schema).validate(cs.to_dict(config))
    returned = [load(dump(config), type(config)) for dump, load in ROUTES]
    if cs.is_config(config):
        cs.save(file := io.BytesIO(), config)
        assert cs.diff(cs.load(file), returned[0]) == [] and type(cs.load(file)) is type(config)
    return returned


def assert_comes_back(config):
    """By the class's own equality, and by its repr, which also tells a tuple from a list."""
    for twin in twins(config):
        assert twin == config
        assert repr(twin) == repr(config)
