"""Comparison of a backward pass with finite differences."""

import copy
from collections.abc import Callable

import numpy as np

from cenn.typing import Array, FloatArray
from deep.layers.activations import Dropout
from deep.layers.base import Layer

_STEP_SIZE = 1e-6


def check_gradients(layer: Layer, x: Array, samples: int = 12, seed: int = 0) -> float:
    """Compare the backward pass of a float64 copy of `layer` with finite differences.

    Args:
        layer: The layer or network to check.
        x: A batch of inputs.
        samples: The number of elements to perturb in `x` and in each parameter.
        seed: The seed of the initial weights and of the choice of elements.

    Returns:
        The maximum relative error. It is below 1e-6 for a correct gradient, unless `layer` is not
        differentiable at `x`.
    """
    layer = copy.deepcopy(layer).initialize(seed).astype(np.float64)
    x, rng = np.array(x, np.float64, order="C"), np.random.default_rng(seed)

    def compute_output() -> FloatArray:
        layer.reset_state()
        for _, sublayer in layer.named_layers():
            if isinstance(sublayer, Dropout):
                sublayer.rng = np.random.default_rng(seed)
        return layer.forward(x, training=True)

    def project_output() -> float:
        return float((compute_output() * direction).sum())

    direction = rng.standard_normal(compute_output().shape)
    pairs = [(x, layer.backward(direction))]
    pairs += [(parameter.value, parameter.grad) for parameter in layer.parameters()]
    min_scale = 0.01 * max(abs(gradient).max() for _, gradient in pairs) or 1.0
    errors = []
    for values, gradient in pairs:
        scale = max(abs(gradient).max(), min_scale)
        for index in rng.permutation(values.size)[:samples]:
            derivative = _compute_central_difference(project_output, values, index)
            errors.append(abs(derivative - gradient.flat[index]) / scale)
    return float(np.max(errors))


def _compute_central_difference(
    function: Callable[[], float], values: FloatArray, index: int
) -> float:
    original, results = values.flat[index], []
    for step in _STEP_SIZE, -_STEP_SIZE:
        values.flat[index] = original + step
        results.append(function())
    values.flat[index] = original
    return (results[0] - results[1]) / (2 * _STEP_SIZE)
