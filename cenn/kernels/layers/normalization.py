"""The elementwise and per-channel passes of batch normalisation."""

import math

from cenn.kernels.layers.elementwise import compile_elementwise
from cenn.kernels.layers.pointwise import mask_clipped_gradient
from cenn.kernels.layers.vectors import ValuePair, Values
from cenn.kernels.runtime import simd
from cenn.kernels.runtime.simd import Value, fma, maximum, sqrt, where


@compile_elementwise(sum_count=2)
def sum_deviations(x: Value, pivot: Value) -> ValuePair:
    """Sum `x - pivot` and its square. A `pivot` near a large mean avoids cancellation."""
    return x - pivot, (x - pivot) * (x - pivot)


@compile_elementwise()
def compute_statistics(
    deviation_sum: Value,
    square_sum: Value,
    pivot: Value,
    weight: Value,
    bias: Value,
    running_mean: Value,
    running_variance: Value,
    count: Value,
    momentum: Value,
    epsilon: Value,
) -> Values:
    """Return the scale, shift, mean, inverse standard deviation and new running statistics.

    The sums come from `sum_deviations`. If `count` is 1, the running statistics are used.
    """
    mean_deviation = deviation_sum / count
    mean = where(count > 1, pivot + mean_deviation, running_mean)
    variance = where(
        count > 1,
        maximum(square_sum / count - mean_deviation * mean_deviation, 0),
        running_variance,
    )
    inverse_std = 1 / sqrt(variance + epsilon)
    should_update, unbiased_variance = (
        (count > 1) & (variance < math.inf),
        variance * count / (count - 1),
    )
    running_statistics = [
        where(should_update, fma(new - old, momentum, old), old)
        for old, new in ((running_mean, mean), (running_variance, unbiased_variance))
    ]
    return (
        weight * inverse_std,
        bias - mean * weight * inverse_std,
        mean,
        inverse_std,
        *running_statistics,
    )


@compile_elementwise()
def apply_affine(x: Value, scale: Value, shift: Value, low: Value, high: Value) -> Value:
    return simd.clip(fma(x, scale, shift), low, high)


@compile_elementwise()
def apply_affine_with_addend(
    x: Value, addend: Value, scale: Value, shift: Value, low: Value, high: Value
) -> Value:
    return simd.clip(fma(x, scale, shift) + addend, low, high)


@compile_elementwise(sum_count=2)
def sum_gradient_moments(
    gradient: Value, x: Value, scale: Value, shift: Value, mean: Value, low: Value, high: Value
) -> ValuePair:
    gradient = mask_clipped_gradient(gradient, fma(x, scale, shift), low, high)
    return gradient, gradient * (x - mean)


@compile_elementwise()
def compute_channel_gradients(
    total: Value,
    moment: Value,
    inverse_std: Value,
    d_weight: Value,
    d_bias: Value,
    sample_weight: Value,
) -> Values:
    """Return the slope and intercept of the gradient in x, and the new `d_weight` and `d_bias`.

    `total` and `moment` come from `sum_gradient_moments`.
    """
    slope = moment * inverse_std * inverse_std * sample_weight
    return slope, total * sample_weight, fma(moment, inverse_std, d_weight), d_bias + total


@compile_elementwise()
def compute_input_gradient(
    gradient: Value,
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    slope: Value,
    intercept: Value,
    low: Value,
    high: Value,
) -> Value:
    """Scale `gradient` after subtracting its linear fit in `x`, which normalisation cancels."""
    gradient = mask_clipped_gradient(gradient, fma(x, scale, shift), low, high)
    return (gradient - fma(x - mean, slope, intercept)) * scale
