"""The loops of `fit` and `pretrain`, and the folder that they resume from."""
