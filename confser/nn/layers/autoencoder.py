"""A dense layer that can first learn without labels."""

from dataclasses import KW_ONLY

import numpy as np

from confser.nn.core.call import Array, Call
from confser.nn.core.layer import ParameterSpec
from confser.nn.core.shapes import broadcast_mask, feature_count
from confser.nn.functions.losses import MSE, Loss
from confser.nn.layers.dense import Dense, from_rows, to_rows
from confser.nn.layers.noise import Rate, draw_kept
from confser.preprocessors import InputType
from confser.serial import register

__all__ = ["AutoEncoder"]


@register("confser.AutoEncoder")
class AutoEncoder(Dense):
    """A denoising autoencoder with tied weights. Outside pretraining it is a dense layer.

    Pretraining sets each input to 0 with probability `corruption`, encodes it, and gives
    code·weightᵀ + visible_bias to `loss`, with the clean input as the label.
    """

    _: KW_ONLY
    corruption: Rate = 0.3
    loss: Loss = MSE()

    pretrains = True

    def parameters(self, input: InputType) -> list[ParameterSpec]:
        visible_bias = ParameterSpec("visible_bias", (feature_count(input),), "bias", pretrain_only=True)
        return [*super().parameters(input), visible_bias]

    def pretrain(self, x: Array, call: Call) -> float:
        corrupted = x * draw_kept(self.corruption, x.shape, call) if self.corruption else x
        code = to_rows("code", self.forward(corrupted, call), call)
        weight = call.params["weight"]
        reconstruction = code @ weight.T + call.params["visible_bias"]
        mask = (
            None if call.mask is None else to_rows("mask", broadcast_mask(call.mask, call.input_type), call)
        )
        scale = 1 / call.batch_size
        loss, gradient = self.loss.loss_and_gradient(
            reconstruction, to_rows("clean", x, call), mask, scale=scale
        )
        call.needs_input_gradient = False
        self.backward(from_rows(gradient @ weight, x, call), call)
        call.grads["weight"] += gradient.T @ code
        np.add.reduce(gradient, axis=0, out=call.grads["visible_bias"])
        return loss * scale
