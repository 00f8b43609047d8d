"""One call of `train`. Every private name of Transformers that confser uses is in this file."""

import inspect
import json
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import rotate_checkpoints

from confser import checkpoint
from confser.interop import seals
from confser.interop.torch import ResumableLoader
from confser.interop.torch.data.edits import Edits
from confser.interop.torch.subclasses import Subclass
from confser.interop.torch.trainers import Captured, Sigterm, capture, changed, fingerprint, wrapped
from confser.interop.transformers.folders import spare_of

_COUNTERS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")

Method = Callable[..., Any]


class Run(TrainerCallback):
    """It wraps the methods of one trainer object, and so also surrounds those that a subclass overrides."""

    _loader: ResumableLoader

    def __init__(self, trainer: Any, folder: Path | None) -> None:
        self._trainer, self._args, self._sigterm = trainer, trainer.args, Sigterm()
        self._seed = self._args.seed if self._args.data_seed is None else self._args.data_seed
        self._saved: Captured | None = None
        seal = folder and folder / seals.SEAL_NAME
        if seal and seal.exists() and (state := checkpoint.load(seal)["state"]):
            self._saved, self._saved_objects = Captured(state["ranks"]), state["objects"]
        self._folder, self._subclass = folder, Subclass(trainer, _names_of_transformers(), self._managed)
        self._for_evaluation: dict[int, ResumableLoader] = {}
        self._epoch, self._has_ended, self._goes_on_mid_epoch = 0, False, False
        self._has_begun = self._is_epoch_over = False
        self._last_step: dict[str, Any] = {"grad_norm": None, "learning_rate": None}
        self._extra_steps = 0
        """How many more steps the run has taken than the present number of ranks would have needed."""
        self._seconds = self._earlier_seconds = 0.0
        self._sealed: tuple[Path, dict[str, Any], Any, Any] | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        wrappers = {
            "get_train_dataloader": self._training_loader,
            "get_eval_dataloader": self._evaluation_loader,
            "get_resumed_dataloader": self._rest_of_epoch,
            "_init_training_state": self._starting_place,
            "_prepare_for_training": lambda prepare, steps, *more: prepare(steps + self._extra_steps, *more),
            "_load_rng_state": lambda load, folder: self._saved or load(folder),
            "_maybe_log_save_evaluate": self._between_steps,
            "_save_checkpoint": self._save,
            "_load_best_model": self._load_best,
            "_finalize_training": lambda end, trial, count, start: end(
                trial, count, start - self._earlier_seconds
            ),
        }
        with ExitStack() as stack:
            for name, wrapper in wrappers.items():
                stack.enter_context(wrapped(self._trainer, name, wrapper))  # type: ignore[arg-type]
            hooks = {"on_epoch_begin": self._begin_epoch, "on_epoch_end": self._watched}
            for name, wrapper in (hooks | {"on_evaluate": self._watched}).items():
                stack.enter_context(wrapped(self._trainer.callback_handler, name, wrapper))
            stack.callback(self._trainer.remove_callback, self)
            self._trainer.add_callback(self)
            self._stack = stack
            with self._sigterm.caught():
                yield

    def _training_loader(self, make: Method) -> ResumableLoader:
        loader = make()
        self._loader = loader if isinstance(loader, ResumableLoader) else ResumableLoader(loader, self._seed)
        return self._loader

    def _evaluation_loader(self, make: Method, *args: Any, **options: Any) -> ResumableLoader:
        plain = make(*args, **options)
        loader = self._for_evaluation.get(id(plain)) or ResumableLoader(plain, self._seed + 1)
        if self._args.dataloader_persistent_workers:
            self._for_evaluation[id(plain)] = loader
        loader.begin(0, self._trainer.state.global_step)
        _draw_as_a_bare_loader_does()
        return loader

    def _starting_place(self, init: Method, *args: Any, **options: Any) -> tuple[int, int]:
        """The epoch, and the batches of it that are done. Transformers works them out from the step alone."""
        trainer = self._trainer
        epoch, batches = init(*args, **options)
        trainer.remove_callback(self)  # Its turn comes after the callbacks that have been restored.
        trainer.add_callback(self)
        checkpoint.note_as_built(trainer.model)
        self._subclass.note_as_built()
        self._edits = Edits(self._data, trainer, trainer.model)
        if self._saved and not self._args.ignore_data_skip:
            loop = self._saved.loop
            self._restore_callbacks()
            self._saved.restore_loaders([self._loader])
            self._count_extra_steps(self._saved, steps_in_epoch=args[1])
            self._is_epoch_over = loop["is_epoch_stopped"]
            is_cut = loop["is_cut"] and not self._is_over()
            self._has_begun = self._goes_on_mid_epoch = is_cut or not loop["has_ended"]
            if not self._goes_on_mid_epoch:
                epoch, batches = trainer.state.num_train_epochs if self._is_over() else loop["epoch"] + 1, 0
            else:
                epoch, batches, group = (
                    loop["epoch"],
                    self._loader.position,
                    self._args.gradient_accumulation_steps,
                )
                if self._saved.is_regrouped or self._loader.epoch != epoch:
                    batches = max(batches - batches % group, group if self._loader.epoch != epoch else 1)
        self._epoch = epoch - 1
        return epoch, batches

    def _count_extra_steps(self, saved: Captured, steps_in_epoch: int) -> None:
        """Transformers counts all epochs at today's batch size, which would end the run early or late."""
        if self._args.max_steps > 0:
            return
        state, loader = self._trainer.state, self._loader
        needed = loader.epoch * steps_in_epoch + loader.position // self._args.gradient_accumulation_steps
        self._extra_steps = state.global_step - needed if saved.is_regrouped else saved.loop["extra_steps"]
        state.max_steps += self._extra_steps

    def _is_over(self) -> bool:
        trainer = self._trainer
        return trainer.state.global_step >= trainer.state.max_steps or any(
            each.early_stopping_patience_counter >= each.early_stopping_patience
            for each in trainer.callback_handler.callbacks
            if isinstance(each, EarlyStoppingCallback)
        )

    def on_train_begin(self, *args: Any, **options: Any) -> None:
        if self._saved:
            self._stack.enter_context(changed(self._args, eval_on_start=False))
            self._restore()

    def _data(self) -> dict[str, Any]:
        return {"train_dataloader": self._loader, "eval_dataset": self._trainer.eval_dataset}

    def _managed(self) -> list[Any]:
        trainer = self._trainer
        return [trainer.model_wrapped, trainer.model, trainer.optimizer, trainer.lr_scheduler]

    def _watched(self, hooks: Method, *args: Any, **options: Any) -> Any:
        with self._edits.noted():
            return hooks(*args, **options)

    def _begin_epoch(self, hooks: Method, *args: Any, **options: Any) -> Any:
        trainer = self._trainer
        is_repeated, self._has_begun = self._has_begun, False
        before = is_repeated and fingerprint(trainer.model, [trainer.optimizer])
        control = self._watched(hooks, *args, **options)
        if is_repeated and fingerprint(trainer.model, [trainer.optimizer]) != before:
            trainer._load_from_checkpoint(str(self._folder))
            trainer._load_optimizer_and_scheduler(str(self._folder))
        return control

    def on_step_begin(self, *args: Any, **options: Any) -> None:
        self._edits.check()

    def on_epoch_begin(self, *args: Any, **options: Any) -> None:
        self._epoch, self._has_ended = self._epoch + 1, False
        _draw_as_a_bare_loader_does()

    def on_epoch_end(self, *args: Any, **options: Any) -> None:
        self._has_ended = True

    def _rest_of_epoch(self, _: Method, loader: ResumableLoader, batches: int) -> Any:
        if not self._goes_on_mid_epoch:
            loader.set_epoch(self._epoch)
            loader.skip(batches)
            return loader
        self._restore()  # Again, since the callbacks have been told that an epoch begins.
        if self._is_over():
            self._trainer.control.should_training_stop = True
        return loader if loader.epoch == self._epoch and not (self._is_over() or self._is_epoch_over) else ()

    def _restore(self) -> None:
        assert self._saved
        trainer, loop = self._trainer, self._saved.loop
        self._subclass.restore_objects(self._saved_objects)
        self._saved.restore(trainer.model_wrapped, self._subclass)
        if not self._args.ignore_data_skip:
            self._edits.restore(loop["edits"])
        self._restore_callbacks()
        vars(trainer).update({name: loop[name] for name in _COUNTERS})
        trainer._tr_loss = loop["loss"].to(self._args.device)
        self._last_step, self._earlier_seconds = loop["last_step"], loop["seconds"]

    def _stateful_callbacks(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for each in self._trainer.callback_handler.callbacks:
            if isinstance(each, ExportableState):
                found[
                    f"{type(each).__name__}/{sum(type(other) is type(each) for other in found.values())}"
                ] = each
        return found

    def _restore_callbacks(self) -> None:
        assert self._saved
        saved = json.loads(self._saved.loop["callbacks"])
        for name, callback in self._stateful_callbacks().items():
            for attribute, value in saved.get(name, {}).items():
                setattr(callback, attribute, value)

    def _between_steps(
        self, act: Method, loss: Any, grad_norm: Any, model: Any, trial: Any, *args: Any, **options: Any
    ) -> None:
        trainer = self._trainer
        if grad_norm is not None or options.get("learning_rate") is not None:
            self._last_step = {"grad_norm": grad_norm, "learning_rate": options.get("learning_rate")}
        self._seconds, self._sealed = time.time() - args[2], None
        options["learning_rate"] = self._last_step["learning_rate"]
        act(loss, self._last_step["grad_norm"], model, trial, *args, **options)
        is_stopped = self._sigterm.has_reached_any_rank(self._args.device)
        if is_stopped and not self._sealed:
            trainer._save_checkpoint(model, trial)
            trainer.control = trainer.callback_handler.on_save(self._args, trainer.state, trainer.control)
        if self._sealed and self._args.should_save:
            folder, facts, state, listing = self._sealed
            if folder.is_dir() and listing != _listing(folder):  # A callback has changed the files.
                seals.seal_folder(folder, facts, state)
        if is_stopped:
            trainer.accelerator.wait_for_everyone()
            raise SystemExit(Sigterm.STATUS)

    def _save(self, save: Method, model: Any, trial: Any, *others: Any, **options: Any) -> None:
        trainer, args, step = self._trainer, self._args, self._trainer.state.global_step
        folder = Path(trainer._get_output_dir(trial=trial)) / f"checkpoint-{step}"
        spare = spare_of(folder)
        if args.should_save and folder.exists():
            shutil.rmtree(spare, ignore_errors=True)
            folder.rename(spare)
        trainer.accelerator.wait_for_everyone()
        trainer.state.stateful_callbacks["confser"] = {"args": {}, "attributes": {"step": step}}
        with ExitStack() as stack:

            def then_hold_back(save_model: Method, *given: Any, **named: Any) -> None:
                """Rotating and uploading wait for the seal. By now the true arguments are on the disk."""
                save_model(*given, **named)
                stack.enter_context(changed(args, save_total_limit=None, push_to_hub=False))

            stack.enter_context(wrapped(trainer, "save_model", then_hold_back))
            save(model, trial, *others, **options)
        state = None if args.save_only_model else self._capture()
        trainer.accelerator.wait_for_everyone()
        facts = {
            "framework": "transformers",
            "step": step,
            "epoch": trainer.state.epoch,
            "ranks": args.world_size,
            "resumes": "exactly" if state else None,
        }
        if args.should_save:
            seals.seal_folder(folder, facts, state)
            shutil.rmtree(spare, ignore_errors=True)
            if args.push_to_hub:
                trainer._push_from_checkpoint(str(folder))
            best = trainer.state.best_model_checkpoint
            rotate_checkpoints(str(folder.parent), args.save_total_limit, best, use_mtime=True)
        self._sealed = folder, facts, state, _listing(folder) if args.should_save else None

    def _capture(self) -> dict[str, list[torch.Tensor]]:
        trainer, loader = self._trainer, self._loader
        callbacks = {
            name: each.state().get("attributes", {}) for name, each in self._stateful_callbacks().items()
        }
        is_whole = loader.epoch != self._epoch or float(trainer.state.epoch).is_integer()
        last_step = {name: None if each is None else float(each) for name, each in self._last_step.items()}
        loop = {name: getattr(trainer, name) for name in _COUNTERS} | {
            "epoch": self._epoch,
            "extra_steps": self._extra_steps,
            "has_ended": self._has_ended,
            "is_cut": trainer.control.should_training_stop and not is_whole,
            "is_epoch_stopped": trainer.control.should_epoch_stop,
            "edits": self._edits.state(),
            "loss": trainer._tr_loss,
            "last_step": last_step,
            "seconds": self._earlier_seconds + self._seconds,
            "callbacks": json.dumps(callbacks),
        }
        ranks = capture(trainer.model_wrapped, [(loader, loader.place)], loop, self._subclass)
        return {"ranks": ranks, "objects": self._subclass.captured_objects()}

    def _load_best(self, load: Method) -> None:
        self._trainer.accelerator.wait_for_everyone()
        if self._args.should_save:
            seals.check_folder(Path(self._trainer.state.best_model_checkpoint))
        load()


@cache
def _names_of_transformers() -> frozenset[str]:
    """The attributes that its own trainer uses."""
    return frozenset(re.findall(r"\bself\.(\w+)", inspect.getsource(inspect.getmodule(transformers.Trainer))))  # type: ignore[arg-type]


def _listing(folder: Path) -> dict[str, tuple[int, int]]:
    files = seals.files_in(folder).items()
    return {name: ((status := path.stat()).st_size, status.st_mtime_ns) for name, path in files}


def _draw_as_a_bare_loader_does() -> None:
    """With that, a run whose data has no random draws has the very bits that it has without confser."""
    torch.empty((), dtype=torch.int64, device="cpu").random_()
