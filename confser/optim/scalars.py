"""The numbers that settings are made of."""

import math
from typing import Annotated

from marshmallow.validate import Range

Finite = Annotated[float, Range(min=-math.inf, max=math.inf, min_inclusive=False, max_inclusive=False)]
NotNegative = Annotated[float, Range(min=0, max=math.inf, max_inclusive=False)]
Positive = Annotated[float, Range(min=0, max=math.inf, min_inclusive=False, max_inclusive=False)]
Decay = Annotated[float, Range(min=0, max=1, max_inclusive=False)]
Count = Annotated[int, Range(min=1)]


def power(base: float, exponent: float) -> float:
    """`base ** exponent`. A whole exponent goes by squaring, which gives the same bits on every platform."""
    remaining = int(exponent)
    if remaining != exponent or remaining < 0:
        return math.pow(base, exponent)
    result = 1.0
    while remaining:
        if remaining & 1:
            result *= base
        base *= base
        remaining >>= 1
    return result
