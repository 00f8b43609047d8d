"""How the owner of a location has the last word on a save."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

from confser.checkpoint.arrays.memory import Space
from confser.checkpoint.format.layout import lay_out
from confser.checkpoint.storage.locating import Location
from confser.checkpoint.tree.nodes import Node
from confser.checkpoint.write.incremental import InPacks
from confser.checkpoint.write.writing import write_file

_NONE: Mapping[Space, bytes] = {}


class Admission(NamedTuple):
    metrics: Mapping[str, float]
    modes: Mapping[str, str]
    replace: bool = True
    """If not, and another writer takes the name meanwhile, its file stays and `Admit` is asked again."""
    into_packs: Callable[[Node, Mapping[Space, bytes]], InPacks] | None = None
    """Takes the tree and the files that it names so far. Gives the one to write, with its arrays in packs."""
    announce: Callable[[bytes], object] = lambda identity: None
    """Is told the file's identity before the commit, which may take effect although it seems to fail."""


Admit = Callable[[Node], Admission | None]
"""Sees the whole tree just before it is written. Gives None to write nothing, or raises to refuse."""
Guard = Callable[[], AbstractContextManager[Admit]]
"""The process that commits a save is within it from before the first byte is written until it is durable."""


def write_if_admitted(
    location: Location,
    admit: Admit,
    root: Node,
    shards: Mapping[Space, bytes] = _NONE,
    packs: Mapping[Space, bytes] = _NONE,
) -> bool:
    def write(admission: Admission | None) -> bool:
        if admission:
            tree, more = root, _NONE
            if admission.into_packs:
                tree, more = admission.into_packs(root, {**shards, **packs})
            content = lay_out(tree, admission.metrics, shards, admission.modes, {**packs, **more})

            def naming(identity: bytes) -> str:
                admission.announce(identity)
                return location.name

            write_file(location, content, naming, admission.replace)
        return admission is not None

    try:
        return write(admit(root))
    except FileExistsError:
        return write(admit(root))
