"""Writes small DL4J files, and rewrites real ones."""

import io
import json
import struct
import zipfile

import numpy as np

TYPE_NAMES = {"float16": "HALF", "float32": "FLOAT", "float64": "DOUBLE", "int32": "INT", "int64": "LONG"}


def text(value):
    return struct.pack(">H", len(value)) + value.encode()


def array_bytes(values, mode="MIXED_DATA_TYPES"):
    values = np.asarray(values)
    strides = [stride // values.itemsize for stride in values.strides]
    integer, count = (np.int32, ">i") if mode == "JAVACPP" else (np.int64, ">q")
    info = np.array([values.ndim, *values.shape, *strides, 0, 1, 99], integer)
    return b"".join(
        text(mode)
        + struct.pack(count, part.size)
        + text(TYPE_NAMES[part.dtype.name])
        + part.astype(part.dtype.newbyteorder(">")).tobytes()
        for part in (info, values.ravel("K"))
    )


def model_zip(config, coefficients, state=None, entries=(), mode="MIXED_DATA_TYPES"):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("configuration.json", config if isinstance(config, bytes) else json.dumps(config))
        for name, values in (("coefficients.bin", coefficients), ("updaterState.bin", state)):
            if values is not None:
                archive.writestr(name, values if isinstance(values, bytes) else array_bytes(values, mode))
        for name, data in dict(entries).items():
            archive.writestr(name, data)
    return file


def with_values(path, flat):
    """The model in a zip, with other coefficients."""
    with zipfile.ZipFile(path) as archive:
        return model_zip(json.loads(archive.read("configuration.json")), flat)


def java(name, **fields):
    return {"@class": f"org.deeplearning4j.{name}", **fields}


def adam(rate=0.01, **fields):
    return java("Adam", learningRate=rate, beta1=0.9, beta2=0.999, epsilon=1e-8, **fields)


def layer(name, nin, nout, activation="Identity", **fields):
    usual = {"iupdater": adam(), "regularization": [], "activationFn": java(f"Activation{activation}")}
    return java(name, nin=nin, nout=nout, **usual | fields)


def output(nin, nout, **fields):
    return layer("OutputLayer", nin, nout, **{"lossFn": java("LossMSE")} | fields)


def chain(*layers, **fields):
    return {"confs": [{"layer": one, "seed": 1} for one in layers], "iterationCount": 0, **fields}


def graph(inputs, **vertices):
    """Each vertex is given as (its object, its inputs...). The last is the output."""
    return {
        "networkInputs": list(inputs),
        "networkOutputs": list(vertices)[-1:],
        "vertices": {
            name: one if one["@class"].endswith("Vertex") else java("LayerVertex", layerConf={"layer": one})
            for name, (one, *_) in vertices.items()
        },
        "vertexInputs": {name: sources for name, (_, *sources) in vertices.items()},
    }
