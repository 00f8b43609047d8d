"""How an object takes part in a checkpoint: a config, plus a tree of state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from confser.serial import Config

State = dict[str, Any]
StateUpgrade = Callable[[Config, State], State]


class Blueprint(Config):
    """The config of a `Stateful` object, which can build that object again."""

    def build(self, state: State) -> "Stateful":
        """Make the object from its loaded state, whose arrays it may keep as its own."""
        raise NotImplementedError

    def upgrade_state(self, state: State, upgrade: StateUpgrade) -> State:
        """Bring the state of an old checkpoint up to date; called only if it needs a state migration.

        `upgrade(config, part)` runs the state migrations that are due for `config`, which is this one or
        one nested in it. Override this where parts of the state belong to nested configs.
        """
        return upgrade(self, state)


class Stateful(ABC):
    """An object that `save`, `load` and `restore` can handle."""

    @property
    def replicated(self) -> bool:
        """Whether rank 0's state stands for that of all ranks that save it, apart from sharded buffers."""
        return False

    @abstractmethod
    def blueprint(self) -> Blueprint:
        """What does not change as the object runs. `restore` requires it to equal the saved one."""

    @abstractmethod
    def get_state(self) -> State:
        """What does change: anything that can be saved, with live arrays and no copies."""

    def check_state(self, state: State) -> None:  # noqa: B027
        """Refuse a saved state by raising a `ConfserError`; `restore` asks before it writes anything.

        `state` is what `set_state` will get, except that its arrays and objects are not yet filled.
        """

    def check_orders(self, names: Collection[str]) -> None:  # noqa: B027
        """Like `check_state`, for the slices of flat buffers that were saved in the other memory order."""

    @abstractmethod
    def set_state(self, state: State) -> None:
        """Finish a `restore`: the arrays and objects of `get_state` are already filled, so take the rest."""


@dataclass(frozen=True)
class Varying:
    """Marks a part of a state whose structure or shapes change as the object runs, such as a history.

    It is saved as its `value`. `restore` replaces it rather than matching and filling it, and `build` and
    `set_state` receive the bare value.
    """

    value: Any
