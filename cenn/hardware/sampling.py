"""Normal random numbers by inverse transform, at several times the speed of NumPy's ziggurat."""

import math
from functools import cache

import numpy as np
from scipy.special import ndtri

from cenn.typing import FloatArray, IntArray, Shape

# Sixteen random bits select one of these equally likely intervals, numbered from the tails inwards.
_INTERVAL_COUNT = 2**16
# These intervals, beyond 2.66 standard deviations, are too wide for one value to represent each.
_TAIL_INTERVAL_COUNT = 512


def draw_normal(rng: np.random.Generator, shape: Shape) -> FloatArray:
    """Return standard normal float32 values of `shape`.

    The tails are exact. Elsewhere a value is rounded to the median of its interval, which changes
    the probability of exceeding any threshold by less than 0.2% of itself.
    """
    size = math.prod(shape)
    intervals = rng.bit_generator.random_raw(math.ceil(size / 4)).view(np.uint16)[:size]
    values = _compute_medians().take(intervals, mode="wrap")
    in_tail = np.flatnonzero(intervals < _TAIL_INTERVAL_COUNT)
    values[in_tail] = _compute_quantiles(intervals[in_tail], 1 - rng.random(len(in_tail)))
    return values.reshape(shape)


@cache
def _compute_medians() -> FloatArray:
    return _compute_quantiles(np.arange(_INTERVAL_COUNT), 0.5).astype(np.float32)


def _compute_quantiles(intervals: IntArray, fractions: FloatArray | float) -> FloatArray:
    """Return the value at each of `fractions` of the probability of each of `intervals`."""
    ranks, is_positive = np.divmod(intervals, 2)
    return np.where(is_positive, -1, 1) * ndtri((ranks + fractions) / _INTERVAL_COUNT)
