import copy
import io
from functools import partial
from types import SimpleNamespace

import pytest

import confser as cs
from confser.testing import assert_resumes, assert_round_trips

torch = pytest.importorskip("torch")
from torch import nn, optim
from torch.optim import lr_scheduler as lr

from confser.interop.torch import (
    FlatOptimizer,
    GlobalRandomState,
    Gradients,
)
from confser.interop.torch.state import (
    randomness,
    tensors,
)


def saved(tree):
    cs.save(file := io.BytesIO(), tree)
    return file


def bits(tensor):
    return tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8).tolist()


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4, bias=False), nn.Dropout(), nn.Linear(4, 2, bias=False)).to(dtype)


def training(make_optimizer, make_schedule=None, dtype=torch.float32):
    model = network(dtype)
    optimizer = make_optimizer(model.parameters())
    # The schedule comes first, which is the order that torch warns against.
    schedule = make_schedule and make_schedule(optimizer)
    return {"schedule": schedule, "optimizer": optimizer, "model": model, "random": GlobalRandomState()}


def step(state):
    model, optimizer, schedule = state["model"], state["optimizer"], state["schedule"]

    def closure():
        optimizer.zero_grad()
        loss = model(torch.randn(5, 3, dtype=model[0].weight.dtype)).square().mean()
        loss.backward()
        return loss

    optimizer.step(closure)
    if schedule:
        schedule.step(*([1.0] if isinstance(schedule, lr.ReduceLROnPlateau) else []))


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float64", "float8_e4m3fn", "float8_e5m2", "int64", "complex64"]
)
@pytest.mark.parametrize("viewable", [True, False], ids=["in place", "through the host"])
def test_tensors_keep_their_bits(dtype, viewable, monkeypatch):
    if not viewable:
        monkeypatch.setattr(tensors, "as_sink", tensors._TensorElsewhere)
    whole = torch.randint(256, (4, 48), dtype=torch.uint8).view(getattr(torch, dtype))
    tree = {"turned": whole.T, "gaps": whole[::2, 1::2], "scalar": whole[0, 0], "empty": whole[:0]}
    tree["conjugate"] = whole.conj()
    target = {name: torch.zeros(value.shape, dtype=value.dtype) for name, value in tree.items()}
    before = dict(target)
    cs.restore(saved(tree), target)
    for result in cs.load(saved(tree)), before:
        for name, value in tree.items():
            assert (result[name].dtype, result[name].shape) == (value.dtype, value.shape)
            assert bits(result[name]) == bits(value)


def test_autograd_notices_a_restore():
    weight = torch.ones(2, requires_grad=True)
    loss = weight.square().sum()
    cs.restore(saved({"w": torch.zeros(2)}), {"w": weight})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_without_values_are_refused():
    with pytest.raises(cs.CheckpointError, match=r"'model/weight'.*meta"):
        saved({"model": nn.Linear(1, 1, device="meta")})
    with pytest.raises(cs.CheckpointError, match="lazy"):
        saved(nn.LazyLinear(1))


class Odd(nn.Module):
    def __init__(self, cached=2):
        super().__init__()
        self.embed, self.head, self.norm = nn.Embedding(5, 3), nn.Linear(3, 5), nn.BatchNorm1d(3)
        self.head.weight = self.embed.weight
        self.register_buffer("noise", torch.randn(2), persistent=False)
        self.register_buffer("cache", torch.arange(cached), persistent=False)
        self.register_buffer("positions", torch.arange(3).expand(2, 3))
        self.register_buffer("graph", torch.randn(3, 3).relu().to_sparse())
        self.history = []

    def get_extra_state(self):
        return {"history": self.history}

    def set_extra_state(self, state):
        self.history = state["history"]


def test_a_module_comes_back_whole():
    model, other = Odd(cached=4), Odd()
    model.history = [torch.ones(2), "text"]
    model.norm.eval().requires_grad_(False)
    cs.restore(saved(model), other)
    assert cs.differences(model, other) == []
    assert other.head.weight is other.embed.weight
    assert torch.equal(other.noise, model.noise)
    assert torch.equal(other.graph.to_dense(), model.graph.to_dense())
    assert (other.training, other.norm.training, other.norm.bias.requires_grad) == (True, False, False)
    assert other.history[1] == "text"
    assert_round_trips(model)


def test_observers_take_the_saved_shapes():
    quantization = pytest.importorskip("torch.ao.quantization")
    used, fresh = (quantization.default_per_channel_weight_fake_quant() for _ in range(2))
    used(torch.randn(3, 2))
    cs.restore(saved(used), fresh)
    assert not cs.differences(used, fresh)


def test_load_gives_state_dicts_that_torch_takes():
    state, other = training(optim.Adam), training(optim.Adam)
    step(state)
    loaded = cs.load(saved(state))
    assert list(loaded["optimizer"]["state"]) == ["0.weight", "2.weight"]
    torch.save(loaded["model"], file := io.BytesIO())
    other["model"].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    other["optimizer"].load_state_dict(loaded["optimizer"])
    assert not cs.differences(state, other)


def test_a_bare_state_dict_and_a_part_restore_into_a_module():
    model, other, lazy = nn.Linear(2, 2), nn.Linear(2, 2), nn.LazyLinear(2)
    cs.restore(saved({"m": model}), {"m": other}, only="m/bias")
    assert torch.equal(other.bias, model.bias) and not torch.equal(other.weight, model.weight)
    for target in other, lazy:
        cs.restore(saved(model.state_dict()), target)
        assert torch.equal(target.weight, model.weight)


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_wrappers_leave_no_trace_in_names(process_group):
    state, other = training(optim.Adam), training(optim.Adam)
    step(state)
    other["model"][0] = torch.compile(other["model"][0], backend="eager")
    other["model"] = torch.compile(nn.parallel.DistributedDataParallel(other["model"]), backend="eager")
    cs.restore(saved(state), other)
    assert not cs.differences(state, other)
    own = nn.DataParallel(nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)}))
    assert list(cs.load(saved(own))) == ["module.weight"]


OPTIMIZERS = {
    name: kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam")
} | {
    "SGD": partial(optim.SGD, momentum=0.9),
    "LBFGS": partial(optim.LBFGS, lr=0.01, max_iter=3),
    "fused": partial(optim.AdamW, fused=True, lr=torch.tensor(0.01)),
    "flat": FlatOptimizer,
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_every_optimizer_resumes(make):
    assert_resumes(partial(training, make), step, steps=3)


@pytest.mark.parametrize("make", [optim.NAdam, FlatOptimizer])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_state_keeps_a_dtype_that_is_not_the_parameters(make, dtype):
    assert_resumes(partial(training, make, dtype=dtype), step, steps=3)


@pytest.mark.parametrize("make", [optim.SparseAdam, OPTIMIZERS["SGD"]])
def test_sparse_gradients(make):
    def start():
        torch.manual_seed(0)
        model = nn.Embedding(9, 2, sparse=True)
        return {
            "model": model,
            "optimizer": make(model.parameters()),
            "rng": torch.Generator().manual_seed(1),
        }

    def advance(state):
        state["optimizer"].zero_grad()
        state["model"](torch.randint(9, (4,), generator=state["rng"])).square().sum().backward()
        state["optimizer"].step()

    assert_resumes(start, advance, steps=3)


class KeepsAFunction(lr.LRScheduler):
    def __init__(self, optimizer):
        self.curve = lambda count: 0.1 / (1 + count)
        super().__init__(optimizer)

    def get_lr(self):
        return [self.curve(self.last_epoch)]


SCHEDULES = {
    "lambda": lambda o: lr.LambdaLR(o, lambda count: 0.9**count),
    "partial": lambda o: lr.MultiplicativeLR(o, partial(pow, 0.9)),
    "milestones": lambda o: lr.MultiStepLR(o, [1, 3, 3]),
    "plateau": lambda o: lr.ReduceLROnPlateau(o, patience=1),
    "one cycle": lambda o: lr.OneCycleLR(o, 0.1, total_steps=9),
    "cyclic": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2"),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
    "swa": lambda o: optim.swa_utils.SWALR(o, 0.1),
    "sequence": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.CosineAnnealingLR(o, 4)], [2]),
    "own": KeepsAFunction,
}


@pytest.mark.parametrize("make", [optim.SGD, partial(FlatOptimizer, updater=cs.Sgd())], ids=["torch", "flat"])
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_every_schedule_resumes(make, schedule):
    assert_resumes(partial(training, make, schedule), step, steps=4)


@pytest.mark.parametrize("make", [optim.Adam, FlatOptimizer])
def test_state_follows_names_and_can_go_back_to_the_start(make):
    state, other = training(make), training(lambda parameters: make(list(parameters)[::-1]))
    start = saved(state)
    step(state)
    cs.restore(saved(state), other)
    for ours, theirs in zip(state["model"].parameters(), other["model"].parameters(), strict=True):
        assert not cs.differences(state["optimizer"].state[ours], other["optimizer"].state[theirs])
    cs.restore(start, state)
    assert not cs.differences(cs.load(start), state)


def test_a_restore_reuses_the_state_that_is_there():
    state = training(optim.Adam)
    step(state)
    slot = state["optimizer"].state[state["model"][0].weight]["exp_avg"]
    cs.restore(saved(state), state)
    assert state["optimizer"].state[state["model"][0].weight]["exp_avg"] is slot


@pytest.mark.parametrize(
    ("optimizer", "schedule", "message"),
    [
        (optim.SGD, "lambda", "has Adam, the target SGD"),
        (lambda ps: optim.Adam([{"params": [p]} for p in ps]), "lambda", "1 parameter group"),
        (lambda ps: optim.Adam(list(ps)[:1]), "lambda", "'2.weight' only in the checkpoint"),
        (optim.Adam, "sequence", r"has LambdaLR, the target SequentialLR\(LinearLR"),
    ],
)
def test_a_misfit_changes_nothing(optimizer, schedule, message):
    state, other = training(optim.Adam, SCHEDULES["lambda"]), training(optimizer, SCHEDULES[schedule])
    step(state)
    before = copy.deepcopy(other["model"])
    with pytest.raises(cs.CheckpointMismatchError, match=message):
        cs.restore(saved(state), other)
    assert not cs.differences(before, other["model"])


def test_a_scaler_and_accumulated_gradients_resume():
    def start():
        state = training(optim.Adam)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        return state | {"scaler": scaler, "gradients": Gradients(state["model"]), "batch": 0}

    def advance(state):
        state["scaler"].scale(state["model"](torch.randn(5, 3)).square().mean()).backward()
        state["batch"] += 1
        if state["batch"] % 2 == 0:
            state["scaler"].step(state["optimizer"])
            state["scaler"].update()
            state["optimizer"].zero_grad()

    assert_resumes(start, advance, steps=6)


def test_the_generators_of_devices(monkeypatch):
    calls = []
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 2,
        init=lambda: calls.append("init"),
        get_rng_state=lambda index: torch.tensor([index + 5], dtype=torch.uint8),
        set_rng_state=lambda state, index: calls.append((state.item(), index)),
    )
    monkeypatch.setattr(randomness, "_backends", lambda: {"cuda": cuda})
    file = saved(GlobalRandomState())
    cuda.device_count = lambda: 1
    with pytest.warns(cs.ConfserWarning, match="had 2 cuda"):
        cs.restore(file, GlobalRandomState())
    assert calls == ["init", (5, 0)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_run_on_a_gpu_resumes():
    with torch.device("cuda"):
        assert_resumes(partial(training, partial(optim.AdamW, fused=True)), step, steps=3)
