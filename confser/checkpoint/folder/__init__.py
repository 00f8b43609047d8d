"""A folder of numbered checkpoints."""
