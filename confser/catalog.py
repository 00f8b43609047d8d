"""Importing this registers every built-in class. The ``confser.classes`` entry point names it."""

from confser import checkpoint, nn, optim, preprocessors, training
from confser.interop import dl4j

__all__ = ["checkpoint", "dl4j", "nn", "optim", "preprocessors", "training"]
