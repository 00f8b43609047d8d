"""The runs behind fixtures/format-1 and fixtures/format-2, which were saved at `STOP` and end at `STEPS`."""

from pathlib import Path

import numpy as np

import confser as cs
from tests.optim.test_trajectories import values

FOLDER = Path(__file__).parents[1] / "fixtures" / "format-1"
STOP, STEPS = 7, 14

X = values(1)[:216].reshape(36, 6)
Y = (X[:, 0] > X[:, 1]).astype(np.int64) + (X[:, 2] > 0)


def optimizer():
    params = {
        "body": {"weight": values(2)[:12].reshape(4, 3).astype(np.float32), "bias": values(3)[:3]},
        "head": values(4)[:5].astype(np.float16),
    }
    return cs.Optimizer(
        params,
        cs.Adam(cs.WarmupSchedule(cs.PolynomialSchedule(0.1, 20), 9)),
        regularization=[cs.WeightDecay(0.01)],
        gradient_normalization=cs.ClipGlobalNorm(1.0),
        rules=[cs.Rule(cs.Role("bias"), updater=cs.Nesterovs(0.01), regularization=[])],
    )


def step_optimizer(optimizer, until):
    for step in range(optimizer.iteration, until):
        grads = {name: values(step)[: p.size].reshape(p.shape) for name, p in optimizer.params.items()}
        optimizer.step(grads, skip=["head"] if step % 5 == 0 else [])
    return optimizer


def trainer():
    layers = [cs.Dense(5, cs.Tanh()), cs.BatchNorm(), cs.Dropout(0.2), cs.Dense(3)]
    config = cs.TrainingConfig(
        cs.CrossEntropy(),
        cs.Adam(cs.CosineSchedule(0.05, 20)),
        batch_size=8,
        seed=7,
        devices=cs.cpus(2),
        normalizer=cs.Standardize(),
        evaluators=[cs.Accuracy(), cs.PrecisionRecallF1()],
        listeners=[cs.History(), cs.EarlyStopping(patience=9)],
        dtype="float64",
    )
    return cs.Trainer(cs.Sequential(layers, input=cs.FeedForward(6)), config)


def fit(run, until):
    return run.fit(X, Y, until_step=until, validation=(X[:9] / 2, Y[:9]))


def torch_state():
    import torch
    from torch import nn

    from confser.interop.torch import GlobalRandomState, ResumableLoader

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.BatchNorm1d(5), nn.Linear(5, 3)).double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    data = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20),
        "loader": ResumableLoader(torch.utils.data.DataLoader(data, batch_size=8, shuffle=True)),
        "random": GlobalRandomState(),
        "step": 0,
    }


def step_torch(state, until):
    from torch.nn.functional import cross_entropy

    while True:
        for x, y in state["loader"]:
            state["optimizer"].zero_grad()
            cross_entropy(state["model"](x), y).backward()
            state["optimizer"].step()
            state["schedule"].step()
            state["step"] += 1
            if state["step"] == until:
                return state
