"""Reads a manifest of format 1 as one of format 2. Their trees, headers and blocks are alike."""

from itertools import accumulate
from typing import Any

from confser.checkpoint.format.manifest import IN_BOXES, pack_rows
from confser.checkpoint.storage.packing import pack
from confser.dtypes import dtype_named


def converted(content: dict[str, Any], block_count: int) -> dict[str, Any]:
    """Blocks after the file's own consist of runs of the shards' bytes. Each run becomes a box."""
    shards, blocks, varying = content.get("shards", ((), (), [False] * len(content["arrays"])))
    specs: dict[Any, int] = {}
    rows: list[tuple[int, ...]] = []
    boxes: list[Any] = []

    def spec(dtype: str, shape: Any, strides: Any = None, is_varying: bool = False) -> int:
        return specs.setdefault((dtype, shape, strides, None, "cpu", is_varying), len(specs))

    for (block, offset, dtype, shape, strides), is_varying in zip(content["arrays"], varying, strict=True):
        number = spec(dtype, shape, strides, is_varying)
        if block < block_count or 0 in shape:
            rows.append((number, 0, block, offset))
        elif len(runs := blocks[block - block_count]) == 1:
            rank, inner, start, _ = runs[0]
            rows.append((number, rank + 1, inner, start + offset))
        else:
            lengths = [size // dtype_named(dtype).itemsize for *_, size in runs]
            pieces = [
                (spec(dtype, (length,)), rank + 1, inner, start)
                for length, (rank, inner, start, _) in zip(lengths, runs, strict=True)
            ]
            rows.append((number, IN_BOXES, 0, len(boxes)))
            boxes.append(([(start,) for start in accumulate(lengths, initial=0)][:-1], pack_rows(pieces)))
    arrays = {"specs": pack(list(specs)), "arrays": pack_rows(rows), "boxes": pack(boxes), "paths": b""}
    return content | arrays | {"shards": shards, "tree": pack(content["tree"])}
