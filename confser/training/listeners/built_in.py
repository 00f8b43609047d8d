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
    """Shows a bar with the latest loss on standard error, if that is a terminal.

    It is one of the default listeners. Under MPI only rank 0 shows it.

    Args:
        operations: The operations that it is told of.

    Examples:
        >>> bar = cs.ProgressBar(operations=[cs.Operation.TRAINING, cs.Operation.INFERENCE])
        >>> config = cs.TrainingConfig(cs.MSE(), listeners=[bar, cs.History()])
    """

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
    """Logs each epoch's metrics as INFO to the logger "confser".

    Under MPI only rank 0 logs.

    Args:
        every: Also logs the loss after every so many steps.
        operations: The operations that it is told of.

    Examples:
        >>> import logging, sys
        >>> log, handler = logging.getLogger("confser"), logging.StreamHandler(sys.stdout)
        >>> log.addHandler(handler)
        >>> log.setLevel("INFO")
        >>> model = cs.Sequential([cs.Dense(1, bias=False, name="line")], cs.FeedForward(1))
        >>> config = cs.TrainingConfig(cs.MSE(), cs.Sgd(0.25), listeners=[cs.Logging()])
        >>> run = cs.Trainer(model, config, params={"line/weight": [[0.0]]})
        >>> x, y = np.array([[1.0]]), np.array([[4.0]])
        >>> run = run.fit(x, y, epochs=2)
        training, epoch 1: loss 16
        training, epoch 2: loss 4
        >>> log.removeHandler(handler)
        >>> log.setLevel("NOTSET")
    """

    every: Count | None = None

    def on_batch(self, event: Event, state: State) -> None:
        if self.every and event.stepped and event.run.step % self.every == 0 and event.run.rank == 0:
            _log.info("step %d: loss %.4g", event.run.step, event.loss)

    def on_epoch(self, event: Event, state: State) -> None:
        if event.run.rank == 0:
            _log.info("%s, epoch %d: %s", event.operation.value, event.run.epoch, _summary(event.metrics))


@register("confser.History")
class History(Listener):
    """Keeps each epoch's metrics, and the loss and learning rate by step, as `run.history`.

    It is one of the default listeners.

    Args:
        points: How many steps to keep at most. Whenever there are more, every other one is dropped, so
            checkpoints stay small.
        operations: The operations that it is told of.

    Examples:
        >>> model = cs.Sequential([cs.Dense(1, bias=False, name="line")], cs.FeedForward(1))
        >>> config = cs.TrainingConfig(cs.MSE(), cs.Sgd(0.25))
        >>> run = cs.Trainer(model, config, params={"line/weight": [[0.0]]})
        >>> x, y = np.array([[1.0]]), np.array([[4.0]])
        >>> run.fit(x, y, epochs=3).history["steps"]
        {'step': [1, 2, 3], 'loss': [16.0, 4.0, 1.0], 'learning_rate': [0.25, 0.25, 0.25]}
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
    """Adds up the seconds and the batches of each operation.

    The seconds of training include what happens between batches, such as validation and saving. Of a run's
    state, this alone differs when the run is repeated.

    Args:
        operations: The operations that it is told of.

    Examples:
        >>> model = cs.Sequential([cs.Dense(1, bias=False, name="line")], cs.FeedForward(1))
        >>> config = cs.TrainingConfig(cs.MSE(), cs.Sgd(0.25), listeners=[cs.Timing()])
        >>> run = cs.Trainer(model, config, params={"line/weight": [[0.0]]})
        >>> x, y = np.array([[1.0]]), np.array([[4.0]])
        >>> run.fit(x, y, epochs=3).listener_state(cs.Timing)
        {'training': {'seconds': ..., 'batches': 3}}
    """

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
    """Raises a `DivergenceError` after a batch whose loss is above a limit.

    A loss that is not finite stops every run, even without this.

    Args:
        limit: The largest loss that is allowed.
        operations: The operations that it is told of.

    Examples:
        >>> model = cs.Sequential([cs.Dense(1, bias=False, name="line")], cs.FeedForward(1))
        >>> config = cs.TrainingConfig(cs.MSE(), cs.Sgd(0.25), listeners=[cs.DivergenceCheck(10)])
        >>> run = cs.Trainer(model, config, params={"line/weight": [[0.0]]})
        >>> x, y = np.array([[1.0]]), np.array([[4.0]])
        >>> run.fit(x, y, epochs=3)
        Traceback (most recent call last):
        confser.errors...DivergenceError: the loss at step 1 is 16, above 10
    """

    limit: float

    def on_batch(self, event: Event, state: State) -> None:
        if event.loss is not None and not event.loss <= self.limit:
            raise DivergenceError(
                f"the loss at step {event.run.step} is {event.loss:.4g}, above {self.limit:g}"
            )


@register("confser.EarlyStopping")
class EarlyStopping(Listener):
    """Stops the run once a metric no longer improves, and puts back the best epoch's parameters.

    It keeps a copy of those parameters, so `run.best()` has them at any time.

    Args:
        metric: The name of the metric to watch.
        patience: After how many epochs without a new best it stops.
        mode: Whether lower or higher is better. By default it is "max" for the built-in metrics of which more
            is better, and otherwise "min".
        min_delta: A new best must beat the old one by more than this.
        operations: The operations that it is told of.

    Examples:
        >>> model = cs.Sequential([cs.Dense(1, bias=False, name="line")], cs.FeedForward(1))
        >>> config = cs.TrainingConfig(cs.MSE(), cs.Sgd(0.25), listeners=[cs.EarlyStopping()])
        >>> run = cs.Trainer(model, config, params={"line/weight": [[0.0]]})
        >>> x, y = np.array([[1.0]]), np.array([[4.0]])
        >>> run.fit(x, y, epochs=100, validation=(x, y - 1)).stop_reason
        'validation_loss was best in epoch 2'
        >>> run.epoch, run.params["line/weight"].tolist()
        (5, [[3.0]])
    """

    metric: str = "validation_loss"
    patience: Count = 3
    mode: Literal["min", "max"] | None = None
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
    """Says when `fit` saves to its `checkpoints` folder, and which files it keeps there.

    `fit` always saves at its end. Without this listener it also saves after every epoch and every 10 minutes,
    and keeps the latest three. If you pass it a `Checkpoints`, that object's own `keep` and `background`
    apply.

    Args:
        operations: The operations that it is told of.
        steps: Save after every so many updates.
        epochs: Save after every so many epochs.
        minutes: Save once this long has passed since it last asked for a save.
        keep: Which checkpoints to keep, such as `[cs.Latest(3)]`.
        background: Whether to write while training goes on.

    Examples:
        >>> model = cs.Sequential([cs.Dense(1, bias=False, name="line")], cs.FeedForward(1))
        >>> config = cs.TrainingConfig(cs.MSE(), cs.Sgd(0.25), listeners=[cs.Checkpointing(steps=2)])
        >>> run = cs.Trainer(model, config, params={"line/weight": [[0.0]]})
        >>> x, y = np.array([[1.0]]), np.array([[4.0]])
        >>> run = run.fit(x, y, until_step=5, checkpoints="runs")
        >>> cs.Checkpoints("runs").steps()
        [2, 4, 5]
    """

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
