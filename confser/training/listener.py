"""What a listener is, and how a run tells its listeners what happens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

from confser.checkpoint.protocol import State
from confser.serial import Config

if TYPE_CHECKING:
    from confser.training.trainer import Trainer


class Operation(Enum):
    """What a run is doing: `fit` or `train_batch`, the validation within `fit`, `predict`, or `evaluate`."""

    TRAINING = "training"
    TRAINING_VALIDATION = "training_validation"
    INFERENCE = "inference"
    EVALUATION = "evaluation"

    @property
    def is_training_phase(self) -> bool:
        return self in (Operation.TRAINING, Operation.TRAINING_VALIDATION)

    @property
    def is_validation(self) -> bool:
        return self is Operation.TRAINING_VALIDATION


@dataclass(slots=True)
class Event:
    """Where an operation stands. One event lasts for the whole operation, and changes as that goes on."""

    run: "Trainer"
    operation: Operation
    done: int = 0
    total: int | None = None
    """`done` of `total` batches; the total is None where it is not known, as in `train_batch`."""
    loss: float | None = None
    """The last batch's, as a mean over its examples. In training it includes the penalties."""
    stepped: bool = False
    """Whether the last batch led to an update, which under gradient accumulation most do not."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """Those of the epoch or evaluation that has just ended."""
    save_requested: bool = False
    stop_reason: str | None = None

    def save(self) -> None:
        """Have `fit` save to its folder, once every listener has heard of this batch."""
        self.save_requested = True

    def stop(self, reason: str) -> None:
        """Finish the run after this batch. `fit` takes no more steps, also when it is called again."""
        self.stop_reason = reason


class Listener(Config):
    """Hears of the `operations` that it names.

    A listener is immutable. What it must remember goes into `state`, which is saved with the run, apart
    from keys that start with an underscore.
    """

    _: KW_ONLY
    operations: Sequence[Operation] = (Operation.TRAINING,)

    def initial_state(self) -> State:
        return {}

    def on_start(self, event: Event, state: State) -> None:
        """An operation begins."""

    def on_batch(self, event: Event, state: State) -> None:
        """A batch is done, update included."""

    def on_epoch(self, event: Event, state: State) -> None:
        """A pass over the data is done, and `event.metrics` holds its results."""

    def on_end(self, event: Event, state: State) -> None:
        """An operation has ended, perhaps by an exception."""


Listening = Iterable[tuple[Listener, State]]


class Audience:
    """Those who listen to one operation. Entering and leaving it tell them of the start and the end."""

    def __init__(self, listening: Listening, event: Event) -> None:
        self.event = event
        self._hearing = [pair for pair in listening if event.operation in pair[0].operations]

    def __enter__(self) -> "Audience":
        for listener, state in self._hearing:
            listener.on_start(self.event, state)
        return self

    def __exit__(self, *exception: object) -> None:
        for listener, state in self._hearing:
            listener.on_end(self.event, state)

    def batch(self) -> None:
        for listener, state in self._hearing:
            listener.on_batch(self.event, state)

    def epoch(self, metrics: Mapping[str, Any]) -> None:
        self.event.metrics = metrics
        for listener, state in self._hearing:
            listener.on_epoch(self.event, state)


def lasting(state: State) -> State:
    """The part of a listener's state that is saved."""
    return {key: value for key, value in state.items() if not str(key).startswith("_")}
