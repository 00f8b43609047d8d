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
        """As Transformers' own, but `True` means the newest sound checkpoint, or else a fresh start.

        `resume_from_checkpoint` may also be a folder of checkpoints, which is searched in the same way, or
        one checkpoint, which raises a `DamageError` if it is damaged. SIGTERM saves at the next step, and
        then raises `SystemExit` with status 143.
        """
        folder = choose(resume_from_checkpoint, self.args)
        with Run(self, folder).attached():
            return super().train(folder and str(folder), *args, **options)  # type: ignore[misc]


class Trainer(_Exact, transformers.Trainer):
    """Takes the place of `transformers.Trainer`, with the same arguments.

    A run that is killed and resumed ends with the same bits as one that never stopped. Each checkpoint is
    the usual folder, with one more file that holds the other files' digests and the state that they lack.
    """


def exact(cls: type[T]) -> type[T]:
    """The same for any subclass of `transformers.Trainer`, as in `exact(Seq2SeqTrainer)(model, args)`.

    It can also decorate a class of your own.
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise TypeError(f"expected a subclass of transformers.Trainer, not {cls!r}")
    if issubclass(cls, _Exact):
        return cls
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return cast(type[T], type(cls)(cls.__name__, (_Exact, cls), names))  # type: ignore[misc]
