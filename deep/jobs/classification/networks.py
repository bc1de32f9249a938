"""The classifier architectures, with their default hyperparameters."""

from collections.abc import Callable
from typing import NamedTuple

from deep import (
    BatchNorm,
    Conv2d,
    Dense,
    Dropout,
    Flatten,
    GlobalAvgPool2d,
    Layer,
    MaxPool2d,
    ReLU,
    Residual,
)


class Preset(NamedTuple):
    """An architecture, with its epoch count and learning rate."""

    make_layers: Callable[[int, int], list[Layer]]  # Takes the image size and the class count.
    epochs: int
    rate: float


def make_dense_layers(size: int, class_count: int) -> list[Layer]:
    """Build three dense layers."""
    return [
        Flatten(),
        *(Dense(size * size * 3, 512), ReLU()),
        *(Dense(512, 256), ReLU()),
        Dense(256, class_count),
    ]


def make_small_layers(size: int, class_count: int) -> list[Layer]:
    """Build three blocks of convolution, ReLU and pooling, and two dense layers with dropout."""
    return [
        *(Conv2d(3, 32, 3, padding=1), ReLU(), MaxPool2d(2)),
        *(Conv2d(32, 64, 3, padding=1), ReLU(), MaxPool2d(2)),
        *(Conv2d(64, 64, 3, padding=1), ReLU(), MaxPool2d(2)),
        Flatten(),
        *(Dense(64 * (size // 8) ** 2, 256), ReLU(), Dropout(0.4)),
        Dense(256, class_count),
    ]


def make_residual_layers(size: int, class_count: int) -> list[Layer]:
    """Build eight batch-normalised convolutions, with two residual blocks."""

    def make_block(inputs: int, outputs: int, stride: int = 1) -> list[Layer]:
        return [Conv2d(inputs, outputs, 3, stride, 1, bias=False), BatchNorm(outputs), ReLU()]

    return [
        *(*make_block(3, 32, stride=max(size // 32, 1)), MaxPool2d(2)),
        *make_block(32, 64),
        *(Residual(*make_block(64, 64), *make_block(64, 64)), MaxPool2d(2)),
        *make_block(64, 128),
        *(Residual(*make_block(128, 128), *make_block(128, 128)), MaxPool2d(2)),
        *(*make_block(128, 256), GlobalAvgPool2d()),
        Dense(256, class_count),
    ]


PRESETS = {
    "dense": Preset(make_dense_layers, epochs=15, rate=1e-3),
    "small": Preset(make_small_layers, epochs=10, rate=3e-3),
    "residual": Preset(make_residual_layers, epochs=15, rate=5e-3),
}
