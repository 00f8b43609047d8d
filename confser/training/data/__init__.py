"""Batches, the datasets that they come from, and the random numbers that order them."""
