"""What an updater is, and one that is bound to its state."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from math import prod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from confser.checkpoint import Order
from confser.errors import ConfigError, DataError
from confser.optim import engine
from confser.optim.engine import Elementwise
from confser.optim.engine.compiled import Upgradable
from confser.optim.engine.numbers import Arithmetic
from confser.optim.regularization import Regularization
from confser.optim.schedules import field_at, value_at
from confser.serial import Config
from confser.signals import Uninterrupted

_COUNTERS = frozenset({"t", "iteration", "epoch"})


class Updater(Config):
    """The base of update rules, which turn a gradient into the update that is subtracted from a parameter.

    An updater is a config and holds no state. Its state lies in *slots*: named arrays with the parameter's
    shape, which the optimizer keeps. In the formulas of the built-in updaters, g is the gradient, p the
    parameter, u the update and lr the learning rate. Their defaults and arithmetic agree with `torch.optim`
    or, for AdaBelief and Lion, with optax.

    A subclass defines `rule`, which must be pure and elementwise. It may use operators, numpy's ufuncs,
    `np.where` and `np.clip`. It takes the gradient and then the slots, and returns the update and then the
    new value of each slot. Its keyword-only arguments are numbers: the current value of the field of that
    name, `iteration`, `epoch`, or `t`, which counts the state's steps from 1.

    Examples:
        >>> @cs.register("acme.Smoothed")
        ... class Smoothed(cs.Updater):
        ...     learning_rate: float | cs.Schedule = 0.5
        ...
        ...     def rule(self, g, m, *, learning_rate):
        ...         m = (m + g) / 2
        ...         return learning_rate * m, m
        >>> opt = cs.Optimizer({"w": np.ones(1)}, Smoothed())
        >>> opt.step({"w": [1.0]})
        >>> opt.params["w"], opt.state["w"]["m"]
        (array([0.75]), array([0.5]))
    """

    rule: ClassVar[Callable[..., Any]]
    """From the gradient and the slots to the update and the new slots."""

    def initial_state(self) -> dict[str, float]:
        """Each slot and the value that it starts at: by default the rule's slots, at 0."""
        _, *others = inspect.signature(self.rule).parameters.values()
        return {slot.name: 0.0 for slot in others if slot.kind is slot.POSITIONAL_OR_KEYWORD}

    def own_regularization(self) -> Sequence[Regularization]:
        """Penalties that are part of the method, as weight decay is of AdamW. They have no score."""
        return ()

    def state_family(self) -> Hashable:
        """Updaters of one family mean the same by a slot's name, so `reconfigure` keeps it between them."""
        return type(self).__qualname__

    def rate(self, iteration: int, epoch: int = 0) -> float:
        """The current learning rate; 1 for an updater that has none."""
        return value_at(getattr(self, "learning_rate", 1.0), iteration, epoch)

    def instantiate(self, view: NDArray[Any] | None = None, initialize: bool = True) -> "GradientUpdater":
        """Bind this updater to memory that you own, for use without an `Optimizer`.

        Args:
            view: A contiguous float32 or float64 array that holds each slot whole, one after the other.
                Without it, call `set_state_view` on the result.
            initialize: Whether to put the slots' first values there. False keeps what the array holds.

        Returns:
            The updater with its state.

        Raises:
            DataError: If the array is not writable or not contiguous, or does not divide into the slots.

        Examples:
            >>> memory = np.empty(100)
            >>> adam = cs.Adam().instantiate(memory[10:22])
            >>> {slot: values.shape for slot, values in adam.get_state().items()}
            {'m': (6,), 'v': (6,)}
        """
        bound = GradientUpdater(self)
        if view is not None:
            bound.set_state_view(view, (view.size // max(1, len(self.slots)),), "C", initialize)
        return bound

    @cached_property
    def slots(self) -> tuple[str, ...]:
        """The names of the state slots, in order."""
        return tuple(self.initial_state())

    @cached_property
    def _numbers(self) -> tuple[str, ...]:
        arguments = inspect.signature(self.rule).parameters.values()
        return tuple(argument.name for argument in arguments if argument.kind is argument.KEYWORD_ONLY)

    @cached_property
    def is_steady(self) -> bool:
        """Whether a subclass's code gets the same numbers at every step."""
        if type(self).run_rule is not Updater.run_rule:
            return False
        numbers = (getattr(self, name, None) for name in self._numbers if name not in _COUNTERS)
        return _COUNTERS.isdisjoint(self._numbers) and all(isinstance(each, int | float) for each in numbers)

    def run_rule(
        self, g: Elementwise, state: Sequence[Elementwise], iteration: int, epoch: int, t: int
    ) -> Sequence[Elementwise]:
        """The update and the new slots."""
        arguments = dict(zip(self.slots, state))  # noqa: B905 (the keyword is slow)
        for name in self._numbers:
            if name in _COUNTERS:
                arguments[name] = t if name == "t" else iteration if name == "iteration" else epoch
            else:
                arguments[name] = field_at(self, name, iteration, epoch)
        returned = self.rule(g, **arguments)
        results = returned if isinstance(returned, tuple) else (returned,)
        if len(results) != 1 + len(state):
            raise ConfigError(
                f"{type(self).__name__}.rule must return the update and then the slots {list(self.slots)}, "
                f"but it returned {len(results)} value(s)"
            )
        return results


class GradientUpdater:
    """An updater together with its state, which lives in your own array.

    [`Updater.instantiate`][confser.optim.Updater.instantiate] makes one.

    Args:
        config: The updater.

    Examples:
        >>> sgd = cs.Sgd(0.5, momentum=0.5).instantiate(velocity := np.empty(2))
        >>> gradient = np.array([2.0, 4.0])
        >>> sgd.apply(gradient, iteration=0)
        >>> gradient, velocity  # The gradient has become the update.
        (array([1., 2.]), array([2., 4.]))
    """

    def __init__(self, config: Updater) -> None:
        self.config = config
        self._state: dict[str, NDArray[Any]] = {}
        self._order: Order = "C"

    def set_state_view(
        self, view: NDArray[Any], shape: Sequence[int], order: Order = "C", initialize: bool = True
    ) -> None:
        """Keep the state in an array of yours.

        Args:
            view: A contiguous float32 or float64 array that holds each slot whole, one after the other.
            shape: The shape of the gradients, and so of each slot.
            order: The memory order of each slot, "C" or "F".
            initialize: Whether to put the slots' first values there. False keeps what the array holds.

        Raises:
            DataError: If the array has the wrong size, or is not writable or not contiguous.

        Examples:
            >>> adam = cs.Adam().instantiate()
            >>> adam.set_state_view(np.empty(12), (2, 3), "F")
            >>> adam.get_state()["m"].shape
            (2, 3)
        """
        slots, size = self.config.slots, prod(shape)
        if order not in ("C", "F", "c", "f"):
            raise DataError(f"the order must be 'C' or 'F', not {order!r}")
        if view.size != len(slots) * size:
            raise DataError(
                f"{type(self.config).__name__} needs {len(slots) * size} values for the slots {list(slots)} "
                f"of shape {tuple(shape)}, but the view has {view.size}"
            )
        _require_writable("the state view", view, contiguous=True)
        self._order = "F" if order.upper() == "F" else "C"
        rows = view.reshape(len(slots), size)
        self._state = {slot: rows[i].reshape(shape, order=self._order) for i, slot in enumerate(slots)}
        if initialize:
            self._initialize()

    def get_state(self) -> dict[str, NDArray[Any]]:
        """Each slot, as a view."""
        return dict(self._state)

    def set_state(self, slots: Mapping[str, NDArray[Any]], initialize: bool = False) -> None:
        """Copy slots into the state or, if there is none yet, keep the state in those very arrays.

        Args:
            slots: An array for each of the updater's slots, by name.
            initialize: Whether to set the slots to their first values afterwards.

        Raises:
            DataError: If the names, shapes or dtypes do not fit.
        """
        if set(slots) != set(self.config.slots):
            raise DataError(
                f"{type(self.config).__name__} has the slots {self.config.slots}, not {tuple(slots)}"
            )
        state = self._state or {slot: slots[slot] for slot in self.config.slots}
        for slot, array in state.items():
            _require_writable(f"slot {slot!r}", array, contiguous=not self._state)
            self._require_fit(f"slot {slot!r}", slots[slot], state)
        self._state = state
        # Copies, since the caller may hand back this updater's own slots under each other's names.
        for slot, values in {slot: np.array(slots[slot]) for slot in state}.items():
            np.copyto(state[slot], values.reshape(state[slot].shape, order=self._order))
        if initialize:
            self._initialize()

    def apply(
        self, gradient: NDArray[Any], iteration: int, epoch: int = 0, parameter: NDArray[Any] | None = None
    ) -> None:
        """Turn a gradient into the update, in place, and advance the state.

        Args:
            gradient: A writable array with the state's shape and dtype.
            iteration: How many steps came before this one.
            epoch: How many epochs are finished, for schedules that go by epoch.
            parameter: The parameter, for an updater that reads it, as AdamW does. It is not changed.

        Raises:
            DataError: If there is no state yet, the gradient does not fit it, or `parameter` is needed and
                missing.
        """
        updater, penalties = self.config, self.config.own_regularization()
        if updater.slots and not self._state:
            raise DataError(f"{type(updater).__name__} has no state yet: call set_state_view first")
        _require_writable("the gradient", gradient, contiguous=False)
        self._require_fit("the gradient", gradient, self._state)
        arrays = [array.ravel(self._order) for array in (gradient, *self._state.values())]
        if penalties:
            if parameter is None or parameter.shape != gradient.shape:
                raise DataError(f"{type(updater).__name__} needs `parameter`, of shape {gradient.shape}")
            arrays.append(parameter.astype(gradient.dtype, copy=False).ravel(self._order))
        program, constants = _recorded_update(updater, gradient.dtype).at(iteration, epoch, iteration + 1)
        with Uninterrupted():
            engine.prepare([(program, arrays, constants)])()
            if not np.may_share_memory(arrays[0], gradient):
                gradient[...] = arrays[0].reshape(gradient.shape, order=self._order)

    def _initialize(self) -> None:
        for slot, value in self.config.initial_state().items():
            self._state[slot].fill(value)

    @staticmethod
    def _require_fit(what: str, array: NDArray[Any], state: Mapping[str, NDArray[Any]]) -> None:
        for slot in state.values():
            same_shape = array.shape == slot.shape or (
                array.size == slot.size and 1 in (array.ndim, slot.ndim)
            )
            if not same_shape or array.dtype != slot.dtype:
                raise DataError(
                    f"{what} is {array.dtype}{array.shape}, but the state is {slot.dtype}{slot.shape}"
                )


class RecordedStep:
    """`function(iteration, epoch, t, *arrays)` for the engine. It is recorded once, unless a user's code gets
    numbers that change, on which it may branch. That takes longer than recording one step, so a step that
    `is_fleeting` waits until it is used again."""

    def __init__(
        self,
        function: Callable[..., Sequence[Elementwise]],
        arrays: int,
        dtype: np.dtype[Any],
        updater: Updater,
        penalties: Sequence[Regularization] = (),
        is_fleeting: bool = False,
    ) -> None:
        self._function, self._arrays, self._dtype = function, arrays, dtype
        self._updater, self._penalties = updater, penalties
        self._is_fleeting = is_fleeting

    def at(self, iteration: int, epoch: int, t: int) -> engine.Recording:
        is_fleeting, self._is_fleeting = self._is_fleeting, False
        if is_fleeting or self._for_all_steps is None:
            return self._record(iteration, epoch, t)
        program, constants = self._for_all_steps
        return program, constants(iteration, epoch, t)

    @cached_property
    def _for_all_steps(self) -> tuple[Upgradable, Callable[..., tuple[float, ...]]] | None:
        updater, penalties = self._updater, (*self._penalties, *self._updater.own_regularization())
        if all(map(_is_built_in, (updater, *penalties))) or (updater.is_steady and not penalties):
            arithmetic = Arithmetic(inputs=3)
            program, constants = self._record(*arithmetic.inputs)
            return program, arithmetic.function_for(constants)
        return None

    def _record(self, *counters: Any) -> engine.Recording:
        return engine.record(partial(self._function, *counters), self._arrays, self._dtype)


def _is_built_in(config: Config) -> bool:
    return type(config).__module__.startswith("confser.optim.")


@lru_cache(maxsize=64)
def _recorded_update(updater: Updater, dtype: np.dtype[Any]) -> RecordedStep:
    """Of the gradient, the slots and, if the updater has penalties, the parameter."""
    penalties = updater.own_regularization()

    def update(
        iteration: int, epoch: int, t: int, g: Elementwise, *others: Elementwise
    ) -> Sequence[Elementwise]:
        state, p = (others[:-1], others[-1]) if penalties else (others, None)
        return regularized_update(updater, penalties, g, p, state, iteration, epoch, t)

    return RecordedStep(update, 1 + len(updater.slots) + bool(penalties), dtype, updater)


def regularized_update(
    updater: Updater,
    penalties: Sequence[Regularization],
    g: Elementwise,
    p: Elementwise,
    state: Sequence[Elementwise],
    iteration: int,
    epoch: int,
    t: int,
) -> Sequence[Elementwise]:
    """The update and the new slots, with the penalties before and after the rule."""
    if not penalties:
        return updater.run_rule(g, state, iteration, epoch, t)
    coefficients = [field_at(penalty, "coefficient", iteration, epoch) for penalty in penalties]
    for penalty, c in zip(penalties, coefficients, strict=True):
        g = penalty.before_updater(g, p, c)
    update, *state = updater.run_rule(g, state, iteration, epoch, t)
    for penalty, c in zip(penalties, coefficients, strict=True):
        update = penalty.after_updater(update, p, c, updater.rate(iteration, epoch))
    return update, *state


def _require_writable(what: str, array: NDArray[Any], contiguous: bool) -> None:
    if not isinstance(array, np.ndarray) or array.dtype not in engine.DTYPES or not array.flags.writeable:
        raise DataError(f"{what} must be a writable float32 or float64 array")
    if contiguous and not array.flags.c_contiguous:
        raise DataError(f"{what} must be contiguous")
