"""The CPU's loop over tiles: load a box of cells with its halo, run many passes, store the box.

Each pass invalidates one ring of the halo, so tiles need no synchronisation, and a cell's value
does not depend on the box boundaries. The passes are time-skewed, by a few rows and by one vector
of columns each, so that a chunk of the tile receives many passes while it is in the cache.
"""

from typing import NamedTuple

import numpy as np

from cenn.kernels.cells import rows
from cenn.kernels.cells.activity import BLOCK_SHAPE
from cenn.kernels.cells.equations import DRIVE, FIXED, PERIODIC, SHARED_X, Offset, U, X, Y
from cenn.kernels.cells.passes import ROW_GROUP
from cenn.kernels.cells.term_tables import FIRST_MAP_SLAB
from cenn.kernels.runtime.jit import inner_kernel
from cenn.kernels.runtime.simd import get_lane_count
from cenn.kernels.runtime.threads import parallel
from cenn.kernels.runtime.work_queue import call_address
from cenn.typing import FloatArray, IntArray

_CHUNK_WIDTH_BYTES = 512
_CHUNK_CELLS = 4096  # The target size of a chunk that must span entire rows.
_PASS_BATCH_SIZE = 13  # The number of passes that traverse the rows together.
_MAX_CACHED_CELLS = 20_000
VECTOR_WIDTH = get_lane_count(np.float32)


class TileSweep(NamedTuple):
    """The parameters of `sweep_tiles` that are the same for every box."""

    address: int  # The address of the compiled pass.
    table_address: int  # The address of its term table, or 0 if it is unrolled.
    strides: Offset  # This field and the next two are the pass's `SlabLayout`.
    first_offset: int
    slab_stride: int
    shape: Offset
    read_radius: Offset  # How far a pass reads any field.
    propagation_radius: Offset  # How far a pass reads Y, and so how far a change propagates.
    column_lag: int  # Columns between consecutive passes: the read radius, rounded up to vectors.
    loaded_fields: int  # A bit mask of the fields to load.
    boundary: int
    boundary_value: float
    extra_input_planes: int  # The planes of u minus those of x. Non-zero only for coupled layers.
    shares_state: bool  # Whether passes read SHARED_X, which then needs ghost cells like Y.


@parallel
def sweep_tiles(
    task_index: int,
    worker_index: int,
    constants: tuple,
    boxes: IntArray,
    pass_count: int,
    weights: FloatArray,
    pass_coefficients: FloatArray,
    sources: tuple[FloatArray, ...],
    weight_maps: FloatArray,
    state: FloatArray,
    output: FloatArray,
    changed: IntArray,
    convergence_stats: IntArray,
    scratch_buffer: FloatArray,
) -> None:
    """Run `pass_count` passes on `boxes[task_index]`.

    `constants` holds the fields of a `TileSweep`. A source with one element is a uniform value.
    Each of `state`, `output`, `changed` and `convergence_stats` is written unless it is empty.
    """
    tile, box, sweep = scratch_buffer[worker_index], boxes[task_index], TileSweep(*constants)
    low, high = _get_loaded_region(sweep, box, pass_count)
    # The offset that cell (0, 0, 0) would have in the tile.
    origin = sweep.first_offset - _compute_offset(low, sweep.strides)
    row_lag = sweep.read_radius[1]
    chunk_height, chunk_width = _choose_chunk_shape(
        sweep, low, high, pass_count, tile.itemsize, len(pass_coefficients)
    )

    for top in range(low[1], high[1] + pass_count * row_lag, chunk_height):
        first, end = _intersect_region(low, high, (top, low[2]), (chunk_height, high[2] - low[2]))
        for field in range(len(sources) + len(weight_maps)):
            is_map = field >= len(sources)
            if is_map or sweep.loaded_fields >> field & 1:
                source = weight_maps[field - len(sources)] if is_map else sources[field]
                slab = field - len(sources) + FIRST_MAP_SLAB if is_map else field
                offset = slab * sweep.slab_stride + origin
                source_end = (
                    end[0] + (sweep.extra_input_planes if field == U else 0),
                    end[1],
                    end[2],
                )
                _load_region(tile, offset, sweep, source, first, source_end)
                if field == U:
                    _fill_ghost_cells(tile, offset, sweep, first, source_end)

        loaded_region, chunk_shape = (low, high), (chunk_height, chunk_width)
        _run_passes(
            tile,
            origin,
            sweep,
            box,
            loaded_region,
            top,
            chunk_shape,
            pass_count,
            weights,
            pass_coefficients,
            sources,
        )

        y_offset = (Y + pass_count % 2) * sweep.slab_stride
        left = box[0, 2]
        width = box[1, 2] - box[0, 2]
        finished_top = top - pass_count * row_lag
        for plane in range(box[0, 0], box[1, 0]):
            for row in range(
                max(box[0, 1], finished_top), min(box[1, 1], finished_top + chunk_height)
            ):
                offset = origin + _compute_offset((plane, row, left), sweep.strides)
                cell = (plane * sweep.shape[1] + row) * sweep.shape[2] + left
                if changed.size:
                    # Coupled layers share one plane of change flags.
                    change_flags = changed[min(plane, len(changed) - 1), row // BLOCK_SHAPE[1]]
                    rows.mark_changes(tile, offset, sources[X], cell, width, change_flags, left)
                if state.size:
                    rows.copy_row(state, cell, tile, X * sweep.slab_stride + offset, width)
                if output.size:
                    rows.copy_row(output, cell, tile, y_offset + offset, width)
                if convergence_stats.size:
                    rows.accumulate_convergence_stats(
                        tile,
                        offset,
                        sweep.slab_stride,
                        y_offset,
                        width,
                        convergence_stats[task_index],
                    )


@inner_kernel
def _run_passes(
    tile: FloatArray,
    origin: int,
    sweep: TileSweep,
    box: IntArray,
    loaded_region: tuple[Offset, Offset],
    top: int,
    chunk_shape: tuple[int, int],
    pass_count: int,
    weights: FloatArray,
    pass_coefficients: FloatArray,
    sources: tuple[FloatArray, ...],
) -> None:
    """Run all passes, chunk by chunk, on the rows that trail the rows just loaded at `top`."""
    (low, high), (chunk_height, chunk_width) = loaded_region, chunk_shape
    for batch_start in range(-1, pass_count, _PASS_BATCH_SIZE):
        batch_stop = min(batch_start + _PASS_BATCH_SIZE, pass_count)
        for chunk_left in range(
            low[2], high[2] + (batch_stop - batch_start - 1) * sweep.column_lag, chunk_width
        ):
            for pass_index in range(batch_start, batch_stop):
                corner = (
                    top - (pass_index + 1) * sweep.read_radius[1],
                    chunk_left - (pass_index - batch_start) * sweep.column_lag,
                )
                first, end = _get_required_region(sweep, box, pass_index, pass_count, low, high)
                first, end = _intersect_region(first, end, corner, chunk_shape)
                if first[1] >= end[1] or first[2] >= end[2]:
                    continue
                # Each pass prefetches one row of the next chunk.
                if 0 <= pass_index < min(chunk_height, high[1] - top - chunk_height):
                    next_row = low[0] * sweep.shape[1] + top + chunk_height + pass_index
                    cell = next_row * sweep.shape[2]
                    for grid in sources[X], sources[DRIVE]:
                        rows.prefetch_row(grid, grid.size, cell + first[2], end[2] - first[2])
                # A pass writes full row groups and vectors, so it must overrun only unused cells.
                extra_rows = 0 if first[1] == corner[0] else (first[1] - end[1]) % ROW_GROUP
                start_row = first[1] - extra_rows
                left = first[2] - (first[2] - low[2]) % VECTOR_WIDTH
                start = origin + _compute_offset((first[0], start_row, left), sweep.strides)
                region_shape = end[0] - first[0], end[1] - start_row, end[2] - left
                # A step has 1, 2 or 4 stages, so the bitwise AND computes the remainder.
                addresses = (
                    weights.ctypes.data,
                    pass_coefficients[pass_index & len(pass_coefficients) - 1].ctypes.data,
                    sweep.table_address,
                )
                call_address(
                    sweep.address, (tile.ctypes.data, start, *region_shape, pass_index, *addresses)
                )
                if pass_index + 1 < pass_count and _touches_edge(sweep, first, end):
                    y_offset = (Y + (pass_index + 1) % 2) * sweep.slab_stride
                    _fill_ghost_cells(tile, y_offset + origin, sweep, first, end)
                    if sweep.shares_state:
                        x_offset = y_offset + (SHARED_X - Y) * sweep.slab_stride
                        _fill_ghost_cells(tile, x_offset + origin, sweep, first, end)


@inner_kernel
def _compute_offset(cell: Offset, strides: Offset) -> int:
    return cell[0] * strides[0] + cell[1] * strides[1] + cell[2]


@inner_kernel
def _intersect_region(
    first: Offset, end: Offset, corner: tuple[int, int], size: tuple[int, int]
) -> tuple[Offset, Offset]:
    (top, left), bottom, right = corner, corner[0] + size[0], corner[1] + size[1]
    return (
        (first[0], max(first[1], top), max(first[2], left)),
        (end[0], min(end[1], bottom), min(end[2], right)),
    )


@inner_kernel
def _touches_edge(sweep: TileSweep, first: Offset, end: Offset) -> bool:
    """Return whether a pass reads any ghost cell next to the region from `first` to `end`."""
    touches_edge = False
    for axis in range(3):
        touches_edge |= (sweep.propagation_radius[axis] > 0) & (
            (first[axis] <= 0) | (end[axis] >= sweep.shape[axis])
        )
    return touches_edge


@inner_kernel
def _choose_chunk_shape(
    sweep: TileSweep,
    low: Offset,
    high: Offset,
    pass_count: int,
    cell_bytes: int,
    stage_count: int,
) -> tuple[int, int]:
    """Return the height and width of the chunks in which to process the region `low` to `high`."""
    planes, height, width = high[0] - low[0], high[1] - low[1], high[2] - low[2]
    is_periodic = sweep.boundary == PERIODIC  # Each end of an axis then depends on the other.
    full_width = width + _PASS_BATCH_SIZE * sweep.column_lag
    is_small = planes * height * width < _MAX_CACHED_CELLS
    if is_small or (is_periodic and low[1] <= 0 and high[1] >= sweep.shape[1]):
        return height + pass_count * sweep.read_radius[1], full_width
    if (is_periodic and low[2] <= 0 and high[2] >= sweep.shape[2]) or planes > 2:
        return (_CHUNK_CELLS // (planes * width * ROW_GROUP) + 1) * ROW_GROUP, full_width
    chunk_height = ROW_GROUP * (2 if stage_count * planes == 1 else 1)
    return chunk_height, _CHUNK_WIDTH_BYTES // planes // cell_bytes


@inner_kernel
def _get_loaded_region(sweep: TileSweep, box: IntArray, pass_count: int) -> tuple[Offset, Offset]:
    """Return the region that `box` depends on. With a periodic boundary it can exceed the grid."""

    def get_axis_range(axis: int) -> tuple[int, int]:
        start, stop, length = box[0, axis], box[1, axis], sweep.shape[axis]
        halo = (
            (pass_count - 1) * sweep.propagation_radius[axis] + sweep.read_radius[axis]
            if pass_count
            else 0
        )
        if sweep.boundary == PERIODIC and stop - start < length:
            return start - halo, stop + halo
        return max(start - halo, 0), min(stop + halo, length)

    z, y, x = get_axis_range(0), get_axis_range(1), get_axis_range(2)
    return (z[0], y[0], x[0]), (z[1], y[1], x[1])


@inner_kernel
def _get_required_region(
    sweep: TileSweep, box: IntArray, pass_index: int, pass_count: int, low: Offset, high: Offset
) -> tuple[Offset, Offset]:
    """Return the part of the region `low` to `high` that can affect `box` after `pass_index`."""

    def get_axis_range(axis: int) -> tuple[int, int]:
        halo = (pass_count - 1 - pass_index) * sweep.propagation_radius[axis]
        return max(box[0, axis] - halo, low[axis]), min(box[1, axis] + halo, high[axis])

    z, y, x = get_axis_range(0), get_axis_range(1), get_axis_range(2)
    return (z[0], y[0], x[0]), (z[1], y[1], x[1])


@inner_kernel
def _load_region(
    tile: FloatArray, origin: int, sweep: TileSweep, source: FloatArray, first: Offset, end: Offset
) -> None:
    def wrap_index(index: int, length: int) -> int:
        return index if 0 <= index < length else index % length

    depth, height, width = sweep.shape
    depth += max(sweep.extra_input_planes, 0)
    for plane in range(first[0], end[0]):
        for row in range(first[1], end[1]):
            offset = origin + _compute_offset((plane, row, 0), sweep.strides)
            if source.size == 1:
                rows.fill_row(tile, offset + first[2], source[0], end[2] - first[2])
                continue
            row_start = (wrap_index(plane, depth) * height + wrap_index(row, height)) * width
            column = first[2]
            while column < end[2]:
                wrapped = wrap_index(column, width)
                count = min(end[2] - column, width - wrapped)
                rows.copy_row(tile, offset + column, source, row_start + wrapped, count)
                column += count


@inner_kernel
def _fill_ghost_cells(
    tile: FloatArray, origin: int, sweep: TileSweep, first: Offset, end: Offset
) -> None:
    """Apply the boundary condition where the region from `first` to `end` touches the grid's edge.

    Each axis also copies the ghost cells of the previous axes, which fills the corners.
    """
    strides, is_fixed = sweep.strides, sweep.boundary == FIXED

    def fill_axis(
        axis: int, outer_axis: int, lines: tuple[int, int], inner_axis: int, cells: tuple[int, int]
    ) -> tuple[int, int]:
        start, stop, length = first[axis], end[axis], sweep.shape[axis]
        if start >= stop or (sweep.boundary == PERIODIC and (start != 0 or stop != length)):
            return start, stop
        leading_ghosts = sweep.read_radius[axis] if start == 0 else 0
        trailing_ghosts = sweep.read_radius[axis] if stop == length else 0
        for index in range(-leading_ghosts, trailing_ghosts):
            ghost = index if index < 0 else length + index
            source_index = (
                ghost % length if sweep.boundary == PERIODIC else 0 if index < 0 else length - 1
            )
            for line in range(lines[0], lines[1]):
                offset = origin + ghost * strides[axis] + line * strides[outer_axis]
                offset += cells[0] * strides[inner_axis]
                stride_and_count = strides[inner_axis], cells[1] - cells[0]
                rows.set_ghost_cells(
                    tile,
                    offset,
                    (source_index - ghost) * strides[axis],
                    *stride_and_count,
                    is_fixed,
                    sweep.boundary_value,
                )
        return start - leading_ghosts, stop + trailing_ghosts

    planes = first[0], end[0]
    columns = fill_axis(2, 0, planes, 1, (first[1], end[1]))
    lines = fill_axis(1, 0, planes, 2, columns)
    fill_axis(0, 1, lines, 2, columns)
