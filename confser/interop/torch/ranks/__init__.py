"""The processes of `torchrun`, and the parts of tensors that each holds."""
