"""A dense layer that can first learn without labels."""

from dataclasses import KW_ONLY

import numpy as np

from confser.nn.core.call import Array, Call
from confser.nn.core.layer import ParameterSpec
from confser.nn.core.shapes import broadcast_mask, feature_count
from confser.nn.functions.losses import MSE, Loss
from confser.nn.layers.dense import Dense, rows_as_steps, steps_as_rows
from confser.nn.layers.noise import Rate, draw_kept
from confser.preprocessors import InputType
from confser.serial import register

__all__ = ["AutoEncoder"]


@register("confser.AutoEncoder")
class AutoEncoder(Dense):
    """A dense layer that can first learn without labels, as a denoising autoencoder.

    [`Trainer.pretrain`][confser.training.Trainer.pretrain] sets some inputs to 0, encodes the result, and
    decodes it with the same weights:

        reconstruction = code · weightᵀ + visible_bias

    Outside pretraining it is a [`Dense`][confser.nn.Dense] layer.

    Args:
        units: The number of output features.
        activation: What is applied to the result.
        bias: Whether to add a learnt bias.
        layer_norm: Whether to standardize x · weight over its units and multiply it by a learnt `gain`,
            before the bias is added.
        epsilon: What `layer_norm` adds to the variance.
        corruption: The probability that pretraining sets an input to 0.
        loss: What compares the reconstruction with the clean input.
        name: The layer's name in a `Sequential`.
        training: Its own [training settings][confser.nn.LayerTraining].
        inference_mode: Whether it acts in training as it does in prediction.

    Examples:
        >>> net = cs.Network(cs.Sequential([cs.AutoEncoder(2)], cs.FeedForward(5)))
        >>> net.output_types[0].shape
        (2,)
        >>> {p.name: p.shape for p in net.parameters}
        {'layer0/weight': (5, 2), 'layer0/bias': (2,), 'layer0/visible_bias': (5,)}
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
        code = steps_as_rows("code", self.forward(corrupted, call), call)
        weight = call.params["weight"]
        reconstruction = code @ weight.T + call.params["visible_bias"]
        mask = (
            None
            if call.mask is None
            else steps_as_rows("mask", broadcast_mask(call.mask, call.input_type), call)
        )
        scale = 1 / call.batch_size
        loss, gradient = self.loss.loss_and_gradient(
            reconstruction, steps_as_rows("clean", x, call), mask, scale=scale
        )
        call.needs_input_gradient = False
        self.backward(rows_as_steps(gradient @ weight, x, call), call)
        call.grads["weight"] += gradient.T @ code
        np.add.reduce(gradient, axis=0, out=call.grads["visible_bias"])
        return loss * scale
