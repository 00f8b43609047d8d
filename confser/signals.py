"""Makes signals wait, so that a change to the user's state is not left half done."""

# The wrappers in `signal` convert to enums, which takes a third as long as a small step.
import _signal  # type: ignore[import-not-found]
import os
import time
from signal import SIGINT, SIGTERM
from types import FrameType
from typing import Any, Self

_NUMBERS = (int(SIGINT), int(SIGTERM))


class Uninterrupted:
    """Within this block, Ctrl-C and a SIGTERM that has a handler wait for the block's end.

    So that a block which hangs can be left, a further signal acts at once if the first has waited `patience`
    seconds. Blocks can nest.
    """

    __slots__ = ("_handlers", "_held", "_patience", "_since", "holding")

    def __init__(self, patience: float = 2.0) -> None:
        self._patience = patience
        self._handlers: dict[int, Any] = {}
        self._held: tuple[int, ...] = ()

    def __enter__(self) -> Self:
        self.holding = True
        try:
            for number in _NUMBERS:
                handler = _signal.getsignal(number)
                if type(handler) is Uninterrupted and handler.holding and handler._patience >= self._patience:
                    continue
                if callable(handler):
                    self._handlers[number] = handler
                    _signal.signal(number, self)
        except ValueError:
            # Only the main thread may set handlers, and only it runs them.
            self._handlers.clear()
        except BaseException:
            # A signal came before its handler was replaced.
            self.__exit__(None, None, None)
            raise
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            for number in reversed(self._handlers):
                if (replaced := _signal.signal(number, self._handlers[number])) is not self:
                    # It was set within the block, and stays.
                    _signal.signal(number, replaced)
        finally:
            self.holding = False
            if self._held:
                self.deliver()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self._held:
            self._since = time.monotonic()
        if not self.holding or time.monotonic() - self._since >= self._patience:
            self._held += (number,)
            self.deliver(frame)
        elif number not in self._held:
            self._held += (number,)

    def deliver(self, frame: FrameType | None = None) -> None:
        """Run the handlers of the signals that are waiting."""
        held, self._held = self._held, ()
        for number in held:
            self._handlers[number](number, frame)


def _stop_holding() -> None:
    for handler in map(_signal.getsignal, _NUMBERS):
        if type(handler) is Uninterrupted:
            handler.holding, handler._held = False, ()


if hasattr(os, "register_at_fork"):
    # A worker that is forked within a block never reaches its end.
    os.register_at_fork(after_in_child=_stop_holding)
