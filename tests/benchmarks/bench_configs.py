"""The JSON round trip of a deep network's config, and the time to import confser."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
from typing import Annotated, Literal

import marshmallow
import pydantic
from marshmallow import fields
from marshmallow.validate import Range

import confser as cs
from confser.serial.field_base import Field
from tests.benchmarks.harness import race, report

# Every contender has four tagged objects in a layer, and writes indented JSON.
INDENT = 2


class Part(cs.Config):
    pass


@cs.register("bench.Leaky")
class Leaky(Part):
    slope: float


@cs.register("bench.Normal")
class Normal(Part):
    mean: float
    stddev: Annotated[float, Range(min=0)]


@cs.register("bench.Penalty")
class Penalty(Part):
    strength: Annotated[float, Range(min=0)]


@cs.register("bench.Dense")
class Dense(Part):
    name: str
    units: Annotated[int, Range(min=1)]
    bias: bool
    activation: Part
    init: Part
    penalty: Part


def arguments(layers, leaky, normal, penalty):
    for index in range(layers):
        yield {
            "name": f"dense_{index}",
            "units": 64,
            "bias": True,
            "activation": leaky(slope=0.1),
            "init": normal(mean=0.0, stddev=0.05),
            "penalty": penalty(strength=0.01),
        }


def checked(round_trip, network):
    assert round_trip() == network
    return round_trip


def with_confser(layers):
    network = [Dense(**each) for each in arguments(layers, Leaky, Normal, Penalty)]
    return checked(lambda: cs.from_json(cs.to_json(network, indent=INDENT)), network)


def with_marshmallow(layers):
    schemas, classes = {}, {}

    class Tagged(Field):
        def _serialize(self, value, attr, obj, **kwargs):
            tag = type(value).__name__
            return {"@class": tag, "@version": 1, **schemas[tag].dump(value)}

        def _deserialize(self, value, attr, data, **kwargs):
            tag, _ = value.pop("@class"), value.pop("@version")
            return classes[tag](**schemas[tag].load(value))

    def declare(tag, **declared):
        schemas[tag] = marshmallow.Schema.from_dict(declared)()
        classes[tag] = dataclasses.make_dataclass(tag, list(declared), frozen=True)
        return classes[tag]

    leaky = declare("Leaky", slope=fields.Float())
    normal = declare("Normal", mean=fields.Float(), stddev=fields.Float(validate=Range(min=0)))
    penalty = declare("Penalty", strength=fields.Float(validate=Range(min=0)))
    dense = declare(
        "Dense",
        name=fields.String(),
        units=fields.Integer(strict=True, validate=Range(min=1)),
        bias=fields.Boolean(),
        activation=Tagged(),
        init=Tagged(),
        penalty=Tagged(),
    )
    network = {"layers": [dense(**each) for each in arguments(layers, leaky, normal, penalty)]}
    schema = marshmallow.Schema.from_dict({"layers": fields.List(Tagged())})()
    return checked(lambda: schema.loads(schema.dumps(network, indent=INDENT)), network)


def with_pydantic(layers):
    def declare(tag, **declared):
        return pydantic.create_model(tag, tag=(Literal[tag], tag), version=(int, 1), **declared)

    leaky = declare("Leaky", slope=float)
    normal = declare("Normal", mean=float, stddev=pydantic.NonNegativeFloat)
    penalty = declare("Penalty", strength=pydantic.NonNegativeFloat)
    part = Annotated[leaky | normal | penalty, pydantic.Field(discriminator="tag")]
    dense = declare(
        "Dense", name=str, units=pydantic.PositiveInt, bias=bool, activation=part, init=part, penalty=part
    )
    network = [dense(**each) for each in arguments(layers, leaky, normal, penalty)]
    adapter = pydantic.TypeAdapter(list[dense])
    return checked(lambda: adapter.validate_json(adapter.dump_json(network, indent=INDENT)), network)


def as_dataclasses(part_of, units, stddev, **header):
    """The same four classes. pydantic needs the tag and the version as fields."""

    def declare(tag, **declared):
        fields = [*declared.items(), *((name, *make(tag)) for name, make in header.items())]
        return dataclasses.make_dataclass(tag, fields)

    parts = [
        declare("Leaky", slope=float),
        declare("Normal", mean=float, stddev=stddev),
        declare("Penalty", strength=stddev),
    ]
    part = part_of(parts[0] | parts[1] | parts[2])
    return declare("Dense", name=str, units=units, bias=bool, activation=part, init=part, penalty=part), parts


def with_adopted_dataclasses(layers):
    dense, parts = as_dataclasses(
        lambda union: union, Annotated[int, Range(min=1)], Annotated[float, Range(min=0)]
    )
    for cls in (dense, *parts):
        cs.register(f"adopted.{cls.__name__}")(cls)
    network = [dense(**each) for each in arguments(layers, *parts)]
    return checked(lambda: cs.from_json(cs.to_json(network, indent=INDENT), list[dense]), network)


def with_type_adapter(layers):
    dense, parts = as_dataclasses(
        lambda union: Annotated[union, pydantic.Field(discriminator="tag")],
        pydantic.PositiveInt,
        pydantic.NonNegativeFloat,
        tag=lambda tag: (Literal[tag], tag),
        version=lambda _: (int, 1),
    )
    network = [dense(**each) for each in arguments(layers, *parts)]
    adapter = pydantic.TypeAdapter(list[dense])
    return checked(lambda: adapter.validate_json(adapter.dump_json(network, indent=INDENT)), network)


def with_keras(layers):
    """Keras has no config objects, so its load also makes the layers, though not their weights."""
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    network = [
        keras.layers.Dense(
            64,
            kernel_initializer=keras.initializers.RandomNormal(),
            kernel_regularizer=keras.regularizers.L2(),
        )
        for _ in range(layers)
    ]

    def round_trip():
        text = json.dumps(keras.saving.serialize_keras_object(network), indent=INDENT)
        return keras.saving.deserialize_keras_object(json.loads(text))

    return round_trip


def python(code):
    return lambda: subprocess.run([sys.executable, "-c", code], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    makers = {
        "confser": with_confser,
        "marshmallow by hand": with_marshmallow,
        "pydantic": with_pydantic,
        "Keras": with_keras,
    }
    times = race({name: make(options.layers) for name, make in makers.items()}, options.rounds)
    report(
        f"JSON round trip of {options.layers} layers",
        times,
        {"marshmallow by hand": 1, "pydantic": 0.7, "Keras": 6},
    )

    peer = "pydantic's TypeAdapter"
    contenders = {
        "confser": with_adopted_dataclasses(options.layers),
        peer: with_type_adapter(options.layers),
    }
    report("the same as adopted dataclasses", race(contenders, options.rounds), {peer: 0.5})

    # `import confser` alone loads nothing, so it is timed with the first use of a name.
    peer = "numpy, marshmallow and msgpack"
    for work, name, targets in [("configs", "to_json", {peer: 1 / 1.5}), ("everything", "Trainer", None)]:
        imports = {
            "confser": python(f"import confser; confser.{name}"),
            peer: python("import numpy, marshmallow, msgpack"),
        }
        report(f"start Python and import confser's {work}", race(imports, options.rounds), targets)


if __name__ == "__main__":
    main()
