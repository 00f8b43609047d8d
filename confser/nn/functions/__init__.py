"""Activations, losses and initializers."""
