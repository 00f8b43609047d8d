"""What the trainers of Lightning and Transformers both need: each rank's own state, and SIGTERM."""

import io
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from confser import checkpoint
from confser.checkpoint import Alone
from confser.errors import CheckpointMismatchError
from confser.interop.torch.data.loader import Place, ResumableLoader
from confser.interop.torch.ranks.distributed import count_of_ranks, from_all_ranks, rank_of_this_process
from confser.interop.torch.runtimes import Runtime
from confser.interop.torch.state.module_table import table_of
from confser.interop.torch.state.randomness import GlobalRandomState
from confser.interop.torch.state.tensors import has_values
from confser.interop.torch.subclasses import Subclass


def capture(
    module: nn.Module,
    loaders: list[tuple[ResumableLoader, Place]],
    loop: Any,
    subclass: Subclass,
) -> list[torch.Tensor]:
    """The bytes of what each rank knows and its framework does not save. All ranks must call it."""
    own = {
        "random": GlobalRandomState(),
        "module": Runtime(module),
        # The framework saves rank 0's.
        "buffers": _buffers(module) if rank_of_this_process() else {},
        # The framework ends the epoch, so a loader must not go on to the next by itself.
        "loaders": [loader.state_dict(place) | {"in_loop": True} for loader, place in loaders],
        "loop": loop,
        "subclass": Runtime(subclass.attributes()),
    }
    checkpoint.save(file := io.BytesIO(), own, ranks=Alone())
    return [torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in from_all_ranks(file.getvalue())]


def _buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    tensors = table_of(module).tensors.items()
    return {name: each for name, each in tensors if type(each) is torch.Tensor and has_values(each)}


class Captured:
    """What `capture` gave, to be put back on any number of ranks."""

    def __init__(self, ranks: list[torch.Tensor]) -> None:
        self._files = [io.BytesIO(each.cpu().numpy().tobytes()) for each in ranks]
        self._rank = rank_of_this_process()
        self._own = self._files[self._rank % len(ranks)]
        self.is_regrouped = len(ranks) != count_of_ranks()
        self.loop = _part(self._own, "loop")

    def restore_loaders(self, loaders: list[ResumableLoader]) -> None:
        files = self._files if self.is_regrouped else [self._own]
        states = [_part(file, "loaders") for file in files]
        if len(states[0]) != len(loaders):
            raise CheckpointMismatchError(
                f"the run had {len(states[0])} training loaders, but this one has {len(loaders)}"
            )
        for loader, *theirs in zip(loaders, *states, strict=True):
            loader.load_state_dict({"regrouped": theirs} if self.is_regrouped else theirs[0])

    def restore(self, module: nn.Module, subclass: Subclass) -> None:
        """An attribute that the script now sets otherwise stays, as it does without confser."""
        target = {
            "subclass": Runtime(subclass.attributes()),
            "module": Runtime(module),
            "random": GlobalRandomState(),
        }
        checkpoint.restore(self._own, target, only=list(target), ranks=Alone(), settings="new")
        subclass.take_attributes()
        buffers, saved = _buffers(module), _part(self._own, "buffers")
        for name in buffers.keys() & saved.keys():
            buffers[name].copy_(saved[name])


def fingerprint(module: nn.Module, optimizers: list[Any]) -> str:
    """Tells whether a hook that ran a second time has changed the weights or an optimizer's options."""
    weights = [
        each.detach() for each in module.parameters() if type(each) is nn.Parameter and has_values(each)
    ]
    sums = [each.sum(dtype=torch.float32).item() for each in weights if each.is_floating_point()]
    groups = [group | {"params": None} for each in optimizers for group in each.param_groups]
    return repr([sums, groups, [len(each.state) for each in optimizers]])


def _part(file: io.BytesIO, name: str) -> Any:
    with checkpoint.open(file) as opened:
        return opened[name]


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In this block, a method of this one object calls `wrapper`, with the method as its first argument."""
    own = vars(owner).get(name)
    setattr(owner, name, partial(wrapper, getattr(owner, name)))
    try:
        yield
    finally:
        delattr(owner, name) if own is None else setattr(owner, name, own)


@contextmanager
def changed(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


class Sigterm:
    """Notes the signal, for the loop to act on between two steps. The script's own handler still runs."""

    STATUS = 128 + signal.SIGTERM

    def __init__(self) -> None:
        self._scripts, self._is_received = signal.getsignal(signal.SIGTERM), False

    @contextmanager
    def caught(self) -> Iterator[None]:
        previous, self._process = signal.getsignal(signal.SIGTERM), os.getpid()
        if threading.current_thread() is not threading.main_thread() or previous in (signal.SIG_IGN, None):
            yield
            return
        signal.signal(signal.SIGTERM, self._handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)
        if self._is_received:  # After the last step.
            raise SystemExit(self.STATUS)

    def has_reached_any_rank(self, device: torch.device) -> bool:
        if count_of_ranks() == 1:
            return self._is_received
        dist.all_reduce(flag := torch.tensor([int(self._is_received)], device=device))
        return bool(flag)

    def _handle(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:  # A forked process has inherited this handler.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._is_received = True
        if callable(self._scripts):
            self._scripts(number, frame)
