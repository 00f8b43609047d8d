import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from confser.errors import ConfigError, DataError
from confser.preprocessors import ImageScaling, MinMax, Standardize, statistics
from confser.serial import from_json, from_msgpack, to_json, to_msgpack

PEERS = [(Standardize(), StandardScaler()), (MinMax(-1, 3), MinMaxScaler((-1, 3)))]
ALL = [Standardize(), MinMax(-1, 3), ImageScaling(-1, 1)]


@pytest.fixture
def table():
    values = np.random.default_rng(0).normal([0, 50, -3, 0], [1, 10, 0.01, 0], (40, 4))
    values[:, 3] = 0.1
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(("normalizer", "peer"), PEERS)
def test_matches_scikit_learn_however_the_data_is_cut(normalizer, peer, table):
    expected = peer.fit(table).transform(table + 1)
    for batches in (table, iter(np.split(table, [0, 1, 17])), pd.DataFrame(table)):
        assert_allclose(normalizer.fit(batches).transform(table + 1), expected, rtol=1e-12, atol=1e-12)
    assert not normalizer.fitted


@pytest.mark.parametrize(("normalizer", "peer"), PEERS)
@pytest.mark.parametrize("axis", [1, 2, -1])
def test_masked_steps_are_left_out_and_become_zero(normalizer, peer, table, axis):
    mask = np.random.default_rng(1).random((8, 5)) < 0.7
    mask[:2] = False
    x = np.moveaxis(np.where(mask[..., None], table.reshape(8, 5, 4), np.nan), 2, axis)
    fitted = normalizer.fit([(x[:2], mask[:2]), (x[2:], mask[2:])], axis)
    result = np.moveaxis(fitted.transform(x, mask, axis), axis, 2)
    assert_allclose(result[mask], peer.fit_transform(table[mask.ravel()]), atol=1e-12)
    assert not result[~mask].any()


@pytest.mark.parametrize("normalizer", ALL)
def test_revert_undoes_transform_and_neither_touches_its_input(normalizer, table):
    fitted = normalizer.fit(table)
    normalized = fitted.transform(table)
    normalized.flags.writeable = False
    assert_allclose(fitted.revert(normalized), table, atol=1e-12)


@pytest.mark.parametrize("normalizer", ALL)
def test_statistics_are_saved_exactly(normalizer, table):
    fitted = normalizer.fit(table)
    for loaded in (from_json(to_json(fitted)), from_msgpack(to_msgpack(fitted))):
        assert loaded == fitted
        assert_array_equal(loaded.transform(table), fitted.transform(table))


def test_a_dataset_on_disk_is_read_in_pieces(tmp_path, table, monkeypatch):
    monkeypatch.setattr(statistics, "_PIECE_SIZE", 12)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        dataset = file.create_dataset("x", data=table)
        assert max(len(rows) for rows, _ in statistics.read_rows(dataset, 1, [])) == 3
        assert_allclose(Standardize().fit(dataset).std, table.std(axis=0), atol=1e-13)


def test_a_large_mean_does_not_swamp_the_deviation():
    values = 1e9 + np.arange(100.0)
    assert_allclose(Standardize().fit(np.split(values, 10)).std, [np.arange(100).std()], rtol=1e-9)


def test_a_vector_is_one_column():
    assert_array_equal(MinMax().fit(np.array([2, 4])).transform([3, 6]), [0.5, 2.0], strict=True)


def test_min_spread_is_a_floor_for_the_divisor():
    constant = np.ones((3, 1))
    assert Standardize(min_spread=0.25).fit(constant).transform(constant + 1)[0, 0] == 4
    assert MinMax(min_spread=0.25).fit(constant).transform(constant + 1)[0, 0] == 4


def test_pixels_become_float32():
    pixels = np.array([[0, 255]], np.uint8)
    assert_array_equal(ImageScaling(-1, 1).transform(pixels), np.float32([[-1, 1]]), strict=True)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "nothing to fit"),
        ([(np.ones((2, 2)), np.array([[1, 0], [1, 0]]))], "feature 1 has no unmasked value"),
        ([np.ones((2, 2)), np.array([[1, np.nan]])], "feature 1 of batch 1 holds NaN"),
        ([np.ones((2, 2)), np.ones((2, 3))], r"batch 1 has the shape \(2, 3\)"),
        ([[1, 2], [3, 4]], "batch 0 is a list"),
        (np.array([["a"]]), "real numbers"),
        (pd.DataFrame({"a": [1], "b": ["x"]}), "real numbers"),
        ([(np.ones((2, 3, 4)), np.ones((2, 3)))], r"mask of shape \(2, 3\)"),
    ],
)
@pytest.mark.parametrize("normalizer", [Standardize(), MinMax()])
def test_bad_data_is_named(normalizer, batches, message):
    with pytest.raises(DataError, match=message):
        normalizer.fit(batches)


def test_misuse_is_named(table):
    with pytest.raises(ConfigError, match="not fitted"):
        Standardize().transform(table)
    with pytest.raises(DataError, match="fitted to 1 features"):
        Standardize().fit(table[:, :1]).transform(table)
    with pytest.raises(DataError, match="axis 2"):
        Standardize().fit(table, axis=2)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Standardize(np.zeros(2)),
        lambda: Standardize(np.zeros(2), np.ones(3)),
        lambda: Standardize(np.zeros(2), -np.ones(2)),
        lambda: Standardize(np.full(2, np.nan), np.ones(2)),
        lambda: MinMax(1, 1),
        lambda: MinMax(minimum=np.ones(1), maximum=np.zeros(1)),
        lambda: ImageScaling(max_pixel=0),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(ConfigError):
        build()
