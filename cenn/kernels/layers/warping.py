"""Sampling rotated, scaled and recoloured crops from an image and its target."""

import numpy as np

from cenn.kernels.layers.vectors import Values, loop, trace_tasks
from cenn.kernels.runtime.simd import Pointer, Value, clip, fma, full, minimum
from cenn.typing import FloatArray, Image


def warp_crop(
    example: Image,
    coordinate_matrix: FloatArray,
    colour_matrix: FloatArray,
    rgb_image: FloatArray,
    target: FloatArray,
) -> None:
    """Fill the float32 `rgb_image` (H, W, 3) and `target` (H, W) from a uint8 `example`.

    `example` has shape (rows, columns, 4) and is mirrored at its borders. Pixel (i, j) is
    interpolated at `(i, j, 1) @ coordinate_matrix`. Its red, green, blue and target values become
    `(r, g, b, t, 1) @ colour_matrix`, clipped to 0..1.
    """
    matrices = (matrix.astype(np.float32).ravel() for matrix in (coordinate_matrix, colour_matrix))
    sizes = *example.shape[:2], target.shape[1]
    _warp_row(len(target), example.ravel(), *matrices, rgb_image.ravel(), target.ravel(), sizes)


@trace_tasks
def _warp_row(
    i: Value,
    _: Value,
    example: Pointer,
    coordinate_matrix: Pointer,
    colour_matrix: Pointer,
    rgb_image: Pointer,
    target: Pointer,
    sizes: Values,
) -> None:
    height, width, out_width = sizes
    starts = [fma(coordinate_matrix[axis], i, coordinate_matrix[4 + axis]) for axis in (0, 1)]
    steps = [coordinate_matrix[2 + axis] for axis in (0, 1)]
    *colour_rows, offset = (colour_matrix.load(4 * row, 4) for row in range(5))

    def load_pixel(row: Value, column: Value) -> Value:
        return example.load(4 * (row * width + column), 4).astype(np.float32)

    for j in loop(0, out_width):
        top, bottom, row_fraction = _find_neighbours(fma(steps[0], j, starts[0]), height)
        left, right, column_fraction = _find_neighbours(fma(steps[1], j, starts[1]), width)
        upper, lower = (
            _interpolate_linearly(load_pixel(row, left), load_pixel(row, right), column_fraction)
            for row in (top, bottom)
        )
        pixel, result = _interpolate_linearly(upper, lower, row_fraction), offset
        for channel, colour_row in enumerate(colour_rows):
            result = fma(pixel.shuffle(pixel, [channel] * 4), colour_row, result)
        result = clip(result, 0, 1)
        rgb_image.store(3 * (i * out_width + j), result.shuffle(result, [0, 1, 2]))
        target[i * out_width + j] = result.shuffle(result, [3, 3]).reduce(lambda first, _: first)


def _find_neighbours(coordinate: Value, length: Value) -> tuple[Value, Value, Value]:
    """Reflect `coordinate` into `length` pixels; return its two neighbours and its fraction."""
    last_index = full(length - 1, np.float32)
    period = 2 * last_index + 1e-6  # The offset keeps it non-zero for a single pixel.
    coordinate = abs(coordinate)
    coordinate -= (coordinate * (1 / period)).astype(np.int64).astype(np.float32) * period
    coordinate = clip(minimum(coordinate, period - coordinate), 0, last_index)
    index = coordinate.astype(np.int64)
    return index, minimum(index + 1, length - 1), coordinate - index


def _interpolate_linearly(first: Value, second: Value, fraction: Value) -> Value:
    return fma(second - first, fraction, first)
