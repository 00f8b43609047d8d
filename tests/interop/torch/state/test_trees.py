"""On random trees of modules, a restore gives what `load_state_dict` gives, or changes nothing."""

import random
from copy import deepcopy

import pytest

import confser as cs
from tests.interop.restoring import restored, saved

torch = pytest.importorskip("torch")
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrizations

pytestmark = pytest.mark.filterwarnings("ignore")


class Versioned(nn.Linear):
    """Its first version kept half the weight."""

    def _load_from_state_dict(self, state, prefix, metadata, *others):
        if metadata["version"] < self._version:
            state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2
        super()._load_from_state_dict(state, prefix, metadata, *others)


class Renewed(Versioned):
    _version = 2


class WithExtra(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.extra = {"seen": torch.randn(2), "name": str(torch.rand(()).item())}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


class Growing(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.register_buffer("queue", torch.randn(length))

    def _load_from_state_dict(self, state, prefix, *others):
        self.queue.resize_(state[f"{prefix}queue"].shape)
        super()._load_from_state_dict(state, prefix, *others)


def negate_bias(module, state, prefix, *others):
    state[f"{prefix}bias"] = -state[f"{prefix}bias"]


def rename_on_save(module, state, prefix, metadata):
    state[f"{prefix}offset"] = state.pop(f"{prefix}bias")


def rename_on_load(module, state, prefix, *others):
    state[f"{prefix}bias"] = state.pop(f"{prefix}offset")


def halve(module, keys):
    module.weight.data /= 2


def rebind(module, keys):
    module.bias = nn.Parameter(module.weight.detach().sum(1))


def hooked(**hooks):
    module = nn.Linear(2, 2)
    for kind, hook in hooks.items():
        getattr(module, f"register_{kind}_hook")(hook)
    return module


def tied():
    pair = nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 2))
    pair[1].weight = pair[0].weight
    return pair


def odd_tensors():
    module = nn.ParameterList(
        [torch.randn(0, 2), torch.randn(()), torch.randn(2, 3).T, torch.randn(2).half()]
    )
    module.register_buffer("view", module[2].detach()[0])
    module.register_buffer("nothing", None)
    return module


def on_meta():
    with torch.device("meta"):
        return nn.Linear(2, 2)


# Each takes the role of the tree: "source", "oracle" or "target".
LEAVES = [
    lambda role: nn.Linear(2, 2),
    lambda role: nn.BatchNorm1d(2),
    lambda role: nn.LSTM(1, 1),
    lambda role: nn.Identity(),
    lambda role: nn.ModuleList(),
    lambda role: nn.Linear(2, 2) if role == "source" else nn.LazyLinear(2),
    lambda role: on_meta() if role == "target" else nn.Linear(2, 2),
    lambda role: (Versioned if role == "source" else Renewed)(2, 2),
    lambda role: Renewed(2, 2),
    lambda role: WithExtra(2, 2),
    lambda role: Growing(5 if role == "source" else 1),
    lambda role: hooked(load_state_dict_pre=negate_bias),
    lambda role: hooked(load_state_dict_post=halve),
    lambda role: hooked(load_state_dict_post=rebind),
    lambda role: hooked(state_dict_post=rename_on_save, load_state_dict_pre=rename_on_load),
    lambda role: parametrizations.weight_norm(nn.Linear(2, 2)),
    lambda role: nn.utils.spectral_norm(nn.Linear(2, 2)),
    lambda role: tied(),
    lambda role: odd_tensors(),
]
WRAPPERS = [nn.DataParallel, checkpoint_wrapper, lambda module: torch.compile(module, backend="eager")]


def tree(seed, role):
    """The oracle has the source's wrappers, as torch needs. The target has others."""
    shape, wrapping, made = random.Random(seed), random.Random(seed + (role == "target")), []

    def grow(depth):
        if made and shape.random() < 0.1:
            return shape.choice(made)
        if depth and (depth > 2 or shape.random() < 0.6):
            module = shape.choice(LEAVES)(role)
        else:
            names = shape.sample(["a", "b", "module", "0"], shape.randint(1, 3))
            module = nn.ModuleDict({name: grow(depth + 1) for name in names})
        made.append(wrapping.choice(WRAPPERS)(module) if wrapping.random() < 0.15 else module)
        bare.append(module)
        return made[-1]

    bare = []
    root = grow(0)
    if role == "source":
        for tensor in (*root.parameters(), *root.buffers()):
            tensor.detach().copy_(torch.randn(tensor.shape) * 9)
    return root, bare


def contents(modules):
    """Told without confser, and without the hooks of a state dict."""
    found = []
    for module in (each for root in modules for each in root.modules() if _is_no_wrapper(each)):
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        found += [
            (name, type(each), "empty" if is_lazy(each) or each.is_meta else each.tolist())
            for name, each in own
        ]
        found.append(repr(deepcopy(vars(module).get("extra"))))
    return found


def _is_no_wrapper(module):
    return type(module).__name__ not in ("DataParallel", "CheckpointWrapper", "OptimizedModule")


def fail(module, keys):
    raise ZeroDivisionError


@pytest.mark.parametrize("seed", range(150))
def test_a_restore_agrees_with_load_state_dict(seed):
    torch.manual_seed(seed)
    (source, _), (oracle, expected), (target, parts) = (
        tree(seed, role) for role in ("source", "oracle", "target")
    )
    file = saved(source)
    oracle.load_state_dict(deepcopy(source.state_dict()))

    before, handle = contents(parts), parts[-1].register_load_state_dict_post_hook(fail)
    with pytest.raises(ZeroDivisionError):
        cs.restore(file, target)
    assert contents(parts) == before

    handle.remove()
    restored(file, target)
    assert contents(parts) == contents(expected)
