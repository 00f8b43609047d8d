"""How an object takes part in a checkpoint: a config, plus a tree of state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from confser.serial import Config

State = dict[str, Any]
StateUpgrade = Callable[[Config, State], State]


class Blueprint(Config):
    """The config of a [`Stateful`][confser.checkpoint.Stateful] object, which can build that object again."""

    def build(self, state: State) -> "Stateful":
        """Make the object, for `load`.

        Args:
            state: What its `get_state` gave, newly loaded. The object may keep the arrays as its own.

        Returns:
            The new object.
        """
        raise NotImplementedError

    def upgrade_state(self, state: State, upgrade: StateUpgrade) -> State:
        """Bring the state of an old checkpoint up to date; called only if it needs a state migration.

        `upgrade(config, part)` runs the state migrations that are due for `config`, which is this one or
        one nested in it. Override this where parts of the state belong to nested configs.
        """
        return upgrade(self, state)


class Stateful(ABC):
    """The base of an object that `load` can build again, and whose state can have versions.

    It is saved as two parts: a registered [`Blueprint`][confser.checkpoint.Blueprint], and a tree of state.
    An object that is only ever restored needs no base, just `state_dict` and `load_state_dict`.

    Examples:
        >>> @cs.register("acme.SumConfig")
        ... class SumConfig(cs.Blueprint):
        ...     def build(self, state):
        ...         return Sum(**state)
        >>> class Sum(cs.Stateful):
        ...     def __init__(self, total, count=0):
        ...         self.total, self.count = total, count
        ...
        ...     def blueprint(self):
        ...         return SumConfig()
        ...
        ...     def get_state(self):
        ...         return {"total": self.total, "count": self.count}
        ...
        ...     def set_state(self, state):
        ...         self.count = state["count"]
        >>> cs.save("sum.h5", Sum(np.ones(2), count=3))
        >>> cs.load("sum.h5").count
        3
    """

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

    `restore` replaces such a part, where it would otherwise match and fill it. `build` and `set_state` get
    the bare value.

    Args:
        value: What is saved.

    Examples:
        >>> cs.save("run.h5", {"samples": cs.Varying(np.ones(3))})
        >>> state = {"samples": cs.Varying(np.zeros(0))}
        >>> cs.restore("run.h5", state)
        >>> state
        {'samples': array([1., 1., 1.])}
    """

    value: Any
