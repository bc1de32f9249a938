"""Check `deep` against PyTorch: outputs, gradients, losses and optimiser steps."""

import sys
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from timing import print_table
from torch.nn import functional
from torch_conversion import get_trainable_parameters, make_torch_module, to_torch, to_torch_layout

import deep
from deep import BatchNorm, Conv2d, Dense, MaxPool2d, ReLU, Sequential

IMAGE_BATCH_SHAPE, SEQUENCE_BATCH_SHAPE = (5, 19, 22, 13), (5, 9, 13)
TOLERANCES = {np.float64: 1e-9, np.float32: 1e-4}

type Row = tuple[str, str, float]


def make_networks() -> dict[str, tuple[Sequential, tuple[int, ...]]]:
    smooth = deep.Sigmoid(), deep.Tanh(), deep.ELU(0.5), deep.Softmax()
    piecewise_linear = deep.LeakyReLU(0.25), deep.PReLU(13), deep.Saturation()
    strided = Conv2d(13, 7, (4, 3), stride=2, padding=(1, 2)), Conv2d(7, 9, 2, dilation=2)
    pools = MaxPool2d(3, 2, 1), deep.Upsample(2), deep.AvgPool2d(3, 2, 1), deep.GlobalAvgPool2d()
    body = Conv2d(13, 9, 3, padding=1, bias=False), BatchNorm(9), ReLU(), Conv2d(9, 13, 1)
    blocks = deep.Residual(*body), deep.Parallel(Conv2d(13, 3, 1), MaxPool2d(3, 1, 1))
    stack = deep.LSTM(13, 21, sequences=True), BatchNorm(21), deep.LSTM(21, 7), Dense(7, 3)
    return {
        "smooth activations": (Sequential(Dense(13, 11), *smooth), SEQUENCE_BATCH_SHAPE),
        "kinked activations": (Sequential(*piecewise_linear), IMAGE_BATCH_SHAPE),
        "3×3 and 5×5 convolution": (
            Sequential(Conv2d(13, 37, 3), Conv2d(37, 29, 5)),
            IMAGE_BATCH_SHAPE,
        ),
        "strided, dilated convolution": (Sequential(*strided), IMAGE_BATCH_SHAPE),
        "pooling, upsampling": (Sequential(*pools), IMAGE_BATCH_SHAPE),
        "residual, inception": (Sequential(*blocks), IMAGE_BATCH_SHAPE),
        "LeNet": (deep.lenet(), (5, 32, 32, 1)),
        "RNN": (Sequential(deep.RNN(13, 21, sequences=True)), SEQUENCE_BATCH_SHAPE),
        "stacked LSTM": (Sequential(*stack), SEQUENCE_BATCH_SHAPE),
    }


def compute_relative_error(actual: Iterable[ArrayLike], expected: Iterable[torch.Tensor]) -> float:
    """Return the largest error in `actual`, relative to the peak of its `expected` array."""
    pairs = zip(actual, expected, strict=True)
    arrays = [(np.asarray(array), tensor.detach().numpy()) for array, tensor in pairs]
    return float(np.max([abs(a - b).max() / abs(b).max() for a, b in arrays]))


def compare_layers(dtype: type, rng: np.random.Generator) -> Iterator[Row]:
    for name, (network, shape) in make_networks().items():
        module = make_torch_module(
            network.initialize().astype(dtype), has_spatial_axes=len(shape) == 4
        )
        x = rng.standard_normal(shape).astype(dtype)
        torch_x = to_torch(x).requires_grad_()
        y, torch_y = network.forward(x, training=True), module(torch_x)
        gradient = rng.standard_normal(y.shape).astype(dtype)
        torch_y.backward(to_torch(gradient))
        outputs = [to_torch(y), to_torch(network.predict(x))], [torch_y, module.eval()(torch_x)]
        yield name, "outputs", compute_relative_error(*outputs)
        actual = [to_torch(network.backward(gradient)), *to_torch_layout(network, "grad")]
        yield (
            name,
            "gradients",
            compute_relative_error(
                actual, [p.grad for p in (torch_x, *get_trainable_parameters(module))]
            ),
        )


def compare_losses(dtype: type, rng: np.random.Generator) -> Iterator[Row]:
    logits = rng.normal(0, 3, (17, 5)).astype(dtype)
    probabilities = rng.random((17, 5)).astype(dtype)
    weighted = partial(functional.binary_cross_entropy_with_logits, pos_weight=torch.tensor(3.0))
    smoothed = partial(functional.cross_entropy, label_smoothing=0.1)
    for loss, torch_loss, target in (
        (deep.MeanSquaredError(), functional.mse_loss, probabilities),
        (deep.CrossEntropy(0.1), smoothed, rng.integers(5, size=17)),
        (deep.BinaryCrossEntropy(3), weighted, probabilities),
    ):
        torch_logits = to_torch(logits).requires_grad_()
        value = torch_loss(torch_logits, to_torch(target))
        value.backward()
        error = compute_relative_error(loss(logits, target), [value, torch_logits.grad])
        yield type(loss).__name__, "value, gradient", error


def compare_optimizers(dtype: type, rng: np.random.Generator) -> Iterator[Row]:
    x, y = rng.standard_normal((2, 17, 5)).astype(dtype)
    for optimizer_class, torch_optimizer_class, options in (
        (deep.SGD, torch.optim.SGD, {}),
        (deep.SGD, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (deep.SGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (deep.Adagrad, torch.optim.Adagrad, {"weight_decay": 0.1}),
        (deep.RMSprop, torch.optim.RMSprop, {}),
        (deep.Adadelta, torch.optim.Adadelta, {}),
        (deep.Adam, torch.optim.Adam, {}),
        (deep.Adam, torch.optim.AdamW, {"weight_decay": 0.1}),
    ):
        network = Sequential(Dense(5, 9, bias=False), deep.Tanh(), Dense(9, 5, bias=False))
        module = make_torch_module(network.initialize().astype(dtype), has_spatial_axes=False)
        optimizer = torch_optimizer_class(module.parameters(), 0.02, **options)
        for _ in range(10):
            optimizer.zero_grad()
            functional.mse_loss(module(to_torch(x)), to_torch(y)).backward()
            optimizer.step()
        network.fit(
            x,
            y,
            loss=deep.MeanSquaredError(),
            optimizer=optimizer_class(0.02, **options),
            epochs=10,
        )
        error = compute_relative_error(to_torch_layout(network, "value"), module.parameters())
        yield ", ".join([torch_optimizer_class.__name__, *options]), "weights after 10 steps", error


def run_comparisons(dtype: type) -> list[Row]:
    comparisons = compare_layers, compare_losses, compare_optimizers
    return [
        row for comparison in comparisons for row in comparison(dtype, np.random.default_rng(0))
    ]


def main() -> None:
    float64_rows, float32_rows = results = [run_comparisons(dtype) for dtype in TOLERANCES]
    rows = (
        [*a[:2], f"{a[2]:.0e}", f"{b[2]:.0e}"]
        for a, b in zip(float64_rows, float32_rows, strict=True)
    )
    print_table(["Part", "Relative difference in", "float64", "float32"], rows)
    for result, tolerance in zip(results, TOLERANCES.values(), strict=True):
        for name, quantity, error in result:
            if not error < tolerance:
                sys.exit(f"{name}, {quantity}: error must be below {tolerance}, but got {error}.")


if __name__ == "__main__":
    main()
