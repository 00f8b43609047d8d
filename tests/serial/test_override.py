import re
from pathlib import Path

import pytest

import confser as cs
from tests.serial.test_adopted import Adam, Model, Sgd, Train
from tests.serial.zoo import Color, Everything, Flat, Plan, Ramp, Step

PLAN = Plan([Step(Ramp(1)), Step()])


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        (Train(), ["model.dim=16", "optimizer.rate=3e-4"], Train(Model(16), Adam(3e-4))),
        (Train(), ["name=007", "out=2024"], Train(name="007", out=Path("2024"))),
        (Train(), ["name=null"], Train(name="null")),
        (Train(), ["name=[a=b"], Train(name="[a=b")),
        (Train(), ["name='a b'"], Train(name="a b")),
        (Train(), ["name="], Train()),
        (Train(), ["tags=[a, no]", "color=blue"], Train(tags={"a", "no"}, color=Color.BLUE)),
        (
            Train(),
            ["model={dim: 2, sizes: []}", "model.sizes[0]=1", "model.sizes.1=2"],
            Train(Model(2, [1, 2])),
        ),
        (Train(), ["optimizer.betas[-1]=1"], Train(optimizer=Adam(betas=(0.9, 1)))),
        (Train(), ["optimizer={rate: 1}"], Train(optimizer=Sgd(1))),
        (Train(extra={"t": (1,)}), ["extra['a.b']=True"], Train(extra={"t": (1,), "a.b": True})),
        (Ramp(1), ["start=20", "stop=30", "label=1"], Ramp(20, 30, label="1")),
        (Ramp(1, label="a"), ["label=None"], Ramp(1)),
        (PLAN, ["steps[0].rate.stop=1e2"], Plan([Step(Ramp(1, 100)), Step()])),
        (
            PLAN,
            ['steps[0].rate={"@class": zoo.Flat}', "steps[0].rate.value=2"],
            Plan([Step(Flat(2)), Step()]),
        ),
        (
            Everything(by_step={1: 0.5}),
            ["by_step[1]=1", "by_step.2=inf"],
            Everything(by_step={1: 1, 2: 1e999}),
        ),
    ],
)
def test_settings_give_a_changed_copy(config, settings, expected):
    before = cs.to_dict(config)
    assert cs.override(config, settings) == expected
    assert cs.to_dict(config) == before


@pytest.mark.parametrize(
    ("config", "setting", "message"),
    [
        (Train(), "modl.dim=1", "modl: no such field; did you mean 'model'?"),
        (Train(), "model.dmi=1", "model.dmi: no such field; did you mean 'dim'?"),
        (Train(), "model.zzz=1", "model.zzz: Model has no such field; its fields are dim, sizes"),
        (Train(), "model.dim=0", "model.dim: 0 is not at least 1"),
        (Train(), "model.dim=wide", "model.dim: 'wide' is not an integer"),
        (Train(), "model.dim.x=1", "model.dim.x: 8 has no such part"),
        (Train(), "model.sizes=[1", "model.sizes: line 1"),
        (Train(), "name=bad", "that name is taken"),
        (Train(), "name", "'name' is not a setting"),
        (PLAN, "steps[5].beta=0", "steps[5]: no such item in a list of 2"),
        (PLAN, "steps[0].rate.start=10", "steps[0].rate: stop (10) must be after start (10)"),
        (PLAN, "steps[0].rate.@class=zoo.Flat", "steps[0].rate.start: Flat has no such field"),
    ],
)
def test_a_bad_setting_is_named(config, setting, message):
    with pytest.raises(cs.ConfigError, match=re.escape(message)):
        cs.override(config, [setting])
