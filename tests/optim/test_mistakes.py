import io

import numpy as np
import pytest

import confser as cs


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"updater": cs.Sgd(cs.FixedSchedule(-0.1))}, "out of range for learning_rate"),
        ({"updater": cs.Adam(beta1=cs.FixedSchedule(1.0))}, "out of range for beta1"),
        ({"regularization": [cs.L2(cs.FixedSchedule(-1.0))]}, "out of range for coefficient"),
        ({"updater": cs.Sgd(cs.InverseSchedule(1.0, 1e300, 2.5))}, "fails at iteration 1"),
    ],
)
def test_a_schedule_keeps_to_its_fields_range(settings, message):
    optimizer = cs.Optimizer({"w": np.ones(2)}, **settings)
    optimizer.iteration = 1
    with pytest.raises(cs.ConfigError, match=message):
        optimizer.step({"w": np.ones(2)})
    assert (optimizer.params["w"] == 1).all()


def test_counters_are_whole_numbers_that_do_not_wrap():
    optimizer = cs.Optimizer({"w": np.ones(2)}, cs.Sgd(0.5))
    optimizer.iteration = np.uint8(255)
    optimizer.step()
    assert (optimizer.iteration, optimizer.learning_rate) == (256, 0.5)
    for name, value in ("epoch", 1.5), ("iteration", -1), ("learning_rate", 0):
        with pytest.raises(cs.ConfserError, match=r"whole number|reconfigure"):
            setattr(optimizer, name, value)


def test_ordinary_mistakes_are_named():
    optimizer, ragged = cs.Optimizer({"w": np.ones(2)}), [[1.0], [1.0, 2.0]]
    for value in None, 1j, ragged:
        with pytest.raises(cs.DataError, match="'w' holds float64"):
            optimizer.grads["w"] = value
    for call, message in [
        (lambda: cs.Optimizer({"v": ragged}), "'v' is not an array"),
        (lambda: optimizer.reconfigure(add={"v": ragged}), "'v' is not an array"),
        (lambda: optimizer.step({"w": ragged}), "'w' is not an array"),
        (lambda: optimizer.reconfigure(dtype="nonsense"), "nonsense"),
        (lambda: optimizer.reconfigure(rename={"w": 3}), "must be text"),
    ]:
        with pytest.raises(cs.DataError, match=message):
            call()


def test_a_dropped_master_is_reported():
    optimizer = cs.Optimizer({"w": np.ones(2, np.float16)}, cs.NoOp())
    with pytest.warns(cs.ConfserWarning, match="master"):
        assert optimizer.reconfigure(cs.Frozen()).dropped == {"w": ("master",)}


@pytest.mark.parametrize(
    "settings",
    [{"gradient_normalization": cs.ClipGlobalNorm(0.1)}, {"constraints": [cs.MaxNorm(1.0, axes=[0])]}],
)
def test_the_other_memory_order_is_refused_where_a_norm_is_taken(settings):
    file = io.BytesIO()
    cs.save(file, cs.Optimizer({"w": np.ones((3, 2), order="F")}, **settings))
    target = cs.Optimizer({"w": np.zeros((3, 2))}, **settings)
    with pytest.raises(cs.CheckpointMismatchError, match="'w' was saved in the other memory order"):
        cs.restore(file, target)
    assert not target.params["w"].any()


def test_a_rule_for_one_layer_looks_at_no_other(monkeypatch):
    seen, matches = [], cs.InLayer.matches
    monkeypatch.setattr(cs.InLayer, "matches", lambda self, p: seen.append(p) or matches(self, p))
    rules = [cs.Rule(cs.InLayer(f"l{i}") & cs.Role("weight"), updater=cs.Sgd(i / 10)) for i in range(50)]
    optimizer = cs.Optimizer({f"l{i}/w": np.ones(1) for i in range(50)}, rules=rules)
    assert optimizer.plan["l7/w"].updater == cs.Sgd(0.7)
    assert len(seen) == 50


def test_one_name_to_skip_is_not_read_as_its_letters():
    optimizer = cs.Optimizer(dict.fromkeys(["a", "b", "ab"], np.ones(1)), cs.Sgd(0.5))
    optimizer.step({"a": [1.0], "b": [1.0], "ab": [1.0]}, skip="ab")
    assert {name: p.item() for name, p in optimizer.params.items()} == {"a": 0.5, "b": 0.5, "ab": 1.0}
