"""Opens models saved by Deeplearning4j 0.4.0 to 1.0.0-M2.1, without a JVM."""

from confser.interop.dl4j import vertices  # noqa: F401 - adds its translations
from confser.interop.dl4j.files import kind_of, read_array, read_normalizer
from confser.interop.dl4j.java import JavaObject, register
from confser.interop.dl4j.layouts import Block
from confser.interop.dl4j.loading import load, read_config, read_weights
from confser.interop.dl4j.reports import ImportReport, report
from confser.interop.dl4j.stand_ins import (
    AlongFirstAxis,
    CompoundSchedule,
    ScaledSchedule,
    UnknownLoss,
    UnknownSchedule,
)

__all__ = [
    "AlongFirstAxis",
    "Block",
    "CompoundSchedule",
    "ImportReport",
    "JavaObject",
    "ScaledSchedule",
    "UnknownLoss",
    "UnknownSchedule",
    "kind_of",
    "load",
    "read_array",
    "read_config",
    "read_normalizer",
    "read_weights",
    "register",
    "report",
]
