"""What a listener is, and how a run tells its listeners what happens."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from typing import Any

from confser.checkpoint import State
from confser.serial import Config
from confser.training.listeners.run import Run


class Operation(Enum):
    """What a run is doing, as its listeners are told.

    Attributes:
        TRAINING: `fit` or `train_batch`.
        TRAINING_VALIDATION: The validation within `fit`.
        INFERENCE: `predict`.
        EVALUATION: `evaluate`.
    """

    TRAINING = "training"
    TRAINING_VALIDATION = "training_validation"
    INFERENCE = "inference"
    EVALUATION = "evaluation"

    @property
    def is_training_phase(self) -> bool:
        """Whether it is training, or the validation within it."""
        return self in (Operation.TRAINING, Operation.TRAINING_VALIDATION)

    @property
    def is_validation(self) -> bool:
        """Whether it is the validation within `fit`."""
        return self is Operation.TRAINING_VALIDATION


@dataclass(slots=True)
class Event:
    """Tells a listener where an operation stands.

    One event lasts for the whole operation, and changes as that goes on.

    Attributes:
        run: The `Trainer`.
        operation: What it is doing.
        done: How many batches are done. `fit` counts from the start of the run.
        total: How many there will be, or None where that is not known, as in `train_batch`.
        loss: That of the last batch, as a mean over its examples. In training it follows the config's
            `reduction`, and includes the penalties.
        stepped: Whether the last batch led to an update, which under `accumulate` most do not.
        metrics: Those of the epoch or evaluation that has just ended.
        save_requested: Whether a listener has called `save` since the last one.
        stop_reason: What a listener has passed to `stop`, if one has.
        stop_metrics: The metrics that it passed with that.
    """

    run: Run
    operation: Operation
    done: int = 0
    total: int | None = None
    loss: float | None = None
    stepped: bool = False
    metrics: Mapping[str, Any] = field(default_factory=dict)
    save_requested: bool = False
    stop_reason: str | None = None
    stop_metrics: Mapping[str, Any] | None = None

    def save(self) -> None:
        """Have `fit` save to its folder, once every listener has been told of this batch."""
        self.save_requested = True

    def stop(self, reason: str, metrics: Mapping[str, Any] | None = None) -> None:
        """Have `fit` finish the run after this batch, and take no more steps when it is called again.

        Args:
            reason: Why, which becomes the run's `stop_reason`.
            metrics: A listener that has put back earlier parameters gives their metrics.
        """
        self.stop_reason, self.stop_metrics = reason, metrics


class Listener(Config):
    """The base of objects that are told what a run does, and may have it save or stop.

    A subclass defines any of the `on_` methods. A listener is immutable. What it must remember goes into
    `state`, which is saved with the run, apart from keys that start with an underscore.

    Args:
        operations: The operations that it is told of.

    Examples:
        >>> @cs.register("acme.GoodEnough")
        ... class GoodEnough(cs.Listener):
        ...     def on_batch(self, event, state):
        ...         if event.loss < 2:
        ...             event.stop("good enough")
        >>> model = cs.Sequential([cs.Dense(1, bias=False, name="line")], cs.FeedForward(1))
        >>> config = cs.TrainingConfig(cs.MSE(), cs.Sgd(0.25), listeners=[GoodEnough()])
        >>> run = cs.Trainer(model, config, params={"line/weight": [[0.0]]})
        >>> x, y = np.array([[1.0]]), np.array([[4.0]])
        >>> run.fit(x, y, epochs=100).step, run.stop_reason
        (3, 'good enough')
    """

    _: KW_ONLY
    operations: Sequence[Operation] = (Operation.TRAINING,)

    def initial_state(self) -> State:
        """What it remembers at the start of a run: by default an empty dict."""
        return {}

    def continues(self, former: "Listener") -> bool:
        """Whether this takes over the state of a listener that it replaces in `Trainer.reconfigure`."""
        return type(self) is type(former)

    def on_new_data(self, state: State) -> None:
        """The run goes on with other data than it has had."""

    def on_start(self, event: Event, state: State) -> None:
        """An operation begins."""

    def on_batch(self, event: Event, state: State) -> None:
        """A batch is done, update included."""

    def on_epoch(self, event: Event, state: State) -> None:
        """A pass over the data is done, and `event.metrics` holds its results."""

    def on_end(self, event: Event, state: State) -> None:
        """An operation has ended, perhaps by an exception."""


Listening = Iterable[tuple[Listener, State]]


class Notifier:
    """Calls the listeners of one operation. Entering and leaving it tell them of the start and the end."""

    def __init__(self, listening: Listening, event: Event) -> None:
        self.event = event
        self._listeners = [pair for pair in listening if event.operation in pair[0].operations]

    def __enter__(self) -> "Notifier":
        for listener, state in self._listeners:
            listener.on_start(self.event, state)
        return self

    def __exit__(self, *exception: object) -> None:
        for listener, state in self._listeners:
            listener.on_end(self.event, state)

    def batch(self) -> None:
        for listener, state in self._listeners:
            listener.on_batch(self.event, state)

    def epoch(self, metrics: Mapping[str, Any]) -> None:
        self.event.metrics = metrics
        for listener, state in self._listeners:
            listener.on_epoch(self.event, state)


def states_for(listeners: Sequence[Listener], former: Listening) -> list[State]:
    """The states for new listeners. Each takes that of an equal one, or else of one that it continues."""
    remaining = list(former)
    states: dict[int, State] = {}
    for takes in (operator.eq, lambda new, old: new.continues(old)):
        for index, listener in enumerate(listeners):
            match = next((at for at, (old, _) in enumerate(remaining) if takes(listener, old)), None)
            if index not in states and match is not None:
                states[index] = remaining.pop(match)[1]
    return [states[index] if index in states else one.initial_state() for index, one in enumerate(listeners)]


def saved_part(state: State) -> State:
    """The part of a listener's state that is saved."""
    return {key: value for key, value in state.items() if not str(key).startswith("_")}
