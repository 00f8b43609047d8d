"""A step that an exception has cut short can be neither saved nor trained on."""

from typing import Any, NoReturn

from confser.checkpoint import Stateful
from confser.errors import CheckpointError


class Writes:
    """Entered while a step changes its owner's state. After an exception, it stays `unfinished`."""

    unfinished = 0

    def __enter__(self) -> None:
        self.unfinished += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            self.unfinished -= 1

    def require_finished(self) -> None:
        if self.unfinished:
            _refuse()


class HalfStep(Stateful):
    """In a `Varying` part of a state, it makes every save fail, and a restore replaces it."""

    def blueprint(self) -> NoReturn:
        _refuse()

    def get_state(self) -> NoReturn:
        _refuse()

    def set_state(self, state: Any) -> NoReturn:
        _refuse()


def _refuse() -> NoReturn:
    raise CheckpointError(
        "a step is only half applied, because it is still running or an exception has cut it short, "
        "so this state can be neither saved nor trained; load or restore a checkpoint"
    )
