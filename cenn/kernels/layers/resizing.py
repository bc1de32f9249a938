"""Separable linear maps over rows and columns: resizing, averaging and their gradients."""

from functools import cached_property, lru_cache
from typing import cast

import numpy as np

from cenn.kernels.layers.borders import Pair
from cenn.kernels.layers.microkernel import Strided
from cenn.kernels.layers.vectors import (
    FloatDType,
    Span,
    StridedBuffer,
    ValuePair,
    Values,
    compute_task_size,
    get_task_range,
    iter_spans,
    loop,
    make_zero_vector,
    trace_tasks,
    validate_addend,
)
from cenn.kernels.runtime.buffers import allocate_array, ceil_divide, get_scratch_buffer
from cenn.kernels.runtime.simd import Pointer, Value, Variable, fma, get_lane_count, if_then
from cenn.typing import Array, FloatArray, IntArray

# The sources, the weights and the tap count.
type _MapArguments = tuple[IntArray, Array, int]
type _TracedMap = tuple[Pointer, Pointer, Value]


class AxisMap:
    """A sparse matrix for one axis: `out[i] = Σt weights[i, t] * x[sources[i, t]]`."""

    def __init__(self, sources: IntArray, weights: FloatArray, input_length: int) -> None:
        self.input_length, (self.output_length, self.tap_count) = input_length, sources.shape
        self._sources, self._weights = sources.clip(0, input_length - 1), weights
        self._arguments: dict[FloatDType, _MapArguments] = {
            np.dtype(dtype): (self._sources.ravel(), weights.astype(dtype).ravel(), self.tap_count)
            for dtype in (np.float32, np.float64)
        }

    def get_kernel_arguments(self, dtype: FloatDType) -> _MapArguments:
        return self._arguments[dtype]

    @cached_property
    def transposed(self) -> AxisMap:
        """The transposed map, which computes the input gradient."""
        outputs, taps = np.nonzero(self._weights)
        order = np.argsort(self._sources[outputs, taps], kind="stable")
        outputs, taps = outputs[order], taps[order]
        inputs = self._sources[outputs, taps]
        slots = np.arange(inputs.size) - np.searchsorted(inputs, inputs)
        shape = self.input_length, slots.max() + 1
        sources, weights = np.zeros(shape, np.int64), np.zeros(shape)
        sources[inputs, slots], weights[inputs, slots] = outputs, self._weights[outputs, taps]
        return AxisMap(sources, weights, self.output_length)


@lru_cache(256)
def make_resize_map(
    input_length: int, output_length: int, nearest: bool = False, factor: int | None = None
) -> AxisMap:
    """Return the interpolation from `input_length` pixels to `output_length`.

    The scale is `factor` if that is passed, and otherwise the ratio of the lengths.
    """
    centres = np.arange(output_length)[:, None] + 0.5
    centres = centres / factor if factor else centres * input_length / output_length
    if nearest:
        return AxisMap(centres.astype(np.int64), np.ones_like(centres), input_length)
    neighbours = np.floor(centres - 0.5).astype(np.int64) + np.arange(2)
    return AxisMap(neighbours, 1 - abs(neighbours + 0.5 - centres), input_length)


def resize(
    x: FloatArray, size: Pair, addend: FloatArray | None = None, nearest: bool = False
) -> FloatArray:
    """Resize `x` to `size` with half-pixel centres, bilinearly unless `nearest`; add `addend`."""
    rows, columns = (make_resize_map(x.shape[1 + axis], size[axis], nearest) for axis in (0, 1))
    return resample(x, rows, columns, addend)


def compute_resize_gradient(gradient: FloatArray, size: Pair, nearest: bool = False) -> FloatArray:
    """Return the gradient for input images of `size`, given the `gradient` of the resized ones."""
    rows, columns = (
        make_resize_map(size[axis], gradient.shape[1 + axis], nearest) for axis in (0, 1)
    )
    return resample(gradient, rows.transposed, columns.transposed)


def resample(
    x: FloatArray, rows: AxisMap, columns: AxisMap, addend: FloatArray | None = None
) -> FloatArray:
    """Apply the maps `rows` and `columns` to the images `x`, and add `addend`."""
    (image_count, height, width, channel_count), dtype = x.shape, x.dtype
    out = allocate_array(
        (image_count, rows.output_length, columns.output_length, channel_count), dtype
    )
    if (height, width) != (rows.input_length, columns.input_length):
        raise ValueError(
            f"x must have shape (N, {rows.input_length}, {columns.input_length}, C), "
            f"but got {x.shape}."
        )
    validate_addend(addend, out)
    row_count = image_count * rows.output_length
    task_size = compute_task_size(
        row_count,
        (width * rows.tap_count + columns.output_length * columns.tap_count)
        * (channel_count / 4 + 1),
    )
    _resample_rows(
        ceil_divide(row_count, task_size),
        (x.ravel(), out.ravel(), np.asarray(out if addend is None else addend, dtype).ravel()),
        addend is not None,
        rows.get_kernel_arguments(dtype),
        columns.get_kernel_arguments(dtype),
        (x.shape, out.shape, (task_size, row_count)),
        get_scratch_buffer(width * channel_count + get_lane_count(dtype), dtype),
    )
    return out


@trace_tasks
def _resample_rows(
    task: Value,
    worker_index: Value,
    arrays: tuple[Pointer, ...],
    has_addend: Value,
    rows: _TracedMap,
    columns: _TracedMap,
    plan: tuple[Values, Values, ValuePair],
    scratch_buffer: StridedBuffer,
) -> None:
    (x, out, addend), row_buffer = arrays, Strided(*scratch_buffer)(worker_index)
    (_, height, width, channel_count), (_, out_height, out_width, _), partition = plan
    uses_two_taps = (columns[2] == 2) & (has_addend == 0)
    for out_row in loop(*get_task_range(task, *partition)):
        image = Strided(
            x + out_row // out_height * height * width * channel_count, width * channel_count
        )
        _write_weighted_sum(
            image, rows, out_row % out_height, row_buffer, row_buffer, has_addend & 0
        )
        pixels, row_offset = Strided(row_buffer, channel_count), out_row * out_width * channel_count
        with if_then(uses_two_taps):
            _interpolate_row(pixels, columns, out_width, out + row_offset)
        with if_then(uses_two_taps == 0):
            for column in loop(0, out_width):
                offset = row_offset + column * channel_count
                _write_weighted_sum(
                    pixels, columns, column, out + offset, addend + offset, has_addend
                )


def _interpolate_row(pixels: Strided, axis_map: _TracedMap, out_width: Value, out: Pointer) -> None:
    """Write a full row to `out`, for the common case of an `axis_map` with two taps."""
    (sources, weights, _), channel_count = axis_map, cast(Value, pixels.stride)

    def interpolate_span(span: Span) -> None:
        for column in loop(0, out_width):
            first, second = (span.load(pixels(sources[2 * column + tap])) for tap in (0, 1))
            value = fma(second, weights[2 * column + 1], first * weights[2 * column])
            span.store(out + column * channel_count, value)

    with if_then(channel_count == 1):
        interpolate_span(Span(channel_count * 0, 1))
    with if_then(channel_count > 1):
        for span in iter_spans(channel_count, out.dtype):
            interpolate_span(span)


def _write_weighted_sum(
    inputs: Strided,
    axis_map: _TracedMap,
    index: Value,
    out: Pointer,
    addend: Pointer,
    has_addend: Value,
) -> None:
    """Write output `index` of `axis_map`: a weighted sum of `inputs`, which are rows or pixels."""
    sources, weights, tap_count = axis_map
    first_tap, last_tap = index * tap_count, index * tap_count + tap_count - 1
    # The first and last taps stay in registers, and most maps have no others.
    first_input, first_weight = inputs(sources[first_tap]), weights[first_tap]
    last_input, last_weight = inputs(sources[last_tap]), weights[last_tap] * (tap_count > 1)
    for span in iter_spans(cast(Value, inputs.stride), out.dtype):
        total = Variable(make_zero_vector(out.dtype))
        with if_then(has_addend != 0):
            total.value = span.load(addend)
        total.value = fma(span.load(first_input), first_weight, total.value)
        for tap in loop(first_tap + 1, last_tap):
            total.value = fma(span.load(inputs(sources[tap])), weights[tap], total.value)
        span.store(out, fma(span.load(last_input), last_weight, total.value))
