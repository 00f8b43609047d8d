"""Builds the configs of one document: finds each class, migrates its fields, and checks them."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from marshmallow import ValidationError

from confser.errors import ConfigError, RegistrationError, Remedy
from confser.serial.class_schemas import SCHEMAS
from confser.serial.config import Config, assemble
from confser.serial.containers import Entries, Union
from confser.serial.fields import INTEGER, TEXT
from confser.serial.migrations import MigrationStep, Tree, bind_old_fields, run_migration
from confser.serial.opaque import Opaque
from confser.serial.problems import MAX_REPORTED, advised, close_matches, extend, mismatch, offer, show
from confser.serial.registry import (
    REGISTRY,
    Registration,
    installed_entry_points,
    load_entry_point,
    namespace_of,
)
from confser.serial.tree import Untagged
from confser.serial.untyped import PLAIN_DATA
from confser.serial.values import HEADERS, TAG, VERSION, children, is_config, is_record

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


class OpaqueReader:
    """Keeps a config, and all those inside it, as they are written."""

    node = Entries(TEXT, PLAIN_DATA)
    is_saved = is_written = has_migrated = False
    unknown_count = 0

    def load(self, tree: Tree, cls: type | None = None) -> Config:
        _tag(tree)
        return assemble(Opaque, {"node": self.node.read(Untagged(tree), self)})

    def keeps(self, is_known: bool) -> bool:
        return True


class Reader:
    """With `current`, a config that gives no version is of the installed one, and not of the first."""

    def __init__(self, opaque: bool = False, current: bool = False) -> None:
        self._keep_unknown = opaque
        self._current = current
        self.is_saved = self.is_written = self.has_migrated = False
        self.unknown_count = 0
        self._applied: list[MigrationStep] = []
        # A union may ask for a node twice. Those made on the way are held, so that no id is reused.
        self._seen: dict[Any, Any] = {}
        self._nodes: list[Tree] = []

    def load(self, tree: Tree, cls: type | None = None) -> Any:
        key = id(tree) if cls is None else (id(tree), cls)
        if key in self._seen:
            outcome = self._seen[key]
            if isinstance(outcome, ValidationError):
                raise outcome
            return outcome
        try:
            tag = tree.get(TAG)
            known = REGISTRY.get(tag) if type(tag) is str else None
            # Small integers are singletons; any other version, and True, take the long way.
            if known is None or tree.get(VERSION) is not known.version or self._keep_unknown:
                outcome = self._build(tree, cls)
            else:
                self.is_saved = self.is_written = True
                outcome = SCHEMAS[known.cls].load(tree, self)
        except RegistrationError:
            raise
        except (ValidationError, ConfigError) as error:
            self._seen[key] = error if isinstance(error, ValidationError) else ValidationError(str(error))
            raise self._seen[key] from error.__cause__
        self._seen[key] = outcome
        return outcome

    def keeps(self, is_known: bool) -> bool:
        if self._keep_unknown and not is_known:
            self.unknown_count += 1
            return True
        return False

    def applied(self, loaded: Any) -> list[MigrationStep]:
        """The migrations applied, a parent's before its children's, with their paths in `loaded`."""
        if not self._applied:
            return []
        by_config: dict[int, list[MigrationStep]] = {}
        for step in self._applied:
            by_config.setdefault(id(step.config), []).append(step)
        placed = [
            dataclasses.replace(step, path=path)
            for path, config in walk(loaded)
            for step in by_config.pop(id(config), ())
        ]
        # A constructor may have copied the configs that it was given.
        return placed + [step for migrations in by_config.values() for step in migrations]

    def _build(self, tree: Tree, cls: type | None) -> Any:
        self._nodes.append(tree)
        self.is_saved |= VERSION in tree
        self.is_written |= VERSION in tree and (TAG in tree or cls not in HEADERS)
        if cls is None and isinstance(tree[TAG], type):
            # Not from a file: these are the fields of a live class.
            return self._known(tree, tree[TAG])
        if cls is not None and cls not in HEADERS:
            _version(tree, cls.__name__, 1, 1)
            return self._known(tree, cls)
        if cls is not None:
            tree = {TAG: HEADERS[cls][TAG], **tree}
        migrations: list[MigrationStep] = []
        new, registration = self.upgrade(tree, migrations)
        try:
            config = self._unknown(new) if registration is None else self._known(new, registration.cls)
        except ValidationError as error:
            faults = error.messages if migrations and isinstance(error.messages, dict) else {}
            # Only a fault in a field that the migrations changed can come from taking the wrong version.
            if VERSION in tree or all(tree.get(key, ...) is new.get(key, ...) for key in faults):
                raise
            raise ValidationError([faults, _taken_for_first(tree)]) from None
        self._applied += [dataclasses.replace(step, config=config) for step in migrations]
        return config

    def upgrade(self, node: Tree, migrations: list[MigrationStep]) -> tuple[Tree, Registration | None]:
        """A tagged node in its class's current version, and that class if it is known. Nothing is built.

        The configs inside the node stay as they are. The migrations that ran are appended to `migrations`.
        """
        tree = node
        while (registration := self._find(_tag(tree))) is not None:
            installed = registration.version
            version = _version(tree, registration.tag, installed, installed if self._current else 1)
            if version == installed:
                break
            if any(step.tag == registration.tag and step.from_version == version for step in migrations):
                raise ConfigError(f"the migrations of {registration.tag} lead back to version {version}")
            try:
                tree, step = _migrate(tree, registration, version)
            except ConfigError as error:
                if VERSION in node:
                    raise
                raise ConfigError(f"{error}; {_taken_for_first(node)}") from error.__cause__
            migrations.append(step)
            self._nodes.append(tree)
            self.has_migrated = True
        return tree, registration

    def _known(self, tree: Tree, cls: type) -> Any:
        unknown_before = self.unknown_count
        try:
            return SCHEMAS[cls].load(tree, self)
        except ValidationError:
            # An adopted class cannot be made without its constructor, which may refuse an opaque child.
            has_opaque = self._keep_unknown and self.unknown_count > unknown_before
            if has_opaque and not issubclass(cls, Config) and isinstance(tree.get(TAG), str):
                return OpaqueReader().load(tree)
            raise

    def _unknown(self, tree: Tree) -> Config:
        self.unknown_count += 1
        if self._keep_unknown:
            return OpaqueReader().load(tree)
        hint = _near_tags(tree[TAG]) if self.unknown_count <= MAX_REPORTED else ""
        message, namespace = f"unknown tag {show(tree[TAG])}{hint}", namespace_of(tree[TAG])
        if hint and ("." not in tree[TAG] or namespace in map(namespace_of, REGISTRY)):
            raise ValidationError(message)
        raise advised(message, Remedy("import", "import the module that registers it", tree[TAG]))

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


Union.trial_reader = partial(Reader, opaque=True)


def _near_tags(tag: str) -> str:
    # A shared namespace makes all tags look alike, so class names are compared.
    name = _class_name(tag)
    near = close_matches(name, set(map(_class_name, REGISTRY)), cutoff=0.7)
    near = [name] if name in near else near
    return offer([known for match in near for known in sorted(REGISTRY) if _class_name(known) == match])


def _class_name(tag: str) -> str:
    return tag.rpartition(".")[2].lower()


def _tag(tree: Tree) -> str:
    tag = tree[TAG]
    if not isinstance(tag, str):
        raise ValidationError({TAG: mismatch(tag, "a tag").messages})
    return tag


def _version(tree: Tree, name: str, installed: int, default: int) -> int:
    try:
        version = INTEGER.read(tree.get(VERSION, default), None)
        if version < 1:
            raise mismatch(version, "at least 1")
    except ValidationError as error:
        raise ValidationError({VERSION: error.messages}) from None
    if version > installed:
        raise ValidationError(
            f"{name} was written as version {show(version)}, but the installed class is version "
            f"{installed}; upgrade the package that provides it"
        )
    return version


def _taken_for_first(node: Tree) -> str:
    return (
        f'it has no "{VERSION}", so it was taken for version 1; if these are the current fields, add '
        f'"{VERSION}": {REGISTRY[node[TAG]].version}'
    )


def _migrate(tree: Tree, registration: Registration, version: int) -> tuple[Tree, MigrationStep]:
    tag, link = registration.tag, registration.chain[version]
    fields = {name: value for name, value in tree.items() if name not in (TAG, VERSION)}
    migrate_state = link.state and bind_old_fields(link.state, fields)
    if link.config is not None:
        fields = run_migration(link.config, fields, f"the migration of {tag} from version {version}")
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


def walk(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Go through a config and all the configs in it, parents first.

    Args:
        value: A config, or a list or mapping that holds some.
        path: The path of `value` itself, which the others then begin with.

    Yields:
        Each path, and the config there.

    Examples:
        >>> list(cs.walk({"keep": [cs.Latest(3)]}))
        [('keep[0]', Latest(count=3))]
    """
    if is_record(value) and (is_config(value) or not isinstance(value, tuple)):
        yield path, value
    if not isinstance(value, Opaque):
        for key, item in children(value):
            yield from walk(item, extend(path, key))
