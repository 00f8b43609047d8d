"""Plans how a saved state dict reaches a module."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import increment_version
from torch.nn.parameter import is_lazy

from confser.checkpoint import ArraySource, Fill, Matcher, Restoration, Snapshot, Strided, nodes
from confser.errors import CheckpointMismatchError, Remedy
from confser.interop.torch import internals
from confser.interop.torch.ranks.dtensors import is_dtensor, local_of
from confser.interop.torch.state.attributes_restoring import Assignments
from confser.interop.torch.state.hooks import LoadingOnUse
from confser.interop.torch.state.module_notes import under
from confser.interop.torch.state.module_table import ModuleTable
from confser.interop.torch.state.tensors import as_sink, fits, numpy_dtype, with_memory

Saved = Mapping[str, nodes.Node]


def plan_tensors(
    table: ModuleTable,
    saved: Saved,
    versions: dict[str, int] | None,
    path: str,
    assignments: Assignments,
    *,
    is_whole: bool = True,
    added: Collection[str] = (),
) -> None:
    """The target keeps its own values under the paths that were `added`."""
    matcher, prefix = assignments.matcher, f"{path}/" if path else ""
    kept = {name: each for name, each in table.state_dict().items() if name not in saved} if added else {}
    kept = {name: kept[name] for name in under(kept, added)}
    for name, value in kept.items():
        matcher.keep(value, prefix + name)
    _plan_ties(table, saved, prefix, matcher)
    vacant = {
        name: node for name, node in saved.items() if name not in table.tensors and _is_vacant(table, name)
    }
    if vacant:
        matcher.add(_SetBuffers(table, matcher.build(nodes.DictNode(vacant), None, path)))
    if table.is_ordinary and versions in (None, table.versions()):
        _plan_copies(table, saved, vacant, kept, prefix, assignments, is_whole)
        return
    if not is_whole:
        for name in [name for name in table.state_dict() if name not in saved]:
            matcher.require_unselected(prefix + name)
    real = {}
    for name, node in saved.items():
        ours = table.tensors.get(name)
        if ours is not None and ours.is_meta:
            ours = with_memory(ours, node, matcher)
        is_array = isinstance(node, ArraySource)
        if is_array and ours is not None and not is_lazy(ours) and node.dtype != numpy_dtype(ours.dtype):  # type: ignore[union-attr]
            matcher.problem(prefix + name, f"the checkpoint has {node.dtype}, the target {ours.dtype}")  # type: ignore[union-attr]
        elif not is_array or is_dtensor(ours) or name.endswith("_extra_state") or _has_left_a_gpu(ours, node):
            real[name] = node
    own = table.state_dict() if real else {}
    values = matcher.build(nodes.DictNode(real), own, path) | kept
    matcher.add(
        _LoadWithHooks(
            table,
            saved,
            values,
            versions,
            path,
            matcher.plan.source_name,
            is_whole,
            LoadingOnUse(matcher.plan.fills),
        )
    )


def _has_left_a_gpu(ours: Any, saved: Any) -> bool:
    """A stand-in is on the CPU, which a hook that keeps it would not expect of a GPU's tensor."""
    return bool(saved.device != "cpu") and not fits(ours, saved)


def _plan_copies(
    table: ModuleTable,
    saved: Saved,
    vacant: Saved,
    kept: Collection[str],
    prefix: str,
    assignments: Assignments,
    is_whole: bool,
) -> None:
    """What `load_state_dict` would do, without its cost for each submodule."""
    matcher, filled = assignments.matcher, []
    for name, tensor in table.tensors.items():
        if (node := saved.get(name)) is None:
            if is_whole and name not in kept:
                matcher.problem(prefix + name, "missing from the checkpoint")
            elif not is_whole:
                matcher.require_unselected(prefix + name)
        elif type(tensor) in (nn.Parameter, torch.Tensor) and not (tensor.is_meta or tensor.is_sparse):
            matcher.fill(node, sink := as_sink(tensor), prefix + name)
            assignments.taken.append((node, sink))
            filled.append(tensor)
        else:
            matcher.match_nested(node, tensor, prefix + name)
    for name in [name for name in saved if name not in table.tensors and name not in vacant]:
        matcher.problem(prefix + name, "missing from the target")
    matcher.add(NoteChange(filled))


@dataclass(eq=False)
class NoteChange(Restoration):
    """Lets autograd refuse a backward pass through the values that were there before."""

    tensors: list[torch.Tensor]

    def finish(self) -> None:
        increment_version(self.tensors)


def _is_vacant(table: ModuleTable, name: str) -> bool:
    """Whether it is a buffer that is None until the run sets it. In torch's own layers, None is a setting."""
    path, _, key = name.rpartition(".")
    module = table.modules.get(path)
    if module is None or not internals.is_ordinary(module):
        return False
    is_torchs = type(module) is not nn.Module and type(module).__module__.startswith("torch.nn.")
    return key in internals.members(module).buffers and name not in table.transient and not is_torchs


@dataclass(eq=False)
class _SetBuffers(Restoration):
    table: ModuleTable
    values: dict[str, Any]

    def begin(self) -> Iterator[Fill]:
        self._set(self.values)
        return iter(())

    def undo(self) -> None:
        self._set(dict.fromkeys(self.values))

    def _set(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            path, _, key = name.rpartition(".")
            internals.members(self.table.modules[path]).buffers[key] = value


def _plan_ties(table: ModuleTable, saved: Saved, prefix: str, matcher: Matcher) -> None:
    firsts = matcher.peers.memo.setdefault(_plan_ties, {})
    for name, parameter in table.parameters.items():
        node = saved.get(name)
        if isinstance(node, ArraySource) and node.nbytes:
            first, first_name = firsts.setdefault(
                (node.space, node.address, node.shape) if type(node) is Strided else node,
                (parameter, prefix + name),
            )
            if first is not parameter and not _share_memory(first, parameter) and matcher.settings != "new":
                matcher.problem(
                    prefix + name,
                    f"it was tied to {first_name!r}, and is not in the target",
                    Remedy(
                        "settings",
                        'tie them before the restore (to_empty unties them), or pass settings="new" to give '
                        "each a copy",
                        "new",
                    ),
                )


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return not (is_lazy(a) or is_lazy(b) or a.is_meta) and local_of(a).data_ptr() == local_of(b).data_ptr()


@dataclass(eq=False)
class _LoadWithHooks(Restoration):
    table: ModuleTable
    saved: Saved
    values: dict[str, Any]
    """Of the entries that get no stand-in."""
    versions: dict[str, int] | None
    path: str
    source_name: str
    is_whole: bool
    _loading: LoadingOnUse
    _snapshot: Snapshot | None = None

    def begin(self) -> Iterator[Fill]:
        self._snapshot = Snapshot(self.table.root)
        self._load()
        return self._loading.remaining()

    def undo(self) -> None:
        self._loading.put_back()
        if self._snapshot:
            self._snapshot.put_back()

    def finish(self) -> None:
        increment_version([tensor for tensor in self.table.tensors.values() if not is_lazy(tensor)])

    def _load(self) -> None:
        entries = self.values | {
            name: self.values[name]
            if name in self.values
            else self._loading.stand_in(nodes.join(self.path, name), node)  # type: ignore[arg-type]
            for name, node in self.saved.items()
        }
        state = self.table.for_torch(entries, self.versions)
        try:
            with self._loading:
                keys = self.table.root.load_state_dict(state, **({} if self.is_whole else {"strict": False}))
        except RuntimeError as error:
            if not str(error).startswith("Error(s) in loading state_dict"):
                raise
            raise self._misfit(str(error)) from None
        if not self.is_whole and keys and keys.unexpected_keys:
            raise self._misfit(f"{keys.unexpected_keys} are missing from the target")

    def _misfit(self, cause: str) -> Exception:
        return CheckpointMismatchError(
            f"{self.source_name} does not fit the target, which is unchanged:\n"
            f"  {nodes.place(self.path)}: {cause}"
        )
