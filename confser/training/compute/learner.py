"""Turns batches into updates."""

import math
import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, NamedTuple

from confser.checkpoint import FlatViews, State
from confser.errors import ConfigError, ConfserWarning, DivergenceError, Remedy, listing
from confser.nn.graph.network import Network
from confser.optim import Optimizer
from confser.preprocessors import Workspace
from confser.serial import to_msgpack
from confser.training.compute.machine import environment, usual_blas_threads
from confser.training.compute.mpi import Mpi
from confser.training.compute.normalizing import Normalizing
from confser.training.compute.parts import Carry, Parts, Result, Work
from confser.training.compute.plan import losses_of
from confser.training.compute.ranked import RankedParts, digest_of, require_same
from confser.training.config import TrainingConfig
from confser.training.data.batch import Batch, time_piece, time_steps


class BatchResult(NamedTuple):
    loss: float  # with the penalties, before the update
    stepped: bool
    carry: Carry


class Learner:
    """One batch, or one piece of its sequences, at a time. A batch that fails changes nothing."""

    def __init__(
        self, network: Network, config: TrainingConfig, optimizer: Optimizer, executor: Executor | Mpi | None
    ) -> None:
        self.optimizer = optimizer
        self.configure(network, config, executor)
        self.normalizing = Normalizing.of(network, config)
        self.blas_threads = usual_blas_threads()
        self._environment = environment()
        self._batches = self._rows = 0
        self._sums: FlatViews | None = None

    def configure(self, network: Network, config: TrainingConfig, executor: Executor | Mpi | None) -> None:
        """In place, so that a change which a listener makes reaches the `fit` that is running."""
        if not isinstance(executor, Mpi | None) and not hasattr(executor, "submit"):
            raise ConfigError(f"executor: {executor!r} is neither a concurrent.futures executor nor Mpi()")
        self.losses = losses_of(network, config)
        self.network, self.config, self.executor = network, config, executor
        self.ranks = executor if isinstance(executor, Mpi) and executor.size > 1 else None
        self.idle_workspaces: list[Workspace] = []
        self._parts: Parts | RankedParts
        if self.ranks:
            self.optimizer.shard(self.ranks)
            self._parts = RankedParts(self.optimizer, len(config.devices), self.ranks)
        else:
            threads = None if isinstance(executor, Mpi) else executor
            self._parts = Parts(self.optimizer, len(config.devices), threads)

    @property
    def accumulating(self) -> bool:
        return self._batches > 0

    def get_state(self) -> State:
        return {
            "blas_threads": self.blas_threads,
            "environment": self._environment,
            "accumulated": {"batches": self._batches, "rows": self._rows, "gradients": self._sums},
        }

    def set_state(self, state: State) -> None:
        self.blas_threads, self._environment = state["blas_threads"], state["environment"]
        accumulated = state["accumulated"]
        self._batches, self._rows, self._sums = (accumulated[key] for key in ("batches", "rows", "gradients"))

    def align_ranks(self, **facts: Any) -> None:
        """Make sure that the ranks are one run, and agree in these further `facts`."""
        if self.ranks is None:
            return
        facts |= {
            "model": to_msgpack(self.network.model),
            "config": to_msgpack(self.config),
            "step": (self.optimizer.iteration, self.optimizer.epoch, self._batches),
            "parameters": digest_of(self.optimizer.params.buffers.values()),
        }
        require_same(self.ranks, "starting to train", facts)
        self.blas_threads = self.ranks.share("starting to train", self.blas_threads)[0]
        if self.ranks.rank == 0 and self.ranks.size > (devices := len(self.config.devices)):
            message = (
                f"only {devices} of the {self.ranks.size} ranks compute gradients, since the config has that "
                f"many devices"
            )
            remedy = Remedy("devices", f"set devices=cpus({self.ranks.size})", self.ranks.size)
            warnings.warn(ConfserWarning(message, remedy=remedy), stacklevel=3)

    def piece_starts(self, batch: Batch) -> range:
        """The first time step of each piece in which a batch is learnt."""
        if self.config.truncate is None:
            return range(1)
        return range(0, max(1, time_steps(batch, self.network)), self.config.truncate)

    def piece(self, batch: Batch, start: int) -> Batch:
        starts = self.piece_starts(batch)
        return batch if len(starts) == 1 else time_piece(batch, self.network, start, start + starts.step)

    def learn(
        self,
        raw: Batch,
        carry: Carry | None,
        ends_epoch: bool = False,
        observe: Callable[[Result], None] | None = None,
        advance: Callable[[Carry], None] | None = None,
    ) -> BatchResult:
        """`observe` sees the batch's result before anything changes. `advance` is part of the change."""
        config, optimizer = self.config, self.optimizer
        optimizer.writes.require_finished()
        batch = self.normalizing.apply(self.network, raw)
        self._notice_another_machine()
        averaged = config.reduction == "mean"
        scale = 1 / batch.rows if averaged and config.accumulate == 1 else 1.0
        place = optimizer.iteration, self._batches
        work = Work(self.network, self.losses, optimizer.params, scale, config.seed, place, self.blas_threads)
        result = self._parts.compute(work, batch, carry)
        loss = (result.loss / batch.rows if averaged else result.loss) + optimizer.penalty()
        require_finite(loss, optimizer)

        stepped = ends_epoch or self._batches + 1 >= config.accumulate
        if stepped and config.accumulate > 1:
            self._add_accumulated(batch.rows)
        update = optimizer.prepare_step() if stepped else None
        if observe:
            observe(result)
        with optimizer.writes:
            if update:
                update()
                self._batches, self._rows, self._sums = 0, 0, None
            else:
                self._accumulate(batch.rows)
            for name, values in result.statistics.items():
                optimizer.params[name] = values
            if advance:
                advance(result.carry)
        return BatchResult(loss, stepped, result.carry)

    def _add_accumulated(self, rows: int) -> None:
        for name, gradient in self.optimizer.grads.items():
            if self._sums is not None:
                gradient += self._sums[name]
            if self.config.reduction == "mean":
                gradient /= self._rows + rows

    def _accumulate(self, rows: int) -> None:
        grads, sums = self.optimizer.grads, self._sums
        if sums is None:
            self._sums = FlatViews(
                grads.table, {dtype: buffer.copy() for dtype, buffer in grads.buffers.items()}
            )
        else:
            for name, total in sums.items():
                total += grads[name]
        self._batches, self._rows = self._batches + 1, self._rows + rows

    def _notice_another_machine(self) -> None:
        here, there = environment(), self._environment
        if here != there:
            self._environment = here
            changes = [
                f"{key} was {there.get(key)!r}, and is {here[key]!r}"
                for key in here
                if here[key] != there.get(key)
            ]
            message = "this run began elsewhere, so from here its last bits may differ: " + "; ".join(changes)
            warnings.warn(message, ConfserWarning, stacklevel=4)


def require_finite(loss: float, optimizer: Optimizer) -> None:
    if not math.isfinite(loss):
        cause = f"the loss is {loss}"
    elif names := optimizer.non_finite_grads(passed=False):
        cause = f"the gradient of {listing(names)} is not finite"
    else:
        return
    raise DivergenceError(
        f"after {optimizer.iteration} steps {cause}, so no update was made; "
        "look for NaN in the data, or lower the learning rate",
        step=optimizer.iteration,
    )
