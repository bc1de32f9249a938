"""The update rule of each optimiser.

A rule takes (weight, gradient, *state), its own hyperparameters, the learning rate, the gradient
scale and the weight decay. It returns the new (weight, gradient, *state), with a zero gradient.
"""

import numpy as np

from cenn.kernels.layers.elementwise import compile_elementwise
from cenn.kernels.layers.vectors import Values, make_zero_vector
from cenn.kernels.runtime.simd import Value, fma, sqrt, where


def flush_to_zero(value: Value) -> Value:
    """Replace a `value` that is nearly subnormal with zero, because subnormals are very slow."""
    return where(abs(value) < np.finfo(value.dtype).tiny * 2**20, 0, value)


def _update_moving_average(average: Value, value: Value, beta: Value) -> Value:
    return flush_to_zero(fma(average - value, beta, value))


@compile_elementwise()
def apply_sgd_step(
    weight: Value,
    gradient: Value,
    velocity: Value,
    momentum: Value,
    nesterov: Value,
    rate: Value,
    gradient_scale: Value,
    weight_decay: Value,
) -> Values:
    gradient = fma(gradient, gradient_scale, weight_decay * weight)
    velocity = flush_to_zero(fma(velocity, momentum, gradient))
    step = where(nesterov > 0, fma(velocity, momentum, gradient), velocity)
    return weight - rate * step, make_zero_vector(weight.dtype), velocity


@compile_elementwise()
def apply_rmsprop_step(
    weight: Value,
    gradient: Value,
    mean_square: Value,
    alpha: Value,
    gain: Value,
    epsilon: Value,
    rate: Value,
    gradient_scale: Value,
    weight_decay: Value,
) -> Values:
    """Apply one step of RMSprop, or of Adagrad if `alpha` and `gain` are both 1."""
    gradient = fma(gradient, gradient_scale, weight_decay * weight)
    mean_square = flush_to_zero(alpha * mean_square + gain * gradient * gradient)
    return (
        weight - rate * gradient / (sqrt(mean_square) + epsilon),
        make_zero_vector(weight.dtype),
        mean_square,
    )


@compile_elementwise()
def apply_adadelta_step(
    weight: Value,
    gradient: Value,
    mean_square: Value,
    mean_square_step: Value,
    rho: Value,
    epsilon: Value,
    rate: Value,
    gradient_scale: Value,
    weight_decay: Value,
) -> Values:
    gradient = fma(gradient, gradient_scale, weight_decay * weight)
    mean_square = _update_moving_average(mean_square, gradient * gradient, rho)
    step = gradient * sqrt((mean_square_step + epsilon) / (mean_square + epsilon))
    mean_square_step = _update_moving_average(mean_square_step, step * step, rho)
    return weight - rate * step, make_zero_vector(weight.dtype), mean_square, mean_square_step


@compile_elementwise()
def apply_adam_step(
    weight: Value,
    gradient: Value,
    mean: Value,
    mean_square: Value,
    beta1: Value,
    beta2: Value,
    mean_correction: Value,
    square_correction: Value,
    epsilon: Value,
    rate: Value,
    gradient_scale: Value,
    weight_decay: Value,
) -> Values:
    gradient = gradient * gradient_scale
    mean = _update_moving_average(mean, gradient, beta1)
    mean_square = _update_moving_average(mean_square, gradient * gradient, beta2)
    step = mean * mean_correction / (sqrt(mean_square * square_correction) + epsilon)
    return (
        weight - rate * fma(weight, weight_decay, step),
        make_zero_vector(weight.dtype),
        mean,
        mean_square,
    )
