"""A tree of configs, arrays and stateful objects, to one HDF5 file and back; and a folder of such files."""

from confser.checkpoint.adapters import Adapter, register_adapter
from confser.checkpoint.background import BackgroundSaver
from confser.checkpoint.compare import Difference, differences
from confser.checkpoint.flat import FlatViews
from confser.checkpoint.header import DamageError
from confser.checkpoint.index import ArrayInfo, CheckpointIndex, read_index, verify
from confser.checkpoint.loading import load
from confser.checkpoint.nodes import walk_arrays
from confser.checkpoint.preemption import Preemption
from confser.checkpoint.protocol import Blueprint, Stateful, Varying
from confser.checkpoint.ranks import Alone, Ranks
from confser.checkpoint.restoring import restore
from confser.checkpoint.retention import Best, Every, Latest, Retention
from confser.checkpoint.rewriting import consolidate
from confser.checkpoint.saving import save
from confser.checkpoint.store import Checkpoints

__all__ = [
    "Adapter",
    "Alone",
    "ArrayInfo",
    "BackgroundSaver",
    "Best",
    "Blueprint",
    "CheckpointIndex",
    "Checkpoints",
    "DamageError",
    "Difference",
    "Every",
    "FlatViews",
    "Latest",
    "Preemption",
    "Ranks",
    "Retention",
    "Stateful",
    "Varying",
    "consolidate",
    "differences",
    "load",
    "read_index",
    "register_adapter",
    "restore",
    "save",
    "verify",
    "walk_arrays",
]
