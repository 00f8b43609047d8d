"""Loads a checkpoint into objects that already exist: all of it, or nothing."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from copy import copy
from functools import cache
from typing import Any

from confser.checkpoint.adapters import Adapter
from confser.checkpoint.compare import differences
from confser.checkpoint.dtypes import dtype_name
from confser.checkpoint.filling import Fill, Fills
from confser.checkpoint.flat import FlatViews
from confser.checkpoint.loading import (
    Builder,
    RawBuilder,
    changes_state,
    outline,
    read_arrays,
    read_config,
    upgraded,
)
from confser.checkpoint.memory import Array
from confser.checkpoint.nodes import (
    CONTAINERS,
    Node,
    TreePeers,
    check_depth,
    children_of,
    classify,
    describe,
    items_of,
    join,
    place,
    unsupported,
    unwrap,
)
from confser.checkpoint.packing import pack
from confser.checkpoint.protocol import Stateful
from confser.checkpoint.ranks import Ranks, current_ranks
from confser.checkpoint.reader import File, Reader, open_reader
from confser.checkpoint.selection import Selection
from confser.checkpoint.shard_loading import ranges_to_fill, tree_for
from confser.checkpoint.sharded_views import ShardedViews
from confser.errors import CheckpointError, CheckpointMismatchError, ConfserError
from confser.serial import MigrationStep, diff, to_dict

Outcome = Callable[[bool], Any]
"""Gives what a part of the target becomes. Called with False it changes nothing; with True it applies."""

_PLAIN = ("value", "complex", "scalar", "config")
_FITTING = {
    "dict": ("dict", "views", "namedtuple"),
    "views": ("dict", "views"),
    "list": ("list", "tuple", "values"),
    "tuple": ("list", "tuple", "values"),
    "namedtuple": ("namedtuple", "dict"),
}
_NOUNS = {
    "array": "an array",
    "dict": "a mapping",
    "views": "a mapping",
    "values": "a list",
    "object": "an object",
}


def restore(
    file: File,
    target: Any,
    *,
    only: str | Iterable[str] | None = None,
    steps: list[MigrationStep] | None = None,
    ranks: Ranks | None = None,
    rank: int | None = None,
) -> None:
    """Fill the arrays and objects of `target` in place, and replace its plain data, such as a step count.

    The checkpoint must match it in keys, shapes, dtypes and blueprints, or with `only` in what those patterns
    select. If it does not, or is damaged, the target is left as it was.

    Where the ranks that saved it had their own values, each of as many `ranks` gets its own, unless `rank`
    says whose to take. By default `ranks` is the group that this process belongs to.
    """
    selection = Selection(() if only is None else only)
    with open_reader(file) as reader:
        if only is None:
            reader.verify_structure()
        saved = tree_for(reader, None if only is None else selection.patterns, ranks or current_ranks(), rank)
        restorer = _Restorer(reader, target, selection)
        outcome = restorer.match(saved, target, "", 0)
        if problems := restorer.problems or list(restorer.fills.drop_overlaps()):
            lines = "".join(f"\n  {problem}" for problem in problems)
            raise CheckpointMismatchError(
                f"{reader.name} does not fit the target, which is unchanged:{lines}"
            )
        if outcome(False) is not target and not isinstance(target, MutableMapping | list):
            raise CheckpointError(
                f"a {type(target).__name__} cannot be changed in place; save and restore it inside a dict"
            )
        restorer.fills.write()
    outcome(True)
    if steps is not None:
        steps += restorer.steps


def _constant(value: Any) -> Outcome:
    return lambda apply: value


class _Restorer:
    """Walks the saved tree and the target together. It changes nothing, but notes what must be done."""

    def __init__(self, reader: Reader, target: Any, selection: Selection) -> None:
        self._reader = reader
        self._selection = selection
        self._peers = TreePeers(target)
        self._objects: dict[tuple[int, Node], tuple[Any, Outcome]] = {}
        self._first_sources: dict[int, tuple[Node, str]] = {}
        self._reordered: list[str] = []
        self.fills = Fills(reader)
        self.problems: list[str] = []
        self.steps: list[MigrationStep] = []

    def match(self, saved: Node, target: Any, path: str, depth: int) -> Outcome:
        check_depth(depth, path)
        kind, adapter = classify(target)
        if kind is None:
            raise unsupported(target, path)
        if kind == "array":
            return self._array(unwrap(saved), target, path)
        if kind == "sharded":
            return self._sharded(unwrap(saved), target, path)
        if kind in ("object", "adapted"):
            key = id(target), saved
            if key not in self._objects:
                self._check_shared(saved, target, path)
                if adapter:
                    outcome = self._adapted(saved, target, adapter, path, depth)
                else:
                    outcome = self._object(saved, target, path, depth)
                # An object that occurs twice is restored once. Keeping it keeps its id from being reused.
                self._objects[key] = target, cache(outcome)
            return self._objects[key][1]
        if saved.kind == "part":
            if kind == "varying":
                return self.match(saved, target.value, path, depth + 1)
        elif kind == "varying" or kind in _PLAIN or (depth and _is_plain(target, path, depth)):
            old = target.value if kind == "varying" else target
            return _constant(_in_classes_of(old, self._builder(saved).build(saved, path)))
        saved = unwrap(saved)
        if kind not in _FITTING or saved.kind not in (*_FITTING[kind], "part"):
            return self._wrong_kind(saved, target, path)
        if kind == "views" == saved.kind and self._whole_buffers(saved, target, path):
            return _constant(target)
        return self._container(saved, target, kind, path, depth)

    def _builder(self, saved: Node) -> Builder:
        return Builder(read_arrays(self._reader, saved), self._reader.name, self.steps)

    def _check_shared(self, saved: Node, target: Any, path: str) -> None:
        """One object cannot take two saved states. `Fills` sees to that for arrays."""
        first, first_path = self._first_sources.setdefault(id(target), (saved, path))
        if first is not saved and {unwrap(first).kind, unwrap(saved).kind}.isdisjoint(("array", "part")):
            one, other = (
                RawBuilder(read_arrays(self._reader, node)).build(node, "") for node in (first, saved)
            )
            if differences(one, other):
                self._problem(
                    path, f"it is the same object as {place(first_path)}, but the saved ones differ"
                )

    def _array(self, saved: Node, target: Array, path: str) -> Outcome:
        if saved.kind != "array":
            return self._wrong_kind(saved, target, path)
        stored = saved.value
        if stored.shape != target.shape or dtype_name(stored.dtype) != dtype_name(target.dtype):
            theirs, ours = (f"{array.dtype} of shape {array.shape}" for array in (stored, target))
            self._problem(path, f"the checkpoint has {theirs}, the target {ours}")
        elif not target.flags.writeable:
            self._problem(path, "the target is read-only")
        elif target.size:
            self.fills.pending.append(Fill(path, stored, target.view(stored.dtype)))
        return _constant(target)

    def _sharded(self, saved: Node, target: ShardedViews, path: str) -> Outcome:
        problems: list[tuple[str, str]] = []
        self.fills.pending += [
            Fill(*fill) for fill in ranges_to_fill(saved, target, path, self._selection, problems)
        ]
        for problem in problems:
            self._problem(*problem)
        return _constant(target)

    def _whole_buffers(self, saved: Node, target: FlatViews, path: str) -> bool:
        """With equal tables, matching by name comes to copying the buffers."""
        table, buffers = saved.value
        shapes = [{name: buffer.shape for name, buffer in each.items()} for each in (buffers, target.buffers)]
        if table.packed != target.table.packed or shapes[0] != shapes[1]:
            if "F" in table.orders or "F" in target.table.orders:
                theirs = dict(zip(table.names, table.orders, strict=True))
                ours = zip(target.table.names, target.table.orders, strict=True)
                self._reordered += [name for name, order in ours if theirs.get(name, order) != order]
            return False
        for name, buffer in buffers.items():
            self._array(Node("array", buffer), target.buffers[name], path)
        return True

    def _container(self, saved: Node, target: Any, kind: str, path: str, depth: int) -> Outcome:
        theirs, ours = children_of(saved), items_of(target, kind)
        outcomes = {}
        for key, value in ours.items():
            if key in theirs:
                outcomes[key] = self.match(theirs[key], value, join(path, key), depth + 1)
            elif saved.kind == "part":
                for selected in self._selection.within(value, join(path, key), self._peers, depth + 1):
                    self._problem(selected, "missing from the checkpoint")
                outcomes[key] = _constant(_without_marks(value))
            else:
                self._problem(join(path, key), "missing from the checkpoint")
        for key in theirs:
            if key not in ours:
                self._problem(join(path, key), "missing from the target")

        def outcome(apply: bool) -> Any:
            values = {key: each(apply) for key, each in outcomes.items()}
            changed = {key: value for key, value in values.items() if value is not ours[key]}
            return _with_changes(target, kind, values, changed, apply) if changed else target

        return outcome

    def _object(self, saved: Node, target: Stateful, path: str, depth: int) -> Outcome:
        if saved.kind not in ("object", "part") or saved.value is None:
            return self._wrong_kind(saved, target, path)
        problems_before, reordered_before = len(self.problems), len(self._reordered)
        ours = to_dict(target.blueprint())
        if pack(ours) != saved.value:
            saved = self._reconcile(saved, ours, path)
        state = self._container(saved, dict(target.get_state()), "dict", path, depth)
        if len(self.problems) == problems_before:
            try:
                target.check_state(state(False))
                target.check_orders(dict.fromkeys(self._reordered[reordered_before:]))
            except ConfserError as error:
                self._problem(path, str(error))

        def outcome(apply: bool) -> Stateful:
            if apply:
                target.set_state(state(True))
            return target

        return outcome

    def _reconcile(self, saved: Node, ours: Any, path: str) -> Node:
        """Migrate a saved object whose blueprint is not the target's as it stands, and compare them then."""
        blueprint, steps = read_config(saved, path, self._reader.name, self.steps)
        changes = diff(blueprint, ours)
        for change in changes:
            self._problem(path, f"the checkpoint's config differs from the target's: {change}")
        if changes or not changes_state(steps):
            return saved
        if saved.kind == "part":
            self._problem(path, "its state needs a migration, so it can only be restored whole")
            return saved
        return describe(upgraded(blueprint, steps, self._builder(saved).children(saved, path)))

    def _adapted(self, saved: Node, target: Any, adapter: Adapter, path: str, depth: int) -> Outcome:
        if saved.kind == "adapted" and saved.value[0] != adapter.name and unwrap(saved).kind != "array":
            self._problem(path, f"the checkpoint has a {saved.value[0]!r}, the target a {adapter.name!r}")
            return _constant(target)
        saved = unwrap(saved)
        try:
            if saved.kind == "part":
                tree = adapter.get_state(target, self._peers)
            else:
                tree = adapter.restore_target(target, outline(saved), self._peers)
        except ConfserError as error:
            self._problem(path, str(error))
            return _constant(target)
        if isinstance(tree, Mapping) and saved.kind not in (*_FITTING["dict"], "part"):
            return self._wrong_kind(saved, target, path)
        state = self.match(saved, tree, path, depth + 1)

        def outcome(apply: bool) -> Any:
            if apply:
                return adapter.set_state(target, state(True), self._peers)
            return state(False) if adapter.replaces(target) else target

        return outcome

    def _wrong_kind(self, saved: Node, target: Any, path: str) -> Outcome:
        theirs = _NOUNS.get(saved.kind, f"a {saved.kind}")
        self._problem(
            path, f"the checkpoint has {theirs}, the target a value of type {type(target).__name__}"
        )
        return _constant(target)

    def _problem(self, path: str, text: str) -> None:
        self.problems.append(f"{place(path)}: {text}")


def _is_plain(value: Any, path: str, depth: int) -> bool:
    """Whether a value holds no arrays and no objects."""
    check_depth(depth, path)
    kind, _ = classify(value)
    if kind not in CONTAINERS:
        return kind in _PLAIN
    # A named tuple is matched field by field, so that it keeps its class.
    children = items_of(value, kind).values()
    return kind != "namedtuple" and all(_is_plain(child, path, depth + 1) for child in children)


def _in_classes_of(old: Any, new: Any) -> Any:
    """The loaded value, with each dict in the class of the one that it replaces, such as `Counter`."""
    if type(new) in (list, tuple) and isinstance(old, list | tuple):
        return type(new)([*map(_in_classes_of, old, new), *new[len(old) :]])
    if type(new) is not dict or not isinstance(old, dict):
        return new
    result: dict[Any, Any] = copy(old) if isinstance(old, Counter | OrderedDict | defaultdict) else {}
    result.clear()
    for key, value in new.items():
        if key not in old and type(value) is dict and isinstance(old, defaultdict) and old.default_factory:
            result[key] = _in_classes_of(old.default_factory(), value)
        else:
            result[key] = _in_classes_of(old.get(key), value)
    return result


def _without_marks(value: Any) -> Any:
    """A part of the target that stays as it is, but for its `Varying` wrappers."""
    kind, _ = classify(value)
    if kind == "varying":
        return _without_marks(value.value)
    if kind not in CONTAINERS:
        return value
    ours = items_of(value, kind)
    values = {key: _without_marks(child) for key, child in ours.items()}
    changed = {key: child for key, child in values.items() if child is not ours[key]}
    return _with_changes(value, kind, values, changed, apply=False) if changed else value


def _with_changes(
    target: Any, kind: str, values: Mapping[Any, Any], changed: Mapping[Any, Any], apply: bool
) -> Any:
    """The container with new values: itself if it is mutable and they should be applied, else a new one."""
    if isinstance(target, MutableMapping | list):
        if not apply:
            return values if kind == "dict" else list(values.values())
        for key, value in changed.items():
            target[key] = value
        return target
    if kind == "namedtuple":
        return type(target)(*values.values())
    return type(target)(values if kind == "dict" else values.values())
