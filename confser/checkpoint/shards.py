"""Where the shards of a checkpoint lie, and what its main file says of them. See docs/format.md."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from confser.checkpoint.header import DIGEST_BYTES

FOLDER_SUFFIX = ".shards"
# A shard, one that has not got its name yet, or the temporary file that a killed writer left.
_OURS = re.compile(r"rank-[0-9]+-([0-9a-f]{32}|new)\.h5|\.confser-[0-9a-f]{16}\.tmp")


class Run(NamedTuple):
    """Bytes of a block of one rank's shard."""

    rank: int
    block: int
    offset: int
    size: int


class Shards(NamedTuple):
    digests: tuple[bytes, ...]
    """Of each rank's shard: the digest that ends its header, and so covers all of it."""
    blocks: tuple[tuple[Run, ...], ...]
    """The blocks that are numbered after the main file's own, each as the runs that make it up."""
    varying: tuple[bool, ...]
    """For each array, whether it was `Varying`, which decides where it would lie in a single file."""

    @property
    def sizes(self) -> list[int]:
        return [sum(run.size for run in runs) for runs in self.blocks]


def decode_shards(digests: Any, blocks: Any, varying: Any) -> Shards:
    shards = Shards(digests, tuple(tuple(Run(*run) for run in runs) for runs in blocks), tuple(varying))
    runs = [run for runs in shards.blocks for run in runs]
    if not (
        all(type(digest) is bytes and len(digest) == DIGEST_BYTES for digest in digests)
        and all(type(number) is int and number >= 0 for run in runs for number in run)
        and all(run.rank < len(digests) for run in runs)
    ):
        raise ValueError("its list of shards is malformed")
    # So that a small file cannot stand for more bytes than its shards have.
    runs.sort()
    for run, following in pairwise(runs):
        if run[:2] == following[:2] and run.offset + run.size > following.offset:
            raise ValueError("it uses the same bytes of a shard twice")
    return shards


def shard_folder(main: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(main) + FOLDER_SUFFIX)


def shard_path(main: str | os.PathLike[str], rank: int, digest: bytes | None) -> Path:
    return shard_folder(main) / f"rank-{rank}-{digest.hex() if digest else 'new'}.h5"


def clear_shards(main: str | os.PathLike[str], keep: Collection[Path] = ()) -> None:
    """Delete the shards beside `main` apart from those to `keep`. What stays is cleared by a later save."""
    folder = shard_folder(main)
    with suppress(OSError):
        for path in folder.iterdir():
            if _OURS.fullmatch(path.name) and path not in keep:
                path.unlink()
        folder.rmdir()
