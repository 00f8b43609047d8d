"""Classes that use every kind of field, declared with postponed annotations."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, field
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from marshmallow.validate import Length, OneOf, Range
from numpy.typing import NDArray

from confser.errors import ConfigError
from confser.serial import Config, register


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Curve(Config):
    _: KW_ONLY
    label: str | None = None


@register("zoo.Flat")
class Flat(Curve):
    """The same value at every step."""

    value: float = 1


@register("zoo.Ramp", aliases=["zoo.Slope"])
class Ramp(Curve):
    start: Annotated[int, Range(min=0)]
    stop: int = 10
    then: Curve | None = None

    def validate(self):
        if self.stop <= self.start:
            raise ConfigError(f"stop ({self.stop}) must be after start ({self.start})")


@register("zoo.Step")
class Step(Config):
    rate: Annotated[float | Curve, Range(min=0)] = 0.1
    beta: Annotated[float, Range(min=0, max=1, max_inclusive=False), "How much is remembered."] = 0.9
    size: Annotated[int | tuple[int, ...], Range(min=1)] = 1
    slots: ClassVar[tuple[str, ...]] = ("m",)

    @cached_property
    def memory(self):
        return 1 / (1 - self.beta)


@register("zoo.Plan")
class Plan(Config):
    steps: Annotated[Sequence[Step], Length(min=1)]
    later: Later | None = None


@register("zoo.Later")
class Later(Config):
    inner: Later | Sequence[Later] | None = None


@register("zoo.Everything")
class Everything(Config):
    flag: bool = False
    count: int = 0
    number: float = 0.0
    either: float | int = 0
    text: str = ""
    blob: bytes = b""
    color: Color = Color.RED
    color_or_text: str | Color = "other"
    access: Access = Access.READ
    mode: Literal["same", "valid", 1, None] = "same"
    picked: Annotated[str, OneOf(["mean", "sum"])] = "mean"
    pair: tuple[int, str] = (0, "")
    padding: tuple[int, int] | tuple[int, int, int, int] = (0, 0)
    curves: Curve | Sequence[Curve] = Flat()
    by_step: Mapping[int, float] | None = None
    by_name: Mapping[str, Curve] | Curve | None = None
    by_pair: Mapping[tuple[int, int], Color] | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    dtype: np.dtype[Any] = np.dtype("float32")
    array: NDArray[Any] | None = None
    weights: NDArray[np.float32] | None = None
    half: np.float16 = np.float16(1)
    byte: np.uint8 = np.uint8(0)
