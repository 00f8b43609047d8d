"""What a run has done to its data: the loaders that it built anew, and what its hooks changed in them."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from confser.errors import CheckpointError, Remedy
from confser.interop.lightning import internals
from confser.interop.lightning.loaders import Steered
from confser.interop.torch.data.edits import Edits
from confser.interop.torch.subclasses import Subclass
from confser.interop.torch.trainers import Captured, capture, changed, fingerprint, wrapped

_BUILDING = "train_dataloader"


class Data:
    """What cannot be saved is made again, by the same call from the same state."""

    def __init__(self, trainer: Any, subclass: Subclass) -> None:
        self._trainer, self._subclass = trainer, subclass
        self.edits = Edits(self._roots, trainer, trainer.lightning_module)
        self.calls: dict[str, dict[str, Any]] = {}
        """The state before each call, oldest first, by what the call made."""

    def _roots(self) -> dict[str, Any]:
        trainer = self._trainer
        kinds = {"train": internals.training_loaders, "val": internals.validation_loaders}
        loaders = {
            f"{kind}_dataloader[{at}]": each.resumable
            for kind, listed in kinds.items()
            for at, each in enumerate(listed(trainer))
            if isinstance(each, Steered)
        }
        return loaders | {"datamodule": trainer.datamodule}

    def build(self, build: Callable[[], None]) -> None:
        trainer = self._trainer
        if trainer.reload_dataloaders_every_n_epochs and internals.will_build_loaders(trainer):
            self._note(_BUILDING, self._now())
        build()

    def begin_epoch(self, begin: Callable[[], None]) -> None:
        self._trainer.fit_loop.setup_data()  # First, so that it is the new loaders that are watched.
        before = self._now()
        with self.edits.noted() as unsaved:
            begin()
        if unsaved:
            self._note(" and ".join(unsaved), before)

    def end(self, end: Callable[[], Any]) -> Any:
        with self.edits.noted():
            return end()

    def _now(self) -> dict[str, Any]:
        ranks = capture(self._trainer.lightning_module, [], self.edits.state(), self._subclass)
        return {"epoch": self._trainer.current_epoch, "ranks": ranks}

    def _note(self, made: str, before: dict[str, Any]) -> None:
        self.calls.pop(made, None)
        self.calls[made] = before

    def repeat(self, calls: dict[str, dict[str, Any]], edits: dict[str, Any]) -> None:
        """The caller then restores the module and the generators."""
        trainer, progress = self._trainer, self._trainer.fit_loop.epoch_progress.current
        if any(path.startswith("val_") for part in edits.values() for path in part):
            internals.build_validation_loaders(trainer)
        for made, before in calls.items():
            saved = Captured(before["ranks"])
            saved.restore(trainer.lightning_module, self._subclass)
            self.edits.restore(saved.loop)
            with changed(progress, processed=before["epoch"], completed=before["epoch"]):
                if made != _BUILDING:
                    self._repeat_hooks(made)
                elif trainer.reload_dataloaders_every_n_epochs:
                    internals.drop_loaders(trainer)
                    trainer.fit_loop.setup_data()
        self.calls = dict(calls)
        self.edits.restore(edits)

    def _repeat_hooks(self, made: str) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        stateful = [*trainer.callbacks, *filter(None, [trainer.datamodule])]
        states = [(each, deepcopy(each.state_dict())) for each in stateful]
        buffers = [(each, each.clone()) for each in module.buffers()]
        before = fingerprint(module, trainer.optimizers)
        with self.edits.noted(), wrapped(trainer, "save_checkpoint", lambda *args, **options: None):
            internals.call_epoch_start_hooks(trainer)
        if fingerprint(module, trainer.optimizers) != before:
            raise CheckpointError(
                f"on_train_epoch_start must run again to make {made}, but it also changes the weights or an "
                "optimizer",
                remedy=Remedy(
                    "ignore_data_skip",
                    "move that to on_train_epoch_end, or resume with ignore_data_skip",
                    True,
                ),
            )
        for buffer, old in buffers:
            buffer.copy_(old)
        for owner, state in states:
            if state:
                owner.load_state_dict(state)
