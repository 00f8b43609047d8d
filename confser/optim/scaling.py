"""The factors by which gradient normalization scales each group of gradients."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from confser.optim.engine.norms import chunk_bounds, fill_sums, total
from confser.optim.gradients import Places, Sources
from confser.optim.normalization import GradientNormalization
from confser.optim.plan import Settings
from confser.optim.selectors import Parameter


class Scaling:
    """Chunks never span two parameters, so a norm does not depend on where its gradients lie."""

    def __init__(self, parameters: Sequence[Parameter], plan: Mapping[str, Settings], places: Places) -> None:
        groups: dict[tuple[GradientNormalization, Hashable], int] = {}
        chunks: dict[Hashable, list[tuple[int, int, int]]] = defaultdict(list)
        self.group_of: dict[str, int] = {}
        for parameter in parameters:
            normalization = plan[parameter.name].gradient_normalization
            key = None if normalization is None else normalization.group(parameter)
            if normalization is not None and key is not None:
                group = self.group_of[parameter.name] = groups.setdefault((normalization, key), len(groups))
                source, offset = places[parameter.name]
                for start, stop in chunk_bounds(offset, math.prod(parameter.shape)):
                    chunks[source].append((start, stop, group))

        self._sums = np.empty(sum(map(len, chunks.values())))
        self._size = sum(stop - start for rows in chunks.values() for start, stop, _ in rows)
        self._groups: list[tuple[GradientNormalization, list[int]]] = [(group, []) for group, _ in groups]
        self._jobs = []
        first = 0
        for source, rows in chunks.items():
            starts, stops, owners = np.array(rows, np.int64).T.copy()
            self._jobs.append((source, starts, stops, self._sums[first : first + len(rows)]))
            for index, group in enumerate(owners, first):
                self._groups[group][1].append(index)
            first += len(rows)

    def factors(self, sources: Sources) -> list[float]:
        if not self._groups:
            return []
        fill_sums([(sources[source], *bounds) for source, *bounds in self._jobs], self._size)  # type: ignore[misc]
        sums = self._sums.tolist()
        return [
            float(normalization.factor(math.sqrt(total([sums[index] for index in members]))))
            for normalization, members in self._groups
        ]
