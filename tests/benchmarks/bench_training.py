"""One training step, beside eager PyTorch with fused Adam."""

import os
from itertools import pairwise

import numpy as np
import torch
from torch import nn

import confser as cs
from tests.benchmarks.harness import race, report


def dense(*sizes):
    ours = [cs.Dense(size, cs.ReLU()) for size in sizes[1:-1]]
    theirs = [module for pair in pairwise(sizes) for module in (nn.Linear(*pair), nn.ReLU())]
    return cs.Sequential([*ours, cs.Dense(sizes[-1])], cs.FeedForward(sizes[0])), nn.Sequential(*theirs[:-1])


def lenet():
    ours = [cs.Convolution(20, 5, activation=cs.ReLU()), cs.Pooling(2)]
    ours += [
        cs.Convolution(50, 5, activation=cs.ReLU()),
        cs.Pooling(2),
        cs.Dense(500, cs.ReLU()),
        cs.Dense(10),
    ]
    theirs = [
        nn.Conv2d(1, 20, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(20, 50, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
    ]
    theirs += [nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)]
    return cs.Sequential(ours, cs.Convolutional(1, 28, 28)), nn.Sequential(*theirs)


def normalized_convolutions():
    ours, theirs = [], []
    for before, after in [(3, 32), (32, 64), (64, 64)]:
        ours += [
            cs.Convolution(after, 3, padding="same"),
            cs.BatchNorm(),
            cs.ActivationLayer(cs.ReLU()),
            cs.Pooling(2),
        ]
        theirs += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    model = cs.Sequential([*ours, cs.Dropout(0.3), cs.Dense(10)], cs.Convolutional(3, 32, 32))
    return model, nn.Sequential(*theirs, nn.Dropout(0.3), nn.Flatten(), nn.Linear(1024, 10))


class Characters(nn.Module):
    def __init__(self, letters, units):
        super().__init__()
        self.lstm, self.dense = nn.LSTM(letters, units, batch_first=True), nn.Linear(units, letters)

    def forward(self, x):
        return self.dense(self.lstm(x)[0])


def characters(letters, units, steps):
    layers = [cs.LSTM(units), cs.Dense(letters)]
    return cs.Sequential(layers, cs.Recurrent(letters, steps, channels_last=True)), Characters(letters, units)


CASES = {
    "50-96-7, batch 32": (lambda: dense(50, 96, 7), 32, 200, 3),
    "64-128-10, batch 32": (lambda: dense(64, 128, 10), 32, 200, 3),
    "784-512-512-10, batch 128": (lambda: dense(784, 512, 512, 10), 128, 20, 1.15),
    "three convolutions with batch norm, batch 48": (normalized_convolutions, 48, 3, 1),
    "LSTM 77-200-77, 50 steps, batch 32": (lambda: characters(77, 200, 50), 32, 4, 1),
    "LSTM 20-48-20, 300 steps, batch 8": (lambda: characters(20, 48, 300), 8, 10, 0.8),
    "300-900-300-70-10, batch 50": (lambda: dense(300, 900, 300, 70, 10), 50, 25, None),
    "LeNet (20, 50, 500), batch 64": (lenet, 64, 5, None),
    "LSTM 40-100-40, 100 steps, batch 20": (lambda: characters(40, 100, 100), 20, 5, None),
}


def steps(build, batch_size):
    model, module = build()
    run = cs.Trainer(model, cs.TrainingConfig(cs.CrossEntropy()))
    optimizer = torch.optim.Adam(module.parameters(), fused=True)
    rng, (*positions, classes) = np.random.default_rng(0), run.network.output_types[0].shape
    # Enough batches that neither side learns them by heart, which would leave only tiny gradients.
    x = rng.standard_normal((64, batch_size, *model.input.shape), np.float32)
    y = rng.integers(0, classes, (64, batch_size, *positions))
    order = iter(rng.integers(0, 64, (1_000_000, 2)).tolist())

    def ours():
        features, labels = next(order)
        return run.train_batch(x[features], y[labels])

    def theirs():
        features, labels = next(order)
        optimizer.zero_grad()
        output = module(torch.from_numpy(x[features])).flatten(0, -2)
        loss = nn.functional.cross_entropy(output, torch.from_numpy(y[labels]).flatten())
        loss.backward()
        optimizer.step()
        return loss.item()

    return {"confser": ours, "torch": theirs}


def main():
    # A run gets there by itself within its first thousand steps.
    os.environ.setdefault("CONFSER_ENGINE", "numba")
    for work, (build, batch_size, calls, target) in CASES.items():
        report(work, race(steps(build, batch_size), rounds=7, calls=calls), {"torch": target})


if __name__ == "__main__":
    main()
