import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import confser.preprocessors as pp
from confser.errors import ConfigError, DataError
from confser.serial import from_json, to_json

ACTIVE = pp.MaskState.ACTIVE

# A preprocessor, the type that it takes, the rows of a batch of two examples, and the type that it gives.
CASES = [
    (pp.CnnToFeedForward(), pp.Convolutional(2, 3, 4), 2, pp.FeedForward(24)),
    (pp.CnnToFeedForward(), pp.Convolutional(2, 3, 4, True), 2, pp.FeedForward(24)),
    (pp.CnnToFeedForward(2, 3, 4), pp.ConvolutionalFlat(2, 3, 4), 2, pp.FeedForward(24)),
    (pp.Cnn3DToFeedForward(), pp.Convolutional3D(2, 3, 4, 5), 2, pp.FeedForward(120)),
    (pp.FeedForwardToCnn(2, 3, 4), pp.ConvolutionalFlat(2, 3, 4), 2, pp.Convolutional(2, 3, 4)),
    (pp.FeedForwardToCnn(2, 3, 4), pp.Convolutional(2, 3, 4), 2, pp.Convolutional(2, 3, 4)),
    (
        pp.FeedForwardToCnn(None, 3, 4, channels_last=True),
        pp.FeedForward(24),
        2,
        pp.Convolutional(2, 3, 4, True),
    ),
    (pp.FeedForwardToCnn3D(2, 1, 3, 4), pp.Convolutional(2, 3, 4), 2, pp.Convolutional3D(2, 1, 3, 4)),
    (pp.RnnToFeedForward(), pp.Recurrent(4, 3), 2, pp.FeedForward(4)),
    (pp.RnnToFeedForward(), pp.FeedForward(4), 2, pp.FeedForward(4)),
    (pp.RnnToFeedForward(channels_last=True), pp.Recurrent(4, 3, True), 2, pp.FeedForward(4)),
    (pp.FeedForwardToRnn(), pp.FeedForward(4), 6, pp.Recurrent(4)),
    (pp.RnnToCnn(2, 3, image_channels_last=True), pp.Recurrent(24, 5), 2, pp.Convolutional(2, 3, 4, True)),
    (pp.CnnToRnn(channels_last=True), pp.Convolutional(2, 3, 4), 6, pp.Recurrent(24, None, True)),
    (pp.Reshape([-1, 6]), pp.FeedForward(24), 2, pp.Recurrent(4, 6)),
    (pp.Reshape([3, 4, 2], channels_last=True), pp.Recurrent(4, 6), 2, pp.Convolutional(2, 3, 4, True)),
    (pp.Permute([2, 1]), pp.Recurrent(4, 3, True), 2, pp.Recurrent(3, 4, True)),
    (
        pp.Permute([2, 3, 1], channels_last=True),
        pp.Convolutional(2, 3, 4),
        2,
        pp.Convolutional(2, 3, 4, True),
    ),
    (pp.Composable([]), pp.FeedForward(3), 2, pp.FeedForward(3)),
    (
        pp.Composable([pp.Permute([3, 1, 2]), pp.Reshape([4, 6]), pp.Permute([2, 1]), pp.RnnToFeedForward()]),
        pp.Convolutional(2, 3, 4),
        2,
        pp.FeedForward(6),
    ),
]


@pytest.mark.parametrize(("preprocessor", "taken", "rows", "given"), CASES, ids=lambda x: type(x).__name__)
class TestEveryPreprocessor:
    def test_gives_the_type_that_it_announces(self, preprocessor, taken, rows, given):
        assert preprocessor.output_type(taken) == given
        shape = preprocessor.pre_process(np.zeros((rows, *taken.shape)), 2).shape[1:]
        assert shape == tuple(size or 3 for size in given.shape)

    @pytest.mark.parametrize("order", "CF")
    def test_backprop_puts_every_value_back(self, preprocessor, taken, rows, given, order):
        x = np.random.default_rng(0).random((rows, *taken.shape), np.float32).copy(order)
        x.flags.writeable = False
        workspace = pp.Workspace()
        y = preprocessor.pre_process(x, 2, workspace)
        assert_array_equal(y, preprocessor.pre_process(x, 2), strict=True)
        back = preprocessor.backprop(np.array(2 * y, order=order), x.shape, 2, workspace)
        assert_array_equal(back, 2 * x, strict=True)
        assert_array_equal(y, preprocessor.pre_process(x, 2))

    def test_a_missing_mask_stays_missing(self, preprocessor, taken, rows, given):
        assert preprocessor.feed_forward_mask(None, ACTIVE, 2) == (None, ACTIVE)

    def test_survives_saving_and_copying(self, preprocessor, taken, rows, given):
        assert from_json(to_json(preprocessor)) == copy.deepcopy(preprocessor) == preprocessor
        assert from_json(to_json(taken)) == taken


def test_results_are_views_where_possible():
    images, rows = np.zeros((2, 2, 3, 4)), np.zeros((6, 4))
    workspace = pp.Workspace()
    assert np.shares_memory(pp.CnnToFeedForward().pre_process(images, 2, workspace), images)
    sequences = pp.FeedForwardToRnn().pre_process(rows, 2, workspace)
    assert np.shares_memory(pp.RnnToFeedForward().pre_process(sequences, 2, workspace), rows)
    assert workspace.nbytes == 0


def test_equal_preprocessors_in_two_scopes_keep_their_results():
    workspace, fold = pp.Workspace(), pp.RnnToFeedForward()
    first = fold.pre_process(np.zeros((2, 4, 3)), 2, workspace.scope("a"))
    second = fold.pre_process(np.ones((2, 4, 3)), 2, workspace.scope("b"))
    assert not first.any()
    assert fold.pre_process(np.ones((2, 4, 3)), 2, workspace.scope("b")) is second


def test_unknown_sizes_stay_unknown_or_come_from_the_preprocessor():
    sequence = pp.Recurrent(4, channels_last=True)
    assert pp.Reshape([-1, 2], channels_last=True).output_type(sequence) == pp.Recurrent(2, None, True)
    assert pp.CnnToFeedForward(2, 3, 4).output_type(pp.Convolutional(2)) == pp.FeedForward(24)
    with pytest.raises(ConfigError, match="unknown"):
        pp.CnnToFeedForward().output_type(pp.Convolutional(2))


@pytest.mark.parametrize(
    ("preprocessor", "taken"),
    [
        (pp.CnnToFeedForward(2, 3, 4), pp.Convolutional(2, 4, 3)),
        (pp.CnnToFeedForward(), pp.Recurrent(2, 3)),
        (pp.FeedForwardToCnn(2, 3, 4), pp.FeedForward(48)),
        (pp.FeedForwardToCnn(2, 3, 4), pp.Convolutional(2, 3, 4, True)),
        (pp.Reshape([-1, 5]), pp.FeedForward(24)),
        (pp.Permute([2, 1]), pp.FeedForward(4)),
        (pp.RnnToFeedForward(), pp.Convolutional(2, 3, 4)),
        (pp.FeedForwardToRnn(), pp.Recurrent(2, 3)),
        (pp.RnnToCnn(2, 3, 4), pp.Recurrent(23, 2)),
    ],
)
def test_a_mismatch_is_refused_as_a_type_and_as_data(preprocessor, taken):
    with pytest.raises(ConfigError, match="take"):
        preprocessor.output_type(taken)
    with pytest.raises(DataError, match="shape"):
        preprocessor.pre_process(np.zeros((2, *taken.shape)), 2)


def test_the_wrong_sequence_layout_is_refused():
    with pytest.raises(ConfigError, match="channels_last"):
        pp.RnnToFeedForward().output_type(pp.Recurrent(3, 3, channels_last=True))


@pytest.mark.parametrize(
    ("preprocessor", "shape"),
    [(pp.CnnToFeedForward(), (2, 1, 3, 4)), (pp.FeedForwardToRnn(), (5, 1)), (pp.RnnToCnn(1, 1), (2, 3, 4))],
)
def test_a_mask_that_cannot_be_converted_is_refused(preprocessor, shape):
    with pytest.raises(DataError, match="mask"):
        preprocessor.feed_forward_mask(np.ones(shape), ACTIVE, 2)


@pytest.mark.parametrize(
    "build",
    [
        lambda: pp.Reshape([-1, -1]),
        lambda: pp.Reshape([0, 2]),
        lambda: pp.Permute([0, 1]),
        lambda: pp.FeedForwardToCnn(3),
        lambda: pp.RnnToCnn(3),
        lambda: pp.Recurrent(0),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(ConfigError):
        build()
