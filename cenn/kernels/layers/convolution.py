"""Two-dimensional convolution (correlation, with no flip) and its two gradients.

Images are (N, H, W, C) and weights (KH, KW, C in, C out). Each operation uses Winograd's algorithm
where that is cheaper, and is otherwise one matrix product over the image's patches.
"""

import itertools
import math
from functools import cached_property, lru_cache
from typing import cast

import numpy as np

from cenn.kernels.layers import single_channel, winograd, winograd_gradient
from cenn.kernels.layers.borders import Border, Pair, compute_source_indices, pad_images, to_pair
from cenn.kernels.layers.channels import concatenate_channels
from cenn.kernels.layers.elementwise import compile_elementwise
from cenn.kernels.layers.matmul import StridedIndex, multiply_strided
from cenn.kernels.layers.packing import PackedMatrix, pack_matrix
from cenn.kernels.layers.resizing import AxisMap, resample
from cenn.kernels.layers.vectors import Bounds, FloatDType, make_epilogue_arguments
from cenn.kernels.runtime.buffers import (
    allocate_aligned,
    allocate_array,
    ceil_divide,
    prepare_output,
)
from cenn.kernels.runtime.simd import Value, get_lane_count, where
from cenn.typing import FloatArray, Shape, Slice

# The input pixels along one axis whose indices are congruent modulo the stride: the first pixel,
# the pixel count, the taps that read them, the output index of the first pixel and tap, and the
# step to the output index of the next tap.
type _Phase = tuple[int, int, Slice, int, int]
type _PhasePair = tuple[Pair, Pair, tuple[Slice, Slice], Pair, Pair]


class Filter:
    """Convolution weights and geometry. Create a new filter when the weights change.

    A `persistent` filter serves many calls, so it precomputes more, outside the memory pool.
    """

    def __init__(
        self,
        weight: FloatArray,
        stride: int | Pair = 1,
        padding: int | Pair = 0,
        dilation: int | Pair = 1,
        border: Border = "zeros",
        persistent: bool = False,
    ) -> None:
        self._persistent = persistent
        self.weight = np.ascontiguousarray(weight)
        self.stride, self.padding, self.dilation = (
            to_pair(stride),
            to_pair(padding),
            to_pair(dilation),
        )
        self.border: Border = border
        rows, columns = self.size = weight.shape[:2]
        self.extent = (rows - 1) * self.dilation[0], (columns - 1) * self.dilation[1]
        self._is_dense_square = rows == columns and self.stride == self.dilation == (1, 1)

    def get_padded_size(self, input_shape: Shape) -> Pair:
        return input_shape[1] + 2 * self.padding[0], input_shape[2] + 2 * self.padding[1]

    def get_output_shape(self, input_shape: Shape) -> tuple[int, int, int, int]:
        if len(input_shape) == 4 and input_shape[3] == self.weight.shape[2]:
            height, width = self.get_padded_size(input_shape)
            rows = ceil_divide(height - self.extent[0], self.stride[0])
            columns = ceil_divide(width - self.extent[1], self.stride[1])
            if min(*input_shape, rows, columns) > 0:
                return input_shape[0], rows, columns, self.weight.shape[3]
        raise ValueError(
            f"input_shape must be (N, H, W, {self.weight.shape[2]}) and large enough for weights "
            f"of shape {self.weight.shape}, but got {input_shape}."
        )

    def uses_winograd(self, input_channels: int, out_shape: Shape) -> bool:
        dtype = self.weight.dtype
        return self._is_dense_square and _is_winograd_cheaper(
            self.size[0], input_channels, out_shape, dtype
        )

    @cached_property
    def uses_single_channel_kernel(self) -> bool:
        _, columns, input_channels, output_channels = self.weight.shape
        is_supported = (
            self.stride == self.dilation == (1, 1) and columns <= single_channel.MAX_FILTER_WIDTH
        )
        return is_supported and output_channels == 1 and input_channels > 2

    @cached_property
    def matrix(self) -> FloatArray | PackedMatrix:
        matrix = self.weight.reshape(-1, self.weight.shape[3])
        return pack_matrix(matrix, allocate_aligned) if self._persistent else matrix

    @cached_property
    def winograd_weights(self) -> winograd.TransformedFilter:
        return winograd.transform_filter(
            self.weight, False, allocate_aligned if self._persistent else allocate_array
        )

    @cached_property
    def reversed_winograd_weights(self) -> winograd.TransformedFilter:
        return winograd.transform_filter(self.weight, reverse=True)


@lru_cache(1024)
def _is_winograd_cheaper(
    size: int, input_channels: int, out_shape: Shape, dtype: FloatDType
) -> bool:
    vector_count = math.prod(out_shape[:3]) * ceil_divide(out_shape[3], get_lane_count(dtype))
    direct_cycles = vector_count * (size * size * input_channels + 10) // 2
    return (
        size in winograd.FILTER_SIZES
        and winograd.estimate_cycles(size, input_channels, out_shape, dtype) < direct_cycles
    )


def convolve(
    x: FloatArray,
    filter: Filter,
    bias: FloatArray | None = None,
    addend: FloatArray | None = None,
    clip: Bounds | None = None,
    out: FloatArray | None = None,
    scale: FloatArray | None = None,
) -> FloatArray:
    """Compute `clip(filter * x * scale + bias + addend)`. `out` may be `addend`, but not `x`."""
    shape, dtype = filter.get_output_shape(x.shape), filter.weight.dtype
    x, out = np.asarray(x, dtype), prepare_output(out, shape, dtype)
    if filter.uses_single_channel_kernel:
        epilogue = make_epilogue_arguments(out, scale, bias, addend, clip)
        single_channel.convolve(x, filter.weight, filter.padding, filter.border, out, epilogue)
    elif filter.uses_winograd(x.shape[3], shape):
        epilogue = make_epilogue_arguments(out, scale, bias, addend, clip)
        size, padding = filter.size[0], filter.padding
        winograd.convolve(x, filter.winograd_weights, size, padding, filter.border, out, epilogue)
    else:
        patches = _index_patches(x, filter, shape)
        multiply_strided(
            *patches, filter.matrix, out, scale=scale, bias=bias, addend=addend, clip=clip
        )
    return out


def compute_weight_gradient(
    x: FloatArray, gradient: FloatArray, filter: Filter, accumulator: FloatArray | None = None
) -> FloatArray:
    """Return the weight gradient for the output `gradient`, added into `accumulator` if passed."""
    dtype = filter.weight.dtype
    x, gradient = np.asarray(x, dtype), _validate_gradient(gradient, filter, x.shape)
    out = prepare_output(accumulator, filter.weight.shape, dtype)
    if filter.uses_winograd(x.shape[3], gradient.shape):
        winograd_gradient.compute_weight_gradient(
            x, gradient, filter.padding, filter.border, out, out is accumulator
        )
    else:
        padded, pixels, taps = _index_patches(x, filter, gradient.shape)
        multiply_strided(
            padded, taps, pixels, gradient.reshape(pixels.size, -1), out, addend=accumulator
        )
    return out


def compute_input_gradient(
    gradient: FloatArray, filter: Filter, shape: Shape, addend: FloatArray | None = None
) -> FloatArray:
    """Return `addend` plus the gradient for an input of `shape`, given the output `gradient`."""
    gradient = _validate_gradient(gradient, filter, shape)
    if filter.border != "zeros" and any(filter.padding):
        unpadded_filter = Filter(filter.weight, filter.stride, 0, filter.dilation)
        padded_gradient = compute_input_gradient(
            gradient, unpadded_filter, (shape[0], *filter.get_padded_size(shape), shape[3])
        )
        row_map, column_map = (
            _make_padding_adjoint(shape[1 + i], filter.padding[i], filter.border) for i in (0, 1)
        )
        return resample(padded_gradient, row_map, column_map, addend)
    padding = filter.extent[0] - filter.padding[0], filter.extent[1] - filter.padding[1]
    if filter.uses_winograd(gradient.shape[3], tuple(shape)) and min(padding) >= 0:
        out = allocate_array(shape, gradient.dtype)
        weights, epilogue = (
            filter.reversed_winograd_weights,
            make_epilogue_arguments(out, addend=addend),
        )
        winograd.convolve(gradient, weights, filter.size[0], padding, "zeros", out, epilogue)
        return out
    return _compute_polyphase_gradient(gradient, filter, shape, addend)


def _validate_gradient(gradient: FloatArray, filter: Filter, input_shape: Shape) -> FloatArray:
    if gradient.shape != (expected := filter.get_output_shape(input_shape)):
        raise ValueError(f"gradient must have shape {expected}, but got {gradient.shape}.")
    return np.asarray(gradient, filter.weight.dtype)


def _index_patches(
    x: FloatArray, filter: Filter, out_shape: Shape
) -> tuple[FloatArray, StridedIndex, StridedIndex]:
    """Return the padded `x`, the offsets of its patches, and the offsets within one patch."""
    x = pad_images(x, filter.padding, filter.get_padded_size(x.shape), filter.border)
    pixels = _index_pixels(x.shape, out_shape[:3], filter.stride)
    return x, pixels, _index_taps(x.shape, filter.size, filter.dilation)


def _index_pixels(shape: Shape, counts: Shape, step: Pair, origin: Pair = (0, 0)) -> StridedIndex:
    """Return the offsets of every `step`-th pixel from `origin`, in images of `shape`."""
    row_stride, pixel_stride = shape[2] * shape[3], shape[3]
    strides = shape[1] * row_stride, step[0] * row_stride, step[1] * pixel_stride
    return StridedIndex(counts, strides, origin[0] * row_stride + origin[1] * pixel_stride)


def _index_taps(shape: Shape, size: Shape, step: Pair) -> StridedIndex:
    """Return the offsets of every channel in a patch of `size` pixels that are `step` apart."""
    return StridedIndex((*size, shape[3]), (step[0] * shape[2] * shape[3], step[1] * shape[3], 1))


@lru_cache(256)
def _make_padding_adjoint(length: int, padding: int, border: Border) -> AxisMap:
    """Return the map that adds the gradient of each padded position to its source index."""
    sources = compute_source_indices(length, padding, length + 2 * padding, border)[:, None]
    return AxisMap(sources, np.ones(sources.shape), length).transposed


def _compute_polyphase_gradient(
    gradient: FloatArray, filter: Filter, shape: Shape, addend: FloatArray | None
) -> FloatArray:
    """Compute the input gradient with one matrix product per phase, whose pixels share taps."""
    axes = [
        _compute_phases(
            shape[1 + i], filter.size[i], filter.stride[i], filter.padding[i], filter.dilation[i]
        )
        for i in (0, 1)
    ]
    (row_phases, top, height), (column_phases, left, width) = axes
    size = max(height, top + gradient.shape[1]), max(width, left + gradient.shape[2])
    padded, out = (
        pad_images(gradient, (top, left), size, "zeros"),
        allocate_array(shape, gradient.dtype),
    )
    if len(row_phases) < filter.stride[0] or len(column_phases) < filter.stride[1]:
        # No tap reads some of the pixels, so no product below writes them.
        _copy_or_clear.run_into(
            (out,), out if addend is None else addend, scalars=[addend is not None]
        )
    for row_phase, column_phase in itertools.product(row_phases, column_phases):
        first_pixel, counts, taps, origin, step = cast(
            _PhasePair, zip(row_phase, column_phase, strict=True)
        )
        weight = filter.weight[taps]
        matrices = [tap for row in weight for tap in row]
        multiply_strided(
            padded,
            _index_pixels(
                padded.shape, (shape[0], *counts), (1, 1), (origin[0] + top, origin[1] + left)
            ),
            _index_taps(padded.shape, weight.shape[:2], step),
            (concatenate_channels(matrices) if matrices[1:] else matrices[0]).T,
            out,
            _index_pixels(shape, (shape[0], *counts), filter.stride, first_pixel),
            addend=addend,
        )
    return out


@compile_elementwise()
def _copy_or_clear(x: Value, should_copy: Value) -> Value:
    return where(should_copy > 0, x, 0)


@lru_cache(1024)
def _compute_phases(
    length: int, size: int, stride: int, padding: int, dilation: int
) -> tuple[list[_Phase], int, int]:
    """Return one axis's phases, and the leading padding and length that the gradient needs."""
    phases, min_index, max_index = [], 0, 0
    period = stride // math.gcd(stride, dilation)
    for phase in range(min(stride, length)):
        taps = [tap for tap in range(size) if (phase + padding - tap * dilation) % stride == 0]
        if taps:
            count = ceil_divide(length - phase, stride)
            first, last = ((phase + padding - taps[i] * dilation) // stride for i in (0, -1))
            step = -period * dilation // stride
            phases.append((phase, count, slice(taps[0], None, period), first, step))
            min_index, max_index = min(min_index, last), max(max_index, first + count)
    return phases, -min_index, max_index - min_index
