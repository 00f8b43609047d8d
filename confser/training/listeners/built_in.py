"""The built-in listeners."""

import logging
import math
import re
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

import numpy as np
from marshmallow.validate import Range

from confser.checkpoint import Latest, Retention, State
from confser.errors import ConfigError, DivergenceError
from confser.optim.scalars import Count, NotNegative, Positive
from confser.serial import register
from confser.training.evaluation.metrics import numbers_in
from confser.training.listeners.base import Event, Listener, Operation

_log = logging.getLogger("confser")


def _key(event: Event) -> str:
    """For what a listener keeps during one operation; validation runs within training."""
    return f"_{event.operation.value}"


def _summary(metrics: Mapping[str, Any]) -> str:
    return "  ".join(f"{ascii(name)[1:-1]} {value:.4g}" for name, value in numbers_in(metrics).items())


@register("confser.ProgressBar")
class ProgressBar(Listener):
    """A bar on standard error, if that is a terminal."""

    def on_start(self, event: Event, state: State) -> None:
        if (
            event.run.rank
            or event.total is None
            or event.done >= event.total
            or not (sys.stderr and sys.stderr.isatty())
        ):
            return
        from rich import progress
        from rich.console import Console
        from rich.table import Column

        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            # The bar gives way when the line is short.
            progress.BarColumn(),
            progress.MofNCompleteColumn(table_column=Column(no_wrap=True)),
            progress.TimeRemainingColumn(elapsed_when_finished=True, table_column=Column(no_wrap=True)),
            progress.TextColumn("{task.fields[note]}", markup=False),
            console=Console(stderr=True),
            transient=event.operation is not Operation.TRAINING,
            redirect_stdout=sys.stdout.isatty(),
        )
        task = bar.add_task(event.operation.value, total=event.total, completed=event.done, note="")
        state[_key(event)] = bar, task
        bar.start()

    def on_batch(self, event: Event, state: State) -> None:
        if state and (shown := state.get(_key(event))):
            bar, task = shown
            metrics = numbers_in(event.metrics)
            # The line has room for one metric of the last epoch: the first evaluator's, if there is one.
            held_out = [name for name in metrics if name.startswith("validation_")][:2][-1:]
            note = _summary({"loss": event.loss} | {name: metrics[name] for name in held_out})
            bar.update(task, completed=event.done, note=note)

    def on_end(self, event: Event, state: State) -> None:
        if state and _key(event) in state:
            self.on_batch(event, state)
            state.pop(_key(event))[0].stop()


@register("confser.Logging")
class Logging(Listener):
    """Logs each epoch's metrics, and the loss `every` so many steps, as INFO to the logger "confser"."""

    every: Count | None = None

    def on_batch(self, event: Event, state: State) -> None:
        if self.every and event.stepped and event.run.step % self.every == 0 and event.run.rank == 0:
            _log.info("step %d: loss %.4g", event.run.step, event.loss)

    def on_epoch(self, event: Event, state: State) -> None:
        if event.run.rank == 0:
            _log.info("%s, epoch %d: %s", event.operation.value, event.run.epoch, _summary(event.metrics))


@register("confser.History")
class History(Listener):
    """Keeps columns of each epoch's metrics, and of the loss and learning rate by step, as `run.history`.

    Whenever there are more than `points` steps, every other one is dropped, so checkpoints stay small.
    """

    points: Annotated[int, Range(min=2)] = 2000

    def initial_state(self) -> State:
        return {"stride": 1, "steps": {"step": [], "loss": [], "learning_rate": []}, "epochs": {"epoch": []}}

    def on_batch(self, event: Event, state: State) -> None:
        optimizer, steps = event.run.optimizer, state["steps"]
        if not event.stepped or optimizer.iteration % state["stride"]:
            return
        steps["step"].append(optimizer.iteration)
        steps["loss"].append(event.loss)
        steps["learning_rate"].append(optimizer.config.updater.rate(optimizer.iteration - 1, optimizer.epoch))
        if len(steps["step"]) > self.points:
            state["stride"] *= 2
            kept = [row for row, step in enumerate(steps["step"]) if step % state["stride"] == 0]
            state["steps"] = {name: [column[row] for row in kept] for name, column in steps.items()}

    def on_epoch(self, event: Event, state: State) -> None:
        epochs = state["epochs"]
        row = {"epoch": event.run.epoch, "step": event.run.step, **numbers_in(event.metrics)}
        missing = [math.nan] * len(epochs["epoch"])
        for name in sorted(row.keys() - epochs.keys()):
            epochs[name] = list(missing)
        for name, column in epochs.items():
            column.append(row.get(name, math.nan))


@register("confser.Timing")
class Timing(Listener):
    """Adds up seconds and batches for each operation. Of a run's state, this alone does not repeat."""

    _: KW_ONLY
    operations: Sequence[Operation] = tuple(Operation)

    def on_start(self, event: Event, state: State) -> None:
        state[_key(event)] = time.perf_counter()

    def on_batch(self, event: Event, state: State) -> None:
        totals = state.setdefault(event.operation.value, {"seconds": 0.0, "batches": 0})
        totals["seconds"] += time.perf_counter() - state[_key(event)]
        totals["batches"] += 1
        self.on_start(event, state)


@register("confser.DivergenceCheck")
class DivergenceCheck(Listener):
    """Raises DivergenceError at a loss above `limit`. One that is not finite stops every run anyway."""

    limit: float

    def on_batch(self, event: Event, state: State) -> None:
        if event.loss is not None and not event.loss <= self.limit:
            raise DivergenceError(
                f"the loss at step {event.run.step} is {event.loss:.4g}, above {self.limit:g}"
            )


@register("confser.EarlyStopping")
class EarlyStopping(Listener):
    """Stops after `patience` epochs in which `metric` has not beaten its best by more than `min_delta`.

    The best epoch's parameters are kept. They are put back on stopping, and `run.best()` always has them.
    """

    metric: str = "validation_loss"
    patience: Count = 3
    mode: Literal["min", "max"] | None = None
    """By default "max" for the built-in metrics of which more is better, and otherwise "min"."""
    min_delta: NotNegative = 0.0

    def initial_state(self) -> State:
        return {"best": None, "epoch": None, "waited": 0, "params": {}, "metrics": {}}

    def continues(self, former: Listener) -> bool:
        return isinstance(former, EarlyStopping) and (self.metric, self._sign) == (
            former.metric,
            former._sign,
        )

    def on_new_data(self, state: State) -> None:
        # A score on other data is no mark to beat.
        state.update(self.initial_state())

    def on_epoch(self, event: Event, state: State) -> None:
        metrics, run = numbers_in(event.metrics), event.run
        if self.metric not in metrics:
            raise ConfigError(f"EarlyStopping watches {self.metric!r}, but the metrics are {list(metrics)}")
        value, best = metrics[self.metric], state["best"]
        if math.isfinite(value) and (best is None or self._sign * (value - best) > self.min_delta):
            params = {name: np.array(p) for name, p in run.params.items()}
            state.update(best=value, epoch=run.epoch, waited=0, params=params, metrics=dict(event.metrics))
            return
        state["waited"] += 1
        if state["waited"] >= self.patience:
            if best is None:
                raise DivergenceError(f"{self.metric} is {value} in every epoch; look for NaN in the data")
            for name, values in state["params"].items():
                run.params[name] = values
            event.stop(f"{self.metric} was best in epoch {state['epoch']}", state["metrics"])

    @property
    def _sign(self) -> int:
        rising = re.search(r"(accuracy|precision|recall|f1|roc_auc|r2)(_\d+)?$", self.metric)
        return 1 if self.mode == "max" or (self.mode is None and rising) else -1


@register("confser.Checkpointing")
class Checkpointing(Listener):
    """When `fit` saves to its `checkpoints` folder, besides at its end, and which files it keeps there."""

    _: KW_ONLY
    steps: Count | None = None
    epochs: Count | None = None
    minutes: Positive | None = None
    keep: Sequence[Retention] = (Latest(3),)
    background: bool = False

    def on_start(self, event: Event, state: State) -> None:
        state["_last"] = time.monotonic()

    def on_batch(self, event: Event, state: State) -> None:
        on_step = self.steps and event.stepped and event.run.step % self.steps == 0
        if on_step or (self.minutes and time.monotonic() - state["_last"] >= 60 * self.minutes):
            self._request(event, state)

    def on_epoch(self, event: Event, state: State) -> None:
        if self.epochs and event.run.epoch % self.epochs == 0:
            self._request(event, state)

    def _request(self, event: Event, state: State) -> None:
        event.save()
        self.on_start(event, state)
