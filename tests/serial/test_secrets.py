"""A secret reaches no file and no message, and a restore leaves the target's in place."""

import traceback
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, make_dataclass
from typing import Any

import pytest

import confser as cs
from confser.serial.adopted_fields import UnsavedSecret

SECRET = "hunter2"


@cs.register("secret.Login", secrets=["password", "pin"])
@dataclass
class Login:
    password: str
    pin: int
    tries: int = 1

    def __post_init__(self):
        if not self.password or self.tries < 0:
            raise ValueError(f"cannot log in with {self.password}")


@cs.register("secret.Plan")
class Plan(cs.Config):
    logins: Mapping[str, tuple[Login, ...]]
    args: Namespace


def node(**values):
    return pytest.importorskip("omegaconf").OmegaConf.create(values)


def structured(hub_token, rate):
    return pytest.importorskip("omegaconf").OmegaConf.structured(Login(hub_token, 1, rate))


@pytest.mark.parametrize(
    "make",
    [
        Namespace,
        node,
        structured,
        lambda **values: node(inner=values, urls=["https://${inner.hub_token}@example.com"]),
        lambda **values: Namespace(inner=Namespace(**values)),
    ],
)
def test_a_hub_token_is_neither_saved_nor_overwritten(make, tmp_path):
    saved, target = make(hub_token=SECRET, rate=2), make(hub_token="mine", rate=1)
    assert len(changes := cs.diff(saved, target)) == 1 and SECRET not in str(changes)
    cs.save(path := tmp_path / "a.h5", {"args": saved})
    assert SECRET.encode() not in path.read_bytes()
    cs.restore(path, {"args": target})
    assert target == make(hub_token="mine", rate=2)


@pytest.mark.parametrize(("hint", "make"), [(Any, Namespace), (Any, node), (dict, node)])
def test_a_hub_token_inside_a_config_is_not_written(hint, make):
    cls = make_dataclass("Holder", [("args", hint)])
    text = cs.to_json(cls(make(hub_token=SECRET, rate=2)), indent=0)
    assert '{"hub_token": null, "rate": 2}' in text


def test_a_class_that_insists_on_its_secret_still_loads_and_no_number_is_made_up():
    unsaved = {name: UnsavedSecret(name) for name in ("password", "pin")}
    assert vars(cs.from_json(cs.to_json(Login(SECRET, 1234, 3)))) == unsaved | {"tries": 3}


def test_a_class_that_needs_its_optional_secret_is_restored_and_still_checked(tmp_path):
    @cs.register("acme.Push")
    @dataclass
    class Push:
        every: int
        hub_token: str | None = None

        def __post_init__(self):
            if self.every < 0 or (self.every and not self.hub_token):
                raise ValueError("cannot push")

    cs.save(path := tmp_path / "a.h5", {"push": Push(2, SECRET)})
    cs.restore(path, {"push": (target := Push(1, "mine"))})
    assert target == Push(2, "mine")
    assert vars(cs.load(path)["push"]) == {"every": 2, "hub_token": None}
    with pytest.raises(cs.ConfigError, match="cannot push"):
        cs.from_dict(cs.to_dict(target) | {"every": -1})


def test_such_a_class_gets_the_defaults_of_fields_that_it_has_gained():
    tree = cs.to_dict(Login(SECRET, 1234))
    del tree["tries"]
    assert vars(cs.from_dict(tree))["tries"] == 1


def test_a_restored_config_keeps_the_secrets_inside_it(tmp_path):
    def plan(secret, tries):
        return Plan({"a": [Login(secret, 1234, tries)]}, Namespace(hub_token=secret, tries=tries))

    cs.save(tmp_path / "a.h5", {"plan": plan(SECRET, 2)})
    cs.restore(tmp_path / "a.h5", target := {"plan": (before := plan("mine", 1))})
    assert target["plan"].logins["a"] == (Login("mine", 1234, 2),)
    assert target["plan"].args == Namespace(hub_token="mine", tries=2)
    assert before == plan("mine", 1)


@pytest.mark.parametrize(
    ("text", "cls"),
    [
        ('{"password": "%s", "pin": 1}', None),
        ('[{"password": "%s"}]', Login),
        ('{"x": {"password": "%s"}}', dict[str, cs.Config]),
        ('{"pin": 1 "password": "%s"}', Login),
        ('{"password": "%s", "pin": 1, "tries": -1}', Login),
    ],
)
def test_no_error_shows_a_secret(text, cls):
    with pytest.raises(cs.ConfigError) as caught:
        cs.from_json(text % SECRET, cls)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_secret_that_a_pydantic_validator_quotes_is_hidden():
    pydantic = pytest.importorskip("pydantic")

    class Account(pydantic.BaseModel):
        key: pydantic.SecretStr

        @pydantic.field_validator("key")
        @classmethod
        def _check(cls, key):
            raise ValueError(f"{key.get_secret_value()} has expired")

    with pytest.raises(cs.ConfigError, match=r"key: Value error, \*\*\* has expired"):
        cs.from_dict({"key": SECRET}, Account)
