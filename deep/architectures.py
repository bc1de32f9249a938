"""Standard image classifiers. Each outputs logits, and `width` scales its channels and units."""

from collections.abc import Sequence

from deep.layers.activations import Dropout, ReLU, Tanh
from deep.layers.base import Layer
from deep.layers.blocks import Parallel, Residual
from deep.layers.linear import Conv2d, Dense
from deep.layers.normalization import BatchNorm
from deep.layers.spatial import AvgPool2d, Flatten, GlobalAvgPool2d, MaxPool2d
from deep.sequential import Sequential

# The channel counts of each block: 1×1, 3×3 reduction, 3×3, 5×5 reduction, 5×5, pool projection.
_INCEPTION_STAGES = (
    ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
    (
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ),
    ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
)


def lenet(classes: int = 10, channels: int = 1, size: int = 32) -> Sequential:
    """Build LeNet-5 (LeCun and others 1998).

    Args:
        classes: The number of outputs.
        channels: The number of input channels.
        size: The height and width of the input images, at least 16.

    Returns:
        An untrained network that outputs logits.
    """
    map_size = ((size - 4) // 2 - 4) // 2
    return Sequential(
        *(Conv2d(channels, 6, 5, initial="glorot"), Tanh(), AvgPool2d(2)),
        *(Conv2d(6, 16, 5, initial="glorot"), Tanh(), AvgPool2d(2), Flatten()),
        *(Dense(16 * map_size**2, 120), Tanh(), Dense(120, 84), Tanh(), Dense(84, classes)),
    )


def alexnet(
    classes: int = 1000, channels: int = 3, size: int = 224, width: float = 1
) -> Sequential:
    """Build a single-tower AlexNet (Krizhevsky and others 2012) without response normalisation.

    Args:
        classes: The number of outputs.
        channels: The number of input channels.
        size: The height and width of the input images.
        width: The factor for the number of channels and units of each hidden layer.

    Returns:
        An untrained network that outputs logits.
    """
    conv1, conv2, conv3, conv5, units = _scale_counts(width, 96, 256, 384, 256, 4096)
    map_size = (size - 7) // 4 + 1
    for _ in range(3):
        map_size = (map_size - 1) // 2
    return Sequential(
        *(Conv2d(channels, conv1, 11, stride=4, padding=2), ReLU(), MaxPool2d(3, 2)),
        *(Conv2d(conv1, conv2, 5, padding=2), ReLU(), MaxPool2d(3, 2)),
        *(Conv2d(conv2, conv3, 3, padding=1), ReLU(), Conv2d(conv3, conv3, 3, padding=1), ReLU()),
        *(Conv2d(conv3, conv5, 3, padding=1), ReLU(), MaxPool2d(3, 2)),
        *_make_dense_head(conv5 * map_size**2, units, classes),
    )


def vgg(
    classes: int = 1000,
    channels: int = 3,
    size: int = 224,
    width: float = 1,
    depths: Sequence[int] = (2, 2, 3, 3, 3),
) -> Sequential:
    """Build VGG (Simonyan and Zisserman 2015), by default VGG-16.

    Args:
        classes: The number of outputs.
        channels: The number of input channels.
        size: The height and width of the input images.
        width: The factor for the number of channels and units of each hidden layer.
        depths: The number of convolutions before each pooling layer.

    Returns:
        An untrained network that outputs logits.
    """
    layers: list[Layer] = []
    for stage, depth in enumerate(depths):
        for outputs in _scale_counts(width, min(64 << stage, 512)) * depth:
            layers += [Conv2d(channels, outputs, 3, padding=1), ReLU()]
            channels = outputs
        layers.append(MaxPool2d(2))
    map_size, (units,) = size >> len(depths), _scale_counts(width, 4096)
    return Sequential(*layers, *_make_dense_head(channels * map_size**2, units, classes))


def googlenet(classes: int = 1000, channels: int = 3, width: float = 1) -> Sequential:
    """Build GoogLeNet (Szegedy and others 2015).

    It uses batch normalisation, so it needs no auxiliary classifiers.

    Args:
        classes: The number of outputs.
        channels: The number of input channels.
        width: The factor for the number of channels and units of each hidden layer.

    Returns:
        An untrained network that outputs logits.
    """
    stem, inputs = _scale_counts(width, 64, 192)
    layers = [*_make_conv_block(channels, stem, 7, stride=2), MaxPool2d(3, 2, 1)]
    layers += [*_make_conv_block(stem, stem, 1), *_make_conv_block(stem, inputs, 3)]
    for stage in _INCEPTION_STAGES:
        layers.append(MaxPool2d(3, 2, 1))
        for block in stage:
            outputs1, reduced3, outputs3, reduced5, outputs5, pooled = _scale_counts(width, *block)
            branches = (
                _make_conv_block(inputs, outputs1, 1),
                _make_conv_block(inputs, reduced3, 1) + _make_conv_block(reduced3, outputs3, 3),
                _make_conv_block(inputs, reduced5, 1) + _make_conv_block(reduced5, outputs5, 5),
                [MaxPool2d(3, 1, 1), *_make_conv_block(inputs, pooled, 1)],
            )
            layers.append(Parallel(*(Sequential(*branch) for branch in branches)))
            inputs = outputs1 + outputs3 + outputs5 + pooled
    return Sequential(*layers, GlobalAvgPool2d(), Dropout(0.4), Dense(inputs, classes))


def resnet(
    classes: int = 1000, channels: int = 3, width: float = 1, depths: Sequence[int] = (3, 4, 6, 3)
) -> Sequential:
    """Build a bottleneck ResNet (He and others 2016), by default ResNet-50.

    Args:
        classes: The number of outputs.
        channels: The number of input channels.
        width: The factor for the number of channels and units of each hidden layer.
        depths: The number of residual blocks at each scale.

    Returns:
        An untrained network that outputs logits.
    """
    (inputs,) = _scale_counts(width, 64)
    layers = [*_make_conv_block(channels, inputs, 7, stride=2), MaxPool2d(3, 2, 1)]
    for stage, depth in enumerate(depths):
        bottleneck, outputs = _scale_counts(width, 64 << stage, 256 << stage)
        for block in range(depth):
            stride = 2 if stage and not block else 1
            body = _make_conv_block(inputs, bottleneck, 1)
            body += _make_conv_block(bottleneck, bottleneck, 3, stride)
            body += _make_conv_norm(bottleneck, outputs, 1)
            shortcut = None if block else Sequential(*_make_conv_norm(inputs, outputs, 1, stride))
            layers += [Residual(*body, shortcut=shortcut), ReLU()]
            inputs = outputs
    return Sequential(*layers, GlobalAvgPool2d(), Dense(inputs, classes))


def _scale_counts(width: float, *counts: int) -> list[int]:
    return [max(round(count * width), 1) for count in counts]


def _make_conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> list[Layer]:
    return [Conv2d(inputs, outputs, size, stride, size // 2, bias=False), BatchNorm(outputs)]


def _make_conv_block(inputs: int, outputs: int, size: int, stride: int = 1) -> list[Layer]:
    return [*_make_conv_norm(inputs, outputs, size, stride), ReLU()]


def _make_dense_head(inputs: int, units: int, classes: int) -> list[Layer]:
    return [
        Flatten(),
        *(Dense(inputs, units, initial="he"), ReLU(), Dropout(0.5)),
        *(Dense(units, units, initial="he"), ReLU(), Dropout(0.5)),
        Dense(units, classes),
    ]
