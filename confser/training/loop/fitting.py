"""The loop of `fit`. Between any two batches, all that it knows is in a `Progress`, which is saved."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from confser.checkpoint import Preemption, State
from confser.errors import ConfigError, DataError, Problem
from confser.preprocessors.workspace import Array
from confser.signals import Uninterrupted
from confser.training.compute.inference import Inference
from confser.training.compute.learner import Learner
from confser.training.compute.parts import Carry
from confser.training.config import TrainingConfig
from confser.training.data.datasets import Dataset
from confser.training.data.fingerprints import NEW_DATA, CheckedData, Fingerprint
from confser.training.data.randomness import generator, shuffled
from confser.training.evaluation.metrics import metrics_of, numbers_in, start_totals
from confser.training.listeners.base import Event, Listening, Notifier, Operation
from confser.training.loop.edits import Edits


@dataclass
class Progress:
    totals: State
    position: int = 0  # the examples of this epoch that are done
    time: int = 0  # the steps of the current batch's sequences that are done
    carry: Carry = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)  # of the last whole epoch
    stop_reason: str | None = None
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    examples: dict[str, Array] = field(default_factory=dict)  # their digests, where a fingerprint is sampled
    columns: dict[str, Sequence[str]] = field(default_factory=dict)
    edits: Edits = field(default_factory=Edits)

    def restart_epoch(self, config: TrainingConfig) -> None:
        self.totals, self.position, self.time, self.carry = start_totals(config.evaluators), 0, 0, {}

    def changed_data(self, sets: Mapping[str, CheckedData], new: bool) -> set[str]:
        """The uses for which this is other data than the run has had, which is refused unless it is `new`."""
        changes = {
            f"{use} {name} was {known.get(name, 'absent')}, and is {given.get(name, 'absent')}": use
            for use, known in self.fingerprints.items()
            if use in sets and not sets[use].fits(known)
            for given in [sets[use].fingerprint]
            for name in known | given
            if known.get(name) != given.get(name)
        }
        if changes and not new:
            problems = tuple(map(Problem, changes))
            raise DataError("this is not the data that the run has had", problems=problems, remedy=NEW_DATA)
        changed = set(changes.values())
        # Whether to start afresh must be known now, so here it takes reading them all.
        unsure = (sets.keys() & self.examples.keys()) - changed if new else ()
        return changed | {use for use in unsure if sets[use].differs_from(self.examples[use])}

    def take_data(self, sets: Mapping[str, CheckedData], changed: set[str]) -> None:
        """Note these as the run's data. It replaces the dicts, so that a copy of this keeps the old ones."""
        self.fingerprints, self.examples = dict(self.fingerprints), dict(self.examples)
        for use, checked in sets.items():
            self.fingerprints[use] = checked.fingerprint
            if use in changed or not checked.sampled:
                self.examples.pop(use, None)
            if checked.sampled:
                checked.watch(self.examples.setdefault(use, np.zeros(checked.data.size, np.uint64)), use)
            self.columns = self.columns | checked.data.names


def limits_of(epochs: int | None, until_step: int | None) -> tuple[float, float]:
    if epochs is None and until_step is None:
        raise ConfigError(
            "say how far to train, with epochs= or until_step=; both count from the run's start"
        )
    for name, limit in (("epochs", epochs), ("until_step", until_step)):
        if limit is not None and (isinstance(limit, bool) or not hasattr(limit, "__index__") or limit < 0):
            raise ConfigError(f"{name}: {limit!r} is not a whole number from 0")
    return math.inf if epochs is None else int(epochs), math.inf if until_step is None else int(until_step)


def epoch_order(config: TrainingConfig, size: int, *place: int | str) -> Array | None:
    return shuffled(size, generator(config.seed, "shuffle", *place)) if config.shuffle else None


def rows_at(order: Array | None, start: int, count: int) -> slice | Array:
    return slice(start, start + count) if order is None else order[start : start + count]


@dataclass
class Fitting:
    """One call of `fit`. Listeners may reconfigure the learner, so nothing of it is kept across them."""

    learner: Learner
    progress: Progress
    data: Dataset
    validation: Dataset | None
    listening: Listening
    event: Event
    save: Callable[[dict[str, float] | None], None] | None
    _unsaved: bool = False

    def run(self, epochs: float, until_step: float) -> None:
        optimizer, progress = self.learner.optimizer, self.progress
        self.event.done, self.event.total = self._extent(epochs, until_step)
        self._notifier = Notifier(self.listening, self.event)
        order, ordered_epoch = None, None
        preemption, signals = Preemption(self._save_progress, self.learner.ranks), Uninterrupted()

        def stop_if_requested() -> None:
            signals.deliver()
            preemption.stop_if_requested()

        with preemption, signals, self._notifier:
            # An error in the validation, or a listener that saved, has left the last epoch open.
            if progress.position >= self.data.size:
                self._unsaved = True
                self._notify(of_batch=False)
            while optimizer.epoch < epochs and optimizer.iteration < until_step and not progress.stop_reason:
                if ordered_epoch != optimizer.epoch:
                    ordered_epoch = optimizer.epoch
                    order = epoch_order(self.learner.config, self.data.size, optimizer.epoch)
                try:
                    self._learn_batch(order, until_step, stop_if_requested)
                except BrokenExecutor:
                    # A terminal's or a scheduler's signal also reaches the workers. Nothing has changed.
                    stop_if_requested()
                    raise
            self._save_progress()

    def _learn_batch(
        self, order: Array | None, until_step: float, stop_if_requested: Callable[[], None]
    ) -> None:
        learner, progress, event = self.learner, self.progress, self.event
        raw = self.data.take(rows_at(order, progress.position, learner.config.batch_size))
        starts = learner.piece_starts(raw)
        for start in starts[progress.time // starts.step :]:
            last = start == starts[-1]
            ends_epoch = last and progress.position + raw.rows >= self.data.size
            piece, totals = learner.piece(raw, start), dict(progress.totals)
            observe = partial(Inference(learner).add, totals, learner.config.evaluators, piece)
            carry = progress.carry if len(starts) > 1 else None
            advance = partial(self._advance, totals, raw.rows, None if last else start + starts.step)
            event.loss, event.stepped, _ = learner.learn(piece, carry, ends_epoch, observe, advance)
            self._notify(of_batch=True)
            stop_if_requested()
            if learner.optimizer.iteration >= until_step or progress.stop_reason:
                return

    def _advance(self, totals: State, rows: int, next_piece: int | None, carry: Carry) -> None:
        progress, self._unsaved = self.progress, True
        if next_piece is None:
            progress.totals, progress.time, progress.carry = totals, 0, {}
            progress.position += rows
            self.event.done += 1
        else:
            # An example counts once, however many pieces it has.
            progress.totals = totals | {"rows": progress.totals["rows"]}
            progress.time, progress.carry = next_piece, carry

    def _notify(self, of_batch: bool) -> None:
        progress, event = self.progress, self.event
        try:
            if of_batch:
                self._notifier.batch()
            if progress.position >= self.data.size:
                self._close_epoch()
        finally:
            progress.stop_reason = event.stop_reason or progress.stop_reason
            progress.metrics = dict(event.stop_metrics or progress.metrics)
        if ranks := self.learner.ranks:
            # A listener may go by its own clock.
            requests = ranks.share("ending a batch", (event.save_requested, progress.stop_reason))
            event.save_requested = any(save for save, _ in requests)
            progress.stop_reason = next((reason for _, reason in requests if reason), None)
        if event.save_requested:
            event.save_requested = False
            self._save_progress()

    def _close_epoch(self) -> None:
        learner, progress, event = self.learner, self.progress, self.event
        evaluators = learner.config.evaluators
        metrics = metrics_of(progress.totals, evaluators, learner.network)
        if self.validation:
            validating = Event(event.run, Operation.TRAINING_VALIDATION)
            held_out = Inference(learner).evaluate(
                self.validation, evaluators, Notifier(self.listening, validating)
            )
            metrics |= {f"validation_{name}": value for name, value in held_out.items()}
            event.save_requested |= validating.save_requested
            event.stop_reason = event.stop_reason or validating.stop_reason
        with learner.optimizer.writes:
            progress.metrics = metrics
            progress.restart_epoch(learner.config)
            learner.optimizer.epoch += 1
        self._notifier.epoch(metrics)

    def _save_progress(self) -> None:
        if self.save and self._unsaved:
            # An epoch's metrics describe the parameters until the next update. None keeps a step's own.
            at_epoch_end = self.progress.position == self.progress.time == 0
            self.save(numbers_in(self.progress.metrics) if at_epoch_end else None)
            self._unsaved = False

    def _extent(self, epochs: float, until_step: float) -> tuple[int, int]:
        """How many batches are done, and how many there will be; the second is a guess under `truncate`."""
        learner, config = self.learner, self.learner.config
        per_epoch = math.ceil(self.data.size / config.batch_size)
        done = learner.optimizer.epoch * per_epoch + math.ceil(self.progress.position / config.batch_size)
        pieces = len(learner.piece_starts(self.data.take(slice(0, 1)))) if config.truncate else 1
        batches_per_step = per_epoch / math.ceil(per_epoch * pieces / config.accumulate)
        total = min(epochs * per_epoch, done + (until_step - learner.optimizer.iteration) * batches_per_step)
        return done, done if self.progress.stop_reason else max(done, math.ceil(total))
