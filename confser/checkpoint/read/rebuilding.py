"""Builds the saved values that take the place of a target's, in the target's classes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from confser.checkpoint.arrays.boxed import is_in_shards
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.read.actions import dict_like
from confser.checkpoint.tree.adapters import Adapter, Peers, adapter_named
from confser.checkpoint.tree.building import Builder, loaded, named_tuple
from confser.checkpoint.tree.kinds import (
    CONFIG,
    CONTAINERS,
    LEAF,
    TYPED_VALUE,
    classify,
    items_of,
    plain_form,
)
from confser.checkpoint.tree.nodes import (
    PRIMITIVES,
    TYPED,
    Adapted,
    Branch,
    DictNode,
    Leaf,
    ListNode,
    NamedTupleNode,
    Node,
    TupleNode,
    Values,
    arrays_in,
    join,
    place,
    rebuilt,
    unwrap,
)
from confser.errors import CheckpointMismatchError, ConfigError
from confser.serial import MigrationStep, from_dict, from_plain
from confser.serial.layouts import tokens_in

# Their tags do not say which class they were of.
_NAMELESS = {"fields": "a dataclass or the like", "enum": "a member of an enum"}


class ReplacementBuilder(Builder):
    def __init__(
        self,
        root: Node,
        source_name: str,
        steps: list[MigrationStep],
        devices: Mapping[str, str],
        old: Any = None,
        peers: Peers = (),
    ):
        """`devices` says where arrays from a saved device go, if not back to it."""
        sharded = dict(_sharded_like(root, old, peers, any(map(is_in_shards, arrays_in(root)))))
        rest = rebuilt(root, lambda node: Leaf(None) if node in sharded else None) if sharded else root
        super().__init__(loaded(rest), source_name, steps)
        for node in self._made:
            if (
                isinstance(node, ArraySource)
                and node.device != "cpu"
                and (adapter := adapter_named(node.adapter or ""))
            ):
                self._made[node] = adapter.moved(self._made[node], devices.get(node.device, node.device))
        self._made |= sharded
        self.sharded = sharded

    def like(self, node: Node, old: Any, path: str) -> Any:
        if isinstance(unwrap(node), DictNode) and classify(old) is CONFIG:
            # An earlier version of the script had a plain dict there, or a class that was not registered.
            try:
                return from_dict(self.build(unwrap(node), path), type(old), steps=self._steps)
            except ConfigError as error:
                raise CheckpointMismatchError(f"{place(path)}: {error}") from error
        if isinstance(node, Adapted) and node.adapter.startswith(TYPED):
            return self._typed(node, old, path)
        if isinstance(node, DictNode | ListNode | Values) and classify(old) is TYPED_VALUE:
            # Saved as plain data, such as the dict that a config was in an earlier version of the script.
            name, plain = plain_form(old)
            if isinstance(plain, dict if isinstance(node, DictNode) else list):
                return self._typed(Adapted(name, node), old, path)
        if isinstance(node, DictNode):
            olds = old if isinstance(old, Mapping) else {}
            fallback = (
                old.default_factory()
                if isinstance(old, defaultdict) and old.default_factory
                else _example(olds.values())
            )
            children = node.children.items()
            new = {key: self.like(child, olds.get(key, fallback), join(path, key)) for key, child in children}
            return dict_like(old, new | tokens_in(olds))
        if isinstance(node, ListNode | TupleNode | NamedTupleNode):
            olds = dict(enumerate(old)) if isinstance(old, list | tuple) else {}
            fallback = _example(olds.values())
            items = [
                self.like(child, olds.get(index, fallback), join(path, key))
                for index, (key, child) in enumerate(node.children.items())
            ]
            if not isinstance(node, NamedTupleNode):
                return items if isinstance(node, ListNode) else tuple(items)
            is_same = getattr(old, "_fields", None) == tuple(node.children)
            return (type(old) if is_same else named_tuple(node.name, tuple(node.children)))(*items)
        return self.build(node, path)

    def _typed(self, node: Adapted, old: Any, path: str) -> Any:
        tag = node.adapter.removeprefix(TYPED)
        name, plain = plain_form(old) if classify(old) is TYPED_VALUE else (None, old)
        if name != node.adapter and tag in _NAMELESS:
            raise CheckpointMismatchError(
                f"{place(path)}: the checkpoint has {_NAMELESS[tag]}, and the target nothing that tells its "
                "class; put any value of that class there, or in a list as its one item"
            )
        if tag == "secret" and name != node.adapter:
            return old
        try:
            return from_plain(tag, self.like(node.state, plain, path), old)
        except ConfigError as error:
            raise CheckpointMismatchError(f"{place(path)}: {error}") from error


def _sharded_like(node: Node, old: Any, peers: Peers, was_sharded: bool) -> Iterator[tuple[Node, Any]]:
    """The arrays that are to be sharded, as those are whose place they take. Each rank reads only its part.

    If any `was_sharded`, one that takes no other's place is sharded as its peers are.
    """
    if isinstance(node, Leaf | Values) or (type(old) in PRIMITIVES and not was_sharded):
        return
    kind, state = classify(old), unwrap(node)
    if isinstance(kind, Adapter):
        if (made := kind.sharded_like(old, node, peers)) is not None:
            yield node, made
        return
    name = getattr(node, "adapter", None)
    is_new = name and kind is LEAF and any(map(is_in_shards, arrays_in(node)))
    adapter = adapter_named(name or "") if is_new else None
    if adapter and (made := adapter.sharded_like(None, node, peers)) is not None:
        yield node, made
    elif isinstance(state, Branch) and (kind in CONTAINERS or kind is LEAF):
        olds = {} if kind is LEAF else items_of(old, kind)
        for key, child in state.children.items():
            yield from _sharded_like(child, olds.get(key), peers, was_sharded)


def _example(olds: Any) -> Any:
    """Tells the classes of the items that a container has gained."""
    return next(iter(olds), None)
