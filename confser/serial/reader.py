"""Builds the configs of one document: finds each class, migrates its fields, and checks them."""

import dataclasses
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cached_property
from typing import TYPE_CHECKING, Any

from marshmallow import ValidationError

from confser.errors import ConfigError
from confser.serial.config import Config, schema_of
from confser.serial.containers import PLAIN_DATA, Entries
from confser.serial.fields import INTEGER, TEXT
from confser.serial.migrations import MigrationStep, Tree, bind_old_fields, run_migration
from confser.serial.opaque import Opaque
from confser.serial.problems import MAX_REPORTED, extend, mismatch, offer, show
from confser.serial.registry import (
    REGISTRY,
    Registration,
    installed_entry_points,
    load_entry_point,
    namespace_of,
)
from confser.serial.tree import Untagged
from confser.serial.values import TAG, VERSION, children

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


class OpaqueReader:
    """Keeps a config, and all those inside it, as they are written."""

    node = Entries(TEXT, PLAIN_DATA)

    def load(self, tree: Tree) -> Config:
        _tag(tree)
        return _assemble(Opaque, {"node": self.node.read(Untagged(tree), self)})


class Reader:
    def __init__(self, opaque: bool = False) -> None:
        self._keep_unknown = opaque
        self._unknown_count = 0
        self._steps: list[MigrationStep] = []
        # A union may ask for a node twice. The entry holds the node, so that its id is not reused.
        self._seen: dict[int, tuple[Tree, Config | ValidationError]] = {}

    def load(self, tree: Tree) -> Config:
        key = id(tree)
        if key not in self._seen:
            try:
                self._seen[key] = tree, self._build(tree)
            except ValidationError as error:
                self._seen[key] = tree, error
            except ConfigError as error:
                self._seen[key] = tree, ValidationError(str(error))
        outcome = self._seen[key][1]
        if isinstance(outcome, ValidationError):
            raise outcome
        return outcome

    def steps(self, loaded: Any) -> list[MigrationStep]:
        """The migrations applied, a parent's before its children's, with their paths in `loaded`."""
        if not self._steps:
            return []
        by_config: dict[int, list[MigrationStep]] = {}
        for step in self._steps:
            by_config.setdefault(id(step.config), []).append(step)
        return [
            dataclasses.replace(step, path=path)
            for path, config in walk(loaded)
            for step in by_config.pop(id(config), ())
        ]

    def _build(self, tree: Tree) -> Config:
        steps: list[MigrationStep] = []
        while (registration := self._find(_tag(tree))) is not None:
            version = _version(tree, registration)
            if version == registration.version:
                break
            if any(step.tag == registration.tag and step.from_version == version for step in steps):
                raise ConfigError(f"the migrations of {registration.tag} lead back to version {version}")
            tree, step = _migrate(tree, registration, version)
            steps.append(step)
        config = self._unknown(tree) if registration is None else self._known(tree, registration.cls)
        if steps:
            self._steps += [dataclasses.replace(step, config=config) for step in steps]
        return config

    def _known(self, tree: Tree, cls: type[Config]) -> Config:
        unknown_before = self._unknown_count
        values = schema_of(cls).read(tree, self)
        try:
            config = _assemble(cls, values)
            # Checks across fields would ask an opaque child for what only its real class has.
            if self._unknown_count == unknown_before:
                config.validate()
        except (ConfigError, ValidationError):
            raise
        except Exception as error:
            raise ConfigError(f"{cls.__name__} does not accept these values: {error!r}") from error
        return config

    def _unknown(self, tree: Tree) -> Config:
        self._unknown_count += 1
        if self._keep_unknown:
            return OpaqueReader().load(tree)
        hint = _near_tags(tree[TAG]) if self._unknown_count <= MAX_REPORTED else ""
        remedy = hint or "; import the module that registers it, or load with opaque=True"
        raise ValidationError(f"unknown tag {show(tree[TAG])}{remedy}")

    def _find(self, tag: str) -> Registration | None:
        if tag not in REGISTRY:
            for entry_point in self._entry_points.pop(namespace_of(tag), ()):
                load_entry_point(entry_point)
        return REGISTRY.get(tag)

    @cached_property
    def _entry_points(self) -> dict[str, list["EntryPoint"]]:
        by_namespace: dict[str, list[EntryPoint]] = {}
        for entry_point in installed_entry_points():
            by_namespace.setdefault(entry_point.name, []).append(entry_point)
        return by_namespace


def _near_tags(tag: str) -> str:
    # A shared namespace makes all tags look alike, so class names are compared.
    name = _class_name(tag)[:200]
    near = get_close_matches(name, set(map(_class_name, REGISTRY)), n=3, cutoff=0.7)
    near = [name] if name in near else near
    return offer([known for match in near for known in sorted(REGISTRY) if _class_name(known) == match])


def _class_name(tag: str) -> str:
    return tag.rpartition(".")[2].lower()


def _assemble(cls: type[Config], values: dict[str, Any]) -> Config:
    """An instance of values that are already checked, which its constructor would check again."""
    config = object.__new__(cls)
    config.__dict__.update(values)
    return config


def _tag(tree: Tree) -> str:
    tag = tree[TAG]
    if not isinstance(tag, str):
        raise ValidationError({TAG: mismatch(tag, "a tag").messages})
    return tag


def _version(tree: Tree, registration: Registration) -> int:
    try:
        version = INTEGER.read(tree.get(VERSION, 1), None)
        if version < 1:
            raise mismatch(version, "at least 1")
    except ValidationError as error:
        raise ValidationError({VERSION: error.messages}) from None
    if version > registration.version:
        raise ValidationError(
            f"{registration.tag} was written as version {show(version)}, but the installed class is version "
            f"{registration.version}; upgrade the package that provides it"
        )
    return version


def _migrate(tree: Tree, registration: Registration, version: int) -> tuple[Tree, MigrationStep]:
    tag, link = registration.tag, registration.chain[version]
    fields = {name: value for name, value in tree.items() if name not in (TAG, VERSION)}
    migrate_state = link.state and bind_old_fields(link.state, fields)
    if link.config is not None:
        try:
            fields = run_migration(link.config, fields, f"the migration of {tag} from version {version}")
        except ConfigError as error:
            if VERSION in tree:
                raise
            remedy = f'if these are the current fields, add "{VERSION}": {registration.version}'
            raise ConfigError(f"{error}; {remedy}") from error
    new_tag = _tag(fields) if TAG in fields else tag
    if REGISTRY.get(new_tag) is registration:
        new_tag, new_version = tag, version + 1
    else:
        new_version = fields.get(VERSION, 1)
    step = MigrationStep(
        path="",
        tag=tag,
        from_version=version,
        to_version=new_version,
        new_tag=None if new_tag == tag else new_tag,
        changes_state=migrate_state is not None,
        migrate_state=migrate_state,
    )
    return {TAG: new_tag, VERSION: new_version} | fields | {VERSION: new_version}, step


def walk(value: Any, path: str = "") -> Iterator[tuple[str, Config]]:
    """Every config in a config, a list or a mapping, with its path, parents first."""
    if isinstance(value, Config):
        yield path, value
    if not isinstance(value, Opaque):
        for key, item in children(value):
            yield from walk(item, extend(path, key))
