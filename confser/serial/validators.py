"""Runs marshmallow's validators, with messages that name the value."""

from collections.abc import Callable, Sized
from typing import Any

import numpy as np
from marshmallow import ValidationError
from marshmallow.validate import Length, OneOf, Range

from confser.serial.problems import mismatch, show, suggest
from confser.serial.values import Record, children, is_record


def apply_validator(validator: Callable[[Any], Any], value: Any) -> None:
    if isinstance(validator, Range):
        _apply_range(validator, value)
        return
    if isinstance(value, Record) and value._is_opaque:
        return
    if isinstance(validator, Length) and not isinstance(value, Sized):
        return  # The other side of a union such as `Loss | Sequence[Loss]`.
    try:
        verdict = validator(value)
    except ValidationError as error:
        if isinstance(validator, OneOf) and validator.error == OneOf.default_message:
            words = [choice for choice in validator.choices if isinstance(choice, str)]
            raise mismatch(value, f"one of {validator.choices_text}{suggest(value, words)}") from None
        raise ValidationError(f"{show(value)} is refused: {error}") from None
    except (ValueError, TypeError) as error:
        raise ValidationError(f"{show(value)} is refused: {error}") from error
    # marshmallow's own validators return the value, which may be False.
    if (verdict is False or verdict is np.False_) and verdict is not value:
        raise mismatch(value, f"accepted by {getattr(validator, '__name__', validator)}")


def _apply_range(bounds: Range, value: Any) -> None:
    """Bound every number in the value, so that one `Range` serves `int | Sequence[int]`."""
    if isinstance(value, float | int | np.floating | np.integer):
        if violated := _violated_bound(bounds, value):
            if bounds.error:
                violated += ": " + bounds.error.format(input=value, min=bounds.min, max=bounds.max)
            raise mismatch(value, violated)
    elif isinstance(value, np.ndarray):
        for extreme in (value.min(), value.max()) if value.size else ():
            _apply_range(bounds, extreme.item())
    elif not is_record(value):
        for key, item in children(value):
            try:
                _apply_range(bounds, item)
            except ValidationError as error:
                raise ValidationError({key: error.messages}) from None


def _violated_bound(bounds: Range, number: Any) -> str:
    # Each test asks whether the number is inside, because NaN passes marshmallow's test for being outside.
    low, high = bounds.min, bounds.max
    if low is not None and not (number >= low if bounds.min_inclusive else number > low):
        return f"at least {low}" if bounds.min_inclusive else f"above {low}"
    if high is not None and not (number <= high if bounds.max_inclusive else number < high):
        return f"at most {high}" if bounds.max_inclusive else f"below {high}"
    return ""
