"""One call of `fit`, which is saved and resumed where nothing is half done: after a batch or an epoch."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any

import torch
import xxhash
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.utilities.exceptions import SIGTERMException

from confser import checkpoint
from confser.errors import CheckpointError, Remedy
from confser.interop.lightning import files, internals
from confser.interop.lightning.data import Data
from confser.interop.lightning.loaders import ForTraining, ForValidation, Steered
from confser.interop.lightning.saving import Request, Saves
from confser.interop.torch.subclasses import Subclass
from confser.interop.torch.trainers import Captured, Sigterm, capture, changed, wrapped

Method = Callable[..., Any]


class Run(Callback):
    """A checkpoint's *point* is "batch" or "epoch" if it was saved after one, and else "hook"."""

    _trainer: Any

    def __init__(self, choice: files.Choice | None = None) -> None:
        self._choice, self._saves = choice or files.Choice(), Saves()
        self._stack: ExitStack | None = None
        self._is_running = False
        self._point: str | None = None
        self._resumed: dict[str, Any] | None = None
        self._paused: dict[str, Any] | None = None
        self._wraps_loaders = True
        self._places: list[Any] = []
        self._places_ahead: list[Any] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """From here on the trainer is in the process that trains, and need not be pickled again."""
        self._subclass = Subclass(trainer, trainer._names_of_lightning, lambda: _managed(trainer))
        self._trainer, self._sigterm, self._data = trainer, Sigterm(), Data(trainer, self._subclass)
        self.seed = xxhash.xxh3_64_intdigest(f"{torch.initial_seed()}/validation".encode())
        self._accumulation = trainer.accumulate_grad_batches
        checkpoint.note_as_built(pl_module)
        self._subclass.note_as_built()
        loop, stack = trainer.fit_loop, ExitStack()
        self._stack = stack
        stack.enter_context(wrapped(trainer.strategy, "process_dataloader", self._steered))
        stack.enter_context(wrapped(loop, "setup_data", self._data.build))
        stack.enter_context(wrapped(loop, "run", self._run))

    def detach(self) -> None:
        if self._stack:
            self._stack.close()
        self._stack = None

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.detach()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        own = checkpoint.get(files.KEY, {})
        if own.get("point") == "hook" and not trainer.accept_inexact:
            raise CheckpointError(
                f"{trainer.ckpt_path} was saved in the midst of a step that never ended, and cannot "
                "repeat exactly",
                remedy=Remedy(
                    "accept_inexact",
                    "resume from an earlier checkpoint, or set trainer.accept_inexact = True",
                    True,
                ),
            )
        self._resumed = own if "ranks" in own else None
        if self._resumed:
            with torch.no_grad():
                tensors = pl_module.state_dict(keep_vars=True) if self._resumed["weights"] else {}
                for name, later in self._resumed["weights"].items():
                    tensors[name].copy_(later)
        # Loaders whose states Lightning has saved go on as they did before confser.
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        self._wraps_loaders = not loop.get("state_dict", {}).get("combined_loader")

    def _steered(self, process: Method, loader: Any) -> Any:
        trainer = self._trainer
        loader = process(loader.plain if isinstance(loader, Steered) else loader)
        if not trainer.training:
            return ForValidation(loader, 0, trainer)
        if not self._wraps_loaders or hasattr(type(loader), "__next__"):
            return loader
        steered = ForTraining(loader, None, trainer)
        steered.waits = self._resumed is not None
        return steered

    def _loaders(self) -> list[ForTraining]:
        return [each for each in internals.training_loaders(self._trainer) if isinstance(each, ForTraining)]

    def _run(self, run: Method) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop
        if trainer.is_global_zero:
            files.tidy(self._choice, trainer)
            self._saves.serial = files.last_serial(trainer)
        rotating = self._model_checkpoints() if self._choice.folders else []
        self._choice, may_remove = files.Choice(), partial(internals.may_remove, trainer)
        wrappers = [
            *((each, "_should_remove_checkpoint", may_remove) for each in rotating),
            (loop, "on_advance_start", self._begin_epoch),
            (loop, "on_advance_end", self._end_epoch),
            (loop.epoch_loop, "on_run_start", self._begin_reading),
            (loop.epoch_loop, "on_advance_end", self._end_batch),
            (loop.epoch_loop.val_loop, "on_run_end", self._data.end),
            (trainer.strategy, "remove_checkpoint", self._saves.remove),
            *((each, "file_exists", self._saves.exists) for each in self._model_checkpoints()),
        ]
        with ExitStack() as stack, self._sigterm.caught():
            for owner, name, wrapper in wrappers:
                stack.enter_context(wrapped(owner, name, wrapper))  # type: ignore[arg-type]
            self._until_reading = stack.enter_context(ExitStack())
            self._prepare_to_resume()
            self._is_running, self._point = True, "hook"
            try:
                run()
            finally:
                self._is_running = False
            if self._resumed:  # Nothing was left to do.
                self._restore()
            self._reach("epoch")
            self._point = "epoch"

    def _prepare_to_resume(self) -> None:
        trainer, resumed = self._trainer, self._resumed
        self._until_epoch = self._until_reading.enter_context(ExitStack())
        if not resumed or resumed["point"] == "hook":
            return
        if resumed["point"] == "epoch":
            trainer.should_stop = self._stops(resumed)
        elif trainer.max_steps == trainer.global_step and not resumed.get("is_paused"):
            # The hooks that end the last epoch are still to come.
            self._until_epoch.enter_context(
                changed(trainer.fit_loop.epoch_loop, max_steps=trainer.max_steps + 1)
            )

    def _stops(self, resumed: dict[str, Any]) -> bool:
        """Any other reason to stop, such as a time limit, is a pause."""
        return resumed["has_stopped_early"] and any(
            isinstance(each, EarlyStopping) for each in self._trainer.callbacks
        )

    def _begin_epoch(self, begin: Method) -> None:
        trainer, resumed = self._trainer, self._resumed
        self._until_epoch.close()
        self._paused, self._is_restored = None, resumed is not None
        if resumed:
            self._restore()
            if resumed["point"] == "epoch":
                internals.forget_the_restart(trainer)
        self._data.begin_epoch(begin)
        self._data.edits.check()
        if resumed and resumed["point"] == "batch":
            internals.forget_the_restart(trainer)
            _start_weight_averaging(trainer)
            trainer.should_stop = self._stops(resumed)
            self._until_reading.enter_context(wrapped(trainer.fit_loop.epoch_loop, "reset", lambda _: None))

    def _restore(self) -> None:
        trainer, resumed = self._trainer, self._resumed
        assert resumed
        saved = Captured(resumed["ranks"])
        if self._is_running and not trainer.ignore_data_skip:
            self._data.repeat(resumed["calls"], saved.loop["edits"])
        self._resumed, loaders = None, self._loaders()
        self._subclass.restore_objects(resumed["objects"])
        saved.restore(trainer.strategy.model, self._subclass)
        internals.forget_metric_ids(trainer)
        self.seed = saved.loop["seed"]
        internals.set_model_checkpoint_states(trainer, saved.loop["model checkpoints"])
        if resumed["point"] != "hook":
            internals.set_unsaved_state(trainer, saved.loop["lightning"])
        if saved.loop["accumulation"] is not None:
            trainer.accumulate_grad_batches = saved.loop["accumulation"]
        if not trainer.ignore_data_skip:
            saved.restore_loaders([each.resumable for each in loaders])
        for loader in loaders:
            loader.waits, loader.is_restored = False, not trainer.ignore_data_skip
        if saved.is_regrouped and resumed["point"] == "batch" and len(loaders) == 1:
            # What is left of the epoch now takes another number of batches.
            progress = trainer.fit_loop.epoch_loop.batch_progress.current
            progress.increment_by(loaders[0].resumable.position - progress.completed)

    def _begin_reading(self, begin: Method, fetcher: Any) -> None:
        trainer = self._trainer
        self._until_reading.close()
        is_skipped = trainer.current_epoch == 0 or trainer.fit_loop.epoch_loop.restarting
        if self._is_restored and (is_skipped or getattr(trainer.fit_loop, "is_resuming", False)):
            iter(fetcher)
        begin(fetcher)
        if self._is_restored and len(loaders := self._loaders()) == len(internals.training_loaders(trainer)):
            internals.mark_cycled(trainer, [each.resumable.place.turn > 0 for each in loaders])
        self._places_ahead = [each.resumable.place for each in self._loaders()]

    def _end_batch(self, end: Method, *args: Any) -> None:
        end(*args)
        self._places, self._places_ahead = (
            self._places_ahead,
            [each.resumable.place for each in self._loaders()],
        )
        if internals.is_cut_short(self._trainer) and not _has_stopped_early(self._trainer):
            # Lightning now ends the epoch, but a run with a higher limit goes on from here.
            self._paused = self._state("batch") | {
                "fit_loop": self._trainer.fit_loop.state_dict(),
                "is_paused": True,
            }
        self._reach("batch")

    def _end_epoch(self, end: Method) -> None:
        self._data.end(end)
        self._reach("epoch")

    def _reach(self, point: str) -> None:
        trainer = self._trainer
        is_stopped = self._is_running and self._sigterm.has_reached_any_rank(trainer.strategy.root_device)
        if is_stopped:
            path = trainer.strategy.broadcast(self._path_of_last())
            self._saves.requests.setdefault(path, Request(path, weights_only=False)).weights_only = False
        self._saves.finish(trainer, lambda: self._state(point))
        if is_stopped:
            raise SIGTERMException(Sigterm.STATUS)

    def _model_checkpoints(self) -> list[Any]:
        return [each for each in self._trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]

    def _path_of_last(self) -> str:
        """The name that `save_last` uses or would use."""
        owner = next(iter(sorted(self._model_checkpoints(), key=lambda each: not each.save_last)), None)
        if owner and owner.last_model_path:
            return str(owner.last_model_path)
        folder = files.folders_of(self._trainer)[0]
        names = (
            os.path.join(folder, f"last-v{number}.ckpt" if number else "last.ckpt") for number in count()
        )
        path = next(name for name in names if name == self._trainer.ckpt_path or not files.exists(name))
        path = self._trainer.strategy.broadcast(path) if owner else path
        if owner:
            owner.last_model_path = path
        return path

    def _state(self, point: str) -> dict[str, Any]:
        if self._paused and point != "batch":
            return self._paused
        trainer, loaders = self._trainer, [each.resumable for each in self._loaders()]
        places = [each.place for each in loaders]
        if point != "epoch" and self._places_ahead and internals.reads_ahead(trainer):
            places = self._places if point == "batch" else self._places_ahead
        accumulation = trainer.accumulate_grad_batches
        loop = {
            "seed": self.seed,
            "edits": self._data.edits.state(),
            "accumulation": None if accumulation == self._accumulation else accumulation,
            "model checkpoints": internals.model_checkpoint_states(trainer),
            "lightning": None if point == "hook" else internals.unsaved_state(trainer),
        }
        ranks = capture(trainer.strategy.model, list(zip(loaders, places, strict=True)), loop, self._subclass)
        state = {"point": point, "ranks": ranks, "calls": dict(self._data.calls)}
        objects = self._subclass.captured_objects()
        return state | {"objects": objects, "has_stopped_early": _has_stopped_early(trainer)}

    def save(self, trainer: Any, path: str, weights_only: bool, storage_options: Any) -> None:
        request = Request(path, weights_only, storage_options)
        if self._is_running:
            self._saves.ask(trainer, request, lambda: self._state("hook"))
        else:
            # After `fit`, or after an exception in it.
            state = {"point": self._point} if self._point and not weights_only else {}
            self._saves.write(
                trainer, [request], self._state("epoch") if state.get("point") == "epoch" else state
            )


def _managed(trainer: Any) -> list[Any]:
    schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
    return [
        trainer.lightning_module,
        trainer.datamodule,
        *trainer.callbacks,
        *trainer.optimizers,
        *schedulers,
    ]


def _start_weight_averaging(trainer: Any) -> None:
    """That callback sets up its schedule as an epoch starts, and in its last epoch resets batch norm."""
    for callback in trainer.callbacks:
        if isinstance(callback, StochasticWeightAveraging):
            module = trainer.lightning_module
            buffers = {name: each.clone() for name, each in module.named_buffers()}
            callback.on_train_epoch_start(trainer, module)
            for name, each in module.named_buffers():
                each.copy_(buffers[name])


def _has_stopped_early(trainer: Any) -> bool:
    return bool(trainer.should_stop) and any(
        each.stopped_epoch > 0
        or each.wait_count >= each.patience
        or getattr(each, "stopping_reason_message", "")
        for each in trainer.callbacks
        if isinstance(each, EarlyStopping)
    )
