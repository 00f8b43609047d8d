"""Checks for your own classes and loops. The `golden` fixture comes with the pytest plugin."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Golden", "assert_resumes", "assert_round_trips"]

if TYPE_CHECKING:
    from confser.testing.assertions import assert_resumes, assert_round_trips
    from confser.testing.golden import Golden
else:
    # Every pytest run imports this package for its plugin, so numpy and the rest wait until they are used.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'confser.testing' has no attribute {name!r}")
        module = "golden" if name == "Golden" else "assertions"
        return getattr(import_module(f"confser.testing.{module}"), name)
