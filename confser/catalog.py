"""Importing this registers every built-in class. The ``confser.classes`` entry point names it."""

from confser import checkpoint, nn, optim, preprocessors, training

__all__ = ["checkpoint", "nn", "optim", "preprocessors", "training"]
