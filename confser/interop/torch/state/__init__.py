"""Tensors, modules and generators in checkpoints, and what follows a module's edits."""
