"""`confser train`."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import Any

from confser import serial
from confser.checkpoint import Alone, Checkpoints
from confser.cli.inputs import sources
from confser.cli.inputs.config_files import read_trainer_config
from confser.cli.inputs.overrides import overridden
from confser.cli.output.messages import tell
from confser.cli.output.printing import print_json, say, show_metrics
from confser.errors import CheckpointError, ConfigError, naming
from confser.remote import Url
from confser.training import Logging, ProgressBar, Trainer, TrainerConfig
from confser.training.compute.mpi import launched


@contextmanager
def speaking_once() -> Iterator[None]:
    """Under mpiexec, all ranks but the first keep quiet, unless they fail."""
    ranks = launched()
    if ranks is None or ranks.rank == 0:
        yield
        return
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        yield


def open_run(
    start: Path,
    out: Path,
    settings: Sequence[tuple[str, str]],
    reconfigure: bool,
    dl4j_options: Mapping[str, str],
) -> Trainer:
    """The run in `out` if there is one, and else the one that `start` defines or holds."""
    ranks = launched()
    given = None if sources.kind_of(start).is_config else sources.load_run(start, dl4j_options, ranks)
    wanted = overridden(read_trainer_config(start) if given is None else given.blueprint(), settings)
    if (ranks or Alone()).together("listing checkpoints", Checkpoints(out).steps)[0]:
        run = given if given is not None and _same(start, out) else sources.load_run(out, {}, ranks)
        if given is not None and given.step > run.step:
            raise CheckpointError(
                f"{start} is at step {given.step}, but {out} has a run at step {run.step}; use another --out"
            )
        _take_config(run, wanted, out, reconfigure)
        tell(f"resuming {out} from step {run.step:,}, epoch {run.epoch:,}")
        return run
    if given is None:
        with naming(start):
            return Trainer(wanted.model, wanted.training, executor=ranks)
    _take_config(given, wanted, start, reconfigure=True)
    return given


def _same(a: Path, b: Path) -> bool:
    return a == b if isinstance(a, Url) or isinstance(b, Url) else a.samefile(b)


def _take_config(run: Trainer, wanted: TrainerConfig, place: Path, reconfigure: bool) -> None:
    if not (changes := serial.diff(run.blueprint(), wanted)):
        return
    lines = "".join(f"\n  {change}" for change in changes)
    if run.model != wanted.model:
        raise ConfigError(f"{place} has another model; start from a config, with a new --out:{lines}")
    if not reconfigure:
        raise ConfigError(f"{place} has other settings; add --reconfigure, or use another --out:{lines}")
    run.reconfigure(**{field.name: getattr(wanted.training, field.name) for field in fields(wanted.training)})
    tell(f"changing the run's settings:{lines}")


def train(run: Trainer, out: Path, as_json: bool, **arguments: Any) -> None:
    """Fit with these `arguments`, showing progress, and report where the run has got to."""
    progress = ProgressBar if sys.stderr.isatty() else Logging
    added = [] if any(isinstance(listener, progress) for listener in run.config.listeners) else [progress()]
    store, first_step = Checkpoints(out), run.step
    try:
        with _showing_log():
            run.fit(**arguments, checkpoints=out, listeners=added)
    except (KeyboardInterrupt, SystemExit):
        if steps := store.steps():
            tell(f"stopped; run the same command to resume from step {steps[-1]:,}")
        raise
    saved = out / store.path(run.step).name if run.step in store.steps() else None
    if as_json:
        counters = {"step": run.step, "epoch": run.epoch, "steps_taken": run.step - first_step}
        print_json(counters | {"metrics": run.metrics, "stop_reason": run.stop_reason, "checkpoint": saved})
        return
    if run.stop_reason:
        say(f"stopped early: {run.stop_reason}")
    elif run.step == first_step:
        say("nothing to do; to train further, raise --epochs or --until-step")
    say(f"step {run.step:,}, epoch {run.epoch:,}" + (f", in {saved}" if saved else ""))
    if run.metrics:
        say(show_metrics(run.metrics))


class _Telling(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.getMessage())


@contextmanager
def _showing_log() -> Iterator[None]:
    logger, handler = logging.getLogger("confser"), _Telling()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
