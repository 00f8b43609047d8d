"""Classes that other people wrote."""

import importlib
import ipaddress
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given, settings

import confser as cs
from confser.serial.adopted_fields import UnsavedSecret
from confser.testing import Golden, assert_round_trips
from confser.testing.strategies import configs
from tests.serial.routes import assert_comes_back, twins

attrs = pytest.importorskip("attrs")
pydantic = pytest.importorskip("pydantic")
omegaconf = pytest.importorskip("omegaconf")


@cs.register("other.Data")
@attrs.frozen
class Data:
    _folder: Path = attrs.field(converter=Path)
    size: int = attrs.field(default=2, validator=attrs.validators.gt(0))
    splits: list[str] = attrs.field(
        factory=list, converter=lambda given: given.split(",") if isinstance(given, str) else given
    )
    twice: int = attrs.field(default=attrs.Factory(lambda self: self.size * 2, takes_self=True))


def test_attrs_keeps_its_converters_and_validators():
    assert_comes_back(Data("a", splits=["x"]))
    assert cs.from_yaml("{folder: a, size: 3, splits: 'x,y'}", Data) == Data("a", 3, ["x", "y"], 6)
    with pytest.raises(cs.ConfigError, match="'size' must be > 0"):
        cs.override(Data("a"), ["size=0"])


class Cosine(pydantic.BaseModel):
    kind: Literal["cosine"] = "cosine"
    steps: int = 10


class Linear(pydantic.BaseModel):
    kind: Literal["linear"] = "linear"
    steps: int = 10


@cs.register("other.Job", version=2)
class Job(pydantic.BaseModel):
    rate: float = pydantic.Field(0.1, gt=0, alias="learningRate")
    schedule: Annotated[Cosine | Linear, pydantic.Field(discriminator="kind")] = Cosine()
    later: list[Cosine | Linear] = pydantic.Field(default_factory=list)
    name: str = "run"
    shape: tuple[int, ...] = (1,)
    key: pydantic.SecretStr | None = None
    note: str = pydantic.Field("", exclude=True)

    @pydantic.field_validator("name")
    @classmethod
    def _prefixed(cls, name):
        return f"acme/{name}"

    @pydantic.field_validator("shape", mode="before")
    @classmethod
    def _split(cls, text):
        return text.split("x")

    @pydantic.field_serializer("shape")
    def _joined(self, shape):
        return "x".join(map(str, shape))

    @cs.migration(from_version=1)
    def _rename(old):
        return {"rate": old.pop("lr"), **old}


def test_pydantic_keeps_its_aliases_validators_and_unions():
    job = Job(
        learningRate=0.5, schedule={"kind": "linear"}, later=[Linear(), Cosine()], name="a", shape="2x3"
    )
    assert_comes_back(job)
    assert cs.to_dict(job)["schedule"] == {"kind": "linear", "steps": 10}
    typed = {"lr": "0.5", "schedule": {"kind": "linear"}, "name": "a", "shape": "2x3"}
    assert cs.from_dict(typed, Job) == job.model_copy(update={"later": []})
    assert cs.from_dict({"@version": 2, "learningRate": 2}, Job).rate == 2
    assert cs.override(job, ["schedule.steps=3"]) == job.model_copy(update={"schedule": Linear(steps=3)})
    with pytest.raises(pydantic.ValidationError):
        Job(learningRate=-1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rate: -1", "line 2: rate: Input should be greater than 0"),
        ("learningRate: -1", "line 2: learningRate: Input should be greater than 0"),
        ("rat: 1", "line 2: rat: Job has no such field"),
        ("schedule: {kind: linear, stps: 1}", "schedule.stps: Linear has no such field"),
        ("rate: 1\nlearningRate: 1", "rate is given more than once"),
    ],
)
def test_a_pydantic_fault_has_its_place(text, message):
    with pytest.raises(cs.ConfigError, match=message):
        cs.from_yaml(f'"@version": 2\n{text}', Job)


def test_other_kinds_of_pydantic_class():
    @pydantic.dataclasses.dataclass(frozen=True)
    class Point:
        x: int = pydantic.Field(0, alias="X")

    class Server(pydantic.BaseModel, extra="allow", strict=True):
        url: pydantic.HttpUrl
        address: ipaddress.IPv4Address | None
        point: Point
        names: pydantic.RootModel[list[str]]
        parent: "Server | None" = None

    typed = {"url": "https://example.com/a", "address": ipaddress.IPv4Address("192.0.2.1"), "more": (1,)}
    inner = Server(**typed, point=Point(X=1), names=pydantic.RootModel[list[str]](["a"]))
    assert_comes_back(inner.model_copy(update={"parent": inner}))


def test_pydantic_secrets_are_never_written():
    class Login(pydantic.BaseModel):
        password: pydantic.SecretStr = pydantic.Field(min_length=4)
        more: dict[str, Any]

    job = Job(key="hunter2", note="hunter2")
    login = Login(password="hunter2", more={"a": pydantic.SecretStr("hunter2")})
    assert "hunter2" not in str([cs.to_dict(job), cs.to_dict(login), cs.to_plain(job)])
    assert twins(job) == [Job()] * 4
    assert twins(login) == [Login.model_construct(password=UnsavedSecret("password"), more={"a": None})] * 4
    assert cs.override(job, ["rate=1"]).key.get_secret_value() == "hunter2"
    assert cs.from_yaml("{password: hunter2, more: {}}", Login).password.get_secret_value() == "hunter2"


@pytest.mark.parametrize("cls", [Data, Job])
def test_the_testing_tools_take_them(cls, tmp_path):
    @settings(max_examples=25)
    @given(configs(cls))
    def round_trips(config):
        assert_round_trips(config)
        twins(config)

    round_trips()
    for record in (True, False):
        Golden(tmp_path, record=record)(Data("a"))
        Golden(tmp_path, record=record)(Job())
        Golden(tmp_path, record=record).lock("other")


def library_class(module, name):
    pytest.importorskip(module)
    return cs.register(f"acme.{name}")(getattr(importlib.import_module(module), name))


@pytest.mark.parametrize(
    ("module", "name", "arguments"),
    [
        ("transformers", "BertConfig", {}),
        ("transformers", "BertConfig", {"num_labels": 3, "dtype": "bfloat16", "mine": (1, 2)}),
        ("transformers", "BertConfig", {"attn_implementation": "sdpa", "name_or_path": "a/b"}),
        ("transformers", "LlamaConfig", {"rope_theta": 5.0, "eos_token_id": [1, 2]}),
        ("transformers", "LlavaConfig", {"text_config": {"model_type": "mistral", "hidden_size": 64}}),
        ("transformers", "GenerationConfig", {"do_sample": True, "top_k": 3, "sequence_bias": {(1, 2): 0.5}}),
        ("transformers", "GenerationConfig", {"watermarking_config": {"bias": 1.5}, "mine": 1}),
        ("transformers", "TrainingArguments", {}),
        (
            "transformers",
            "TrainingArguments",
            {"eval_strategy": "steps", "eval_steps": 5, "debug": "underflow_overflow"},
        ),
        (
            "transformers",
            "TrainingArguments",
            {"num_train_epochs": 2, "accelerator_config": {"split_batches": True}},
        ),
        (
            "peft",
            "LoraConfig",
            {"target_modules": ["q", "v"], "task_type": "CAUSAL_LM", "rank_pattern": {"q": 2}},
        ),
        (
            "peft",
            "LoraConfig",
            {"target_modules": "q.*", "layer_replication": [(0, 1)], "init_lora_weights": "eva"},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_librarys_config_comes_back_equal(module, name, arguments, tmp_path):
    config = library_class(module, name)(**arguments)
    for twin in twins(config):
        assert twin == config
        assert twin.to_dict() == config.to_dict()
    assert cs.replace(config) == config
    assert cs.from_plain(*cs.to_plain(config), like=type(config)()).to_dict() == config.to_dict()
    for record in (True, False):
        Golden(tmp_path, record=record)(config)
        Golden(tmp_path, record=record).lock("acme")


def test_an_attribute_that_transformers_would_derive_again_comes_back():
    config = library_class("transformers", "T5Config")()
    config.tie_word_embeddings = False
    assert [twin.tie_word_embeddings for twin in twins(config)] == [False] * 4


def test_a_generation_config_keeps_the_configs_inside_it():
    transformers = pytest.importorskip("transformers")
    config = transformers.GenerationConfig(compile_config=transformers.CompileConfig(mode="default"))
    assert [twin.compile_config for twin in twins(config)] == [config.compile_config] * 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("module", "name"), [("transformers", "BertConfig"), ("peft", "LoraConfig")])
def test_a_librarys_config_can_be_generated(module, name):
    @settings(max_examples=4)
    @given(configs(library_class(module, name)))
    def round_trips(config):
        assert_round_trips(config)

    round_trips()


def test_transformers_values_are_checked_and_its_token_is_never_written():
    bert = library_class("transformers", "BertConfig")(token="hf_secret")
    arguments = library_class("transformers", "TrainingArguments")(hub_token="hf_secret")
    assert "hf_secret" not in str([cs.to_dict([bert, arguments]), cs.to_plain(bert), cs.to_plain(arguments)])
    changed = cs.override(arguments, ["learning_rate=3e-4", "accelerator_config.split_batches=true"])
    assert changed.hub_token == "hf_secret"
    assert [change.path for change in cs.diff(arguments, changed)] == [
        "learning_rate",
        "accelerator_config.split_batches",
    ]
    with pytest.raises(cs.ConfigError, match="did you mean 'hidden_size'"):
        cs.override(bert, ["hiden_size=8"])
    with pytest.raises(cs.ConfigError, match="cannot set a private attribute"):
        cs.from_dict({"_attn_implementation_internal": "a/b"}, type(bert))


@dataclass
class Database:
    host: str = omegaconf.MISSING


@dataclass
class Postgres(Database):
    url: str = "pg://${.host}"


@cs.register("composed.App", version=2, migrations={1: lambda old: {"rate": old.pop("lr"), **old}})
@dataclass
class App:
    database: Database = field(default_factory=Postgres)
    rate: float = 0.1
    peak: float = omegaconf.II("rate")
    steps: list[int] = field(default_factory=lambda: [1])


def test_a_structured_config_loads_resolved_and_as_the_current_version():
    hydra = pytest.importorskip("hydra")
    hydra.core.config_store.ConfigStore.instance().store("app", App)
    with hydra.initialize(version_base=None):
        composed = hydra.compose("app", ["rate=0.5", "database.host=a"])
        with pytest.raises(cs.ConfigError, match=r"database\.host: missing"):
            cs.from_dict(hydra.compose("app"), App)
    app = cs.from_dict(composed, App)
    assert app == cs.from_dict(composed) == omegaconf.OmegaConf.to_object(composed)
    assert app == App(Postgres("a", "pg://a"), 0.5, 0.5)
    cs.register("acme.Postgres")(Postgres)
    assert_comes_back(app)
    assert_comes_back(App())
    plain = omegaconf.OmegaConf.create({"lr": 0.5, "peak": "${lr}", "database": {"host": "a"}})
    assert cs.from_dict(plain, App) == App(Database("a"), 0.5, 0.5)


def test_a_type_checker_sees_the_loaded_class(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text("""
from dataclasses import dataclass
from typing import assert_type
from confser.serial import Config, from_json, override, read_config, register

@register("acme.Train")
@dataclass
class Train:
    rate: float

@register("acme.Frozen")
class Frozen(Config):
    rate: float

train = assert_type(from_json("{}", Train), Train)
train.rate = assert_type(override(read_config("a.yaml", Frozen), []), Frozen).rate
Frozen(0.1).rate = 0.2  # type: ignore[misc]
""")
    options = ["--strict", "--follow-imports=silent", "--no-site-packages", "--ignore-missing-imports"]
    command = [sys.executable, "-m", "mypy", *options, f"--cache-dir={tmp_path}", str(tmp_path / "user.py")]
    finished = subprocess.run(command, cwd=Path(cs.__file__).parents[1], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout


def test_unregistered_configs_are_restored_in_place_and_keep_their_secrets(tmp_path):
    transformers, omegaconf = map(pytest.importorskip, ("transformers", "omegaconf"))

    class Login(pydantic.BaseModel):
        tries: int
        password: pydantic.SecretStr

    def state(n):
        return {
            "model": transformers.GPT2Config(n_layer=n, id2label={0: "a", 1: str(n)}),
            "hydra": omegaconf.OmegaConf.create({"rate": n, "steps": [n] * n}),
            "login": Login(tries=n, password=f"password {n}"),
        }

    cs.save(tmp_path / "a.h5", saved := state(2))
    before = dict(target := state(1))
    cs.restore(tmp_path / "a.h5", target)
    assert all(target[key] is before[key] for key in before)
    assert (target["model"], target["hydra"]) == (saved["model"], saved["hydra"])
    assert target["login"] == Login(tries=2, password="password 1")
    assert b"password 2" not in (tmp_path / "a.h5").read_bytes()
