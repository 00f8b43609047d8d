"""Lets a training step finish, and be saved, when the process is told to stop."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn, Self

from confser.checkpoint.arrays.ranks import Ranks
from confser.checkpoint.write.background import finish_saves


class Preemption:
    """Within this block, SIGTERM and Ctrl-C wait until the step is finished and saved.

    The first signal only sets `requested`, and a second acts at once. Call `stop_if_requested` between steps.
    Leaving the block does so too, unless a step has raised an exception. Blocks can nest. Outside the main
    thread, where Python delivers no signals, nothing is ever requested.

    Args:
        save: Called with no arguments before the program stops.
        ranks: With these, a signal to any rank stops all at the same step.

    Examples:
        >>> import signal
        >>> state = {"step": 0}
        >>> with cs.Preemption(lambda: cs.save("run.h5", state)) as preemption:
        ...     for _ in range(100):
        ...         signal.raise_signal(signal.SIGTERM)  # As a scheduler would send it.
        ...         state["step"] += 1
        ...         preemption.stop_if_requested()
        Traceback (most recent call last):
        SystemExit: 143
        >>> cs.load("run.h5")
        {'step': 1}
    """

    def __init__(self, save: Callable[[], object] | None = None, ranks: Ranks | None = None) -> None:
        self._save, self._ranks = save, ranks
        self._signal: int | None = None
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()

    @property
    def requested(self) -> bool:
        """Whether this process has got a signal that it has yet to act on."""
        return self._signal is not None

    def stop_if_requested(self) -> None:
        """If a signal came: call `save`, wait for background saves, call any earlier handler, and stop.

        Raises:
            SystemExit: After SIGTERM, with status 143.
            KeyboardInterrupt: After Ctrl-C.
        """
        number = self._signal
        if self._ranks:
            number = next(filter(None, self._ranks.share("between two steps", number)), None)
        if number is not None:
            if self._save:
                self._save()
            finish_saves()  # An earlier handler may end the process on the spot.
            self._signal = None
            self._stop(number, None, between_steps=True)

    def __enter__(self) -> Self:
        self._process = os.getpid()
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # An ignored signal stays ignored, and a handler set from C could not be put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            # After an exception a step may be half done, unless an inner block has stopped between two.
            if error is None or getattr(error, "between_steps", False):
                self.stop_if_requested()
        finally:
            self._put_handlers_back()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._signal is None and os.getpid() == self._process:
            self._signal = number
            return
        # A second signal, or one to a forked worker that inherited this handler.
        self._put_handlers_back()
        signal.raise_signal(number)
        if self._signal is not None and os.getpid() == self._process:
            self._stop(number, frame, between_steps=False)

    def _stop(self, number: int, frame: FrameType | None, between_steps: bool) -> NoReturn:
        previous = self._previous.get(number)
        if callable(previous):
            previous(number, frame)
        # Unlike the signal's own default, an exception runs `finally` blocks and waits for background saves.
        stop = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        vars(stop)["between_steps"] = between_steps
        raise stop

    def _put_handlers_back(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())
