"""Lightning's `Trainer`, with a resume that is exact and that survives a crash."""

from collections.abc import Collection
from functools import wraps
from inspect import signature
from typing import Any

from confser.errors import needing_extra

with needing_extra("lightning", __name__):
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.io import TorchCheckpointIO

from confser.interop.lightning import files, internals
from confser.interop.lightning.run import Run

__all__ = ["Trainer"]


class Trainer(pl.Trainer):
    """Takes the place of `lightning.Trainer`, with the same arguments.

    A run that is killed and resumed ends with the same bits as one that never stopped. Each checkpoint is
    the usual file, with a digest at its end and one more key for the state that Lightning leaves out.

    [The guide](../guides/lightning.md) has a whole example.
    """

    callbacks: list[pl.Callback]
    """As in Lightning. During `fit`, the first is confser's own."""
    _names_of_lightning: Collection[str] = ()
    ignore_data_skip = False
    """Set it to resume a stream that cannot repeat itself. The epoch's data then starts again."""
    accept_inexact = False
    """Set it to resume a file that was saved in the midst of a step that never ended."""

    @wraps(pl.Trainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        earlier = set(vars(self))
        super().__init__(*args, **options)
        self._exact = Run()
        self._names_of_lightning = {*vars(self).keys() - earlier, *vars(Trainer), *internals.SET_LATER}
        if type(self.strategy.checkpoint_io) is TorchCheckpointIO:
            self.strategy.checkpoint_io = files.SealingIO()

    def fit(self, *args: Any, **options: Any) -> None:
        """Train as Lightning's own does, with the same arguments.

        `ckpt_path="last"` resumes the newest sound checkpoint, or starts afresh if there is none. It may also
        be a folder, which is searched in the same way, or one checkpoint.

        Raises:
            DamageError: The checkpoint that you named is damaged, or all that were found are.
            CheckpointError: The checkpoint cannot be resumed exactly. See `accept_inexact`.
            SystemExit: SIGTERM came, and the step was finished and saved. The status is 143.
        """
        call = signature(super().fit).bind(*args, **options)
        choice = files.choose(self, call.arguments.get("ckpt_path"))
        call.arguments["ckpt_path"] = choice.path
        choice.loading = {name: each for name, each in call.arguments.items() if name == "weights_only"}
        self._exact = Run(choice)
        self.callbacks.insert(0, self._exact)
        try:
            super().fit(*call.args, **call.kwargs)
        finally:
            self._exact.detach()
            self.callbacks = [each for each in self.callbacks if each is not self._exact]

    def save_checkpoint(self, filepath: Any, weights_only: Any = None, storage_options: Any = None) -> None:
        """As Lightning's own. In the midst of a step, the file is brought up to date when the step ends."""
        self._exact.save(self, str(filepath), bool(weights_only), storage_options)
