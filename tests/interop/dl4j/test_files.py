"""Arrays, normalizers, and files that are damaged or something else."""

import io
import json
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import confser as cs
from confser.interop import dl4j
from tests.interop.dl4j.building import array_bytes, chain, java, layer, model_zip, output, text

CONFIG = chain(output(2, 2))
VALUES = np.arange(6, dtype=np.float32)


@pytest.mark.parametrize("mode", ["JAVACPP", "LONG_SHAPE", "MIXED_DATA_TYPES"])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i4"])
def test_an_array_is_read_by_its_strides(mode, dtype):
    values = np.arange(24, dtype=dtype).reshape(2, 3, 4).transpose(1, 2, 0)
    assert_array_equal(dl4j.read_array(io.BytesIO(array_bytes(values, mode))), values, strict=True)


def test_strides_that_leave_the_data_are_refused():
    data = array_bytes(VALUES).replace(struct.pack(">qq", 6, 1), struct.pack(">qq", 6, 9), 1)
    with pytest.raises(cs.CorruptCheckpointError, match="strides"):
        dl4j.read_array(io.BytesIO(data))


def standardizer():
    statistics = array_bytes(np.array([[1.0, 2.0]])) + array_bytes(np.array([[2.0, 4.0]]))
    return text("NORMALIZER") + struct.pack(">i", 1) + text("STANDARDIZE") + b"\0" + statistics


def test_a_normalizer_is_read_alone_and_applied_in_a_model():
    assert_allclose(dl4j.read_normalizer(io.BytesIO(standardizer())).features.transform([[3, 10]]), [[1, 2]])
    run = dl4j.load(model_zip(CONFIG, VALUES, entries={"normalizer.bin": standardizer()}))
    assert_allclose(run.predict(np.array([[3, 10]])), [[6, 13]])


def test_a_normalizer_runs_along_axis_1_even_with_channels_last(tmp_path):
    config = chain(layer("RnnOutputLayer", 2, 2, lossFn=java("LossMSE"), rnnDataFormat="NWC"))
    identity = np.array([1, 0, 0, 1, 0, 0], np.float32)
    dl4j.load(model_zip(config, identity, entries={"normalizer.bin": standardizer()})).save(
        tmp_path / "run.h5"
    )
    # The first step has mean 1 and deviation 2, and the second 2 and 4.
    assert_allclose(cs.load(tmp_path / "run.h5").predict(np.array([[[3, 5], [10, 14]]])), [[[1, 2], [2, 3]]])


def early_array(shape, strides, buffer, field="real"):
    numbers = struct.pack(f">{1 + 2 * len(shape)}i", len(shape), *shape, *strides)
    return numbers + text("float") + text(field) + buffer


BARE_VALUES = VALUES.astype(">f4").tobytes()
EARLY_BUFFER = text("HEAP") + struct.pack(">i", 6) + text("FLOAT") + BARE_VALUES


def test_an_array_from_before_0_4_is_read_by_its_strides():
    data = early_array((2, 3), (1, 2), EARLY_BUFFER)
    assert dl4j.kind_of(io.BytesIO(data)) == "array"
    assert dl4j.read_array(io.BytesIO(data)).tolist() == [[0, 2, 4], [1, 3, 5]]
    with pytest.raises(cs.CorruptCheckpointError, match="damaged"):
        dl4j.read_array(io.BytesIO(data[:-1]))
    with pytest.raises(cs.CheckpointError, match="too old"):
        dl4j.load(model_zip(CONFIG, data))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (early_array((2, 3), (3, 1), BARE_VALUES), "too old"),
        (early_array((1, 3), (2, 2), EARLY_BUFFER, "complex"), "too old"),
        (early_array((1, 3), (1, 1), EARLY_BUFFER), "too old"),
        (b"\xac\xed\0\5sr", "Java object stream"),
    ],
)
def test_a_sound_array_that_cannot_be_read_is_not_called_damaged(data, message):
    with pytest.raises(cs.CheckpointError, match=message) as caught:
        dl4j.read_array(io.BytesIO(data))
    assert not isinstance(caught.value, cs.CorruptCheckpointError)


@pytest.mark.parametrize(
    "read",
    [dl4j.load, dl4j.read_config, dl4j.read_weights, dl4j.read_array, dl4j.read_normalizer, dl4j.kind_of],
)
def test_a_folder_is_called_one(read, tmp_path):
    with pytest.raises(cs.CheckpointError, match="is a folder"):
        read(tmp_path)


def test_java_objects_are_skipped_and_reported():
    entries = dict.fromkeys(["updater.bin", "normalizer.bin"], b"\xac\xed\0\5")
    with pytest.warns(cs.ConfserWarning, match="normalized by hand"):
        run = dl4j.load(model_zip(CONFIG, VALUES, entries=entries))
    assert "'updater.bin' was skipped" in str(dl4j.report(run))


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (model_zip(CONFIG, VALUES).getvalue(), "model"),
        (array_bytes(VALUES), "array"),
        (standardizer(), "normalizer"),
        *((json.dumps(CONFIG).encode(code), "configuration") for code in ("utf-8", "utf-8-sig", "utf-16")),
        (cs.to_json(cs.Adam()).encode(), None),
        (b"", None),
    ],
    ids=range(8),
)
def test_files_are_told_apart_by_content(data, kind):
    assert dl4j.kind_of(io.BytesIO(data)) == kind
    if kind in ("model", "configuration"):
        assert dl4j.load(io.BytesIO(data)).params["layer0/weight"].shape == (2, 2)
    else:
        with pytest.raises(cs.CheckpointError, match="model"):
            dl4j.load(io.BytesIO(data))


@pytest.mark.parametrize(
    ("coefficients", "state", "message"),
    [
        (VALUES[:5], None, "holds 5 values, but the configuration needs 6"),
        (VALUES, VALUES, "updaterState.bin .* needs 12"),
        (np.zeros(10**6, np.float32), None, "holds 1000000 values"),
        (array_bytes(VALUES) + bytes(10**6), None, "more data follows"),
        (array_bytes(VALUES)[:-1], None, "announces 6"),
        (None, None, "has no coefficients.bin"),
    ],
    ids=range(6),
)
def test_a_length_that_disagrees_with_the_config_is_refused(coefficients, state, message):
    with pytest.raises(cs.CorruptCheckpointError, match=message):
        dl4j.load(model_zip(CONFIG, coefficients, state))


def test_damage_anywhere_gives_a_clear_error_or_the_same_values():
    data = model_zip(CONFIG, VALUES).getvalue()
    for position in range(len(data)):
        flipped = data[:position] + bytes([data[position] ^ 0x55]) + data[position + 1 :]
        for damaged in (data[:position], flipped):
            try:
                run = dl4j.load(io.BytesIO(damaged))
            except cs.ConfserError:
                continue
            assert_array_equal(run.params["layer0/bias"], [4, 5])


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from places(value)


@pytest.mark.parametrize("wrong", [None, -1, "text", [1], {"a": 1}])
def test_a_wrong_value_anywhere_gives_no_other_error_than_confsers(wrong):
    config = chain(output(2, 2, idropout=java("Dropout", p=0.5), weightInitFn=java("WeightInitRelu")))
    refused = 0
    for node, key in list(places(config)):
        right, node[key] = node[key], wrong
        try:
            dl4j.load(model_zip(config, VALUES))
        except cs.ConfserError:
            refused += 1
        node[key] = right
    assert refused >= 5


def named_zip(name, encoding):
    text = json.dumps(chain(output(2, 2, layerName=name)), indent=2, ensure_ascii=False)
    return model_zip(text.replace("\n", "\r\n").encode(encoding), VALUES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_in_unicode_need_no_help(encoding):
    assert "Größe 1/bias" in dl4j.load(named_zip("Größe 1", encoding)).params


# The second byte of the Japanese name is that of a backslash.
@pytest.mark.parametrize(("name", "encoding"), [("Größe", "cp1252"), ("输出层", "gbk"), ("表", "shift_jis")])
def test_names_in_a_platforms_character_set_need_its_name(name, encoding):
    file = named_zip(name, encoding)
    with pytest.raises(cs.ConfigError, match=r"character set .* encoding="):
        dl4j.load(file)
    assert f"{name}/bias" in dl4j.load(file, encoding=encoding).params
    assert f"{name}/bias" in dl4j.read_weights(file, encoding=encoding)
    assert dl4j.read_normalizer(file).features is None
