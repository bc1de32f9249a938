"""Max and average pooling, and their gradients. Both exclude padding from their windows."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cenn.kernels.layers.borders import Pair, to_pair
from cenn.kernels.layers.resizing import AxisMap, resample
from cenn.kernels.layers.vectors import (
    UNBOUNDED,
    Bounds,
    ValuePair,
    clear_elements,
    compute_task_size,
    get_task_range,
    iter_spans,
    loop,
    trace_tasks,
)
from cenn.kernels.runtime import simd
from cenn.kernels.runtime.buffers import allocate_array, ceil_divide, round_up
from cenn.kernels.runtime.simd import (
    Pointer,
    Value,
    Variable,
    full,
    get_lane_count,
    maximum,
    minimum,
    where,
)
from cenn.typing import FloatArray, IntArray, Shape

MAX_WINDOW_SIZE = 255
_ARGMAX_DTYPE = np.dtype(np.uint16)
_ARGMAX_ALIGNMENT = get_lane_count(np.float32)  # Each pixel's indices are padded to full vectors.
_NO_ARGMAX = MAX_WINDOW_SIZE**2


class WindowAxis[T: (int, Value)](NamedTuple):
    """The geometry of `window_count` pooling windows along an axis of `length` pixels."""

    length: T
    size: T
    stride: T
    padding: T
    window_count: T


type Windows = tuple[WindowAxis[int], WindowAxis[int]]
type _TracedAxis = tuple[Value, Value, Value, Value, Value]
type _TracedPlan = tuple[_TracedAxis, _TracedAxis, Value, ValuePair]


@lru_cache(1024)
def compute_windows(
    shape: Shape,
    size: int | Pair,
    stride: int | Pair | None,
    padding: int | Pair,
    ceil: bool,
) -> Windows:
    """Return the row and column geometry for `shape`. With `ceil`, a last window may be partial."""
    axes = []
    for length, axis_size, axis_stride, axis_padding in zip(
        shape[1:3], to_pair(size), to_pair(stride or size), to_pair(padding), strict=True
    ):
        max_start = length + 2 * axis_padding - axis_size
        count = (ceil_divide(max_start, axis_stride) if ceil else max_start // axis_stride) + 1
        count = min(count, ceil_divide(length + axis_padding, axis_stride))
        if count < 1 or axis_padding >= axis_size:
            raise ValueError(
                f"size={size} must exceed padding={padding} and fit the padded images, "
                f"but the input has shape {shape}."
            )
        axes.append(WindowAxis(length, axis_size, axis_stride, axis_padding, count))
    return axes[0], axes[1]


@lru_cache(256)
def _make_average_map(axis: WindowAxis[int]) -> AxisMap:
    indices = (
        np.arange(axis.window_count)[:, None] * axis.stride + np.arange(axis.size) - axis.padding
    )
    is_inside = (indices >= 0) & (indices < axis.length)
    return AxisMap(indices, is_inside / is_inside.sum(axis=1, keepdims=True), axis.length)


def average_pool(
    x: FloatArray,
    size: int | Pair,
    stride: int | Pair | None = None,
    padding: int | Pair = 0,
    ceil: bool = False,
) -> FloatArray:
    rows, columns = compute_windows(x.shape, size, stride, padding, ceil)
    return resample(x, _make_average_map(rows), _make_average_map(columns))


def compute_average_pool_gradient(
    gradient: FloatArray,
    shape: Shape,
    size: int | Pair,
    stride: int | Pair | None = None,
    padding: int | Pair = 0,
    ceil: bool = False,
    addend: FloatArray | None = None,
) -> FloatArray:
    """Return `addend` plus the gradient for an input of `shape`, given the output `gradient`."""
    rows, columns = compute_windows(shape, size, stride, padding, ceil)
    return resample(
        gradient, _make_average_map(rows).transposed, _make_average_map(columns).transposed, addend
    )


def max_pool(
    x: FloatArray, windows: Windows, clip: Bounds | None = None, return_argmax: bool = False
) -> tuple[FloatArray, IntArray | None]:
    """Return the clipped maxima of `x`, and with `return_argmax`, their indices in `windows`."""
    (image_count, _, _, channel_count), (rows, columns) = x.shape, windows
    out = allocate_array(
        (image_count, rows.window_count, columns.window_count, channel_count), x.dtype
    )
    argmax = (
        allocate_array((*out.shape[:3], round_up(channel_count, _ARGMAX_ALIGNMENT)), _ARGMAX_DTYPE)
        if return_argmax
        else None
    )
    row_count = image_count * rows.window_count
    task_size = compute_task_size(
        row_count, columns.window_count * rows.size * columns.size * (channel_count / 4 + 1)
    )
    plan = tuple(rows), tuple(columns), channel_count, (task_size, row_count)
    low, high = clip or UNBOUNDED
    arrays = x.ravel(), out.ravel(), None if argmax is None else argmax.ravel()
    _find_maxima(ceil_divide(row_count, task_size), *arrays, (float(low), float(high)), plan)
    return out, argmax


def compute_max_pool_gradient(
    gradient: FloatArray, argmax: IntArray, windows: Windows
) -> FloatArray:
    """Return the input gradient, given the output `gradient` and the `argmax` from `max_pool`."""
    (rows, columns), channel_count = windows, gradient.shape[3]
    if argmax.shape != (*gradient.shape[:3], round_up(channel_count, _ARGMAX_ALIGNMENT)):
        raise ValueError(
            f"gradient must have the pooled output's shape, which starts {argmax.shape[:3]}, "
            f"but got {gradient.shape}."
        )
    out = allocate_array(
        (len(gradient), rows.length, columns.length, channel_count), gradient.dtype
    )
    row_count = len(gradient) * rows.length
    task_size = compute_task_size(row_count, columns.length * (channel_count / 2 + 1))
    plan = tuple(rows), tuple(columns), channel_count, (task_size, row_count)
    _scatter_gradient(
        ceil_divide(row_count, task_size), gradient.ravel(), argmax.ravel(), out.ravel(), plan
    )
    return out


def _get_window_range(axis: WindowAxis[Value], window: Value) -> tuple[Value, Value, Value]:
    """Return the start index of `window`, and its start and stop clipped to the image."""
    start = window * axis.stride - axis.padding
    return start, maximum(start, 0), minimum(start + axis.size, axis.length)


@trace_tasks
def _find_maxima(
    task: Value,
    _: Value,
    x: Pointer,
    out: Pointer,
    argmax: Pointer | None,
    bounds: ValuePair,
    plan: _TracedPlan,
) -> None:
    rows, columns, (channel_count, partition) = WindowAxis(*plan[0]), WindowAxis(*plan[1]), plan[2:]
    lane_count = get_lane_count(x.dtype)
    low, high = (full(bound, x.dtype, lane_count) for bound in bounds)
    for out_row in loop(*get_task_range(task, *partition)):
        image = x + out_row // rows.window_count * rows.length * columns.length * channel_count
        top, *row_range = _get_window_range(rows, out_row % rows.window_count)
        for window in loop(0, columns.window_count):
            left, *column_range = _get_window_range(columns, window)
            pixel = out_row * columns.window_count + window
            for span in iter_spans(channel_count, x.dtype):
                best = Variable(full(-math.inf, x.dtype, lane_count))
                best_index = Variable(full(_NO_ARGMAX, np.int32, lane_count))
                for i in loop(*row_range):
                    for j in loop(*column_range):
                        value = span.load(image + (i * columns.length + j) * channel_count)
                        is_best = (value > best.value) | (value != value)  # Propagate NaN.
                        best.value = where(is_best, value, best.value)
                        index = full((i - top) * columns.size + j - left, np.int32)
                        best_index.value = where(is_best, index, best_index.value)
                span.store(out + pixel * channel_count, simd.clip(best.value, low, high))
                if argmax is not None:
                    is_clipped = (best.value <= low) | (best.value >= high)
                    offset = pixel * round_up(channel_count, _ARGMAX_ALIGNMENT) + span.offset
                    argmax.store(offset, where(is_clipped, _NO_ARGMAX, best_index.value))


@trace_tasks
def _scatter_gradient(
    task: Value, _: Value, gradient: Pointer, argmax: Pointer, out: Pointer, plan: _TracedPlan
) -> None:
    rows, columns, (channel_count, partition) = WindowAxis(*plan[0]), WindowAxis(*plan[1]), plan[2:]
    lane_count = get_lane_count(out.dtype)
    for out_row in loop(*get_task_range(task, *partition)):
        target, row = (
            out + out_row * columns.length * channel_count,
            out_row % rows.length + rows.padding,
        )
        clear_elements(target, columns.length * channel_count)
        first_window = ceil_divide(maximum(row - rows.size + 1, 0), rows.stride)
        for window_row in loop(first_window, minimum(row // rows.stride + 1, rows.window_count)):
            row_offset = (row - window_row * rows.stride) * columns.size
            first_pixel = (
                out_row // rows.length * rows.window_count + window_row
            ) * columns.window_count
            for window in loop(0, columns.window_count):
                left, *column_range = _get_window_range(columns, window)
                pixel = first_pixel + window
                for span in iter_spans(channel_count, out.dtype):
                    value = span.load(gradient + pixel * channel_count)
                    index = argmax.load(
                        pixel * round_up(channel_count, _ARGMAX_ALIGNMENT) + span.offset, lane_count
                    )
                    for j in loop(*column_range):
                        is_max = index.astype(np.int32) == row_offset + j - left
                        target_pixel = target + j * channel_count
                        span.store(target_pixel, span.load(target_pixel) + where(is_max, value, 0))
