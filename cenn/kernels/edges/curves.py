"""Sub-pixel curve localisation, and knot selection for cubic approximation.

Points are rows of (row, column), with pixel centres at integer coordinates.
"""

import math

import numpy as np
from numpy.typing import NDArray

from cenn.kernels.runtime.buffers import ceil_divide, get_scratch_buffer
from cenn.kernels.runtime.jit import inner_kernel, kernel
from cenn.kernels.runtime.simd import Pointer, Value, traced
from cenn.kernels.runtime.threads import parallel
from cenn.typing import FloatArray, Image, IntArray

_POINTS_PER_TASK = 512
# In points. Without prefetching, cache misses dominate the run time on a large image.
_PREFETCH_DISTANCE = 3
# Number of samples that are summed on each side of a colour step.
_STEP_HALF_WIDTH = 2
# The distance between samples in pixels, and their maximum number on each side of a point.
_RAMP_SAMPLE_SPACING, _MAX_RAMP_RADIUS = 0.5, 32


@kernel
def smooth_along_curves(
    values: FloatArray, previous_indices: IntArray, next_indices: IntArray, pass_count: int
) -> FloatArray:
    """Filter `values` along each curve `pass_count` times with weights 1:2:1.

    An endpoint is its own neighbour in `previous_indices` or `next_indices`, and is not changed.
    """
    source, destination = values.copy(), values.copy()
    for _ in range(pass_count):
        for index in range(len(source)):
            if previous_indices[index] != index != next_indices[index]:
                for column in range(source.shape[1]):
                    destination[index, column] = (
                        source[previous_indices[index], column]
                        + source[next_indices[index], column]
                    ) / 4 + source[index, column] / 2
        source, destination = destination, source
    return source


@inner_kernel
def _sample_bilinear(pixels: Image, y: float, x: float) -> tuple[float, float, float]:
    """Interpolate the RGB value at (`y`, `x`) in grey, RGB or opaque RGBA `pixels`."""
    height, width, channel_count = pixels.shape
    y, x = min(max(y, 0.0), height - 1.0), min(max(x, 0.0), width - 1.0)
    top, left = np.uint64(y), np.uint64(x)
    bottom, right = np.uint64(min(y + 1, height - 1.0)), np.uint64(min(x + 1, width - 1.0))
    row_fraction, column_fraction = y - top, x - left

    def interpolate_channel(channel: int) -> float:
        upper = (1 - column_fraction) * pixels[top, left, channel] + column_fraction * pixels[
            top, right, channel
        ]
        lower = (1 - column_fraction) * pixels[bottom, left, channel] + column_fraction * pixels[
            bottom, right, channel
        ]
        return upper + (lower - upper) * row_fraction

    if channel_count == 1:
        grey = interpolate_channel(0)
        return grey, grey, grey
    return interpolate_channel(0), interpolate_channel(1), interpolate_channel(2)


@inner_kernel
def _sample_nearest(pixels: Image, y: float, x: float) -> tuple[float, float, float]:
    height, width, channel_count = pixels.shape
    y, x = min(max(y, 0.0), height - 1.0), min(max(x, 0.0), width - 1.0)
    pixel = pixels[np.uint64(y + 0.5), np.uint64(x + 0.5)]
    return (
        np.float64(pixel[0]),
        np.float64(pixel[channel_count // 2]),
        np.float64(pixel[channel_count - 1]),
    )


@kernel
def compute_ridge_offsets(
    strength: NDArray[np.float32], points: FloatArray, normals: FloatArray
) -> FloatArray:
    """Return the offset along `normals` of the parabolic peak of the (H, W, 1) `strength`."""
    offsets = np.zeros((len(points), 1))
    for index in range(len(points)):
        y, x, dy, dx = points[index, 0], points[index, 1], normals[index, 0], normals[index, 1]
        backward = _sample_bilinear(strength, y - dy, x - dx)[0]
        forward = _sample_bilinear(strength, y + dy, x + dx)[0]
        curvature = 2 * _sample_bilinear(strength, y, x)[0] - backward - forward
        if curvature > 1e-3:
            offsets[index, 0] = min(max((forward - backward) / (2 * curvature), -0.75), 0.75)
    return offsets


def compute_step_moments(
    pixels: Image,
    intensity_range: tuple[float, float],
    points: FloatArray,
    spans: FloatArray,
    sample_count: int,
    use_nearest: bool,
) -> FloatArray:
    """Compute the moments of the colour step along a profile through each of `points`.

    The profile runs from t = -1 at `points - spans` to t = 1 at `points + spans`. The result holds
    Σw, Σwt and Σwt² over `sample_count` positions on each side. The weight w is the fourth power of
    the colour step, so that the sharpest step dominates, times (1 - t²)², which favours small
    offsets. `intensity_range` is (black, white). `use_nearest` selects nearest-neighbour sampling
    instead of bilinear.
    """
    moments = np.empty((len(points), 3))
    scratch_buffer = get_scratch_buffer(3 * 2 * (sample_count + _STEP_HALF_WIDTH), moments.dtype)
    task_count = ceil_divide(len(points), _POINTS_PER_TASK)
    sampling = (*map(float, intensity_range), sample_count, use_nearest)
    _accumulate_step_moments(task_count, pixels, sampling, points, spans, scratch_buffer, moments)
    return moments


@parallel(fastmath={"contract", "arcp"})
def _accumulate_step_moments(
    task_index: int,
    worker_index: int,
    pixels: Image,
    sampling: tuple[float, float, int, bool],
    points: FloatArray,
    spans: FloatArray,
    scratch_buffer: tuple[FloatArray, int],
    moments: FloatArray,
) -> None:
    black, white, sample_count, use_nearest = sampling
    profile = scratch_buffer[0][worker_index * scratch_buffer[1] :]
    radius = sample_count - 1 + _STEP_HALF_WIDTH
    for index in range(
        task_index * _POINTS_PER_TASK, min((task_index + 1) * _POINTS_PER_TASK, len(points))
    ):
        prefetch_index = min(index + _PREFETCH_DISTANCE, len(points) - 1)
        for sample_index in range(2 * radius):
            t = (sample_index + 0.5 - radius) / sample_count
            y, x = points[index, 0] + t * spans[index, 0], points[index, 1] + t * spans[index, 1]
            _prefetch_pixel(
                pixels,
                pixels.strides,
                points[prefetch_index, 0] + t * spans[prefetch_index, 0],
                points[prefetch_index, 1] + t * spans[prefetch_index, 1],
            )
            colour = (
                _sample_nearest(pixels, y, x) if use_nearest else _sample_bilinear(pixels, y, x)
            )
            for channel in range(3):
                profile[3 * sample_index + channel] = min(max(colour[channel], black), white)
        weight_sum = first_moment = second_moment = 0.0
        for sample_index in range(_STEP_HALF_WIDTH, 2 * radius - _STEP_HALF_WIDTH + 1):
            t, energy = (sample_index - radius) / sample_count, 0.0
            for channel in range(3):
                step = 0.0
                for distance in range(_STEP_HALF_WIDTH):
                    step += (
                        profile[3 * (sample_index + distance) + channel]
                        - profile[3 * (sample_index - 1 - distance) + channel]
                    )
                energy += step * step
            weight = (energy * (1 - t * t) / (white - black) ** 2) ** 2
            weight_sum = weight_sum + weight
            first_moment = first_moment + weight * t
            second_moment = second_moment + weight * t * t
        moments[index, 0] = weight_sum
        moments[index, 1] = first_moment
        moments[index, 2] = second_moment


@traced
def _prefetch_pixel(pixels: Pointer, strides: tuple[Value, ...], y: Value, x: Value) -> None:
    byte_offset = (y + 0.5).astype(np.int64) * strides[0] + (x + 0.5).astype(np.int64) * strides[1]
    pixels.prefetch(byte_offset // pixels.dtype.itemsize)


@kernel
def locate_ramps(
    pixels: Image, intensity_range: tuple[float, float], points: FloatArray, normals: FloatArray
) -> FloatArray:
    """Locate the blurred edge on whose colour ramp each of `points` lies.

    The ramp is the interval along the normal in which the slope exceeds half of that at the point.
    Each row of the result holds 1, the offset of the ramp's centre, and the variance of the blur.
    It is 0 if the slope at the point is under half of the peak, or the ramp does not end.
    """
    ramps, slopes = np.zeros((len(points), 3)), np.empty(2 * _MAX_RAMP_RADIUS + 1)
    for index in range(len(points)):
        line = points[index, 0], points[index, 1], normals[index, 0], normals[index, 1]
        red, green, blue = _sample_step(pixels, intensity_range, line, 0)
        peak = centre_slope = red * red + green * green + blue * blue
        slopes[:], is_bounded = 0, True
        for sign in (-1, 1):
            for distance in range(_MAX_RAMP_RADIUS + 1):
                step = _sample_step(pixels, intensity_range, line, sign * distance)
                slope = step[0] * red + step[1] * green + step[2] * blue
                if slope <= centre_slope / 2:
                    break
                slopes[_MAX_RAMP_RADIUS + sign * distance], peak = slope, max(peak, slope)
            else:
                is_bounded = False
        if not (is_bounded and 0 < peak < 2 * centre_slope):
            continue
        weight_sum = first_moment = second_moment = 0.0
        for sample_index in range(len(slopes)):
            weight = max(slopes[sample_index] - peak / 2, 0.0)
            offset = (sample_index - _MAX_RAMP_RADIUS) * _RAMP_SAMPLE_SPACING
            weight_sum += weight
            first_moment += weight * offset
            second_moment += weight * offset * offset
        mean = first_moment / weight_sum
        # The part of a Gaussian above half of its peak has a quarter of the variance.
        variance = 4 * (second_moment / weight_sum - mean * mean)
        ramps[index, 0], ramps[index, 1], ramps[index, 2] = 1, mean, variance
    return ramps


@inner_kernel
def _sample_step(
    pixels: Image, intensity_range: tuple[float, float], line: tuple[float, ...], sample_index: int
) -> tuple[float, float, float]:
    """Return the colour step over two pixels at `sample_index` along `line`, as (y, x, dy, dx)."""
    (y, x, dy, dx), (black, white) = line, intensity_range
    offset = sample_index * _RAMP_SAMPLE_SPACING
    before = _sample_bilinear(pixels, y + (offset - 1) * dy, x + (offset - 1) * dx)
    after = _sample_bilinear(pixels, y + (offset + 1) * dy, x + (offset + 1) * dx)

    def compute_difference(channel: int) -> float:
        return min(max(after[channel], black), white) - min(max(before[channel], black), white)

    return compute_difference(0), compute_difference(1), compute_difference(2)


@kernel
def choose_knots(
    points: FloatArray,
    tangents: FloatArray,
    lengths: FloatArray,
    starts: IntArray,
    tolerance: float,
) -> IntArray:
    """Select knots so that cubics along their `tangents` pass within `tolerance` of `points`.

    `lengths` is the cumulative arc length. The search is greedy: each segment is extended until its
    error would exceed `tolerance`.
    """
    knots, knot_count = np.empty(len(points), np.int64), 0
    for curve in range(len(starts) - 1):
        first, end = starts[curve], starts[curve + 1] - 1
        knots[knot_count], knot_count = first, knot_count + 1
        while first < end:
            last = first + 1
            while last < end:
                candidate = min(last + 1 + (last - first) // 8, end)
                if _compute_segment_error(points, tangents, lengths, first, candidate) > tolerance:
                    break
                last = candidate
            knots[knot_count], knot_count, first = last, knot_count + 1, last
    return knots[:knot_count]


@inner_kernel
def _compute_segment_error(
    points: FloatArray, tangents: FloatArray, lengths: FloatArray, first: int, last: int
) -> float:
    """Return the maximum distance of `points` from the Hermite cubic from `first` to `last`."""
    max_squared_error, length = 0.0, lengths[last] - lengths[first]
    for index in range(first + 1, last):
        t, squared_error = (lengths[index] - lengths[first]) / (length + 1e-9), 0.0
        for axis in range(2):
            position_term = (points[last, axis] - points[first, axis]) * t * t * (3 - 2 * t)
            tangent_term = (
                length * t * (1 - t) * (tangents[first, axis] * (1 - t) - tangents[last, axis] * t)
            )
            squared_error += (
                points[first, axis] + position_term + tangent_term - points[index, axis]
            ) ** 2
        max_squared_error = max(max_squared_error, squared_error)
    return math.sqrt(max_squared_error)
