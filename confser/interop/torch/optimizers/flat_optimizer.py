"""confser's updaters behind the `torch.optim` interface."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from confser.errors import CheckpointMismatchError, ConfigError
from confser.interop.torch.optimizers.flat_group import FlatGroup, options_of
from confser.interop.torch.optimizers.versions import STEPS, Upgrade, check_group, upgraded
from confser.interop.torch.state.module_table import table_of
from confser.optim import (
    ClipGlobalNorm,
    Constraint,
    GradientNormalization,
    OptimizerConfig,
    Regularization,
    Settings,
    Updater,
)
from confser.optim.interrupts import Writes
from confser.serial import to_dict
from confser.signals import Uninterrupted


class FlatOptimizer(torch.optim.Optimizer):
    """A torch optimizer that runs one of confser's updaters, on the CPU.

    The parameters become views of its flat buffers, so that a step takes a few calls however many they are. A
    parameter group may have its own `"updater"`, `"regularization"`, `"gradient_normalization"` and
    `"constraints"`. Its `"lr"`, `"betas"`, `"momentum"`, `"eps"` and `"weight_decay"` start as the updater's
    and are read on every step, so torch's schedulers work.

    Args:
        params: A module, or whatever torch's optimizers take.
        updater: The rule of the update, such as `cs.Adam(0.01)`.
        regularization: Penalties such as `cs.L2`, or `cs.WeightDecay`.
        gradient_normalization: A way to clip or rescale the gradients, such as `cs.ClipGlobalNorm`.
        constraints: Limits that the parameters are held to after each step, such as `cs.MaxNorm`.

    Raises:
        ConfigError: A setting is not valid, or `ClipGlobalNorm` would have to span several groups.
        DataError: A parameter is not on the CPU.

    Examples:
        >>> import torch
        >>> from confser.interop.torch import FlatOptimizer
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = FlatOptimizer([weight], cs.Sgd(0.25))
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.tolist()
        [0.75, 0.75]
    """

    iteration: int
    """How many steps it has taken."""
    epoch: int
    """For schedules that count epochs; the caller's loop sets it."""

    def __init__(
        self,
        params: torch.nn.Module | Iterable[Any],
        updater: Updater = OptimizerConfig.updater,
        *,
        regularization: Sequence[Regularization] = (),
        gradient_normalization: GradientNormalization | None = None,
        constraints: Sequence[Constraint] = (),
    ) -> None:
        self._settings = _checked(Settings(updater, regularization, gradient_normalization, constraints))
        self._groups: list[FlatGroup] = []
        self._writes = Writes()
        self.iteration = self.epoch = 0
        if isinstance(params, torch.nn.Module):
            params = table_of(params).parameters.items()
        super().__init__(params, options_of(updater))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group as in torch. It may have an `"updater"` and other settings of its own."""
        own = {key: param_group.pop(key) for key in Settings._fields if key in param_group}
        settings = _checked(self._settings._replace(**own))
        all_settings = [settings, *(group.settings for group in self._groups)]
        if self._groups and any(isinstance(s.gradient_normalization, ClipGlobalNorm) for s in all_settings):
            raise ConfigError(
                "ClipGlobalNorm cannot span parameter groups; call torch.nn.utils.clip_grad_norm_ instead"
            )
        for key, option in options_of(settings.updater).items():
            param_group.setdefault(key, option)
        # The defaults are those of the default updater, which need not be this group's.
        defaults, self.defaults = self.defaults, {}
        try:
            super().add_param_group(param_group)
        finally:
            self.defaults = defaults
        try:
            group = FlatGroup(param_group, _distinct_names(param_group), settings)
        except Exception:
            self.param_groups.pop()
            raise
        group.set_steps(self.iteration, [0] * len(group.names))
        self._groups.append(group)
        self.state.update(group.slots())

    def zero_grad(self, set_to_none: bool = True) -> None:
        """With `set_to_none=False` the gradients become views of the flat buffer that `step` reads."""
        for group in self._groups:
            group.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters from their gradients. A `closure` is called first, and its loss returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._writes.require_finished()
        with Uninterrupted():
            self._follow_options()
            with torch.no_grad():
                updates = [group.prepare_step(self.epoch) for group in self._groups]
            with self._writes:
                for update in updates:
                    update()
                self.iteration += 1
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with each group's settings and the counts of steps and epochs too."""
        self._writes.require_finished()
        self._follow_options()
        state = super().state_dict()
        steps = [count for group in self._groups for count in group.steps()]
        return {
            **state,
            "state": {number: {**state["state"][number], STEPS: count} for number, count in enumerate(steps)},
            "configs": [to_dict(OptimizerConfig(*group.settings)) for group in self._groups],
            "iteration": self.iteration,
            "epoch": self.epoch,
        }

    def check_state_dict(self, state_dict: dict[str, Any]) -> list[Upgrade | None]:
        """Refuse the state of other updaters or groups. Returns each group's state migration, if any."""
        if "configs" not in state_dict:
            raise CheckpointMismatchError(
                "this is not the state of a FlatOptimizer; load it into torch's, and call convert_optimizer"
            )
        sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        if sizes != (ours := [len(group.names) for group in self._groups]):
            raise CheckpointMismatchError(f"the saved groups have {sizes} parameters, and these have {ours}")
        return [check_group(group, number, state_dict) for number, group in enumerate(self._groups)]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take what `state_dict` gave. Other updaters or shapes raise a `CheckpointMismatchError`."""
        upgrades = self.check_state_dict(state_dict)
        pairs = list(zip(self._groups, state_dict["param_groups"], strict=True))
        states = [
            [upgraded(state_dict["state"][key], upgrade) for key in saved["params"]]
            for (_, saved), upgrade in zip(pairs, upgrades, strict=True)
        ]
        for group, slots in zip(self._groups, states, strict=True):
            for name, parameter, own in zip(group.names, group.group["params"], slots, strict=True):
                if any(slot != STEPS and own[slot].shape != parameter.shape for slot in own):
                    raise CheckpointMismatchError(f"the saved state of {name!r} has another shape")
        for group, saved in pairs:
            group.group.update({key: saved[key] for key in saved if key not in ("params", "param_names")})
        self.epoch = state_dict["epoch"]
        self.take_state(state_dict["iteration"], states)

    def fresh_state(self, parameters: Mapping[str, torch.Tensor]) -> dict[str, dict[str, Any]]:
        """For a restore: the state that these parameters have before their first step."""
        initial = {
            id(parameter): group.flat.config.updater.initial_state()
            for group in self._groups
            for parameter in group.group["params"]
        }
        return {
            name: {
                slot: torch.full_like(own, initial[id(each)].get(slot, 0))
                for slot, own in self.state[each].items()
            }
            | {STEPS: 0}
            for name, each in parameters.items()
        }

    def take_state(self, iteration: int, states: Sequence[Sequence[dict[str, Any]]]) -> None:
        """Copy in the step count and the slots of each parameter of each group."""
        self._follow_options()
        self.iteration = iteration
        for group, slots in zip(self._groups, states, strict=True):
            group.set_steps(iteration, [own[STEPS] for own in slots])
            for parameter, own in zip(group.group["params"], slots, strict=True):
                for slot in own.keys() - {STEPS}:
                    self.state[parameter][slot].copy_(own[slot])
        self._writes = Writes()

    def __reduce__(self) -> tuple[Any, ...]:
        # torch's way would copy the views one by one, and so cut them loose from the buffers.
        groups = [{**group.group, **group.settings._asdict()} for group in self._groups]
        return _rebuild, (groups, self._settings, self.state_dict())

    def _follow_options(self) -> None:
        for group in self._groups:
            if group.follow_options():
                self.state.update(group.slots())


def _checked(settings: Settings) -> Settings:
    config = OptimizerConfig(*settings)
    return Settings(*(getattr(config, field) for field in Settings._fields))


def _distinct_names(group: dict[str, Any]) -> list[str]:
    names = group.get("param_names", ())
    count = len(group["params"])
    return list(names) if len(set(names)) == count else [str(number) for number in range(count)]


def _rebuild(groups: list[dict[str, Any]], settings: Settings, state_dict: dict[str, Any]) -> FlatOptimizer:
    optimizer = FlatOptimizer(groups, **settings._asdict())
    optimizer.load_state_dict(state_dict)
    return optimizer
