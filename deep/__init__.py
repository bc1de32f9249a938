"""Convolutional and recurrent networks on the CPU, with explicit forward and backward passes."""

from cenn.kernels.runtime.buffers import recycling
from deep.architectures import alexnet, googlenet, lenet, resnet, vgg
from deep.cellular.layer import Cellular
from deep.cellular.muon import Muon
from deep.fitting import History, fit
from deep.gradient_check import check_gradients
from deep.layers.activations import (
    ELU,
    Dropout,
    LeakyReLU,
    PReLU,
    ReLU,
    Saturation,
    Sigmoid,
    Softmax,
    Tanh,
)
from deep.layers.base import Layer
from deep.layers.blocks import Parallel, Residual
from deep.layers.linear import Conv2d, Dense
from deep.layers.normalization import BatchNorm, Standardize
from deep.layers.recurrent import LSTM, RNN
from deep.layers.spatial import AvgPool2d, Flatten, GlobalAvgPool2d, MaxPool2d, Upsample
from deep.layers.validation import ShapeError
from deep.losses import (
    BinaryCrossEntropy,
    BinnedCrossEntropy,
    CrossEntropy,
    MeanSquaredError,
    accuracy,
)
from deep.optimizers import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    RMSprop,
    cosine_decay,
    exponential_decay,
    linear_decay,
    one_cycle,
    step_decay,
)
from deep.parameters import Parameter, glorot, he
from deep.prediction import Predictor, predict
from deep.sequential import Sequential, load
from deep.trainer import Diverged, Trainer

__all__ = [
    "ELU",
    "LSTM",
    "RNN",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AvgPool2d",
    "BatchNorm",
    "BinaryCrossEntropy",
    "BinnedCrossEntropy",
    "Cellular",
    "Conv2d",
    "CrossEntropy",
    "Dense",
    "Diverged",
    "Dropout",
    "Flatten",
    "GlobalAvgPool2d",
    "History",
    "Layer",
    "LeakyReLU",
    "MaxPool2d",
    "MeanSquaredError",
    "Muon",
    "PReLU",
    "Parallel",
    "Parameter",
    "Predictor",
    "RMSprop",
    "ReLU",
    "Residual",
    "Saturation",
    "Sequential",
    "ShapeError",
    "Sigmoid",
    "Softmax",
    "Standardize",
    "Tanh",
    "Trainer",
    "Upsample",
    "accuracy",
    "alexnet",
    "check_gradients",
    "cosine_decay",
    "exponential_decay",
    "fit",
    "glorot",
    "googlenet",
    "he",
    "lenet",
    "linear_decay",
    "load",
    "one_cycle",
    "predict",
    "recycling",
    "resnet",
    "step_decay",
    "vgg",
]
