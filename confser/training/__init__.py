"""The trainer, its config, evaluators and listeners."""

from confser.training.compute.mpi import Mpi
from confser.training.config import Device, Initialize, TrainingConfig, cpus
from confser.training.evaluation.evaluators import (
    Accuracy,
    BinaryAccuracy,
    Evaluator,
    PrecisionRecallF1,
    RegressionErrors,
    RocAuc,
    TopKAccuracy,
)
from confser.training.listeners.base import Event, Listener, Operation
from confser.training.listeners.built_in import (
    Checkpointing,
    DivergenceCheck,
    EarlyStopping,
    History,
    Logging,
    ProgressBar,
    Timing,
)
from confser.training.trainer import Trainer, TrainerConfig

__all__ = [
    "Accuracy",
    "BinaryAccuracy",
    "Checkpointing",
    "Device",
    "DivergenceCheck",
    "EarlyStopping",
    "Evaluator",
    "Event",
    "History",
    "Initialize",
    "Listener",
    "Logging",
    "Mpi",
    "Operation",
    "PrecisionRecallF1",
    "ProgressBar",
    "RegressionErrors",
    "RocAuc",
    "Timing",
    "TopKAccuracy",
    "Trainer",
    "TrainerConfig",
    "TrainingConfig",
    "cpus",
]
