"""JAX arrays, random keys and pytrees in checkpoints, with the modules of flax and equinox."""

from confser.interop.jax.arrays import ArrayAdapter, KeyAdapter, RefAdapter
from confser.interop.jax.classes import EquinoxAdapter, PytreeAdapter
from confser.interop.jax.nnx import NnxAdapter, VariableAdapter

ADAPTERS = (
    ArrayAdapter(),
    KeyAdapter(),
    RefAdapter(),
    VariableAdapter(),
    NnxAdapter(),
    EquinoxAdapter(),
    PytreeAdapter(),
)
