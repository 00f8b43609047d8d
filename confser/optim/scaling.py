"""The factors by which gradient normalization scales each group of gradients."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from confser.optim.engine.norms import chunk_bounds, fill_sums, total, wide_norm
from confser.optim.gradients import Places, Sources
from confser.optim.layout import working_dtype
from confser.optim.normalization import GradientNormalization
from confser.optim.plan import Settings
from confser.optim.selectors import Parameter

Factor = float | Fraction


class Scaling:
    """Chunks never span two parameters, so a norm does not depend on where its gradients lie."""

    def __init__(self, parameters: Sequence[Parameter], plan: Mapping[str, Settings], places: Places) -> None:
        groups: dict[tuple[GradientNormalization, Hashable], int] = {}
        chunks: dict[Hashable, list[tuple[int, int, int]]] = defaultdict(list)
        self.group_of: dict[str, int] = {}
        # Below this sum of a group's squares, those that underflow would have counted.
        self._least: dict[int, float] = defaultdict(float)
        for parameter in parameters:
            normalization = plan[parameter.name].gradient_normalization
            key = None if normalization is None else normalization.group(parameter)
            if normalization is not None and key is not None:
                group = self.group_of[parameter.name] = groups.setdefault((normalization, key), len(groups))
                source, offset = places[parameter.name]
                size = math.prod(parameter.shape)
                self._least[group] += size * _range_of(working_dtype(parameter.dtype))[0]
                for start, stop in chunk_bounds(offset, size):
                    chunks[source].append((start, stop, group))

        self._sums = np.empty(sum(map(len, chunks.values())))
        self._size = sum(stop - start for rows in chunks.values() for start, stop, _ in rows)
        self._groups: list[tuple[GradientNormalization, list[int]]] = [(group, []) for group, _ in groups]
        self._chunks = [(source, slice(*row[:2])) for source, rows in chunks.items() for row in rows]
        self._jobs = []
        first = 0
        for source, rows in chunks.items():
            starts, stops, owners = np.array(rows, np.int64).T.copy()
            self._jobs.append((source, starts, stops, self._sums[first : first + len(rows)]))
            for index, group in enumerate(owners, first):
                self._groups[group][1].append(index)
            first += len(rows)

    def factors(self, sources: Sources) -> list[Factor]:
        if not self._groups:
            return []
        fill_sums([(sources[source], *bounds) for source, *bounds in self._jobs], self._size)  # type: ignore[misc]
        sums = self._sums.tolist()
        factors: list[Factor] = []
        for group, (normalization, members) in enumerate(self._groups):
            squares = total([sums[index] for index in members])
            norm: Factor = math.sqrt(squares)
            if squares < self._least[group] or squares == math.inf:
                chunks = [sources[source][span] for source, span in map(self._chunks.__getitem__, members)]
                norm = wide_norm(chunks) or norm
            if isinstance(norm, Fraction):
                factors.append(normalization.wide_factor(norm))
            else:
                factors.append(float(normalization.factor(norm)))
        return factors


def multipliers(factor: Factor, dtype: np.dtype[Any]) -> tuple[float, ...]:
    """The factor as one number or, if `dtype` cannot hold that with all its digits, as the product of two."""
    least, most = _range_of(dtype)
    size = -factor if factor < 0 else factor
    if least <= size <= most or not 0 < size < math.inf:
        return (float(factor),)
    exact = Fraction(factor)
    half = Fraction(2) ** ((exact.numerator.bit_length() - exact.denominator.bit_length()) // 2)
    # Only zeros meet a factor that needs the bounds, and an infinity would make them NaN.
    bound = Fraction(most)
    return tuple(float(max(-bound, min(part, bound))) for part in (half, exact / half))


@cache
def _range_of(dtype: np.dtype[Any]) -> tuple[float, float]:
    return float(np.finfo(dtype).smallest_normal), float(np.finfo(dtype).max)
