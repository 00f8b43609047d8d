"""Named parameters, their gradients and their updater state, in flat buffers."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import field
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from confser.checkpoint import (
    Blueprint,
    FlatViews,
    Found,
    Peers,
    SavedModel,
    ShardedViews,
    State,
    Stateful,
    StateUpgrade,
    Varying,
    Views,
    nodes,
)
from confser.errors import ConfigError, DataError, listing
from confser.optim import layout, transfer
from confser.optim.constraints import Constraint
from confser.optim.edits import SavedParameters
from confser.optim.gradients import GivenGradients, Places, Sources, non_finite, places_in, surely_finite
from confser.optim.interrupts import HalfStep, Writes
from confser.optim.normalization import GradientNormalization
from confser.optim.plan import Rule, Settings, resolve
from confser.optim.regularization import Regularization
from confser.optim.selectors import Parameter, usual_role_and_layer
from confser.optim.sharding import ArrayRanks, Shard
from confser.optim.stepper import Adjust, Stepper
from confser.optim.transfer import StateReport
from confser.optim.updater import Updater
from confser.optim.updaters import Adam
from confser.serial import register, replace
from confser.signals import Uninterrupted

_NONE: frozenset[str] = frozenset()


@register("confser.OptimizerConfig")
class OptimizerConfig(Blueprint):
    """An optimizer's settings, without its values.

    `optimizer.config` gives one, and a checkpoint holds it.

    Args:
        updater: The update rule.
        regularization: Penalties on the parameters.
        gradient_normalization: How gradients are clipped or rescaled, if at all.
        constraints: Limits that are put on the parameters after each step.
        rules: Other settings for some parameters.
        roles: The roles of parameters whose names suggest another.
        layers: The layers of parameters whose names suggest another.

    Examples:
        >>> config = cs.OptimizerConfig(rules=[cs.Rule(cs.Role("bias"), updater=cs.Frozen())])
        >>> plan = config.plan({"weight": np.ones(2), "bias": np.ones(2)})
        >>> plan["weight"].frozen, plan["bias"].frozen
        (False, True)
    """

    updater: Updater = Adam()
    regularization: Sequence[Regularization] = ()
    gradient_normalization: GradientNormalization | None = None
    constraints: Sequence[Constraint] = ()
    rules: Sequence[Rule] = ()
    roles: Mapping[str, str] = field(default_factory=dict)
    layers: Mapping[str, str] = field(default_factory=dict)

    def describe(self, arrays: Mapping[str, Any]) -> list[Parameter]:
        """What selectors see of each of these named arrays."""
        unknown = [name for name in (*self.roles, *self.layers) if name not in arrays]
        if unknown:
            raise DataError(
                f"a role or a layer is given for {listing(unknown)}, but there is no such parameter"
            )
        parameters = []
        for name, array in arrays.items():
            role, layer = usual_role_and_layer(name)
            parameters.append(
                Parameter(
                    name,
                    array.shape,
                    layout.parameter_dtype(array.dtype, f"parameter {name!r}"),
                    "F" if array.flags.fnc else "C",
                    self.roles.get(name, role),
                    self.layers.get(name, layer),
                )
            )
        return parameters

    def plan(self, params: Mapping[str, Any]) -> dict[str, Settings]:
        """The settings of each of these parameters."""
        defaults = Settings(self.updater, self.regularization, self.gradient_normalization, self.constraints)
        if isinstance(params, FlatViews) and not self.rules and not self.constraints:
            # Spares a load the making of thousands of views.
            return dict.fromkeys(params.table.names, defaults)
        return resolve(self.describe(params), defaults, self.rules)

    def build(self, state: State) -> "Optimizer":
        params, slots = state["params"], state["state"]
        plan = self.plan(params)
        transfer.require_slots(plan, params, slots)
        if not isinstance(slots, FlatViews | ShardedViews):
            slots = transfer.laid_out(self.describe(params), plan, params, slots)
        optimizer = Optimizer.__new__(Optimizer)
        optimizer._adopt(self, plan, params, slots)
        optimizer.set_state(state)
        return optimizer

    def upgrade_state(self, state: State, upgrade: StateUpgrade) -> State:
        state = upgrade(self, state)
        upgraded = {}
        for parameter in self.describe(state["params"]):
            # The very object that was loaded: an equal one may stem from another version.
            chosen = [rule.updater for rule in self.rules if rule.selector.matches(parameter)]
            updater = [self.updater, *(one for one in chosen if isinstance(one, Updater))][-1]
            slots = dict(state["state"].get(parameter.name, {}))
            master = {layout.MASTER: slots.pop(layout.MASTER)} if layout.MASTER in slots else {}
            if slots := upgrade(updater, slots) | master:
                upgraded[parameter.name] = slots
        return {**state, "state": upgraded}


class Optimizer(Stateful):
    """Updates named numpy parameters, and can be saved and resumed bit for bit.

    It copies the parameters into flat buffers. `params[name]`, `grads[name]` and `state[name][slot]` are
    views of those buffers, and assigning to them copies. So compute with `opt.params`, not with the arrays
    that you passed in.

    A step normalizes the gradients, adds the penalties, runs the updater, subtracts the update and applies
    the constraints. A half-precision parameter is updated through a float32 copy, and a value that you write
    to the parameter replaces that copy. Threads and forked processes may each step their own optimizers, but
    one optimizer takes one step at a time.

    Args:
        params: Arrays of float16, bfloat16, float32 or float64, by name. The keys of nested mappings are
            joined with slashes.
        updater: The update rule.
        regularization: Penalties on the parameters.
        gradient_normalization: How gradients are clipped or rescaled, if at all.
        constraints: Limits that are put on the parameters after each step.
        rules: Other settings for some parameters. See [`Rule`][confser.optim.Rule].
        roles: The roles of parameters whose names suggest another. See [`Role`][confser.optim.Role].
        layers: The layers of parameters whose names suggest another.

    Raises:
        DataError: If a parameter is no array of floats, or `roles` or `layers` names an unknown one.
        ConfigError: If a rule matches no parameter, or a constraint's axes do not fit one.

    Examples:
        >>> opt = cs.Optimizer({"line": {"slope": np.zeros(1)}}, cs.Sgd(0.25))
        >>> for _ in range(2):
        ...     opt.step({"line/slope": 2 * (opt.params["line/slope"] - 4)})
        >>> cs.save("opt.h5", opt)
        >>> loaded = cs.load("opt.h5")
        >>> loaded.iteration, loaded.params["line/slope"]
        (2, array([3.]))
    """

    writes: Writes
    """Entered while a step changes the state, which meanwhile, and after an exception, cannot be saved."""
    _lags: dict[str, int]  # how many of the steps so far each parameter's state has missed
    _passed: tuple[Sources, Places, frozenset[str]] | None  # to the last step, and the names that it skipped
    _superseded: Collection[str] | None  # those of `grads` that were not finite when a step was passed others

    def __init__(
        self,
        params: Mapping[str, Any],
        updater: Updater = OptimizerConfig.updater,
        *,
        regularization: Sequence[Regularization] = (),
        gradient_normalization: GradientNormalization | None = None,
        constraints: Sequence[Constraint] = (),
        rules: Sequence[Rule] = (),
        roles: Mapping[str, str] | None = None,
        layers: Mapping[str, str] | None = None,
    ) -> None:
        config = OptimizerConfig(
            updater, regularization, gradient_normalization, constraints, rules, roles or {}, layers or {}
        )
        arrays = {name: layout.as_array(array, name) for name, array in layout.flatten(params).items()}
        parameters, plan = config.describe(arrays), config.plan(arrays)
        flat = transfer.filled(parameters, plan, arrays)
        self._adopt(config, plan, flat, layout.allocate_state(parameters, plan, flat))
        self.set_state({"iteration": 0, "epoch": 0, "lags": {}})

    @property
    def iteration(self) -> int:
        """How many steps have been taken. You may set it."""
        return self._iteration

    @iteration.setter
    def iteration(self, count: int) -> None:
        self._iteration = _checked_count("iteration", count)

    @property
    def epoch(self) -> int:
        """How many epochs are finished. Your loop sets it, for schedules that go by epoch."""
        return self._epoch

    @epoch.setter
    def epoch(self, count: int) -> None:
        self._epoch = _checked_count("epoch", count)

    @property
    def learning_rate(self) -> float:
        """The rate of the next step, for the parameters to which no rule gives another updater."""
        return self._config.updater.rate(self._iteration, self._epoch)

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        raise ConfigError(
            "the rate belongs to the updater: give it a schedule, or pass another to reconfigure"
        )

    @property
    def config(self) -> OptimizerConfig:
        """The settings, which only `reconfigure` changes."""
        return self._config

    @property
    def plan(self) -> Mapping[str, Settings]:
        """The settings of each parameter, after the rules."""
        return dict(self._plan)

    @property
    def params(self) -> FlatViews:
        """The parameters by name, as writable views."""
        return self._params

    @property
    def grads(self) -> FlatViews:
        """Where `step()` finds the gradients. They are not saved."""
        self._superseded = None
        return self._grads

    @property
    def state(self) -> Views:
        """The updater's slots, as `state[name][slot]`.

        Once the optimizer is sharded this is a read-only copy, which every rank must ask for.
        """
        if isinstance(self._state, FlatViews):
            return self._slots
        whole = self._state.gathered()
        for buffer in whole.buffers.values():
            buffer.flags.writeable = False
        return self._by_name(whole)

    def state_in_memory(self) -> list[NDArray[Any]]:
        """The flat arrays of state that this process holds."""
        if isinstance(self._state, FlatViews):
            return list(self._state.buffers.values())
        return [values for *_, values in self._state.held()]

    def shard(self, ranks: ArrayRanks) -> None:
        """Divide the updater's slots, and the work of a step, among the ranks of a job.

        Every rank must then step with the same gradients, already summed. Parameters stay whole on each.

        Args:
            ranks: The ranks, such as `cs.Mpi()`.
        """
        if isinstance(whole := self._state, FlatViews):
            self._adopt(self._config, self._plan, self._params, sharded := ShardedViews(whole.table, ranks))
            for key, start, values in sharded.held():
                values[...] = whole.buffers[key][start : start + len(values)]

    @cached_property
    def parameters(self) -> Sequence[Parameter]:
        """The name, shape, dtype, role and layer of each parameter."""
        return self._config.describe(self._params)

    def step(self, grads: Mapping[str, Any] | None = None, *, skip: Collection[str] = ()) -> None:
        """Update the parameters once. The gradients are not changed.

        If it raises one of the errors below, nothing has changed.

        Args:
            grads: The gradients, named or nested as the parameters are. Frozen parameters need none. By
                default they are read from `self.grads`.
            skip: The names of parameters that sit this step out. They need no gradient, and neither they nor
                their state nor their count of steps moves.

        Raises:
            DataError: If a gradient is missing, misshapen or unknown, or `skip` names no parameter.
            ConfigError: If a schedule leaves the range of its field, as with a negative rate.
            CheckpointError: If an earlier step was cut short while it wrote. Restore the optimizer.

        Examples:
            >>> opt = cs.Optimizer({"a": np.ones(1), "b": np.ones(1)}, cs.Sgd(0.5))
            >>> opt.step({"a": [1.0]}, skip=["b"])
            >>> opt.params["a"], opt.params["b"]
            (array([0.5]), array([1.]))
        """
        with Uninterrupted():
            self.prepare_step(grads, skip=skip)()

    def prepare_step(
        self, grads: Mapping[str, Any] | None = None, *, skip: Collection[str] = ()
    ) -> Callable[[], None]:
        """Check all that `step` checks, and return the rest of it, for a step that changes more than this."""
        skipped, self._passed = frozenset([skip] if isinstance(skip, str) else skip) if skip else _NONE, None
        stepper = self._stepper(skipped, grads is not None)
        if grads is None:
            sources: Sources = self._grads.buffers
            self._superseded = None
        else:
            sources = self._given.gather(grads, self._frozen | skipped)
            self._passed = sources, self._given.places, skipped
            if self._superseded is None:
                self._superseded = self._non_finite_in_buffers()
        return partial(self._write, stepper.prepare(sources, self._iteration, self._epoch), skipped)

    def step_adjusted(
        self, adjust: Adjust, elsewhere: Mapping[str, NDArray[Any]], skip: Collection[str]
    ) -> None:
        """An unchecked `step`, for a framework that keeps the hyperparameters and some gradients itself.

        `adjust` maps the planned settings to this step's, which have the same slots, normalization and
        constraints. `elsewhere` holds gradients that are read instead of those in `self.grads`; they are
        flat, in the same order and dtype.
        """
        with Uninterrupted():
            self.prepare_adjusted(adjust, elsewhere, skip)()
            sources, places = self._with_others(elsewhere), self._places(elsewhere)
            self._passed, self._superseded = (sources, places, frozenset(skip)), set(elsewhere)

    def prepare_adjusted(
        self, adjust: Adjust, elsewhere: Mapping[str, NDArray[Any]], skip: Collection[str]
    ) -> Callable[[], None]:
        """As `prepare_step`, for `step_adjusted`. It keeps no reference to the gradients `elsewhere`."""
        skipped = frozenset(skip)
        stepper = self._stepper(skipped, elsewhere=frozenset(elsewhere))
        update = stepper.prepare(self._with_others(elsewhere), self._iteration, self._epoch, adjust)
        return partial(self._write, update, skipped)

    def penalty(self) -> float:
        """What the regularization adds to the loss, for the parameters as they are now.

        Examples:
            >>> cs.Optimizer({"w": np.array([3.0, 4.0])}, regularization=[cs.L2(0.5)]).penalty()
            6.25
        """
        return self._stepper(_NONE).penalty(self._iteration, self._epoch)

    def non_finite_grads(self, *, passed: bool = True) -> list[str]:
        """Find the gradients that hold NaN or an infinity. It is cheap if there are none.

        It looks at those of the last step, however they were passed, and at any put in `self.grads` since.
        `step` keeps large gradient arrays without copying them, so call this before you reuse those.

        Args:
            passed: False looks at `self.grads` alone.

        Returns:
            The names of their parameters.

        Examples:
            >>> opt = cs.Optimizer({"a": np.ones(1), "b": np.ones(1)})
            >>> opt.grads["b"] = np.nan
            >>> opt.non_finite_grads()
            ['b']
        """
        names = self._non_finite_in_buffers()
        if passed and self._passed:
            sources, places, skipped = self._passed
            read = (p for p in self.parameters if p.name not in self._frozen and p.name not in skipped)
            names = names.difference(self._superseded or ()) | non_finite(sources, places, read)
        return [name for name in self._plan if name in names] if names else []

    def reconfigure(
        self,
        updater: Updater | None = None,
        *,
        dtype: DTypeLike | Mapping[str, DTypeLike] | None = None,
        add: Mapping[str, Any] | None = None,
        drop: Collection[str] = (),
        rename: Mapping[str, str] | None = None,
        **settings: Any,
    ) -> StateReport:
        """Change the settings or the parameters in the middle of a run.

        The counters stay, and each parameter keeps the slots that its new updater can use. It warns if one
        that remains loses a slot. Views of `params` and `grads` stay valid unless parameters or dtypes
        change. Views of `state` do not.

        Args:
            updater: The new update rule, if it changes.
            dtype: A new dtype for all parameters, or for some by name.
            add: New parameters, by name.
            drop: The names of parameters to remove.
            rename: New names, under the present ones. State follows its parameter.
            **settings: Other keyword arguments of the constructor, such as `rules`.

        Returns:
            Which slots were kept, started afresh and dropped.

        Raises:
            DataError: If a name is unknown or would be used twice, or a value is too large for the new dtype.
            ConfigError: If a setting is invalid, or a rule no longer matches any parameter.

        Examples:
            >>> opt = cs.Optimizer({"old": np.ones(2)}, cs.Adam(0.1))
            >>> report = opt.reconfigure(cs.Adam(0.01), rename={"old": "body"}, add={"head": np.ones(3)})
            >>> report.kept, report.reset
            ({'body': ('m', 'v')}, {'head': ('m', 'v')})
        """
        self.writes.require_finished()
        arrays, former = transfer.edited(self._params, add or {}, drop, rename or {})
        for labels in ("roles", "layers"):
            given = getattr(self._config, labels)
            settings.setdefault(labels, {name: given[old] for name, old in former.items() if old in given})
        config = replace(self._config, updater=updater or self._config.updater, **settings)
        before = self._state
        old_state = self._by_name(before if isinstance(before, FlatViews) else before.gathered())
        arrays = transfer.at_full_precision(arrays, former, old_state)
        parameters = transfer.retyped(config.describe(arrays), former, self._params, dtype)
        plan = config.plan(arrays)

        same_params = not (add or drop or rename) and [p[:3] for p in parameters] == [
            p[:3] for p in self.parameters
        ]
        params = self._params if same_params else transfer.filled(parameters, plan, arrays)
        state = layout.allocate_state(parameters, plan, params)
        report = transfer.carry_over(self._plan, old_state, plan, params, state, former, arrays)
        report.warn_of_losses(former.values())

        # New state corrects its bias from its own first step.
        lags = {name: self._lags.get(old, 0) for name, old in former.items()}
        lags |= {name: self.iteration for name in report.reset if name not in report.kept}
        grads = self.__dict__.get("_grads") if same_params else None
        with Uninterrupted(), self.writes:
            self._adopt(config, plan, params, state)
            if isinstance(before, ShardedViews):
                self.shard(cast(ArrayRanks, before.ranks))
            self._lags = {name: lag for name, lag in lags.items() if lag}
            if grads is not None:
                self._grads = grads
        return report

    def blueprint(self) -> OptimizerConfig:
        return self._config

    def get_state(self) -> State:
        return {
            "params": self._params,
            "state": self._state,
            "iteration": self._iteration,
            "epoch": self._epoch,
            "lags": Varying(HalfStep() if self.writes.unfinished else dict(sorted(self._lags.items()))),
        }

    def saved_model(self, found: Found, peers: Peers) -> SavedModel | None:
        """The saved parameters as `restore` edits them, with each one's state following it."""
        is_ours = (
            isinstance(found.node, nodes.ObjectNode) and found.node.children.keys() == self.get_state().keys()
        )
        return SavedParameters(found, peers) if is_ours else None

    def check_state(self, state: State) -> None:
        lags = {} if isinstance(state["lags"], HalfStep) else state["lags"]
        counts = [state["iteration"], state["epoch"], *(lags.values() if isinstance(lags, dict) else [None])]
        if not all(type(count) is int and count >= 0 for count in counts):
            raise DataError("the saved iteration, epoch or skipped steps are no counts")

    def check_orders(self, names: Collection[str]) -> None:
        if names and (
            summed := [
                p.name for p in self.parameters if p.name in names and self._plan[p.name].takes_norm(p)
            ]
        ):
            raise DataError(
                f"{listing(summed)} was saved in the other memory order, in which norms round differently; "
                "make the optimizer from arrays in the saved order (C or Fortran), or use load"
            )

    def set_state(self, state: State) -> None:
        self.iteration, self.epoch = state["iteration"], state["epoch"]
        # A restore of only a part leaves the rest half stepped.
        if not isinstance(state["lags"], HalfStep):
            self._lags, self.writes = dict(state["lags"]), Writes()
        self._steppers.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        self.writes.require_finished()
        return self._config.build, ({**self.get_state(), "lags": self._lags},)

    def __repr__(self) -> str:
        return f"<Optimizer of {len(self._plan)} parameters at step {self.iteration}: {self.config.updater}>"

    def _adopt(
        self,
        config: OptimizerConfig,
        plan: dict[str, Settings],
        params: FlatViews,
        state: FlatViews | ShardedViews,
    ) -> None:
        for derived in ("parameters", "_grads", "_grad_places", "_slots", "_frozen", "_given"):
            self.__dict__.pop(derived, None)
        self._config, self._plan, self._params, self._state = config, plan, params, state
        self._passed, self._superseded = None, None
        self._shard = Shard(plan, params, state) if isinstance(state, ShardedViews) else None
        self._steppers: dict[tuple[frozenset[str], bool, frozenset[str]], Stepper] = {}

    def _write(self, update: Callable[[], None], skipped: frozenset[str]) -> None:
        with self.writes:
            update()
            for name in skipped:
                self._lags[name] = self._lags.get(name, 0) + 1
            self._iteration += 1

    def _non_finite_in_buffers(self) -> set[str]:
        if "_grads" not in self.__dict__ or surely_finite(self._grads.buffers):
            return set()
        moving = (p for p in self.parameters if p.name not in self._frozen)
        return non_finite(self._grads.buffers, self._grad_places, moving)

    def _with_others(self, elsewhere: Mapping[str, NDArray[Any]]) -> Sources:
        return {**self._grads.buffers, **{(name,): flat for name, flat in elsewhere.items()}}

    def _places(self, elsewhere: Collection[str]) -> Places:
        return {**self._grad_places, **{name: ((name,), 0) for name in elsewhere}}

    def _stepper(
        self, skipped: frozenset[str], gathered: bool = False, elsewhere: frozenset[str] = _NONE
    ) -> Stepper:
        """It reads the gradients `gathered` from a caller, or else `self.grads` but for those `elsewhere`."""
        self.writes.require_finished()
        key = skipped, gathered, elsewhere
        if key not in self._steppers:
            if unknown := skipped - self._plan.keys():
                raise DataError(f"cannot skip {listing(sorted(unknown))}: there is no such parameter")
            # Lags have moved since any stepper with other skips was made.
            self._steppers = {each: stepper for each, stepper in self._steppers.items() if each[0] == skipped}
            idle = self._frozen | skipped
            places = self._given.places if gathered else self._places(elsewhere)
            moving = [parameter for parameter in self.parameters if parameter.name not in idle]
            self._steppers[key] = Stepper(
                moving, self._plan, self._params, self._state, places, self._lags, self._shard
            )
        return self._steppers[key]

    @cached_property
    def _grads(self) -> FlatViews:
        return layout.allocate_grads(self.parameters, self._params)

    @cached_property
    def _grad_places(self) -> Places:
        return places_in(self._grads)

    @cached_property
    def _slots(self) -> Views:
        return self._by_name(cast(FlatViews, self._state))

    def _by_name(self, state: FlatViews) -> Views:
        return Views({name: state.get(name, Views({})) for name in self._plan})

    @cached_property
    def _frozen(self) -> frozenset[str]:
        return frozenset(name for name, settings in self._plan.items() if settings.frozen)

    @cached_property
    def _given(self) -> GivenGradients:
        return GivenGradients(self.parameters, self._params, self.state_in_memory())


def _checked_count(name: str, count: int) -> int:
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 0:
        raise DataError(f"the {name} is a whole number from 0 up, not {count!r}")
    return operator.index(count)
