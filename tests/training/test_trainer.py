import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import confser as cs
from tests.training import cases
from tests.training.cases import assert_same_run, dense, trained


def plain(**changes):
    """A float64 run that draws no random numbers after its start."""
    _, config, data = dense(dtype="float64", shuffle=False, listeners=[], updater=cs.Adam(0.01))
    model = cs.Sequential([cs.Dense(8, cs.Tanh()), cs.Dense(3)], input=cs.FeedForward(6))
    return model, cs.replace(config, **changes), data


def assert_close_params(a, b):
    for name, p in a.params.items():
        assert_allclose(p, b.params[name], rtol=1e-10, atol=1e-12)


def test_fit_follows_torch():
    torch = pytest.importorskip("torch")
    model, config, data = plain(gradient_normalization=cs.ClipValue(0.1))
    run = cs.Trainer(model, config)
    p = {name: torch.tensor(values, requires_grad=True) for name, values in run.params.items()}
    optimizer = torch.optim.AdamW(p.values(), lr=0.01, weight_decay=0.01)
    x, y = torch.tensor(data["x"]).double(), torch.tensor(data["y"])
    x = (x - x.mean(0)) / x.std(0, correction=0)

    def forward(x):
        return torch.tanh(x @ p["layer0/weight"] + p["layer0/bias"]) @ p["layer1/weight"] + p["layer1/bias"]

    for rows in [slice(at, at + 8) for at in range(0, 44, 8)] * 3:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(forward(x[rows]), y[rows]).backward()
        torch.nn.utils.clip_grad_value_(p.values(), 0.1)
        optimizer.step()
    run.fit(**data, epochs=3)
    assert_allclose(run.predict(data["x"]), forward(x).detach(), rtol=1e-10)
    metrics = run.evaluate(data["x"], data["y"])
    assert metrics["loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(forward(x), y).item(), rel=1e-10
    )
    assert metrics["accuracy"] == (forward(x).argmax(1) == y).double().mean().item()


def test_truncation_follows_torch_with_a_detached_state():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    x, y = rng.random((3, 7, 2)), rng.random((3, 7, 4))
    model = cs.Sequential([cs.SimpleRNN(4, bias=False)], input=cs.Recurrent(2, channels_last=True))
    run = cs.Trainer(model, cs.TrainingConfig(cs.SquaredError(), cs.Sgd(0.1), truncate=3, dtype="float64"))
    peer = torch.nn.RNN(2, 4, bias=False, batch_first=True).double()
    for ours, theirs in zip(run.params.values(), peer.parameters(), strict=True):
        theirs.data = torch.tensor(ours.T)
    optimizer, hidden = torch.optim.SGD(peer.parameters(), lr=0.1), None
    for at in (0, 3, 6):
        optimizer.zero_grad()
        output, hidden = peer(torch.tensor(x[:, at : at + 3]), hidden)
        loss = ((output - torch.tensor(y[:, at : at + 3])) ** 2).sum() / 3
        loss.backward()
        optimizer.step()
        hidden = hidden.detach()
    assert run.train_batch(x, y) == pytest.approx(loss.item(), rel=1e-12)
    assert run.step == 3
    assert_allclose(run.predict(x), peer(torch.tensor(x))[0].detach(), rtol=1e-10)


@pytest.mark.parametrize(
    "changes", [{"batch_size": 8, "accumulate": 4}, {"batch_size": 32, "devices": cs.cpus(5)}]
)
def test_accumulating_and_splitting_give_the_whole_batchs_update(changes):
    whole, other = trained(plain(batch_size=32), epochs=2), trained(plain(**changes), epochs=2)
    assert other.step == 4
    assert_close_params(whole, other)
    assert other.metrics["loss"] == pytest.approx(whole.metrics["loss"], rel=1e-12)


def test_a_summed_loss_is_the_mean_times_the_batch():
    settings = {"batch_size": 11, "regularization": []}
    summed = trained(plain(updater=cs.Sgd(0.01), reduction="sum", **settings), epochs=1)
    assert_close_params(summed, trained(plain(updater=cs.Sgd(0.11), **settings), epochs=1))


@pytest.mark.parametrize("case", [cases.convolutional, cases.recurrent])
def test_the_executor_does_not_change_the_bits(case):
    model, config, data = case()
    expected = trained(case(), epochs=2)
    for executor in (ThreadPoolExecutor(1), ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))):
        with executor:
            assert_same_run(cs.Trainer(model, config, executor=executor).fit(**data, epochs=2), expected)


def test_a_gpu_is_refused():
    with pytest.raises(cs.ConfigError, match="to train on a GPU"):
        cs.Device("gpu")


class Pairs:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def test_any_holder_of_the_same_data_gives_the_same_run(tmp_path):
    pandas = pytest.importorskip("pandas")
    model, config, data = dense(listeners=[])
    x, y = data["x"], data["y"]
    np.save(tmp_path / "x.npy", x)
    expected = cs.Trainer(model, config).fit(x, y, epochs=2)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        holders = [
            (np.load(tmp_path / "x.npy", mmap_mode="r"), y),
            (file.create_dataset("x", data=x), file.create_dataset("y", data=y)),
            (np.asfortranarray(x), y.tolist()),
            ([x], [y]),
            (list(x), y),
            (Pairs(x, y),),
        ]
        for holder in holders:
            assert_same_run(cs.Trainer(model, config).fit(*holder, epochs=2), expected)
    frame, series = pandas.DataFrame(x, index=range(44, 0, -1)), pandas.Series(y, index=range(44, 0, -1))
    named = cs.Trainer(model, config).fit(frame, series, epochs=2)
    assert all("columns" in str(difference) for difference in cs.differences(named, expected))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x[:, :5], y), r"has shape \(\d+, 5\)"),
        (lambda x, y: (x, y[:-1]), "44 rows, but labels has 43"),
        (lambda x, y: (x, None), "labels are missing"),
        (lambda x, y: (x[:0], y[:0]), "no rows"),
        (lambda x, y: (x, y.astype(str)), "real numbers"),
        (lambda x, y: (x, y + 5), "output 'layer2'"),
        (lambda x, y: (iter(x), y), "must be an array"),
    ],
)
def test_bad_data_is_named_and_leaves_no_trace(spoil, message):
    model, config, data = dense()
    run = cs.Trainer(model, config)
    with pytest.raises(cs.DataError, match=message):
        run.fit(*spoil(data["x"], data["y"]), epochs=1)
    assert_same_run(run, cs.Trainer(model, config))


def test_a_batch_with_nan_changes_nothing():
    model, config, data = cases.convolutional()
    run, x = cs.Trainer(model, config), data["x"].astype(float)
    x[3, 0, 0, 0] = np.nan
    with pytest.raises(cs.DivergenceError, match="after 0 steps"):
        run.train_batch(x, data["y"])
    assert_same_run(run, cs.Trainer(model, config))


def test_padding_counts_for_nothing():
    model, config, data = cases.recurrent()
    padded = {name: np.where(data["features_mask"][:, None], data[name], 1e3) for name in "xy"}
    assert_close_params(
        trained((model, config, data | padded), epochs=1), trained(cases.recurrent(), epochs=1)
    )


def test_predictions_and_evaluators_are_in_the_labels_units():
    x = np.linspace(100, 200, 64)[:, None]
    y = 1000 + 30 * x[:, 0]
    config = cs.TrainingConfig(
        cs.MSE(), cs.Sgd(0.3), normalizer=cs.Standardize(), label_normalizer=cs.Standardize(), dtype="float64"
    )
    run = cs.Trainer(cs.Sequential([cs.Dense(1)], input=cs.FeedForward(1)), config).fit(x, y, epochs=30)
    assert_allclose(run.predict([[150.0], [300.0]]), [[5500], [10000]])
    assert run.evaluate(x, y + 10, evaluators=[cs.RegressionErrors()])["mae"] == pytest.approx(10)


def test_predictions_come_back_in_order_however_they_are_batched():
    model = cs.Sequential([cs.RnnToFeedForward(), cs.Dense(2)], input=cs.Recurrent(3))
    x = np.random.default_rng(0).random((7, 3, 4))
    small, large = (cs.Trainer(model, cs.TrainingConfig(cs.MSE(), batch_size=n)).predict(x) for n in (3, 7))
    assert_allclose(small, large, rtol=1e-5, atol=1e-6)


def test_settings_go_from_run_to_layer_to_rules():
    own = cs.LayerTraining(updater=cs.Sgd(), rules=[cs.Rule(cs.Role("bias"), updater=cs.Lion())])
    resting = cs.LayerTraining(pretrain_only=["bias"])
    layers = [
        cs.Dense(2, name="a", training=own),
        cs.BatchNorm(name="n"),
        cs.Dense(2, name="b", training=resting),
    ]
    config = cs.TrainingConfig(
        cs.MSE(), rules=[cs.Rule(cs.Named("?/weight") & ~cs.InLayer("b"), updater=cs.NoOp())]
    )
    run = cs.Trainer(cs.Sequential(layers, input=cs.FeedForward(2)), config)
    kinds = [type(settings.updater).__name__ for settings in run.optimizer.plan.values()]
    assert kinds == ["NoOp", "Lion", "Adam", "Adam", "Frozen", "Frozen", "Adam", "Frozen"]


def test_initializers_go_by_selector_and_other_layers_do_not_disturb_them():
    choices = [
        cs.Initialize(cs.Role("bias"), cs.ConstantInit(1)),
        cs.Initialize(cs.Named("b/bias"), cs.ConstantInit(2)),
    ]
    layers = [cs.Dense(2, name="a"), cs.Dense(2, name="b")]
    both = cs.Trainer(
        cs.Sequential(layers, cs.FeedForward(2)), cs.TrainingConfig(cs.MSE(), initializers=choices)
    )
    alone = cs.Trainer(cs.Sequential(layers[1:], cs.FeedForward(2)), cs.TrainingConfig(cs.MSE()))
    assert (both.params["a/bias"][0], both.params["b/bias"][0]) == (1, 2)
    assert_array_equal(both.params["b/weight"], alone.params["b/weight"])
    assert (both.params["a/weight"] != both.params["b/weight"]).all()


@pytest.mark.parametrize(
    ("layer", "changes", "message"),
    [
        (cs.Dense(2, cs.Softmax()), {}, "applied twice"),
        (cs.Dense(2), {"loss": [cs.MSE(), cs.MSE()]}, "one for each"),
        (cs.Dense(2), {"evaluators": [cs.Accuracy(output=1)]}, r"evaluators\[0\].output"),
        (cs.Dense(2), {"initializers": [cs.Initialize(cs.Role("gain"), cs.HeInit())]}, "matches none"),
        (cs.Dense(2, training=cs.LayerTraining(pretrain_only=["vb"])), {}, "has no 'vb'"),
    ],
)
def test_a_config_that_does_not_fit_the_model_is_refused(layer, changes, message):
    config = cs.replace(cs.TrainingConfig(cs.CrossEntropy()), **changes)
    with pytest.raises(cs.ConfigError, match=message):
        cs.Trainer(cs.Sequential([layer], input=cs.FeedForward(2)), config)


def test_a_cast_run_keeps_its_state_and_trains_on(tmp_path):
    run = trained(cases.graph(), until_step=3)
    moments = run.optimizer.state["size/weight"]["m"].copy()
    assert run.cast("float64").reset == {}
    assert set(run.params.buffers) == {"float64"}
    assert_array_equal(run.optimizer.state["size/weight"]["m"], moments.astype(np.float64), strict=True)
    run.save(tmp_path / "run.h5")
    data = cases.graph()[2]
    assert_same_run(cs.Trainer.load(tmp_path / "run.h5").fit(**data, epochs=2), run.fit(**data, epochs=2))


def test_what_shapes_an_epoch_cannot_change_within_one():
    run = trained(dense(), until_step=2)
    with pytest.raises(cs.ConfigError, match="cannot change within an epoch"):
        run.reconfigure(seed=1)
    assert_same_run(run, trained(dense(), until_step=2))


def test_loading_something_else_says_so(tmp_path):
    with pytest.raises(cs.CheckpointError, match="holds no checkpoint"):
        cs.Trainer.load(tmp_path)
    cs.save(tmp_path / "a.h5", {"step": 1})
    with pytest.raises(cs.CheckpointError, match="not a Trainer"):
        cs.Trainer.load(tmp_path / "a.h5")


@cs.register("tests.Counter")
class Counter(cs.Listener):
    def on_batch(self, event, state):
        state[event.operation.name] = state.get(event.operation.name, 0) + 1


def test_listeners_hear_the_operations_that_they_choose():
    heard = [cs.Operation.TRAINING_VALIDATION, cs.Operation.INFERENCE]
    model, config, data = dense(listeners=[Counter(operations=heard), cs.Timing()])
    run = trained((model, config, data), epochs=2)
    run.predict(data["x"])
    run.evaluate(data["x"], data["y"])
    assert run.listener_state(Counter) == {"TRAINING_VALIDATION": 2, "INFERENCE": 1}
    batches = {name: totals["batches"] for name, totals in run.listener_state(cs.Timing).items()}
    assert batches == {"training": 12, "training_validation": 2, "inference": 1, "evaluation": 1}
    assert [(o.is_training_phase, o.is_validation) for o in cs.Operation] == [(1, 0), (1, 1), (0, 0), (0, 0)]


def test_history_thins_its_steps_and_keeps_every_epoch():
    run = trained(dense(), epochs=3)
    assert run.history["steps"]["step"] == [4, 8, 12, 16]
    assert run.history["steps"]["learning_rate"][0] == run.config.updater.rate(3)
    assert run.history["epochs"]["step"] == [6, 12, 18]
    assert run.history["epochs"]["validation_accuracy"][-1] == run.metrics["validation_accuracy"]


def test_logging_and_a_bar_that_is_quiet_off_a_terminal(caplog, capfd):
    with caplog.at_level(logging.INFO, "confser"):
        trained(dense(listeners=[cs.Logging(every=4), cs.ProgressBar()]), epochs=1)
    assert [message.split(":")[0] for message in caplog.messages] == ["step 4", "training, epoch 1"]
    assert capfd.readouterr() == ("", "")


def test_the_bar_shows_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    trained(dense(listeners=[cs.ProgressBar()]), epochs=2)
    assert "12/12" in capsys.readouterr().err


def test_divergence_check_has_a_limit():
    with pytest.raises(cs.DivergenceError, match=r"at step 1 is .* above 0\.01"):
        trained(dense(listeners=[cs.DivergenceCheck(0.01)]), epochs=1)


@pytest.mark.parametrize(
    ("when", "steps"),
    [
        ({"steps": 5}, [5, 10, 13]),
        ({"epochs": 2}, [12, 13]),
        ({"minutes": 1e-12, "background": True}, range(1, 14)),
    ],
)
def test_checkpointing_by_steps_epochs_or_minutes(tmp_path, when, steps):
    trained(dense(listeners=[cs.Checkpointing(keep=[], **when)]), until_step=13, checkpoints=tmp_path)
    assert cs.Checkpoints(tmp_path).steps() == list(steps)


@pytest.mark.parametrize("values", [[1e9], np.array([1e9])])
def test_first_values_that_the_dtype_cannot_hold_are_refused(values):
    model = cs.Sequential([cs.Dense(1)], cs.FeedForward(1))
    with pytest.raises(cs.DataError, match="'layer0/bias' holds values that are too large for float16"):
        cs.Trainer(model, cs.TrainingConfig(cs.MSE(), dtype=np.float16), params={"layer0/bias": values})
