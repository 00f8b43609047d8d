"""Wrapped optimizers, gradients, hooks, devices and parts."""

from collections import defaultdict
from functools import partial

import pytest

import confser as cs
from confser.testing import assert_resumes
from tests.interop.restoring import restored, saved, started

torch = pytest.importorskip("torch")
from torch import nn, optim

from confser.interop.torch import GlobalRandomState


class Sharp(optim.Optimizer):
    """Laid out as SAM is: it shares its groups with an optimizer whose state its own state dict lacks."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "rho": 0.1})
        self.base = optim.Adam(self.param_groups)
        self.param_groups = self.base.param_groups

    def step(self):
        self.base.step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base.param_groups = self.param_groups


class Ahead:
    """Lookahead, as a class that is no optimizer and whose state dict is that of the inner one."""

    def __init__(self, parameters, lr):
        self.inner, self.count = optim.Adam(parameters, lr), 0
        self.slow = [each.detach().clone() for each in self.param_groups[0]["params"]]

    param_groups = property(lambda self: self.inner.param_groups)

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()
        self.count += 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            if self.count % 2 == 0:
                fast.data.copy_(slow.lerp_(fast.data, 0.5))

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Lookahead(Ahead, optim.Optimizer):
    """It never calls the constructor of torch's class."""


class OwnLayout(optim.Adam):
    def state_dict(self):
        return {"inner": super().state_dict(), "version": 2}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


class Adaptive(optim.SGD):
    """It keeps state in its groups, from its second step on."""

    def step(self):
        for group in self.param_groups:
            if "began" in group:
                group["sum"] = group.get("sum", 0) + 1
                group["lr"] /= group["sum"] + 1
            group["began"] = True
        super().step()


def accelerated(parameters, lr):
    return pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(optim.Adam(parameters, lr))


def training(kind=optim.Adam, rate=0.1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    return {"model": model, "optimizer": kind(model.parameters(), rate), "random": GlobalRandomState()}


def backward(state):
    state["model"](torch.randn(4, 2)).pow(3).sum().backward()


def train(state, steps=1):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        backward(state)
        state["optimizer"].step()
    return state


def weights(state):
    return [each.tolist() for each in state["model"].parameters()]


KINDS = [Sharp, Ahead, Lookahead, OwnLayout, Adaptive, accelerated]


@pytest.mark.parametrize("kind", KINDS)
def test_an_optimizer_of_its_own_kind_resumes_and_rolls_back(kind):
    assert_resumes(partial(training, kind), train, steps=4)
    file = saved(run := train(started(training(kind))))
    right = weights(train(run, 3))
    assert weights(train(restored(file, training(kind)), 3)) == right
    assert weights(train(restored(file, run), 3)) == right


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_rate_reaches_an_optimizer_of_its_own_kind(kind):
    file = saved(train(started(training(kind))))
    with pytest.raises(cs.CheckpointMismatchError, match=r"is 0\.1 in the checkpoint.*sets 0\.0"):
        restored(file, target := training(kind, 0.0))
    assert weights(target) == weights(training())
    restored(file, target, settings="new")
    assert target["optimizer"].param_groups[0]["lr"] == 0
    if kind not in (Ahead, Lookahead):
        assert weights(target) == weights(train(target))


def test_groups_that_began_with_one_tensor_as_their_rate():
    def build():
        return optim.SGD([{"params": [each]} for each in nn.Linear(1, 1).parameters()], torch.tensor(1.0))

    (run := started(build())).param_groups[1]["lr"] = torch.tensor(0.5)
    assert [group["lr"].item() for group in restored(run, build()).param_groups] == [1, 0.5]


def test_gradients_are_saved_until_a_step_has_used_them():
    backward(run := train(training()))
    resumed = restored(run, training())
    assert torch.equal(resumed["model"][0].weight.grad, run["model"][0].weight.grad)
    run["optimizer"].step()
    assert "gradients" not in cs.load(saved(run))["model"].runtime


def test_a_rollback_after_a_bad_step_clears_its_gradients():
    (run := train(training()))["optimizer"].zero_grad(set_to_none=False)
    file = saved(run)
    backward(run)
    run["optimizer"].step()
    assert not restored(file, run)["model"][0].weight.grad.any()


def test_a_compiled_step_is_one_graph_and_loses_no_gradient():
    run = train(training(optim.SGD))
    graphs = []
    step = torch.compile(run["optimizer"].step, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for _ in range(2):
        backward(run)
        step()
    backward(run)
    assert len(graphs) == 1
    assert torch.equal(restored(run, training(optim.SGD))["model"][0].bias.grad, run["model"][0].bias.grad)


def clamp(module, keys):
    module.bias.data.clamp_(0)


def fail(*arguments):
    raise ZeroDivisionError


@pytest.mark.parametrize("kind", [optim.Adam, *KINDS])
def test_a_hook_that_raises_takes_back_all_that_came_before(kind):
    file, target = saved(train(training(kind), 2)), train(training(kind))
    target["model"][0].register_load_state_dict_post_hook(clamp)
    target["model"][0].bias.data.fill_(-1)
    (last := nn.Identity()).register_load_state_dict_pre_hook(fail)
    before = saved(target)
    with pytest.raises(ZeroDivisionError):
        cs.restore(cs.load(file) | {"last": {}}, target | {"last": last})
    assert not cs.differences(cs.load(before), target)


def test_a_hook_sees_the_saved_values_and_may_keep_them():
    def remember(module, state, *others):
        module.kept, module.total = state["weight"], state["bias"].sum().item()

    source, target = nn.Linear(2, 2), nn.Linear(2, 2)
    target.register_load_state_dict_pre_hook(remember)
    restored(source, target)
    assert torch.equal(target.kept, source.weight) and target.total == source.bias.sum().item()


def test_a_hook_may_convert_what_it_is_given():
    def convert(module, state, *others):
        state.update(weight=state["weight"].float().contiguous(), bias=state["bias"].double())

    source, target = nn.Linear(2, 2), nn.Linear(2, 2)
    target.register_load_state_dict_pre_hook(convert)
    assert not cs.differences(restored(source, target), source)


def test_a_tie_is_kept_or_the_restore_is_refused():
    def build(tie):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight if tie else model[1].weight
        return model

    with pytest.raises(cs.CheckpointMismatchError, match="tied"):
        restored(build(True), build(False))
    with pytest.raises(cs.CheckpointMismatchError, match="shares memory"):
        restored(build(False), build(True))
    with torch.device("meta"):
        empty = build(True)
    restored(source := build(True), empty)
    assert empty[0].weight is empty[1].weight and torch.equal(empty[1].weight, source[0].weight)


def test_a_run_that_is_built_on_the_meta_device():
    def build():
        state = training()
        state["model"].table = torch.arange(2.0)
        state["model"].register_buffer("mask", torch.ones(2), persistent=False)
        return state

    file = saved(run := train(started(build())))
    right = weights(train(run))
    with torch.device("meta"):
        empty = build()
    assert weights(train(restored(file, empty))) == right
    assert (empty["model"].table.tolist(), empty["model"].mask.tolist()) == ([0, 1], [1, 1])


@pytest.fixture(scope="module")
def device():
    """torch's lazy device stands in for a GPU."""
    from torch._lazy import ts_backend

    ts_backend.init()
    return "lazy"


def test_tensors_return_to_their_device(device):
    def build():
        model = nn.Linear(2, 2).to(device)
        return {"model": model, "optimizer": optim.SGD(model.parameters(), momentum=0.5), "best": None}

    run, ones = started(build()), torch.ones(2, device=device)
    run["model"].sums, run["model"].bias.grad, run["best"] = [ones + 1], ones + 2, ones + 3
    run["optimizer"].state[run["model"].bias]["momentum_buffer"] = ones + 4
    model, optimizer, best = restored(run, build()).values()
    tensors = model.sums[0], model.bias.grad, best, optimizer.state[model.bias]["momentum_buffer"]
    assert [(each.device.type, each.cpu()[0].item()) for each in tensors] == [
        (device, value) for value in (2, 3, 4, 5)
    ]


def test_a_part_of_a_module_leaves_the_rest():
    run, target = train(training()), training()
    target["model"][0].register_load_state_dict_pre_hook(lambda module, state, *_: None)
    restored(run, target, only="model/0.*")
    assert weights(target) == weights(run)[:2] + weights(training())[2:]


def test_a_part_of_a_module_goes_through_its_hooks_or_changes_nothing():
    def double(module, state, *others):
        state["bias"] = state["bias"] * 2

    source, target = nn.Linear(2, 2), nn.Linear(2, 2)
    before, handle = target.bias.tolist(), target.register_load_state_dict_pre_hook(fail)
    with pytest.raises(ZeroDivisionError):
        restored(source, target, only="bias")
    assert target.bias.tolist() == before
    handle.remove()
    target.register_load_state_dict_pre_hook(double)
    assert torch.equal(restored(source, target, only="bias").bias, source.bias * 2)


@pytest.mark.parametrize("build", [partial(nn.LazyLinear, 2), partial(nn.Linear, 2, 2, device="meta")])
def test_a_part_of_a_module_that_has_no_memory(build):
    target = restored(source := nn.Linear(2, 2), build(), only=["weight", "bias"])
    assert torch.equal(target.weight, source.weight)


def test_a_part_of_a_modules_attributes():
    source, target = nn.Linear(1, 1), nn.Linear(1, 1)
    source.calls, source.other, target.calls, target.other = 3, 3, 0, 0
    restored(source, target, only="@runtime/@attributes/calls")
    assert (target.calls, target.other) == (3, 0)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_part_of_an_optimizer(steps):
    run, target = train(training(), 2), train(training(rate=0.5), steps)
    restored(run, target, only="optimizer/state/0.*")
    counts = defaultdict(int, {key: slots["step"].item() for key, slots in target["optimizer"].state.items()})
    assert [counts[each] for each in target["model"].parameters()] == [2, 2, steps, steps]
    assert target["optimizer"].param_groups[0]["lr"] == 0.5


def test_a_part_does_not_put_a_setting_back():
    with pytest.raises(cs.CheckpointMismatchError, match=r"the script sets 0\.5"):
        restored(train(started(training())), training(rate=0.5), only="optimizer/param_groups")


def test_what_is_loaded_after_the_model_sees_its_saved_weights():
    class Mastered(optim.SGD):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.masters = [each.tolist() for each in self.param_groups[0]["params"]]

    run, target, teacher = train(training(Mastered)), training(Mastered), nn.Identity()
    failing = teacher.register_load_state_dict_pre_hook(fail)
    with pytest.raises(ZeroDivisionError):
        restored(run | {"teacher": nn.Identity()}, target | {"teacher": teacher})
    assert weights(target) == weights(training())
    failing.remove()
    restored(run, target)
    assert target["optimizer"].masters == weights(run)

    target, seen = training(), []
    teacher.register_load_state_dict_post_hook(lambda *_: seen.extend(weights(target)))
    restored([run["model"], nn.Identity()], [target["model"], teacher])
    assert seen == weights(run)


def test_the_waiting_gradient_of_a_tensor_that_is_no_parameter():
    def build():
        (model := nn.Identity()).gain = torch.ones(1, requires_grad=True)
        return {"model": model, "optimizer": optim.SGD([model.gain])}

    (3 * (run := build())["model"].gain).backward()
    assert restored(run, build())["model"].gain.grad.item() == 3


class Average:
    def __init__(self, decay):
        self.decay, self.count, self.shadow = decay, 0, [torch.zeros(1)]

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_the_decay_of_a_moving_average_is_a_setting():
    run = started(Average(0.9))
    run.count, run.shadow = 2, [torch.ones(1)]
    with pytest.raises(cs.CheckpointMismatchError, match=r"'decay' is 0\.9.*sets 0\.5"):
        restored(run, Average(0.5))
    assert vars(restored(run, Average(0.5), settings="new")) == vars(run) | {"decay": 0.5}
    (empty := Average(0.9)).shadow = None
    assert vars(restored(run, empty)) == vars(run)
