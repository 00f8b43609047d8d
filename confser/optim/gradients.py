"""Gradients that a caller passes to `step`: checked, and read where they are if that is faster."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from math import isfinite, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from confser.checkpoint import FlatViews
from confser.errors import DataError, listing
from confser.optim.layout import allocate_grads, flatten, locations, working_dtype
from confser.optim.selectors import Parameter

# Flat arrays that hold gradients, and in which of them and where each parameter's gradient starts.
Sources = Mapping[Any, NDArray[Any]]
Places = Mapping[str, tuple[Hashable, int]]

# From here on, copying a gradient costs more than running its parameter as a block of its own.
LARGE = 1 << 14


def places_in(grads: FlatViews) -> Places:
    return {name: place for (name, _), place in locations(grads).items()}


def surely_finite(sources: Sources) -> bool:
    # One fast pass. Unlike `@`, vdot does not warn of an overflow, which only leads to a closer look.
    return all(isfinite(np.vdot(flat, flat)) for flat in sources.values())


def non_finite(sources: Sources, places: Places, parameters: Iterable[Parameter]) -> set[str]:
    """The names of the parameters whose gradients hold NaN or an infinity."""
    if surely_finite(sources):
        return set()
    found = ((p.name, prod(p.shape), *places[p.name]) for p in parameters)
    return {
        name for name, size, source, at in found if not np.isfinite(sources[source][at : at + size]).all()
    }


class GivenGradients:
    """Gathers small gradients in a buffer of its own, and hands large ones on as they are."""

    def __init__(
        self, parameters: Sequence[Parameter], params: FlatViews, state: Iterable[NDArray[Any]]
    ) -> None:
        self._parameters = {parameter.name: parameter for parameter in parameters}
        self._written = [*params.buffers.values(), *state]
        staging = allocate_grads([p for p in parameters if prod(p.shape) < LARGE], params)
        self._buffers = staging.buffers
        self._staged = dict(staging)
        large = {name: ((name,), 0) for name in self._parameters if name not in staging}
        self.places: Places = {**places_in(staging), **large}

    def gather(self, grads: Mapping[str, Any], optional: Collection[str]) -> Sources:
        """Check `grads`, which must cover all but the `optional` parameters, and return their sources."""
        if not isinstance(grads, (dict, Mapping)) or grads.keys() != self._parameters.keys():
            grads = self._with_known_names(flatten(grads), optional)
        sources: dict[Any, NDArray[Any]] = dict(self._buffers)
        problems = []
        for name, given in grads.items():
            try:
                parameter, gradient = self._parameters[name], np.asarray(given)
            except ValueError as error:
                raise DataError(f"the gradient of {name!r} is not an array: {error}") from error
            if gradient.shape != parameter.shape or gradient.dtype != parameter.dtype:
                problem = _misfit(parameter, given, gradient)
                if problem:
                    problems += [] if given is None and name in optional else [problem]
                    continue
            staged = self._staged.get(name)
            if staged is None:
                sources[name,] = self._flat(gradient, parameter)
            else:
                staged[...] = gradient
        if problems:
            raise DataError("; ".join(problems[:12]))
        return sources

    def _with_known_names(self, grads: dict[str, Any], optional: Collection[str]) -> dict[str, Any]:
        unknown = [name for name in grads if name not in self._parameters]
        missing = [name for name in self._parameters if name not in grads and name not in optional]
        problems = [f"there is no parameter for the gradient {listing(unknown)}"] if unknown else []
        problems += [f"the gradient of {listing(missing)} is missing"] if missing else []
        if problems:
            raise DataError("; ".join(problems))
        return grads

    def _flat(self, gradient: NDArray[Any], parameter: Parameter) -> NDArray[Any]:
        flat = gradient.astype(working_dtype(parameter.dtype), copy=False).ravel(parameter.order)
        changes_during_step = any(np.may_share_memory(flat, buffer) for buffer in self._written)
        return flat.copy() if changes_during_step or not flat.flags.aligned else flat


def _misfit(parameter: Parameter, given: Any, gradient: NDArray[Any]) -> str | None:
    if given is None:
        return f"the gradient of {parameter.name!r} is None"
    if not np.can_cast(gradient.dtype, np.float64, "same_kind"):
        return f"the gradient of {parameter.name!r} holds {gradient.dtype} values, not real numbers"
    if gradient.shape != parameter.shape:
        return f"the gradient of {parameter.name!r} has shape {gradient.shape}, not {parameter.shape}"
    return None
