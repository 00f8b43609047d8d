"""An error's facts, and its remedy: each is followed as a program would, from its name and value."""

import argparse
import configparser
import copy
import dataclasses
import io
import pickle
import pkgutil
import re
import textwrap
from pathlib import Path

import numpy as np
import pytest

import confser as cs
from confser import errors
from confser.checkpoint import pack, unpack
from confser.interop import dl4j, weights
from tests.cli.helpers import damage, python


def error_of(call, *args, **options):
    with pytest.raises(cs.ConfserError) as caught:
        call(*args, **options)
    return caught.value


def followed(call, *args, **options):
    """The call fails, and then succeeds with the argument that its error offers."""
    remedy = error_of(call, *args, **options).remedy
    assert re.search(rf"\b{remedy.name}=", remedy.text)
    return call(*args, **options, **{remedy.name: remedy.value})


def saved(tree):
    cs.save(file := io.BytesIO(), tree)
    return file


@pytest.fixture
def samples(tmp_path):
    (tmp_path / "a.yaml").write_text('"@class": confser.Adam\nbeta1: high\nlearning_rate: {"@class": x.Y}\n')
    cs.save(path := tmp_path / "a.h5", {"w": np.full(9, 7.0), "b": np.zeros(3)})
    misfit = error_of(cs.restore, path, {"w": np.zeros(2), "b": np.zeros(3), "step": 0})
    damage(path, np.full(9, 7.0).tobytes())
    return {
        "config": error_of(cs.read_config, tmp_path / "a.yaml"),
        "misfit": misfit,
        "damage": error_of(cs.load, path),
        "extra": errors.missing_extra("jax", "jax", "this"),
        "dl4j": error_of(dl4j.load, io.BytesIO(b'{"confs": [{"layer": {"@class": "a.B", "nin": 1}}]}')),
    }


def test_an_error_has_its_facts_as_attributes(samples, tmp_path):
    config, misfit, damaged, extra, imported = samples.values()
    assert config.file == str(tmp_path / "a.yaml") and misfit.file == damaged.file == str(tmp_path / "a.h5")
    assert [(each.path, each.line) for each in config.problems] == [("beta1", 2), ("learning_rate", 3)]
    assert (config.problems[1].remedy.name, config.problems[1].remedy.value) == ("import", "x.Y")
    assert [each.path for each in misfit.problems] == ["w", "step"] and misfit.remedy.name == "edit"
    assert "w" in damaged.arrays
    assert (extra.extra, extra.name) == ("jax", "jax") and isinstance(extra, ModuleNotFoundError)
    assert [(each.path, each.remedy.value) for each in imported.problems] == [("confs[0].layer", "B")]


def test_the_facts_survive_pickling_and_the_way_to_another_rank(samples):
    for error in samples.values():
        for twin in pickle.loads(pickle.dumps(error)), copy.copy(error):
            assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))
        there = errors.from_rank(3, *unpack(pack(errors.portable(error))))
        assert isinstance(error, type(there)) and str(there) == f"on rank 3: {error}" and there.rank == 3
        for name in "problems", "remedy", "file", "arrays", "extra":
            assert getattr(there, name, None) == getattr(error, name, None)


def failing_on_rank_1(path):
    import torch.distributed as dist

    from confser.interop.torch import TorchRanks

    target = {"w": np.zeros(2 + dist.get_rank())}
    error = error_of(cs.restore, path, target, ranks=TorchRanks())
    return type(error), error.rank, [each.path for each in error.problems]


def test_a_misfit_on_one_rank_is_known_on_all(tmp_path):
    pytest.importorskip("torch")
    from tests.distributed.worlds import world

    cs.save(tmp_path / "a.h5", {"w": np.zeros(2)})
    found = world(2, failing_on_rank_1, tmp_path / "a.h5")
    assert found == [(cs.CheckpointMismatchError, 1, ["w"]), (cs.CheckpointMismatchError, None, ["w"])]


def test_a_subclass_with_a_constructor_of_its_own_can_be_given_a_place():
    class OwnError(cs.ConfigError):
        def __init__(self, low, high):
            super().__init__(f"{low} is above {high}")

    error = OwnError(2, 1).at("a.json", file="a.json")
    assert (type(error), str(error), error.file) == (OwnError, "a.json: 2 is above 1", "a.json")


def test_remedies_for_a_class_that_is_unknown_or_not_named():
    assert followed(cs.from_dict, {"@class": "acme.Gone"}).tag == "acme.Gone"
    file = saved({"config": cs.from_dict({"@class": "acme.Gone"}, opaque=True)})
    assert followed(cs.load, file)["config"]["@class"] == "acme.Gone"
    assert "opaque" not in str(error_of(cs.load, file))  # It takes no such argument.
    assert "'confser.Adam'? If not, import" in str(error_of(cs.from_dict, {"@class": "elsewhere.Adam"}))

    (problem,) = error_of(cs.from_dict, {"beta1": 0.5}).problems
    assert cs.from_dict({"beta1": 0.5}, **{problem.remedy.name: cs.Adam}).beta1 == 0.5


def test_remedies_of_a_restore(tmp_path):
    (frozen := np.zeros(2)).flags.writeable = False
    (problem,) = error_of(cs.restore, file := saved([np.ones(2)]), [frozen]).problems
    assert problem.remedy.text == "pass a copy"
    cs.restore(file, target := [frozen.copy()])
    assert target[0].tolist() == [1, 1]

    assert "inside a dict" in error_of(cs.restore, saved((1, 2)), (0, 0)).remedy.text
    cs.restore(saved({"pair": (1, 2)}), target := {"pair": (0, 0)})
    assert target == {"pair": (1, 2)}

    cs.save(path := tmp_path / "a.h5", tree := {"a": np.full(1 << 20, 7.0), "b": np.ones(1 << 20)})
    damage(path, tree["a"][:9].tobytes())
    error = error_of(cs.load, path)
    assert list(cs.load(path, **{error.remedy.name: tree.keys() - set(error.arrays)})) == ["b"]


def test_a_folder_that_is_ahead_can_be_rewound(tmp_path):
    cs.Checkpoints(tmp_path).save(5, {"step": 5})
    followed(cs.Checkpoints(tmp_path).save, 2, {"step": 2})
    followed(cs.Checkpoints(tmp_path).save, 2, {"step": 3})
    assert cs.Checkpoints(tmp_path).steps() == [2] and cs.load(tmp_path / "step-00000002.h5") == {"step": 3}


def test_remedies_of_a_run():
    run = cs.Trainer(
        cs.Sequential([cs.Dense(1)], cs.FeedForward(2)), cs.TrainingConfig(cs.MSE(), cs.Sgd(0.1))
    )
    run.fit(np.ones((4, 2)), np.ones((4, 1)), epochs=1)
    assert followed(run.fit, np.ones((6, 2)), np.ones((6, 1)), epochs=2).epoch == 2
    assert error_of(run.fit, np.ones((6, 2)), np.full((6, 1), 1e38), epochs=3, new_data=True).step == run.step


def test_remedies_for_weights():
    followed(weights.load_weights, {"w": np.array([0.1])}, target := {"w": np.zeros(1, "f4")})
    assert target["w"] == np.float32(0.1)

    runs = {
        name: cs.Optimizer({"w": np.full(1, value)}, cs.Sgd(1)) for name, value in (("a", 1.0), ("b", 2.0))
    }
    assert followed(weights.weights_of, runs)["w"] == 1

    old, target = {"body": {"fc": np.ones((2, 3))}}, {"body": {"mlp": np.zeros((2, 3))}}
    heading, code = error_of(weights.load_weights, old, target).remedy.text.split("\n", 1)
    exec(textwrap.dedent(code), names := {})
    assert heading.endswith("edit=edit:") and weights.load_weights(old, target, edit=names["edit"]) == []
    assert target["body"]["mlp"].all()


def test_a_file_of_another_kind_names_its_reader(tmp_path):
    torch = pytest.importorskip("torch")
    from tests.interop.dl4j.test_files import named_zip

    def read(path):
        return pkgutil.resolve_name(error_of(cs.load, path).remedy.value)(path)

    cs.write_config(tmp_path / "a.json", cs.Adam())
    torch.save({"step": 3}, tmp_path / "a.pt")
    (tmp_path / "a.zip").write_bytes(named_zip("dense", "utf-8").getvalue())
    assert read(tmp_path / "a.json") == cs.Adam() and read(tmp_path / "a.pt") == {"step": 3}
    assert isinstance(read(tmp_path / "a.zip"), cs.Trainer)


def test_a_class_in_a_torch_file_can_be_allowed(tmp_path):
    torch = pytest.importorskip("torch")
    from confser.interop.torch import read_checkpoint

    torch.save({"args": argparse.Namespace(rate=1)}, tmp_path / "a.pt")
    name = error_of(read_checkpoint, tmp_path / "a.pt").remedy.value
    with torch.serialization.safe_globals([pkgutil.resolve_name(name)]):
        assert read_checkpoint(tmp_path / "a.pt")["args"].rate == 1


@dataclasses.dataclass
class Missing:
    extra: str
    module: str
    code: str


MISSING = [
    Missing("torch", "torch", "import confser.interop.torch"),
    Missing("jax", "jax", "import confser.interop.jax"),
    Missing("lightning", "lightning", "import confser.interop.lightning"),
    Missing("transformers", "accelerate", "import confser.interop.transformers"),
    Missing("safetensors", "safetensors", "weights.save_weights(S, [np.ones(1)]); weights.read_weights(S)"),
    Missing("safetensors", "ml_dtypes", "weights.load_weights([np.ones(1)], [np.zeros(1, BFLOAT16)])"),
    Missing("cloud", "obstore", "cs.Url('s3://bucket/run.h5').bucket"),
    Missing("mpi", "mpi4py", "cs.Mpi()"),
    Missing("plot", "matplotlib", "app(['inspect', S, '--plot', 'a.png'], standalone_mode=False)"),
    Missing("fast", "numba", "os.environ['CONFSER_ENGINE'] = 'numba'; cs.Optimizer(P, cs.Sgd(1)).step(P)"),
    Missing("testing", "hypothesis", "import confser.testing.strategies"),
    Missing("testing", "pytest", "import confser.testing.plugin"),
]


def requirements_of(extra):
    (setup := configparser.ConfigParser()).read(Path(__file__).parents[1] / "setup.cfg")
    return {re.match(r"[\w-]+", each)[0].lower() for each in setup["options.extras_require"][extra].split()}


def test_each_missing_extra_names_the_command_that_installs_it(tmp_path):
    code = f"""
        import os, sys
        sys.modules.update(dict.fromkeys({[each.module for each in MISSING]}))
        import numpy as np
        import confser as cs
        from confser.cli.app import app
        from confser.interop import weights
        S, P = {str(tmp_path / "a.safetensors")!r}, {{"w": np.ones(2)}}
        BFLOAT16 = cs.checkpoint.dtype_named("bfloat16")
        for code in {[each.code for each in MISSING]}:
            try:
                exec(code)
            except cs.MissingExtraError as error:
                print(error.extra, error.name, str(error).rpartition("; run: ")[2])
    """
    lines = python(textwrap.dedent(code)).splitlines()
    assert lines == [f"{each.extra} {each.module} pip install 'confser[{each.extra}]'" for each in MISSING]
    for each in MISSING:
        assert each.module in requirements_of(each.extra)
