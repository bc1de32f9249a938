"""Matrix products whose left operand may be any strided view, such as the patches of an image."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cenn.kernels.layers.microkernel import (
    ROW_BLOCK,
    ROW_PADDING,
    RegisterTile,
    Strided,
    compute_padded_stride,
    multiply_panels,
)
from cenn.kernels.layers.packing import (
    MatrixArguments,
    PackedMatrix,
    TracedMatrix,
    make_matrix_arguments,
    pack_block,
)
from cenn.kernels.layers.pointwise import reduce_partial_sums
from cenn.kernels.layers.vectors import (
    Bounds,
    Epilogue,
    FloatDType,
    StridedBuffer,
    TracedEpilogueArguments,
    ValuePair,
    Values,
    get_task_range,
    iter_spans,
    loop,
    make_epilogue_arguments,
    trace_tasks,
)
from cenn.kernels.runtime.buffers import (
    allocate_array,
    ceil_divide,
    get_scratch_buffer,
    prepare_output,
    round_up,
)
from cenn.kernels.runtime.simd import (
    Pointer,
    Value,
    get_lane_count,
    if_then,
    maximum,
    minimum,
    where,
)
from cenn.kernels.runtime.threads import get_worker_count
from cenn.typing import FloatArray, Shape

_INDEX_DTYPE = np.dtype(np.int64)
_DEPTH_BLOCK, _MAX_ROWS, _MAX_COLUMNS = 192, 648, 256  # A block of this size fits the L2 cache.


class StridedIndex(NamedTuple):
    """The offsets of a matrix's rows or columns, as three nested loops generate them."""

    counts: Shape
    strides: tuple[int, int, int]
    start: int = 0

    @property
    def size(self) -> int:
        return self.counts[0] * self.counts[1] * self.counts[2]


type _TracedIndex = tuple[Values, Values, Value]


@lru_cache(1024)
def _make_linear_index(count: int, stride: int) -> StridedIndex:
    return StridedIndex((1, 1, count), (0, 0, stride))


def matmul(
    left: FloatArray,
    right: FloatArray | PackedMatrix,
    bias: FloatArray | None = None,
    addend: FloatArray | None = None,
    clip: Bounds | None = None,
    out: FloatArray | None = None,
    scale: FloatArray | None = None,
) -> FloatArray:
    """Compute `clip(left @ right * scale + bias + addend)`. Transposed operands are not copied."""
    left, depth = np.asarray(left, right.dtype), left.shape[-1]
    height = left.size // depth
    out = prepare_output(out, (*left.shape[:-1], right.shape[1]), right.dtype)
    if left.ndim == 2 and left.flags.f_contiguous:
        left, rows, terms = left.T, _make_linear_index(height, 1), _make_linear_index(depth, height)
    else:
        rows, terms = _make_linear_index(height, depth), _make_linear_index(depth, 1)
    multiply_strided(
        left, rows, terms, right, out, scale=scale, bias=bias, addend=addend, clip=clip
    )
    return out


def multiply_strided(
    left: FloatArray,
    rows: StridedIndex,
    terms: StridedIndex,
    right: FloatArray | PackedMatrix,
    out: FloatArray,
    out_rows: StridedIndex | None = None,
    scale: FloatArray | None = None,
    bias: FloatArray | None = None,
    addend: FloatArray | None = None,
    clip: Bounds | None = None,
) -> None:
    """Set `out.flat[out_rows[i] + j]` from `Σk left.flat[rows[i] + terms[k]] * right[k, j]`."""
    (depth, width), height, dtype = right.shape, rows.size, right.dtype
    if depth != terms.size or (out_rows is None and out.size != height * width):
        raise ValueError(
            "left, right and out must have shapes (M, K), (K, N) and (M, N), "
            f"but got {(height, terms.size)}, {right.shape} and {out.shape}."
        )
    # Partial sums can be reduced afterwards only if no epilogue applies to the total.
    can_split_depth = (
        out_rows is None and scale is bias is clip is None and (addend is None or addend is out)
    )
    task_counts, plan, scratch_size = _plan_tasks(
        height, depth, width, dtype, can_split_depth, get_worker_count()
    )
    split_count = task_counts[2]
    target = out if split_count == 1 else allocate_array((split_count * height, width), dtype)
    _multiply_blocks(
        task_counts[0] * task_counts[1] * split_count,
        (left.ravel(), tuple(rows), tuple(terms)),
        _make_right_arguments(right),
        tuple(out_rows or _make_linear_index(split_count * height, width)),
        make_epilogue_arguments(out, scale, bias, addend, clip)
        if split_count == 1
        else make_epilogue_arguments(target),
        plan,
        get_scratch_buffer(scratch_size, dtype),
        get_scratch_buffer(2 * _DEPTH_BLOCK + 2 * ROW_BLOCK, _INDEX_DTYPE),
    )
    if split_count > 1:
        reduce_partial_sums(target.reshape(split_count, *out.shape), out, addend is out)


def _make_right_arguments(right: FloatArray | PackedMatrix) -> tuple[MatrixArguments, int]:
    """Return the kernel arguments of `right`, and its panel stride, or 0 if it is not packed."""
    if isinstance(right, PackedMatrix):
        return (right.panels, right.shape, False), right.stride
    return make_matrix_arguments(right), 0


@lru_cache(1024)
def _plan_tasks(
    height: int,
    depth: int,
    width: int,
    dtype: FloatDType,
    can_split_depth: bool,
    worker_count: int,
) -> tuple[Shape, tuple[Shape, ...], int]:
    """Return the task counts along rows, columns and terms, the plan, and the scratch size."""
    lane_count = get_lane_count(dtype)
    cycles = max(height, 8) * (depth + 8) * ceil_divide(width, lane_count) // 2
    target_tasks = max(
        min(cycles // 20_000, worker_count), min(cycles // 400_000, 8 * worker_count), 1
    )
    column_tasks = ceil_divide(width, _MAX_COLUMNS)
    row_tasks = 1 if depth <= _DEPTH_BLOCK else ceil_divide(height, _MAX_ROWS)
    split_count = 1
    if can_split_depth and depth > 4 * max(height, width, _DEPTH_BLOCK):
        split_count = round_up(
            ceil_divide(target_tasks, row_tasks * column_tasks), min(target_tasks, worker_count)
        )
    elif height >= width:
        # Each task packs its own columns, so it needs enough rows to amortise the packing.
        max_row_tasks = max(height // 192, worker_count)
        row_tasks = max(row_tasks, min(ceil_divide(target_tasks, column_tasks), max_row_tasks))
        row_tasks = round_up(row_tasks, min(target_tasks, worker_count))
    else:
        column_tasks = round_up(column_tasks, min(target_tasks, worker_count))
    task_sizes = (
        round_up(ceil_divide(height, row_tasks), 4),
        round_up(ceil_divide(width, column_tasks), 2 * lane_count),
        ceil_divide(depth, split_count),
    )
    task_counts = tuple(map(ceil_divide, (height, width, depth), task_sizes, strict=False))
    block_depth = round_up(
        ceil_divide(task_sizes[2], ceil_divide(task_sizes[2], _DEPTH_BLOCK)), lane_count
    )
    panel_stride, sums_stride = (
        compute_padded_stride(block_depth * lane_count, dtype),
        compute_padded_stride(task_sizes[1], dtype),
    )
    packed_size = task_sizes[1] // lane_count * panel_stride
    sums_size = (
        ROW_BLOCK if task_sizes[2] <= block_depth else task_sizes[0] + ROW_BLOCK
    ) * sums_stride
    layout = block_depth, panel_stride, sums_stride, packed_size
    return (
        task_counts,
        ((height, width, depth), task_counts, task_sizes, layout),
        packed_size + sums_size,
    )


@trace_tasks
def _multiply_blocks(
    task: Value,
    worker_index: Value,
    left: tuple[Pointer, _TracedIndex, _TracedIndex],
    right: tuple[TracedMatrix, Value],
    out_rows: _TracedIndex,
    epilogue_arguments: TracedEpilogueArguments,
    plan: tuple[Values, ...],
    scratch_buffer: StridedBuffer,
    offset_buffer: StridedBuffer,
) -> None:
    (data, rows, terms), (matrix, prepacked_stride) = left, right
    (height, width, depth), task_counts, task_sizes, layout = plan
    block_depth, panel_stride, sums_stride, packed_size = layout
    split = task // (task_counts[0] * task_counts[1])
    row_start, row_stop = get_task_range(
        task // task_counts[1] % task_counts[0], task_sizes[0], height
    )
    column_start, column_stop = get_task_range(task % task_counts[1], task_sizes[1], width)
    term_start, term_stop = get_task_range(split, task_sizes[2], depth)
    column_count, lane_count, needs_packing = (
        column_stop - column_start,
        get_lane_count(data.dtype),
        prepacked_stride == 0,
    )

    packed = Strided(Strided(*scratch_buffer)(worker_index), panel_stride)
    all_sums = Strided(packed.start + packed_size, sums_stride)
    row_offsets = Strided(*offset_buffer)(worker_index)
    out_offsets, term_offsets = row_offsets + ROW_BLOCK, row_offsets + 2 * ROW_BLOCK
    prefetch_offsets = term_offsets + _DEPTH_BLOCK
    epilogue = Epilogue(epilogue_arguments)

    for k in loop(term_start, term_stop, block_depth):
        term_count = minimum(term_stop - k, block_depth)
        is_last = k + term_count == term_stop
        _tabulate_offsets(terms, k, term_count, term_offsets)
        for i in loop(0, term_count):  # Prefetch the next block's rows in round-robin order.
            prefetch_offsets[i] = term_offsets[i] + (ROW_BLOCK + i % ROW_PADDING) * rows[1][2]
        with if_then(needs_packing):
            pack_block(matrix, (k, column_start), (term_count, column_count), packed)
        prepacked = matrix[0] + column_start // lane_count * prepacked_stride + k * lane_count
        panels = Strided(
            where(needs_packing, packed.start, prepacked),
            where(needs_packing, panel_stride, prepacked_stride),
        )
        for top in loop(row_start, row_stop, ROW_BLOCK):
            row_count = minimum(row_stop - top, ROW_BLOCK)
            _tabulate_offsets(rows, top, row_count, row_offsets)
            for padding_row in loop(row_count, ROW_BLOCK):
                row_offsets[padding_row] = row_offsets[0]
            with if_then(is_last):
                _tabulate_offsets(out_rows, split * height + top, row_count, out_offsets)
            out_row_count = where(is_last, row_count, 0)

            def prefetch_tile(
                tile: RegisterTile, out_row_count: Value = out_row_count
            ) -> list[Callable[[Value], Pointer]]:
                column = column_start + tile.first_panel * lane_count
                for i in loop(tile.top, minimum(tile.top + tile.height, out_row_count)):
                    epilogue.prefetch_range(out_offsets[i] + column, tile.panel_count * lane_count)
                row = data + row_offsets[tile.top]
                return [lambda term: row + prefetch_offsets[term]]

            sums = Strided(
                all_sums(where(task_sizes[2] > block_depth, top - row_start, 0)), sums_stride
            )
            multiply_panels(
                lambda i: data + row_offsets[i],
                panels,
                sums,
                (row_count, term_count, ceil_divide(column_count, lane_count)),
                term_offsets.__getitem__,
                accumulate=k > term_start,
                prefetcher=prefetch_tile,
            )
            with if_then(is_last):
                _write_block(epilogue, sums, out_offsets, (row_count, column_count), column_start)


def _write_block(
    epilogue: Epilogue, sums: Strided, out_offsets: Pointer, shape: ValuePair, first_column: Value
) -> None:
    """Write a block of `sums` through `epilogue`, with the longer of its two loops innermost."""
    (row_count, column_count), dtype = shape, sums.start.dtype
    is_narrow = column_count <= 4 * get_lane_count(dtype)
    with if_then(is_narrow):
        for span in iter_spans(column_count, dtype):
            write = epilogue.make_writer(span, first_column)
            for i in loop(0, row_count):
                write(out_offsets[i], sums(i).load(span.offset, span.width))
    with if_then(is_narrow == 0):
        for i in loop(0, row_count):
            offset = out_offsets[i]
            for span in iter_spans(column_count, dtype):
                epilogue.make_writer(span, first_column)(
                    offset, sums(i).load(span.offset, span.width)
                )


def _tabulate_offsets(index: _TracedIndex, first: Value, count: Value, table: Pointer) -> None:
    """Store `count` offsets of `index` in `table`, starting at position `first`."""
    (_, middle_count, inner_count), strides, start = index
    for outer in loop(first // inner_count, ceil_divide(first + count, inner_count)):
        origin = start + outer // middle_count * strides[0] + outer % middle_count * strides[1]
        inner_start = first - outer * inner_count
        for inner in loop(maximum(inner_start, 0), minimum(inner_start + count, inner_count)):
            table[inner - inner_start] = origin + inner * strides[2]
