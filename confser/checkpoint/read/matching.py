"""Walks a saved tree and a live one together, to plan a restore. It changes nothing."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from copy import copy
from typing import Any

from confser.checkpoint.arrays.flat import FlatViews
from confser.checkpoint.arrays.sharded import ShardedViews
from confser.checkpoint.arrays.sources import ArraySink, ArraySource
from confser.checkpoint.arrays.strided import in_host
from confser.checkpoint.read.plan import Adapt, Fill, Plan, Replace, SetState, Step, Unwrap, Update
from confser.checkpoint.storage.packing import pack
from confser.checkpoint.tree.adapters import Adapter
from confser.checkpoint.tree.building import Builder, changes_state, loaded, outline, read_config, upgraded
from confser.checkpoint.tree.compare import compare, same_type
from confser.checkpoint.tree.describing import (
    ARRAY,
    CONFIG,
    CONTAINERS,
    DICT,
    FLAT,
    LEAF,
    LIST,
    NAMED_TUPLE,
    OBJECT,
    SOURCE,
    TUPLE,
    VARYING,
    Kind,
    TreePeers,
    classify,
    describe,
    flat_buffers,
    items_of,
    too_deep,
    unsupported,
)
from confser.checkpoint.tree.nodes import (
    MAX_DEPTH,
    PRIMITIVES,
    Adapted,
    DictNode,
    Flat,
    Leaf,
    ListNode,
    NamedTupleNode,
    Node,
    ObjectNode,
    Selected,
    TupleNode,
    Values,
    children_of,
    join,
    noun,
    place,
    unwrap,
)
from confser.checkpoint.tree.protocol import Stateful
from confser.checkpoint.tree.selection import Selection
from confser.errors import ConfserError
from confser.serial import diff, to_dict

_SEQUENCES = (ListNode, TupleNode, Values, Selected)
_FITTING: dict[object, tuple[type, ...]] = {
    DICT: (DictNode, Flat, NamedTupleNode, Selected),
    FLAT: (DictNode, Flat, Selected),
    LIST: _SEQUENCES,
    TUPLE: _SEQUENCES,
    NAMED_TUPLE: (NamedTupleNode, DictNode, Selected),
}


def plan_restore(saved: Node, target: Any, source_name: str, selection: Selection) -> Plan:
    matcher = _Matcher(Plan(TreePeers(target)), source_name, selection)
    matcher.plan.root = matcher.match(saved, target, "", 0)
    if not matcher.plan.problems:
        matcher.plan.drop_overlaps()
    return matcher.plan


class _Matcher:
    def __init__(self, plan: Plan, source_name: str, selection: Selection) -> None:
        self.plan = plan
        self._source_name, self._selection = source_name, selection
        # By id. Keeping an object keeps its id from being reused.
        self._objects: dict[int, tuple[Any, Node, str, Step]] = {}
        self._reordered: list[str] = []

    def match(self, saved: Node, target: Any, path: str, depth: int) -> Step:
        if depth > MAX_DEPTH:
            raise too_deep(path)
        kind = classify(target)
        if kind is ARRAY or kind is SOURCE:
            return self._array(saved, in_host(target) if kind is ARRAY else target, target, path)
        if kind is OBJECT or type(kind) is not Kind:
            if kind is None:
                raise unsupported(target, path)
            return self._once(saved, target, kind, path, depth)
        if type(saved) is Selected:
            if kind is VARYING:
                return Unwrap(self.match(saved, target.value, path, depth + 1))
        elif kind in (LEAF, CONFIG, VARYING) or (depth and _is_plain(target, path, depth)):
            old = target.value if kind is VARYING else target
            return Replace(_in_classes_of(old, self._build(saved, path)))
        saved = unwrap(saved)
        if not isinstance(saved, _FITTING.get(kind, ())):
            return self._wrong_kind(saved, target, path)
        if kind is FLAT:
            return self._flat(saved, target, path, depth)
        return self._container(saved, items_of(target, kind), kind, path, depth)

    def _build(self, saved: Node, path: str) -> Any:
        if type(saved) is Leaf:
            return saved.value
        if type(saved) is Values:
            return list(saved.items)
        return Builder(loaded(saved), self._source_name, self.plan.migrations).build(saved, path)

    def _array(self, saved: Node, sink: ArraySource, target: Any, path: str) -> Step:
        if not isinstance(saved, ArraySource) and not isinstance(saved := unwrap(saved), ArraySource):
            return self._wrong_kind(saved, target, path)
        if not same_type(saved, sink):
            theirs, ours = (f"{array.dtype} of shape {array.shape}" for array in (saved, sink))
            return self._problem(path, f"the checkpoint has {theirs}, the target {ours}")
        if not (isinstance(sink, ArraySink) and sink.writeable):
            return self._problem(path, "the target is read-only")
        if sink.nbytes:
            self.plan.fills.append(Fill(path, saved, sink))
        return None

    def _flat(self, saved: Node, target: FlatViews | ShardedViews, path: str, depth: int) -> Step:
        ours = Flat(target.table, flat_buffers(target, own=False))
        if isinstance(saved, Flat):
            shapes = [{name: buffer.shape for name, buffer in each.buffers.items()} for each in (saved, ours)]
            # With equal tables, matching by name comes to copying the buffers.
            if saved.table.packed == ours.table.packed and shapes[0] == shapes[1]:
                for name, buffer in ours.buffers.items():
                    self._array(saved.buffers[name], buffer, target, path)
                return None
            theirs = dict(zip(saved.table.names, saved.table.orders, strict=True))
            orders = zip(ours.table.names, ours.table.orders, strict=True)
            self._reordered += [name for name, order in orders if theirs.get(name, order) != order]
        return self._container(saved, outline(ours), DICT, path, depth)

    def _container(self, saved: Node, ours: Mapping[Any, Any], kind: Kind, path: str, depth: int) -> Step:
        theirs, prefix = children_of(saved), f"{path}/" if path else ""
        steps: dict[Any, Step] = {}
        absent = 0
        for key, value in ours.items():
            if key in theirs:
                step = self.match(theirs[key], value, f"{prefix}{key}", depth + 1)
            else:
                absent += 1
                step = self._absent(saved, value, f"{prefix}{key}", depth + 1)
            if step is not None:
                steps[key] = step
        if len(ours) - absent < len(theirs):
            for key in theirs:
                if key not in ours:
                    self._problem(join(path, key), "missing from the target")
        return Update(kind, steps) if steps else None

    def _absent(self, parent: Node, value: Any, path: str, depth: int) -> Step:
        if not isinstance(parent, Selected):
            return self._problem(path, "missing from the checkpoint")
        for selected in self._selection.within(value, path, self.plan.peers, depth):
            self._problem(selected, "missing from the checkpoint")
        return _without_marks(value)

    def _once(self, saved: Node, target: Any, kind: Kind | Adapter, path: str, depth: int) -> Step:
        if seen := self._objects.get(id(target)):
            _, first, first_path, step = seen
            if first is saved:
                return step
            # One object cannot take two saved states. The plan sees to that for arrays.
            whole = not any(isinstance(unwrap(node), ArraySource | Selected) for node in (first, saved))
            if whole and any(compare(first, saved)):
                self._problem(
                    path, f"it is the same object as {place(first_path)}, but the saved ones differ"
                )
        if isinstance(kind, Kind):
            step = self._object(saved, target, path, depth)
        else:
            step = self._adapted(saved, target, kind, path, depth)
        if not seen:
            self._objects[id(target)] = target, saved, path, step
        return step

    def _object(self, saved: Node, target: Stateful, path: str, depth: int) -> Step:
        if not isinstance(saved, ObjectNode | Selected) or saved.packed is None:
            return self._wrong_kind(saved, target, path)
        problems_before, reordered_before = len(self.plan.problems), len(self._reordered)
        ours = to_dict(target.blueprint())
        if pack(ours) != saved.packed:
            saved = self._reconcile(saved, saved.packed, ours, path)
        state = dict(target.get_state())
        step = self._container(saved, state, DICT, path, depth)
        if len(self.plan.problems) == problems_before:
            try:
                target.check_state(self.plan.preview(step, state))
                target.check_orders(dict.fromkeys(self._reordered[reordered_before:]))
            except ConfserError as error:
                self._problem(path, str(error))
        return SetState(state, step)

    def _reconcile(self, saved: ObjectNode | Selected, packed: bytes, ours: Any, path: str) -> Node:
        """Migrate a saved object whose blueprint is not the target's as it stands, and compare them then."""
        blueprint, steps = read_config(packed, path, self._source_name, self.plan.migrations)
        changes = diff(blueprint, ours)
        for change in changes:
            self._problem(path, f"the checkpoint's config differs from the target's: {change}")
        if changes or not changes_state(steps):
            return saved
        if isinstance(saved, Selected):
            self._problem(path, "its state needs a migration, so it can only be restored whole")
            return saved
        return describe(upgraded(blueprint, steps, self._build(DictNode(saved.children), path)))

    def _adapted(self, saved: Node, target: Any, adapter: Adapter, path: str, depth: int) -> Step:
        if type(saved) is Adapted:
            if saved.adapter != adapter.name and not isinstance(unwrap(saved), ArraySource):
                return self._problem(
                    path, f"the checkpoint has a {saved.adapter!r}, the target a {adapter.name!r}"
                )
            saved = unwrap(saved)
        try:
            if type(saved) is Selected:
                state = adapter.get_state(target, self.plan.peers)
            else:
                state = adapter.restore_target(target, outline(saved), self.plan.peers)
        except ConfserError as error:
            return self._problem(path, str(error))
        if isinstance(state, ArraySource):
            return Adapt(adapter, state, self._array(saved, state, target, path))
        if isinstance(state, Mapping) and not isinstance(saved, _FITTING[DICT]):
            return self._wrong_kind(saved, target, path)
        return Adapt(adapter, state, self.match(saved, state, path, depth + 1))

    def _wrong_kind(self, saved: Node, target: Any, path: str) -> Step:
        return self._problem(
            path, f"the checkpoint has {noun(saved)}, the target a value of type {type(target).__name__}"
        )

    def _problem(self, path: str, text: str) -> Step:
        self.plan.problems.append(f"{place(path)}: {text}")
        return None


def _is_plain(value: Any, path: str, depth: int) -> bool:
    """Whether a value holds no arrays and no objects."""
    if depth > MAX_DEPTH:
        raise too_deep(path)
    kind = classify(value)
    # A named tuple is matched field by field, so that it keeps its class.
    if kind is not DICT and kind is not LIST and kind is not TUPLE:
        return kind is LEAF or kind is CONFIG
    children = value.values() if kind is DICT else value
    return PRIMITIVES.issuperset(map(type, children)) or all(
        _is_plain(child, path, depth + 1) for child in children
    )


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


def _without_marks(value: Any) -> Step:
    """For a part of the target that stays as it is, but for its `Varying` wrappers."""
    kind = classify(value)
    if kind is VARYING:
        return Unwrap(_without_marks(value.value))
    if kind not in CONTAINERS:
        return None
    assert isinstance(kind, Kind)
    steps = {key: step for key, child in items_of(value, kind).items() if (step := _without_marks(child))}
    return Update(kind, steps) if steps else None  # type: ignore[arg-type]
