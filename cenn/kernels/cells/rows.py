"""Copying, comparing and reducing one row of cells. Offsets are in elements."""

import operator
from collections.abc import Iterator

from cenn.kernels.cells.activity import BLOCK_SHAPE
from cenn.kernels.cells.equations import ABS_RATE, FLAGS, OUTPUT_SUM_SCALE
from cenn.kernels.runtime import simd
from cenn.kernels.runtime.jit import kernel
from cenn.kernels.runtime.simd import Pointer, Value
from cenn.typing import FloatArray


def _iter_spans(count: Value, width: int) -> Iterator[tuple[Value, int]]:
    """Yield (offset, width) pairs that cover `count` elements with vectors of `width` lanes.

    The last vector can overlap the previous one. If `count < width`, the spans are scalars.
    """
    with simd.if_then(count >= width):
        for offset in simd.for_range(0, count, width, unroll=1):
            yield simd.minimum(offset, count - width), width
    with simd.if_then(count < width):
        for offset in simd.for_range(0, count, unroll=1):
            yield offset, 1


@simd.traced
def copy_row(
    target: Pointer, target_start: Value, source: Pointer, source_start: Value, count: Value
) -> None:
    for offset, width in _iter_spans(count, 2 * simd.get_lane_count(source.dtype)):
        target.store(target_start + offset, source.load(source_start + offset, width))


@simd.traced
def prefetch_row(source: Pointer, size: Value, start: Value, count: Value) -> None:
    """Prefetch `count` elements of `source` from `start`, clipped to its `size`.

    A prefetch outside the array is very slow.
    """
    first = simd.maximum(start, 0)
    source.prefetch_range(first, simd.minimum(start + count, size) - first)


@simd.traced
def fill_row(target: Pointer, start: Value, value: Value, count: Value) -> None:
    for offset, width in _iter_spans(count, 2 * simd.get_lane_count(target.dtype)):
        target.store(start + offset, simd.full(value, target.dtype, width))


@simd.traced
def set_ghost_cells(
    tile: Pointer,
    start: Value,
    shift: Value,
    stride: Value,
    count: Value,
    is_fixed: Value,
    boundary_value: Value,
) -> None:
    """Set `count` ghost cells to `boundary_value` if `is_fixed`, else to the cells at `shift`."""
    boundary_value = boundary_value.astype(tile.dtype)
    with simd.if_then(stride == 1):
        for offset, width in _iter_spans(count, simd.get_lane_count(tile.dtype)):
            tile.store(
                start + offset,
                simd.where(is_fixed, boundary_value, tile.load(start + offset + shift, width)),
            )
    with simd.if_then(stride != 1):
        for offset in simd.for_range(start, start + count * stride, stride, unroll=1):
            tile[offset] = simd.where(is_fixed, boundary_value, tile[offset + shift])


@simd.traced
def mark_changes(
    tile: Pointer,
    start: Value,
    previous: Pointer,
    previous_start: Value,
    count: Value,
    changed: Pointer,
    column: Value,
) -> None:
    """Set `changed` for each block, from `column` on, where `tile` differs from `previous`."""
    width = BLOCK_SHAPE[2]
    for offset in simd.for_range(0, count, width, unroll=1):
        block = (column + offset) // width
        with simd.if_then(changed[block] == 0):
            mask = simd.make_prefix_mask(count - offset, width)
            new_values = tile.load(start + offset, width, mask)
            differs = new_values != previous.load(previous_start + offset, width, mask)
            changed[block] = differs.reduce(operator.or_)


@simd.traced
def accumulate_convergence_stats(
    tile: Pointer, start: Value, slab_stride: Value, y_offset: Value, count: Value, stats: Pointer
) -> None:
    """Accumulate `count` cells into `stats`: the flags, the maximum rate and the output sum.

    Rates are compared as bit patterns, so that NaN is the maximum.
    """
    width, bits_dtype = simd.get_lane_count(tile.dtype), f"i{tile.dtype.itemsize}"
    flags, output_sum = (simd.Variable(simd.full(0, "i4", width)) for _ in range(2))
    max_rate = simd.Variable(simd.full(0, bits_dtype, width))
    for offset in simd.for_range(start, start + count, width, unroll=1):
        mask = simd.make_prefix_mask(start + count - offset, width)
        flags.value |= tile.load(FLAGS * slab_stride + offset, width, mask).astype("i4")
        rates = tile.load(ABS_RATE * slab_stride + offset, width, mask).view(bits_dtype)
        max_rate.value = simd.maximum(max_rate.value, rates)
        y = tile.load(y_offset + offset, width, mask)
        output_sum.value += simd.where(y == y, y * OUTPUT_SUM_SCALE, 0).astype("i4")
    stats[0] |= flags.value.reduce(operator.or_)
    stats[1] = simd.maximum(stats[1], max_rate.value.reduce(simd.maximum))
    stats[2] += output_sum.value.reduce(operator.add)


@kernel(_nrt=False)
def find_max_magnitude(values: FloatArray, result: FloatArray) -> float:
    """Return the maximum absolute value of the flat array `values`, or NaN if it contains NaN.

    `result` is a scratch buffer of one element.
    """
    _reduce_max_magnitude(values, values.size, result)
    return result[0]


@simd.traced
def _reduce_max_magnitude(values: Pointer, count: Value, result: Pointer) -> None:
    # Non-negative floats have the same order as their bit patterns, in which NaN is the largest.
    width, bits_dtype = 2 * simd.get_lane_count(values.dtype), f"i{values.dtype.itemsize}"
    max_bits = simd.Variable(simd.full(0, bits_dtype, width))
    for offset in simd.for_range(0, count, width):
        mask = simd.make_prefix_mask(simd.minimum(count - offset, width), width)
        vector = values.load(offset, width, mask)
        max_bits.value = simd.maximum(max_bits.value, abs(vector).view(bits_dtype))
    result[0] = max_bits.value.reduce(simd.maximum).view(values.dtype)
