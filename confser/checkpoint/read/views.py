"""One reader's view of a tree in which the ranks that saved it had values, or names, of their own."""

from collections.abc import Collection, Iterable, Mapping
from copy import copy
from operator import itemgetter
from typing import Any, ClassVar

from confser.checkpoint.arrays.boxed import Boxed, InShards
from confser.checkpoint.arrays.boxes import Box, whole
from confser.checkpoint.arrays.ranks import Ranks
from confser.checkpoint.arrays.sources import ArraySource
from confser.checkpoint.format.header import digest
from confser.checkpoint.read.reader import Reader
from confser.checkpoint.storage.packing import pack
from confser.checkpoint.tree.adapters import Adapter, Peers, adapter_named
from confser.checkpoint.tree.building import RawBuilder, loaded, outline
from confser.checkpoint.tree.compare import compare
from confser.checkpoint.tree.describing import describe
from confser.checkpoint.tree.kinds import (
    ARRAY,
    CONTAINERS,
    FLAT,
    OBJECT,
    SOURCE,
    TreePeers,
    classify,
    items_of,
)
from confser.checkpoint.tree.nodes import (
    MAX_DEPTH,
    NOTES,
    Adapted,
    Branch,
    DictNode,
    Divided,
    Node,
    PerRank,
    Values,
    arrays_in,
    children_of,
    join,
    place,
    places,
    rank_key,
    rebuilt,
    unwrap,
    walk,
)
from confser.checkpoint.tree.selection import Selection
from confser.errors import (
    CheckpointError,
    CheckpointMismatchError,
    ConfserError,
    CorruptCheckpointError,
    Remedy,
)


class NamedParts:
    """For the adapter of an object whose parts have names, of which each rank may hold some."""

    name_lists: ClassVar[frozenset[str]] = frozenset()
    """The keys of the lists of such names. Those of all ranks are joined into one."""

    def parts(self, value: Any, peers: Peers) -> Mapping[str, Any]:
        raise NotImplementedError

    def settled(self, state: Node, differing: list[str]) -> tuple[Node, list[str]]:
        """For a reader that is none of the saving ranks. At the `differing` paths, the state has one rank's
        values. Returns the state to use, and those of the paths at which that will not do."""
        return state, differing

    def own_part(self, value: Any, joined: Node, own: "Node | None", peers: Peers) -> Node:
        """The state that is this object's: its rank's `own` if that fits, or its part of all ranks'."""
        raise NotImplementedError


def tree_for(reader: Reader, selection: Selection | None, ranks: Ranks, rank: int | None) -> Node:
    """The selected part of the tree, to be loaded. A lone process gets all names, with rank 0's values."""
    if not reader.ranks:
        return selection.select(reader.root) if selection else reader.root
    view = RankView(reader, ranks, rank)
    if view.own is not None:
        root = own_view(reader.root, view.own)
        return selection.select(root) if selection else root
    return view.of(None, selection, strict=ranks.size > 1)


def own_view(root: Node, rank: int) -> Node:
    """The tree as one of the ranks had it."""
    made: dict[Node, Node] = {}

    def change(node: Node) -> "Node | None":
        if type(node) is PerRank:
            return rebuilt(node.of(rank), change, made)
        if type(node) is Divided:
            return DictNode({key: rebuilt(node.children[key], change, made) for key in node.keys_of(rank)})
        return None

    return rebuilt(root, change, made)


class RankView:
    """`rank` says whose values to take. With `divides`, the reading ranks may each take some of the names."""

    def __init__(self, reader: Reader, ranks: Ranks, rank: int | None, *, divides: bool = False) -> None:
        self._reader, self._ranks, self._divides = reader, ranks, divides
        saved = reader.ranks
        if saved and rank is not None and rank not in range(saved):
            raise CheckpointError(f"{reader.name} has the values of ranks 0 to {saved - 1}, not of {rank!r}")
        self.own = ranks.rank if rank is None and ranks.size == saved else rank if saved else None
        """The rank of the saving run that this process stands for."""
        self.left: set[str] = set()
        """The paths of the arrays that it leaves to other ranks."""
        self.is_stage = False
        """Whether it takes a part of what no saving rank had whole. Then so do the other ranks."""
        self._is_chosen = rank is not None
        self._unsettled: list[str] = []
        self._own_arrays: set[Node] = set()
        self._made: dict[tuple[Node, bool], Node] = {}
        self._peers: Peers | None = None

    def of(self, target: Any, selection: Selection | None, *, strict: bool = True) -> Node:
        """The tree to restore the target from; with None, the tree to load."""
        root = self._reader.root
        self._peers = None if target is None else TreePeers(target)
        if self._reader.ranks or self._divides:
            root = self._visit(root, "", target, self.own is None, frozenset())
        selected = selection.select(root) if selection else root
        if self._own_arrays and selection and (edited := tuple(join(path, "") for path in selection.edited)):
            self._follow_edits(root, selected, edited)
        if self._unsettled and strict and not self._is_chosen:
            self._require_settled(root, selected, selection)
        return selected

    def require_unmixed(self, reads: Iterable[tuple[str, ArraySource, Collection[Box]]]) -> None:
        """Arrays that differed between the ranks must not each give a part of one sharded array."""
        mixed = [
            path
            for path, source, boxes in (reads if self._own_arrays else ())
            if source in self._own_arrays and set(boxes) != _boxes_of(source, self._ranks.rank)
        ]
        if mixed:
            raise self._unsettled_error(list(dict.fromkeys(mixed)))

    def _follow_edits(self, root: Node, selected: Node, edited: tuple[str, ...]) -> None:
        """Where an edit has used up a rank's own array, any that it has made may come from that."""
        before, after = (
            {node for path, node in walk(tree, slices=False) if path.startswith(edited)}
            for tree in (root, selected)
        )
        if any(getattr(each, "shape", ()) for each in (before - after) & self._own_arrays):
            self._own_arrays |= after - before

    def _require_settled(self, root: Node, selected: Node, selection: Selection | None) -> None:
        # The selection may have migrated them to other paths.
        before, after = dict(walk(root, slices=False)), dict(walk(selected, slices=False))
        kept = set(after.values())
        # Weights that an edit has made may come from any of their module's.
        is_remade = not set(arrays_in(selected)) <= set(before.values())
        edited = tuple(join(path, "") for path in selection.edited) if selection and is_remade else ()
        if own := [
            path
            for path in self._unsettled
            if path in before
            and NOTES not in path.split("/")
            and (
                path in after
                or before[path] in kept
                or (selection and selection.matches(path))
                or (isinstance(before[path], ArraySource) and path.startswith(edited))
            )
        ]:
            raise self._unsettled_error(own)

    def _unsettled_error(self, paths: list[str]) -> Exception:
        return CheckpointMismatchError(
            f"{self._reader.name} was saved by {self._reader.ranks} ranks, but is read by "
            f"{self._ranks.size} in another layout, and each had its own {places(paths)}",
            remedy=Remedy("rank", "pass rank=0 to take that rank's, or leave them out with only=", 0),
        )

    def _visit(self, node: Node, path: str, target: Any, joins: bool, lists: frozenset[str]) -> Node:
        """With `joins`, it gives the names of all ranks. `lists` are the `name_lists` of the object."""
        if not isinstance(node, Branch | Adapted):
            return node
        if (made := self._made.get((node, joins))) is None:
            if isinstance(node, PerRank):
                made = self._per_rank(node, path, target, joins, lists)
            elif isinstance(node, Adapted):
                made = self._adapted(node, path, target, joins, lists)
            else:
                made = self._branch(node, path, target, joins, lists)
            self._made[node, joins] = made
        return made

    def _per_rank(self, node: PerRank, path: str, target: Any, joins: bool, lists: frozenset[str]) -> Node:
        if not joins and self._ranks.size == self._reader.ranks and rank_key(self.own or 0) in node.children:
            own = node.of(self.own or 0)
            if not self._is_chosen and (adapter := _with_other_work(own, target)):
                states = [unwrap(own_view(node.of(rank), rank)) for rank in node.holders()]
                return Adapted(adapter.name, self._ask(adapter, states, path))
            if not self._is_chosen and isinstance(unwrap(own), ArraySource):
                self._own_arrays.add(unwrap(own))
            return self._visit(own, path, target, joins, lists)
        is_list = all(isinstance(each, Values) for each in node.children.values())
        if joins and is_list and not lists.isdisjoint(path.split("/")[-3:]):
            names = (name for each in dict.fromkeys(node.children.values()) for name in _items(each))
            return Values(tuple(dict.fromkeys(names)))
        return self._regrouped({rank: own_view(node.of(rank), rank) for rank in node.holders()}, path)

    def _adapted(self, node: Adapted, path: str, target: Any, joins: bool, lists: frozenset[str]) -> Node:
        inside = {type(each) for _, each in walk(node, slices=False)}
        may_divide = self._peers is not None and (
            (self._ranks.size > 1 and (self._divides or Divided in inside)) or self._is_chosen
        )
        # Asking its adapter imports the library, which a lone process that only loads can do without.
        is_lone_load = self._peers is None and self._ranks.size == 1
        if not (Divided in inside or self._divides or (PerRank in inside and not is_lone_load)):
            return Adapted(node.adapter, self._visit(node.state, path, None, joins, lists))
        adapter = adapter_named(node.adapter)
        if PerRank in inside and self._regroups(adapter):
            return self._regrouped({rank: own_view(node, rank) for rank in range(self._reader.ranks)}, path)
        if (
            not isinstance(ours := classify(target), NamedParts)
            or getattr(ours, "name", None) != node.adapter
        ):
            ours, may_divide = None, False
        named = ours or adapter
        if not isinstance(named, NamedParts):
            return Adapted(node.adapter, self._visit(node.state, path, None, joins, lists))
        own = None if joins else self._visit(node.state, path, None, False, named.name_lists)
        if own is not None and not (may_divide and Divided in inside):
            if not (may_divide and self._divides):
                return Adapted(node.adapter, own)
            joined, unsettled = own, []
        else:
            joined, unsettled = self._joined(node.state, path, named)
        state = joined
        if may_divide:
            assert self._peers is not None
            state = named.own_part(target, joined, own, self._peers)
            if state is not joined:
                self._leave(node.state, _array_paths(joined, path) - _array_paths(state, path))
        if state is not own:
            self._unsettled += unsettled
        return Adapted(node.adapter, state)

    def _joined(self, state: Node, path: str, adapter: NamedParts) -> tuple[Node, list[str]]:
        """And the paths at which it had to pick one rank's value, though that matters."""
        outer, self._unsettled = self._unsettled, []
        joined = self._visit(state, path, None, True, adapter.name_lists)
        found, self._unsettled = self._unsettled, outer
        if found:
            prefix = join(path, "")
            joined, found = adapter.settled(joined, [each.removeprefix(prefix) for each in found])
            found = [each if each == path else prefix + each for each in found]
        return joined, found

    def _branch(self, node: Branch, path: str, target: Any, joins: bool, lists: frozenset[str]) -> Node:
        kind = classify(target)
        ours = items_of(target, kind) if kind in CONTAINERS else {}
        made, keys = copy(node), list(node.children)
        if isinstance(node, Divided):
            made = DictNode({})
            has_arrays = bool(arrays_in(node))
            if not joins or not (lists or has_arrays):
                keys = node.keys_of(self.own or 0)
                self._unsettled += [path] if joins and min(map(len, node.groups)) < len(node.children) else []
            if has_arrays and ours and (self._ranks.size > 1 or self._is_chosen):
                wanted = [key for key in node.children if key in ours]
                # What the run added to a dict, such as a history, comes back with the rest of its own.
                keys = wanted if joins or not set(wanted) <= set(keys) or self._divides else keys
        elif isinstance(node, DictNode) and self._divides and path and _are_arrays(node, ours):
            keys = [key for key in keys if key in ours]
        if self._peers is not None and not lists and len(keys) < len(node.children):
            for key in node.children.keys() - set(keys):
                self._leave(node, _array_paths(node.children[key], join(path, key)))
        made.children = {
            key: self._visit(node.children[key], join(path, key), ours.get(key), joins, lists) for key in keys
        }
        return made

    def _leave(self, node: Node, paths: set[str]) -> None:
        self.left |= paths
        is_asked_for = self._is_chosen and self._ranks.size == self._reader.ranks
        self.is_stage = self.is_stage or (bool(paths) and not is_asked_for and _has_stages(node))

    def _regroups(self, adapter: Adapter | None) -> bool:
        if adapter is None or self._peers is None or self._ranks.size == self._reader.ranks:
            return False
        # A lone process that asks for one rank's values gets that rank's very generators.
        is_wanted = adapter.divides_work or self._ranks.size > 1 or not self._is_chosen
        return is_wanted and type(adapter).regroup is not Adapter.regroup

    def _regrouped(self, nodes: dict[int, Node], path: str) -> Node:
        """One node for those that the ranks had."""
        first = nodes.get(self.own or 0) or next(iter(nodes.values()))
        alike = [each for each in nodes.values() if _is_alike(first, each)]
        if len(alike) == len(nodes) and isinstance(first, Adapted):
            states = {rank: each.state for rank, each in nodes.items()}  # type: ignore[union-attr]
            if self._peers is not None and self._regroups(adapter := adapter_named(first.adapter)):
                assert adapter
                return Adapted(first.adapter, self._ask(adapter, list(states.values()), path))
            before = len(self._unsettled)
            state = self._regrouped(states, path)
            self._unsettled[before:] = [path] if self._unsettled[before:] else []
            return Adapted(first.adapter, state)
        if len(alike) == len(nodes) and isinstance(first, Branch):
            made = copy(first)
            made.children = {
                key: self._regrouped(
                    {rank: children_of(each)[key] for rank, each in nodes.items()}, join(path, key)
                )
                for key in first.children
            }
            return made
        if any(each is not first and any(compare(first, each)) for each in nodes.values()):
            self._unsettled.append(path)
        return first

    def _ask(self, adapter: Adapter, states: list[Node], path: str) -> Node:
        plain = [
            RawBuilder(loaded(each)).build(each, path) if arrays_in(each) else outline(each)
            for each in states
        ]
        try:
            return describe(adapter.regroup(plain, self._ranks.rank, self._ranks.size))
        except CorruptCheckpointError:
            raise
        except ConfserError as error:
            raise error.as_a(CheckpointMismatchError, f"{self._reader.name}: {place(path)}") from error


def _with_other_work(own: Node, target: Any) -> Adapter | None:
    """The target's adapter, if it cannot go on from its own rank's state alone."""
    adapter = classify(target)
    if isinstance(own, Adapted) and isinstance(adapter, Adapter) and adapter.name == own.adapter:
        return (
            adapter if adapter.divides_work and adapter.takes_other_work(target, outline(own.state)) else None
        )
    return None


def _boxes_of(saved: ArraySource, rank: int) -> set[Box]:
    """Those that a rank held of an array of which it had its own copy."""
    if not (isinstance(saved, Boxed) and isinstance(saved.pieces, InShards)):
        return {whole(saved.shape)}
    return {
        box for box, writer in zip(saved.boxes, saved.pieces.division.ranks, strict=True) if writer == rank
    }


def _is_alike(a: Node, b: Node) -> bool:
    if isinstance(a, Branch):
        return type(a) is type(b) and a.children.keys() == children_of(b).keys()
    return isinstance(a, Adapted) and isinstance(b, Adapted) and a.adapter == b.adapter


def _has_stages(node: Node) -> bool:
    if not isinstance(node, Divided):
        return False
    with_arrays = {at for at, child in enumerate(node.children.values()) if arrays_in(child)}
    return not any(map(with_arrays.issubset, node.groups))


def _items(node: Node) -> tuple[Any, ...]:
    return node.items if isinstance(node, Values) else ()


def _are_arrays(node: DictNode, ours: Mapping[Any, Any]) -> bool:
    """Whether the target lacks only arrays, as one stage's state dict does of a whole model's."""
    lacking = [child for key, child in node.children.items() if key not in ours]
    return bool(ours and lacking) and all(isinstance(child, ArraySource) for child in lacking)


def _array_paths(node: Node, path: str) -> set[str]:
    found = (at for at, each in walk(node, path, slices=False) if isinstance(each, ArraySource))
    return {at.partition("/@rank")[0] for at in found}


def names_in(target: Any) -> bytes:
    """A digest of the paths of its arrays and objects. Ranks for which it differs each take only some."""
    peers = TreePeers(target)

    def names(value: Any, depth: int) -> Any:
        if isinstance(kind := classify(value), NamedParts):
            return sorted(kind.parts(value, peers))
        if kind in CONTAINERS and depth < MAX_DEPTH:
            found = ((str(key), names(child, depth + 1)) for key, child in items_of(value, kind).items())
            return sorted((pair for pair in found if pair[1]), key=itemgetter(0))
        return isinstance(kind, Adapter) or kind in (ARRAY, SOURCE, OBJECT, FLAT)

    return digest([pack(names(target, 0))])
