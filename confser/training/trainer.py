"""A model, its optimizer and its place in the data: one run."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from confser import checkpoint
from confser.checkpoint import (
    Blueprint,
    Checkpoints,
    File,
    FlatViews,
    State,
    Stateful,
    StateUpgrade,
    Varying,
    is_folder,
    load_sharded,
)
from confser.errors import CheckpointError, CheckpointMismatchError, ConfigError, DataError, listing
from confser.nn.graph.model import Model
from confser.nn.graph.network import Network
from confser.optim import Optimizer, StateReport
from confser.preprocessors import Normalizer
from confser.serial import register, replace
from confser.signals import Uninterrupted
from confser.training.compute.inference import Inference
from confser.training.compute.learner import Learner
from confser.training.compute.mpi import Mpi, launched
from confser.training.compute.normalizing import Normalizing
from confser.training.compute.plan import (
    check_fit,
    first_values,
    listed,
    optimizer_settings,
    without_layer_dtypes,
)
from confser.training.compute.ranked import digest_of
from confser.training.config import TrainingConfig
from confser.training.data.datasets import Dataset, whole_batch
from confser.training.data.fingerprints import CheckedData
from confser.training.evaluation.evaluators import Evaluator
from confser.training.evaluation.metrics import start_totals
from confser.training.listeners.base import (
    Event,
    Listener,
    Listening,
    Notifier,
    Operation,
    saved_part,
    states_for,
)
from confser.training.listeners.built_in import EarlyStopping, History
from confser.training.loop import pretraining
from confser.training.loop.edits import Edits
from confser.training.loop.fitting import Fitting, Progress, limits_of
from confser.training.loop.folder import Folder, FolderMemory, saved_columns

_SHAPING_AN_EPOCH = {"seed", "shuffle", "evaluators"}
_SHAPING_A_STEP = {"batch_size", "truncate", "accumulate", "reduction"}


@register("confser.TrainerConfig")
class TrainerConfig(Blueprint):
    """A model and how to train it: all that defines a run, apart from its data.

    `run.blueprint()` gives one, and a checkpoint of the run holds it.

    Args:
        model: The model.
        training: The training config.
    """

    model: Model
    training: TrainingConfig

    def build(self, state: State) -> "Trainer":
        network, optimizer = Network(self.model, self.training.dtype), state["optimizer"]
        wanted = {(spec.name, spec.shape) for spec in network.parameters}
        if differing := wanted ^ {(name, values.shape) for name, values in optimizer.params.items()}:
            names = listing(sorted({name for name, _ in differing}))
            raise CheckpointMismatchError(f"the saved parameters do not fit the saved model in {names}")
        run = Trainer.__new__(Trainer)
        run._learner = Learner(network, self.training, optimizer, None)
        run._folder_memory = FolderMemory()
        run.set_state(state)
        return run

    def upgrade_state(self, state: State, upgrade: StateUpgrade) -> State:
        state = upgrade(self, state)
        totals = state["progress"]["totals"]
        totals["evaluators"] = list(map(upgrade, self.training.evaluators, totals["evaluators"]))
        return state | {"listeners": list(map(upgrade, self.training.listeners, state["listeners"]))}


class Trainer(Stateful):
    """One training run of a model, which carries on bit for bit after it is saved and loaded.

    Every method takes and returns raw data, and applies the config's normalizers itself. For several inputs,
    outputs or masks, pass and get lists.

    Args:
        model: A `Sequential` or a `Graph`.
        config: How to train it.
        params: First values for some or all parameters, by name. The others are drawn from the config's seed.
        executor: What computes the parts of a batch that `config.devices` asks for. It never changes the
            result. By default it is a thread pool, or under `mpiexec` it is `Mpi()`.

    Raises:
        ConfigError: If a layer cannot take its input, or the config does not fit the model.
        DataError: If `params` has an unknown name, a wrong shape, or values too large for the dtype.

    Examples:
        >>> model = cs.Sequential([cs.Dense(1)], cs.FeedForward(1))
        >>> run = cs.Trainer(model, cs.TrainingConfig(cs.MSE(), cs.Sgd(0.25)))
        >>> x = np.array([[-1.0], [1.0]])
        >>> run.fit(x, 2 * x + 1, epochs=20).predict(np.array([[3.0]])).round(2).tolist()
        [[7.0]]
    """

    _fitting = False

    def __init__(
        self,
        model: Model,
        config: TrainingConfig,
        *,
        params: Mapping[str, Any] | None = None,
        executor: Executor | Mpi | None = None,
    ) -> None:
        TrainerConfig(model, config)  # checks their types
        network = Network(model, config.dtype)
        check_fit(network, config)
        optimizer = Optimizer(
            first_values(network, config, params or {}), **optimizer_settings(network, config)
        )
        self._learner = Learner(network, config, optimizer, executor)
        self._folder_memory = FolderMemory()
        self._progress = Progress(
            start_totals(config.evaluators), edits=Edits() if params else Edits().left_with(self.params)
        )
        self._listener_states = [listener.initial_state() for listener in config.listeners]
        self._pretraining: dict[str, Optimizer] = {}

    @classmethod
    def load(cls, file: File, *, executor: Executor | Mpi | None = None) -> "Trainer":
        """Load a run from a file, or from the latest undamaged checkpoint in a folder.

        Args:
            file: A path, a URL or a file object.
            executor: As in the constructor. It is not saved with a run.

        Returns:
            The run, ready to predict or to train on.

        Raises:
            CheckpointError: If there is no checkpoint, it is damaged, or it holds something other than a run.

        Examples:
            >>> model = cs.Sequential([cs.Dense(1, bias=False, name="line")], cs.FeedForward(1))
            >>> config = cs.TrainingConfig(cs.MSE(), cs.Sgd(0.25))
            >>> run = cs.Trainer(model, config, params={"line/weight": [[0.0]]})
            >>> x, y = np.array([[1.0]]), np.array([[4.0]])
            >>> run.fit(x, y, epochs=2).save("run.h5")
            >>> loaded = cs.Trainer.load("run.h5")
            >>> loaded.step, cs.differences(loaded, run)
            (2, [])
        """
        if isinstance(file, str | os.PathLike) and is_folder(file):
            store = Checkpoints(file, ranks=executor if isinstance(executor, Mpi) else None)
            return store.read_latest(lambda path: cls.load(path, executor=executor))
        executor = executor or launched()
        if isinstance(executor, Mpi) and executor.size > 1:
            run = load_sharded(file, executor, ["optimizer/state"])
        else:
            run = checkpoint.load(file)
        if not isinstance(run, Trainer):
            raise CheckpointError(
                f"{file} holds a {type(run).__name__}, not a Trainer; open it with confser.load"
            )
        run._learner.configure(run.network, run.config, executor)
        return run

    def save(self, file: File) -> None:
        """Write the whole run to one file, as `cs.save(file, run)` does.

        Args:
            file: A path, a URL or a file object.

        Raises:
            CheckpointError: If it cannot be written, or a step was cut short while it changed the state.
        """
        checkpoint.save(file, self)

    @property
    def model(self) -> Model:
        """The model."""
        return self.network.model

    @property
    def network(self) -> Network:
        """The model made ready to run, with the inferred type of each layer."""
        return self._learner.network

    @property
    def config(self) -> TrainingConfig:
        """The training config, which `reconfigure` changes."""
        return self._learner.config

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer, which holds the parameters and the updater's state."""
        return self._learner.optimizer

    @property
    def params(self) -> FlatViews:
        """The parameters as writable views, under names such as "layer0/weight"."""
        return self.optimizer.params

    @property
    def step(self) -> int:
        """How many updates have been made."""
        return self.optimizer.iteration

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""
        return self.optimizer.epoch

    @property
    def rank(self) -> int:
        """Which of the ranks that train this run this process is; 0 if it is alone."""
        return self._learner.ranks.rank if self._learner.ranks else 0

    @property
    def replicated(self) -> bool:
        """Whether several ranks train this run together."""
        return self._learner.ranks is not None

    @property
    def metrics(self) -> dict[str, Any]:
        """The metrics of the last finished epoch. Those of the validation data start with "validation_"."""
        return dict(self._progress.metrics)

    @property
    def stop_reason(self) -> str | None:
        """Why a listener has finished the run, if one has."""
        return self._progress.stop_reason

    @property
    def normalizers(self) -> tuple[Sequence[Normalizer | None], Sequence[Normalizer | None]]:
        """As fitted: those of the inputs, and those of the labels."""
        return tuple(self._learner.normalizing.features), tuple(self._learner.normalizing.labels)

    @property
    def column_names(self) -> dict[str, Sequence[str]]:
        """The columns of the frames that it has trained on, under "features[0]", "labels[0]" and so on."""
        return self._learner.normalizing.columns(self.network, self._progress.columns)

    @property
    def history(self) -> State:
        """The columns that the `History` listener keeps, under "steps" and "epochs"."""
        return {key: self.listener_state(History)[key] for key in ("steps", "epochs")}

    def listener_state(self, kind: type[Listener]) -> State:
        """What one of the config's listeners remembers.

        Args:
            kind: The listener's class. If there are several of it, the first one counts.

        Returns:
            Its state, without the keys that start with an underscore.

        Raises:
            ConfigError: If the config has no such listener.
        """
        for listener, state in self._listening():
            if isinstance(listener, kind):
                return saved_part(state)
        raise ConfigError(f"the run has no {kind.__name__} among its listeners")

    def best(self) -> "Trainer":
        """The run at its best, as [`EarlyStopping`][confser.training.EarlyStopping] has found it.

        Returns:
            A copy of this run with the parameters of the best epoch. Its counters and the updater's state are
            the present ones.

        Raises:
            ConfigError: If the config has no `EarlyStopping`.
        """
        params, best = self.listener_state(EarlyStopping)["params"], copy.deepcopy(self)
        for name, values in params.items():
            best.params[name] = values
        return best

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int | None = None,
        until_step: int | None = None,
        features_mask: Any = None,
        labels_mask: Any = None,
        validation: Any = None,
        checkpoints: Folder = None,
        listeners: Sequence[Listener] = (),
        new_data: bool = False,
    ) -> "Trainer":
        """Train until the run has finished `epochs` or reached `until_step`, whichever comes first.

        Both limits count from the start of the run, so a call that is repeated has nothing left to do. It
        also returns once a listener has stopped the run.

        Args:
            x: The features: an array, a memory map, an h5py dataset, a data frame, or anything with a length
                and rows by number. Without `y`, each item is a tuple
                `(features, labels[, features_mask[, labels_mask]])`.
            y: The labels.
            epochs: How many epochs the run is to have finished.
            until_step: How many updates it is to have made.
            features_mask: 1 for each real step or example, and 0 for padding.
            labels_mask: Likewise for the labels. By default the loss takes the mask that reaches the output.
            validation: A tuple `(x, y[, features_mask[, labels_mask]])` to evaluate after each epoch.
            checkpoints: A folder or a `Checkpoints` to save to, and to resume from if it is ahead of this
                run. See [`Checkpointing`][confser.training.Checkpointing] for when it saves.
            listeners: More listeners for this call only. They are not saved.
            new_data: Whether to accept other data than the run has had. Other training data starts the
                current epoch again.

        Returns:
            This run.

        Raises:
            ConfigError: If neither limit is given.
            DataError: If the data does not fit the model, or is not what the run has had.
            DivergenceError: If the loss or a gradient is not finite. That batch changes nothing.
            CheckpointMismatchError: If the folder holds a run with another config, or one that went on from
                other parameters than were given to this run or written to it.

        Examples:
            >>> model = cs.Sequential([cs.Dense(1, bias=False, name="line")], cs.FeedForward(1))
            >>> config = cs.TrainingConfig(cs.MSE(), cs.Sgd(0.25))
            >>> run = cs.Trainer(model, config, params={"line/weight": [[0.0]]})
            >>> x, y = np.array([[1.0]]), np.array([[4.0]])
            >>> run.fit(x, y, epochs=2, checkpoints="runs").params["line/weight"].tolist()
            [[3.0]]
            >>> again = cs.Trainer(model, config, params={"line/weight": [[0.0]]})  # As after a crash.
            >>> again.fit(x, y, epochs=3, checkpoints="runs").params["line/weight"].tolist()
            [[3.5]]
        """
        limits = limits_of(epochs, until_step)
        names = {**saved_columns(checkpoints, self.step), **self.column_names}
        training, held_out = Dataset(self.network, names, x, y, features_mask, labels_mask), None
        sets = {"training": (data := CheckedData(training))}
        if validation is not None:
            given = (
                validation if isinstance(validation, tuple | list) and len(validation) <= 4 else (validation,)
            )
            held_out = Dataset(self.network, training.names, *given)
            sets["validation"] = CheckedData(held_out)
        ranks, extra = self._join_ranks(), listed(listeners, Listener, "listeners")
        store, added = self._folder_memory.open(
            self, checkpoints, [*self.config.listeners, *extra], data, ranks
        )
        fingerprints = {use: checked.fingerprint for use, checked in sets.items()}
        self._learner.align_ranks(data=fingerprints, limits=limits, folder=store and store.folder)
        if store:
            fresh = "training" not in self._progress.fingerprints
            edits = self._progress.edits.with_any_edit(self.step, self.params)
            self._folder_memory.resume(self, store, data, limits, fresh, edits)

        with self._using_data(sets, new_data), store or nullcontext():
            Fitting(
                self._learner,
                self._progress,
                training,
                held_out,
                [*self._listening(), *((one, one.initial_state()) for one in (*extra, *added))],
                Event(self, Operation.TRAINING),
                partial(self._folder_memory.save, self, store) if store else None,
            ).run(*limits)
        if store:
            self._folder_memory.note_end(self, data)
        return self

    def train_batch(self, x: Any, y: Any, features_mask: Any = None, labels_mask: Any = None) -> float:
        """Train on one batch, for a loop of your own.

        That is one update, one for each piece under `truncate`, or part of one under `accumulate`. It counts
        no epochs, and fits no normalizer.

        Args:
            x: The features.
            y: The labels.
            features_mask: 1 for each real step or example, and 0 for padding.
            labels_mask: Likewise for the labels.

        Returns:
            The loss before the update, with penalties. Under `truncate` it is that of the last piece.

        Raises:
            DataError: If the data does not fit the model.
            ConfigError: If the config has a normalizer that is not yet fitted.
            DivergenceError: If the loss or a gradient is not finite. No update is made from it.

        Examples:
            >>> model = cs.Sequential([cs.Dense(1, bias=False, name="line")], cs.FeedForward(1))
            >>> config = cs.TrainingConfig(cs.MSE(), cs.Sgd(0.25))
            >>> run = cs.Trainer(model, config, params={"line/weight": [[0.0]]})
            >>> x, y = np.array([[1.0]]), np.array([[4.0]])
            >>> run.train_batch(x, y), run.train_batch(x, y)
            (16.0, 4.0)
        """
        if y is None:
            raise DataError("the labels are missing")
        ranks, learner = self._join_ranks(), self._learner
        names = {} if type(x) is type(y) is np.ndarray else self.column_names
        raw = whole_batch(learner.network, names, x, y, features_mask, labels_mask)
        if ranks:
            learner.align_ranks(data=digest_of(chain(*raw)))
        starts = learner.piece_starts(raw)
        carry: Any = {} if len(starts) > 1 else None
        with Uninterrupted(), self._notifier(Operation.TRAINING) as notifier:
            for start in starts:
                loss, notifier.event.stepped, carry = learner.learn(learner.piece(raw, start), carry)
                if names:
                    self._progress.columns |= names
                notifier.event.loss = loss
                notifier.batch()
        return loss

    def pretrain(
        self,
        x: Any,
        *,
        epochs: int,
        until_step: int | None = None,
        features_mask: Any = None,
        new_data: bool = False,
    ) -> "Trainer":
        """Train each [`AutoEncoder`][confser.nn.AutoEncoder] layer in turn, without labels.

        Each layer has counters and updater state of its own, which are saved with the run. `step` and `epoch`
        do not move.

        Args:
            x: The features.
            epochs: How many epochs each layer is to have had, counted from the start.
            until_step: Stops early, at this many steps of all layers together.
            features_mask: 1 for each real step or example, and 0 for padding.
            new_data: Whether to accept other data than pretraining has had.

        Returns:
            This run.

        Raises:
            ConfigError: If the model has no layer that can be pretrained.
            DataError: If the data does not fit the model, or is not what pretraining has had.
            DivergenceError: If the loss or a gradient is not finite.

        Examples:
            >>> model = cs.Sequential([cs.AutoEncoder(2), cs.Dense(1)], cs.FeedForward(4))
            >>> run = cs.Trainer(model, cs.TrainingConfig(cs.MSE()))
            >>> before = {name: values.copy() for name, values in run.params.items()}
            >>> run = run.pretrain(np.eye(4), epochs=1)
            >>> [name for name in before if (run.params[name] != before[name]).any()]
            ['layer0/weight', 'layer0/bias', 'layer0/visible_bias']
        """
        each, steps_left = limits_of(epochs, until_step)
        if not self.network.pretrainable:
            raise ConfigError("the model has no layer that can be pretrained, such as an AutoEncoder")
        data = Dataset(self.network, self.column_names, x, None, features_mask, labelled=False)
        self._join_ranks()
        with self._using_data({"pretraining": CheckedData(data)}, new_data):
            for layer in self.network.pretrainable:
                if steps_left <= 0:
                    break
                if layer not in self._pretraining:
                    self._pretraining[layer] = pretraining.layer_optimizer(self._learner, layer)
                optimizer = self._pretraining[layer]
                pretraining.pretrain(self._learner, layer, optimizer, data, each, steps_left)
                steps_left -= optimizer.iteration
        return self

    def predict(self, x: Any, features_mask: Any = None) -> Any:
        """Run the model on some data, a batch at a time. The parameters do not change.

        Args:
            x: The features.
            features_mask: 1 for each real step or example, and 0 for padding.

        Returns:
            The model's output, after the loss's `activation` if it has one, in the labels' own units. Several
            outputs come as a list.

        Raises:
            DataError: If the data does not fit the model.
            ConfigError: If the config has a normalizer that is not yet fitted.

        Examples:
            >>> model = cs.Sequential([cs.Dense(2)], cs.FeedForward(1))
            >>> run = cs.Trainer(model, cs.TrainingConfig(cs.CrossEntropy(activation=cs.Softmax())))
            >>> run.predict(np.zeros((1, 1))).tolist()
            [[0.5, 0.5]]
        """
        data = Dataset(self.network, self.column_names, x, None, features_mask, labelled=False)
        outputs = Inference(self._learner).predict(data, self._notifier(Operation.INFERENCE))
        return outputs[0] if len(outputs) == 1 else outputs

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        features_mask: Any = None,
        labels_mask: Any = None,
        *,
        evaluators: Sequence[Evaluator] | None = None,
    ) -> dict[str, Any]:
        """Measure the model on some data. The parameters do not change.

        Args:
            x: The features, or without `y` a data set of tuples, as in `fit`.
            y: The labels.
            features_mask: 1 for each real step or example, and 0 for padding.
            labels_mask: Likewise for the labels.
            evaluators: The metrics to compute, in place of the config's.

        Returns:
            The "loss" for each example, without penalties, and the evaluators' metrics. If the model has
            several outputs, the name of each metric starts with that of its output and a slash.

        Raises:
            DataError: If the data does not fit the model.
            ConfigError: If the config has a normalizer that is not yet fitted.

        Examples:
            >>> model = cs.Sequential([cs.Dense(1, bias=False, name="line")], cs.FeedForward(1))
            >>> config = cs.TrainingConfig(cs.MSE(), cs.Sgd(0.25))
            >>> run = cs.Trainer(model, config, params={"line/weight": [[0.0]]})
            >>> x, y = np.array([[1.0]]), np.array([[4.0]])
            >>> metrics = run.evaluate(x, y, evaluators=[cs.RegressionErrors()])
            >>> metrics["loss"], metrics["mae"]
            (16.0, 4.0)
        """
        data = Dataset(self.network, self.column_names, x, y, features_mask, labels_mask)
        evaluators = (
            self.config.evaluators if evaluators is None else listed(evaluators, Evaluator, "evaluators")
        )
        return Inference(self._learner).evaluate(data, evaluators, self._notifier(Operation.EVALUATION))

    def reconfigure(self, **changes: Any) -> StateReport:
        """Change the config, and keep the parameters, the counters and all state that still applies.

        Args:
            **changes: New values for fields of the [`TrainingConfig`][confser.training.TrainingConfig].

        Returns:
            Which of the updater's slots were kept, started afresh and dropped.

        Raises:
            ConfigError: If a value is invalid, or cannot change now. `listeners` cannot change within `fit`.
                `seed`, `shuffle` and `evaluators` cannot change within an epoch. `batch_size`, `truncate`,
                `accumulate` and `reduction` cannot change between the pieces of a batch or the batches of an
                update.

        Examples:
            >>> model = cs.Sequential([cs.Dense(1, bias=False, name="line")], cs.FeedForward(1))
            >>> config = cs.TrainingConfig(cs.MSE(), cs.Sgd(0.25))
            >>> run = cs.Trainer(model, config, params={"line/weight": [[0.0]]})
            >>> x, y = np.array([[1.0]]), np.array([[4.0]])
            >>> report = run.reconfigure(updater=cs.Sgd(0.5))
            >>> run.fit(x, y, epochs=1).params["line/weight"].tolist()
            [[4.0]]
        """
        with Uninterrupted():
            return self._change(self.model, replace(self.config, **changes))

    def cast(self, dtype: DTypeLike) -> StateReport:
        """Convert the parameters and state of every layer, even of one that had a dtype of its own.

        Args:
            dtype: float16, float32 or float64.

        Returns:
            Which of the updater's slots were kept, started afresh and dropped.

        Raises:
            ConfigError: If it is another dtype.
            DataError: If a value is too large for it.

        Examples:
            >>> model = cs.Sequential([cs.Dense(1, bias=False, name="line")], cs.FeedForward(1))
            >>> config = cs.TrainingConfig(cs.MSE(), cs.Sgd(0.25))
            >>> run = cs.Trainer(model, config, params={"line/weight": [[0.0]]})
            >>> x, y = np.array([[1.0]]), np.array([[4.0]])
            >>> report = run.cast(np.float64)
            >>> run.params["line/weight"].dtype
            dtype('float64')
        """
        with Uninterrupted():
            return self._change(without_layer_dtypes(self.model), replace(self.config, dtype=dtype))

    def blueprint(self) -> TrainerConfig:
        return TrainerConfig(self.model, self.config)

    def get_state(self) -> State:
        edits = self._progress.edits.left_with(self.params) if self._fitting else self._progress.edits
        return {
            "optimizer": self.optimizer,
            "learner": Varying(self._learner.get_state()),
            "normalizers": Varying(self._learner.normalizing._asdict()),
            "progress": Varying(vars(self._progress) | {"edits": edits._asdict()}),
            "listeners": Varying([saved_part(state) for state in self._listener_states]),
            "pretraining": Varying(self._pretraining),
        }

    def set_state(self, state: State) -> None:
        self._learner.set_state(state["learner"])
        self._learner.normalizing = Normalizing(**state["normalizers"])
        edits = Edits.saved_in(state["progress"])
        if "edits" not in state["progress"]:
            edits = Edits(known_from=max(1, self.step)).left_with(self.params)
        self._progress = Progress(**state["progress"] | {"edits": edits})
        self._listener_states = state["listeners"]
        self._pretraining = state["pretraining"]
        self._folder_memory.restored_step = self.step

    def __reduce__(self) -> tuple[Any, ...]:
        state = {
            key: part.value if isinstance(part, Varying) else part for key, part in self.get_state().items()
        }
        return self.blueprint().build, (state,)

    def __repr__(self) -> str:
        return f"<Trainer of {len(self.network.nodes)} layers at step {self.step}, epoch {self.epoch}>"

    def _listening(self) -> Listening:
        return zip(self.config.listeners, self._listener_states, strict=True)

    def _notifier(self, operation: Operation) -> Notifier:
        return Notifier(self._listening(), Event(self, operation))

    def _place(self) -> Any:
        pretrained = sum(optimizer.iteration for optimizer in self._pretraining.values())
        return self.step, self._progress.position, self._progress.time, pretrained

    @contextmanager
    def _using_data(self, sets: Mapping[str, CheckedData], new_data: bool) -> Iterator[None]:
        """Make these the run's data for one call. Data on which the first batch fails leaves no trace."""
        learner, progress, place = self._learner, self._progress, self._place()
        normalizing, before = learner.normalizing, copy.copy(progress)
        changed, restarted = progress.changed_data(sets, new_data), False
        progress.edits, self._fitting = progress.edits.with_any_edit(self.step, self.params), True
        try:
            progress.take_data(sets, changed)
            learner.normalizing = normalizing.fitted(self.network, next(iter(sets.values())).data)
            for use, checked in sets.items():
                if use != "pretraining" and (use in changed or use not in before.fingerprints):
                    Inference(learner).check_first_example(checked.data)
            if restarted := bool(changed - {"pretraining"}):
                with Uninterrupted():
                    self._restart("training" in changed)
            yield
        except BaseException:
            if not restarted and place == self._place():
                learner.normalizing, progress.columns = normalizing, before.columns
                progress.fingerprints, progress.examples = before.fingerprints, before.examples
            raise
        finally:
            with Uninterrupted():
                progress.edits, self._fitting = progress.edits.left_with(self.params), False

    def _restart(self, epoch: bool) -> None:
        if epoch:
            self._progress.restart_epoch(self.config)
        self._progress.stop_reason = None
        for listener, state in self._listening():
            listener.on_new_data(state)

    def _join_ranks(self) -> Mpi | None:
        """Done only once it trains, so that a run which is merely converted or used stays whole."""
        if self._learner.executor is None and (ranks := launched()):
            self._learner.configure(self.network, self.config, ranks)
        return self._learner.ranks

    def _change(self, model: Model, config: TrainingConfig) -> StateReport:
        learner, old, progress = self._learner, self.config, self._progress
        changed = {
            field.name for field in fields(config) if getattr(old, field.name) != getattr(config, field.name)
        }
        for moment, is_now, fixed in (
            ("within `fit`", self._fitting, {"listeners"}),
            ("within an epoch", progress.position or progress.time, _SHAPING_AN_EPOCH),
            ("within a batch or an update", progress.time or learner.accumulating, _SHAPING_A_STEP),
        ):
            if is_now and changed & fixed:
                raise ConfigError(f"{listing(sorted(changed & fixed))} cannot change {moment}")
        network = Network(model, config.dtype)
        check_fit(network, config)
        fresh = Normalizing.of(network, config)
        fresh.columns(network, progress.columns)
        dtypes = {spec.name: spec.dtype for spec in network.parameters}
        # Only what has changed, so that a change which was made to the optimizer itself stays.
        before, after = optimizer_settings(self.network, old), optimizer_settings(network, config)
        settings = {name: value for name, value in after.items() if value != before[name]}
        report = self.optimizer.reconfigure(dtype=dtypes, **settings)

        self._listener_states = states_for(config.listeners, self._listening())
        learner.normalizing = Normalizing(
            fresh.features if "normalizer" in changed else learner.normalizing.features,
            fresh.labels if "label_normalizer" in changed else learner.normalizing.labels,
        )
        if "evaluators" in changed:
            progress.restart_epoch(config)
        if not set(old.listeners) <= set(config.listeners):
            progress.stop_reason = None
        learner.configure(network, config, learner.executor)
        for layer, optimizer in self._pretraining.items():
            rules = pretraining.layer_optimizer(learner, layer).config.rules
            optimizer.reconfigure(dtype={name: dtypes[name] for name in optimizer.params}, rules=rules)
        return report
