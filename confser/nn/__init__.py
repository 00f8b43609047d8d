"""Layers, activations, losses and initializers, and the runtime that joins them into a network."""

from confser.nn import (
    activations,
    autoencoder,
    call,
    comparing,
    convolution,
    dense,
    initializers,
    layer,
    layer_training,
    losses,
    lstm,
    model,
    network,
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
from confser.nn.activations import *  # noqa: F403
from confser.nn.autoencoder import *  # noqa: F403
from confser.nn.call import *  # noqa: F403
from confser.nn.comparing import *  # noqa: F403
from confser.nn.convolution import *  # noqa: F403
from confser.nn.dense import *  # noqa: F403
from confser.nn.initializers import *  # noqa: F403
from confser.nn.layer import *  # noqa: F403
from confser.nn.layer_training import *  # noqa: F403
from confser.nn.losses import *  # noqa: F403
from confser.nn.lstm import *  # noqa: F403
from confser.nn.model import *  # noqa: F403
from confser.nn.network import *  # noqa: F403
from confser.nn.noise import *  # noqa: F403
from confser.nn.normalization import *  # noqa: F403
from confser.nn.pooling import *  # noqa: F403
from confser.nn.preprocessing import *  # noqa: F403
from confser.nn.recurrent import *  # noqa: F403
from confser.nn.resizing import *  # noqa: F403
from confser.nn.scaling import *  # noqa: F403
from confser.nn.sequences import *  # noqa: F403
from confser.nn.vertices import *  # noqa: F403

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
