"""What planning a save costs on 1,024 ranks with 10,000 tensors. One process plays rank 0."""

import time
import tracemalloc

import numpy as np

from confser.checkpoint import Alone, Box, Boxed, in_host, nodes, pack, unpack
from confser.checkpoint.format.layout import lay_out
from confser.checkpoint.format.manifest import Manifest
from confser.checkpoint.write.merging import Merger
from confser.checkpoint.write.outlines import Contents, Outline

RANKS, TENSORS, SHAPES = 1024, 10_000, 20


def tree_of(part, parts, repeated, names):
    """Each tensor has a row for each part, so that the values take no memory to speak of."""
    tensors = {}
    for number in names:
        shape = (1, 1 + number % SHAPES)
        piece = Box((part, 0), shape), in_host(np.full(shape, number, np.float32))
        array = tensors[f"layers.{number // 10}.part{number % 10}.weight"] = Boxed(
            np.dtype(np.float32), (parts, shape[1]), [piece], Alone()
        )
        array.repeated = repeated
    return nodes.DictNode({"model": nodes.DictNode(tensors), "step": nodes.Leaf(1)})


def reports(ranks, tensors, parts, stages):
    """The ranks of a stage differ only in where their boxes start."""
    skeletons, contents, outlines = {}, [], []
    for stage in range(stages):
        start = time.process_time()
        names = range(stage * tensors // stages, (stage + 1) * tensors // stages)
        outlines.append(outline := Outline(tree_of(0, parts, parts < ranks, names), frozenset()))
        own, seconds = outline.contents(), time.process_time() - start
        skeletons[outline.skeleton] = list(range(len(contents), len(contents) + ranks // stages))
        for rank in range(ranks // stages):
            boxes = [[((rank % parts, 0), box.shape) for box in held] for held in own.boxes]
            contents.append(pack(tuple(own._replace(boxes=boxes))))
    return skeletons, contents, outlines[0], seconds


def plan(skeletons, contents, outline):
    """Rank 0's work. Returns its longest answer, and the main file's manifest."""
    merger = Merger(skeletons, [Contents(*unpack(each)) for each in contents])
    answer = max(len(pack(tuple(each))) for each in merger.orders())
    shards = [object() for _ in contents]
    root = merger.tree(outline.nodes, [{} for _ in contents], shards)
    return answer, lay_out(root, {}, dict.fromkeys(shards, bytes(16))).manifest


def main():
    print("| Layout | On each rank | On rank 0 | Its memory | A report | An answer | Index | Reading it |")
    for name, parts, stages in (
        ("FSDP", RANKS, 1),
        ("HSDP, 128 copies", 8, 1),
        ("8 stages, each FSDP", 128, 8),
    ):
        *given, own = reports(RANKS, TENSORS, parts, stages)
        start = time.process_time()
        answer, manifest = plan(*given)
        middle = time.process_time()
        Manifest(unpack(manifest)).decode([None] * (RANKS + 1))
        end = time.process_time()
        tracemalloc.start()
        plan(*given)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        times = f"{own:.2f} s | {middle - start:.2f} s | {peak / 1e6:.0f} MB"
        sizes = f"{len(given[1][-1]) / 1e3:.1f} kB | {answer / 1e3:.1f} kB | {len(manifest) / 1e6:.1f} MB"
        print(f"| {name} | {times} | {sizes} | {end - middle:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
