"""Transformers' `Trainer`, with a resume that is exact and that survives a crash."""

from typing import Any, TypeVar, cast

from confser.errors import needing_extra

with needing_extra("transformers", __name__):
    import accelerate  # noqa: F401
    import torch  # noqa: F401
    import transformers

from confser.interop.transformers.folders import choose
from confser.interop.transformers.run import Run

__all__ = ["Trainer", "exact"]

T = TypeVar("T", bound=transformers.Trainer)


class _Exact:
    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        """As Transformers' own, but `True` means the newest sound checkpoint, or else a fresh start."""
        folder = choose(resume_from_checkpoint, self.args)
        with Run(self, folder).attached():
            return super().train(folder and str(folder), *args, **options)  # type: ignore[misc]


class Trainer(_Exact, transformers.Trainer):
    """Takes the place of `transformers.Trainer`, with the same arguments.

    A run that is killed and resumed ends with the same bits as one that never stopped. Each checkpoint is the
    usual folder, with one more file that holds the other files' digests and the state that they lack.

    `train(resume_from_checkpoint=True)` resumes the newest sound checkpoint, or starts afresh if there is
    none. It also takes a folder of checkpoints, or one checkpoint. It raises a `DamageError` if the one that
    you named is damaged, or all that were found are. On SIGTERM it finishes the step, saves, and raises
    `SystemExit` with status 143.

    [The guide](../guides/transformers.md) has a whole example.
    """


def exact(cls: type[T]) -> type[T]:
    """Make any subclass of `transformers.Trainer` resume exactly. It also works as a decorator.

    Args:
        cls: The class, which is not changed.

    Returns:
        A subclass of it with the same name, which behaves as confser's `Trainer` does.

    Raises:
        TypeError: `cls` is no subclass of `transformers.Trainer`.

    Examples:
        >>> from transformers import Seq2SeqTrainer
        >>> from confser.interop.transformers import exact
        >>> issubclass(exact(Seq2SeqTrainer), Seq2SeqTrainer)
        True
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise TypeError(f"expected a subclass of transformers.Trainer, not {cls!r}")
    if issubclass(cls, _Exact):
        return cls
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return cast(type[T], type(cls)(cls.__name__, (_Exact, cls), names))  # type: ignore[misc]
