"""Area-averaging downsampling that reads an image in its own dtype."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from cenn.kernels.layers.vectors import iter_spans, loop, trace_tasks
from cenn.kernels.runtime.buffers import ceil_divide, get_scratch_buffer
from cenn.kernels.runtime.simd import Pointer, Value, Variable, clip, fma, full, where
from cenn.typing import FloatArray, Image, IntArray

# Subdivisions per pixel. Integer weights make sums of bytes exact, and so independent of order.
_SUBPIXEL_COUNT = 256


def downsample_image(
    pixels: Image, intensity_range: tuple[float, float], shape: tuple[int, int]
) -> NDArray[np.float32]:
    """Area-average grey, RGB or opaque RGBA `pixels` to `shape`, as RGB from 0 to 1.

    `intensity_range` is (black, white). An axis that is upsampled is interpolated linearly.
    """
    if pixels.flags.c_contiguous or pixels.dtype != np.uint8 or intensity_range != (0, 255):
        return _downsample_array(pixels, intensity_range, shape)
    # An image with an EXIF orientation is a rotated view of the stored pixels. Rotating the small
    # result is faster than copying the input.
    order = (1, 0, 2) if abs(pixels.strides[0]) < abs(pixels.strides[1]) else (0, 1, 2)
    flipped_axes = tuple(axis for axis, stride in enumerate(pixels.strides) if stride < 0)
    stored = np.flip(pixels, flipped_axes).transpose(order)
    rgb_image = _downsample_array(stored, intensity_range, (shape[order[0]], shape[order[1]]))
    return np.flip(rgb_image.transpose(order), flipped_axes)


def _downsample_array(
    pixels: Image, intensity_range: tuple[float, float], shape: tuple[int, int]
) -> NDArray[np.float32]:
    height, width, channel_count = pixels.shape
    rows = np.ascontiguousarray(pixels).reshape(height, -1)
    # Numba would otherwise compile separate versions for writeable and read-only arrays.
    rows.flags.writeable = False
    rgb_image = np.empty((*shape, 3), np.float32)
    _downsample_row(
        shape[0],
        rows,
        (width * channel_count, channel_count, shape[1]),
        tuple(np.array(intensity_range, np.promote_types(pixels.dtype, np.float32))),
        _compute_axis_weights(height, shape[0]),
        _compute_axis_weights(width, shape[1]),
        get_scratch_buffer(width * channel_count + 4, rgb_image.dtype),
        rgb_image,
    )
    return rgb_image


@lru_cache(16)
def _compute_axis_weights(
    input_size: int, output_size: int
) -> tuple[IntArray, FloatArray, FloatArray, int]:
    """Compute the box filter that resamples an axis from `input_size` to `output_size`.

    Return each output pixel's first input index, weights and weight sum, and the tap count.
    """
    tap_count = min(ceil_divide(input_size, output_size) + 1, input_size)
    centres = (2 * np.arange(output_size)[:, None] + 1) * input_size
    window_size = max(input_size, output_size)
    starts, stops = (
        np.rint((centres + offset) * _SUBPIXEL_COUNT / (2 * output_size))
        for offset in (-window_size, window_size)
    )
    first_indices = np.clip(starts // _SUBPIXEL_COUNT, 0, input_size - tap_count).astype(np.int64)
    weights = np.diff(
        np.clip((first_indices + np.arange(tap_count + 1)) * _SUBPIXEL_COUNT, starts, stops)
    )
    return first_indices.ravel(), weights, weights.sum(axis=1), tap_count


@trace_tasks
def _downsample_row(
    y: Value,
    worker_index: Value,
    pixels: Pointer,
    sizes: tuple[Value, Value, Value],
    intensity_range: tuple[Value, Value],
    rows: tuple[Pointer, Pointer, Pointer, Value],
    columns: tuple[Pointer, Pointer, Pointer, Value],
    scratch_buffer: tuple[Pointer, Value],
    rgb_image: Pointer,
) -> None:
    (row_length, channel_count, output_width), (black, white) = sizes, intensity_range
    (tops, row_weights, heights, row_tap_count) = rows
    (lefts, column_weights, widths, column_tap_count) = columns
    first_row = pixels + tops[y] * row_length
    sums = scratch_buffer[0] + worker_index * scratch_buffer[1]
    for span in iter_spans(row_length, sums.dtype, interleave=2):
        total = Variable(full(0, sums.dtype, span.width))
        for tap in loop(0, row_tap_count):
            intensity = clip(
                span.load(first_row + tap * row_length).astype(black.dtype), black, white
            )
            weight = row_weights[y * row_tap_count + tap]
            total.value = fma((intensity - black).astype(sums.dtype), weight, total.value)
        span.store(sums, total.value)
    for x in loop(0, output_width):
        # One lane per channel. The remaining lanes are ignored.
        total = Variable(full(0, np.float64, 4))
        for tap in loop(0, column_tap_count):
            intensity = sums.load((lefts[x] + tap) * channel_count, 4).astype(np.float64)
            total.value = fma(intensity, column_weights[x * column_tap_count + tap], total.value)
        mean = total.value / (heights[y] * widths[x] * (white - black))
        grey, colour = (mean.shuffle(mean, lane_indices) for lane_indices in ([0, 0, 0], [0, 1, 2]))
        rgb_image.store((y * output_width + x) * 3, where(channel_count == 1, grey, colour))
