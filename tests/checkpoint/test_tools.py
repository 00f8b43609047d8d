import io
import json
import math

import ml_dtypes
import numpy as np
import pytest

import confser
from confser.checkpoint import ArrayInfo, Latest, differences, read_index, save, walk_arrays
from tests.checkpoint.helpers import damage, model, run_python


def test_the_index_reads_no_data(tmp_path):
    path = tmp_path / "a.h5"
    save(path, {"model": model(2), "w": np.ones((2, 3)), "keep": Latest(2)}, metrics={"loss": 0.5})
    damage(path, "w")
    index = read_index(path)
    assert (index.format_version, index.metrics, index.file_bytes) == (2, {"loss": 0.5}, path.stat().st_size)
    assert (index.environment["confser"], index.environment["numpy"]) == (confser.__version__, np.__version__)
    assert index.arrays["model/params/dense0/weight"] == ArrayInfo(np.dtype("f4"), (3, 4))
    assert index.tree["w"].nbytes == 48 and index.tree["model"]["step"] == 2
    assert index.configs["keep"] == {"@class": "confser.Latest", "@version": 1, "count": 2}
    assert index.tables["model/params"].offsets == (0, 12)


def test_a_file_with_unknown_classes_can_be_read_but_not_built(tmp_path):
    save(tmp_path / "a.h5", {"model": model(2)})
    source = """
        import json, sys
        import confser.checkpoint as cs
        raw = cs.load(sys.argv[1], raw=True)["model"]
        bias = cs.load(sys.argv[1], only="*/bias")["model"]["params"]["dense0/bias"]
        print(json.dumps([raw["@blueprint"], cs.read_index(sys.argv[1]).configs["model"], bias.tolist()]))
        cs.load(sys.argv[1])
    """
    result = run_python(source, tmp_path / "a.h5")
    config = {"@class": "tests.checkpoint.ModelConfig", "@version": 1, "rate": 0.1}
    assert json.loads(result.stdout) == [config, config, model(2).params["dense0/bias"].tolist()]
    assert "a.h5, at 'model'" in result.stderr and "raw=True" in result.stderr


def test_walk_arrays_gives_live_arrays_by_path():
    tree = {"model": model(2), "list": [1, np.ones(1)]}
    arrays = dict(walk_arrays(tree))
    assert list(arrays) == [
        "model/params/dense0/weight",
        "model/params/dense0/bias",
        "model/history",
        "list/1",
    ]
    assert arrays["list/1"] is tree["list"][1]


@pytest.mark.parametrize(
    ("a", "b", "count", "largest"),
    [
        (np.array([1.0, 2.0, 3.0]), np.array([1.0, 2.5, 1.0]), 2, 2),
        (np.array([0.0]), np.array([-0.0]), 1, 0),
        (np.array([2**62]), np.array([2**62 + 1]), 1, 1),
        (np.array([-128], "i1"), np.array([127], "i1"), 1, 255),
        (np.array([1], ">i4"), np.array([3], ">i4"), 1, 2),
        (np.array([1], ml_dtypes.bfloat16), np.array([1.5], ml_dtypes.bfloat16), 1, 0.5),
        (np.array([1j]), np.array([3j]), 1, 2),
        (np.array([True]), np.array([False]), 1, 1),
        (np.array(["a"]), np.array(["b"]), 1, None),
        (np.zeros(600_000), np.arange(600_000.0), 599_999, 599_999),
        (np.zeros(2), np.zeros(3), None, None),
        (np.zeros(2, "i8"), np.zeros(2), None, None),
        (0.0, -0.0, None, 0),
        (1, 1.0, None, 0),
        (1, True, None, 0),
        (3, 5, None, 2),
        ("a", None, None, None),
        ([1], (1,), None, None),
        ([1], [1, 2], None, None),
        (Latest(1), Latest(2), None, None),
    ],
)
def test_each_difference_has_a_path_and_a_size(a, b, count, largest):
    (found,) = differences({"x": a}, {"x": b})
    assert (found.path, found.count, found.largest) == ("x", count, largest)
    assert differences({"x": a}, {"x": a}) == []


def test_nans_equal_themselves_and_layout_does_not_count():
    array = np.array([[np.nan, 1.0], [2.0, 3.0]])
    assert differences([array, math.nan], [np.asfortranarray(array), math.nan]) == []
    assert math.isnan(differences(array, np.ones((2, 2)))[0].largest)


def test_differences_reach_into_objects():
    a, b = model(1), model(1, rate=0.2)
    b.params["dense0/bias"][0] = a.params["dense0/bias"][0] + np.float32(1)
    assert list(map(str, differences({"m": a, "log": [1, 2, 3], "x": 1}, {"m": b, "log": [1, 5, 6]}))) == [
        "'m': config rate: 0.1 -> 0.2",
        "'m/params/dense0/bias': 1 of 4 values differ, by up to 1",
        "'log/1': 2 against 5, and 1 later items differ",
        "'x': only in the first",
    ]


@pytest.mark.parametrize("orders", ["CF", "FC", "FF"])
@pytest.mark.parametrize("first_is_stored", [False, True])
def test_comparing_large_arrays_reads_each_once_whatever_their_orders(orders, first_is_stored):
    class Counted(io.BytesIO):
        def read(self, count):
            counts.append(count)
            return super().read(count)

    counts, values = [], np.arange(2_000_000.0).reshape(1000, 2000)
    first, second = (np.array(values, order=order) for order in orders)
    second[7, 1500] += 3
    save(file := Counted(), {"first": first, "second": second})
    with confser.open(file) as stored:
        (found,) = differences(stored.array("first") if first_is_stored else first, stored.array("second"))
    assert (found.count, found.largest) == (1, 3)
    assert sum(counts) < 1.5 * values.nbytes * (1 + first_is_stored)
