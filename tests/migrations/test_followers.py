"""What hangs on a weight follows its edit exactly once, wherever it lies in the tree."""

import io
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from torch import nn

import confser as cs
from confser.interop.torch import Gradients, read_checkpoint


def release(migration=None, names="ab"):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            for name in names:
                self.add_module(name, nn.Linear(3, 3))

        if migration:
            _migrate = cs.weights_migration(from_version=1)(migration)

    return cs.versioned("acme.Pair", version=2 if migration else 1)(Pair)


def transpose(weights):
    weights.rearrange("a.weight", lambda w: w.T)


def saved(tree):
    cs.save(file := io.BytesIO(), tree)
    return file


def copies(model, prefix=""):
    return {prefix + name: torch.randn_like(each) for name, each in model.named_parameters()}


def stepped(parameters):
    optimizer = torch.optim.AdamW(parameters)
    for each in optimizer.param_groups[0]["params"]:
        each.grad = torch.randn_like(each)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


COPIES = {
    "beside an average": lambda cls: {"model": cls(), "ema": cls(), "copy": copies(cls())},
    "of a wrapper": lambda cls: {"model": nn.DataParallel(cls()), "copy": copies(cls(), "module.")},
    "of a submodule": lambda cls: {"model": nn.Sequential(cls(), cls()), "copy": copies(cls())},
    "of one weight": lambda cls: {"model": cls(), "copy": {"a.weight": torch.randn(3, 3)}},
}


@pytest.mark.parametrize("layout", COPIES)
def test_a_copy_follows_once(layout):
    file = saved(old := COPIES[layout](release()))
    cs.restore(file, new := COPIES[layout](release(transpose)))
    for name, each in old["copy"].items():
        assert torch.equal(new["copy"][name], each.T if name.endswith("a.weight") else each)


def test_gradients_beside_an_average_follow_once():
    model = release()()
    model.a.weight.grad = torch.randn(3, 3)
    file = saved({"model": model, "ema": type(model)(), "gradients": Gradients(model)})
    new = release(transpose)()
    cs.restore(cs.load(file), {"model": new, "ema": type(new)(), "gradients": Gradients(new)})
    assert torch.equal(new.a.weight.grad, model.a.weight.grad.T)


@pytest.mark.parametrize("moved", [lambda tree: tree, lambda tree: {"run": tree}])
def test_a_loaded_optimizer_finds_its_module(moved):
    def run(cls):
        return {
            "model": cls(),
            "inner": {"model": (model := cls()), "optimizer": stepped(model.parameters())},
        }

    def moment(run):
        return run["inner"]["optimizer"].state[run["inner"]["model"].a.weight]["exp_avg"]

    file = saved(moved(cs.load(saved(old := run(release())))))
    new = run(release(transpose))
    cs.restore(cs.load(file), moved(new))
    assert torch.equal(moment(new), moment(old).T)


def test_a_module_in_two_places_has_a_partial_applied_once():
    file = saved(nn.Sequential(old := release()(), old))
    new = release(lambda weights: weights.rearrange("a.weight", partial(torch.transpose, dim0=0, dim1=1)))()
    cs.restore(file, nn.Sequential(new, new))
    assert torch.equal(new.a.weight, old.a.weight.T)


def test_a_function_keeps_the_variables_of_its_turn_of_a_loop():
    def migrate(weights):
        for axis, name in enumerate("ab"):
            weights.rearrange(f"{name}.weight", lambda w: w.flip(axis))  # noqa: B023
            weights.change(f"{name}.bias", lambda w: w * (axis + 2))  # noqa: B023

    def run(model):
        return {"model": model, "optimizer": stepped(model.parameters()), "copy": copies(model)}

    file = saved(old := run(release()()))
    with pytest.warns(cs.ConfserWarning, match="afresh"):
        cs.restore(file, new := run(release(migrate)()))
    assert torch.equal(new["copy"]["a.bias"], old["copy"]["a.bias"] * 2)
    assert torch.equal(new["copy"]["a.weight"], old["copy"]["a.weight"].flip(0))


def test_a_function_that_fails_on_positions_is_named():
    def run():
        return {"model": (model := nn.Linear(3, 3).double()), "optimizer": stepped(model.parameters())}

    def edit(weights):
        weights.rearrange("weight", lambda w: w @ torch.eye(3).double().flip(0))

    with pytest.raises(cs.CheckpointMismatchError, match=r"'weight' cannot follow.*float32 positions"):
        cs.restore(saved(run()), run(), edit={"model": edit})


@pytest.mark.parametrize("order", ["sorted", "named", "unknown"])
def test_a_numbered_optimizer_is_not_swapped_by_a_rename(order, tmp_path):
    def run(model, is_old):
        named = sorted(model.named_parameters(), reverse=is_old and order == "named")
        return {"model": model, "optimizer": stepped(named if order == "named" else dict(named).values())}

    old = run(release()(), is_old=True)
    torch.save({key: each.state_dict() for key, each in old.items()}, tmp_path / "old.pt")
    new = run(release(lambda weights: weights.rename("a", "z"), "zb")(), is_old=False)
    if order == "unknown":
        with pytest.raises(cs.CheckpointMismatchError, match="numbers its parameters"):
            cs.load(saved(read_checkpoint(tmp_path / "old.pt")))
        return
    cs.restore(read_checkpoint(tmp_path / "old.pt"), new)
    assert torch.equal(
        new["optimizer"].state[new["model"].z.weight]["exp_avg"],
        old["optimizer"].state[old["model"].a.weight]["exp_avg"],
    )
