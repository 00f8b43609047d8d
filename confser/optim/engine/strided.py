"""Compiles recorded operations into nested loops over arrays of any strides.

A loop is given its arrays as one table of addresses and strides, since numba takes longer to unpack a dozen
arrays than a step of a small recurrent layer takes. Whoever holds a table must keep its arrays alive.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from confser.optim.engine.blocked import NumpyKernel
from confser.optim.engine.compiled import (
    Kernel,
    Upgradable,
    bits_of,
    jit_source,
    probe_values,
    statements,
    vector,
)
from confser.optim.engine.tracing import Recorded

Shape = tuple[int, ...]


class Nest(NamedTuple):
    """What the code of the loops depends on."""

    depth: int
    innermost: tuple[int | None, ...]  # each array's stride there, in values, if that is 0 or 1


def plan_loops(
    shape: Shape, layouts: Sequence[tuple[Shape, Shape]], itemsize: int, keeps_first: bool
) -> tuple[Nest, list[int], list[int]]:
    """The loops over `shape` for arrays of these shapes and strides, their sizes, and the strides in each.

    They follow the first array's memory. Axes become one loop where every array allows it.
    """
    if np.broadcast_shapes(shape, *(own for own, _ in layouts)) != shape:
        raise ValueError(f"the arrays do not broadcast to the shape {shape}")
    strides = [
        [0] * (len(shape) - len(own)) + [stride * (size > 1) for size, stride in zip(own, each, strict=True)]
        for own, each in layouts
    ]
    kept = [0] if keeps_first else []
    others = sorted(range(len(kept), len(shape)), key=lambda axis: -abs(strides[0][axis]))
    sizes: list[int] = []
    loops: list[list[int]] = []
    for axis in kept + ([axis for axis in others if shape[axis] > 1] or others[:1]):
        inner = [each[axis] for each in strides]
        if len(loops) > len(kept) and loops[-1] == [stride * shape[axis] for stride in inner]:
            sizes[-1] *= shape[axis]
            loops[-1] = inner
        else:
            sizes.append(shape[axis])
            loops.append(inner)
    innermost = tuple({0: 0, itemsize: 1}.get(stride) for stride in loops[-1])
    return Nest(len(sizes), innermost), sizes, [stride for loop in loops for stride in loop]


def table_of(arrays: Sequence[NDArray[Any]], sizes: list[int], strides: list[int]) -> NDArray[np.int64]:
    return np.array([*sizes, *(array.ctypes.data for array in arrays), *strides], np.int64)


@lru_cache(maxsize=1024)
def strided_kernel(recorded: Recorded, dtype: np.dtype[Any], nest: Nest) -> Upgradable:
    """Once compiled, `kernel(table, start, stop)` stores result i in array i, for that range of the outermost
    loop. The plain kernel takes flat arrays instead, and serves only the probe."""
    plain = NumpyKernel(recorded.operations, recorded.results, dtype)

    def probe(kernel: Kernel) -> bytes:
        values = probe_values(len(nest.innermost), dtype)
        strides = [0 if stride == 0 else dtype.itemsize for stride in nest.innermost]
        values[np.equal(strides, 0)] = 0.7
        if kernel is plain:
            kernel(*values, recorded.constants)
        else:
            sizes = [1] * (nest.depth - 1) + [values.shape[1]]
            kernel(table_of(list(values), sizes, strides * nest.depth), 0, sizes[0])
        return bits_of(values)

    return Upgradable(plain, lambda: _compile(recorded, dtype, nest), probe)


def _compile(recorded: Recorded, dtype: np.dtype[Any], nest: Nest) -> Kernel:
    (operations, results, constants), (depth, innermost) = recorded, nest
    arrays, last = range(len(innermost)), depth - 1
    lines = ["(table, start, stop):"]
    lines += [f"    c{k} = T({number!r})" for k, number in enumerate(constants)]
    lines += [f"    n{loop} = table[{loop}]" for loop in range(1, depth)]
    lines += [f"    at{a} = table[{depth + a}]" for a in arrays]
    for loop in range(depth):
        lines += [f"    s{loop}_{a} = table[{depth + len(arrays) * (loop + 1) + a}]" for a in arrays]
    heads = [f"for i{loop} in range({f'n{loop}' if loop else 'start, stop'}):" for loop in range(depth)]
    lines += ["    " * (loop + 1) + heads[loop] for loop in range(last)]

    # A new pointer for each row. Given offsets from one, LLVM would test whole arrays for overlap, and
    # would not vectorize over those whose rows alternate.
    rows = [f"at{a}" + "".join(f" + i{loop} * s{loop}_{a}" for loop in range(last)) for a in arrays]
    row = [f"a{a} = pointer({rows[a]}, T(0))" for a in arrays if innermost[a] is not None]
    row += [f"v{a} = a{a}[0]" for a in arrays if innermost[a] == 0]
    entries = [
        f"pointer({rows[a]} + i{last} * s{last}_{a}, T(0))[0]"
        if stride is None
        else f"a{a}[i{last} * {stride}]"
        for a, stride in enumerate(innermost)
    ]
    body = [f"v{a} = {entries[a]}" for a in arrays if innermost[a] != 0] + statements(operations)
    body += [f"{entries[home]} = v{result}" for home, result in enumerate(results)]
    lines += ["    " * depth + line for line in (*row, heads[last], *(f"    {line}" for line in body))]

    def signature(numba: Any) -> tuple[Any, ...]:
        return vector(numba, np.int64, readonly=False), numba.int64, numba.int64

    return jit_source(lines, dtype, signature, pointer=_pointer(), inf=np.inf, nan=np.nan)


@cache
def _pointer() -> Any:
    """For compiled code: from an address, and a number of the type that lies there, to a pointer."""
    from numba import extending, types

    def typed(context: Any, address: Any, example: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(example)(address, example), generate

    return extending.intrinsic(typed)
