"""What Lightning iterates in place of a script's loaders. Lightning, not the loader, decides the epoch."""

from collections.abc import Iterator
from typing import Any

from confser.interop.torch import ResumableLoader


class Steered:
    resumable: ResumableLoader

    def __init__(self, plain: Any, seed: int | None, trainer: Any) -> None:
        loader = plain if isinstance(plain, ResumableLoader) else ResumableLoader(plain, seed)
        vars(self).update(plain=plain, resumable=loader, trainer=trainer)

    def __len__(self) -> int:
        return len(self.plain)

    def __getattr__(self, name: str) -> Any:
        # With a state dict, Lightning would save rank 0's and give it to every rank.
        if name in ("state_dict", "load_state_dict", "plain") or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.plain, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            vars(self)[name] = value
        else:
            setattr(self.plain, name, value)

    @property
    def current_epoch(self) -> int:
        return int(self.trainer.fit_loop.epoch_progress.current.processed)


class ForTraining(Steered):
    waits = False
    """For a restore. Lightning asks for a batch before that."""
    is_restored = False
    _ran_out: tuple[int, int] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self.waits:
            return
        loader, epoch = self.resumable, self.current_epoch
        if not (self.is_restored and loader.epoch == epoch):
            # The shorter of several loaders starts again within an epoch.
            loader.begin(epoch, self._ran_out[1] + 1 if self._ran_out and self._ran_out[0] == epoch else 0)
        self.is_restored, self._ran_out = False, None
        turn = loader.place.turn
        yield from loader
        self._ran_out = epoch, turn


class ForValidation(Steered):
    def __iter__(self) -> Iterator[Any]:
        self.resumable.seed = self.trainer._exact.seed
        self.resumable.begin(self.current_epoch, self.trainer.fit_loop.total_batch_idx + 1)
        return iter(self.resumable)
