import json
import random
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import confser as cs
from confser import catalog  # noqa: F401 - before `release` notes which classes there are
from confser.serial.registry import REGISTRY
from confser.serial.retyping import respelt

TYPED = """{
\t"$schema": "run.schema.json",
\t"rules": [ {"selector": {"@class": "confser.Role", "role": "é"}, "@class": "confser.Rule"} ],
\t"@class": "confser.OptimizerConfig",
\t"updater": {"@class": "shop.Slow", "lr": 1e-3, "warmup": 1e2}
}
"""


@pytest.fixture
def release():
    """Registers a class at version 1. Calling the result makes it version 2, with a new tag."""
    before = dict(REGISTRY)

    def declare(version):
        REGISTRY.pop("shop.Slow", None)
        if version == 1:

            @cs.register("shop.Slow")
            class Old(cs.Updater):
                lr: float
                warmup: int = 0

                def rule(self, g, total):
                    return self.lr * g, total + g

            return Old

        @cs.register("shop.Steady", version=2, aliases=["shop.Slow"])
        class New(cs.Updater):
            learning_rate: float
            warmup: int = 0
            extra: bool = False

            @cs.migration(from_version=1)
            def _rename(old):
                old["learning_rate"] = old.pop("lr")
                return old

            @cs.state_migration(from_version=1)
            def _halve(state):
                return {"half": state["total"] / 2}

            def rule(self, g, half):
                return self.learning_rate * g, half + g / 2

        return New

    yield declare
    REGISTRY.clear()
    REGISTRY.update(before)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_typed_config_keeps_its_form(confser, release, encoding):
    release(2)
    path, original = Path("typed.json"), TYPED.replace("\n", "\r\n").encode(encoding)
    path.write_bytes(original)
    assert confser("migrate typed.json --check").status == 1
    dry = confser("migrate typed.json --dry-run")
    assert dry.status == 0 and '+   "updater": {"@class": "shop.Steady"' in dry.out
    assert list(Path().iterdir()) == [path] and path.read_bytes() == original

    assert confser("migrate typed.json").status == 0
    expected = TYPED.replace('Slow", "lr": 1e-3', 'Steady", "@version": 2, "learning_rate": 1e-3')
    assert path.read_bytes() == expected.replace("\n", "\r\n").encode(encoding)
    assert Path("typed.json.bak").read_bytes() == original
    assert confser("migrate . --check").status == 0


def test_a_written_config_keeps_every_field_and_no_backup_is_overwritten(confser, release):
    old = cs.to_dict(release(1)(0.5))
    new = release(2)(0.5)
    Path("a.msgpack").write_bytes(msgpack.packb(old))
    Path("a.json").write_text(json.dumps(old, indent=2))
    Path("a.json.bak").write_text("earlier")
    assert confser("migrate .").status == 0
    assert Path("a.msgpack").read_bytes() == cs.to_msgpack(new)
    assert Path("a.json").read_text() == cs.to_json(new)
    assert Path("a.json.bak").read_text() == "earlier" and json.loads(Path("a.json.bak2").read_text()) == old


def test_a_former_tag_alone_is_out_of_date(confser, release):
    release(2)
    Path("a.json").write_text('{"@class": "shop.Slow", "@version": 2, "learning_rate": 1}')
    assert "shop.Slow is now shop.Steady" in confser("migrate a.json").out
    assert Path("a.json").read_text() == '{"@class": "shop.Steady", "@version": 2, "learning_rate": 1}'


def test_a_folder_of_checkpoints(confser, release, config, data):
    run = cs.Trainer(config.model, cs.replace(config.training, updater=release(1)(0.1)))
    run.fit(*data, epochs=2, checkpoints="runs")
    release(2)
    latest = cs.Checkpoints("runs").latest()
    original, expected, metrics = latest.read_bytes(), cs.load(latest), cs.read_index(latest).metrics
    assert confser("migrate . --check").status == 1
    report = confser("migrate . --json").json
    assert [file["status"] for file in report["files"]] == ["up to date", "migrated", "migrated"]

    steps = []
    assert cs.differences(cs.load(latest, steps=steps), expected) == steps == []
    assert metrics and cs.read_index(latest).metrics == metrics
    assert Path(f"{latest}.bak").read_bytes() == original and cs.Checkpoints("runs").steps() == [3, 6]


def test_current_and_foreign_files_are_not_touched(confser, trained):
    Path("other.json").write_text("// not ours")
    Path("other.h5").write_text("nor this")
    Path("run.schema.json").write_text(json.dumps(cs.json_schema(cs.Adam)))

    def files():
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path().rglob("*")}

    before = files()
    assert confser("migrate .") == (0, "4 files: 4 up to date\n", "")
    assert files() == before


def test_one_bad_file_fails_but_does_not_stop_the_rest(confser, release):
    release(2)
    Path("a.json").write_text('{"@class": "nobody.Knows"}')
    Path("b.json").write_text(TYPED)
    outcome = confser("migrate .")
    assert outcome.status == 1 and "--import" in outcome.err and "1 failed, 1 migrated" in outcome.out
    assert not Path("a.json.bak").exists()


def migrated_beside(confser, release, tree):
    """Save the tree beside an old config, and migrate the file. It must then be as if saved today."""

    def config(version):
        migrations = {1: dict} if version == 2 else {}
        return cs.register("shop.Plain", version=version, migrations=migrations)(
            type("Plain", (cs.Config,), {})
        )()

    cs.save("tree.h5", {**tree, "config": config(1)})
    cs.save("today.h5", current := {**tree, "config": config(2)})
    assert confser("migrate tree.h5").status == 0
    assert cs.differences(cs.load("tree.h5"), cs.load("today.h5")) == []
    assert Path("tree.h5").read_bytes() == Path("today.h5").read_bytes()
    cs.restore("tree.h5", current)


def test_generators_and_shared_arrays_stay_so(confser, release):
    array = np.arange(6.0)
    migrated_beside(
        confser,
        release,
        {"rng": np.random.default_rng(1), "py": random.Random(2), "a": array, "v": array[2:]},
    )


def test_torch_objects_stay_so(confser, release):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    migrated_beside(confser, release, {"model": model, "optimizer": optimizer, "t": torch.ones(2).bfloat16()})


def test_jax_trees_stay_so(confser, release):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    params = {"w": jax.numpy.ones(3)}
    migrated_beside(
        confser, release, {"p": params, "s": optax.adam(0.1).init(params), "k": jax.random.key(0)}
    )


TEXT = st.text('a", :\\]', max_size=3)
TREES = st.recursive(
    st.none() | st.integers(0, 2) | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=8,
)


@given(TREES, TREES, st.sampled_from([None, 0, 2]))
def test_respelling_gives_the_new_tree(old, new, indent):
    assert json.loads(respelt(json.dumps(old, indent=indent), new)) == new
