"""Oriented non-maximum suppression, as in the standard protocol (Dollár and Zitnick 2015).

The map is lightly smoothed. A pixel keeps its strength unless the map is stronger one pixel away
along the ridge normal, which is estimated from the curvature of a heavily smoothed copy. Each band
of rows passes through small ring buffers that stay in the cache.
"""

import numpy as np
from numpy.typing import NDArray

from cenn.kernels.edges.borders import reflect_index
from cenn.kernels.runtime.simd import (
    Pointer,
    Value,
    fma,
    for_range,
    get_lane_count,
    if_then,
    make_prefix_mask,
    maximum,
    sqrt,
    traced,
    where,
)
from cenn.kernels.runtime.threads import get_worker_count, parallel
from cenn.typing import Array, EdgeMap, FloatArray

# The dependency radius of an output pixel: 1 + 4 for smoothing, and 2 for curvature.
READ_RADIUS = 7
FADE_WIDTH = 5

_LANE_COUNT = get_lane_count(np.float32)
# A neighbour must be stronger by this factor, so that a ridge does not fragment.
_SUPPRESSION_RATIO = 1.01
_RING_SIZE = 16
# Row offsets in the scratch buffer: the ring buffers of the lightly and the heavily smoothed map,
# and one temporary row.
_LIGHT, _HEAVY, _TEMPORARY = 0, _RING_SIZE, 2 * _RING_SIZE


def suppress_non_maxima(strength: Array, fade: int = FADE_WIDTH) -> NDArray[np.float32]:
    """Set all pixels of the (H, W) map `strength` to zero, except those on ridges.

    Strengths fade to zero over the last `fade` pixels before the border, where estimates are poor.
    """
    strength = np.ascontiguousarray(strength, np.float32)
    thinned = np.empty_like(strength)
    height, width = strength.shape
    if strength.size:
        band_count = max(1, min(height // 32, get_worker_count()))
        pitch = (width + 2 * READ_RADIUS) // _LANE_COUNT * _LANE_COUNT + 2 * _LANE_COUNT
        scratch = np.zeros((band_count, _TEMPORARY + 1, pitch), np.float32)
        fade = min(fade, height // 2, width // 2)
        _suppress_band(band_count, strength, fade, scratch, thinned)
    return thinned


@parallel
def _suppress_band(
    band_index: int,
    worker_index: int,
    strength: EdgeMap,
    fade: int,
    scratch: FloatArray,
    thinned: EdgeMap,
) -> None:
    height, width = strength.shape
    band_count, _, pitch = scratch.shape
    top, bottom = band_index * height // band_count, (band_index + 1) * height // band_count
    rows = scratch[band_index]
    for y in range(top - READ_RADIUS + 1, bottom + READ_RADIUS - 1):
        above = reflect_index(y - 1, height)
        centre = reflect_index(y, height)
        below = reflect_index(y + 1, height)
        _smooth_vertically(
            strength, (above * width, centre * width, below * width), width, rows, pitch
        )
        for step in range(READ_RADIUS):
            rows[_TEMPORARY, step] = rows[
                _TEMPORARY, READ_RADIUS + reflect_index(step - READ_RADIUS, width)
            ]
            rows[_TEMPORARY, READ_RADIUS + width + step] = rows[
                _TEMPORARY, READ_RADIUS + reflect_index(width + step, width)
            ]
        _smooth_rows(rows, pitch, width, y)
        output_row = y - READ_RADIUS + 1
        if output_row >= top:
            _suppress_row(
                rows,
                pitch,
                width,
                output_row,
                min(output_row, height - 1 - output_row),
                fade,
                thinned,
            )


def _compute_triangular_mean(samples: list[Value]) -> Value:
    """Return the mean of an odd number of `samples`, weighted 1, 2, ..., 2, 1."""
    peak = len(samples) // 2 + 1
    total = samples[peak - 1] * peak
    for index in range(peak - 1):
        total = fma(samples[index] + samples[-1 - index], index + 1, total)
    return total * (1 / peak**2)


def _get_ring_row(rows: Pointer, pitch: Value, ring: int, y: Value) -> Pointer:
    """Return a pointer to the first pixel of image row `y` in the ring buffer at offset `ring`."""
    return rows + (ring + (y & (_RING_SIZE - 1))) * pitch + READ_RADIUS


@traced
def _smooth_vertically(
    strength: Pointer, starts: tuple[Value, ...], width: Value, rows: Pointer, pitch: Value
) -> None:
    temporary = rows + _TEMPORARY * pitch + READ_RADIUS
    for x in for_range(0, width, _LANE_COUNT):
        lane_mask = make_prefix_mask(width - x, _LANE_COUNT)
        temporary.store(
            x,
            _compute_triangular_mean(
                [strength.load(start + x, _LANE_COUNT, lane_mask) for start in starts]
            ),
        )


@traced
def _smooth_rows(rows: Pointer, pitch: Value, width: Value, y: Value) -> None:
    """Compute row `y` of the lightly smoothed map, and row `y - 4` of the heavily smoothed one."""
    temporary = rows + _TEMPORARY * pitch + READ_RADIUS
    light = [_get_ring_row(rows, pitch, _LIGHT, y - lag) for lag in range(9)]
    heavy = _get_ring_row(rows, pitch, _HEAVY, y - 4)

    def smooth_row(sources: list[Pointer], target: Pointer, padding: int) -> None:
        for x in for_range(-padding, width + padding, _LANE_COUNT):
            target.store(
                x, _compute_triangular_mean([source.load(x, _LANE_COUNT) for source in sources])
            )

    smooth_row([temporary + step for step in range(-1, 2)], light[0], padding=6)
    smooth_row(light, temporary, padding=6)
    smooth_row([temporary + step for step in range(-4, 5)], heavy, padding=2)


@traced
def _suppress_row(
    rows: Pointer,
    pitch: Value,
    width: Value,
    y: Value,
    border_distance: Value,
    fade: Value,
    thinned: Pointer,
) -> None:
    light = {dy: _get_ring_row(rows, pitch, _LIGHT, y + dy) for dy in range(-1, 2)}
    heavy = {dy: _get_ring_row(rows, pitch, _HEAVY, y + dy) for dy in range(-2, 3)}
    out = thinned + y * width
    for x in for_range(0, width, _LANE_COUNT):
        ridges = _compute_ridges(light, heavy, x)
        with if_then(x + _LANE_COUNT <= width):
            out.store(x, ridges)
        with if_then(x + _LANE_COUNT > width):
            out.store(x, ridges, make_prefix_mask(width - x, _LANE_COUNT))

    ramp = fade.astype(np.float32)
    for x in for_range(0, fade):
        for column in (x, width - 1 - x):
            out[column] = out[column] * (x / ramp)
    for x in for_range(0, where(border_distance < fade, width, 0)):
        out[x] = out[x] * (border_distance / ramp)


def _compute_ridges(light: dict[int, Pointer], heavy: dict[int, Pointer], x: Value) -> Value:
    def load_light(row_offset: int, column_offset: int) -> Value:
        return light[row_offset].load(x + column_offset, _LANE_COUNT)

    def load_heavy(row_offset: int, column_offset: int) -> Value:
        return heavy[row_offset].load(x + column_offset, _LANE_COUNT)

    sxx = load_heavy(0, -2) + load_heavy(0, 2) - 2 * load_heavy(0, 0)
    syy = load_heavy(-2, 0) + load_heavy(2, 0) - 2 * load_heavy(0, 0)
    sxy = (load_heavy(1, 1) - load_heavy(1, -1)) - (load_heavy(-1, 1) - load_heavy(-1, -1))
    # The unit normal of the ridge: `dy` rows and `dx` columns, to the left if `leftward`.
    leftward = (sxx < 0) ^ (syy < 0) ^ (sxy > 0)
    dx, dy = maximum(abs(sxx), 1e-15), abs(syy)
    inverse_length = 1 / sqrt(fma(dx, dx, dy * dy))
    dx, dy = dx * inverse_length, dy * inverse_length

    def sample_along_normal(sign: int) -> Value:
        centre_row = _interpolate_linear(
            load_light(0, 0), where(leftward, load_light(0, -sign), load_light(0, sign)), dx
        )
        adjacent_row = _interpolate_linear(
            load_light(sign, 0),
            where(leftward, load_light(sign, -sign), load_light(sign, sign)),
            dx,
        )
        return _interpolate_linear(centre_row, adjacent_row, dy)

    return where(
        load_light(0, 0) * _SUPPRESSION_RATIO
        < maximum(sample_along_normal(1), sample_along_normal(-1)),
        0,
        load_light(0, 0),
    )


def _interpolate_linear(start: Value, end: Value, fraction: Value) -> Value:
    return fma(end - start, fraction, start)
