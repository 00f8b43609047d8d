"""Activation functions. Each keeps its input's dtype, and overflows only where its true value does."""

# numpy types most arithmetic on arrays of any dtype as Any.
# mypy: disable-error-code="no-any-return"

import math
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from marshmallow.validate import Range
from numpy.typing import NDArray

from confser.errors import ConfigError
from confser.nn.functions.special import NORMAL_LIMIT, normal_cdf, sigmoid, softplus
from confser.preprocessors.workspace import Array
from confser.serial import Config, register

__all__ = [
    "ELU",
    "GELU",
    "SELU",
    "Activation",
    "Cube",
    "HardSigmoid",
    "HardTanh",
    "Identity",
    "LeakyReLU",
    "Mish",
    "RReLU",
    "RationalTanh",
    "ReLU",
    "ReLU6",
    "RectifiedTanh",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Softsign",
    "Swish",
    "Tanh",
    "ThresholdedReLU",
]

AtLeastZero = Annotated[float, Range(min=0)]
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


class Activation(Config):
    """The base of the functions a = f(z) that follow a layer.

    The built-in ones keep their input's dtype. Their defaults, and their slopes at corners, agree with torch.
    An elementwise subclass need only define `value` and `slope`.

    Attributes:
        needs_input: False where `backward` reads only `a`, so that `forward` may overwrite `z`.

    Examples:
        >>> @cs.register("acme.Sine")
        ... class Sine(cs.Activation):
        ...     def value(self, z):
        ...         return np.sin(z)
        ...
        ...     def slope(self, z, a):
        ...         return np.cos(z)
        >>> Sine().forward(np.array([0, np.pi / 2]))
        array([0., 1.])
    """

    # False where `backward` reads only `a`, so that `forward` may overwrite `z`.
    needs_input: ClassVar[bool] = True

    def value(self, z: Array) -> Array:
        """The function itself, for each entry of `z`."""
        raise NotImplementedError

    def slope(self, z: Array, a: Array) -> Array:
        """The derivative at `z`, where the value is `a`."""
        raise NotImplementedError

    def forward(self, z: Array, axis: int = -1, out: Array | None = None) -> Array:
        """Apply the function.

        Args:
            z: The input.
            axis: The feature axis, which only `Softmax` needs.
            out: Where to write the result. It may be `z`.

        Returns:
            The result. Without `out` it is a new array, except that `Identity` returns `z` itself.
        """
        return _store(self.value(z).astype(z.dtype, copy=False), out)

    def backward(
        self, z: Array, a: Array, gradient: Array, axis: int = -1, out: Array | None = None
    ) -> Array:
        """Turn the gradient of the result into that of the input.

        Args:
            z: The input of `forward`.
            a: Its result.
            gradient: The gradient of `a`.
            axis: The feature axis.
            out: Where to write the result. It may be one of the other arguments.

        Returns:
            The gradient of `z`.
        """
        return _scaled(gradient, self.slope(z, a), out)

    def in_training(self, rng: np.random.Generator, z: Array) -> "Activation":
        """The activation to use for one training pass over `z`, forward and backward."""
        return self


def _store(result: Array, out: Array | None) -> Array:
    if out is None or out is result:
        return result
    np.copyto(out, result)
    return out


def _scaled(gradient: Array, slope: Array, out: Array | None) -> Array:
    out = np.empty_like(gradient) if out is None else out
    return np.multiply(gradient, slope, out=out, dtype=out.dtype.type)


@register("confser.Identity")
class Identity(Activation):
    """Leaves its input as it is: `z`."""

    needs_input: ClassVar[bool] = False

    def forward(self, z: Array, axis: int = -1, out: Array | None = None) -> Array:
        return _store(z, out)

    def backward(
        self, z: Array, a: Array, gradient: Array, axis: int = -1, out: Array | None = None
    ) -> Array:
        return _store(gradient, out)


@register("confser.Sigmoid")
class Sigmoid(Activation):
    """`σ(z) = 1 / (1 + exp(−z))`."""

    needs_input: ClassVar[bool] = False

    def forward(self, z: Array, axis: int = -1, out: Array | None = None) -> Array:
        return sigmoid(z, out=out)

    def slope(self, z: Array, a: Array) -> Array:
        slope = 1 - a
        slope *= a
        return slope


@register("confser.Tanh")
class Tanh(Activation):
    """`tanh(z)`."""

    needs_input: ClassVar[bool] = False

    def forward(self, z: Array, axis: int = -1, out: Array | None = None) -> Array:
        return np.tanh(z, out=out)

    def slope(self, z: Array, a: Array) -> Array:
        return 1 - a * a


@register("confser.Softmax")
class Softmax(Activation):
    """`exp(z) / Σ exp(z)` along the feature axis."""

    needs_input: ClassVar[bool] = False

    def forward(self, z: Array, axis: int = -1, out: Array | None = None) -> Array:
        with np.errstate(over="ignore"):
            result: Array = np.subtract(z, z.max(axis, keepdims=True), out=out)
        np.exp(result, out=result)
        result /= result.sum(axis, keepdims=True)
        return result

    def backward(
        self, z: Array, a: Array, gradient: Array, axis: int = -1, out: Array | None = None
    ) -> Array:
        return _scaled(gradient - (gradient * a).sum(axis, keepdims=True), a, out)


@register("confser.ReLU")
class ReLU(Activation):
    """The rectifier, `max(z, 0)`.

    In general it is `z` from the threshold up and `negative_slope·(z − threshold)` below it.

    Args:
        threshold: Where the input starts to pass.
        negative_slope: The slope below the threshold.
        max_value: A cap on the result, if any.

    Examples:
        >>> cs.ReLU(max_value=4).forward(np.array([-1.0, 2.0, 5.0])).round(4).tolist()
        [0.0, 2.0, 4.0]
    """

    threshold: AtLeastZero = 0.0
    negative_slope: AtLeastZero = 0.0
    max_value: float | None = None
    needs_input: ClassVar[bool] = False

    def validate(self) -> None:
        if self.max_value is not None and self.max_value <= self.threshold:
            raise ConfigError(f"max_value: {self.max_value} is not above the threshold, {self.threshold}")

    def forward(self, z: Array, axis: int = -1, out: Array | None = None) -> Array:
        if self.threshold or self.negative_slope:
            a = _store(np.where(z >= self.threshold, z, self.negative_slope * (z - self.threshold)), out)
        else:
            a = np.maximum(z, 0, out=out)
        return a if self.max_value is None else np.minimum(a, self.max_value, out=out)

    def slope(self, z: Array, a: Array) -> Array:
        slope = np.where(a > 0, 1, self.negative_slope) if self.negative_slope else a > 0
        return slope if self.max_value is None else slope * (a < self.max_value)


@register("confser.ReLU6")
class ReLU6(Activation):
    """`clip(z, 0, 6)`."""

    needs_input: ClassVar[bool] = False

    def value(self, z: Array) -> Array:
        return np.clip(z, 0, 6)

    def slope(self, z: Array, a: Array) -> Array:
        return (a > 0) & (a < 6)


@register("confser.ThresholdedReLU")
class ThresholdedReLU(Activation):
    """`z` above a threshold, and otherwise 0.

    Args:
        threshold: The largest input that gives 0.

    Examples:
        >>> cs.ThresholdedReLU().forward(np.array([0.5, 1.0, 1.5])).round(4).tolist()
        [0.0, 0.0, 1.5]
    """

    threshold: float = 1.0

    def value(self, z: Array) -> Array:
        return np.where(z <= self.threshold, 0, z)

    def slope(self, z: Array, a: Array) -> Array:
        return z > self.threshold


class _Leaky(Activation):
    needs_input: ClassVar[bool] = False

    @property
    def _leak(self) -> float | Array:
        raise NotImplementedError

    def value(self, z: Array) -> Array:
        return z * self.slope(z, z)

    def slope(self, z: Array, a: Array) -> Array:
        return np.where(a > 0, a.dtype.type(1), self._leak)


@register("confser.LeakyReLU")
class LeakyReLU(_Leaky):
    """`z` above 0, and otherwise `negative_slope·z`.

    Args:
        negative_slope: The slope below 0.

    Examples:
        >>> cs.LeakyReLU(0.1).forward(np.array([-2.0, 2.0])).round(4).tolist()
        [-0.2, 2.0]
    """

    negative_slope: AtLeastZero = 0.01

    @property
    def _leak(self) -> float:
        return self.negative_slope


class _DrawnLeak(_Leaky):
    """The slopes of one training pass of an RReLU. It is never saved."""

    slopes: NDArray[Any]

    @property
    def _leak(self) -> Array:
        return self.slopes


@register("confser.RReLU")
class RReLU(_Leaky):
    """A leaky ReLU whose slope below 0 is drawn for each entry in training.

    In prediction the slope is the middle of the range.

    Args:
        lower: The least slope.
        upper: The greatest slope.

    Examples:
        >>> cs.RReLU(0.1, 0.3).forward(np.array([-2.0, 2.0])).round(4).tolist()
        [-0.4, 2.0]
    """

    lower: AtLeastZero = 1 / 8
    upper: AtLeastZero = 1 / 3

    def validate(self) -> None:
        if self.lower > self.upper:
            raise ConfigError(f"lower: {self.lower} is above upper, {self.upper}")

    @property
    def _leak(self) -> float:
        return (self.lower + self.upper) / 2

    def in_training(self, rng: np.random.Generator, z: Array) -> Activation:
        return _DrawnLeak(rng.uniform(self.lower, self.upper, z.shape).astype(z.dtype))


def _elu(z: Array, alpha: float) -> Array:
    return np.where(z > 0, z, alpha * np.expm1(np.minimum(z, 0)))


@register("confser.ELU")
class ELU(Activation):
    """`z` above 0, and otherwise `alpha·(exp(z) − 1)`.

    Args:
        alpha: The result approaches −alpha as the input falls.

    Examples:
        >>> cs.ELU().forward(np.array([-1.0, 2.0])).round(4).tolist()
        [-0.6321, 2.0]
    """

    alpha: AtLeastZero = 1.0
    needs_input: ClassVar[bool] = False

    def value(self, z: Array) -> Array:
        return _elu(z, self.alpha)

    def slope(self, z: Array, a: Array) -> Array:
        return np.where(a > 0, 1, a + self.alpha)


@register("confser.SELU")
class SELU(Activation):
    """`λ·z` above 0, and otherwise `λ·α·(exp(z) − 1)`, with λ ≈ 1.0507 and α ≈ 1.6733."""

    needs_input: ClassVar[bool] = False

    def value(self, z: Array) -> Array:
        return SELU_SCALE * _elu(z, SELU_ALPHA)

    def slope(self, z: Array, a: Array) -> Array:
        return np.where(a > 0, SELU_SCALE, a + SELU_SCALE * SELU_ALPHA)


@register("confser.GELU")
class GELU(Activation):
    """`z·Φ(z)`, where Φ is the normal distribution function.

    Args:
        approximation: What stands in for Φ. "tanh" is `(1 + tanh(√(2/π)·(z + 0.044715·z³))) / 2`, and
            "sigmoid" is `σ(1.702·z)`.

    Examples:
        >>> cs.GELU().forward(np.array([-1.0, 1.0])).round(4).tolist()
        [-0.1587, 0.8413]
    """

    approximation: Literal["none", "tanh", "sigmoid"] = "none"

    def value(self, z: Array) -> Array:
        near = np.clip(z, -NORMAL_LIMIT, NORMAL_LIMIT)
        gate = normal_cdf(near) if self.approximation == "none" else sigmoid(self._logit(near)[0])
        return np.maximum(z, -NORMAL_LIMIT) * gate

    def slope(self, z: Array, a: Array) -> Array:
        z = np.clip(z, -NORMAL_LIMIT, NORMAL_LIMIT)
        if self.approximation == "none":
            return normal_cdf(z) + z * np.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        logit, logit_slope = self._logit(z)
        gate = sigmoid(logit)
        return gate + z * gate * (1 - gate) * logit_slope

    def _logit(self, z: Array) -> tuple[Array, Array | float]:
        """Both approximations are `σ(q(z))`. This is `q` and its derivative."""
        if self.approximation == "sigmoid":
            return 1.702 * z, 1.702
        factor, bend = math.sqrt(8 / math.pi), 0.044715 * z * z
        return factor * z * (1 + bend), factor * (1 + 3 * bend)


@register("confser.Swish")
class Swish(Activation):
    """`z·σ(z)`, also called SiLU."""

    def value(self, z: Array) -> Array:
        return z * sigmoid(z)

    def slope(self, z: Array, a: Array) -> Array:
        gate = sigmoid(z)
        return gate + a * (1 - gate)


@register("confser.Mish")
class Mish(Activation):
    """`z·tanh(log(1 + exp(z)))`."""

    def value(self, z: Array) -> Array:
        return z * np.tanh(softplus(z))

    def slope(self, z: Array, a: Array) -> Array:
        gate = np.tanh(softplus(z))
        return gate + z * (1 - gate * gate) * sigmoid(z)


@register("confser.Softplus")
class Softplus(Activation):
    """`log(1 + exp(z))`."""

    needs_input: ClassVar[bool] = False

    def value(self, z: Array) -> Array:
        return softplus(z)

    def slope(self, z: Array, a: Array) -> Array:
        return -np.expm1(-a)


@register("confser.Softsign")
class Softsign(Activation):
    """`z / (1 + |z|)`."""

    def value(self, z: Array) -> Array:
        return z / (1 + np.abs(z))

    def slope(self, z: Array, a: Array) -> Array:
        return np.square(1 / (1 + np.abs(z)))


@register("confser.HardSigmoid")
class HardSigmoid(Activation):
    """`clip(steepness·z + 1/2, 0, 1)`, a sigmoid made of straight lines.

    Args:
        steepness: The slope in the middle.

    Examples:
        >>> cs.HardSigmoid().forward(np.array([-4.0, 1.5, 4.0])).round(4).tolist()
        [0.0, 0.75, 1.0]
    """

    steepness: Annotated[float, Range(min=0, min_inclusive=False)] = 1 / 6
    needs_input: ClassVar[bool] = False

    def value(self, z: Array) -> Array:
        return np.clip(self.steepness * z + 0.5, 0, 1)

    def slope(self, z: Array, a: Array) -> Array:
        return ((a > 0) & (a < 1)) * self.steepness


@register("confser.HardTanh")
class HardTanh(Activation):
    """`clip(z, −1, 1)`."""

    needs_input: ClassVar[bool] = False

    def value(self, z: Array) -> Array:
        return np.clip(z, -1, 1)

    def slope(self, z: Array, a: Array) -> Array:
        return np.abs(a) < 1


@register("confser.RectifiedTanh")
class RectifiedTanh(Activation):
    """`max(0, tanh(z))`."""

    needs_input: ClassVar[bool] = False

    def value(self, z: Array) -> Array:
        return np.tanh(np.maximum(z, 0))

    def slope(self, z: Array, a: Array) -> Array:
        return (1 - a * a) * (a > 0)


@register("confser.RationalTanh")
class RationalTanh(Activation):
    """`1.7159·sign(z)·(1 − 1/(1 + x + x² + 1.41645·x⁴))` with `x = |2z/3|`, close to `1.7159·tanh(2z/3)`."""

    def value(self, z: Array) -> Array:
        _, excess = self._terms(z)
        return np.copysign(1.7159 * excess / (1 + excess), z)

    def slope(self, z: Array, a: Array) -> Array:
        x, excess = self._terms(z)
        return 1.7159 * 2 / 3 * (1 + x * (2 + 4 * 1.41645 * x * x)) / np.square(1 + excess)

    def _terms(self, z: Array) -> tuple[Array, Array]:
        # The curve is flat long before this cap, below which x⁸ fits float32.
        x = np.minimum(np.abs(z), 3e4, dtype=np.result_type(z, np.float32)) * (2 / 3)
        return x, x * (1 + x * (1 + 1.41645 * x * x))


@register("confser.Cube")
class Cube(Activation):
    """`z³`."""

    def value(self, z: Array) -> Array:
        return z * z * z

    def slope(self, z: Array, a: Array) -> Array:
        return 3 * z * z
