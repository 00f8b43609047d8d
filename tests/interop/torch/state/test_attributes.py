"""State that a module keeps outside its state dict."""

import logging
from collections import Counter, deque
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import confser as cs
from confser.testing import assert_resumes
from tests.interop.restoring import restored, saved, started

torch = pytest.importorskip("torch")
from torch import nn


class Phase(Enum):
    WARM = "warm"
    MAIN = "main"


@dataclass
class Totals:
    count: int = 0


class Annealer:
    def __init__(self, rate=0.5):
        self.rate, self.value, self.curve = rate, 1.0, abs

    def step(self):
        self.value *= self.rate


def holding(**attributes):
    module = nn.Linear(1, 1)
    vars(module).update(attributes)
    return module


CHANGES = {
    "flag": (lambda: False, True),
    "none": (lambda: None, 3),
    "to none": (lambda: torch.ones(2), None),
    "enum": (lambda: Phase.WARM, Phase.MAIN),
    "enums": (lambda: [Phase.WARM], [Phase.MAIN, Phase.WARM]),
    "dtype": (lambda: torch.float32, torch.bfloat16),
    "complex": (lambda: 1j, 2j),
    "frozenset": (frozenset, frozenset({1})),
    "set": (set, {1, 2}),
    "pairs as keys": (dict, {(0, 1): 2}),
    "counter": (Counter, Counter("aab")),
    "deque": (lambda: deque(maxlen=2), deque([1, 2], maxlen=2)),
    "scalar": (lambda: np.float32(1), np.float32(2)),
    "size": (lambda: torch.Size([1]), torch.Size([2, 3])),
    "longer tensor": (lambda: torch.zeros(1), torch.ones(3)),
    "tensor of another dtype": (lambda: torch.zeros(1), torch.ones(1).long()),
}


@pytest.mark.parametrize("begin", [started, lambda tree: tree], ids=["noted", "bare"])
@pytest.mark.parametrize(("first", "later"), CHANGES.values(), ids=CHANGES)
def test_a_changed_attribute_comes_back_and_rolls_back(begin, first, later):
    start = saved(run := begin(holding(value=first())))
    run.value = later
    for module, right in (restored(run, holding(value=first())), later), (restored(start, run), first()):
        assert (type(module.value), repr(module.value)) == (type(right), repr(right))


@pytest.mark.parametrize("name", ["drop_path", "search_dir", "rank", "lora_rank"])
def test_a_number_is_state_even_if_its_name_sounds_like_the_machine(name):
    setattr(run := started(holding(**{name: 8})), name, 4)
    assert getattr(restored(run, holding(**{name: 8})), name) == 4


def test_what_describes_the_machine_stays():
    run = holding(data_dir="/a", root=Path("/a"), local_rank=3, rank=0, where=torch.device("meta"))
    ours = {"data_dir": "/b", "root": Path("/b"), "local_rank": 1, "rank": -1, "where": torch.device("cpu")}
    assert vars(restored(run, holding(**ours), settings="saved")).items() >= ours.items()


def with_helpers(rate=0.5):
    helpers = {"totals": Totals(), "seen": SimpleNamespace(sum=torch.zeros(1)), "annealer": Annealer(rate)}
    module = holding(**helpers, meters={"a.b": Totals()}, log=logging.getLogger(__name__))
    module.annealer.owner = module
    return module


def advance(module):
    module.totals.count += 1
    module.meters["a.b"].count += 2
    module.seen.sum += 3
    module.annealer.step()
    return module


@pytest.mark.parametrize("begin", [started, lambda tree: tree], ids=["noted", "bare"])
def test_helper_objects_are_filled(begin):
    file, target = saved(advance(begin(with_helpers()))), with_helpers()
    totals, seen, annealer, meter = target.totals, target.seen, target.annealer, target.meters["a.b"]
    restored(file, target)
    assert (totals.count, meter.count, seen.sum.item(), annealer.value) == (1, 2, 3, 0.5)
    assert not [name for name in cs.load(file).runtime["@attributes"] if name.startswith("log")]


def test_a_helpers_setting_stays_the_scripts():
    annealer = restored(advance(started(with_helpers())), with_helpers(rate=0.9)).annealer
    assert (annealer.rate, annealer.value) == (0.9, 0.5)


def test_what_a_checkpoint_cannot_hold_is_left_as_built():
    start = saved(run := started(holding(cache=None, handles=[])))
    run.cache, run.last = object(), Annealer()
    run.handles.append(run.register_forward_hook(print))
    resumed = restored(run, holding(cache=None, handles=[]))
    assert (resumed.cache, resumed.handles) == (None, [])
    assert restored(start, run).cache is None


def test_attributes_are_made_and_deleted():
    start = saved(run := started(holding(early=1)))
    del run.early
    run.late = torch.ones(1)
    resumed = restored(run, holding(early=1))
    assert not hasattr(resumed, "early") and resumed.late.item() == 1
    restored(start, resumed)
    assert not hasattr(resumed, "late") and resumed.early == 1


def test_containers_and_generators_keep_their_identity():
    def build():
        return holding(history=deque(maxlen=2), nested={"all": []}, rng=np.random.default_rng(0))

    run, target = started(build()), build()
    run.history.append(1), run.nested["all"].append(2), run.rng.random()
    history, inner, rng = target.history, target.nested["all"], target.rng
    restored(run, target)
    assert (list(history), inner, rng.random()) == ([1], [2], run.rng.random())


def test_a_generator_that_the_run_added_or_dropped():
    run = started(holding(rngs=[torch.Generator()], rng=torch.Generator()))
    run.rngs.append(torch.Generator().manual_seed(5))
    run.rng = None
    resumed = restored(run, holding(rngs=[torch.Generator()], rng=torch.Generator()))
    assert resumed.rng is None and resumed.rngs[1].initial_seed() == 5


def test_a_list_that_the_run_took_from_elsewhere_is_not_overwritten():
    start, data = saved(run := started(holding(batch=[0]))), [1, 2]
    run.batch = data
    assert (restored(start, run).batch, data) == ([0], [1, 2])


def test_attributes_that_began_as_one_list_may_part():
    def build():
        return holding(best=(both := [0]), last=both)

    (run := started(build())).last = [1]
    resumed = restored(run, build())
    assert (resumed.best, resumed.last) == ([0], [1])


def test_buffers_that_the_run_made_stay_out_of_the_state_dict():
    def build():
        module = nn.Linear(1, 1)
        module.register_buffer("cache", None, persistent=False)
        return module

    run = started(build())
    run.cache = torch.ones(2)
    run.register_buffer("late", torch.ones(1), persistent=False)
    resumed = restored(run, build())
    assert [name for name, _ in resumed.named_buffers()] == ["cache", "late"]
    assert list(resumed.state_dict()) == ["weight", "bias"]


def test_assert_resumes_sees_a_plain_attribute():
    outside = Counter()

    def make():
        torch.manual_seed(0)
        return {"model": holding(calls=0)}

    def step(state):
        state["model"].calls += 1

    def leaking_step(state):
        outside[state["model"]] += 1
        state["model"].calls = outside[state["model"]]

    assert_resumes(make, step, steps=2)
    with pytest.raises(AssertionError, match=r"resumed after step 1(.|\n)*calls': 2 against 1"):
        assert_resumes(make, leaking_step, steps=2)


def test_a_script_may_drop_an_enum():
    assert restored(started(holding(phase=Phase.MAIN)), holding(phase=None)).phase is None


def test_an_unseeded_script_gets_back_its_draws_and_keeps_its_formulas():
    def build(base, length):
        drawn = {"seed": torch.randint(2**40, ()).item(), "noise": torch.randn(4)}
        return holding(**drawn, powers=base ** -torch.arange(4.0), mask=torch.ones(length))

    resumed = restored(run := started(build(10.0, 2)), build(2.0, 3))
    assert resumed.powers.tolist() == [1, 1 / 2, 1 / 4, 1 / 8] and len(resumed.mask) == 3
    assert resumed.seed == run.seed and torch.equal(resumed.noise, run.noise)


def test_extra_state_does_not_put_a_setting_back():
    class Decaying(nn.Module):
        def __init__(self, decay):
            super().__init__()
            self.decay, self.count = decay, 0

        def get_extra_state(self):
            return {"decay": self.decay, "count": self.count}

        def set_extra_state(self, state):
            vars(self).update(state)

    (run := started(Decaying(0.9))).count = 3
    assert restored(run, Decaying(0.5)).get_extra_state() == {"decay": 0.5, "count": 3}


def test_what_a_failed_hook_did_to_a_helper_or_through_numpy_is_taken_back():
    def spoil(module, *others):
        module.annealer.step()
        module.weight.detach().numpy()[:] = 7
        raise ZeroDivisionError

    before = (target := with_helpers()).weight.item()
    target.register_load_state_dict_pre_hook(spoil)
    with pytest.raises(ZeroDivisionError):
        restored(with_helpers(), target)
    assert (target.annealer.value, target.weight.item()) == (1, before)


def test_a_draw_is_told_from_a_formula_whatever_the_weights_say():
    def build(scale, seed):
        module = holding(noise=torch.randn(200), waves=scale * torch.arange(200.0).cos())
        nn.init.constant_(module.weight, seed)
        return module

    for seed in 0, 1:
        resumed = restored(run := started(build(1, 0)), build(2, seed))
        assert torch.equal(resumed.noise, run.noise) and torch.equal(resumed.waves, 2 * run.waves)


def test_ranks_that_began_from_seeds_of_their_own_save_the_same_module(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    modules = [started(holding(rank=rank, is_main=rank == 0)) for rank in range(2)]
    monkeypatch.undo()
    assert modules[0].weight != modules[1].weight
    modules[1].load_state_dict(modules[0].state_dict())  # As DDP does.
    modules[1].rank = 0
    assert saved(modules[0]).getvalue() == saved(modules[1]).getvalue()
