"""What happens to data on its way into a layer: input types, masks, reshaping and normalizing."""

from confser.preprocessors.base import Composable, InputPreProcessor
from confser.preprocessors.input_types import (
    Convolutional,
    Convolutional3D,
    ConvolutionalFlat,
    FeedForward,
    InputType,
    Recurrent,
)
from confser.preprocessors.masks import MaskState
from confser.preprocessors.normalizers import ImageScaling, MinMax, Normalizer, Standardize
from confser.preprocessors.reshaping import (
    Cnn3DToFeedForward,
    CnnToFeedForward,
    FeedForwardToCnn,
    FeedForwardToCnn3D,
    Permute,
    Reshape,
)
from confser.preprocessors.sequences import CnnToRnn, FeedForwardToRnn, RnnToCnn, RnnToFeedForward
from confser.preprocessors.workspace import Workspace

__all__ = [
    "Cnn3DToFeedForward",
    "CnnToFeedForward",
    "CnnToRnn",
    "Composable",
    "Convolutional",
    "Convolutional3D",
    "ConvolutionalFlat",
    "FeedForward",
    "FeedForwardToCnn",
    "FeedForwardToCnn3D",
    "FeedForwardToRnn",
    "ImageScaling",
    "InputPreProcessor",
    "InputType",
    "MaskState",
    "MinMax",
    "Normalizer",
    "Permute",
    "Recurrent",
    "Reshape",
    "RnnToCnn",
    "RnnToFeedForward",
    "Standardize",
    "Workspace",
]
