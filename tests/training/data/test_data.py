"""Columns go by name, and changed data is noticed."""

import copy

import numpy as np
import pandas as pd
import pytest

import confser as cs
from confser.training.data import fingerprints
from tests.training.cases import assert_same_run

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal([40, 5e4, 2], [9, 9e3, 1], (40, 3)), columns=["age", "income", "größe"])
Y = pd.DataFrame({"low": X.age / 2, "high": X.income / 100})
X2, Y2 = X[["income", "größe", "age"]], Y[["high", "low"]]


def regression(**changes):
    config = cs.TrainingConfig(
        cs.MSE(), batch_size=8, normalizer=cs.Standardize(), label_normalizer=cs.MinMax()
    )
    model = cs.Sequential([cs.AutoEncoder(4), cs.Dense(2)], input=cs.FeedForward(3))
    return cs.Trainer(model, cs.replace(config, **changes))


def test_a_saved_run_takes_columns_by_name(tmp_path):
    run = regression().fit(X, Y, epochs=1, validation=(X2, Y2))
    plain = regression().fit(X.to_numpy(), Y.to_numpy(), epochs=1, validation=(X.to_numpy(), Y.to_numpy()))
    assert run.metrics == plain.metrics
    run.save(tmp_path / "run.h5")
    loaded = cs.Trainer.load(tmp_path / "run.h5")
    np.testing.assert_array_equal(loaded.predict(X2), plain.predict(X.to_numpy()))
    assert loaded.evaluate(X2, Y2) == plain.evaluate(X.to_numpy(), Y.to_numpy())
    assert loaded.train_batch(X2, Y2) == run.train_batch(X, Y)
    assert_same_run(
        loaded.pretrain(X2, epochs=1).fit(X2, Y2, epochs=2), run.pretrain(X, epochs=1).fit(X, Y, epochs=2)
    )
    normalizer = loaded.normalizers[0][0]
    np.testing.assert_array_equal(normalizer.transform(X2), normalizer.transform(X.to_numpy()))


def test_a_script_resumes_on_reordered_columns(tmp_path):
    regression().fit(X, Y, until_step=3, checkpoints=tmp_path)
    assert_same_run(
        regression().fit(X2, Y2, epochs=2, checkpoints=tmp_path), regression().fit(X, Y, epochs=2)
    )


def test_a_mask_for_each_entry_follows_its_labels():
    run, mask = regression().fit(X, Y, epochs=1), (Y.median() < Y) | [True, False]
    expected = run.evaluate(X, Y, labels_mask=mask.to_numpy())
    for same in (mask, mask[["high", "low"]], mask[["high", "low"]].to_numpy()):
        assert run.evaluate(X, Y2, labels_mask=same) == expected


def test_wrong_columns_are_named():
    run = regression(normalizer=None, label_normalizer=None)
    run.train_batch(X, Y)
    with pytest.raises(cs.DataError, match=r"features.*missing: 'age'; extra: 'Age'"):
        run.predict(X.rename(columns={"age": "Age"}))
    with pytest.raises(cs.DataError, match=r"labels.*extra: 'id'"):
        run.fit(X, Y.assign(id=1), epochs=1)
    twice = X.set_axis(["a", "a", "b"], axis=1)
    with pytest.raises(cs.DataError, match="named twice"):
        regression().fit(twice, Y, epochs=1).predict(twice.iloc[:, ::-1])


def test_each_input_of_a_graph_has_its_own_names():
    model = cs.Graph(
        [cs.Input("a", cs.FeedForward(3)), cs.Input("b", cs.FeedForward(2))],
        [cs.Node("both", cs.Merge(), ["a", "b"]), cs.Node("out", cs.Dense(2), ["both"])],
        ["out"],
    )
    run = cs.Trainer(model, cs.TrainingConfig(cs.MSE())).fit([X, Y], Y, epochs=1)
    np.testing.assert_array_equal(run.predict([X2, Y2]), run.predict([X.to_numpy(), Y.to_numpy()]))


@pytest.mark.parametrize("kind", [cs.Standardize, cs.MinMax])
def test_a_normalizer_takes_columns_by_name(kind):
    plain = kind().fit([X[:9].to_numpy(), X[9:].to_numpy()])
    fitted = cs.from_json(cs.to_json(kind().fit([X[:9], X2[9:]])))
    assert fitted == cs.replace(plain, columns=list(X))
    np.testing.assert_array_equal(fitted.transform(X2), plain.transform(X.to_numpy()))
    np.testing.assert_array_equal(fitted.revert(X2), plain.revert(X.to_numpy()))
    with pytest.raises(cs.DataError, match="missing: 'age'"):
        fitted.transform(X.drop(columns="age"))

    run = regression(normalizer=fitted).fit(X2, Y, epochs=1)
    assert run.metrics == regression(normalizer=plain).fit(X, Y, epochs=1).metrics
    with pytest.raises(cs.ConfigError, match="in that order"):
        run.reconfigure(normalizer=kind().fit(X2))


class OnDemand:
    def __init__(self, items):
        self.items, self.reads = items, 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.reads += 1
        return self.items[index]


FEATURES = RNG.normal(size=(3000, 3)).astype(np.float32)
LABELS = (FEATURES[:, 0] > 0).astype(int)
UNSAMPLED = 1  # the sample begins with examples 0 and 2
CHANGED = LABELS ^ (np.arange(3000) == UNSAMPLED)
HOLDERS = {
    "pairs": lambda y: [list(zip(FEATURES, y, strict=True))],
    "pairs on demand": lambda y: [OnDemand(list(zip(FEATURES, y, strict=True)))],
    "labels on demand": lambda y: [FEATURES, OnDemand(y)],
}


def classifier(**changes):
    config = cs.TrainingConfig(cs.CrossEntropy(), batch_size=500)
    return cs.Trainer(cs.Sequential([cs.Dense(2)], input=cs.FeedForward(3)), cs.replace(config, **changes))


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_one_changed_example_is_noticed_in_any_holder(holder):
    run = classifier().fit(*holder(LABELS), until_step=1)
    with pytest.raises(cs.DataError, match="training labels was"):
        run.fit(*holder(CHANGED), until_step=2)
    assert_same_run(run.fit(FEATURES, LABELS, until_step=2), classifier().fit(FEATURES, LABELS, until_step=2))


def test_data_too_large_to_read_first_is_checked_as_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_MOST_READ_FIRST", 2000)
    holder = HOLDERS["pairs on demand"]
    (data,) = holder(LABELS)
    classifier(shuffle=False).fit(data, until_step=1, checkpoints=tmp_path)
    assert data.reads < 2000
    run = cs.Trainer.load(tmp_path)
    unbroken = classifier(shuffle=False).fit(data, epochs=2)
    assert_same_run(copy.deepcopy(run).fit(data, epochs=2, new_data=True), unbroken)
    assert copy.deepcopy(run).fit(*holder(CHANGED), epochs=1, new_data=True).step == 1 + 6
    with pytest.raises(cs.DataError, match=f"training example {UNSAMPLED} is not"):
        run.fit(*holder(CHANGED), epochs=2)
    assert run.step == 6
    assert_same_run(run.fit(data, epochs=2), unbroken)


def test_a_run_that_knows_only_a_sample_of_its_data_resumes_and_learns_the_rest(monkeypatch):
    holder = HOLDERS["pairs on demand"]
    with monkeypatch.context() as patch:
        patch.setattr(fingerprints, "_MOST_READ_FIRST", 2000)
        run = classifier().fit(*holder(LABELS), until_step=1)
    assert_same_run(run.fit(*holder(LABELS), until_step=2), classifier().fit(FEATURES, LABELS, until_step=2))


def test_sequences_of_several_lengths_are_read_one_by_one():
    items = [(np.ones((1, 2 + row % 3)), np.ones((1, 2 + row % 3))) for row in range(1100)]
    model = cs.Sequential([cs.Dense(1)], input=cs.Recurrent(1))
    run = cs.Trainer(model, cs.TrainingConfig(cs.MSE(), batch_size=1)).fit(items, until_step=2)
    items[1099][1][0, 0] = 2
    with pytest.raises(cs.DataError, match="training labels was"):
        run.fit(items, until_step=3)


def test_pretraining_notices_changed_data():
    run = regression().pretrain(X, epochs=1)
    with pytest.raises(cs.DataError, match="pretraining features was"):
        run.pretrain(X + 1, epochs=2)
    assert cs.differences(run.params, copy.deepcopy(run).pretrain(X + 1, epochs=2, new_data=True).params)


def test_no_mask_is_dropped():
    with pytest.raises(cs.DataError, match="mask or labels that others lack"):
        classifier(shuffle=False).fit([(FEATURES[0], 0, None), (FEATURES[1], 1, 0)], epochs=1)
    masked, run = np.ma.masked_greater(FEATURES, 1), classifier()
    for use in (
        cs.Standardize().fit,
        cs.ImageScaling().transform,
        lambda x: run.network.forward(run.params, x),
    ):
        with pytest.raises(cs.DataError, match="masked entries"):
            use(masked)
