import argparse
import dataclasses
import datetime as dt
import enum
import subprocess
import sys
import uuid
from collections import deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from confser.errors import ConfigError, RegistrationError
from confser.serial import from_plain, refill, register_type, to_plain

register_type(Fraction, "zoo.Fraction", dump=str, load=Fraction)

VALUES = [
    Path("runs/é"),
    PureWindowsPath("c:/runs"),
    {3, 1, 2},
    frozenset({"a", 1}),
    range(1, 9, 2),
    slice(None, 3),
    1 + 2j,
    dt.date(2020, 1, 2),
    dt.time(1, 2, 3, 4),
    dt.datetime(2020, 1, 2, 3, 4, 5, 6),
    dt.datetime(2020, 1, 2, tzinfo=dt.UTC),
    dt.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    dt.timedelta(days=-3, microseconds=1),
    dt.timedelta.max,
    Decimal("1.10"),
    uuid.UUID(int=7),
    deque([1, 2], maxlen=3),
    argparse.Namespace(rate=0.1, out=Path("a")),
    SimpleNamespace(a=1),
    Fraction(1, 3),
]


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


@dataclasses.dataclass
class Progress:
    step: int
    best: np.ndarray
    hub_token: str = ""

    def __post_init__(self):
        self.step += 1


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_the_tag_alone_brings_a_value_back(value):
    for twin in (from_plain(*to_plain(value)), from_plain(*to_plain(value), like=value)):
        assert (twin, repr(twin)) == (value, repr(value))


def test_torch_values():
    torch = pytest.importorskip("torch")
    for value in (torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])):
        twin = from_plain(*to_plain(value))
        assert (twin, type(twin)) == (value, type(value))
    with pytest.raises(ConfigError, match="no dtype load"):
        from_plain("torch.dtype", "load")


def test_a_tag_imports_nothing():
    code = """import sys; from confser.serial import from_plain
assert from_plain("torch.dtype", "int8") == "int8" and from_plain("this.Zen", [1]) == [1]
assert not {"torch", "this", "pydantic", "attr", "ruamel", "omegaconf", "msgspec"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_a_target_brings_back_a_class_with_no_tag():
    saved, target = Progress(4, np.ones(2), "old"), Progress(0, np.zeros(2), "new")
    assert from_plain(*to_plain(saved)) == {"step": 5, "best": saved.best}
    new = from_plain(*to_plain(saved), like=target)
    assert target.step == 1
    assert refill(target, new) is target
    assert (target.step, target.best.tolist(), target.hub_token) == (5, [1, 1], "new")
    assert from_plain(*to_plain(Phase.MAIN)) == 2
    assert from_plain(*to_plain(Phase.MAIN), like=Phase.WARM) is Phase.MAIN


@pytest.mark.parametrize(
    ("target", "new"),
    [({1}, {2}), (deque([1], 1), deque([2, 3], 4)), (argparse.Namespace(a=1), argparse.Namespace(b=2))],
)
def test_a_mutable_value_is_filled_in_place(target, new):
    assert refill(target, new) is target
    assert repr(target) == repr(new)


def test_an_omegaconf_node_keeps_its_class_flags_and_interpolations():
    library = pytest.importorskip("omegaconf").OmegaConf
    text = "{rate: %s, peak: '${rate}', steps: %s, inner: {a: %s}, later: '???', far: '${nowhere}'}"
    saved, target = library.create(text % (0.5, [1, 2], 1)), library.create(text % (0.1, [3], 2))
    library.set_readonly(target, True)
    inner = target.inner
    assert from_plain(*to_plain(saved))["peak"] == 0.5
    assert refill(target, from_plain(*to_plain(saved), like=target)) is target
    assert library.to_container(target) == library.to_container(saved)
    assert target.inner is inner
    assert library.is_readonly(target)
    assert type(from_plain(*to_plain(saved.steps), like=target.steps)) is type(saved.steps)


@pytest.mark.parametrize(
    ("cls", "tag", "message"),
    [
        (bytearray, "zoo.Fraction", "belongs to"),
        (bytearray, "float", "not a free tag"),
        (int, "a.B", "plain"),
    ],
)
def test_a_type_that_would_be_misread_is_refused(cls, tag, message):
    with pytest.raises(RegistrationError, match=message):
        register_type(cls, tag, dump=str, load=str)
