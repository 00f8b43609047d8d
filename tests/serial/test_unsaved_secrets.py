"""Secrets in plain dicts and in a `Config`, and what stands for a required one after a load."""

import dataclasses
import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import pydantic
import pytest

import confser as cs
from confser.testing import assert_round_trips

TOKEN = "hf_never_written"


@cs.register("secrets.Hub")
class Hub(cs.Config):
    name: str = "a"
    hub_token: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@cs.register("secrets.Push")
class Push(cs.Config):
    hub_token: str
    name: str = "a"

    def validate(self):
        assert self.hub_token.startswith("hf_")


@cs.register("secrets.Login", secrets=["password"])
@dataclasses.dataclass
class Login:
    password: str
    name: str = "a"
    options: dict[str, str] = dataclasses.field(default_factory=dict)


@cs.register("secrets.Client")
class Client(pydantic.BaseModel):
    key: pydantic.SecretStr
    name: str = "a"


def saved(tree):
    cs.save(file := io.BytesIO(), tree)
    return file


def run(token, name):
    options = {"hub_token": token, "name": name}
    return {
        "hub_token": token,
        "arguments": dict(options),
        "beside an array": {**options, "weights": np.zeros(2)},
        "listed": [dict(options)],
        "config": Hub(name, token, options),
        "adopted": Login(token, name, dict(options)),
    }


def test_a_token_is_written_nowhere_and_a_restore_keeps_the_targets():
    tree = run(TOKEN, "saved")
    assert TOKEN.encode() not in saved(tree).getvalue()
    for write in cs.to_json, cs.to_yaml, cs.to_msgpack, lambda configs: repr(configs[0]):
        for _ in range(120):  # Past the use after which a class's writer is unrolled.
            assert TOKEN not in str(write([tree["config"], tree["adopted"]]))
            if write is not cs.to_json:
                break
    assert cs.load(saved(tree))["arguments"] == {"hub_token": None, "name": "saved"}
    assert cs.from_json(cs.to_json(tree["config"])) == Hub("saved", None, {"name": "saved"}) != tree["config"]
    assert_round_trips(tree["config"])

    cs.restore(saved(tree), target := run("hf_of_today", "built"))
    assert target["hub_token"] == target["config"].hub_token == target["adopted"].password == "hf_of_today"
    options = [target["config"].options, target["adopted"].options, target["arguments"], *target["listed"]]
    assert [dict(each) for each in options] == [{"hub_token": "hf_of_today", "name": "saved"}] * 4
    assert target["beside an array"]["hub_token"] == "hf_of_today"


def test_a_token_is_kept_by_a_copy_and_can_be_rewritten_in_a_typed_file():
    class Options(pydantic.BaseModel):
        name: str = "a"
        more: dict[str, str] = {}

    assert cs.replace(Options(more={"hub_token": TOKEN}), name="b").more == {"hub_token": TOKEN}
    assert cs.rewrite_yaml(f"hub_token: {TOKEN}\n", {"hub_token": "other"}) == "hub_token: other\n"


def test_a_weight_of_that_name_is_no_secret():
    assert cs.load(saved({"hub_token": np.arange(2)}))["hub_token"].tolist() == [0, 1]


def test_a_modules_dict_keeps_its_token_also_after_the_run_has_changed_it(tmp_path):
    torch = pytest.importorskip("torch")

    def started(token):
        model = torch.nn.Linear(1, 1)
        model.hparams = {"hub_token": token, "rate": 1}
        cs.Checkpoints(tmp_path).restore(model)
        return model

    (model := started(TOKEN)).hparams["rate"] = 2
    cs.Checkpoints(tmp_path).save(1, model)
    assert not any(TOKEN.encode() in each.read_bytes() for each in tmp_path.glob("*.h5"))
    assert started("hf_of_today").hparams == {"hub_token": "hf_of_today", "rate": 2}


@pytest.mark.parametrize(
    ("config", "field"), [(Login(TOKEN), "password"), (Client(key=TOKEN), "key"), (Push(TOKEN), "hub_token")]
)
def test_a_required_secret_does_not_load_as_text(config, field):
    loaded = cs.from_json(cs.to_json(config))
    for twin in loaded, cs.load(saved(config)), pickle.loads(pickle.dumps(loaded)):
        secret = getattr(twin, field)
        assert not secret and secret != "" and not cs.diff(twin, config)
        with pytest.raises(cs.ConfigError, match=f"{field} is a secret.*confser.replace") as caught:
            f"Bearer {secret}"
        with pytest.raises(AttributeError, match="is a secret"):
            secret.get_secret_value()
        assert cs.replace(twin, **{caught.value.remedy.value: TOKEN}) == config
    for changed in cs.replace(loaded, name="b"), cs.override(loaded, ["name=b"]):
        assert changed.name == "b" and getattr(changed, field) == secret
        assert cs.to_json(changed) == cs.to_json(cs.replace(config, name="b"))
