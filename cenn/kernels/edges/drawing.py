"""Rasterisation of curves on a black background. Overlapping curves combine by maximum."""

import math

import numpy as np
from numpy.typing import DTypeLike

from cenn.kernels.runtime.buffers import ceil_divide
from cenn.kernels.runtime.jit import kernel
from cenn.kernels.runtime.simd import (
    Pointer,
    Value,
    clip,
    fma,
    for_range,
    get_lane_count,
    maximum,
    minimum,
    sqrt,
    traced,
    where,
)
from cenn.kernels.runtime.threads import parallel
from cenn.typing import Array, FloatArray, IntArray

# A narrower line cannot be both antialiased and uniformly bright.
MIN_ANTIALIASED_WIDTH = 1.5

_LANE_COUNT = get_lane_count(np.float32)
_LANE_INDICES = np.arange(_LANE_COUNT, dtype=np.float32)
_ROWS_PER_TASK = 128


def draw_polylines(
    shape: tuple[int, int],
    dtype: DTypeLike,
    points: FloatArray,
    starts: IntArray,
    brightness: FloatArray,
    width: float,
    antialias: bool,
) -> Array:
    """Draw the polylines that `starts` delimits in `points` on a float32 or uint8 canvas.

    `points` holds (row, column). With `antialias`, partly covered pixels are shaded, unless `width`
    is below `MIN_ANTIALIASED_WIDTH`.
    """
    canvas = np.zeros((shape[0], max(shape[1], _LANE_COUNT)), dtype)
    brightness = (brightness * (255 if canvas.dtype == np.uint8 else 1)).astype(np.float32)
    if width < MIN_ANTIALIASED_WIDTH or not antialias:
        # A straight edge often lies exactly between two pixels. The offset breaks that tie, so that
        # rounding does not alternate between them.
        points = points - 1 / 16
    if width < MIN_ANTIALIASED_WIDTH:
        brightness = np.rint(brightness) if canvas.dtype == np.uint8 else brightness
        _draw_hairlines(points, starts, brightness, canvas)
    else:
        band_count = ceil_divide(shape[0], _ROWS_PER_TASK)
        _draw_band(
            band_count, points, starts, brightness, width / 2, antialias, _LANE_INDICES, canvas
        )
    return np.ascontiguousarray(canvas[:, : shape[1]])


@kernel
def _draw_hairlines(
    points: FloatArray, starts: IntArray, brightness: FloatArray, canvas: Array
) -> None:
    """Draw 8-connected one-pixel lines, omitting any pixel whose two neighbours are adjacent."""
    for curve in range(len(starts) - 1):
        first = starts[curve]
        drawn_y = pending_y = round(points[first, 0])
        drawn_x = pending_x = round(points[first, 1])
        canvas[drawn_y, drawn_x] = max(canvas[drawn_y, drawn_x], brightness[first])
        for index in range(first + 1, starts[curve + 1]):
            dy = points[index, 0] - points[index - 1, 0]
            dx = points[index, 1] - points[index - 1, 1]
            step_count = int(1.5 * max(abs(dy), abs(dx))) + 1
            for remaining in range(step_count - 1, -1, -1):
                y = round(points[index, 0] - dy * remaining / step_count)
                x = round(points[index, 1] - dx * remaining / step_count)
                if max(abs(y - drawn_y), abs(x - drawn_x)) > 1:
                    drawn_y, drawn_x = pending_y, pending_x
                    canvas[pending_y, pending_x] = max(
                        canvas[pending_y, pending_x], brightness[index]
                    )
                pending_y, pending_x = y, x
        canvas[pending_y, pending_x] = max(
            canvas[pending_y, pending_x], brightness[starts[curve + 1] - 1]
        )


@parallel
def _draw_band(
    band_index: int,
    worker_index: int,
    points: FloatArray,
    starts: IntArray,
    brightness: FloatArray,
    radius: float,
    antialias: bool,
    lane_indices: FloatArray,
    canvas: Array,
) -> None:
    height, width = canvas.shape
    for curve in range(len(starts) - 1):
        for index in range(starts[curve], starts[curve + 1] - 1):
            y, x = points[index, 0], points[index, 1]
            next_y, next_x = points[index + 1, 0], points[index + 1, 1]
            top = max(math.ceil(min(y, next_y) - radius - 0.5), band_index * _ROWS_PER_TASK)
            bottom = min(
                int(max(y, next_y) + radius + 1.5),
                band_index * _ROWS_PER_TASK + _ROWS_PER_TASK,
                height,
            )
            if top < bottom:
                left = max(math.ceil(min(x, next_x) - radius - 0.5), 0)
                right = min(int(max(x, next_x) + radius + 1.5), width)
                bounds, endpoints = (top, bottom, left, right), (y, x, next_y, next_x)
                style = radius, antialias, brightness[index], brightness[index + 1]
                _draw_segment(canvas, width, bounds, endpoints, style, lane_indices)


@traced
def _draw_segment(
    canvas: Pointer,
    width: Value,
    bounds: tuple[Value, ...],
    endpoints: tuple[Value, ...],
    style: tuple[Value, ...],
    lane_indices: Pointer,
) -> None:
    """Draw the segment between `endpoints` with round caps, within `bounds`."""
    (top, bottom, left, right), (y, x, next_y, next_x) = bounds, endpoints
    radius, antialias, brightness, next_brightness = style
    radius, segment_dy, segment_dx = (
        scalar.astype(np.float32) for scalar in (radius, next_y - y, next_x - x)
    )
    inverse_squared_length = 1 / (segment_dy * segment_dy + segment_dx * segment_dx + 1e-9)
    for start in for_range(left, right, _LANE_COUNT, unroll=1):
        # The last vector may overlap the previous one, which is safe because drawing is idempotent.
        column = minimum(start, width - _LANE_COUNT)
        dx = lane_indices.load(0, _LANE_COUNT) + (column - x)
        for row in for_range(top, bottom, unroll=1):
            dy = (row - y).astype(np.float32)
            fraction = clip(fma(dx, segment_dx, dy * segment_dy) * inverse_squared_length, 0, 1)
            residual_x, residual_y = dx - fraction * segment_dx, dy - fraction * segment_dy
            signed_distance = radius - sqrt(fma(residual_x, residual_x, residual_y * residual_y))
            coverage = where(
                antialias,
                clip(signed_distance + 0.5, 0, 1),
                (signed_distance > 0).astype(np.float32),
            )
            value = coverage * fma(next_brightness - brightness, fraction, brightness)
            pixels = canvas + (row * width + column)
            value = maximum(value, pixels.load(0, _LANE_COUNT).astype(np.float32))
            is_integer = canvas.dtype.kind != "f"
            pixels.store(0, (value + 0.5).astype(np.int32) if is_integer else value)
