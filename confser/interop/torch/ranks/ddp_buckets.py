"""What `DistributedDataParallel` has learnt from its first steps, on which the bits of its sums depend.

It sums gradients in buckets, and over three ranks or more an element's place in its bucket decides the order
of the additions. After a process's first step (its second with `static_graph`) the buckets are laid out anew,
in the order in which the gradients arrived. torch has no way to set a layout, so a resumed wrapper gets a new
reducer whose parameters are listed in that order, and is told that they arrived as listed.
"""

import os
import time
import warnings
import weakref
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from confser.checkpoint import digest, pack, unpack
from confser.errors import ConfserWarning

_PATIENCE_SECONDS = 120.0
_FIELDS = {"order": list | None, "begun": bool, "synced": bool, "views": list}

_waiting: "weakref.WeakKeyDictionary[Any, _Resume]" = weakref.WeakKeyDictionary()
_listed: "weakref.WeakKeyDictionary[Any, list[str]]" = weakref.WeakKeyDictionary()
"""The parameters of the reducers that were made here, in their order."""


def bucket_state(ddp: Any) -> dict[str, Any] | None:
    """Plain data for `set_bucket_state`, or None if the wrapper has no buckets. No other rank takes part."""
    if not _has_buckets(ddp):
        return None
    parameters = _parameters(ddp)
    resume = _resume_of(ddp)
    return {
        "order": resume.order if resume else _order(ddp, parameters),
        "begun": resume.begun if resume else ddp.static_graph and ddp._static_graph_delay_allreduce_enqueued,
        "synced": ddp.require_forward_param_sync,  # Else the next step does not broadcast the buffers.
        # A gradient that lies in its bucket is divided by the number of ranks; any other is multiplied.
        "views": resume.views(parameters) if resume else _views(ddp, parameters),
    }


def set_bucket_state(ddp: Any, state: Any) -> None:
    """Make the next steps sum as they would have after `bucket_state`. Call it once the gradients are set.

    It waits for no other rank, and does nothing with the state of another model.
    """
    if not (_has_buckets(ddp) and _fits(state, parameters := _parameters(ddp))):
        return
    if state == bucket_state(ddp) and state["synced"]:
        return
    ddp.require_forward_param_sync = state["synced"]
    views = state["views"] if ddp.gradient_as_bucket_view else []
    for name in views:
        if parameters[name].grad is None:  # The script's `zero_grad` decides whether it stays.
            parameters[name].grad = torch.zeros_like(parameters[name])
    order = state["order"] if _lays_out_anew(ddp) else None
    _Resume(ddp, order, state["begun"] and ddp.static_graph, views)


class _Resume:
    """Replaces the reducer before the next step that sums gradients, by when all ranks have restored."""

    def __init__(self, ddp: Any, order: list[str] | None, begun: bool, views: list[str]) -> None:
        parameters = _parameters(ddp)
        self.order, self.begun = order, begun
        self.arrived: list[str] | None = None
        self._views = {name: weakref.ref(parameters[name].grad) for name in views}
        self._accumulating = not ddp.require_forward_param_sync
        self._vote = _Vote(ddp, list(parameters), order) if _lays_out_anew(ddp) else None
        self._unhooked: bool = ddp in _waiting and _waiting[ddp]._unhooked
        if ddp in _waiting:
            _waiting[ddp]._end(ddp)
        # The hook is a plain function, so that the wrapper can still be copied.
        self._handles = [ddp.register_forward_pre_hook(_before_forward)]
        _waiting[ddp] = self

    def views(self, parameters: dict[str, Any]) -> list[str]:
        """The gradients that were in their buckets, and that the script has not dropped since."""
        grads = {name: each.grad for name, each in parameters.items() if each.grad is not None}
        return [name for name, view in self._views.items() if name in grads and grads[name] is view()]

    def before_forward(self, ddp: Any) -> None:
        if self.arrived is not None:
            return
        if not ddp.require_backward_grad_sync:
            self._accumulating = True
            if ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued:
                # A static graph cannot take its first step under `no_sync`.
                ddp.reducer._remove_autograd_hooks()
                ddp._static_graph_delay_allreduce_enqueued = self._unhooked = True
            return
        agreed, order = self._vote.result() if self._vote else (True, None)
        parameters = _parameters(ddp)
        if agreed or self._unhooked:
            _replace_reducer(ddp, order, self.views(parameters), self._accumulating)
        if not (agreed and self.begun and order is None):
            self._end(ddp)
            return
        # The saved run noted the order in this step, which to the new reducer is only the first.
        self.arrived, self._unhooked = [], False
        self._handles += [
            each.register_post_accumulate_grad_hook(partial(_note, self.arrived, name))
            for name, each in parameters.items()
        ]

    def _end(self, ddp: Any) -> None:
        del _waiting[ddp]
        for handle in self._handles:
            handle.remove()


def _note(arrived: list[str], name: str, parameter: Any) -> None:
    arrived.append(name)


def _resume_of(ddp: Any) -> _Resume | None:
    resume = _waiting.get(ddp)
    if resume and resume.arrived:
        parameters = _parameters(ddp)
        return _Resume(ddp, _completed(resume.arrived, list(parameters)), True, _views(ddp, parameters))
    return resume


def _before_forward(ddp: Any, inputs: Any) -> None:
    if torch.is_grad_enabled() and (resume := _resume_of(ddp)):
        resume.before_forward(ddp)


class _Vote:
    """Whether all ranks have restored. One that laid out its buckets alone would add unrelated gradients."""

    def __init__(self, ddp: Any, names: list[str], order: list[str] | None) -> None:
        group, c10d = ddp.process_group, dist.distributed_c10d
        # torchrun's store outlives the workers that it restarts.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"confser/{attempt}/buckets/{digest([pack(names)]).hex()}"
        store: Any = c10d.PrefixStore(prefix, c10d._get_process_group_store(group))
        number = 0
        while store.check([f"{number}/result"]):
            number += 1
        self._store, self._result = store, f"{number}/result"
        self._keys = [f"{number}/{rank}" for rank in range(group.size())]
        store.set(self._keys[group.rank()], pack(order))

    def result(self) -> tuple[bool, list[str] | None]:
        """The same on every rank: whether all have voted, and the first rank's order, which torch follows."""
        store = self._store
        deadline = time.monotonic() + min(_PATIENCE_SECONDS, store.timeout.total_seconds() / 2)
        while not (complete := store.check(self._keys)) and time.monotonic() < deadline:
            time.sleep(0.005)
        if store.compare_set(self._result, "", "all" if complete else "some") == b"all":
            return True, unpack(store.get(self._keys[0]), lists=True)
        warnings.warn(
            "only some ranks restored this DistributedDataParallel, so its gradients are summed in another "
            "order than in the saved run; for an exact resume, restore on every rank",
            ConfserWarning,
            stacklevel=2,
        )
        return False, None


def _replace_reducer(ddp: Any, order: list[str] | None, views: list[str], accumulating: bool) -> None:
    parameters = _parameters(ddp)
    sparse = dict(zip(parameters, ddp._build_params_for_reducer()[1], strict=True))
    names = _listed[ddp] = order or list(parameters)
    builtin_hook = ddp._get_ddp_logging_data().get("comm_hook", "").partition("BuiltinCommHookType.")[2]
    # A reducer moves the gradients that it finds into its buckets.
    aside = {parameters[name]: parameters[name].grad for name in parameters.keys() - set(views)}
    for parameter in aside:
        parameter.grad = None
    ddp.reducer._remove_autograd_hooks()
    ddp._ddp_init_helper(
        [parameters[name] for name in names],
        [sparse[name] for name in names],
        dict(enumerate(names)),
        ddp.static_graph,
    )
    c10d: Any = dist
    for hook, hook_state in ddp._comm_hooks:
        c10d._register_comm_hook(ddp.reducer, hook_state, hook)
    if builtin_hook:
        ddp._register_builtin_comm_hook(getattr(c10d.BuiltinCommHookType, builtin_hook))
    if ddp.mixed_precision is not None:
        ddp.reducer._set_mixed_precision_param_dtype(ddp.mixed_precision.param_dtype)
    if ddp._lazy_init_ran and any(hasattr(each, "_in_backward_optimizers") for each in parameters.values()):
        ddp.reducer._set_optimizer_in_backward()
    if ddp.static_graph:
        ddp._static_graph_delay_allreduce_enqueued = False
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()
    if order:
        ddp.reducer._push_all_rebuilt_params()
    ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
    for parameter, grad in aside.items():
        parameter.grad = grad
    if accumulating and not _lays_out_anew(ddp):
        # What only the steps under `no_sync` used must be summed too.
        for index, name in enumerate(names):
            if parameters[name].grad is not None:
                ddp.reducer._autograd_hook(index)


def _has_buckets(ddp: Any) -> bool:
    return hasattr(ddp, "reducer") and not ddp._use_python_reducer


def _lays_out_anew(ddp: Any) -> bool:
    return bool(ddp.static_graph or not ddp.find_unused_parameters)


def _parameters(ddp: Any) -> dict[str, Any]:
    """Those whose gradients the wrapper sums, in its order."""
    names = {each: name for name, each in ddp.module.named_parameters()}
    return {names[each]: each for each in ddp._build_params_for_reducer()[0]}


def _views(ddp: Any, parameters: dict[str, Any]) -> list[str]:
    grads = {name: each.grad for name, each in parameters.items() if ddp.gradient_as_bucket_view}
    return [name for name, grad in grads.items() if grad is not None and grad._is_view()]


def _fits(state: Any, parameters: dict[str, Any]) -> bool:
    if not (isinstance(state, dict) and state.keys() == _FIELDS.keys()):
        return False
    if not all(isinstance(state[field], kind) for field, kind in _FIELDS.items()):
        return False
    order = list(parameters) if state["order"] is None else state["order"]
    known = all(isinstance(name, str) and name in parameters for name in order + state["views"])
    return known and sorted(order) == sorted(parameters)


def _order(ddp: Any, parameters: dict[str, Any]) -> list[str] | None:
    """The parameters as the next step's buckets hold them, or None while those are the first."""
    if not _lays_out_anew(ddp):
        return None
    if not ddp._has_rebuilt_buckets:
        ddp.logger.set_runtime_stats_and_log()
        logged = ddp._get_ddp_logging_data().get("prev_iteration_grad_ready_order_indices")
        names = _listed.get(ddp, list(parameters))
        return _completed([names[int(index)] for index in logged.split(",")], names) if logged else None
    with _WithoutMemory():  # type: ignore[no-untyped-call]
        buckets = [bucket.parameters() for bucket in ddp.reducer._get_zeros_like_grad_buckets()]
    # Each dtype's last bucket comes in the order of a hash table, which decides nothing.
    lasts = {str((bucket[0].dtype, bucket[0].device)): bucket for bucket in buckets}
    ends = [lasts[kind] for kind in sorted(lasts)]
    buckets = [bucket for bucket in buckets if not any(bucket is end for end in ends)] + ends
    name_of = {each: name for name, each in parameters.items()}
    return [name_of[each] for bucket in buckets for each in bucket]


def _completed(arrived: list[str], names: list[str]) -> list[str]:
    """A gradient counts when it arrives for the last time, and those that never do come at the end."""
    last_first = dict.fromkeys(reversed(arrived))
    return [*reversed(last_first), *(name for name in names if name not in last_first)]


class _WithoutMemory(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """torch lists its buckets only with zeros as large as each."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return torch.empty(0) if func is torch.ops.aten.zeros_like.default else func(*args, **kwargs or {})
