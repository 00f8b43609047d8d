import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import mean_pinball_loss

from confser.errors import DataError
from confser.nn.functions import losses
from confser.nn.functions.activations import Identity, Sigmoid, Softmax, Softplus
from confser.nn.functions.losses import MSE, BinaryCrossEntropy, CrossEntropy, KLDivergence
from confser.serial import from_json, to_json
from tests.preprocessors.helpers import numeric_gradient

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WEIGHTS = [0.5, 2.0, 1.0]
ALL = [getattr(losses, name)(activation=Sigmoid()) for name in losses.__all__ if name != "Loss"] + [
    CrossEntropy(),
    CrossEntropy(weights=WEIGHTS),
    KLDivergence(),
    BinaryCrossEntropy(weights=WEIGHTS, clip=1e-5),
    BinaryCrossEntropy(activation=Softmax()),
    MSE(activation=Softmax(), weights=WEIGHTS),
]
every_loss = pytest.mark.parametrize("loss", ALL, ids=repr)

rng = np.random.default_rng(0)
# Two sequences of three features and four steps.
OUTPUT = rng.normal(size=(2, 3, 4))
SOFT = rng.uniform(0.1, 1, OUTPUT.shape)
CLASSES = rng.integers(3, size=(2, 4))
ONE_HOT = np.eye(3)[CLASSES].transpose(0, 2, 1)
STEPS = np.array([[1, 1, 1, 0], [1, 1, 0, 0]])
for shared in (OUTPUT, SOFT, CLASSES, ONE_HOT, STEPS):
    shared.flags.writeable = False


def labels_for(loss):
    return ONE_HOT if isinstance(loss, losses.MultiLabel) else SOFT


def assert_same(got, expected, tolerance=1e-12):
    assert_allclose(got[0], expected[0], tolerance, tolerance)
    assert_allclose(got[1], expected[1], tolerance, tolerance)


@every_loss
@pytest.mark.parametrize("mask", [None, STEPS * 0.5], ids=["whole", "masked"])
def test_the_gradient_is_the_scaled_derivative(loss, mask):
    labels = labels_for(loss)
    expected = numeric_gradient(lambda z: loss.loss_and_gradient(z, labels, mask, 1)[0], OUTPUT)
    assert_allclose(loss.loss_and_gradient(OUTPUT, labels, mask, 1, 0.25)[1], expected / 4, atol=1e-7)


@every_loss
def test_a_masked_sequence_is_its_real_steps_whatever_the_padding(loss):
    labels, real = labels_for(loss), STEPS == 1
    total, gradient = loss.loss_and_gradient(OUTPUT, np.where(real[:, None], labels, np.nan), STEPS, 1)
    expected = loss.loss_and_gradient(OUTPUT.swapaxes(1, 2)[real], labels.swapaxes(1, 2)[real])
    assert_same((total, gradient.swapaxes(1, 2)[real]), expected)
    assert not gradient.swapaxes(1, 2)[~real].any()


@every_loss
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_gradient_has_the_dtype_and_shape_of_the_output(loss, dtype):
    total, gradient = loss.loss_and_gradient(OUTPUT.astype(dtype), labels_for(loss), STEPS, 1)
    assert (type(total), gradient.dtype, gradient.shape) == (float, dtype, OUTPUT.shape)


@every_loss
def test_a_saturated_output_has_a_finite_loss(loss):
    total, gradient = loss.loss_and_gradient(np.float32(1e4 * OUTPUT), ONE_HOT, axis=1)
    assert np.isfinite(total)
    assert np.isfinite(gradient).all()


@every_loss
def test_an_empty_batch_costs_nothing(loss):
    assert loss.loss_and_gradient(OUTPUT[:0], SOFT[:0], STEPS[:0], 1)[0] == 0


@every_loss
def test_survives_saving(loss):
    assert from_json(to_json(loss)) == loss


@pytest.mark.parametrize(
    "loss",
    [
        CrossEntropy(weights=WEIGHTS),
        CrossEntropy(clip=0.2),
        CrossEntropy(activation=Sigmoid()),
        KLDivergence(),
    ],
)
def test_class_indices_equal_one_hot_rows(loss):
    expected = loss.loss_and_gradient(OUTPUT, ONE_HOT, STEPS, 1, 0.5)
    padded = np.where(STEPS, CLASSES, -100)
    for labels in (padded, padded[:, None], padded.astype(np.float32), CLASSES.astype(np.uint8)):
        assert_same(loss.loss_and_gradient(OUTPUT, labels, STEPS, 1, 0.5), expected)


@pytest.mark.parametrize(
    ("loss", "labels", "name"),
    [
        (CrossEntropy(), CLASSES, "cross_entropy"),
        (CrossEntropy(weights=WEIGHTS), CLASSES, "cross_entropy"),
        (CrossEntropy(activation=Softmax(), weights=WEIGHTS), SOFT, "cross_entropy"),
        (BinaryCrossEntropy(), SOFT, "binary_cross_entropy_with_logits"),
        (losses.SquaredError(), SOFT, "mse_loss"),
        (losses.AbsoluteError(), SOFT, "l1_loss"),
    ],
)
@pytest.mark.parametrize("size", [1, 1000])
def test_matches_torch(loss, labels, name, size):
    torch = pytest.importorskip("torch")
    output = torch.tensor(size * OUTPUT, requires_grad=True)
    options = {"weight": torch.tensor(loss.weights, dtype=torch.float64)} if loss.weights else {}
    expected = getattr(torch.nn.functional, name)(output, torch.tensor(labels), reduction="sum", **options)
    expected.backward()
    assert_same(loss.loss_and_gradient(size * OUTPUT, labels, axis=1), (expected.item(), output.grad))


def test_quantile_error_matches_scikit_learn():
    total, _ = losses.QuantileError(0.9).loss_and_gradient(OUTPUT[0], SOFT[0])
    assert_allclose(total / 3, mean_pinball_loss(SOFT[0], OUTPUT[0], alpha=0.9))


def test_clip_bounds_the_score_and_not_the_gradient():
    result = CrossEntropy(clip=1e-10).loss_and_gradient(np.array([[0.0, 100.0]]), [0])
    assert_same(result, (-np.log(1e-10), [[-1, 1]]))


def test_a_class_can_be_ruled_out():
    for labels in ([0], [[1, 0]]):
        assert_same(CrossEntropy().loss_and_gradient(np.array([[0, -np.inf]]), labels), (0, [[0, 0]]))


def test_a_mask_per_entry_or_per_example():
    output = np.array([[1.0, 2.0], [3.0, 4.0]])
    loss = losses.SquaredError()
    assert_same(loss.loss_and_gradient(output, 0 * output, np.eye(2)), (17, [[2, 0], [0, 8]]))
    assert_same(loss.loss_and_gradient(output, 0 * output, [False, True]), (25, [[0, 0], [6, 8]]))


def test_a_vector_of_labels_fits_one_column():
    assert_same(MSE().loss_and_gradient(np.array([[1.0], [2.0]]), [1, 4]), (4, [[0], [-4]]))


def test_hinge_reads_zero_as_minus_one():
    assert_same(losses.Hinge().loss_and_gradient(np.array([[0.5]]), [0]), (1.5, [[1]]))


def test_multi_label_skips_rows_of_one_kind():
    assert_same(
        losses.MultiLabel().loss_and_gradient(np.ones((2, 2)), [[0, 0], [1, 1]]), (0, np.zeros((2, 2)))
    )


def test_predictions_and_scores():
    probabilities = np.exp(OUTPUT) / np.exp(OUTPUT).sum(axis=1, keepdims=True)
    assert_array_equal(CrossEntropy().predict(OUTPUT, 1), OUTPUT)
    assert_allclose(CrossEntropy().scores(OUTPUT, 1), probabilities)
    assert_allclose(CrossEntropy(activation=Softmax()).predict(OUTPUT, 1), probabilities)
    assert_allclose(BinaryCrossEntropy().scores(OUTPUT), 1 / (1 + np.exp(-OUTPUT)))
    assert_array_equal(MSE().scores(OUTPUT), OUTPUT)
    assert_allclose(MSE(activation=Softplus()).scores(OUTPUT), np.log1p(np.exp(OUTPUT)))


@pytest.mark.parametrize(
    ("loss", "labels", "mask", "message"),
    [
        (CrossEntropy(), [0, 3], None, "label 3 in row 1 is not a class index from 0 to 2"),
        (CrossEntropy(), [-1, 0], None, "label -1 in row 0"),
        (CrossEntropy(), [0.5, 0], None, "label 0.5"),
        (CrossEntropy(), [np.nan, 0], None, "label nan"),
        (CrossEntropy(), ["cat", "dog"], None, "real numbers"),
        (CrossEntropy(), [0, 1, 2], None, r"expected \(2, 3\), or \(2,\) for class indices"),
        (CrossEntropy(), -np.ones((2, 3)), None, "labels of at least 0"),
        (CrossEntropy(), [0, 1], np.ones((2, 3)), "not one per entry"),
        (CrossEntropy(activation=Identity()), [0, 1], None, "activated outputs of at least 0"),
        (BinaryCrossEntropy(), -np.ones((2, 3)), None, "labels from 0 to 1"),
        (losses.CosineProximity(), np.ones((2, 3)), np.ones((2, 3)), "not one per entry"),
        (losses.Poisson(), np.ones((2, 3)), None, "activated outputs of at least 0"),
        (MSE(), np.ones(2), None, r"labels of shape \(2,\)"),
        (MSE(), np.ones((2, 1)), None, r"labels of shape \(2, 1\)"),
        (MSE(), np.ones((1, 3)), None, r"labels of shape \(1, 3\)"),
        (MSE(), np.ones((2, 3)), np.ones(3), r"mask of shape \(3,\)"),
        (MSE(weights=[1]), np.ones((2, 3)), None, "1 weights for 3 outputs"),
    ],
)
def test_bad_data_is_named(loss, labels, mask, message):
    with pytest.raises(DataError, match=message):
        loss.loss_and_gradient(-np.ones((2, 3)), labels, mask)


def test_a_softmax_over_one_output_is_refused():
    with pytest.raises(DataError, match="BinaryCrossEntropy"):
        CrossEntropy().loss_and_gradient(np.zeros((2, 1)), [0, 1])
