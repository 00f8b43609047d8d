"""torch's optimizers and schedulers in checkpoints, and `FlatOptimizer`."""
