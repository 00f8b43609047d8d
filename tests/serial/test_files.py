import json
import re
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

import confser as cs
from confser.serial.yaml_text import parse_yaml, write_yaml
from tests.serial.test_adopted import Adam, Model, Train
from tests.serial.test_fields import RICH
from tests.serial.zoo import Plan

TYPED = Train(Model(4, [1, 2]), Adam(1e-3, (0.5, 1)), since=date(2020, 1, 2), name="no é")
TEXTS = {
    "yaml": "model:\n  width: 4\n  sizes: [1, 2]\n"
    "optimizer: {rate: 1e-3, betas: [.5, 1]}\nsince: 2020-01-02\nname: no é\n",
    "toml": 'since = 2020-01-02\nname = "no é"\noptimizer = {rate = 1e-3, betas = [0.5, 1]}\n'
    "[model]\nwidth = 4\nsizes = [1, 2]\n",
}


@pytest.mark.parametrize("suffix", ["yaml", "toml"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_loads_however_an_editor_saved_it(suffix, encoding, newline, tmp_path):
    path = tmp_path / f"run.{suffix.upper()}"
    path.write_text(TEXTS[suffix], encoding, newline=newline)
    assert cs.read_config(path, Train) == TYPED
    assert cs.read_tree(path)["model"] == {"width": 4, "sizes": [1, 2]}


@pytest.mark.parametrize("suffix", ["json", "yaml", "yml", "msgpack"])
def test_a_file_is_written_by_its_extension(suffix, tmp_path):
    path = tmp_path / f"run.{suffix}"
    path.touch(0o600)
    cs.write_config(path, RICH)
    with pytest.raises(cs.ConfigError, match="is not a config"):
        cs.write_config(path, 1)
    assert cs.read_config(str(path)) == RICH
    assert (list(tmp_path.iterdir()), path.stat().st_mode & 0o777) == ([path], 0o600)


def test_other_extensions_are_refused(tmp_path):
    with pytest.raises(cs.ConfigError, match=r"a\.toml: confser can write a config only as"):
        cs.write_config(tmp_path / "a.toml", RICH)
    with pytest.raises(cs.ConfigError, match="can read a config only as"):
        cs.read_config(tmp_path / "a.ini")


def test_yaml_is_version_1_2():
    text = "{a: no, b: 1e-3, c: 010, d: 1:30, e: 2020-01-02, f: ~, g: 0x10, h: =, i: True}"
    values = ["no", 0.001, 10, "1:30", "2020-01-02", None, 16, "=", True]
    assert list(parse_yaml(text).values()) == values
    assert parse_yaml("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}")["b"] == {"x": 1, "y": 3}


TEXT = st.text() | st.sampled_from(
    ["no", "1e3", "~", "null", "1:30", "a ", "<<", "2020-01-02", "a\n", "é" * 200]
)
TREES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(TREES, max_size=3))
def test_another_parser_reads_the_same_tree_from_what_is_written(tree):
    text = write_yaml(tree)
    assert json.dumps(parse_yaml(text)) == json.dumps(tree)
    assert json.dumps(pytest.importorskip("yaml").safe_load(text)) == json.dumps(tree)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "name: a\nmodel:\n  width: 1\n  sizes:\n  - 1\n  - x",
            "line 6: model.sizes[1]: 'x' is not an integer",
        ),
        ("name: a\n\nnme: b", "line 3: nme: Train has no such field"),
        ("name: a\nmodel:\n  dim: 1", "line 2: model: the migration of adopted.Model from version 1 failed"),
        ("name: a\nname: b", "line 2: the key 'name' is given more than once"),
        ("\nname: !!python/name:os.getcwd", "line 2: the YAML tag '!!python/name:os.getcwd' is not allowed"),
        ("name: !!python/object/apply:os.getcwd []", "is not allowed"),
        ("name: !!int x", "line 1: 'x' is not a valid int"),
        ("name: a\n@class: b", 'write keys such as "@class" in quotes'),
        ("model:\n\twidth: 1", "line 2, column 1: not valid YAML"),
        ("name: a\n---\nname: b", "expected a single document"),
        ("model:\xa0\n  width: 1", "no-break space"),
        ("name: *gone", "undefined alias"),
        ("\nname: \x1b", "line 2: YAML does not allow the character 0x1b"),
        ("optimizer: {rate: 1e999}", "too large for a float"),
        ("# nothing", "empty"),
        ("name: é".encode("cp1252"), "save the file as UTF-8"),
        ("extra: &a {b: *a}", "nested more than"),
        ("[" * 600, "nested more than"),
        (LAUGHS, "with its aliases written out"),
        ("#" * (2**22 + 1), "the limit is 4194304"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_yaml_fault_names_its_line_and_cause(text, message):
    with pytest.raises(cs.ConfigError, match=re.escape(message)):
        cs.from_yaml(text, Train)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[[steps]]\nsize = [\n1,\n]\n[[steps]]\n# beta\nbeta = 2",
            "line 7: steps[1].beta: 2.0 is not below 1",
        ),
        ('[[steps]]\n[[steps]]\n[steps.rate]\n"@class" = "zoo.Ramp"', "line 3: steps[1].rate.start: missing"),
        ("steps = []\nsteps = []", "line 2"),
    ],
)
def test_a_toml_fault_names_its_file_and_line(text, message, tmp_path):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(cs.ConfigError, match=rf"a\.toml: .*{re.escape(message)}"):
        cs.read_config(tmp_path / "a.toml", Plan)


BEFORE = """\
# A small run.
---
name: 'first'   # as on the board

model: &small
    # How wide.
    width: 4    # tuned
    rate: 1e-3
    sizes:
    - 1  # the stem
    - 0x10
teacher: *small
debug: true  # for now
last: [a, b]
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_rewriting_keeps_comments_spelling_and_anchors(newline):
    model = {"@version": 2, "dim": 4, "rate": 0.001, "sizes": [2, 16]}
    tree = {"name": "first", "model": model, "teacher": model, "last": ["a", "no"]}
    expected = (
        BEFORE.replace("    width: 4    #", '    "@version": 2\n    dim: 4      #')
        .replace("- 1 ", "- 2 ")
        .replace("debug: true  # for now\n", "")
        .replace("b]\n", '"no"]\n# for now\n')
    )
    assert cs.rewrite_yaml(BEFORE.replace("\n", newline), tree) == expected.replace("\n", newline)


@pytest.mark.parametrize("changed", ["a", "b", "c"])
def test_rewriting_one_use_of_an_anchor_leaves_the_others(changed):
    text = "a: &a {x: 1}\nb: *a\nc:\n  <<: *a\n  y: 2\n"
    tree = json.loads(json.dumps(parse_yaml(text)))
    assert cs.rewrite_yaml(text, tree) == text
    tree[changed]["x"] = 5
    assert parse_yaml(cs.rewrite_yaml(text, tree)) == tree


def test_a_longer_key_keeps_two_spaces_before_its_comment():
    text = "lr: 0.01  # the rate\nwd: 0 # none\n"
    new = cs.rewrite_yaml(text, {"learning_rate": 0.01, "weight_decay": 0})
    assert new == "learning_rate: 0.01  # the rate\nweight_decay: 0 # none\n"
