"""Walks a saved tree and a live one together, to plan a restore. It changes nothing."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Literal

from confser.checkpoint.arrays.flat import FlatViews
from confser.checkpoint.arrays.sharded import ShardedViews
from confser.checkpoint.arrays.sources import ArraySink, ArraySource
from confser.checkpoint.arrays.strided import in_host
from confser.checkpoint.edit.walking import live_items
from confser.checkpoint.read.actions import (
    Action,
    Adapt,
    Convert,
    Fill,
    Refill,
    Replace,
    Restoration,
    SetState,
    Unwrap,
    Update,
    Walker,
)
from confser.checkpoint.read.plan import Plan
from confser.checkpoint.read.rebuilding import ReplacementBuilder
from confser.checkpoint.storage.packing import pack
from confser.checkpoint.tree.adapters import Adapter
from confser.checkpoint.tree.building import changes_state, outline, unpack_config, upgraded
from confser.checkpoint.tree.compare import compare, same_type
from confser.checkpoint.tree.describing import Description, describe, flat_buffers
from confser.checkpoint.tree.kinds import (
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
    TYPED_VALUE,
    VARYING,
    Kind,
    TreePeers,
    classify,
    items_of,
    plain_form,
    too_deep,
    unsupported,
)
from confser.checkpoint.tree.nodes import (
    KEPT,
    MAX_DEPTH,
    NOTES,
    PROGRAM,
    STATE_DICT,
    TYPED,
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
    are_values,
    children_of,
    join,
    noun,
    place,
    unwrap,
    walk,
)
from confser.checkpoint.tree.protocol import Stateful
from confser.checkpoint.tree.selection import Selection
from confser.errors import (
    CheckpointMismatchError,
    ConfigError,
    ConfserError,
    CorruptCheckpointError,
    Problem,
    Remedy,
)
from confser.serial import diff, is_config, to_dict
from confser.serial.layouts import tokens_in

_SEQUENCES = (ListNode, TupleNode, Values, Selected)
_FITTING: dict[object, tuple[type, ...]] = {
    DICT: (DictNode, Flat, NamedTupleNode, Selected),
    FLAT: (DictNode, Flat, Selected),
    LIST: _SEQUENCES,
    TUPLE: _SEQUENCES,
    NAMED_TUPLE: (NamedTupleNode, DictNode, Selected),
}


# A copy of such an object's state cannot reach the object.
_STATE_DICTS = {
    "an optimizer": {"state", "param_groups"},
    "a scheduler": {"last_epoch", "_last_lr"},
    "a gradient scaler": {"scale", "_growth_tracker"},
}
_WITH_FIELDS = {TYPED + tag for tag in ("fields", "argparse.Namespace", "types.SimpleNamespace")}

Settings = Literal["saved", "new"] | None


class PlanningAdapter(Adapter):
    """Plans its own restore, from the saved nodes."""

    @abstractmethod
    def plan(self, value: Any, saved: Node, path: str, matcher: "Matcher") -> Action:
        """Change nothing. Raise a `ConfserError`, or note problems, to refuse."""

    def plan_part(self, value: Any, saved: Selected, path: str, matcher: "Matcher") -> Action:
        """Likewise, for what `only=` selects of it."""
        return matcher.match_state(saved, self, self.get_state(value, matcher.peers), value, path)


def plan_restore(
    saved: Node, target: Any, peers: TreePeers, source_name: str, selection: Selection, settings: Settings
) -> Plan:
    matcher = Matcher(Plan(source_name, peers), peers, selection, settings)
    matcher.plan.root = matcher.match(saved, target, "")
    return matcher.plan


class Matcher:
    def __init__(self, plan: Plan, peers: TreePeers, selection: Selection, settings: Settings) -> None:
        self.plan, self.peers, self.settings = plan, peers, settings
        self.devices: dict[str, str] = {}
        """Where the arrays that were saved from a device are in the target."""
        self.refill = Walker(peers, applying=True).refill
        """For a restoration to call when it finishes."""
        self._selection = selection
        # By id. Keeping an object keeps its id from being reused.
        self._seen: dict[int, tuple[Any, Node, str, Action]] = {}
        self._reordered: list[str] = []
        # Within an object's state, plain data is replaced: the object decides what to do with it.
        self._objects_entered = 0

    def match(self, saved: Node, target: Any, path: str) -> Action:
        if type(saved) is Adapted and saved.adapter == KEPT:
            return self.keep(target, path)
        kind = classify(target)
        if kind is ARRAY or kind is SOURCE:
            return self.fill(saved, in_host(target) if kind is ARRAY else target, path)
        if kind is None:
            raise unsupported(target, path)
        if type(kind) is not Kind or kind is OBJECT:
            return self._once(saved, target, kind, path)
        if kind is VARYING:
            inner = self.match if type(saved) is Selected else self._replace
            return Unwrap(inner(saved, target.value, path))
        if kind is DICT and not self._objects_entered and (what := _whose_state_dict(target)):
            return self.problem(
                path,
                f"the target is the state dict of {what}, which is only a copy; put the object itself there",
            )
        if type(saved) is not Selected and (
            kind is LEAF or kind is CONFIG or (path and _is_plain(target, path, 0))
        ):
            return self._replace(saved, target, path)
        if kind is TYPED_VALUE:
            return self._typed(saved, target, path)
        saved = unwrap(saved)
        if not isinstance(saved, _FITTING.get(kind, ())):
            return self._wrong_kind(saved, target, path)
        if kind is FLAT:
            return self._flat(saved, target, path)
        return self._once(saved, target, kind, path)

    def build(self, saved: Node, like: Any, path: str) -> Any:
        """The saved value in new memory, on its device, and in the classes of `like`."""
        if type(saved) is Leaf:
            return saved.value
        if type(saved) is Values and type(like) in (list, type(None)):
            return list(saved.items)
        try:
            builder = ReplacementBuilder(
                saved, self.plan.source_name, self.plan.migrations, self.devices, like, self.peers
            )
            for at, node in walk(saved, path, slices=False) if builder.sharded else ():
                if node in builder.sharded and isinstance(source := unwrap(node), ArraySource):
                    spread = Description(builder.sharded[node]).spread
                    self.plan.made_in_parts += ((at, source, each.boxes) for each in spread)
            return builder.like(saved, like, path)
        except CheckpointMismatchError as error:
            self.plan.problems.append(Problem(str(error), path))
            return like

    def keep(self, target: Any, path: str) -> Action:
        """For a part of the target that an edit has declared new."""
        if (items := live_items(target, self.peers)) is not None:
            for key, child in items.items():
                self.keep(child, join(path, key))
        elif getattr(target, "is_meta", False) or (
            not hasattr(target, "__array__") and hasattr(target, "shape")
        ):
            self.problem(path, "it is new, and has no values in the target either; give weights.add a value")
        return None

    def match_nested(self, saved: Node, target: Any, path: str) -> None:
        """For an object with its own state, which a restoration's object holds."""
        self.plan.nested.append((self.match(saved, target, path), target))

    def require_unselected(self, path: str) -> None:
        """For a part of the target that the selected nodes lack."""
        if self._selection.matches(path):
            self.problem(path, "missing from the checkpoint")

    def add(self, restoration: Restoration, *, around_others: bool = False) -> Restoration:
        (self.plan.outer if around_others else self.plan.restorations).append(restoration)
        return restoration

    def _replace(self, saved: Node, target: Any, path: str) -> Action:
        value = self.build(saved, target, path)
        if is_config(target) and type(value) is type(target) and not diff(value, target):
            return None  # It may hold secrets, which no file has.
        return Replace(value) if self._objects_entered else Refill(value)

    def _typed(self, saved: Node, target: Any, path: str) -> Action:
        name, plain = plain_form(target)
        # The length of a set or a deque is state, so only fields are matched one by one.
        if name not in _WITH_FIELDS and not isinstance(saved, Selected):
            return self._replace(saved, target, path)
        if not isinstance(unwrap(saved), _FITTING[DICT]) or not isinstance(plain, dict):
            return self._wrong_kind(saved, target, path)
        problems_before = len(self.plan.problems)
        action = Convert(name.removeprefix(TYPED), plain, self._container(unwrap(saved), plain, DICT, path))
        if len(self.plan.problems) == problems_before:
            try:
                self.plan.preview(action, target)
            except ConfigError as error:
                self.problem(path, str(error))
        return action

    def fill(self, saved: Node, sink: ArraySource, path: str) -> Action:
        if not isinstance(saved, ArraySource) and not isinstance(saved := unwrap(saved), ArraySource):
            return self.problem(path, f"the checkpoint has {noun(saved)}, the target an array")
        if (saved.dtype is not sink.dtype or saved.shape != sink.shape) and not same_type(saved, sink):
            theirs, ours = (f"{array.dtype} of shape {array.shape}" for array in (saved, sink))
            return self.problem(path, f"the checkpoint has {theirs}, the target {ours}")
        if not (isinstance(sink, ArraySink) and sink.writeable):
            return self.problem(path, "the target is read-only", Remedy("mutable target", "pass a copy"))
        if sink.nbytes:
            self.plan.fills.append(Fill(path, saved, sink))
            self.devices[saved.device] = sink.device
        return None

    def _flat(self, saved: Node, target: FlatViews | ShardedViews, path: str) -> Action:
        ours = Flat(target.table, flat_buffers(target, own=False))
        if isinstance(saved, Flat):
            shapes = [{name: buffer.shape for name, buffer in each.buffers.items()} for each in (saved, ours)]
            # With equal tables, matching by name comes to copying the buffers.
            if saved.table.packed == ours.table.packed and shapes[0] == shapes[1]:
                for name, buffer in ours.buffers.items():
                    self.fill(saved.buffers[name], buffer, path)
                return None
            theirs = dict(zip(saved.table.names, saved.table.orders, strict=True))
            orders = zip(ours.table.names, ours.table.orders, strict=True)
            self._reordered += [name for name, order in orders if theirs.get(name, order) != order]
        return self._container(saved, outline(ours), DICT, path)

    def _container(self, saved: Node, ours: Mapping[Any, Any], kind: Kind, path: str) -> Action:
        theirs, prefix = children_of(saved), f"{path}/" if path else ""
        actions: dict[Any, Action] = {}
        absent, tokens = 0, tokens_in(ours)
        for key, value in ours.items():
            if key in theirs:
                action = None if key in tokens else self.match(theirs[key], value, f"{prefix}{key}")
            else:
                absent += 1
                action = self._absent(saved, value, f"{prefix}{key}")
            if action is not None:
                actions[key] = action
        if len(ours) - absent < len(theirs):
            for key in theirs:
                if key not in ours and not _is_optional(theirs[key]) and not _is_program(key, theirs[key]):
                    self.problem(join(path, key), "missing from the target")
        return Update(kind, actions) if actions else None

    def _absent(self, parent: Node, value: Any, path: str) -> Action:
        if not isinstance(parent, Selected):
            return self.problem(path, "missing from the checkpoint")
        for selected in self._selection.within(value, path, self.peers, 0):
            self.problem(selected, "missing from the checkpoint")
        return _without_marks(value)

    def _once(self, saved: Node, target: Any, kind: Kind | Adapter, path: str) -> Action:
        is_container = kind in CONTAINERS
        if seen := self._seen.get(id(target)):
            _, first, first_path, action = seen
            # The plan sees to arrays, and each part that is selected takes its own action.
            is_whole = not any(isinstance(unwrap(node), ArraySource | Selected) for node in (first, saved))
            if first is saved or (is_whole and not any(compare(first, saved))):
                return action
            if is_whole and not is_container and not (isinstance(kind, Adapter) and kind.replaces(target)):
                return self.problem(
                    path, f"it is the same object as {place(first_path)}, but the saved ones differ"
                )
        if is_container:
            action = self._container(saved, items_of(target, kind), kind, path)  # type: ignore[arg-type]
            if seen and isinstance(action, Update) and not isinstance(saved, Selected):
                action.in_a_copy = True
        else:
            self._objects_entered += 1
            if isinstance(kind, Adapter):
                action = self._adapted(saved, target, kind, path)
            else:
                action = self._object(saved, target, path)
            self._objects_entered -= 1
        if not seen:
            self._seen[id(target)] = target, saved, path, action
        return action

    def _object(self, saved: Node, target: Stateful, path: str) -> Action:
        if not isinstance(saved, ObjectNode | Selected) or saved.packed is None:
            return self._wrong_kind(saved, target, path)
        problems_before, reordered_before = len(self.plan.problems), len(self._reordered)
        ours = to_dict(target.blueprint())
        if pack(ours) != saved.packed:
            saved = self._reconcile(saved, saved.packed, ours, path)
        state = dict(target.get_state())
        action = self._container(saved, state, DICT, path)
        if len(self.plan.problems) == problems_before:
            try:
                target.check_state(self.plan.preview(action, state))
                target.check_orders(dict.fromkeys(self._reordered[reordered_before:]))
            except ConfserError as error:
                self.problem(path, str(error))
        return SetState(state, action)

    def _reconcile(self, saved: ObjectNode | Selected, packed: bytes, ours: Any, path: str) -> Node:
        """Migrate a saved object whose blueprint is not the target's as it stands, and compare them then."""
        blueprint, steps = unpack_config(packed, path, self.plan.source_name, self.plan.migrations)
        changes = diff(blueprint, ours)
        for change in changes:
            self.problem(path, f"the checkpoint's config differs from the target's: {change}")
        if changes or not changes_state(steps):
            return saved
        if isinstance(saved, Selected):
            self.problem(path, "its state needs a migration, so it can only be restored whole")
            return saved
        return describe(upgraded(blueprint, steps, self.build(DictNode(saved.children), None, path)))

    def _adapted(self, saved: Node, target: Any, adapter: Adapter, path: str) -> Action:
        if type(saved) is Selected and saved.whole is not None:
            saved = saved.whole
        if type(saved) is Adapted:
            if adapter.name not in (saved.adapter, STATE_DICT) and not isinstance(unwrap(saved), ArraySource):
                return self.problem(
                    path, f"the checkpoint has a {saved.adapter!r}, the target a {adapter.name!r}"
                )
            saved = unwrap(saved)
        try:
            if isinstance(adapter, PlanningAdapter):
                if type(saved) is Selected:
                    return adapter.plan_part(target, saved, path, self)
                return adapter.plan(target, saved, path, self)
            if type(saved) is Selected:
                state = adapter.get_state(target, self.peers)
            else:
                state = adapter.restore_target(target, outline(saved), self.peers)
        except CorruptCheckpointError:
            raise
        except ConfserError as error:
            return self.problem(path, str(error))
        return self.match_state(saved, adapter, state, target, path)

    def match_state(self, saved: Node, adapter: Adapter, state: Any, target: Any, path: str) -> Action:
        """Fills the `state`, which the adapter then gives to the target."""
        if isinstance(state, ArraySource):
            return Adapt(adapter, state, self.fill(saved, state, path))
        if isinstance(state, Mapping) and not isinstance(saved, _FITTING[DICT]):
            return self._wrong_kind(saved, target, path)
        return Adapt(adapter, state, self.match(saved, state, path))

    def _wrong_kind(self, saved: Node, target: Any, path: str) -> Action:
        return self.problem(
            path, f"the checkpoint has {noun(saved)}, the target a value of type {type(target).__name__}"
        )

    def problem(self, path: str, text: str, remedy: Remedy | None = None) -> Action:
        self.plan.problems.append(Problem(f"{place(path)}: {text}", path, remedy=remedy))
        return None


def _is_optional(node: Node) -> bool:
    if type(node) is Adapted and node.adapter == KEPT:
        return outline(node) is True
    return type(node) is DictNode and bool(node.children) and all(map(_is_optional, node.children.values()))


def _is_program(key: Any, node: Node) -> bool:
    """An `nnx.State` notes the saving program's versions. One that has no such classes needs none."""
    return bool(key == NOTES and PROGRAM in children_of(node))


def _is_plain(value: Any, path: str, depth: int) -> bool:
    """Whether a value holds no arrays and no objects."""
    if depth > MAX_DEPTH:
        raise too_deep(path)
    kind = classify(value)
    if kind is TYPED_VALUE:
        name, plain = plain_form(value)
        return name not in _WITH_FIELDS or _is_plain(plain, path, depth + 1)
    # A named tuple is matched field by field, so that it keeps its class.
    if kind is not DICT and kind is not LIST and kind is not TUPLE:
        return kind is LEAF or kind is CONFIG
    children = value.values() if kind is DICT else value
    return are_values(children) or all(_is_plain(child, path, depth + 1) for child in children)


def _whose_state_dict(target: Mapping[Any, Any]) -> str | None:
    # What `load` gave for one is a tree like any other.
    return next(
        (what for what, keys in _STATE_DICTS.items() if keys <= target.keys() and "@kind" not in target), None
    )


def _without_marks(value: Any) -> Action:
    """For a part of the target that stays as it is, but for its `Varying` wrappers."""
    kind = classify(value)
    if kind is VARYING:
        return Unwrap(_without_marks(value.value))
    if kind not in CONTAINERS:
        return None
    assert isinstance(kind, Kind)
    actions = {
        key: action for key, child in items_of(value, kind).items() if (action := _without_marks(child))
    }
    return Update(kind, actions) if actions else None  # type: ignore[arg-type]
