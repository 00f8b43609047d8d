import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn import metrics

from confser.checkpoint import load, save
from confser.errors import DataError
from confser.serial import from_json, to_json
from confser.training.evaluation.evaluators import (
    Accuracy,
    BinaryAccuracy,
    PrecisionRecallF1,
    RegressionErrors,
    RocAuc,
    TopKAccuracy,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ALL = [
    Accuracy(),
    TopKAccuracy(2),
    BinaryAccuracy(),
    PrecisionRecallF1(),
    RocAuc(),
    RegressionErrors(output=1),
]
every_evaluator = pytest.mark.parametrize("evaluator", ALL, ids=repr)

rng = np.random.default_rng(0)
SCORES = rng.dirichlet(np.ones(4), 60)
CLASSES = rng.integers(4, size=60)
ONE_HOT = np.eye(4)[CLASSES]


def totals(evaluator, scores, labels, state=None):
    state = evaluator.start() if state is None else state
    for start in range(0, len(scores), 7):
        state = evaluator.update(state, scores[start : start + 7], labels[start : start + 7])
    return state


def evaluate(evaluator, scores, labels):
    return evaluator.result(totals(evaluator, scores, labels))


@pytest.mark.parametrize("labels", [CLASSES, CLASSES[:, None], ONE_HOT], ids=["indices", "column", "one-hot"])
class TestAgainstScikitLearn:
    def test_accuracy(self, labels):
        expected = metrics.accuracy_score(CLASSES, SCORES.argmax(axis=1))
        assert evaluate(Accuracy(), SCORES, labels) == {"accuracy": expected}

    def test_top_k(self, labels):
        expected = metrics.top_k_accuracy_score(CLASSES, SCORES, k=2)
        assert evaluate(TopKAccuracy(2), SCORES, labels) == {"top_2_accuracy": expected}

    def test_binary_accuracy(self, labels):
        expected = metrics.accuracy_score(ONE_HOT.ravel(), SCORES.ravel() > 0.3)
        assert evaluate(BinaryAccuracy(0.3), SCORES, labels) == {"binary_accuracy": expected}

    def test_roc_auc_with_ties(self, labels):
        scores = SCORES.round(1)
        result = evaluate(RocAuc(), scores, labels)
        assert_allclose(result["roc_auc"], metrics.roc_auc_score(ONE_HOT, scores))
        assert_allclose(result["roc_auc_by_class"], metrics.roc_auc_score(ONE_HOT, scores, average=None))

    def test_confusion_matrix(self, labels):
        result, predicted = evaluate(PrecisionRecallF1(), SCORES, labels), SCORES.argmax(axis=1)
        assert_array_equal(result["confusion_matrix"], metrics.confusion_matrix(CLASSES, predicted))
        assert_allclose(result["recall_by_class"], metrics.recall_score(CLASSES, predicted, average=None))


@pytest.mark.parametrize("average", ["macro", "weighted", "micro"])
def test_averages_with_a_class_never_predicted_and_one_never_seen(average):
    scores = np.hstack([SCORES * [1, 1, 1, 0], np.zeros((60, 1))])
    result = evaluate(PrecisionRecallF1(average), scores, CLASSES)
    expected = metrics.precision_recall_fscore_support(
        CLASSES, scores.argmax(axis=1), average=average, zero_division=0
    )
    assert_allclose([result["precision"], result["recall"], result["f1"]], expected[:3])


@pytest.mark.parametrize("no", [0, -1])
def test_one_column_is_the_probability_of_class_one(no):
    scores, truth = SCORES[:, :1], CLASSES < 2
    labels, predicted = np.where(truth, 1, no), scores[:, 0] > 0.5
    assert evaluate(Accuracy(), scores, labels)["accuracy"] == metrics.accuracy_score(truth, predicted)
    assert_allclose(
        evaluate(PrecisionRecallF1("binary"), scores, labels)["f1"], metrics.f1_score(truth, predicted)
    )
    assert_allclose(evaluate(RocAuc(), scores, labels)["roc_auc"], metrics.roc_auc_score(truth, scores))


def test_regression_errors_match_scikit_learn():
    labels = np.random.default_rng(1).normal([0, 1e6, 2, 2], [1, 1, 0, 0], (60, 4))
    scores = labels + SCORES * [1, 1, 1, 0]
    result = evaluate(RegressionErrors(), scores, labels)
    peers = {
        "mse": metrics.mean_squared_error,
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
    }
    for name, peer in peers.items():
        assert_allclose(result[name], peer(labels, scores))
        assert_allclose(result[f"{name}_by_column"], peer(labels, scores, multioutput="raw_values"))


@every_evaluator
def test_a_masked_sequence_is_its_real_steps(evaluator):
    real = np.arange(60) % 7 > 1
    padded = np.where(real[:, None], ONE_HOT, np.nan)
    scores, labels = (x.reshape(6, 10, 4).swapaxes(1, 2) for x in (SCORES, padded))
    result = evaluator.result(
        evaluator.update(evaluator.start(), scores, labels, real.reshape(6, 10), axis=1)
    )
    for name, expected in evaluate(evaluator, SCORES[real], ONE_HOT[real]).items():
        assert_allclose(result[name], expected)


@pytest.mark.parametrize(
    ("evaluator", "name"), [(RocAuc(), "roc_auc_by_class"), (RegressionErrors(), "r2_by_column")]
)
def test_a_mask_per_entry_selects_within_each_column(evaluator, name):
    mask = np.random.default_rng(2).random(SCORES.shape) < 0.7
    result = evaluator.result(evaluator.update(evaluator.start(), SCORES, ONE_HOT, mask))[name]
    for column, kept in enumerate(mask.T):
        assert_allclose(
            result[column], evaluate(evaluator, SCORES[kept, column], ONE_HOT[kept, column])[name]
        )


@every_evaluator
@pytest.mark.parametrize("stop", [0, 28])
def test_resumes_exactly_from_a_checkpoint(evaluator, stop, tmp_path):
    save(tmp_path / "totals.h5", {"state": totals(evaluator, SCORES[:stop], ONE_HOT[:stop])})
    resumed = from_json(to_json(evaluator))
    state = totals(resumed, SCORES[stop:], ONE_HOT[stop:], load(tmp_path / "totals.h5")["state"])
    assert_equal(resumed.result(state), evaluate(evaluator, SCORES, ONE_HOT))


@every_evaluator
def test_no_data_gives_nan(evaluator):
    state = evaluator.update(evaluator.start(), SCORES, ONE_HOT, np.zeros(60))
    scalars = [value for value in evaluator.result(state).values() if isinstance(value, float)]
    assert scalars
    assert np.isnan(scalars).all()


def test_ties_and_nans_are_no_free_hits():
    assert evaluate(TopKAccuracy(2), np.zeros((4, 4)), np.arange(4)) == {"top_2_accuracy": 0.5}
    assert evaluate(TopKAccuracy(2), np.full((4, 4), np.nan), np.arange(4)) == {"top_2_accuracy": 0}
    assert evaluate(TopKAccuracy(5), np.full((4, 4), np.nan), np.arange(4)) == {"top_5_accuracy": 0}
    one_nan = np.tile([0.5, np.nan, 0.1], (4, 1))
    assert evaluate(TopKAccuracy(2), one_nan, np.zeros(4, int)) == {"top_2_accuracy": 0}


def test_roc_auc_keeps_few_arrays_and_none_of_the_callers():
    evaluator, buffer = RocAuc(), np.zeros((2, 1))
    state = evaluator.start()
    for _ in range(500):
        buffer[:, 0] = [0.2, 0.8]
        state = evaluator.update(state, buffer, [0, 1])
        buffer[:, 0] = [0.9, 0.1]
    assert len(state["scores"]) < 10
    assert evaluator.result(state)["roc_auc"] == 1


@pytest.mark.parametrize(
    ("evaluator", "scores", "labels", "mask", "message"),
    [
        (Accuracy(), SCORES, CLASSES + 1, None, "label 4"),
        (Accuracy(), SCORES[:, :1], CLASSES, None, "not binary"),
        (Accuracy(), SCORES, CLASSES, ONE_HOT, "not one per entry"),
        (RegressionErrors(), SCORES, CLASSES, None, r"labels of shape \(60,\)"),
        (RegressionErrors(), SCORES[:, :1], CLASSES, None, "totals for 4 columns"),
        (RocAuc(), SCORES[:, :2], ONE_HOT[:, :2], None, "totals for 4 columns"),
        (PrecisionRecallF1(), SCORES[:, :2], CLASSES % 2, None, "totals for 4 columns"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(evaluator, scores, labels, mask, message):
    state = totals(evaluator, SCORES, ONE_HOT)
    with pytest.raises(DataError, match=message):
        evaluator.update(state, scores, labels, mask)
    assert_equal(evaluator.result(state), evaluate(evaluator, SCORES, ONE_HOT))


def test_a_score_of_nan_is_never_right():
    def judged(evaluator):
        totals = evaluator.update(evaluator.start(), [[np.nan], [0.9]], [0, 1])
        return evaluator.result(evaluator.update(totals, [[0.1], [0.9]], [0, 1]))

    assert judged(BinaryAccuracy()) == {"binary_accuracy": 0.75}
    assert np.isnan(judged(PrecisionRecallF1())["f1"])
    area = RocAuc()
    assert np.isnan(area.result(area.update(area.start(), [[np.nan, 0.1], [0.2, 0.9]], [0, 1]))["roc_auc"])
