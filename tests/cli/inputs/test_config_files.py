"""YAML and TOML, adopted classes, and files with no tag, through every command."""

import collections
import dataclasses
import datetime
import json
import uuid
from pathlib import Path

import attrs
import jsonschema
import pydantic
import pytest
from ruamel.yaml import YAML

import confser as cs
from confser import catalog  # noqa: F401 - before `shop` notes which classes there are
from confser.serial.registry import REGISTRY

RUNS = {
    "yaml": """\
model:
  "@class": confser.Sequential
  input: {"@class": confser.FeedForward, size: 4}
  layers:
    - {"@class": confser.Dense, units: 2}
training:
  loss: {"@class": confser.CrossEntropy}
  updater: {"@class": confser.Adam, learning_rate: 1e-2}
  batch_size: 16
""",
    "toml": """\
[model]
"@class" = "confser.Sequential"
input = {"@class" = "confser.FeedForward", size = 4}
layers = [{"@class" = "confser.Dense", units = 2}]

[training]
loss = {"@class" = "confser.CrossEntropy"}
updater = {"@class" = "confser.Adam", learning_rate = 1e-2}
batch_size = 16
""",
}
RUN = cs.TrainerConfig(
    cs.Sequential([cs.Dense(2)], cs.FeedForward(4)),
    cs.TrainingConfig(cs.CrossEntropy(), cs.Adam(0.01), batch_size=16),
)
JOB = """\
# The nightly job.
name: café  # its name
key: hunter2-hunter2
net:
  depth: 3
  # Wider is slower.
  size: 0x10
lr: 1e-3    # tuned
output: out/
"""
MIGRATED_JOB = """\
# The nightly job.
"@version": 2
name: café  # its name
token: hunter2-hunter2
net:
  "@version": 2
  depth: 3
  # Wider is slower.
  width: 0x10
rate: 1e-3  # tuned
output: out/
"""


def renaming(**names):
    return {1: lambda old: {names.get(key, key): value for key, value in old.items()}}


def as_pydantic(cls):
    fields = {name: (hint, getattr(cls, name, ...)) for name, hint in cls.__annotations__.items()}
    return pydantic.create_model(cls.__name__, **fields)


@pytest.fixture
def registry():
    before = dict(REGISTRY)
    yield
    REGISTRY.clear()
    REGISTRY.update(before)


@pytest.fixture(params=[dataclasses.dataclass, attrs.define, as_pydantic])
def shop(request, registry):
    """The class of JOB, a release later."""

    @cs.register("shop.Net", version=2, migrations=renaming(size="width"))
    @request.param
    class Net:
        width: int
        depth: int = 1

    @cs.register("shop.Job", version=2, migrations=renaming(lr="rate", key="token"), secrets=["token"])
    @request.param
    class Job:
        rate: float
        net: Net
        output: Path
        name: str = ""
        token: str = ""
        seed: int = 0

    return Job


@pytest.mark.parametrize("kind", RUNS)
def test_a_typed_run_goes_through_every_command(confser, data, kind):
    Path(name := f"run.{kind}").write_text(RUNS[kind])
    assert confser(f"train {name} data.npz -o out --epochs 1").status == 0
    assert (
        cs.differences(cs.Trainer.load("out"), cs.Trainer(RUN.model, RUN.training).fit(*data, epochs=1)) == []
    )
    assert confser(f"diff {name} out").status == confser(f"convert {name} new.h5").status == 0
    assert "--class" in confser(f"verify {name}").err
    for command in ("verify", "migrate --check"):
        assert confser(f"{command} {name} --class TrainerConfig").status == 0
    report = confser(f"inspect {name} --class TrainerConfig --json").json
    assert report["kind"] == f"{kind.upper()} config" and report["runs"][0]["layers"][-1]["parameters"] == 10
    for target in ("a.json", "a.yaml", "a.yml", "a.msgpack", "deeper/a.json"):
        assert confser(f"convert {name} {target} --class TrainerConfig").status == 0
        assert cs.read_config(target) == RUN
    assert YAML(typ="safe").load(Path("a.yaml")) == json.loads(Path("a.json").read_text())
    assert confser("schema a.yaml").json == confser("schema").json
    assert confser("convert a.json a.toml").status == 2


@pytest.mark.parametrize("kind", RUNS)
@pytest.mark.parametrize(
    "line",
    ["train {} data.npz -o out", "diff {} run.json", "convert {} a.h5"]
    + [
        f"{start} --class TrainerConfig"
        for start in ("inspect {}", "verify {}", "migrate {}", "convert {} a.json")
    ],
)
def test_errors_give_the_line(confser, config, data, kind, line):
    Path(name := f"bad.{kind}").write_text(RUNS[kind].replace("batch_size", "batch_sise"))
    outcome = confser(line.format(name))
    assert outcome.status == 1 and f"error: {name}: line 9: training.batch_sise" in outcome.err


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_yaml_keeps_its_comments_order_and_secrets(confser, shop, encoding, ending):
    Path("job.yaml").write_bytes(original := JOB.replace("\n", ending).encode(encoding))
    for option in ("", "--json"):
        dry = confser(f"migrate job.yaml --class shop.Job --dry-run {option}")
        assert "+rate: 1e-3  # tuned" in dry.out and "hunter2" not in dry.out + dry.err
    assert confser("migrate . --class shop.Job").status == 0
    assert Path("job.yaml").read_bytes() == MIGRATED_JOB.replace("\n", ending).encode(encoding)
    assert Path("job.yaml.bak").read_bytes() == original
    assert confser("migrate job.yaml --class shop.Job --check").status == 0
    assert confser("diff job.yaml.bak job.yaml --class shop.Job").status == 0


def test_a_file_with_every_field_keeps_its_secret(confser, shop):
    net = {"@class": "shop.Net", "@version": 2, "width": 1, "depth": 1}
    tree = {"@class": "shop.Job", "@version": 1, "lr": 1, "net": net, "output": "a", "key": "hunter2"}
    Path("job.json").write_text(json.dumps(tree))
    assert confser("migrate .").status == 0
    assert cs.read_config("job.json").token == "hunter2"


def test_the_toml_edits_bring_a_file_up_to_date(confser, shop):
    text = 'lr = 0.5\noutput = "a"\nkey = "hunter2"\n[net]\nsize = 4\n'
    Path("job.toml").write_text(text)
    assert confser("migrate job.toml --class shop.Job --check").status == 1
    outcome = confser("migrate job.toml --class shop.Job")
    assert outcome.status == 1 and "`confser convert job.toml job.yaml`" in outcome.err
    assert list(Path().iterdir()) == [Path("job.toml")] and Path("job.toml").read_text() == text
    assert outcome.err.splitlines()[1:] == [
        "  at the top: rename lr to rate",
        "  at the top: rename key to token",
        "  in net: rename size to width",
        '  in net: set "@version" = 2',
        '  at the top: set "@version" = 2',
    ]
    Path("edited.toml").write_text(
        '"@version" = 2\nrate = 0.5\noutput = "a"\ntoken = "hunter2"\n[net]\n"@version" = 2\nwidth = 4\n'
    )
    assert confser("migrate edited.toml --class shop.Job").out == "1 file: 1 up to date\n"
    assert confser("diff job.toml edited.toml --class shop.Job").status == 0


def test_the_toml_edits_leave_out_what_stays(confser, registry):
    def migration(old):
        return {"days": old["days"], "rates": {"top": 2 * old["rate"]}}

    @cs.register("shop.Job", version=2, migrations={1: migration})
    @dataclasses.dataclass
    class Job:
        days: list[datetime.date]
        rates: dict[str, float]

    Path("job.toml").write_text('"@class" = "shop.Job"\ndays = [2024-03-01]\nrate = 0.5')
    assert confser("migrate . --json").json["files"][0]["diff"] == [
        "at the top: remove rate",
        'at the top: set "@version" = 2',
        "at the top: set rates = {top = 1.0}",
    ]


def test_adopted_classes_go_through_every_command(confser, shop):
    Path("job.yaml").write_text(JOB, encoding="utf-8")
    job = cs.read_config("job.yaml", shop)

    @cs.register("shop.Plan")
    class Plan(cs.Config):
        job: shop

    cs.save("job.h5", {"plan": Plan(job)})
    report = confser("inspect job.yaml --class shop.Job --json").json
    assert report["configs"][""].startswith("shop.Job(rate=0.001, net=shop.Net(width=16, depth=3), output=")
    assert report["versions"] == [
        {"tag": f"shop.{name}", "version": 1, "installed": 2} for name in ("Job", "Net")
    ]
    assert confser("inspect job.h5 --json").json["configs"] == {
        "plan": f"shop.Plan(job={report['configs']['']})"
    }
    assert "hunter2" not in str(report)
    cs.write_config("plan.yaml", Plan(job))
    assert confser("diff plan.yaml job.h5").status == confser("migrate job.h5 --check").status == 0

    assert "lacks 'token'" in confser("convert job.yaml job.json --class shop.Job").err
    assert "hunter2" not in Path("job.json").read_text(encoding="utf-8")
    cs.write_config("other.yaml", cs.override(job, ["net.width=8"]))
    assert "net.width  16 -> 8" in confser("diff job.yaml other.yaml").out
    validator = jsonschema.Draft202012Validator(confser("schema shop.Job").json)
    assert validator.is_valid(cs.to_dict(job)) and not validator.is_valid(cs.to_dict(job) | {"rate": "x"})
    assert {"tag": "shop.Job", "version": 2, "family": "Job", "aliases": []} in confser(
        "schema --list --json"
    ).json


def test_commands_take_a_checkpoint_that_holds_an_adopted_class(confser, registry):
    def release(name, **options):
        fields = [(name, float), ("hub_token", str, "")]
        return cs.register("shop.Job", **options)(dataclasses.make_dataclass("Job", fields))

    cs.save("old.h5", {"job": release("lr")(0.5, "hunter2"), "step": 3})
    job = release("rate", version=2, migrations=renaming(lr="rate"))
    cs.save("new.h5", {"job": job(0.25), "step": 3})
    cs.save("none.h5", {"step": 3})
    assert b"hunter2" not in Path("old.h5").read_bytes()
    assert confser("inspect new.h5 --json").json["configs"] == {"job": "shop.Job(rate=0.25)"}
    assert "job: rate  0.5 -> 0.25" in confser("diff old.h5 new.h5").out
    assert "job  shop.Job(rate=0.25) -> nothing" in confser("diff new.h5 none.h5").out
    assert confser("convert old.h5 job.yaml").status == confser("diff job.yaml old.h5").status == 0
    assert confser("migrate old.h5 --check").status == 1
    assert confser("migrate old.h5").status == confser("verify old.h5").status == 0
    assert cs.load("old.h5", steps=(steps := [])) == {"job": job(0.5), "step": 3} and not steps


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.yaml", "lr: 1  # TODO\nold: 2  # TODO\n", '"@version": 2\nrate: 1  # TODO\n# TODO\n'),
        ("a.json", '{"lr": 1e-3}', '{"@version": 2, "rate": 1e-3}'),
    ],
)
def test_migrating_keeps_a_repeated_comment_and_a_renamed_value(confser, registry, name, before, after):
    migrations = {1: lambda old: {"rate": old["lr"]}}
    cs.register("shop.Job", version=2, migrations=migrations)(dataclasses.make_dataclass("Job", ["rate"]))
    Path(name).write_text(before)
    assert confser(f"migrate {name} --class shop.Job").status == 0
    assert Path(name).read_text() == after


def test_migrating_writes_in_nothing_that_the_class_works_out(confser, registry):
    @cs.register("shop.Job", version=2, migrations=renaming(lr="learningRate"))
    class Job(pydantic.BaseModel):
        rate: float = pydantic.Field(alias="learningRate")
        keys: dict[str, pydantic.SecretStr]
        id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)

    Path("job.yaml").write_text("lr: 1\nkeys: {hub: hunter2}\n")
    assert "hunter2" not in confser("migrate job.yaml --class shop.Job --dry-run").out
    assert confser("migrate job.yaml --class shop.Job").status == 0
    assert Path("job.yaml").read_text() == '"@version": 2\nlearningRate: 1\nkeys: {hub: hunter2}\n'


@pytest.mark.parametrize("text", ["lr: 2\n", "lr: 2\nsize: 3\n"])
def test_a_constructor_that_scales_a_value_still_does_so_once(confser, registry, text):
    @cs.register("shop.Job", version=2, migrations=renaming(lr="rate"))
    @dataclasses.dataclass
    class Job:
        rate: float
        size: int = 3

        def __post_init__(self):
            self.rate *= self.size

    Path("job.yaml").write_text(text)
    assert confser("migrate job.yaml --class shop.Job").status == 0
    assert cs.read_config("job.yaml", Job).rate == 6


def test_a_class_needs_no_registration(confser):
    Path("plain_job.py").write_text(
        "import dataclasses\n@dataclasses.dataclass\nclass Job:\n    rate: float = 1.0\n"
    )
    Path("job.toml").write_text("rate = 2")
    assert "Job(rate=2.0)" in confser("inspect job.toml --class plain_job:Job").out
    assert confser("convert job.toml job.yaml --class plain_job.py:Job").status == 0
    assert confser("diff job.toml job.yaml --class plain_job:Job").status == 0
    assert confser("schema plain_job:Job").json["title"] == "Job"
    assert "Write plain_job:Job for" in confser("verify job.toml --class plain_job.Job").err
    assert confser("verify job.toml --class plain_job:dataclasses").status == 2


def test_a_token_in_a_config_or_its_mapping_stays_in_the_file_and_is_not_shown(confser):
    @cs.register("tokens.Hub", version=2, migrations={1: lambda old: {"rate": old.pop("lr"), **old}})
    class Hub(cs.Config):
        rate: float
        hub_token: str
        more: dict[str, str]

    Path("a.yaml").write_text(
        '"@class": tokens.Hub\nhub_token: hf_first\nlr: 1\nmore: {hub_token: hf_second}\n'
    )
    for line in "inspect a.yaml", "migrate a.yaml --dry-run", "convert a.yaml b.json", "migrate a.yaml":
        outcome = confser(line)
        assert outcome.status == 0 and "hf_" not in outcome.out + outcome.err, line
    assert "hf_" not in Path("b.json").read_text()
    assert cs.read_config("a.yaml") == Hub(1, "hf_first", {"hub_token": "hf_second"})


def test_no_command_shows_the_token_in_an_older_checkpoint(confser, monkeypatch):
    hub = collections.namedtuple("Hub", "hub_token retries")
    tree = {"args": {"hub_token": "hf_first", "rate": 0.5}, "hub": hub("hf_second", 3)}
    cs.save("new.h5", tree)
    monkeypatch.setattr("confser.checkpoint.tree.describing.tokens_in", lambda items: {})  # As 0.1 saved.
    cs.save("old.h5", tree)
    assert cs.load("old.h5")["args"]["hub_token"] == "hf_first"
    for line in "inspect old.h5", "inspect old.h5 --json", "diff old.h5 new.h5", "diff new.h5 old.h5 --json":
        outcome = confser(line)
        assert outcome.status == 0 and "hf_" not in outcome.out + outcome.err, line


def test_a_token_in_a_config_of_an_unknown_class_is_neither_shown_nor_copied(confser):
    inner = {"@class": "unknown.Inner", "hub_token": "hf_second"}
    tree = {"@class": "unknown.Hub", "hub_token": "hf_first", "rate": 1, "inner": inner}
    Path("a.json").write_text(json.dumps(tree))
    Path("other.json").write_text('{"@class": "unknown.Hub"}')
    for line in "inspect a.json", "inspect a.json --json", "diff a.json other.json", "convert a.json b.yaml":
        outcome = confser(line)
        assert "rate" in outcome.out + outcome.err or "lacks 'hub_token', 'inner.hub_token'" in outcome.err
        assert "hf_" not in outcome.out + outcome.err, line
    assert "rate: 1" in Path("b.yaml").read_text() and "hf_" not in Path("b.yaml").read_text()
    opaque = cs.from_dict(tree, opaque=True)
    cs.save("a.h5", {"config": opaque})
    assert b"hf_" not in Path("a.h5").read_bytes()
    assert "hf_" not in repr([opaque, cs.diff(opaque, cs.from_dict({"@class": "unknown.Hub"}, opaque=True))])
