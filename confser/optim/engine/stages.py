"""Cuts a recording where it cannot be compiled, as at `exp`, whose rounding is numpy's own."""

from typing import NamedTuple

import numpy as np

from confser.optim.engine.compiled import is_fusable
from confser.optim.engine.tracing import INPUT, Operation, Recorded


class Stage(NamedTuple):
    recorded: Recorded
    places: list[int]  # of its arrays among the recording's, which the extra ones follow
    is_fusable: bool


def stages_of(recorded: Recorded) -> tuple[list[Stage], int]:
    """Stages to run in order, and how many extra arrays they pass values on in."""
    operations, results = list(recorded.operations), list(recorded.results)
    inputs = operations.count(INPUT)
    # Each operation goes in the first stage that can have it. The even stages are the fusable ones.
    numbers = [0] * inputs
    for operation in operations[inputs:]:
        ready = max((numbers[operand] for operand in operation[1:] if operand >= 0), default=0)
        numbers.append(ready + ready % 2 if is_fusable(operation) else ready | 1)
    last = max(numbers)
    read = {operand for _, *operands in operations for operand in operands}
    for place, result in enumerate(results):
        if place in read and numbers[result] < last:
            # Its array is an input too, which a later stage may still need.
            operations.append((np.positive, result))
            numbers.append(last + last % 2)
            results[place] = len(operations) - 1

    place_of = {index: index for index in range(inputs)} | {result: at for at, result in enumerate(results)}
    extra = 0
    for (_, *operands), number in zip(operations, numbers, strict=True):
        for operand in operands:
            if operand >= 0 and numbers[operand] < number and operand not in place_of:
                place_of[operand] = inputs + extra
                extra += 1

    stages = []
    for number in sorted(set(numbers[inputs:])):
        own = {index: operations[index] for index in range(inputs, len(numbers)) if numbers[index] == number}
        stages.append(Stage(*_part(own, place_of, recorded.constants), number % 2 == 0))
    return stages, extra


def _part(
    own: dict[int, Operation], place_of: dict[int, int], constants: tuple[float, ...]
) -> tuple[Recorded, list[int]]:
    """These operations as a recording of their own, and the places of its arrays."""
    stored = [index for index in own if index in place_of]
    loaded = [at for _, *operands in own.values() for at in operands if at >= 0 and at not in own]
    places = list(dict.fromkeys(place_of[index] for index in (*stored, *loaded)))
    renumbered = {index: places.index(place_of[index]) for index in loaded}
    renumbered |= {index: at for at, index in enumerate(own, len(places))}
    operations = [
        (function, *(renumbered.get(at, at) for at in operands)) for function, *operands in own.values()
    ]
    results = tuple(renumbered[index] for index in stored)
    return Recorded((*[INPUT] * len(places), *operations), results, constants), places
