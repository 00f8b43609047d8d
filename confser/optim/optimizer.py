"""Named parameters, their gradients and their updater state, in flat buffers."""

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import field
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from confser.checkpoint.flat import FlatViews, Views
from confser.checkpoint.protocol import Blueprint, State, Stateful, StateUpgrade, Varying
from confser.checkpoint.sharded_views import ShardedViews
from confser.errors import ConfigError, DataError
from confser.optim import layout, transfer
from confser.optim.constraints import Constraint
from confser.optim.gradients import GivenGradients, places_in
from confser.optim.normalization import GradientNormalization
from confser.optim.plan import Rule, Settings, listing, resolve
from confser.optim.regularization import Regularization
from confser.optim.selectors import Parameter, usual_role_and_layer
from confser.optim.sharding import ArrayRanks, Share
from confser.optim.stepper import Adjust, Stepper
from confser.optim.transfer import StateReport
from confser.optim.updater import Updater
from confser.optim.updaters import Adam
from confser.serial import register, replace


@register("confser.OptimizerConfig")
class OptimizerConfig(Blueprint):
    """An optimizer's settings. `roles` and `layers` correct what the parameters' names suggest."""

    updater: Updater = Adam()
    regularization: Sequence[Regularization] = ()
    gradient_normalization: GradientNormalization | None = None
    constraints: Sequence[Constraint] = ()
    rules: Sequence[Rule] = ()
    roles: Mapping[str, str] = field(default_factory=dict)
    layers: Mapping[str, str] = field(default_factory=dict)

    def describe(self, arrays: Mapping[str, Any]) -> list[Parameter]:
        """The parameters that these arrays are."""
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
    """Updates named parameters, which it copies into flat buffers.

    `params[name]`, `grads[name]` and `state[name][slot]` are views of those buffers, and assigning to them
    copies. The keys of nested mappings are joined with slashes. The caller's loop sets `epoch`.
    """

    _lags: dict[str, int]  # how many of the steps so far each parameter's state has missed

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
        return self._iteration

    @iteration.setter
    def iteration(self, count: int) -> None:
        self._iteration = _checked_count("iteration", count)

    @property
    def epoch(self) -> int:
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
        return self._config

    @property
    def plan(self) -> Mapping[str, Settings]:
        """The settings of each parameter, after the rules."""
        return dict(self._plan)

    @property
    def params(self) -> FlatViews:
        return self._params

    @property
    def grads(self) -> FlatViews:
        """Where `step()` finds the gradients. They are not saved."""
        return self._grads

    @property
    def state(self) -> Views:
        """Once the optimizer is sharded this is a read-only copy, which every rank must ask for."""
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
        """Keep and update only this rank's part of the state. All ranks must step with equal gradients."""
        if isinstance(whole := self._state, FlatViews):
            self._adopt(self._config, self._plan, self._params, sharded := ShardedViews(whole.table, ranks))
            for key, start, values in sharded.held():
                values[...] = whole.buffers[key][start : start + len(values)]

    @cached_property
    def parameters(self) -> Sequence[Parameter]:
        return self._config.describe(self._params)

    def step(self, grads: Mapping[str, Any] | None = None, *, skip: Collection[str] = ()) -> None:
        """Update the parameters by `grads` or else by `self.grads`; neither is changed.

        Parameters named in `skip` sit this step out: they need no gradient, and neither they nor their
        state nor their count of steps moves.
        """
        skipped = frozenset(skip)
        stepper = self._stepper(skipped, gathered=grads is not None)
        sources = self._grads.buffers if grads is None else self._given.gather(grads, self._frozen | skipped)
        stepper.step(sources, self._iteration, self._epoch)
        self._count_step(skipped)

    def step_adjusted(
        self, adjust: Adjust, elsewhere: Mapping[str, NDArray[Any]], skip: Collection[str]
    ) -> None:
        """An unchecked `step`, for a framework that keeps the hyperparameters and some gradients itself.

        `adjust` maps the planned settings to this step's, which have the same slots, normalization and
        constraints. `elsewhere` holds gradients that are read instead of those in `self.grads`; they are
        flat, in the same order and dtype.
        """
        skipped = frozenset(skip)
        sources: dict[Any, NDArray[Any]] = dict(self._grads.buffers)
        sources |= {(name,): flat for name, flat in elsewhere.items()}
        self._stepper(skipped, elsewhere=frozenset(elsewhere)).step(
            sources, self._iteration, self._epoch, adjust
        )
        self._count_step(skipped)

    def penalty(self) -> float:
        """What the regularization adds to the loss, for the parameters as they are now."""
        return self._stepper(frozenset()).penalty(self._iteration, self._epoch)

    def non_finite_grads(self) -> list[str]:
        """The names of those of `self.grads` that hold NaN or an infinity. Cheap if there are none."""
        # One fast pass. Unlike `@`, vdot does not warn of an overflow, which only leads to a closer look.
        if all(math.isfinite(np.vdot(buffer, buffer)) for buffer in self._grads.buffers.values()):
            return []
        return [
            name for name, g in self._grads.items() if name not in self._frozen and not np.isfinite(g).all()
        ]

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
        """Change course. `settings` are the constructor's. State follows names, and the counters stay.

        Views of `params` and `grads` stay valid unless parameters or dtypes change; those of `state` do not.
        """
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
            "lags": Varying(dict(sorted(self._lags.items()))),
        }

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
        self._lags = dict(state["lags"])
        self._steppers.clear()

    def __reduce__(self) -> tuple[Any, ...]:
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
        for derived in ("parameters", "_grads", "_slots", "_frozen", "_given"):
            self.__dict__.pop(derived, None)
        self._config, self._plan, self._params, self._state = config, plan, params, state
        self._share = Share(plan, params, state) if isinstance(state, ShardedViews) else None
        self._steppers: dict[tuple[frozenset[str], bool, frozenset[str]], Stepper] = {}

    def _count_step(self, skipped: frozenset[str]) -> None:
        for name in skipped:
            self._lags[name] = self._lags.get(name, 0) + 1
        self._iteration += 1

    def _stepper(
        self, skipped: frozenset[str], gathered: bool = False, elsewhere: frozenset[str] = frozenset()
    ) -> Stepper:
        """It reads the gradients `gathered` from a caller, or else `self.grads` but for those `elsewhere`."""
        key = skipped, gathered, elsewhere
        if key not in self._steppers:
            if unknown := skipped - self._plan.keys():
                raise DataError(f"cannot skip {listing(sorted(unknown))}: there is no such parameter")
            # Lags have moved since any stepper with other skips was made.
            self._steppers = {each: stepper for each, stepper in self._steppers.items() if each[0] == skipped}
            idle = self._frozen | skipped
            if gathered:
                places = self._given.places
            else:
                places = {**places_in(self._grads), **{name: ((name,), 0) for name in elsewhere}}
            moving = [parameter for parameter in self.parameters if parameter.name not in idle]
            self._steppers[key] = Stepper(
                moving, self._plan, self._params, self._state, places, self._lags, self._share
            )
        return self._steppers[key]

    @cached_property
    def _grads(self) -> FlatViews:
        return layout.allocate_grads(self.parameters, self._params)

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
