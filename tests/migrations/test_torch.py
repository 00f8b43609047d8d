"""An old run goes on under new code as it would have under the old."""

import copy
import io
from itertools import product
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch import nn

import confser as cs
from confser.interop.torch import FlatOptimizer, Gradients, read_checkpoint
from tests.migrations.releases import WIDTH, first, loss_of, losses, model_of, run_of, second, third, trained
from tests.serial.conftest import forget_modules


def saved(tree):
    cs.save(file := io.BytesIO(), tree)
    return file


def assert_same_run(old, new):
    assert losses(new) == pytest.approx(losses(old), rel=1e-7)


OPTIMIZERS = {
    "AdamW": None,
    "SGD": lambda groups: torch.optim.SGD(groups, 0.05, momentum=0.9),
    "NAdam": lambda groups: torch.optim.NAdam(groups, 0.01),
    "Adagrad": lambda groups: torch.optim.Adagrad(groups, 0.05, initial_accumulator_value=0.1),
    "flat": lambda groups: FlatOptimizer(groups, cs.Adam(0.01)),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("start", [first, lambda: first(versioned=True), second])
def test_each_release_resumes_in_the_last(start, optimizer):
    file = saved(old := trained(start(), optimizer=OPTIMIZERS[optimizer]))
    cs.restore(file, new := run_of(third(), OPTIMIZERS[optimizer], seed=1))
    assert_same_run(old, new)


@pytest.mark.parametrize("route", ["load", "open", "migrate", "folder"])
def test_every_way_in_runs_each_migration_once(route, tmp_path):
    store, old = cs.Checkpoints(tmp_path), run_of(first())
    store.restore(old)
    losses(old)
    path = store.save(1, old)
    new = run_of(third(), seed=1)
    if route == "migrate":
        cs.checkpoint.migrate(path)
        assert not cs.checkpoint.due_weights_migrations(path)
        cs.verify(path)
    if route == "open":
        with cs.open(path) as file:
            assert (file.array("model/0.mix.weight")[1:] == old["model"][0].mix.T[1:].detach().numpy()).all()
            cs.restore({key: file[key] for key in file}, new)
    elif route == "load":
        cs.restore(cs.load(path), new)
    else:
        cs.Checkpoints(tmp_path).restore(new, steps=(steps := []))
        assert len(steps) == (0 if route == "migrate" else 6)
    assert_same_run(old, new)


def test_only_goes_by_the_new_names():
    file = saved(old := trained(first()))
    cs.restore(file, new := run_of(third(), seed=1), only="model/0.qk.weight")
    assert torch.equal(
        new["model"][0].qk.weight, torch.cat([old["model"][0].q.weight, old["model"][0].k.weight])
    )


def test_frozen_layers_modes_and_waiting_gradients_follow():
    old = trained(first())
    old["model"][0].fc.requires_grad_(False)
    old["model"][1].eval()
    loss_of(old).backward()
    file = saved(old | {"gradients": Gradients(old["model"])})
    new = run_of(third(), seed=1)
    cs.restore(file, new | {"gradients": Gradients(new["model"])})
    cs.restore(file, new, only=list(new))
    frozen = [name for name, each in new["model"].named_parameters() if not each.requires_grad]
    assert frozen == ["0.gain", "0.mlp.weight", "0.mlp.bias", "1.0.gain", "1.1.gain"]
    assert {name for name, each in new["model"].named_modules() if not each.training} == {
        f"1.{name}".rstrip(".") for name, _ in new["model"][1].named_modules()
    }
    assert_same_run(old, new)


def test_copies_of_the_weights_follow():
    def with_copies(run):
        model = run["model"]
        shadow = {name: each.detach() * 2 for name, each in model.named_parameters()}
        return run | {"ema": torch.optim.swa_utils.AveragedModel(model), "shadow": shadow}

    file = saved(old := with_copies(trained(first())))
    cs.restore(
        file,
        new := with_copies(run_of(third(), seed=1, wrap=lambda m: torch.compile(m, backend="eager")))
        | {"shadow": {n: p.detach().clone() for n, p in model_of(third()).double().named_parameters()}},
    )
    x = torch.randn(5, WIDTH).double()
    torch.testing.assert_close(new["ema"].module._orig_mod(x), old["ema"](x))
    assert torch.equal(new["shadow"]["0.mix.weight"], old["shadow"]["0.mix"].T)


def test_a_module_in_two_places_is_migrated_once():
    def shared(block):
        def wrap(model):
            model[1][1] = model[0]
            return model

        return run_of(block, wrap=wrap)

    losses(old := shared(first()))
    file = saved(old)
    cs.restore(file, new := shared(third()))
    assert_same_run(old, new)


def test_a_subclass_has_its_bases_migrations():
    file = saved(old := trained(first()))
    cs.restore(file, new := run_of(type("Wider", (third(),), {})))
    assert_same_run(old, new)


def test_a_parent_moves_a_versioned_child():
    class Net(nn.Module):
        def __init__(self, block, name):
            super().__init__()
            self.add_module(name, block())

    old = Net(first(), "body")
    file = saved({"model": old})

    @cs.versioned("acme.Net", version=2)
    class Net(Net):
        @cs.weights_migration(from_version=1)
        def _rename(weights):
            weights.rename("body", "trunk")
            weights.add("extra")

    new = Net(block := third(), "trunk")
    new.extra = block()
    before = copy.deepcopy(new.extra.state_dict())
    cs.restore(file, {"model": new})
    assert torch.equal(new.trunk.mix.weight, old.body.mix.T)
    assert not cs.differences(before, new.extra.state_dict())


def test_a_file_of_format_1_is_version_1():
    path = next((Path(__file__).parents[1] / "interop" / "torch" / "release_0_1").glob("*.h5"))
    modules = {key: each for key, each in cs.load(path).items() if hasattr(each, "runtime")}
    key, old = next(iter(modules.items()))

    @cs.versioned("acme.Flat", version=2)
    class Flat(nn.Module):
        @cs.weights_migration(from_version=1)
        def _flatten(weights):
            for name in weights:
                weights.rename(name, name.replace(".", "_") + "_")

    new = Flat()
    for name, tensor in old.items():
        new.register_buffer(name.replace(".", "_") + "_", torch.zeros_like(tensor))
    cs.restore(path, {key: new}, only=key)
    assert all(torch.equal(*pair) for pair in zip(new.state_dict().values(), old.values(), strict=True))


def test_a_newer_file_is_refused():
    file = saved(trained(third()))
    new = run_of(second())
    for read in (lambda: cs.restore(file, new), lambda: cs.load(file), lambda: cs.open(file)["model/2.bias"]):
        with pytest.raises(cs.CheckpointMismatchError, match=r"'model/0': acme.Block was saved as version 3"):
            read()


def test_mistakes_in_a_declaration():
    with pytest.raises(cs.RegistrationError, match=r"no way from version 1 to 2.*weights_migration"):
        cs.versioned("acme.Gap", version=2)(type("Gap", (nn.Module,), {}))
    with pytest.raises(cs.RegistrationError, match="torch or flax nnx module"):
        cs.versioned("acme.Plain")(type("Plain", (), {}))
    second()
    with pytest.raises(cs.RegistrationError, match="belongs to"):
        cs.versioned("acme.Block")(type("Other", (nn.Module,), {}))

    class Forgotten(nn.Module):
        @cs.weights_migration(from_version=1)
        def _nothing(weights): ...

    with pytest.raises(cs.CheckpointError, match="has a weights migration but no version"):
        cs.save(io.BytesIO(), Forgotten())


def test_another_tag_is_not_taken_for_version_1():
    file = saved(old := trained(third()))
    block = third()
    forget_modules()
    cs.versioned("acme.Layer", version=3)(block)
    with pytest.raises(cs.CheckpointMismatchError, match=r"aliases=\['acme.Block'\]"):
        cs.restore(file, run_of(block))
    cs.versioned("acme.Layer", version=3, aliases=["acme.Block"])(block)
    cs.restore(file, new := run_of(block))
    assert_same_run(old, new)


@pytest.mark.parametrize("start", [first, second, third])
def test_the_version_of_a_plain_state_dict_shows_in_its_names(start):
    old = trained(start())
    plain = {"model": dict(old["model"].state_dict()), "optimizer": old["optimizer"].state_dict(), "step": 3}
    cs.restore(plain, new := run_of(third(), seed=1))
    assert_same_run(old, new)


def test_a_plain_state_dict_that_fits_two_versions_is_refused():
    @cs.versioned("acme.Turned", version=2)
    class Turned(nn.Linear):
        @cs.weights_migration(from_version=1)
        def _turn(weights):
            weights.rearrange("weight", lambda w: w.T)

    plain, new = nn.Linear(3, 3).state_dict(), Turned(3, 3)
    with pytest.raises(cs.CheckpointMismatchError, match=r"fit 1 and 2.*versions=\{'acme.Turned': 2\}"):
        cs.restore(plain, new)
    for version, expected in (1, plain["weight"].T), (2, plain["weight"]):
        cs.restore(plain, new, versions={"acme.Turned": version})
        assert torch.equal(new.weight, expected)


def test_factored_moments_are_named_and_nothing_changes():
    def adafactor(groups):
        return torch.optim.Adafactor(groups, 0.01)

    file = saved(trained(first(), optimizer=adafactor))
    new = run_of(second(), adafactor, seed=1)
    before = saved(new)
    with pytest.raises(
        cs.CheckpointMismatchError, match=r"'optimizer': the '(row|col)_var' of '0.qkv.weight'"
    ):
        cs.restore(file, new)
    assert not cs.differences(cs.load(before), new)

    def reset(weights):
        for name in [name for name in weights if "qkv" in name]:
            weights.reset(name)

    with pytest.warns(cs.ConfserWarning, match="'model/0.qkv.weight'.* starts afresh"):
        cs.restore(file, new, edit={"model": reset})
    state, block = new["optimizer"].state, new["model"][0]
    assert block.qkv.weight not in state
    assert state[block.mlp.weight]["step"] == 3


@pytest.mark.parametrize("what", ["requires_grad", "group", "steps"])
def test_unlike_weights_are_not_joined(what):
    old = trained(first())
    weight, groups = old["model"][0].k.weight, old["optimizer"].param_groups
    if what == "requires_grad":
        weight.requires_grad_(False)
    elif what == "group":
        groups[0]["params"] = [each for each in groups[0]["params"] if each is not weight]
        groups[1]["params"].append(weight)
    else:
        old["optimizer"].state[weight]["step"] += 1
    file = saved(old)
    with pytest.raises(cs.CheckpointMismatchError, match=what):
        cs.restore(file, run_of(second()))


def test_lbfgs_cannot_follow():
    def run(block):
        model = model_of(block).double()
        return {"model": model, "optimizer": torch.optim.LBFGS(model.parameters(), max_iter=2), "step": 0}

    old = run(first())
    old["optimizer"].step(lambda: (loss := loss_of(old), loss.backward())[0])
    file = saved(old)
    with pytest.raises(cs.CheckpointMismatchError, match="spans all parameters"):
        cs.restore(file, run(second()))


def language_model(words, optimizer=torch.optim.AdamW):
    model = nn.Sequential(nn.Embedding(words, 3), nn.Linear(3, words, bias=False))
    model[1].weight = model[0].weight
    run = {"model": model, "optimizer": optimizer(model.parameters())}
    model(torch.arange(4)).square().sum().backward()
    run["optimizer"].step()
    return run


@pytest.mark.parametrize("names", [["0.weight"], ["1.weight"], ["0.weight", "1.weight"]])
def test_a_vocabulary_grows_with_its_ties_and_moments(names):
    def grow(weights):
        for name in names:
            weights.rearrange(name, lambda w: torch.cat([w[:2], torch.randn(2, 3), w[2:], w.mean(0, True)]))

    old, new = language_model(5), language_model(8)
    cs.restore(saved(old), new, edit={"model": grow})
    rows, (before, after) = [0, 1, 4, 5, 6], (run["model"][1].weight for run in (old, new))
    assert torch.equal(after[rows], before)
    assert torch.equal(after[7], before.mean(0))
    assert new["model"][0].num_embeddings == 8
    for slot in ("exp_avg", "exp_avg_sq"):
        moments = new["optimizer"].state[after][slot]
        assert torch.equal(moments[rows], old["optimizer"].state[before][slot])
        assert not moments[[2, 3, 7]].any()


def test_positions_are_exact_in_a_large_weight():
    def run(shape):
        model = nn.Linear(*shape, bias=False)
        model.weight.grad = torch.randn_like(model.weight)
        (optimizer := torch.optim.SGD(model.parameters(), momentum=0.9)).step()
        return {"model": model, "optimizer": optimizer}

    old, new = run((2900, 2901)), run((2901, 2900))
    cs.restore(old, new, edit={"model": lambda weights: weights.rearrange("weight", torch.t)})
    before, after = (next(iter(each["optimizer"].state.values()))["momentum_buffer"] for each in (old, new))
    assert torch.equal(after, before.T)


def test_state_that_does_not_begin_at_zero_is_not_grown():
    def grow(weights):
        weights.rearrange("0.weight", lambda w: nn.functional.pad(w, (0, 0, 0, 1)))

    old, new = (language_model(words, torch.optim.Rprop) for words in (5, 6))
    with pytest.raises(cs.CheckpointMismatchError, match="not known how those begin"):
        cs.restore(saved(old), new, edit={"model": grow})


@pytest.mark.parametrize("function", [lambda w: w * 2, lambda w: w.mul_(2), lambda w: w + 1])
def test_other_values_are_no_rearrangement(function):
    old, new = language_model(5), language_model(5)
    file = saved(old)
    with pytest.raises(cs.CheckpointMismatchError, match=r"use weights\.change"):
        cs.restore(file, new, edit={"model": lambda weights: weights.rearrange("0.weight", function)})
    with pytest.warns(cs.ConfserWarning, match="starts afresh"):
        cs.restore(file, new, edit={"model": lambda weights: weights.change("0.weight", function)})
    assert torch.equal(new["model"][1].weight, function(old["model"][0].weight.detach()))
    assert not new["optimizer"].state


def test_a_new_head_in_a_group_of_its_own():
    def run(classes, groups):
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, classes))
        optimizer = torch.optim.Adam([{"params": part.parameters()} for part in groups(model)])
        return {"model": model, "optimizer": optimizer, "ema": copy.deepcopy(model)}

    def new_head(weights):
        weights.drop("1")
        weights.add("1")

    old, new = run(2, lambda model: [model]), run(5, list)
    old["model"](torch.ones(3)).sum().backward()
    old["optimizer"].step()
    file, head = saved(old), new["model"][1].weight.clone()
    with pytest.raises(
        cs.CheckpointMismatchError, match=r"edit=\{'model': edit\}[\s\S]*weights.add\('1.weight'\)"
    ):
        cs.restore(file, new)
    cs.restore(file, new, edit={"model": new_head, "ema": new_head})
    assert torch.equal(new["model"][1].weight, head)
    assert set(new["optimizer"].state) == set(new["model"][0].parameters())


def test_an_edit_of_the_average_leaves_the_optimizer_alone():
    def run():
        return (state := language_model(4)) | {"average": copy.deepcopy(state["model"])}

    old, new = run(), run()
    cs.restore(saved(old), new, edit={"average": lambda weights: weights.rearrange("0.weight", torch.flipud)})
    assert torch.equal(new["average"][0].weight, old["average"][0].weight.flipud())
    assert not cs.differences(*({key: each[key] for key in ("model", "optimizer")} for each in (old, new)))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.rename("0.wieght", "x"), r"there is no '0.wieght'; did you mean '0.weight'"),
        (lambda w: w.rename("0", "1"), "'1.weight' is taken"),
        (lambda w: w.add("0"), "drop it first"),
        (lambda w: w.split("0.weight", ["a", "b"]), "2 parts of equal length"),
        (lambda w: w.split("0.weight", ["a"], axis=2), "no axis 2"),
        (lambda w: w.rearrange("0", torch.t), "name one weight"),
        (lambda w: w.change("0.weight", lambda each: None), "must return an array"),
        (lambda w: 1 / 0, r"the edit of 'model' failed: ZeroDivisionError"),
    ],
)
def test_mistakes_in_an_edit(edit, message):
    with pytest.raises(cs.CheckpointMismatchError, match=message):
        cs.restore(saved(language_model(5)), language_model(5), edit={"model": edit})


def test_an_edit_needs_weights_to_work_on():
    with pytest.raises(cs.CheckpointMismatchError, match="no weights at 'modle'"):
        cs.restore(saved(language_model(5)), language_model(5), edit={"modle": print})


def test_a_lazy_target_gets_the_error_of_its_mismatch():
    with pytest.raises(cs.CheckpointMismatchError, match=r"1\.weight"):
        cs.restore(saved(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))), nn.Sequential(nn.LazyLinear(3)))


def test_a_new_weight_needs_values():
    file = saved(trained(second())["model"])
    with torch.device("meta"):
        new = model_of(third()).double()
    with pytest.raises(cs.CheckpointMismatchError, match=r"'0\.gain': it is new"):
        cs.restore(file, new)


def test_a_mismatch_prints_a_migration_that_works():
    file, block = saved(old := trained(first())), second()
    forget_modules()
    plain = type(
        "Block",
        (nn.Module,),
        {"__init__": lambda self: vars(self).update(vars(block())), "forward": block.forward},
    )
    with pytest.raises(
        cs.CheckpointMismatchError, match=r"in the class Block, under @confser\.versioned"
    ) as caught:
        cs.restore(file, run_of(plain))
    scope = {"confser": cs, "plain": plain}
    exec("class Block(plain):\n" + str(caught.value).partition("version=2):\n")[2], scope)
    cs.restore(file, new := run_of(cs.versioned("acme.Block", version=2)(scope["Block"])))
    assert_same_run(old, new)


def test_a_module_comes_back_from_its_config(tmp_path):
    @cs.register("acme.Sizes")
    class Sizes(cs.Config):
        width: int

    @cs.versioned("acme.Net")
    class Net(nn.Module):
        def __init__(self, sizes):
            super().__init__()
            self.fc = nn.Linear(sizes.width, 2)

    old = Net(Sizes(3)).bfloat16().eval().requires_grad_(False)
    cs.save(path := tmp_path / "net.h5", {"model": old})

    @cs.register("acme.Sizes", version=2, migrations={1: lambda old: {"inputs": old["width"]}})
    class Sizes(cs.Config):
        inputs: int

    @cs.versioned("acme.Net", version=2)
    class Net(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.config, self.head = config, nn.Linear(config.inputs, 2)

        @cs.weights_migration(from_version=1)
        def _rename(weights):
            weights.rename("fc", "head")

    stream = torch.get_rng_state()
    for new in (
        cs.load(path)["model"],
        cs.open(path)["model"],
        cs.load(saved(copy.deepcopy(cs.load(path)["model"]))),
    ):
        assert (type(new), new.config, new.training, new.head.weight.requires_grad) == (
            Net,
            Sizes(3),
            False,
            False,
        )
        assert torch.equal(new.head.weight, old.fc.weight)
    assert torch.equal(stream, torch.get_rng_state())
    assert "fc.weight" in cs.load(path, raw=True)["model"]


@pytest.mark.parametrize("turns", [False, True])
def test_a_rename_by_hand_needs_only_torchs_own_keys(turns):
    def run(name):
        model = nn.ModuleDict({name: nn.Linear(2, 2)})
        optimizer = torch.optim.Adam(model.parameters())
        (model[name](torch.randn(3, 2)) * torch.randn(3, 2)).sum().backward()
        optimizer.step()
        return {"model": model, "optimizer": optimizer}

    tree = cs.load(saved(old := run("fc")))
    for part in tree["model"], tree["optimizer"]["state"]:
        for name in list(part):
            part[name.replace("fc", "mlp")] = part.pop(name)
    tree["optimizer"]["param_groups"][0]["params"] = ["mlp.weight", "mlp.bias"]
    edit = {"model": lambda weights: weights.rearrange("mlp.weight", torch.t)} if turns else None
    cs.restore(tree, new := run("mlp"), edit=edit)
    before = old["optimizer"].state[old["model"].fc.weight]["exp_avg"]
    assert torch.equal(
        new["optimizer"].state[new["model"].mlp.weight]["exp_avg"], before.T if turns else before
    )


def test_renaming_a_frozen_layer_by_hand_is_refused():
    old = nn.ModuleDict({"fc": nn.Linear(2, 2).requires_grad_(False)})
    state = cs.load(saved(old))
    for name in list(state):
        state[name.replace("fc", "mlp")] = state.pop(name)
    with pytest.raises(cs.CheckpointMismatchError, match=r"'fc\.weight' was frozen"):
        cs.restore(state, nn.ModuleDict({"mlp": nn.Linear(2, 2)}))


def turned(version):
    body = {"_turn": cs.weights_migration(from_version=1)(lambda w: w.rearrange("weight", torch.t))}
    cls = type("Turned", (nn.Linear,), body if version == 2 else {})
    return nn.Sequential(cs.versioned("acme.Turned", version=version)(cls)(3, 3))


class Holder:
    def __init__(self, module, key):
        self.module, self.key = module, key

    def state_dict(self):
        return {self.key: self.module.state_dict()} if self.key else self.module.state_dict()

    def load_state_dict(self, state):
        self.module.load_state_dict(state[self.key] if self.key else state)


class Average(Holder):
    def __init__(self, module, key, decay=0.9):
        self.module, self.key, self.decay = module, key, decay


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "route", ["state dict", "load", "torch.save", *product([Holder, Average], ["", "ema"])]
)
def test_a_state_dict_says_which_version_it_is(route, version, tmp_path):
    def tree(module):
        return {"x": module.state_dict() if isinstance(route, str) else route[0](module, route[1])}

    cs.checkpoint.note_as_built(state := tree(old := turned(version)))
    file, new = saved(state), turned(2)
    if route == "load":
        new.load_state_dict(cs.load(file)["x"])
    elif route == "torch.save":
        torch.save(nn.DataParallel(old).state_dict(), tmp_path / "model.pt")
        cs.restore(read_checkpoint(tmp_path / "model.pt"), new)
    else:
        cs.restore(file, tree(new))
    assert torch.equal(new[0].weight, old[0].weight.T if version == 1 else old[0].weight)


def test_a_list_of_the_weights_is_refused():
    def tree(model):
        return {"model": model, "shadow": [each.detach().clone() for each in model.parameters()]}

    file = saved(tree(turned(1)))
    with pytest.raises(cs.CheckpointMismatchError, match="'shadow': it lists weights like those of 'model'"):
        cs.restore(file, tree(turned(2)))


def test_a_holder_gets_what_was_added():
    file = saved({"ema": Holder(old := trained(first())["model"], "module")})
    cs.restore(file, {"ema": Holder(new := model_of(third()).double(), "module")})
    torch.testing.assert_close(new(x := torch.randn(5, WIDTH).double()), old(x))


def test_a_fused_optimizer_takes_columns_of_its_state():
    def run(names):
        model = nn.ParameterDict({name: nn.Parameter(torch.randn(3, 8 // len(names))) for name in names})
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.1, fused=True)}

    def step(state):
        (torch.cat(list(state["model"].values()), 1).sin() * torch.arange(8)).sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return torch.cat(list(state["model"].values()), 1)

    step(old := run("c"))
    cs.restore(saved(old), new := run("ab"), edit={"model": lambda w: w.split("c", ["a", "b"], axis=1)})
    torch.testing.assert_close(step(new), step(old))


@pytest.mark.parametrize("through_load", [False, True])
def test_an_optimizer_of_several_modules_under_ddp_follows(through_load):
    def parts(run):
        wrapped = nn.parallel.DistributedDataParallel(run["model"][1])
        return {"a": run["model"][0], "b": wrapped, "c": run["model"][2], "optimizer": run["optimizer"]}

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        file = saved(parts(old := trained(first())))
        new = run_of(third(), seed=1) | {"step": old["step"]}
        cs.restore(cs.load(file) if through_load else file, parts(new))
        assert_same_run(old, new)
    finally:
        torch.distributed.destroy_process_group()


def test_a_tied_weight_takes_one_function_once_and_refuses_two_factors():
    def scaled(factors):
        def scale(weights):
            for name, factor in factors.items():
                weights.change(name, lambda w: w * factor)  # noqa: B023

        model = torch.nn.ParameterDict(dict.fromkeys("ab", torch.nn.Parameter(torch.ones(2))))
        cs.save(file := io.BytesIO(), {"model": model})
        cs.restore(file, {"model": model}, edit={"model": scale})
        return model["b"].tolist()

    assert scaled({"a": 2, "b": 2}) == [2, 2]
    with pytest.raises(cs.CheckpointMismatchError, match=r"with \[2\], so it cannot have it with \[3\]"):
        scaled({"a": 2, "b": 3})
