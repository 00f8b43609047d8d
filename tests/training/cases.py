"""Small runs that between them use everything that a resumed run must get back."""

import numpy as np

import confser as cs


def dense(**changes):
    rng = np.random.default_rng(0)
    x = rng.normal(3, 2, (44, 6)).astype(np.float32)
    y = (x[:, 0] > x[:, 1]).astype(int) + (x[:, 2] > 3)
    model = cs.Sequential([cs.Dense(8, cs.ReLU()), cs.Dropout(0.2), cs.Dense(3)], input=cs.FeedForward(6))
    config = cs.TrainingConfig(
        cs.CrossEntropy(),
        cs.Adam(cs.WarmupSchedule(cs.CosineSchedule(0.05, 20), 4, initial=0.01)),
        batch_size=8,
        seed=7,
        regularization=[cs.WeightDecay(0.01)],
        normalizer=cs.Standardize(),
        evaluators=[cs.Accuracy(), cs.PrecisionRecallF1(), cs.RocAuc()],
        listeners=[cs.History(points=4), cs.EarlyStopping(patience=9)],
    )
    return model, cs.replace(config, **changes), {"x": x, "y": y, "validation": (x[:9] + 1, y[:9])}


def convolutional():
    rng = np.random.default_rng(1)
    layers = [
        cs.Convolution(3, 3, padding="same"),
        cs.BatchNorm(),
        cs.Pooling(2),
        cs.Dropout(0.1),
        cs.Dense(2),
    ]
    config = cs.TrainingConfig(
        cs.CrossEntropy(),
        cs.Nesterovs(cs.ExponentialSchedule(0.01, 0.5, by="epoch")),
        batch_size=4,
        accumulate=2,
        devices=cs.cpus(2),
        normalizer=cs.ImageScaling(),
        gradient_normalization=cs.ClipGlobalNorm(1),
    )
    data = {"x": rng.integers(0, 256, (19, 1, 6, 6), np.uint8), "y": rng.integers(0, 2, 19)}
    return cs.Sequential(layers, input=cs.Convolutional(1, 6, 6)), config, data


def recurrent():
    rng = np.random.default_rng(2)
    model = cs.Sequential([cs.LSTM(4), cs.Dropout(0.2), cs.SimpleRNN(3), cs.Dense(2)], input=cs.Recurrent(3))
    config = cs.TrainingConfig(
        cs.MSE(),
        cs.RmsProp(),
        batch_size=4,
        truncate=3,
        accumulate=2,
        devices=cs.cpus(2),
        label_normalizer=cs.MinMax(),
        evaluators=[cs.RegressionErrors()],
    )
    mask = np.arange(8) < rng.integers(2, 9, (10, 1))
    return (
        model,
        config,
        {"x": rng.random((10, 3, 8)), "y": 50 * rng.random((10, 2, 8)), "features_mask": mask},
    )


def graph():
    rng = np.random.default_rng(3)
    slow = cs.LayerTraining(updater=cs.Sgd(0.01, 0.9), dtype="float64", constraints=[cs.MaxNorm(1)])
    model = cs.Graph(
        [cs.Input("a", cs.FeedForward(3)), cs.Input("b", cs.FeedForward(2))],
        [
            cs.Node("both", cs.Merge(), ["a", "b"]),
            cs.Node("hidden", cs.Dense(5, cs.Tanh(), training=slow), ["both"]),
            cs.Node("noise", cs.Dropout(0.3), ["hidden"]),
            cs.Node("kind", cs.Dense(3, training=cs.LayerTraining(dtype="float16")), ["noise"]),
            cs.Node("size", cs.Dense(1), ["noise"]),
        ],
        ["kind", "size"],
    )
    config = cs.TrainingConfig(
        [cs.CrossEntropy(), cs.MSE()],
        batch_size=4,
        normalizer=[cs.Standardize(), None],
        evaluators=[cs.Accuracy(), cs.RegressionErrors(output=1)],
    )
    x = [rng.random((14, 3)), rng.random((14, 2))]
    return model, config, {"x": x, "y": [rng.integers(0, 3, 14), rng.random(14)]}


def wide():
    rng = np.random.default_rng(4)
    model = cs.Sequential([cs.Dense(600, cs.ReLU()), cs.Dense(4)], input=cs.FeedForward(700))
    data = {"x": rng.random((224, 700), np.float32), "y": rng.integers(0, 4, 224)}
    return model, cs.TrainingConfig(cs.CrossEntropy(), batch_size=112), data


def trained(case, **limits):
    model, config, data = case
    return cs.Trainer(model, config).fit(**data, **limits)


def assert_same_run(a, b):
    assert cs.differences(a, b) == []
    assert {name: p.tobytes() for name, p in a.params.items()} == {
        n: p.tobytes() for n, p in b.params.items()
    }
