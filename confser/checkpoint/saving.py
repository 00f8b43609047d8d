"""Saves a tree."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from confser.checkpoint.layout import lay_out
from confser.checkpoint.ranks import Ranks
from confser.checkpoint.reader import File
from confser.checkpoint.shard_saving import describe_for, save_together
from confser.checkpoint.writing import write


def save(
    file: File, tree: Any, *, metrics: Mapping[str, float] | None = None, ranks: Ranks | None = None
) -> None:
    """Save a tree of arrays, plain data, configs and stateful objects to a path or a binary file object.

    A path is replaced atomically and durably: whatever happens, it holds the whole old or the whole new file.
    `ranks` all make this call, and save one checkpoint between them. By default they are those that the
    tree is spread over, if it has sharded state or values that are private to a rank.
    """
    root, ranks = describe_for(file, tree, ranks)
    if ranks is None:
        write(file, lay_out(root, metrics))
    else:
        save_together(Path(file), root, metrics, ranks)  # type: ignore[arg-type]
