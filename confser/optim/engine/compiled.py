"""Compiles recorded operations with numba into one pass over memory."""

import hashlib
import math
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from confser.errors import ConfigError, missing_extra
from confser.optim.engine.blocked import define
from confser.optim.engine.tracing import INPUT, Operation, where
from confser.signals import Uninterrupted

Kernel = Callable[..., Any]

DTYPES = (np.dtype(np.float32), np.dtype(np.float64))

# Importing numba and compiling take about a second. A model that has come this far will earn that back.
_WORTH_COMPILING = 1 << 24
_LEAST_WORK_PER_CALL = 1 << 14

# Only what is correctly rounded, and so equal in both engines. T is the arrays' type.
_EXPRESSIONS: dict[Any, str] = {
    np.add: "{0} + {1}",
    np.subtract: "{0} - {1}",
    np.multiply: "{0} * {1}",
    np.divide: "{0} / {1}",
    np.positive: "{0}",
    np.negative: "-{0}",
    np.absolute: "abs({0})",
    np.sqrt: "np.sqrt({0})",
    np.square: "{0} * {0}",
    np.reciprocal: "T(1) / {0}",
    np.sign: "T(1) if {0} > 0 else T(-1) if {0} < 0 else T(0) if {0} == 0 else {0}",
    np.maximum: "{0} if ({0} > {1}) | ({0} != {0}) else {1}",
    np.minimum: "{0} if ({0} < {1}) | ({0} != {0}) else {1}",
    np.less: "T({0} < {1})",
    np.less_equal: "T({0} <= {1})",
    np.greater: "T({0} > {1})",
    np.greater_equal: "T({0} >= {1})",
    np.equal: "T({0} == {1})",
    np.not_equal: "T({0} != {1})",
    np.logical_and: "T(({0} != 0) & ({1} != 0))",
    np.logical_or: "T(({0} != 0) | ({1} != 0))",
    np.logical_not: "T({0} == 0)",
    where: "{1} if {0} != 0 else {2}",
}

_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A child forked in the middle of compiling would inherit numba's locks, held for ever.
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


class Upgradable:
    """A numpy kernel that gives way to a compiled one once that pays, if a probe finds them equal."""

    def __init__(self, plain: Kernel, build: Callable[[], Kernel | None], probe: Callable[[Kernel], bytes]):
        self.plain = plain
        self._build = build
        self._probe = probe
        self._compiled: Kernel | None = None
        self._work = 0

    def choose(self, size: int) -> Kernel:
        """The kernel for a call on this many values."""
        engine = _chosen_engine()
        if engine == "numpy":
            return self.plain
        if self._compiled is None:
            self._work += max(size, _LEAST_WORK_PER_CALL)
            if engine != "numba" and self._work < _WORTH_COMPILING:
                return self.plain
            with Uninterrupted(patience=math.inf), _compiling:
                if self._compiled is None:
                    kernel = self._build() if _has_numba() else None
                    agrees = kernel is not None and self._probe(kernel) == self._probe(self.plain)
                    self._compiled = kernel if agrees else self.plain
        return self._compiled or self.plain


def may_compile() -> bool:
    """False where describing a kernel's arrays would be in vain. It does not import numba."""
    return _chosen_engine() != "numpy" and (not _has_numba.cache_info().currsize or _has_numba())


def _chosen_engine() -> str:
    engine = os.environ.get("CONFSER_ENGINE") or "auto"
    if engine not in ("auto", "numpy", "numba"):
        raise ConfigError(f"CONFSER_ENGINE is {engine!r}, but it must be auto, numpy or numba")
    if engine == "numba" and not _has_numba():
        raise missing_extra("fast", "numba", "CONFSER_ENGINE=numba")
    return engine


@cache
def _has_numba() -> bool:
    try:
        # An import that is cut short leaves numba broken for the rest of the process.
        with Uninterrupted(patience=math.inf):
            import numba  # noqa: F401
    except ImportError:
        return False
    return True


def jit(function: Kernel, signature: Callable[[Any], tuple[Any, ...]]) -> Kernel:
    """Compile for the argument types `signature(numba)`, through numba's cache on disk if that is usable."""
    import numba

    options = {"nogil": True, "error_model": "numpy"}
    try:
        kernel: Kernel = numba.njit(signature(numba), cache=True, **options)(function)
    except Exception:
        # No folder is writable, or the cached file is damaged, which surfaces as any kind of error.
        kernel = numba.njit(signature(numba), **options)(function)
    return kernel


def vector(numba: Any, dtype: Any, readonly: bool) -> Any:
    """numba's type for a contiguous 1-d array."""
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), 1, "C", readonly=readonly)


def is_fusable(operation: Operation) -> bool:
    return operation[0] in _EXPRESSIONS


def statements(operations: Sequence[Operation]) -> list[str]:
    """Source that computes v0, v1 and so on, given those of the inputs and the constants c0, c1..."""
    return [
        f"v{index} = "
        + _EXPRESSIONS[function].format(*(f"v{at}" if at >= 0 else f"c{~at}" for at in operands))
        for index, (function, *operands) in enumerate(operations)
        if function is not None
    ]


def jit_source(
    lines: Sequence[str], dtype: np.dtype[Any], signature: Callable[[Any], tuple[Any, ...]], **names: Any
) -> Kernel:
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()[:24]
    return jit(define(f"fused_{dtype.name}_{digest}", lines, {"np": np, "T": dtype.type, **names}), signature)


def fuse(
    operations: Sequence[Operation], results: Sequence[int], constants: int, dtype: np.dtype[Any]
) -> Kernel | None:
    """One loop that stores result i in array i; None where an operation may round in its own way."""
    inputs = operations.count(INPUT)
    if not all(map(is_fusable, operations[inputs:])):
        return None
    body = [f"v{index} = a{index}[i]" for index in range(inputs)] + statements(operations)
    body += [f"a{home}[i] = v{result}" for home, result in enumerate(results)]
    lines = [f"({', '.join(f'a{i}' for i in range(inputs))}, constants):"]
    lines += [f"    c{k} = T(constants[{k}])" for k in range(constants)]
    lines += ["    for i in range(len(a0)):", *(f"        {line}" for line in body)]

    def signature(numba: Any) -> tuple[Any, ...]:
        arrays = [vector(numba, dtype, readonly=index >= len(results)) for index in range(inputs)]
        return *arrays, numba.types.Tuple([numba.float64] * constants)

    return jit_source(lines, dtype, signature)


def probe_values(count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Rows of values of many sizes, special ones among them."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((count, 4099)) * 10.0 ** rng.integers(-6, 3, (count, 4099))
    values[:, :1024] = abs(values[:, :1024])
    values[:, -1024:] = rng.choice([0.0, -0.0, 1.0, -1.0, 1e-42, np.inf, np.nan], (count, 1024))
    return values.astype(dtype)


def bits_of(values: NDArray[Any]) -> bytes:
    # Which NaN comes out is up to the processor.
    return np.where(np.isnan(values), np.nan, values).tobytes()
