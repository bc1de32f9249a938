"""Activations and other elementwise operations, each next to its gradient."""

import math

import numpy as np

from cenn.kernels.layers.elementwise import compile_elementwise
from cenn.kernels.layers.vectors import (
    UNBOUNDED,
    Bounds,
    ValuePair,
    compute_task_size,
    get_task_range,
    iter_spans,
    trace_tasks,
)
from cenn.kernels.runtime import simd
from cenn.kernels.runtime.buffers import allocate_array, ceil_divide
from cenn.kernels.runtime.simd import Operand, Pointer, Value, fma, get_lane_count, minimum, where
from cenn.typing import FloatArray, IntArray


def mask_clipped_gradient(gradient: Value, y: Value, low: Value, high: Value) -> Value:
    """Return `gradient` where `y` is strictly between `low` and `high`, and zero elsewhere."""
    return where((y <= low) | (y >= high), 0, gradient)


def compute_sigmoid(x: Value) -> Value:
    return 1 / (1 + simd.exp(-x))


@compile_elementwise()
def _clip_elements(x: Value, low: Value, high: Value) -> Value:
    return simd.clip(x, low, high)


@compile_elementwise()
def _add_and_clip(x: Value, other: Value, low: Value, high: Value) -> Value:
    return simd.clip(x + other, low, high)


@compile_elementwise(sum_count=1)
def _sum_elements(x: Value) -> Value:
    return x


@compile_elementwise(sum_count=1)
def _sum_squared_elements(x: Value) -> Value:
    return x * x


@compile_elementwise(sum_count=1)
def _mask_and_sum_gradient(gradient: Value, y: Value, low: Value, high: Value) -> ValuePair:
    gradient = mask_clipped_gradient(gradient, y, low, high)
    return gradient, gradient


_mask_gradient = compile_elementwise()(mask_clipped_gradient)


def clip(x: FloatArray, low: float, high: float) -> FloatArray:
    return _clip_elements(x, scalars=(low, high))


def compute_clip_gradient(
    gradient: FloatArray, y: FloatArray, low: float, high: float
) -> FloatArray:
    """Return the input gradient of a clip to `low` and `high` whose output was `y`."""
    return _mask_gradient(gradient, y, scalars=(low, high))


def compute_clip_gradient_and_sums(
    gradient: FloatArray, y: FloatArray, bounds: Bounds
) -> tuple[FloatArray, FloatArray]:
    """Return the result of `compute_clip_gradient` and its per-channel sums, in one pass."""
    out = allocate_array(y.shape, y.dtype)
    return out, _mask_and_sum_gradient.run_into((out,), gradient, y, scalars=bounds)[0]


def add(x: FloatArray, other: FloatArray, clip: Bounds | None = None) -> FloatArray:
    return _add_and_clip(x, other, scalars=clip or UNBOUNDED)


def add_in_place(accumulator: FloatArray, addend: FloatArray) -> None:
    _add_and_clip.run_into((accumulator,), accumulator, addend, scalars=UNBOUNDED)


def reduce_partial_sums(partial_sums: FloatArray, out: FloatArray, accumulate: bool) -> None:
    """Sum two or more `partial_sums` into `out` in a fixed order; with `accumulate`, add to it."""
    total, *remaining = [out, *partial_sums] if accumulate else partial_sums
    for partial_sum in remaining:
        _add_and_clip.run_into((out,), total, partial_sum, scalars=UNBOUNDED)
        total = out


def sum_by_channel(x: FloatArray) -> FloatArray:
    return _sum_elements.run_into((), x)[0]


def sum_squares(x: FloatArray) -> float:
    return float(_sum_squared_elements.run_into((), x)[0].sum(dtype=np.float64))


sigmoid = compile_elementwise()(compute_sigmoid)
tanh = compile_elementwise()(simd.tanh)


@compile_elementwise()
def compute_sigmoid_gradient(gradient: Value, y: Value) -> Value:
    return gradient * y * (1 - y)


@compile_elementwise()
def compute_tanh_gradient(gradient: Value, y: Value) -> Value:
    return gradient * (1 - y * y)


@compile_elementwise()
def compute_leaky_relu(x: Value, slope: Value) -> Value:
    return where(x > 0, x, x * slope)


@compile_elementwise(sum_count=1)
def compute_leaky_relu_gradients(gradient: Value, x: Value, slope: Value) -> ValuePair:
    """Return the gradients with respect to `x` and to `slope`."""
    return where(x > 0, gradient, gradient * slope), gradient * minimum(x, 0)


@compile_elementwise()
def compute_elu(x: Value, alpha: Value) -> Value:
    return where(x > 0, x, fma(simd.exp(x), alpha, -alpha))


@compile_elementwise()
def compute_elu_gradient(gradient: Value, y: Value, alpha: Value) -> Value:
    return where(y > 0, gradient, gradient * (y + alpha))


@compile_elementwise(sum_count=1)
def compute_binary_cross_entropy(
    logit: Value, target: Value, weight: Value, positive_weight: Value, scale: Value
) -> ValuePair:
    """Return the gradient with respect to `logit`, multiplied by `scale`, and the loss."""
    positive, negative = weight * positive_weight * target, weight * (1 - target)
    exponential = simd.exp(-abs(logit))
    probability = where(logit > 0, 1, exponential) / (1 + exponential)
    loss = (
        (positive + negative) * _compute_log1p(exponential)
        - positive * minimum(logit, 0)
        + negative * simd.maximum(logit, 0)
    )
    return ((positive + negative) * probability - positive) * scale, loss


def _compute_log1p(x: Value) -> Value:
    """Compute log(1 + x) for `x` from 0 to 1, with the series of 2 artanh(x / (2 + x))."""
    ratio = x / (2 + x)
    term_count = math.ceil(np.finfo(x.dtype).nmant / math.log2(9))
    series: Operand = 2 / (2 * term_count + 1)
    for order in reversed(range(term_count)):
        series = fma(series, ratio * ratio, 2 / (2 * order + 1))
    return series * ratio


def apply_dropout(x: FloatArray, probability: float, seed: IntArray) -> FloatArray:
    """Zero each element of `x` with `probability` and rescale the rest. `seed[0]` sets the mask."""
    out, task_size = (
        allocate_array(x.shape, x.dtype),
        compute_task_size(x.size, 0.5, get_lane_count(x.dtype)),
    )
    coefficients = round(probability * 2**24), 1 / (1 - probability)
    _drop_elements(
        ceil_divide(x.size, task_size),
        x.ravel(),
        out.ravel(),
        coefficients,
        seed,
        (task_size, x.size),
    )
    return out


@trace_tasks
def _drop_elements(
    task: Value,
    _: Value,
    x: Pointer,
    out: Pointer,
    coefficients: ValuePair,
    seed: Pointer,
    partition: ValuePair,
) -> None:
    (threshold, scale), (start, stop) = coefficients, get_task_range(task, *partition)
    lane_indices = simd.make_constant_vector(range(get_lane_count(x.dtype)), np.int32)
    for span in iter_spans(stop - start, x.dtype):
        # Hash each element's index with the rounds of MurmurHash3's finaliser.
        bits = (lane_indices + (start + span.offset)) * 0x1E3779B1 + seed[0]
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
            bits = (bits ^ bits >> shift) * (factor - 2**32)
        span.store(out + start, where(bits >> 8 < threshold, 0, span.load(x + start) * scale))
