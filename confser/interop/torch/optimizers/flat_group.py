"""One parameter group whose tensors are views of a confser optimizer's flat buffers."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import compress
from operator import attrgetter, is_, not_
from typing import Any

import torch
from numpy.typing import NDArray
from torch.autograd.graph import increment_version

from confser.errors import ConfigError, DataError
from confser.interop.torch.internals import copy_each
from confser.interop.torch.state.tensors import to_array, to_tensor
from confser.optim import L2, Optimizer, Schedule, Settings, Updater, WeightDecay
from confser.optim.gradients import LARGE, places_in
from confser.serial import replace

# torch's name for each setting that its schedulers or its users write, and the updater's.
_FIELDS = {"lr": "learning_rate", "eps": "epsilon", "momentum": "momentum", "weight_decay": "weight_decay"}
_OPTIONS = (*_FIELDS, "betas", "decoupled_weight_decay")
_SHOWN_RATE = "scheduled_lr"
_gradient_of, _is_sparse = attrgetter("grad"), attrgetter("is_sparse")


def options_of(updater: Updater) -> dict[str, Any]:
    """The updater's numbers, as a torch parameter group holds them. Schedules stay with the updater."""
    fields = {key: getattr(updater, field, None) for key, field in _FIELDS.items()}
    options: dict[str, Any] = {"lr": updater.rate(0), "weight_decay": 0.0}
    options |= {key: value for key, value in fields.items() if isinstance(value, int | float)}
    betas = getattr(updater, "beta1", None), getattr(updater, "beta2", None)
    return options | ({"betas": betas} if all(isinstance(beta, int | float) for beta in betas) else {})


def migrated_options(saved: Mapping[str, Any], updater: Updater) -> list[str]:
    """The numbers that a group steers, and that migrations changed on the way from the `saved` fields."""
    # Every group has these two, whether or not its updater did.
    before = {"learning_rate": None, "weight_decay": 0.0, **saved}
    numbers = {field: getattr(updater, field, None) for field in (*_FIELDS.values(), "beta1", "beta2")}
    return [
        field
        for field, number in numbers.items()
        if isinstance(number, int | float) and before.get(field, number) != number
    ]


def adjusted(settings: Settings, group: Mapping[str, Any]) -> Settings:
    """`settings` with the numbers that the parameter group holds now."""
    updater = settings.updater
    numbers = {field: group[key] for key, field in _FIELDS.items() if key in group}
    numbers |= zip(("beta1", "beta2"), group.get("betas", ()), strict=False)
    changes = {
        field: float(number)
        for field, number in numbers.items()
        if isinstance(getattr(updater, field, None), int | float)
    }
    regularization = settings.regularization
    if group["weight_decay"] and not hasattr(updater, "weight_decay"):
        penalty = WeightDecay if group.get("decoupled_weight_decay") else L2
        regularization = (*regularization, penalty(float(group["weight_decay"])))
    return settings._replace(updater=replace(updater, **changes), regularization=regularization)


def _is_small_vector(parameter: torch.Tensor) -> bool:
    return parameter.ndim == 1 and len(parameter) < LARGE and parameter.dtype == torch.float32


class FlatGroup:
    def __init__(self, group: dict[str, Any], names: list[str], settings: Settings) -> None:
        self.group, self.names, self.settings = group, names, settings
        self._params: list[torch.Tensor] = list(group["params"])
        for name, parameter in zip(names, self._params, strict=True):
            if not parameter.is_cpu:
                raise DataError(f"{name!r} is on {parameter.device}, but a FlatOptimizer runs on the CPU")
        # Most small parameters are vectors. They come first, so that one `cat` can gather their gradients.
        self._vectors = [_is_small_vector(parameter) for parameter in self._params]
        order = sorted(range(len(names)), key=self._vectors.__getitem__, reverse=True)
        self.flat = Optimizer(
            {names[at]: to_array(self._params[at]) for at in order},
            adjusted(settings, group).updater,
            regularization=settings.regularization,
            gradient_normalization=settings.gradient_normalization,
            constraints=settings.constraints,
        )
        self._values = [to_tensor(self.flat.params[name]) for name in names]
        self._grads = [to_tensor(self.flat.grads[name]) for name in names]
        self._others = list(map(not_, self._vectors))
        self._vector_grads = None
        if size := sum(map(len, compress(self._params, self._vectors))):
            _, start = places_in(self.flat.grads)[names[order[0]]]
            self._vector_grads = to_tensor(self.flat.grads.buffers["float32"][start : start + size])
        self._addresses = [value.data_ptr() for value in self._values]
        # Large gradients are read where backward left them, unless they need a cast or another order.
        self._large = {
            at
            for at, (value, grad) in enumerate(zip(self._values, self._grads, strict=True))
            if value.numel() >= LARGE and value.dtype == grad.dtype and value.is_contiguous()
        }
        self._current: tuple[list[Any], Settings] = [], settings
        self._reclaim_parameters()
        if self._scheduled:
            group[_SHOWN_RATE] = group["lr"] = settings.updater.rate(0)

    @property
    def _scheduled(self) -> bool:
        return isinstance(getattr(self.settings.updater, "learning_rate", None), Schedule)

    def slots(self) -> dict[torch.Tensor, dict[str, torch.Tensor]]:
        """Each parameter's state, as views."""
        return {
            parameter: {slot: to_tensor(array) for slot, array in self.flat.state[name].items()}
            for name, parameter in zip(self.names, self._params, strict=True)
        }

    def steps(self) -> list[int]:
        """How many steps each parameter has taken part in."""
        lags = self.flat.get_state()["lags"].value
        return [self.flat.iteration - lags.get(name, 0) for name in self.names]

    def set_steps(self, iteration: int, steps: list[int]) -> None:
        lags = {
            name: iteration - own for name, own in zip(self.names, steps, strict=True) if own != iteration
        }
        self.flat.set_state({"iteration": iteration, "epoch": self.flat.epoch, "lags": lags})

    def follow_options(self) -> bool:
        """Take up the group's numbers. True if that changed the slots, as a first momentum does."""
        options = [self.group.get(key) for key in _OPTIONS]
        options = [float(option) if isinstance(option, torch.Tensor) else option for option in options]
        if options == self._current[0]:
            return False
        settings = adjusted(self.settings, self.group)
        self._current = options, settings
        if settings.updater.slots == self.flat.config.updater.slots:
            return False
        steps = self.steps()
        self.flat.reconfigure(settings.updater)
        self.set_steps(self.flat.iteration, steps)
        return True

    def zero_grad(self, set_to_none: bool) -> None:
        if set_to_none:
            for parameter in self._params:
                parameter.grad = None
            return
        for buffer in self.flat.grads.buffers.values():
            buffer.fill(0)
        for parameter, view in zip(self._params, self._grads, strict=True):
            grad = parameter.grad
            if grad is not None and grad is not view:
                parameter.grad = view if view.dtype == parameter.dtype else grad.detach().zero_()

    def prepare_step(self, epoch: int) -> Callable[[], None]:
        """Check and gather everything, and return the step itself."""
        if self._scheduled and (self.group["lr"] != self.group[_SHOWN_RATE] or "initial_lr" in self.group):
            raise ConfigError(
                "the updater's learning rate is a Schedule, so nothing else may set group['lr']"
            )
        if list(map(torch.Tensor.data_ptr, self._params)) != self._addresses:
            self._reclaim_parameters()
        elsewhere, skip = self._gather()
        settings = self._current[1]
        self.flat.epoch = epoch
        return partial(self._step, self.flat.prepare_adjusted(lambda _: settings, elsewhere, skip), skip)

    def _gather(self) -> tuple[dict[str, NDArray[Any]], list[str]]:
        """Copy in the small gradients. Returns the others, and the names that have none."""
        grads = list(map(_gradient_of, self._params))
        if all(map(is_, grads, self._grads)):
            return {}, []
        chosen = [grad is not None for grad in grads]
        skip = [] if all(chosen) else list(compress(self.names, map(not_, chosen)))
        for name in compress(compress(self.names, chosen), map(_is_sparse, compress(grads, chosen))):
            raise DataError(f"the gradient of {name!r} is sparse; a FlatOptimizer needs dense ones")
        if self._vector_grads is not None and not skip:
            # cat refuses gradients that lie in the buffer already, and may shorten the view that it is given.
            with suppress(RuntimeError):
                joined = torch.cat(list(compress(grads, self._vectors)), out=self._vector_grads[:])
                chosen = self._others.copy() if len(joined) == len(self._vector_grads) else chosen
        elsewhere = {}
        for at in self._large:
            if chosen[at] and grads[at].dtype == self._grads[at].dtype:
                elsewhere[self.names[at]], chosen[at] = grads[at].detach().numpy().ravel(), False
        if any(chosen):
            copy_each(list(compress(self._grads, chosen)), list(compress(grads, chosen)))
        return elsewhere, skip

    def _step(self, update: Callable[[], None], skip: list[str]) -> None:
        update()
        idle = set(skip)
        increment_version(
            list(compress(self._params, (name not in idle for name in self.names))) if idle else self._params
        )
        if self._scheduled:
            self.group[_SHOWN_RATE] = self.group["lr"] = self._current[1].updater.rate(
                self.flat.iteration, self.flat.epoch
            )

    def _reclaim_parameters(self) -> None:
        """Make each parameter a view of the flat buffer, as it no longer is after `p.data = ...`."""
        for name, parameter, value in zip(self.names, self._params, self._values, strict=True):
            if (parameter.device, parameter.dtype, parameter.shape) != (
                value.device,
                value.dtype,
                value.shape,
            ):
                raise DataError(
                    f"{name!r} has changed its device, dtype or shape; convert the model first, "
                    "and then build the optimizer"
                )
            if parameter.data_ptr() != value.data_ptr():
                parameter.data = value.copy_(parameter.detach())
