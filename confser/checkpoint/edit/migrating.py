"""Runs the weights migrations that are due in a saved tree, and then the edits for one occasion."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from confser.checkpoint.edit.editor import Editing, Weights
from confser.checkpoint.edit.models import Found, SavedModel
from confser.checkpoint.edit.nested import NestedModel
from confser.checkpoint.edit.objects import with_objects_upgraded
from confser.checkpoint.edit.origins import Parts, Saved
from confser.checkpoint.edit.places import Place, is_within, parts_of
from confser.checkpoint.edit.versions import BY_NAME, UNTAGGED, Versioned, is_any_versioned, versions_of
from confser.checkpoint.edit.walking import parts_and_models
from confser.checkpoint.tree.kinds import TreePeers
from confser.checkpoint.tree.nodes import Node, join, place, rebuilt
from confser.checkpoint.tree.selection import Selection
from confser.errors import (
    CheckpointError,
    CheckpointMismatchError,
    ConfserError,
    ConfserWarning,
    CorruptCheckpointError,
    Remedy,
    listing,
)
from confser.serial import MigrationStep

Edit = Callable[[Weights], object]
Edits = Mapping[str, Edit]


@dataclass
class Migrator:
    """For one reading of one source."""

    source_name: str
    target: Any = None
    edits: Edits = field(default_factory=dict)
    versions: Mapping[str, int] = field(default_factory=dict)
    """By tag, for modules of which the source does not say."""
    steps: list[MigrationStep] = field(default_factory=list)
    builds_objects: bool = True
    """Whether whoever gets the tree builds or restores its `Stateful` objects, and migrates those then."""

    def __post_init__(self) -> None:
        if not isinstance(self.edits, Mapping) or not all(
            isinstance(path, str) and callable(edit) for path, edit in self.edits.items()
        ):
            raise CheckpointError(
                f'edit takes a function for each path, as in {{"model": fn}}, not {self.edits!r}'
            )
        for tag, version in self.versions.items():
            if tag not in BY_NAME or version not in range(1, BY_NAME[tag].version + 1):
                raise CheckpointError(f"no class with the tag {tag!r} has a version {version!r}")
        self.peers = TreePeers(self.target)
        self.changed: list[str] = []
        """The paths of the modules that were edited, and of what followed them."""

    def selecting(self, only: str | Iterable[str] | None) -> Selection:
        """A selection that first brings the tree up to date, so that its patterns go by today's names."""
        return _Migrating(self, only)

    def __call__(self, root: Node, selection: Selection | None = None) -> Node:
        """The tree as today's code would have saved it. What is not selected may stay as it was."""
        is_wanted = selection.reaches if selection else lambda path: True
        if self.edits or is_any_versioned() or not self.builds_objects:
            # An object's own migrations are the older: a module's first version is what they gave.
            root = with_objects_upgraded(root, self.source_name, self.steps, is_wanted)
        return self.with_weights_edited(root, is_wanted)

    def with_weights_edited(self, root: Node, is_wanted: Callable[[str], bool] = lambda path: True) -> Node:
        """The same, for a tree whose objects have had their state migrations."""
        if not (self.edits or is_any_versioned()):
            return root
        parts = list(parts_and_models(Found("", root, self.target), self.peers))
        others = [each for each in parts if isinstance(each, Found) and is_wanted(each.path)]
        edits, replaced = dict(self.edits), dict[Node, Node]()
        models = [each for each in parts if isinstance(each, SavedModel)]
        due = {id(model): _is_due(model) for model in models}
        rivals = sorted(models, key=lambda model: not due[id(model)])
        for model in models:
            model.rivals = rivals
            path = model.found.path
            own = {at: edits.pop(at) for at in list(edits) if f"{at}/".startswith(join(path, ""))}
            if model.found.node not in replaced and (own or due[id(model)]):
                copies = model.copies(others) if due[id(model)] else []
                self._with_followers(model, own, copies, model.followers(others), replaced, is_wanted(path))
        root = rebuilt(root, replaced.get) if replaced else root
        apart = {each.found.path for each in models}
        for own in ({}, edits) if edits else ({},):
            models.append(rest := NestedModel(Found("", root, self.target), self.peers, apart, is_wanted))
            rest.has_copies = not own
            if not own:
                self._require_classes(rest)
            if own or _is_due(rest):
                self._migrate(rest, rest.top, (), {**rest.program_versions, **self.versions})
                self._edit(rest, own)
                root = self._naming("", rest.rebuilt)
                self.changed += [step.path for step in self.steps if step.config is None]
        restarted = [join(model.found.path, name) for model in models for name in model.restarted]
        if restarted:
            message = f"the optimizer state of {listing(restarted, 5)} starts afresh"
            warnings.warn(f"{self.source_name}: {message}", ConfserWarning, stacklevel=2)
        return root

    def _require_classes(self, model: NestedModel) -> None:
        """Weights with no class, such as an `nnx.State`, are migrated only as copies of a module's."""
        for path, ours in model.unnamed_classes():
            saved = ours.saved_version(self.versions) or ours.saved_version(model.program_versions) or 1
            if saved != ours.version and not any(map(ours.saved_version, model.records.values())):
                current = {ours.tag: ours.version}
                advice = f"restore into the module itself; or if they are not its, pass versions={current}"
                raise CheckpointMismatchError(
                    f"{self.source_name}: the weights at {place(path)} name no class, so they cannot be "
                    f"migrated, and {ours.tag} was version {saved} then and is version {ours.version} now",
                    remedy=Remedy("versions", advice, current),
                )

    def _with_followers(
        self,
        model: SavedModel,
        edits: Edits,
        copies: list[Found],
        followers: list[Found],
        replaced: dict[Node, Node],
        is_wanted: bool,
    ) -> None:
        def carry(found: list[Found]) -> None:
            for path, node, live in found:
                replaced[node] = self._naming(
                    path, model.carried, Found(path, replaced.get(node, node), live)
                )
                self.changed.append(path)

        if is_wanted or copies or followers:
            self._migrate(model, model.top, (), dict(self.versions))
            carry(copies)
            self._edit(model, edits)
            carry(followers)
            replaced[model.found.node] = self._naming(model.found.path, model.rebuilt)
            self.changed.append(model.found.path)

    def _edit(self, model: SavedModel, edits: Edits) -> None:
        for path, edit in edits.items():
            name = path[len(model.found.path) :].removeprefix("/")
            if (top := model.top.find(parts_of(name))) is None or not any(top.origins()):
                raise CheckpointMismatchError(f"{self.source_name} has no weights at {place(path)} to edit")
            self._run(edit, Weights(top, model.editing, name), f"the edit of {place(path)}")
        if edits:  # They may have moved weights to where the target has a versioned class.
            self._migrate(model, model.top, (), dict(self.versions))

    def _migrate(self, model: SavedModel, top: Place, parts: Parts, versions: dict[str, int]) -> None:
        """A module first, and then those within it, wherever its migrations have put them."""
        if top.is_new:
            return
        ours = versions_of(model.classes[parts]) if parts in model.classes else ()
        if ours or top.record:
            name = model.editing.separator.join(parts)
            path, record, top.record = join(model.found.path, name).rstrip("/"), top.record, {}
            # The target's own classes count, should another have been declared under the same tag since.
            classes = {each.tag: each for each in (*map(BY_NAME.get, record), *ours) if each}
            for versioned in sorted(classes.values(), key=lambda each: len(each.cls.__mro__)):
                start = versioned.saved_version(record)
                if start is None:
                    start = self._unrecorded(model, top, parts, record, versioned, versions)
                if start > versioned.version:
                    raise CheckpointMismatchError(
                        f"{self.source_name}, at {place(path)}: {versioned.tag} was saved as version "
                        f"{start}, but this program has version {versioned.version}; use the newer code"
                    )
                for version in range(start, versioned.version):
                    what = f"the migration of {versioned.tag} from version {version}, at {place(path)},"
                    self._run(versioned.chain[version], Weights(top, model.editing, name), what)
                    self.steps.append(MigrationStep(path, versioned.tag, version, version + 1, None, True))
            known = {name for each in classes.values() for name in each.names}
            unknown = {name: version for name, version in record.items() if name not in known}
            top.record = unknown | {tag: each.version for tag, each in classes.items()}
        for part, child in list(top.children.items()):
            self._migrate(model, child, (*parts, part), versions)

    def _unrecorded(
        self,
        model: SavedModel,
        top: Place,
        parts: Parts,
        record: Any,
        ours: Versioned,
        versions: dict[str, int],
    ) -> int:
        """The version of a module's weights, where the source does not have the tag of the target's class."""
        if (stated := ours.saved_version(self.versions)) is not None or ours.version == 1:
            return stated or 1
        where = f"{self.source_name}, at {place(join(model.found.path, '.'.join(parts)).rstrip('/'))}"
        current = {ours.tag: ours.version}
        remedy = Remedy("versions", f"say which version they are, as in versions={current}", current)
        own = [name for each in versions_of(model.classes[parts]) for name in each.names]
        if others := [name for name in record if name not in own and not name.startswith(UNTAGGED)]:
            raise CheckpointMismatchError(
                f"{where}: the weights are of {others[0]}, and the target is of {ours.tag}. If that is the "
                f"same class, give it aliases={others[:1]}",
                remedy=remedy._replace(text=f"otherwise {remedy.text}"),
            )
        if not model.is_bare(top):
            return 1
        if ours.tag not in versions:
            fitting = _fitting_versions(model, top, parts, ours)
            if len(fitting) > 1:
                raise CheckpointMismatchError(
                    f"{where}: the weights do not say which version of {ours.tag} they are, and their names "
                    f"and shapes fit {' and '.join(map(str, fitting))}",
                    remedy=remedy,
                )
            versions[ours.tag] = fitting[0]
        return versions[ours.tag]

    def _run(self, function: Edit, weights: Weights, what: str) -> None:
        try:
            function(weights)
        except CorruptCheckpointError:
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, ConfserError) else repr(error)
            raise CheckpointMismatchError(f"{self.source_name}: {what} failed: {cause}") from error

    def _naming(self, path: str, function: Callable[..., Node], *arguments: Any) -> Node:
        try:
            return function(*arguments)
        except CheckpointMismatchError as error:
            where = f", at {place(path)}" if path else ""
            raise error.at(f"{self.source_name}{where}") from error


class _Migrating(Selection):
    def __init__(self, migrator: Migrator, only: str | Iterable[str] | None) -> None:
        super().__init__("*" if only is None else only)
        self._migrator, self._takes_all = migrator, only is None

    @property
    def edited(self) -> Iterable[str]:
        return *self._migrator.changed, *self._migrator.edits

    def select(self, root: Node) -> Node:
        return self._migrator(root) if self._takes_all else super().select(self._migrator(root, self))


def module_versions(root: Node) -> set[tuple[str, int]]:
    """The tags and versions of the modules in a tree, and the names of the classes that have none."""
    found, peers = Found("", root), TreePeers(None)
    models = [each for each in parts_and_models(found, peers) if isinstance(each, SavedModel)]
    models.append(NestedModel(found, peers, apart={each.found.path for each in models}))
    records = (record for model in models for record in model.records.values())
    return {pair for record in records for pair in record.items()}


def _is_due(model: SavedModel) -> bool:
    records = model.records
    noted = ((BY_NAME.get(name), version) for record in records.values() for name, version in record.items())
    return any(each and each.version != version for each, version in noted) or any(
        (each.saved_version(records.get(parts, {})) or 1) != each.version
        for parts, cls in model.classes.items()
        for each in versions_of(cls)
    )


def _fitting_versions(model: SavedModel, top: Place, parts: Parts, ours: Versioned) -> list[int]:
    """The versions from which the migrations come nearest to the target, each with another result."""

    def inside(mapping: Mapping[Parts, Any]) -> dict[Parts, Any]:
        return {at[len(parts) :]: each for at, each in mapping.items() if is_within(at, parts)}

    # What lies in another versioned module is for that module's migrations to judge.
    nested = {at for at, cls in inside(model.classes).items() if at and versions_of(cls)}

    def outline(shapes: Mapping[Parts, Any]) -> set[tuple[Parts, Any]]:
        def entry(at: Parts) -> tuple[Parts, Any]:
            return next(((at[:end], None) for end in range(len(at)) if at[:end] in nested), (at, shapes[at]))

        return set(map(entry, shapes))

    wanted, results = inside(model.shapes), dict[Any, tuple[int, int]]()
    for start in range(ours.version, 0, -1):
        trial = top.copy({})
        editing: Editing = replace(model.editing, made={})
        try:
            for version in range(start, ours.version):
                ours.chain[version](Weights(trial, editing))
        except CorruptCheckpointError:
            raise
        except Exception:
            continue
        origins = {parts_of(name): origin for name, origin in trial.origins()}
        kept = [parts_of(name) for name, each in trial.walk() if each.is_kept]
        shapes = {at: shape for at, shape in wanted.items() if any(is_within(at, each) for each in kept)}
        shapes |= {at: getattr(origin.value, "shape", None) for at, origin in origins.items()}
        result = frozenset((at, origin if type(origin) is Saved else start) for at, origin in origins.items())
        results.setdefault(result, (len(outline(shapes) ^ outline(wanted)), start))
    fewest = min(results.values())[0]
    return sorted(start for misfits, start in results.values() if misfits == fewest)
