"""Writing checkpoints: one file, ranks together, in the background, or from another checkpoint."""
