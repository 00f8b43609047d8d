"""Tries a class on what its earlier versions allowed: each default left out, each choice, each bound."""

import ast
import math
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from marshmallow import ValidationError

from confser import serial
from confser.errors import ConfigError
from confser.serial.class_schemas import schema_of
from confser.serial.reader import Reader
from confser.serial.tree import decode
from confser.serial.values import VERSION

Tree = dict[str, Any]

_LIMIT = re.compile(r"(?<!length )(>=|<=|>|<) (-?[\d.]+(?:e[-+]?\d+)?)")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


class Trial(NamedTuple):
    """An example of a class with one other value."""

    keys: list[str]
    value: Any
    is_default: bool = False
    """Whether the value is the default, so that it is also tried left out."""
    is_guess: bool = False
    """Whether it is just another value of the type, which the class need not have taken."""

    def saved(self, example: Tree, *, left_out: bool = False) -> Tree:
        holder = tree = deepcopy(example)
        for key in self.keys[:-1]:
            holder = holder[key]
        holder[self.keys[-1]] = self.value
        if left_out:
            del holder[self.keys[-1]]
        return tree

    @property
    def name(self) -> str:
        return ".".join(self.keys)

    @property
    def code(self) -> str:
        return "old" + "".join(f"[{key!r}]" for key in self.keys[:-1])


def trials_of(schema: Mapping[str, Any], example: Tree, keys: tuple[str, ...] = ()) -> Iterator[Trial]:
    for name, field in schema.items():
        if name.startswith("@") or name not in example:
            continue
        here, usual = [*keys, name], example[name]
        if "default" in field:
            yield Trial(here, field["default"], is_default=True)
        yield from (Trial(here, value) for value in _extremes(field["type"]))
        if type(usual) in (int, float, str):
            yield from (Trial(here, value, is_guess=True) for value in (usual, usual * 2 or 1))
        if isinstance(usual, dict) and len(field.get("holds", ())) == 1:
            yield from trials_of(field["holds"][0], usual, tuple(here))


def _extremes(described: str) -> Iterator[Any]:
    """The choices and the bounds of a type, in the words of a schema lock."""
    for member in _outermost(described, " | "):
        kind, *rest = _outermost(member, " ")
        limits = " ".join(rest)[1:-1]
        if kind.startswith("Literal[") or "one of " in limits:
            listed = limits.partition("one of ")[2] or kind.removeprefix("Literal[")[:-1]
            for choice in _outermost(listed, ", "):
                if re.fullmatch(rf"{_QUOTED}|-?[\d.e+-]+|True|False|None", choice):
                    yield ast.literal_eval(choice)
        elif kind in ("None", "bool"):
            yield from (None,) if kind == "None" else (False, True)
        elif kind in ("int", "float"):
            for sign, number in _LIMIT.findall(limits):
                inwards, bound = (1 if sign[0] == ">" else -1), ast.literal_eval(number)
                inside = bound + inwards if kind == "int" else math.nextafter(bound, inwards * math.inf)
                yield bound if "=" in sign else inside
        elif (match := re.fullmatch(r"(?:Sequence|Set)\[(.*)\]", kind)) and not limits:
            yield from ([value] for value in _extremes(match[1]))


def _outermost(text: str, separator: str) -> list[str]:
    """Split it where the separator is in no brackets and no quotes."""
    parts, depth = [""], 0
    for token in re.findall(rf"{_QUOTED}|{re.escape(separator)}|.", text, re.DOTALL):
        depth += (token in "[(") - (token in "])")
        if token == separator and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def problems_of(schema: Mapping[str, Any], example: Tree, cls: type) -> Iterator[str]:
    """What the migrations get wrong about files of the example's version."""
    heading = f"a file of {serial.tag_of(cls)} version {example.get(VERSION, 1)}"
    fix = f"In the migration from version {example.get(VERSION, 1)}"
    taken: dict[str, list[tuple[Any, Any]]] = {}
    for trial in trials_of(schema, example):
        key = trial.keys[-1]
        try:
            loaded = _load(trial.saved(example))
        except ConfigError as error:
            if not trial.is_guess and _is_a_fields_fault(trial.saved(example)):
                yield (
                    f"{heading} with {trial.name} = {trial.value!r} no longer loads: {error}\n  {fix}, add:\n"
                    f"      if {trial.code}.get({key!r}) == {trial.value!r}:\n"
                    f"          {trial.code}[{key!r}] = ...  # what stands for it now"
                )
            continue
        if trial.is_default and (
            found := _differences(trial.saved(example, left_out=True), trial.saved(example))
        ):
            yield (
                f"{heading} that leaves out {trial.name} meant {trial.value!r}, and no longer does: {found}\n"
                f"  {fix}, begin with:\n      {trial.code}.setdefault({key!r}, {trial.value!r})"
            )
        if len(trial.keys) == 1 and type(loaded) is cls and _takes(cls, key, trial.value):
            taken.setdefault(key, []).append((trial.value, loaded))
    for name, ((value, loaded), *others) in taken.items():
        if any(other != value for other, _ in others) and not any(
            serial.diff(loaded, each) for _, each in others
        ):
            yield f"{heading} loads alike whatever its {name} is. {fix}, keep old[{name!r}]"


def outcomes_of(schema: Mapping[str, Any], example: Tree, cls: type) -> Tree:
    """A record of what the trials that load now load to."""
    found = []
    for trial in trials_of(schema, example):
        try:
            loaded = serial.to_dict(_load(trial.saved(example)))
        except ConfigError:
            continue
        is_current = example.get(VERSION, 1) == serial.version_of(cls)
        found.append({"keys": trial.keys, "value": trial.value} | ({} if is_current else {"loads": loaded}))
    return {"example": example, "trials": [each for at, each in enumerate(found) if each not in found[:at]]}


def changes_since(recorded: Tree, cls: type) -> Iterator[str]:
    """Where the trials of a record no longer load, or load to something else."""
    heading = f"a file of {serial.tag_of(cls)} version {recorded['example'].get(VERSION, 1)}"
    for each in recorded["trials"]:
        trial = Trial(each["keys"], each["value"])
        saved = trial.saved(recorded["example"])
        if found := _differences(saved, each.get("loads", saved)):
            yield (
                f"{heading} with {trial.name} = {trial.value!r} no longer means what it did: {found}\n"
                "  Leave the released migrations as they were, and let a new one take such files along"
            )


def _load(tree: Tree) -> Any:
    return serial.from_dict(tree, opaque=True)


def _differences(tree: Tree, expected: Tree) -> str:
    try:
        changes, meant = serial.diff(_load(expected), _load(tree)), _load(expected)
    except ConfigError as error:
        return str(error)
    varying = {change.path for change in serial.diff(meant, _load(expected))}  # Such as a random id.
    return "; ".join(str(change) for change in changes if change.path not in varying)


def _takes(cls: type, name: str, value: Any) -> bool:
    if (field := schema_of(cls).fields.get(name)) is None:
        return False
    try:
        field.read(decode(value), Reader())
    except ValidationError:
        return False
    return True


def _is_a_fields_fault(tree: Tree) -> bool:
    """Otherwise the class refuses the values together, as its old version may have."""
    try:
        fields, known = Reader().upgrade(decode(tree), [])
        for name, value in fields.items() if known else ():
            if known and not name.startswith("@") and name in schema_of(known.cls).fields:
                schema_of(known.cls).fields[name].read(value, Reader())
    except (ValidationError, ConfigError):
        return True
    return False
