"""JAX arrays, random keys and pytrees in checkpoints, with the modules of flax and equinox."""

from confser.errors import needing_extra

with needing_extra("jax", __name__):
    import jax  # noqa: F401

from confser.interop.jax.arrays import ArrayAdapter, KeyAdapter, RefAdapter
from confser.interop.jax.classes import EquinoxAdapter, PytreeAdapter
from confser.interop.jax.distributed import JaxRanks
from confser.interop.jax.nnx import NnxAdapter, StateAdapter, VariableAdapter
from confser.interop.jax.optax import HyperparamsAdapter

__all__ = ["JaxRanks"]

ADAPTERS = (
    ArrayAdapter(),
    KeyAdapter(),
    RefAdapter(),
    VariableAdapter(),
    StateAdapter(),
    NnxAdapter(),
    EquinoxAdapter(),
    HyperparamsAdapter(),
    PytreeAdapter(),
)
