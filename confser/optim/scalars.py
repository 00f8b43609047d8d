"""The numbers that settings are made of."""

import dataclasses
import math
import sys
from functools import cache, lru_cache
from typing import Annotated, Any, get_args

from marshmallow.validate import Range

from confser.optim.engine.numbers import each_step

Finite = Annotated[float, Range(min=-math.inf, max=math.inf, min_inclusive=False, max_inclusive=False)]
NotNegative = Annotated[float, Range(min=0, max=math.inf, max_inclusive=False)]
Positive = Annotated[float, Range(min=0, max=math.inf, min_inclusive=False, max_inclusive=False)]
Decay = Annotated[float, Range(min=0, max=1, max_inclusive=False)]
Count = Annotated[int, Range(min=1)]

Bounds = tuple[float, float]
"""The least and the greatest value that are allowed."""
ANY_FINITE: Bounds = -sys.float_info.max, sys.float_info.max


@cache
def bounds_of(cls: type[Any], name: str) -> Bounds:
    """What the `Range` of a field such as `Decay | Schedule` allows."""
    low, high = ANY_FINITE
    declared = {field.name: field.type for field in dataclasses.fields(cls)}.get(name)
    for mark in (mark for option in get_args(declared) for mark in get_args(option)):
        if isinstance(mark, Range) and mark.min is not None:
            low = max(low, mark.min if mark.min_inclusive else math.nextafter(mark.min, math.inf))
        if isinstance(mark, Range) and mark.max is not None:
            high = min(high, mark.max if mark.max_inclusive else math.nextafter(mark.max, -math.inf))
    return low, high


square_root = each_step(math.sqrt)


@each_step
def power(base: float, exponent: float) -> float:
    """`base ** exponent`, for use in your own updaters and schedules.

    Args:
        base: A number.
        exponent: One that is whole and not negative goes by repeated squaring, which gives the same bits on
            every platform. Others go through `math.pow`.

    Returns:
        The power.

    Examples:
        >>> cs.power(0.5, 3)
        0.125
    """
    remaining = int(exponent)
    if remaining != exponent or remaining < 0:
        return math.pow(base, exponent)
    result = 1.0
    for bit, square in _squares(base, remaining.bit_length()):
        if remaining & bit:
            result *= square
    return result


@lru_cache(maxsize=64, typed=True)
def _squares(base: float, count: int) -> list[tuple[int, float]]:
    squares = []
    for place in range(count):
        squares.append((1 << place, base))
        base *= base
    return squares
