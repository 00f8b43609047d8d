"""Trains one layer at a time on its own unsupervised loss."""

import math
from functools import partial

import numpy as np

from confser.checkpoint import Preemption
from confser.optim import Optimizer, OptimizerConfig, Rule
from confser.preprocessors import Workspace
from confser.signals import Uninterrupted
from confser.training.compute.learner import Learner, require_finite
from confser.training.compute.machine import BlasThreads
from confser.training.compute.plan import exactly, optimizer_settings
from confser.training.data.datasets import Dataset
from confser.training.data.randomness import generator
from confser.training.loop.fitting import epoch_order, rows_at


def layer_optimizer(learner: Learner, layer: str) -> Optimizer:
    """An optimizer with state and counters of its own, over a copy of the layer's parameters."""
    params = learner.optimizer.params
    plan = OptimizerConfig(**optimizer_settings(learner.network, learner.config, pretraining=True)).plan(
        params
    )
    names = [spec.name for spec in learner.network.parameters if spec.layer == layer]
    rules = [Rule(exactly(name), **plan[name]._asdict()) for name in names]
    return Optimizer({name: params[name] for name in names}, rules=rules, layers=dict.fromkeys(names, layer))


def pretrain(
    learner: Learner,
    layer: str,
    optimizer: Optimizer,
    data: Dataset,
    epochs: float,
    until_step: float,
) -> None:
    """The place in the data follows from the optimizer's count of steps, so there is nothing else to save."""
    network, config, params = learner.network, learner.config, learner.optimizer.params
    per_epoch = math.ceil(data.size / config.batch_size)
    order, workspace = None, Workspace()
    for name in optimizer.params:
        optimizer.params[name] = params[name]
    with Preemption(ranks=learner.ranks) as preemption, Uninterrupted() as signals:
        while optimizer.iteration < min(epochs * per_epoch, until_step):
            optimizer.epoch, index = divmod(optimizer.iteration, per_epoch)
            if order is None or index == 0:
                order = epoch_order(config, data.size, layer, optimizer.epoch)
            batch = learner.normalizing.apply(
                network, data.take(rows_at(order, index * config.batch_size, config.batch_size))
            )
            rng = partial(generator, config.seed, "pretraining", layer, optimizer.iteration)
            with BlasThreads(learner.blas_threads), np.errstate(all="ignore"):
                loss = network.pretrain(
                    layer, params, batch.features, optimizer.grads, batch.features_mask, rng, workspace
                )
            require_finite(loss, optimizer)
            update = optimizer.prepare_step()
            with learner.optimizer.writes:
                update()
                for name, values in optimizer.params.items():
                    params[name] = values
            signals.deliver()
            preemption.stop_if_requested()
