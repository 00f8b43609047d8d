"""Translations of the vertices of a graph that hold no layer."""

from typing import Any

from confser import nn
from confser import preprocessors as pp
from confser.interop.dl4j.java import BUILT_IN, JavaObject, plain, translates
from confser.nn.core.shapes import spatial_axes

_EPSILON = 1e-8


@translates("MergeVertex")
def _merge(java: JavaObject) -> nn.Vertex:
    java.ignore("modified")
    axis = java.get("mergeAxis", 1)
    if (
        spatial_axes(java.input_type)
        and axis % (len(java.input_type.shape) + 1) != java.input_type.feature_axis
    ):
        raise java.error(f"confser merges along the features, but axis {axis} is one of time or space")
    return nn.Merge()


@translates("ElementWiseVertex")
def _element_wise(java: JavaObject) -> nn.Vertex:
    operations: dict[str, Any] = {
        "Add": "sum",
        "Subtract": "difference",
        "Product": "product",
        "Average": "average",
        "Max": "max",
    }
    return nn.ElementWise(java.choice("op", operations))


@translates("SubsetVertex")
def _subset(java: JavaObject) -> nn.Vertex:
    if java.input_type.feature_axis != 1:
        raise java.error("confser takes a subset of the features, but here axis 1 is one of time or space")
    return nn.Subset(java["from"], java["to"] + 1)


@translates("ReshapeVertex")
def _reshape(java: JavaObject) -> pp.InputPreProcessor:
    if java.get("reshapeOrder", "c") != "c" or java.get("maskShape"):
        raise java.error("confser reshapes in row-major order, and leaves masks as they are")
    return pp.Reshape(java["newShape"][1:])


@translates("L2NormalizeVertex")
def _l2_normalize(java: JavaObject) -> nn.Vertex:
    axes = list(range(1, len(java.input_type.shape) + 1))
    if sorted(java.get("dimension") or axes) != axes:
        raise java.error(f"confser normalizes over the axes {axes} together, not {java['dimension']}")
    return nn.L2Normalize(java.get("eps") or _EPSILON)


@translates("ReverseTimeSeriesVertex")
def _reverse(java: JavaObject) -> nn.Vertex:
    if java.get("maskArrayInputName") is None:
        java.caveat("with a feature mask, DL4J reverses the padding too, and confser leaves it in place")
    return nn.ReverseSteps()


BUILT_IN.update(
    StackVertex=plain(nn.Stack),
    UnstackVertex=plain(nn.Unstack, "from", "stackSize"),
    L2Vertex=lambda java: nn.Distance(java.get("eps") or _EPSILON),
    DuplicateToTimeSeriesVertex=plain(nn.RepeatSteps, ignored=["inputName"]),
    ScaleVertex=plain(nn.Scale, "scaleFactor"),
    ShiftVertex=lambda java: nn.Scale(1, java["shiftFactor"]),
    PoolHelperVertex=plain(nn.Cropping, before=1, after=0),
    LastTimeStepVertex=plain(nn.LastTimeStep, ignored=["maskArrayInputName"]),
)
