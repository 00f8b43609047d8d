"""A tree of configs, arrays and stateful objects, to one HDF5 file and back; and a folder of such files.

Other packages import from here alone. `__all__` is what users get as `confser.NAME`; `open` is left out of it
so that `import *` does not hide the built-in.
"""

from confser.checkpoint.arrays.boxed import Boxed as Boxed
from confser.checkpoint.arrays.boxes import Box
from confser.checkpoint.arrays.copying import Transfer as Transfer
from confser.checkpoint.arrays.copying import in_c_order as in_c_order
from confser.checkpoint.arrays.copying import load_arrays as load_arrays
from confser.checkpoint.arrays.copying import read_bytes as read_bytes
from confser.checkpoint.arrays.flat import FlatViews
from confser.checkpoint.arrays.flat import Order as Order
from confser.checkpoint.arrays.flat import SliceTable as SliceTable
from confser.checkpoint.arrays.flat import Views as Views
from confser.checkpoint.arrays.mailbox import Board as Board
from confser.checkpoint.arrays.mailbox import Mailbox as Mailbox
from confser.checkpoint.arrays.memory import HOST as HOST
from confser.checkpoint.arrays.memory import Bytes as Bytes
from confser.checkpoint.arrays.memory import Column as Column
from confser.checkpoint.arrays.memory import Space as Space
from confser.checkpoint.arrays.ranks import Alone, Ranks
from confser.checkpoint.arrays.ranks import register_ranks as register_ranks
from confser.checkpoint.arrays.sharded import Ranges as Ranges
from confser.checkpoint.arrays.sharded import ShardedViews as ShardedViews
from confser.checkpoint.arrays.slicing import StoredArray
from confser.checkpoint.arrays.sources import ArraySink, ArraySource
from confser.checkpoint.arrays.strided import Strided as Strided
from confser.checkpoint.arrays.strided import in_host as in_host
from confser.checkpoint.edit.editor import Editing as Editing
from confser.checkpoint.edit.editor import Weights
from confser.checkpoint.edit.hints import suggested_edit as suggested_edit
from confser.checkpoint.edit.migrating import Migrator as Migrator
from confser.checkpoint.edit.migrating import module_versions as module_versions
from confser.checkpoint.edit.models import Found as Found
from confser.checkpoint.edit.models import NewAdapter
from confser.checkpoint.edit.models import SavedModel as SavedModel
from confser.checkpoint.edit.objects import require_no_loose_state as require_no_loose_state
from confser.checkpoint.edit.objects import with_objects_upgraded as with_objects_upgraded
from confser.checkpoint.edit.origins import Origin as Origin
from confser.checkpoint.edit.origins import Parts as Parts
from confser.checkpoint.edit.origins import Role as Role
from confser.checkpoint.edit.origins import Saved as Saved
from confser.checkpoint.edit.places import Place as Place
from confser.checkpoint.edit.places import Weight as Weight
from confser.checkpoint.edit.places import common_length as common_length
from confser.checkpoint.edit.places import is_within as is_within
from confser.checkpoint.edit.places import parts_of as parts_of
from confser.checkpoint.edit.versions import UNTAGGED as UNTAGGED
from confser.checkpoint.edit.versions import Versioned as Versioned
from confser.checkpoint.edit.versions import class_to_build as class_to_build
from confser.checkpoint.edit.versions import config_of as config_of
from confser.checkpoint.edit.versions import record_of as record_of
from confser.checkpoint.edit.versions import versioned, weights_migration
from confser.checkpoint.edit.versions import versioned_classes as versioned_classes
from confser.checkpoint.folder.checkpoints import Checkpoints
from confser.checkpoint.folder.lineage import Lineage as Lineage
from confser.checkpoint.folder.opening import open as open
from confser.checkpoint.folder.preemption import Preemption
from confser.checkpoint.folder.retention import Best, Every, Latest, Retention
from confser.checkpoint.folder.retention import IsSound as IsSound
from confser.checkpoint.folder.retention import SavedStep as SavedStep
from confser.checkpoint.format.header import DamageError, EditedError
from confser.checkpoint.format.header import ForeignFileError as ForeignFileError
from confser.checkpoint.format.header import digest as digest
from confser.checkpoint.format.manifest import SHARDS_SUFFIX as SHARDS_SUFFIX
from confser.checkpoint.read.actions import Action as Action
from confser.checkpoint.read.actions import Adapt as Adapt
from confser.checkpoint.read.actions import Fill as Fill
from confser.checkpoint.read.actions import Restoration as Restoration
from confser.checkpoint.read.index import ArrayInfo, CheckpointIndex, read_index, verify
from confser.checkpoint.read.loading import load
from confser.checkpoint.read.loading import load_sharded as load_sharded
from confser.checkpoint.read.matching import Matcher as Matcher
from confser.checkpoint.read.matching import PlanningAdapter as PlanningAdapter
from confser.checkpoint.read.parts import CheckpointFile
from confser.checkpoint.read.restoring import restore
from confser.checkpoint.read.settings import ABSENT as ABSENT
from confser.checkpoint.read.settings import AsBuilt as AsBuilt
from confser.checkpoint.read.settings import Judge as Judge
from confser.checkpoint.read.settings import Verdict as Verdict
from confser.checkpoint.read.settings import arguments_of as arguments_of
from confser.checkpoint.read.settings import as_built as as_built
from confser.checkpoint.read.settings import helpers_of as helpers_of
from confser.checkpoint.read.settings import is_of_the_machine as is_of_the_machine
from confser.checkpoint.read.settings import mark as mark
from confser.checkpoint.read.settings import marks_of as marks_of
from confser.checkpoint.read.settings import same as same
from confser.checkpoint.read.snapshots import LoadStateDict as LoadStateDict
from confser.checkpoint.read.snapshots import Snapshot as Snapshot
from confser.checkpoint.read.state_dicts import AnyStateDictAdapter
from confser.checkpoint.read.views import NamedParts as NamedParts
from confser.checkpoint.storage.locating import File as File
from confser.checkpoint.storage.locating import is_folder as is_folder
from confser.checkpoint.storage.locating import replacing as replacing
from confser.checkpoint.storage.packing import pack as pack
from confser.checkpoint.storage.packing import unpack as unpack
from confser.checkpoint.tree import generators as generators
from confser.checkpoint.tree import nodes as nodes
from confser.checkpoint.tree.adapters import Adapter, register_adapter
from confser.checkpoint.tree.adapters import Peers as Peers
from confser.checkpoint.tree.adapters import adapter_for as adapter_for
from confser.checkpoint.tree.adapters import memo_of as memo_of
from confser.checkpoint.tree.adapters import noting_in as noting_in
from confser.checkpoint.tree.adapters import run_notes as run_notes
from confser.checkpoint.tree.building import BLUEPRINT_KEY as BLUEPRINT_KEY
from confser.checkpoint.tree.building import outline as outline
from confser.checkpoint.tree.compare import Difference, differences
from confser.checkpoint.tree.compare import compare as compare
from confser.checkpoint.tree.describing import describe as describe
from confser.checkpoint.tree.describing import note_as_built as note_as_built
from confser.checkpoint.tree.describing import walk_arrays
from confser.checkpoint.tree.kinds import has_own_state as has_own_state
from confser.checkpoint.tree.nodes import join as join
from confser.checkpoint.tree.protocol import Blueprint, Stateful, Varying
from confser.checkpoint.tree.protocol import State as State
from confser.checkpoint.tree.protocol import StateUpgrade as StateUpgrade
from confser.checkpoint.write.background import BackgroundSaver
from confser.checkpoint.write.configs import write_config
from confser.checkpoint.write.rewriting import consolidate
from confser.checkpoint.write.rewriting import due_weights_migrations as due_weights_migrations
from confser.checkpoint.write.rewriting import migrate as migrate
from confser.checkpoint.write.saving import save
from confser.dtypes import dtype_name as dtype_name
from confser.dtypes import dtype_named as dtype_named
from confser.remote import Url

register_adapter(AnyStateDictAdapter())
register_adapter(NewAdapter())

__all__ = [
    "Adapter",
    "Alone",
    "ArrayInfo",
    "ArraySink",
    "ArraySource",
    "BackgroundSaver",
    "Best",
    "Blueprint",
    "Box",
    "CheckpointFile",
    "CheckpointIndex",
    "Checkpoints",
    "DamageError",
    "Difference",
    "EditedError",
    "Every",
    "FlatViews",
    "Latest",
    "Preemption",
    "Ranks",
    "Retention",
    "Stateful",
    "StoredArray",
    "Url",
    "Varying",
    "Weights",
    "consolidate",
    "differences",
    "load",
    "read_index",
    "register_adapter",
    "restore",
    "save",
    "verify",
    "versioned",
    "walk_arrays",
    "weights_migration",
    "write_config",
]
