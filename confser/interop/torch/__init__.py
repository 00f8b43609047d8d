"""Exact resume for PyTorch loops, and confser's updaters behind the `torch.optim` interface."""

from confser.errors import needing_extra

with needing_extra("torch", __name__):
    import torch  # noqa: F401

from confser.checkpoint import register_adapter
from confser.interop.torch.data.adapters import (
    AcceleratorAdapter,
    LoaderAdapter,
    PlainLoaderAdapter,
    PreparedLoaderAdapter,
)
from confser.interop.torch.data.loader import ResumableLoader
from confser.interop.torch.optimizers.adapter import OptimizerAdapter
from confser.interop.torch.optimizers.flat_optimizer import FlatOptimizer
from confser.interop.torch.optimizers.schedulers import CompanionAdapter, ScalerAdapter, SchedulerAdapter
from confser.interop.torch.optimizers.translation import convert_optimizer
from confser.interop.torch.ranks.distributed import TorchRanks
from confser.interop.torch.state.gradients import Gradients, GradientsAdapter
from confser.interop.torch.state.modules import ModuleAdapter
from confser.interop.torch.state.randomness import GeneratorAdapter, GlobalRandomAdapter, GlobalRandomState
from confser.interop.torch.state.reading import read_checkpoint
from confser.interop.torch.state.state_dicts import StateDictAdapter
from confser.interop.torch.state.tensors import SparseAdapter, TensorAdapter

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
