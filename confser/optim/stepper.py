"""One step over flat buffers: normalization, penalties, rule and subtraction in one pass over each block."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from confser.checkpoint import FlatViews, ShardedViews
from confser.optim import engine
from confser.optim.engine import Elementwise
from confser.optim.engine.blocked import PIECE
from confser.optim.engine.norms import total
from confser.optim.gradients import Places, Sources
from confser.optim.layout import MASTER, locations, slots_of, working_dtype
from confser.optim.plan import Settings
from confser.optim.scaling import Scaling, multipliers
from confser.optim.schedules import field_at
from confser.optim.selectors import Parameter
from confser.optim.sharding import Shard
from confser.optim.updater import RecordedStep, regularized_update

Adjust = Callable[[Settings], Settings]


class _Kind(NamedTuple):
    """What blocks must have in common to use one recording of the step."""

    settings_id: int
    dtype: np.dtype[Any]
    lag: int


@dataclass
class _Segment:
    """Parameters of one kind and norm group that are neighbours in every buffer."""

    kind: _Kind
    settings: Settings
    group: int | None
    starts: list[tuple[Any, int]]  # of the gradient, the parameters, and each slot
    size: int = 0
    members: list[Parameter] = field(default_factory=list)


class _Block(NamedTuple):
    group: int | None
    source: Hashable
    span: slice
    arrays: list[NDArray[Any]]  # the parameters (or their masters), then each slot
    values: NDArray[Any]  # the first of those, with the parts that other ranks update
    sizes: tuple[int, ...]  # of each parameter in `values`
    in_fortran_order: list[tuple[slice, tuple[int, ...]]]  # the places and shapes of those that are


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
        shard: Shard | None,
    ) -> None:
        self._shard = shard
        parameters = [p for p in parameters if prod(p.shape)]
        self._scaling = Scaling(parameters, plan, places)
        self._kinds: dict[_Kind, tuple[Settings, list[_Block]]] = {}
        self._halves: list[tuple[NDArray[Any], NDArray[Any]]] = []
        for segment in _segments(parameters, plan, params, state, places, lags, self._scaling.group_of):
            (source, start), (buffer, offset), *slots = segment.starts
            values = params.buffers[buffer][offset : offset + segment.size]
            if values.itemsize == 2:
                half, values = values, _part(state, *slots.pop(), slice(0, segment.size))
                self._halves += [
                    (half[at : at + PIECE], values[at : at + PIECE]) for at in range(0, segment.size, PIECE)
                ]
            own = shard.within(buffer, offset, segment.size) if shard else slice(0, segment.size)
            arrays = [values[own], *(_part(state, *slot, own) for slot in slots)]
            sizes = tuple(prod(p.shape) for p in segment.members)
            in_fortran_order = [
                (slice(end - size, end), p.shape)
                for p, size, end in zip(segment.members, sizes, accumulate(sizes), strict=True)
                if p.order == "F"
            ]
            span = slice(start + own.start, start + own.stop)
            block = _Block(segment.group, source, span, arrays, values, sizes, in_fortran_order)
            self._kinds.setdefault(segment.kind, (segment.settings, []))[1].append(block)
        # By kind, and by how many factors they take.
        self._recorded: dict[tuple[_Kind, int], tuple[Settings, RecordedStep]] = {}
        self._has_penalties = any(settings.regularization for settings, _ in self._kinds.values())
        self._constraints = [
            (constraint, _master(state, p) if p.dtype.itemsize == 2 else params[p.name])
            for p in parameters
            for constraint in plan[p.name].constraints
        ]

    def prepare(
        self, sources: Sources, iteration: int, epoch: int, adjust: Adjust | None = None
    ) -> Callable[[], None]:
        """Do whatever can fail, such as a schedule or a rule, and return what changes the values."""
        factors = self._scaling.factors(sources)
        jobs: list[engine.Job] = []
        for kind, (settings, blocks) in self._kinds.items():
            _, dtype, lag = kind
            current, t = adjust(settings) if adjust else settings, max(1, iteration + 1 - lag)
            recordings: dict[int, engine.Recording] = {}
            for group, source, span, arrays, _, _, _ in blocks:
                scale = () if group is None else multipliers(factors[group], dtype)
                count = len(scale)
                if count not in recordings:
                    known = self._recorded.get((kind, count))
                    if known is None or known[0] is not current:
                        function, rules = (
                            partial(_step, current, count),
                            (current.updater, current.regularization),
                        )
                        # Settings that have changed may change at every step, as under torch's schedulers.
                        step = RecordedStep(function, len(arrays) + 1, dtype, *rules, known is not None)
                        known = current, step
                        self._recorded[kind, count] = known
                    recordings[count] = known[1].at(iteration, epoch, t)
                program, constants = recordings[count]
                if span.start < span.stop:
                    jobs.append((program, [*arrays, sources[source][span]], scale + constants[count:]))
        update = engine.prepare(jobs)
        return partial(self._write, update) if self._halves or self._shard or self._constraints else update

    def _write(self, update: Callable[[], None]) -> None:
        self._take_edits()
        update()
        if self._shard:
            self._shard.complete()
        for constraint, values in self._constraints:
            constraint.apply(values)
        for half, master in self._halves:
            with np.errstate(over="ignore"):
                np.copyto(half, master, casting="unsafe")

    def penalty(self, iteration: int, epoch: int) -> float:
        """Each parameter is summed on its own and in C order, so the layout leaves no trace."""
        if not self._has_penalties:
            return 0.0
        self._take_edits()
        terms: list[float] = []
        for settings, blocks in self._kinds.values():
            for penalty in settings.regularization:
                coefficient = field_at(penalty, "coefficient", iteration, epoch)
                for block in blocks:
                    terms += penalty.terms(_in_c_order(block), block.sizes, coefficient)
        return total(terms)

    def _take_edits(self) -> None:
        for half, master in self._halves:
            take_edits(half, master)


def _in_c_order(block: _Block) -> NDArray[Any]:
    values = block.values.copy() if block.in_fortran_order else block.values
    for span, shape in block.in_fortran_order:
        values[span].reshape(shape)[...] = block.values[span].reshape(shape, order="F")
    return values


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
    settings: Settings, scales: int, iteration: int, epoch: int, t: int, p: Elementwise, *others: Elementwise
) -> Sequence[Elementwise]:
    state, g = others[:-1], others[-1]
    for _ in range(scales):
        # The first constants, which each block replaces by the factor of its own group.
        g = g * 1.0
    if settings.gradient_normalization is not None:
        g = settings.gradient_normalization.rule(g)
    updater = settings.updater
    penalties = (*settings.regularization, *updater.own_regularization())
    results = regularized_update(updater, penalties, g, p, state, iteration, epoch, t)
    return p - results[0], *results[1:]


def _segments(
    parameters: Sequence[Parameter],
    plan: Mapping[str, Settings],
    params: FlatViews,
    state: FlatViews | ShardedViews,
    places: Places,
    lags: Mapping[str, int],
    group_of: Mapping[str, int],
) -> list[_Segment]:
    where = locations(params) | locations(state)
    segments: list[_Segment] = []
    for parameter in sorted(parameters, key=lambda parameter: where[parameter.name, None]):
        name, shape, dtype, *_ = parameter
        settings = plan[name]
        slots = (None, *slots_of(settings, half=dtype.itemsize == 2))
        starts = [places[name], *(where[name, slot] for slot in slots)]
        segment = _Segment(
            _Kind(id(settings), working_dtype(dtype), lags.get(name, 0)), settings, group_of.get(name), starts
        )
        if not segments or not _continues(segments[-1], segment):
            segments.append(segment)
        segments[-1].size += prod(shape)
        segments[-1].members.append(parameter)
    return segments


def _continues(segment: _Segment, following: _Segment) -> bool:
    ends = [(buffer, start + segment.size) for buffer, start in segment.starts]
    return (segment.kind, segment.group, ends) == (following.kind, following.group, following.starts)
