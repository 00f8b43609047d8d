"""The import path that the guides give to the authors of adapters."""

from confser.dtypes import dtype_named

__all__ = ["dtype_named"]
