"""Listeners, which are told what a run does."""
