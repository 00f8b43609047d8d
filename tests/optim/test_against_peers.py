import numpy as np
import pytest

import confser as cs
from tests.optim.cases import TextbookAdam, arrays, train

STEPS = 80


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    # torch keeps Nadam's product of momenta in the default dtype.
    torch.set_default_dtype(torch.float64)
    yield torch
    torch.set_default_dtype(torch.float32)


def assert_same(ours, theirs):
    for name, values in theirs.items():
        np.testing.assert_allclose(ours.params[name], np.asarray(values), rtol=1e-12, atol=1e-12)


def run_torch(torch, name, options, schedule=None):
    params = {key: torch.tensor(array, requires_grad=True) for key, array in arrays(0).items()}
    optimizer = getattr(torch.optim, name)(params.values(), **options)
    scheduler = schedule and schedule(optimizer)
    for step in range(STEPS):
        for key, gradient in arrays(1000 + step).items():
            params[key].grad = torch.tensor(gradient)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return {key: p.detach() for key, p in params.items()}


@pytest.mark.parametrize(
    ("updater", "name", "options"),
    [
        (cs.Sgd(), "SGD", {}),
        (cs.Sgd(0.1, 0.8), "SGD", {"lr": 0.1, "momentum": 0.8}),
        (cs.Sgd(0.1, 0.8, rate_in_velocity=True), "SGD", {"lr": 0.1, "momentum": 0.8}),
        (cs.Nesterovs(), "SGD", {"momentum": 0.9, "nesterov": True}),
        (cs.AdaGrad(), "Adagrad", {}),
        (cs.AdaGrad(initial_v=0.1), "Adagrad", {"initial_accumulator_value": 0.1}),
        (cs.RmsProp(), "RMSprop", {}),
        (cs.RmsProp(momentum=0.7), "RMSprop", {"momentum": 0.7}),
        (cs.RmsProp(momentum=0.7, centered=True), "RMSprop", {"momentum": 0.7, "centered": True}),
        (cs.AdaDelta(), "Adadelta", {}),
        (cs.Adam(), "Adam", {}),
        (cs.Adam(0.1, 0.5, 0.7, 1e-2), "Adam", {"lr": 0.1, "betas": (0.5, 0.7), "eps": 1e-2}),
        (TextbookAdam(), "Adam", {"lr": 1e-2}),
        (cs.AdamW(), "AdamW", {}),
        (cs.AdaMax(), "Adamax", {}),
        (cs.Nadam(), "NAdam", {}),
        (
            cs.Nadam(0.01, 0.99, momentum_decay=0.5),
            "NAdam",
            {"lr": 0.01, "betas": (0.99, 0.999), "momentum_decay": 0.5},
        ),
        (cs.AMSGrad(beta2=0.8), "Adam", {"amsgrad": True, "betas": (0.9, 0.8)}),
        (cs.NoOp(), "SGD", {"lr": 1}),
    ],
    ids=str,
)
def test_trajectory_agrees_with_torch(torch, updater, name, options):
    assert_same(train(cs.Optimizer(arrays(0), updater), STEPS), run_torch(torch, name, options))


@pytest.mark.parametrize(("penalty", "name"), [(cs.L2(0.1), "Adam"), (cs.WeightDecay(0.1), "AdamW")])
def test_penalties_under_a_schedule_agree_with_torch(torch, penalty, name):
    ours = cs.Optimizer(arrays(0), cs.Adam(cs.ExponentialSchedule(0.05, 0.97)), regularization=[penalty])
    options = {"lr": 0.05, "weight_decay": 0.1}
    theirs = run_torch(torch, name, options, lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.97))
    assert_same(train(ours, STEPS), theirs)


def test_skipped_parameters_follow_torch_without_a_gradient(torch):
    ours = cs.Optimizer(arrays(0), cs.AdamW(0.05))
    params = {key: torch.tensor(array, requires_grad=True) for key, array in arrays(0).items()}
    theirs = torch.optim.AdamW(params.values(), lr=0.05)
    for step in range(12):
        skip = [["a/bias"], [], ["a/bias", "b/weight"]][step % 3]
        grads = {key: g for key, g in arrays(step).items() if key not in skip}
        ours.step(grads, skip=skip)
        for key, p in params.items():
            p.grad = torch.tensor(grads[key]) if key in grads else None
        theirs.step()
    assert_same(ours, {key: p.detach() for key, p in params.items()})


@pytest.mark.parametrize(
    ("settings", "transform"),
    [
        ({"updater": cs.AdaBelief(0.01)}, lambda optax: optax.adabelief(0.01)),
        (
            {"updater": cs.Lion(0.01), "regularization": [cs.WeightDecay(1e-3)]},
            lambda optax: optax.lion(0.01),
        ),
        (
            {"updater": cs.AdamW(0.01, weight_decay=0.1), "gradient_normalization": cs.ClipGlobalNorm(5)},
            lambda optax: optax.chain(optax.clip_by_global_norm(5), optax.adamw(0.01, weight_decay=0.1)),
        ),
        (
            {"updater": cs.Sgd(0.1), "gradient_normalization": cs.ClipValue(0.5)},
            lambda optax: optax.chain(optax.clip(0.5), optax.sgd(0.1)),
        ),
    ],
)
def test_trajectory_agrees_with_optax(settings, transform):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    with jax.enable_x64():
        params, method = arrays(0), transform(optax)
        state, update = method.init(params), jax.jit(method.update)
        for step in range(STEPS):
            updates, state = update(arrays(1000 + step), state, params)
            params = optax.apply_updates(params, updates)
    assert_same(train(cs.Optimizer(arrays(0), **settings), STEPS), params)


@pytest.mark.parametrize(
    ("schedule", "peer"),
    [
        (cs.CosineSchedule(1, 50, 0.1), lambda s, o: s.CosineAnnealingLR(o, 50, 0.1)),
        (cs.PolynomialSchedule(1, 30, power=1.5), lambda s, o: s.PolynomialLR(o, 30, 1.5)),
        (cs.PolynomialSchedule(0.25, 30, final=1), lambda s, o: s.LinearLR(o, 0.25, 1, 30)),
        (cs.ExponentialSchedule(1, 0.5, every=7), lambda s, o: s.StepLR(o, 7, 0.5)),
        (cs.PiecewiseSchedule({0: 1, 5: 0.5, 20: 0.25}), lambda s, o: s.MultiStepLR(o, [5, 20], 0.5)),
        (
            cs.CyclicalSchedule(0.1, 1, 6, 4, cycle_decay=0.5),
            lambda s, o: s.CyclicLR(o, 0.1, 1, 6, 4, "triangular2", cycle_momentum=False),
        ),
        (
            cs.CyclicalSchedule(0.1, 1, 6, step_decay=0.95),
            lambda s, o: s.CyclicLR(o, 0.1, 1, 6, None, "exp_range", 0.95, cycle_momentum=False),
        ),
        *(
            (ours, lambda s, o: s.SequentialLR(o, [s.LinearLR(o, 0.1, 1, 10), s.ExponentialLR(o, 0.9)], [10]))
            for ours in (
                cs.WarmupSchedule(cs.ExponentialSchedule(1, 0.9), 10, initial=0.1),
                cs.JoinSchedule([cs.PolynomialSchedule(0.1, 10, 1), cs.ExponentialSchedule(1, 0.9)], [10]),
            )
        ),
    ],
)
def test_schedule_agrees_with_torch(torch, schedule, peer):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = peer(torch.optim.lr_scheduler, optimizer)
    for step in range(50):
        assert schedule(step) == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-12, abs=1e-15)
        optimizer.step()
        scheduler.step()
