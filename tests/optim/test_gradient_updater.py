import numpy as np
import pytest
from numpy.testing import assert_array_equal

import confser as cs
from tests.optim.cases import UPDATERS, arrays


@pytest.mark.parametrize("updater", UPDATERS.values(), ids=UPDATERS)
def test_apply_gives_the_optimizers_update_and_stays_in_its_slice(updater):
    p = arrays(0)["a/weight"]
    optimizer = cs.Optimizer({"w": p}, updater)
    larger = np.full(100, 7.0)
    end = 10 + p.size * len(updater.slots)
    bound = updater.instantiate(larger[10:end])
    for iteration in range(4):
        g = arrays(iteration)["a/weight"]
        optimizer.step({"w": g})
        bound.apply(g, iteration, 0, parameter=p)
        p -= g
    assert bound.config == updater
    assert_array_equal(p, optimizer.params["w"])
    assert (np.delete(larger, range(10, end)) == 7).all()


def test_state_views_have_the_shape_and_order_asked_for():
    view, bound = np.zeros(12), cs.Adam(beta1=0).instantiate()
    bound.set_state_view(view, (2, 3), "F", True)
    g = np.arange(1.0, 7).reshape(2, 3)
    bound.apply(g, 0, 0)
    assert bound.get_state()["m"].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert view[:6].tolist() == [1, 4, 2, 5, 3, 6]
    assert g == pytest.approx(np.full((2, 3), 1e-3))


def test_initialize_decides_whether_the_view_is_reset():
    view = np.ones(3)
    cs.AdaGrad(initial_v=0.5).instantiate(view, initialize=False)
    assert view.tolist() == [1] * 3
    cs.AdaGrad(initial_v=0.5).instantiate(view, initialize=True)
    assert view.tolist() == [0.5] * 3


def test_set_state_fills_the_view_or_adopts_the_arrays():
    view, slots = np.zeros(4), {"m": np.array([1.0, 2]), "v": np.array([3.0, 4])}
    cs.Adam().instantiate(view).set_state(slots, False)
    assert view.tolist() == [1, 2, 3, 4]
    cs.Adam().instantiate().set_state(slots, True)
    assert not slots["v"].any()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: cs.Adam().instantiate(np.zeros(5)), "needs 4 values"),
        (lambda: cs.Adam().instantiate(np.zeros(8)[::2]), "contiguous"),
        (lambda: cs.Adam().instantiate().apply(np.ones(2), 0), "no state yet"),
        (lambda: cs.Adam().instantiate(np.zeros(4)).apply(np.ones(3), 0), "the gradient is"),
        (lambda: cs.Adam().instantiate(np.zeros(4)).set_state({"m": np.ones(2)}), "has the slots"),
        (lambda: cs.AdamW().instantiate(np.zeros(4)).apply(np.ones(2), 0), "needs `parameter`"),
    ],
)
def test_misuse_is_named(use, message):
    with pytest.raises(cs.DataError, match=message):
        use()
