"""Save a training run and get exactly that run back."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from confser.checkpoint import *  # noqa: F403
    from confser.checkpoint import open as open
    from confser.errors import *  # noqa: F403
    from confser.nn import *  # noqa: F403
    from confser.optim import *  # noqa: F403
    from confser.preprocessors import *  # noqa: F403
    from confser.serial import *  # noqa: F403
    from confser.training import *  # noqa: F403
else:
    if "torch.optim" in sys.modules:
        import_module("confser.interop.torch_steps")

    # Loaded on first use, in this order, so that a program pays only for the part that it needs.
    _EXPORTING = ("errors", "serial", "checkpoint", "optim", "preprocessors", "nn", "training")

    def _packages():
        return (import_module(f"confser.{name}") for name in _EXPORTING)

    def __dir__():
        return sorted(["open", *(name for package in _packages() for name in package.__all__)])

    def __getattr__(name):
        if name == "__all__":
            return [name for name in __dir__() if name != "open"]
        if name == "open":  # It is not in `__all__`, since it would hide the built-in.
            return import_module("confser.checkpoint").open
        if name in (*_EXPORTING, "catalog", "cli", "interop", "testing"):
            return import_module(f"confser.{name}")
        if not name.startswith("_"):
            for package in _packages():
                if name in package.__all__:
                    return globals().setdefault(name, getattr(package, name))
        raise AttributeError(f"module 'confser' has no attribute {name!r}")
