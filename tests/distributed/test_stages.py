"""Pipeline stages, whose ranks hold different names. Here the ranks are threads."""

import pytest

import confser as cs
from tests.checkpoint.test_ranks import on_threads

torch = pytest.importorskip("torch")
nn = torch.nn

SPLITS = [["abcd"], ["ab", "cd"], ["a", "bcd"], ["a", "bc", "d"], ["ab", "cd", "ab", "cd"]]


class Stage(nn.Module):
    def __init__(self, names, scale):
        super().__init__()
        self.layers = nn.ModuleDict({name: nn.Linear(20, 20) for name in names})
        self.is_last = "d" in names
        for name, layer in self.layers.items():
            layer.calls = 0
            for each in layer.parameters():
                nn.init.constant_(each, scale * ord(name))


def stage(names, steps):
    model = Stage(names, steps + 1)
    optimizer = torch.optim.Adam(model.parameters())
    for name, layer in [*model.layers.items()] * steps:
        layer.calls += ord(name)
        layer.train(name in "ad").bias.requires_grad_(name != "c")
        layer.weight.grad = torch.full((20, 20), float(ord(name)))
    for _ in range(steps):
        optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer, "step": steps}


@pytest.mark.parametrize("before", SPLITS, ids="|".join)
def test_any_split_restores_into_any_other(before, tmp_path):
    path = tmp_path / "run.h5"
    on_threads(len(before), lambda ranks: cs.save(path, stage(before[ranks.rank], 2), ranks=ranks))
    assert list(cs.load(path)["model"]) == list(stage("abcd", 0)["model"].state_dict())
    for after in SPLITS:

        def restore(ranks, after=after):
            names = after[ranks.rank]
            target, expected = stage(names, 0), stage(names, 2)
            cs.restore(path, target, ranks=ranks)
            if len(before) == 1:  # One process cannot say what follows from the split.
                expected["model"].is_last = target["model"].is_last
            return cs.differences(target, expected)

        assert on_threads(len(after), restore) == [[]] * len(after), after


def test_a_name_that_no_stage_takes_is_an_error_on_all(tmp_path):
    path = tmp_path / "run.h5"
    on_threads(2, lambda ranks: cs.save(path, stage(["ab", "cd"][ranks.rank], 2), ranks=ranks))

    def restore(ranks):
        target = stage(names := ["ab", "d"][ranks.rank], 0)
        with pytest.raises(cs.CheckpointMismatchError, match=r"no rank has 'model/layers\.c\.bias'"):
            cs.restore(path, target, ranks=ranks)
        return cs.differences(target, stage(names, 0))

    assert on_threads(2, restore) == [[], []]


def test_stages_with_the_same_names_get_their_own_or_an_error(tmp_path):
    path = tmp_path / "run.h5"
    stages = [nn.Sequential(*(nn.Linear(2, 2) for _ in range(count))) for count in (2, 1)]
    stages[0][0].requires_grad_(False)
    on_threads(2, lambda ranks: cs.save(path, stages[ranks.rank], ranks=ranks))

    def restore(ranks):
        target = nn.Sequential(*(nn.Linear(2, 2) for _ in stages[ranks.rank]))
        cs.restore(path, target, ranks=ranks)
        return cs.differences(target, stages[ranks.rank])

    assert on_threads(2, restore) == [[], []]
    with pytest.raises(cs.CheckpointMismatchError, match=r"its own '0\.weight'"):
        cs.restore(path, nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))


def test_stages_may_be_keys_of_the_tree(tmp_path):
    path = tmp_path / "run.h5"

    def tree(names, steps):
        return {name: stage(name, steps)["model"] for name in names} | {"step": steps}

    on_threads(2, lambda ranks: cs.save(path, tree(["ab", "c"][ranks.rank], 1), ranks=ranks))
    for after in ["ab", "c"], ["a", "bc"], ["a", "b", "c"], ["abc"]:

        def restore(ranks, after=after):
            cs.restore(path, target := tree(after[ranks.rank], 0), ranks=ranks)
            return cs.differences(target, tree(after[ranks.rank], 1))

        assert not any(on_threads(len(after), restore)), after


def test_a_rename_does_not_hide_that_ranks_had_their_own_weights(tmp_path):
    path, models = tmp_path / "run.h5", [nn.ModuleDict({"old": nn.Linear(2, 2)}) for _ in range(2)]
    on_threads(2, lambda ranks: cs.save(path, {"model": models[ranks.rank], "step": 3}, ranks=ranks))
    target = {"model": nn.ModuleDict({"new": nn.Linear(2, 2)}), "step": 0}
    edit = {"model": lambda weights: weights.rename("old", "new")}
    for only in None, "model", "model/new.weight":
        with pytest.raises(cs.CheckpointMismatchError, match=r"its own 'model/old\.weight'"):
            cs.restore(path, target, edit=edit, only=only)
    cs.restore(path, target, only="step")
    cs.restore(path, target, edit=edit, rank=1)
    assert torch.equal(target["model"]["new"].weight, models[1]["old"].weight)


def test_nor_does_a_join(tmp_path):
    path = tmp_path / "run.h5"
    models = [nn.ModuleDict({name: nn.Linear(2, 2) for name in "qk"}) for _ in range(2)]

    def save(ranks):
        cs.save(path, {"model": models[ranks.rank], "loss": torch.tensor(ranks.rank)}, ranks=ranks)

    on_threads(2, save)
    target = {"model": nn.ModuleDict({"qk": nn.Linear(2, 4)})}
    options = {"edit": {"model": lambda weights: weights.join(["q", "k"], "qk", axis=0)}}
    with pytest.raises(cs.CheckpointMismatchError, match=r"its own 'model/q\.weight'"):
        cs.restore(path, target, only="model/qk.weight", **options)
    cs.restore(path, target, only="model/qk.weight", rank=1, **options)
    assert torch.equal(target["model"].qk.weight, torch.cat([models[1].q.weight, models[1].k.weight]))

    models[0] = models[1]
    on_threads(2, save)
    cs.restore(path, target, only="model", **options)
    assert torch.equal(target["model"].qk.bias, torch.cat([models[1].q.bias, models[1].k.bias]))
