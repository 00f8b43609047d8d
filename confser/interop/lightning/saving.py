"""Lightning saves from inside hooks, with a step half done. These saves wait for the step's end."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import proxy

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from confser.interop import seals
from confser.interop.lightning import files
from confser.interop.torch.trainers import wrapped


@dataclass
class Request:
    path: str
    weights_only: bool
    storage_options: Any = None
    callback: Any = None
    """The `ModelCheckpoint` that asked."""
    is_written: bool = False
    epoch: int | None = None
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    """As they were when it was made: a score belongs to those, whatever the step's last hooks do to them."""


class Saves:
    def __init__(self) -> None:
        self.requests: dict[str, Request] = {}
        self.removals: list[str] = []
        self.serial = 0

    def ask(self, trainer: Any, request: Request, state: Callable[[], dict[str, Any]]) -> None:
        path = request.path
        owners = (each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint))
        request.callback = next(
            (
                each
                for each in owners
                if path in (each.best_model_path, each.last_model_path, *each.best_k_models)
            ),
            None,
        )
        self.removals = [each for each in self.removals if each != path]
        if not _can_wait(request.callback):
            # Other code may expect to find the file at once.
            self.write(trainer, [request], {} if request.weights_only else state())
            request.is_written = True
            if request.weights_only:
                return
        elif files.is_local(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)  # For `save_last="link"`.
        request.epoch = trainer.current_epoch
        if trainer.is_global_zero:
            own = _weights(trainer).items()
            request.weights = {name: each.detach().to("cpu", copy=True) for name, each in own}
        self.requests[path] = request

    def remove(self, _: Any, path: Any) -> None:
        """Not before the checkpoint that takes its place is on the disk."""
        self.requests.pop(str(path), None)
        self.removals.append(str(path))

    def exists(self, on_disk: Callable[..., bool], path: Any, trainer: Any) -> bool:
        return str(path) in self.requests or (on_disk(path, trainer) and str(path) not in self.removals)

    def finish(self, trainer: Any, state: Callable[[], dict[str, Any]]) -> None:
        if not (self.requests or self.removals):
            return
        # The script may have moved a file that it saved itself.
        requests = [
            each
            for each in self.requests.values()
            if not each.is_written
            or trainer.strategy.broadcast(trainer.is_global_zero and files.exists(each.path))
        ]
        live = _weights(trainer)
        for each in requests:
            earlier = each.weights.items()
            each.weights = {
                name: old for name, old in earlier if name in live and not torch.equal(old, live[name].cpu())
            }
        # Whichever is written first must be able to stand for the others.
        requests.sort(key=lambda each: each.weights_only)
        self.write(trainer, requests, state() if any(not each.weights_only for each in requests) else {})
        for each in requests if trainer.is_global_zero else ():
            if each.is_written:
                files.drop_spare(each.path)
        for path in self.removals:
            type(trainer.strategy).remove_checkpoint(trainer.strategy, path)
        self.requests, self.removals = {}, []
        waited = {
            id(each.callback): each.callback for each in requests if not each.is_written and each.callback
        }
        for logger in trainer.loggers if trainer.is_global_zero else ():
            for callback in waited.values():
                logger.after_save_checkpoint(proxy(callback))

    def write(self, trainer: Any, requests: list[Request], state: dict[str, Any]) -> None:
        self.serial += 1
        is_exact = state.get("point") in ("batch", "epoch")
        facts = {"framework": "lightning", "step": trainer.global_step, "ranks": trainer.world_size}
        facts |= {"serial": self.serial}
        if is_exact:
            facts["saves"] = [
                [*_named(each.path), each.weights_only, not each.weights]
                for each in requests
                if each.callback
            ]
            facts["removes"] = list(map(_named, self.removals))
        for request in requests:
            if trainer.is_global_zero and state.get("point") == "hook":
                files.keep_spare(request.path)
            epoch = trainer.current_epoch if request.epoch is None else request.epoch
            resumes = None if request.weights_only else "exactly" if is_exact else "roughly"
            _write(trainer, request, facts | {"epoch": epoch, "resumes": resumes}, state)


def _write(trainer: Any, request: Request, facts: dict[str, Any], state: dict[str, Any]) -> None:
    def amended(save: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **options: Any) -> None:
        checkpoint["epoch"], later = facts["epoch"], {}
        live, saved = _weights(trainer), checkpoint.get("state_dict", {})
        for name, earlier in request.weights.items():
            is_live = name in live and _is_plain(saved.get(name)) and saved[name].is_set_to(live[name])
            if is_live:
                later[name], saved[name] = saved[name], earlier
        if state and not request.weights_only:
            own = checkpoint[files.KEY] = {**state, "weights": later}
            checkpoint["loops"]["fit_loop"] = own.pop("fit_loop", checkpoint["loops"]["fit_loop"])
        save(checkpoint, *args, **options)

    strategy = trainer.strategy
    if isinstance(strategy.checkpoint_io, files.SealingIO):
        strategy.checkpoint_io.facts = facts
    with wrapped(strategy, "save_checkpoint", amended):
        pl.Trainer.save_checkpoint(trainer, request.path, request.weights_only, request.storage_options)
    if trainer.is_global_zero and files.is_sharded(request.path):
        seals.seal_folder(Path(request.path), facts)


def _weights(trainer: Any) -> dict[str, torch.Tensor]:
    """Not through `state_dict`, which under some strategies all ranks must call."""
    module = trainer.lightning_module
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {name: each for name, each in named if _is_plain(each)}


def _is_plain(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not value.is_meta
    )


def _can_wait(callback: Any) -> bool:
    """`ModelCheckpoint` never reads what it saves, but a subclass may."""
    classes = type(callback).__mro__
    return callback is not None and not any(
        callable(member) and name != "__init__"
        for cls in classes[: classes.index(ModelCheckpoint)]
        for name, member in vars(cls).items()
    )


def _named(path: str) -> list[str]:
    folder, name = os.path.split(path)
    return [files.tag_of(folder), name]
