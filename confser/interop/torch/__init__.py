"""Exact resume for PyTorch loops, and confser's updaters behind the `torch.optim` interface."""

from confser.checkpoint import register_adapter
from confser.interop.torch.data.adapters import (
    AcceleratorAdapter,
    LoaderAdapter,
    PlainLoaderAdapter,
    PreparedLoaderAdapter,
)
from confser.interop.torch.data.loader import ResumableLoader
from confser.interop.torch.distributed import TorchRanks
from confser.interop.torch.gradients import Gradients, GradientsAdapter
from confser.interop.torch.modules import ModuleAdapter
from confser.interop.torch.optimizer import FlatOptimizer
from confser.interop.torch.optimizer_state import OptimizerAdapter
from confser.interop.torch.randomness import GeneratorAdapter, GlobalRandomAdapter, GlobalRandomState
from confser.interop.torch.reading import read_checkpoint
from confser.interop.torch.schedulers import CompanionAdapter, ScalerAdapter, SchedulerAdapter
from confser.interop.torch.state_dicts import StateDictAdapter
from confser.interop.torch.tensors import SparseAdapter, TensorAdapter
from confser.interop.torch.translation import convert_optimizer

__all__ = [
    "FlatOptimizer",
    "GlobalRandomState",
    "Gradients",
    "ResumableLoader",
    "TorchRanks",
    "convert_optimizer",
    "read_checkpoint",
]

ADAPTERS = (
    TensorAdapter(),
    SparseAdapter(),
    ModuleAdapter(),
    OptimizerAdapter(),
    SchedulerAdapter(),
    ScalerAdapter(),
    GeneratorAdapter(),
    PreparedLoaderAdapter(),
    PlainLoaderAdapter(),
    AcceleratorAdapter(),
    CompanionAdapter(),
)

# These classes derive from none of torch's, so they do not lead to the entry point.
for _adapter in (LoaderAdapter(), GlobalRandomAdapter(), GradientsAdapter(), StateDictAdapter()):
    register_adapter(_adapter)
