import copy
import io
from functools import partial

import pytest

import confser as cs

torch = pytest.importorskip("torch")
from torch import nn, optim

from confser.interop.torch import FlatOptimizer, convert_optimizer


def network():
    """Its second weight is large enough for its gradient to be read in place."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 128), nn.Linear(128, 128), nn.Linear(128, 2)).double()


def groups(model):
    return [
        {"params": model[0].parameters(), "lr": 0.002, "weight_decay": 0.0},
        {"params": model[1:].parameters()},
    ]


def train(model, optimizer, steps, schedule=None, set_to_none=True, clip=None):
    for step in steps:
        x = torch.randn(4, 3, generator=torch.Generator().manual_seed(step)).to(model[0].weight.dtype)
        optimizer.zero_grad(set_to_none)
        hidden = model[0](x)
        # The second layer sits some steps out.
        model[2](model[1](hidden) if step % 3 else hidden).square().mean().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if schedule:
            schedule.step()


def assert_same(ours, theirs, tolerance=1e-10):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    ("updater", "make"),
    [(cs.AdamW(), optim.AdamW), (cs.Sgd(), optim.SGD), (cs.Adam(), optim.Adam)],
    ids=["AdamW", "Sgd", "Adam"],
)
def test_it_follows_torch_with_groups_a_schedule_and_missing_gradients(updater, make, set_to_none):
    models = network(), network()
    for model, optimizer in zip(
        models, (FlatOptimizer(groups(models[0]), updater), make(groups(models[1]))), strict=True
    ):
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.02], total_steps=10)
        train(model, optimizer, range(8), schedule, set_to_none)
    assert_same(*models)


def test_a_group_can_be_added_later():
    models = network(), network()
    for model, make in zip(models, (FlatOptimizer, optim.Adam), strict=True):
        optimizer = make(model[2].parameters())
        train(model, optimizer, range(3))
        optimizer.add_param_group({"params": model[:2].parameters(), "lr": 0.01, "weight_decay": 0.1})
        train(model, optimizer, range(3, 6))
    assert_same(*models)


def test_confsers_own_settings():
    ours, theirs = network(), network()
    updater = cs.Sgd(cs.ExponentialSchedule(0.1, 0.5))
    flat = FlatOptimizer(ours, updater, gradient_normalization=cs.ClipGlobalNorm(0.1))
    train(ours, flat, range(4))
    optimizer = optim.SGD(theirs.parameters(), 0.1)
    train(theirs, optimizer, range(4), optim.lr_scheduler.ExponentialLR(optimizer, 0.5), clip=0.1)
    assert_same(ours, theirs, 1e-7)  # torch adds 1e-6 to the norm.
    assert flat.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]
    flat.param_groups[0]["lr"] = 1.0
    with pytest.raises(cs.ConfigError, match="is a Schedule"):
        flat.step()


def test_parameters_and_kept_gradients_are_neighbours_in_memory():
    model = network()
    train(model, FlatOptimizer(model), range(2), set_to_none=False)
    weight, bias = model[0].parameters()
    assert bias.data_ptr() == weight.data_ptr() + weight.nbytes
    assert bias.grad.data_ptr() == weight.grad.data_ptr() + weight.nbytes


def test_vectors_get_their_own_gradients_among_other_shapes_and_dtypes():
    kinds = [((3,), torch.float16), ((2, 2), torch.float32), ((4,), torch.float32), ((2,), torch.float64)]
    kinds += [((20_000,), torch.float32), ((5,), torch.float32)]
    params = [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape, dtype in kinds]
    optimizer = FlatOptimizer(params, cs.Sgd(1.0))
    for set_to_none in (True, False, False, True):
        optimizer.zero_grad(set_to_none)
        sum(number * p.sum() for number, p in enumerate(params, 1)).backward()
        # Among gradients that lie in the buffer, one that does not.
        params[2].grad = params[2].grad.clone()
        optimizer.step()
    assert [p.unique().tolist() for p in params] == [[-4 * number] for number in range(1, 7)]


def test_replaced_data_is_followed_and_a_converted_model_is_refused():
    models = network(), network()
    for model, make in zip(models, (optim.Adam, FlatOptimizer), strict=True):
        optimizer = make(model.parameters())
        model[0].weight.data = model[0].weight.data.clamp(-0.1, 0.1)
        train(model, optimizer, range(2))
    assert_same(*models)
    with pytest.raises(cs.DataError, match="convert the model first"):
        train(model.float(), optimizer, range(1))


def test_autograd_notices_a_step():
    model = network()
    optimizer = FlatOptimizer(model)
    loss = model(torch.ones(1, 3).double()).sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_torchs_own_saving_and_deepcopy_carry_on():
    model = network()
    optimizer = FlatOptimizer(groups(model), cs.AdamW())
    train(model, optimizer, range(4))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    loaded = copy.deepcopy(model)
    twins = [copy.deepcopy((model, optimizer)), (loaded, FlatOptimizer(groups(loaded), cs.AdamW()))]
    twins[1][1].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for pair in (model, optimizer), *twins:
        train(*pair, range(4, 7))
        assert_same(pair[0], model, 0)
    with pytest.raises(cs.CheckpointMismatchError, match="Lion"):
        FlatOptimizer(groups(loaded), cs.Lion()).load_state_dict(optimizer.state_dict())


CONVERTIBLE = [
    optim.SGD,
    partial(optim.SGD, momentum=0.9),
    partial(optim.SGD, momentum=0.8, nesterov=True),
    partial(optim.Adam, betas=(0.8, 0.9), eps=1e-5),
    partial(optim.AdamW, amsgrad=True),
    optim.AdamW,
    optim.Adamax,
    partial(optim.Adagrad, initial_accumulator_value=0.1),
    partial(optim.Adadelta, rho=0.8),
    partial(optim.RMSprop, lr=1e-4, alpha=0.9, momentum=0.5, centered=True),
    partial(optim.NAdam, decoupled_weight_decay=True),
]


@pytest.mark.parametrize("make", CONVERTIBLE)
@pytest.mark.parametrize("stop", [0, 1, 5])
@pytest.mark.filterwarnings("error")
def test_a_converted_optimizer_continues_under_the_old_schedule(make, stop):
    models = network(), network()
    for model, convert in zip(models, (convert_optimizer, lambda same: same), strict=True):
        optimizer = make(groups(model), weight_decay=0.1)
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        train(model, optimizer, range(stop), schedule)
        train(model, convert(optimizer), range(stop, 9), schedule)
    # torch keeps NAdam's product of momenta in float32.
    assert_same(*models, 1e-8 if isinstance(optimizer, optim.NAdam) else 1e-10)


def test_what_has_no_counterpart_is_refused():
    with pytest.raises(cs.ConfigError, match="no updater matches Rprop"):
        convert_optimizer(optim.Rprop(network().parameters()))
    with pytest.raises(cs.ConfigError, match="maximize"):
        convert_optimizer(optim.Adam(network().parameters(), maximize=True))
    with pytest.raises(cs.ConfigError, match="cannot span"):
        FlatOptimizer(groups(network()), gradient_normalization=cs.ClipGlobalNorm(1.0))
    with pytest.raises(cs.DataError, match="runs on the CPU"):
        FlatOptimizer(network().to("meta"))


def release(tag, version=1, migrate_state=None, migrate=lambda old: old):
    """An updater whose second version swaps its slots' meanings, and renames one to "step"."""

    class Heavy(cs.Updater):
        learning_rate: float = 0.5

        def rule(self, g, a, b):
            return 0.25 * b, 0.5 * a + g, a

    if version == 2:

        class Heavy(cs.Updater):
            learning_rate: float = 0.5

            def rule(self, g, b, step):
                return 0.25 * step, 0.5 * b + g, b

            _fields = cs.migration(from_version=1)(migrate)
            _slots = cs.state_migration(from_version=1)(migrate_state)

    return cs.register(tag, version=version)(Heavy)


def run_with(updater, steps):
    model = network()
    state = {"model": model, "optimizer": FlatOptimizer(model, updater)}
    train(*state.values(), range(steps))
    return state


def swap(state):
    return {"b": state["a"], "step": state["b"]}


def test_a_state_migration_lets_an_old_checkpoint_resume_exactly(tmp_path):
    first = release("tests.torch.Heavy")()
    old, straight = run_with(first, 3), run_with(first, 6)
    cs.save(tmp_path / "run.h5", old)
    state_dict = old["optimizer"].state_dict()
    second = release("tests.torch.Heavy", 2, swap)()
    restored, loaded = run_with(second, 0), run_with(second, 0)
    cs.restore(tmp_path / "run.h5", restored)
    loaded["model"].load_state_dict(old["model"].state_dict())
    loaded["optimizer"].load_state_dict(state_dict)
    for state in restored, loaded:
        train(*state.values(), range(3, 6))
        assert not cs.differences(state["model"], straight["model"])


@pytest.mark.parametrize(
    ("migrate_state", "migrate", "rate", "message"),
    [
        (lambda state: state, dict, 0.5, r"has the slots \['a', 'b'\], but the updater has \['b', 'step'\]"),
        (lambda state: state["c"], dict, 0.5, "state migration .* failed"),
        (swap, lambda old: {"learning_rate": 2 * old["learning_rate"]}, 1.0, "changes 'learning_rate'"),
    ],
)
def test_a_migration_that_cannot_resume_the_run_changes_nothing(
    migrate_state, migrate, rate, message, tmp_path
):
    cs.save(tmp_path / "run.h5", run_with(release("tests.torch.Faulty")(), 3))
    updater = release("tests.torch.Faulty", 2, migrate_state, migrate)(rate)
    target = run_with(updater, 1)
    with pytest.raises(cs.CheckpointMismatchError, match=message):
        cs.restore(tmp_path / "run.h5", target)
    assert not cs.differences(target, run_with(updater, 1))
