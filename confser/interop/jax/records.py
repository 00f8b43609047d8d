"""Keeps the record of what the script built, for objects that each step replaces.

An object that has no record of its own takes over that of the one which stood at its path in the run.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from confser.checkpoint import AsBuilt, Matcher, Peers, Restoration, as_built, memo_of, nodes, run_notes
from confser.interop.jax.attributes import Watched


def paths_of(owner: Any, children: Mapping[str, Any], peers: Peers) -> set[str]:
    """Where it stands in the tree. Objects are visited from the root down."""
    memo = memo_of(peers)
    if paths_of not in memo:
        memo[paths_of] = defaultdict(set)
        for path, peer in peers:
            memo[paths_of][id(peer)].add(path)
    paths = set(memo[paths_of][id(owner)])
    for path in paths:
        for inner, each in _within(children, path, 0):
            memo[paths_of][id(each)].add(inner)
    return paths


def _within(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    yield path, value
    if isinstance(value, Mapping | list | tuple) and depth < nodes.MAX_DEPTH:
        keys = value if isinstance(value, Mapping) else getattr(value, "_fields", range(len(value)))
        for key, child in zip(keys, value.values() if isinstance(value, Mapping) else value, strict=True):
            if type(child) not in nodes.PRIMITIVES:
                yield from _within(child, nodes.join(path, key), depth + 1)


@dataclass(eq=False)
class Record(Restoration):
    """Of one object: `watched` has the values of which a checkpoint says how they began."""

    owner: Any
    watched: Mapping[str, Any]
    children: Mapping[str, Any]
    peers: Peers

    def __post_init__(self) -> None:
        self._run, self._values = run_notes.get(), Watched(self.owner, self.watched)
        paths = () if self._run is None else paths_of(self.owner, self.children, self.peers)
        self._keys = [(type(self.owner), path) for path in sorted(paths)]
        self._built = next((self._run[key] for key in self._keys if key in (self._run or ())), None)  # type: ignore[index]

    def notes(self) -> dict[str, Any]:
        built = as_built(self.owner, self._values, {}, False, dict, self._built)
        return (built if built.is_exact else self._built or built).notes(self._values, {})

    def note(self) -> None:
        self._built = as_built(self.owner, self._values, {}, True, dict)
        self.finish()

    def at_restore(self, matcher: Matcher) -> AsBuilt:
        """An object that nothing has met counts as newly built, unless the saved settings are taken."""
        if self._built is None or matcher.settings != "saved":
            self._built = as_built(self.owner, self._values, {}, True, dict)
        matcher.add(self)
        return self._built

    def finish(self) -> None:
        if self._run is not None:
            self._run.update(dict.fromkeys(self._keys, self._built))
