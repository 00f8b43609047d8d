"""Turns an optimizer of `torch.optim` into a confser one that carries on from its state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import optim

from confser.errors import ConfigError
from confser.interop.torch.optimizers.flat_optimizer import FlatOptimizer
from confser.interop.torch.optimizers.versions import STEPS
from confser.optim import AdaDelta, AdaGrad, Adam, AdaMax, AMSGrad, Nadam, Nesterovs, RmsProp, Sgd, Updater

# The numbers that schedulers change stay in the parameter group, so the updaters need only the rest.
_UPDATERS: dict[type, Callable[[dict[str, Any]], Updater]] = {
    optim.SGD: lambda group: Nesterovs() if group["nesterov"] else Sgd(),
    optim.Adam: lambda group: AMSGrad() if group["amsgrad"] else Adam(),
    optim.AdamW: lambda group: AMSGrad() if group["amsgrad"] else Adam(),
    optim.Adamax: lambda group: AdaMax(),
    optim.NAdam: lambda group: Nadam(momentum_decay=group["momentum_decay"]),
    optim.Adagrad: lambda group: AdaGrad(initial_v=group["initial_accumulator_value"]),
    optim.Adadelta: lambda group: AdaDelta(rho=group["rho"]),
    optim.RMSprop: lambda group: RmsProp(rho=group["alpha"], centered=group["centered"]),
}
_SLOTS = {
    "momentum_buffer": "velocity",
    "exp_avg": "m",
    "grad_avg": "m",
    "exp_avg_sq": "v",
    "square_avg": "v",
    "sum": "v",
    "max_exp_avg_sq": "v_max",
    "exp_inf": "peak",
    "acc_delta": "delta",
}
_WITHOUT_COUNTERPART = ("maximize", "dampening", "lr_decay", "differentiable")


def convert_optimizer(optimizer: optim.Optimizer) -> FlatOptimizer:
    """Make a `FlatOptimizer` that goes on where one of torch's optimizers is, up to rounding.

    The two share their parameter groups, so schedulers that were made for the old one steer the new one.

    Args:
        optimizer: One of torch's own, with its parameters on the CPU. Do not step it afterwards.

    Returns:
        The new optimizer, with the old one's state.

    Raises:
        ConfigError: No updater matches its class or one of its options. The message lists the classes that do
            convert.

    Examples:
        >>> import torch
        >>> from confser.interop.torch import convert_optimizer
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = convert_optimizer(torch.optim.AdamW(model.parameters(), lr=0.01))
        >>> optimizer.param_groups[0]["lr"]
        0.01
    """
    if type(optimizer) not in _UPDATERS:
        known = ", ".join(kind.__name__ for kind in _UPDATERS)
        raise ConfigError(f"no updater matches {type(optimizer).__name__}; those that convert are {known}")
    for group in optimizer.param_groups:
        if options := [option for option in _WITHOUT_COUNTERPART if group.get(option)]:
            raise ConfigError(f"confser's updaters have no counterpart of {' or '.join(options)}")
    updaters = [_UPDATERS[type(optimizer)](group) for group in optimizer.param_groups]
    states = [
        [_state(optimizer.state.get(p, {})) for p in group["params"]] for group in optimizer.param_groups
    ]
    converted = None
    for group, updater in zip(optimizer.param_groups, updaters, strict=True):
        if type(optimizer) is optim.AdamW:
            group["decoupled_weight_decay"] = True
        if converted is None:
            converted = FlatOptimizer([group], updater)
        else:
            group["updater"] = updater
            converted.add_param_group(group)
    assert converted is not None  # torch builds no optimizer without a group.
    converted.take_state(max(state[STEPS] for group in states for state in group), states)
    # A scheduler would otherwise warn that its optimizer has not stepped.
    vars(optimizer)["_opt_called"] = True
    return converted


def _state(slots: dict[str, Any]) -> dict[str, Any]:
    tensors = {_SLOTS[key]: slot for key, slot in slots.items() if key in _SLOTS and torch.is_tensor(slot)}
    return {**tensors, STEPS: int(slots.get("step", 0))}
