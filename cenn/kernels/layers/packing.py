"""Packing a row-major or column-major matrix as the right operand of the microkernel."""

from typing import NamedTuple

from cenn.kernels.layers.microkernel import Strided, compute_padded_stride
from cenn.kernels.layers.vectors import (
    FloatDType,
    StridedBuffer,
    ValuePair,
    compute_task_size,
    get_task_range,
    iter_spans,
    loop,
    trace_tasks,
)
from cenn.kernels.runtime.buffers import Allocator, allocate_array, ceil_divide, round_up
from cenn.kernels.runtime.simd import Index, Pointer, Value, get_lane_count, if_then, minimum
from cenn.typing import FloatArray, Shape

# The elements of a matrix, its shape, and whether it is column-major.
type MatrixArguments = tuple[FloatArray, Shape, bool]
type TracedMatrix = tuple[Pointer, ValuePair, Value]

_PREFETCH_ROWS = 6  # The hardware prefetcher does not follow reads across page boundaries.


def make_matrix_arguments(matrix: FloatArray) -> MatrixArguments:
    """Return `matrix` in the form that kernels take, keeping its memory order."""
    is_column_major = matrix.flags.f_contiguous and not matrix.flags.c_contiguous
    return matrix.ravel("F" if is_column_major else "C"), matrix.shape, is_column_major


class PackedMatrix(NamedTuple):
    """A matrix packed into panels of one vector's width, for reuse by many products."""

    panels: FloatArray
    stride: int
    shape: Shape
    dtype: FloatDType


def pack_matrix(matrix: FloatArray, allocate: Allocator = allocate_array) -> PackedMatrix:
    """Pack all of `matrix` into memory from `allocate`."""
    (depth, column_count), lane_count = matrix.shape, get_lane_count(matrix.dtype)
    stride = compute_padded_stride(round_up(depth, lane_count) * lane_count, matrix.dtype)
    panels = allocate((ceil_divide(column_count, lane_count) * stride,), matrix.dtype)
    task_size = compute_task_size(depth, column_count / 4, lane_count)
    _pack_rows(
        ceil_divide(depth, task_size), make_matrix_arguments(matrix), (panels, stride), task_size
    )
    return PackedMatrix(panels, stride, matrix.shape, matrix.dtype)


@trace_tasks
def _pack_rows(
    task: Value, _: Value, matrix: TracedMatrix, packed: StridedBuffer, task_size: Value
) -> None:
    (depth, column_count), (base, stride) = matrix[1], packed
    start, stop = get_task_range(task, task_size, depth)
    panels = Strided(base + start * get_lane_count(base.dtype), stride)
    pack_block(matrix, (start, 0), (stop - start, column_count), panels)


def pack_block(
    matrix: TracedMatrix, origin: tuple[Index, Index], size: ValuePair, panels: Strided
) -> None:
    """Pack the block of `matrix` that starts at `origin` and has `size` into `panels`.

    Each panel needs capacity for the block's row count, rounded up to the lane count.
    """
    (data, shape, is_column_major), (top, left), (depth, column_count) = matrix, origin, size
    lane_count = get_lane_count(data.dtype)
    with if_then(is_column_major == 0):
        row = Strided(data + top * shape[1] + left, shape[1])
        for i in loop(0, depth):
            for span in iter_spans(column_count, data.dtype):
                row(i + _PREFETCH_ROWS).prefetch(span.offset)
                panels(span.offset // lane_count).store(i * lane_count, span.load(row(i)))
    with if_then(is_column_major):
        column = Strided(data + left * shape[0] + top, shape[0])
        for first_column in loop(0, column_count, lane_count):
            columns = [
                column(minimum(first_column + j, column_count - 1)) for j in range(lane_count)
            ]
            for span in iter_spans(depth, data.dtype):
                for k, vector in enumerate(_transpose_vectors(list(map(span.load, columns)))):
                    panels(first_column // lane_count).store((span.offset + k) * lane_count, vector)


def _transpose_vectors(vectors: list[Value]) -> list[Value]:
    """Transpose the square matrix `vectors` by swapping off-diagonal blocks of doubling size."""
    width = len(vectors)
    for bit_index in range(width.bit_length() - 1):
        bit = 1 << bit_index
        upper = [width + lane - bit if lane & bit else lane for lane in range(width)]
        lower = [width + lane if lane & bit else lane + bit for lane in range(width)]
        vectors = [
            vectors[i & ~bit].shuffle(vectors[i | bit], lower if i & bit else upper)
            for i in range(width)
        ]
    return vectors
