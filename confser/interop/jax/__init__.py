"""JAX arrays, random keys and pytrees in checkpoints, with the modules of flax and equinox."""

from confser.interop.jax.arrays import ArrayAdapter, KeyAdapter, RefAdapter
from confser.interop.jax.objects import DataclassAdapter, EquinoxAdapter, NnxAdapter, VariableAdapter
from confser.interop.jax.pytrees import PytreeAdapter

ADAPTERS = (
    ArrayAdapter(),
    KeyAdapter(),
    RefAdapter(),
    VariableAdapter(),
    NnxAdapter(),
    EquinoxAdapter(),
    DataclassAdapter(),
    PytreeAdapter(),
)
