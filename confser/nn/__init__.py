"""Layers, activations, losses and initializers, and the runtime that joins them into a network."""

from confser.nn.core import call, layer, layer_training
from confser.nn.core.call import *  # noqa: F403
from confser.nn.core.layer import *  # noqa: F403
from confser.nn.core.layer_training import *  # noqa: F403
from confser.nn.functions import activations, initializers, losses
from confser.nn.functions.activations import *  # noqa: F403
from confser.nn.functions.initializers import *  # noqa: F403
from confser.nn.functions.losses import *  # noqa: F403
from confser.nn.graph import model, network
from confser.nn.graph.model import *  # noqa: F403
from confser.nn.graph.network import *  # noqa: F403
from confser.nn.layers import (
    autoencoder,
    comparing,
    convolution,
    dense,
    lstm,
    noise,
    normalization,
    pooling,
    preprocessing,
    recurrent,
    resizing,
    scaling,
    sequences,
    vertices,
)
from confser.nn.layers.autoencoder import *  # noqa: F403
from confser.nn.layers.comparing import *  # noqa: F403
from confser.nn.layers.convolution import *  # noqa: F403
from confser.nn.layers.dense import *  # noqa: F403
from confser.nn.layers.lstm import *  # noqa: F403
from confser.nn.layers.noise import *  # noqa: F403
from confser.nn.layers.normalization import *  # noqa: F403
from confser.nn.layers.pooling import *  # noqa: F403
from confser.nn.layers.preprocessing import *  # noqa: F403
from confser.nn.layers.recurrent import *  # noqa: F403
from confser.nn.layers.resizing import *  # noqa: F403
from confser.nn.layers.scaling import *  # noqa: F403
from confser.nn.layers.sequences import *  # noqa: F403
from confser.nn.layers.vertices import *  # noqa: F403

__all__: list[str] = []
__all__ += activations.__all__
__all__ += autoencoder.__all__
__all__ += call.__all__
__all__ += comparing.__all__
__all__ += convolution.__all__
__all__ += dense.__all__
__all__ += initializers.__all__
__all__ += layer.__all__
__all__ += layer_training.__all__
__all__ += losses.__all__
__all__ += lstm.__all__
__all__ += model.__all__
__all__ += network.__all__
__all__ += noise.__all__
__all__ += normalization.__all__
__all__ += pooling.__all__
__all__ += preprocessing.__all__
__all__ += recurrent.__all__
__all__ += resizing.__all__
__all__ += scaling.__all__
__all__ += sequences.__all__
__all__ += vertices.__all__
