"""One step over flat buffers: normalization, penalties, rule and subtraction in one pass over each block."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from confser.checkpoint.flat import FlatViews
from confser.checkpoint.sharded_views import ShardedViews
from confser.optim import engine
from confser.optim.engine import Elementwise
from confser.optim.engine.blocked import PIECE
from confser.optim.gradients import Places, Sources
from confser.optim.layout import MASTER, locations, slots_of, working_dtype
from confser.optim.plan import Settings
from confser.optim.scaling import Scaling
from confser.optim.schedules import field_at
from confser.optim.selectors import Parameter
from confser.optim.sharding import Share
from confser.optim.updater import regularized_update

Adjust = Callable[[Settings], Settings]


class _Kind(NamedTuple):
    """What blocks must have in common to share one recording of the step."""

    settings_id: int
    dtype: np.dtype[Any]
    lag: int


@dataclass
class _Run:
    """Parameters of one kind and norm group that are neighbours in every buffer."""

    kind: _Kind
    settings: Settings
    group: int | None
    starts: list[tuple[Any, int]]  # of the gradient, the parameters, and each slot
    size: int = 0


class _Block(NamedTuple):
    group: int | None
    source: Hashable
    span: slice
    arrays: list[NDArray[Any]]  # the parameters (or their masters), then each slot
    values: NDArray[Any]  # the first of those, with the parts that other ranks update


class Stepper:
    """Steps the given parameters. It holds views and no values, so it can be made again at any time."""

    def __init__(
        self,
        parameters: Sequence[Parameter],
        plan: Mapping[str, Settings],
        params: FlatViews,
        state: FlatViews | ShardedViews,
        places: Places,
        lags: Mapping[str, int],
        share: Share | None,
    ) -> None:
        self._share = share
        parameters = [p for p in parameters if prod(p.shape)]
        self._scaling = Scaling(parameters, plan, places)
        self._kinds: dict[_Kind, tuple[Settings, list[_Block]]] = {}
        self._halves: list[tuple[NDArray[Any], NDArray[Any]]] = []
        for run in _runs(parameters, plan, params, state, places, lags, self._scaling.group_of):
            (source, start), (buffer, offset), *slots = run.starts
            values = params.buffers[buffer][offset : offset + run.size]
            if values.itemsize == 2:
                half, values = values, _part(state, *slots.pop(), slice(0, run.size))
                self._halves += [
                    (half[at : at + PIECE], values[at : at + PIECE]) for at in range(0, run.size, PIECE)
                ]
            own = share.within(buffer, offset, run.size) if share else slice(0, run.size)
            arrays = [values[own], *(_part(state, *slot, own) for slot in slots)]
            block = _Block(run.group, source, slice(start + own.start, start + own.stop), arrays, values)
            self._kinds.setdefault(run.kind, (run.settings, []))[1].append(block)
        self._constraints = [
            (constraint, _master(state, p) if p.dtype.itemsize == 2 else params[p.name])
            for p in parameters
            for constraint in plan[p.name].constraints
        ]

    def step(self, sources: Sources, iteration: int, epoch: int, adjust: Adjust | None = None) -> None:
        """Whatever can fail, such as a schedule or a rule, runs before the first value changes."""
        factors = self._scaling.factors(sources)
        jobs: list[engine.Job] = []
        for (_, dtype, lag), (settings, blocks) in self._kinds.items():
            scaled = blocks[0].group is not None
            current = adjust(settings) if adjust else settings
            function = partial(_step, current, scaled, iteration, epoch, max(1, iteration + 1 - lag))
            program, constants = engine.record(function, len(blocks[0].arrays) + 1, dtype)
            for group, source, span, arrays, _ in blocks:
                own = constants if group is None else (factors[group], *constants[1:])
                jobs.append((program, [*arrays, sources[source][span]], own))

        self._take_edits()
        if self._share is None:
            engine.run(jobs)
        else:
            engine.run([job for job in jobs if len(job[1][0])])
            self._share.complete()
        for constraint, values in self._constraints:
            constraint.apply(values)
        for half, master in self._halves:
            with np.errstate(over="ignore"):
                np.copyto(half, master, casting="unsafe")

    def penalty(self, iteration: int, epoch: int) -> float:
        self._take_edits()
        score = 0.0
        for settings, blocks in self._kinds.values():
            for penalty in settings.regularization:
                coefficient = field_at(penalty, "coefficient", iteration, epoch)
                for block in blocks:
                    score += penalty.score(block.values, coefficient)
        return score

    def _take_edits(self) -> None:
        for half, master in self._halves:
            take_edits(half, master)


def _part(state: FlatViews | ShardedViews, buffer: str, offset: int, span: slice) -> NDArray[Any]:
    start, stop = offset + span.start, offset + span.stop
    return (
        state.buffers[buffer][start:stop] if isinstance(state, FlatViews) else state.part(buffer, start, stop)
    )


def _master(state: FlatViews | ShardedViews, p: Parameter) -> Any:
    if isinstance(state, FlatViews):
        return state[p.name][MASTER]
    flat = _part(state, *locations(state)[p.name, MASTER], slice(0, prod(p.shape)))
    return flat.reshape(p.shape, order=p.order)


def take_edits(half: NDArray[Any], master: NDArray[Any]) -> None:
    """Where the caller has written to a half-precision parameter, make its master follow."""
    with np.errstate(over="ignore"):
        edited = master.astype(half.dtype).view(np.uint16) != half.view(np.uint16)
    if edited.any():
        np.copyto(master, half, where=edited)


def _step(
    settings: Settings, scaled: bool, iteration: int, epoch: int, t: int, p: Elementwise, *others: Elementwise
) -> Sequence[Elementwise]:
    *state, g = others
    if scaled:
        # The first constant, which each block replaces by the factor of its own group.
        g = g * 1.0
    if settings.gradient_normalization is not None:
        g = settings.gradient_normalization.rule(g)
    updater = settings.updater
    penalties = (*settings.regularization, *updater.own_regularization())
    update, *state = regularized_update(updater, penalties, g, p, state, iteration, epoch, t)
    return p - update, *state


def _runs(
    parameters: Sequence[Parameter],
    plan: Mapping[str, Settings],
    params: FlatViews,
    state: FlatViews | ShardedViews,
    places: Places,
    lags: Mapping[str, int],
    group_of: Mapping[str, int],
) -> list[_Run]:
    where = locations(params) | locations(state)
    runs: list[_Run] = []
    for name, shape, dtype, *_ in sorted(parameters, key=lambda parameter: where[parameter.name, None]):
        settings = plan[name]
        slots = (None, *slots_of(settings, half=dtype.itemsize == 2))
        starts = [places[name], *(where[name, slot] for slot in slots)]
        run = _Run(
            _Kind(id(settings), working_dtype(dtype), lags.get(name, 0)), settings, group_of.get(name), starts
        )
        if not runs or not _continues(runs[-1], run):
            runs.append(run)
        runs[-1].size += prod(shape)
    return runs


def _continues(run: _Run, following: _Run) -> bool:
    ends = [(buffer, start + run.size) for buffer, start in run.starts]
    return (run.kind, run.group, ends) == (following.kind, following.group, following.starts)
