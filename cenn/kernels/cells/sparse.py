"""Runge-Kutta steps that update only the groups of cells that can change.

The entire grid is stored in slabs, with one slab of outputs per stage. If a group's state and its
neighbouring outputs at every stage equal those of the previous step, the step has the same result.
Such a group is inactive until one of those outputs changes. It then first recomputes the stages of
the current step that it skipped.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numba import types

from cenn.kernels.cells.equations import Offset, StencilPattern, X, Y, take_runge_kutta_stage
from cenn.kernels.cells.passes import ALIGNMENT, CellBlock, SlabLayout, Weights
from cenn.kernels.cells.term_tables import bind_layer, iter_sections
from cenn.kernels.runtime import simd
from cenn.kernels.runtime.jit import compile_c_function, inner_kernel, kernel
from cenn.kernels.runtime.simd import Pointer, Value
from cenn.kernels.runtime.threads import bind_worker_pool
from cenn.kernels.runtime.work_queue import dispatch_tasks
from cenn.typing import BoolArray, DType, FloatArray, IntArray

# A group has 64 cells, so that a mask of its cells fits in one 64-bit word.
GROUP_HEIGHT, GROUP_WIDTH = 4, ALIGNMENT
_DIRECTIONS = tuple(
    (row_step, column_step) for row_step in (-1, 0, 1) for column_step in (-1, 0, 1)
)
_CENTRE_BIT = _DIRECTIONS.index((0, 0))
# A group's change flags have one bit for each adjacent group that it affects, and then this bit.
_STATE_CHANGED = 1 << len(_DIRECTIONS)
_MIN_GROUPS_PER_TASK = 128

# Indices into the `job` array, after the grid's four sizes. The first six entries are addresses.
_GROUPS, _CHANGE_FLAGS, _SLABS, _WEIGHTS, _COEFFICIENTS, _TABLE = range(4, 10)
_FIRST_GROUP, _GROUP_COUNT, _TASK_COUNT, _STAGE, _NEXT_STAGE = range(10, 15)
JOB_SIZE = 15


@dataclass
class _CellGroup(CellBlock):
    """A `CellBlock` that records which cells change, and preserves cells outside the grid."""

    in_bounds: Value
    change_masks: dict[int, Value]

    def write(self, field: int, value: Value) -> None:
        if field in (X, Y):
            old_value = self.load(self.y_offsets[1] if field == Y else 0)
            value = simd.where(self.in_bounds, value, old_value)
            self.change_masks[field] = (value != old_value).pack_mask()
        super().write(field, value)


@cache
def compile_stage(
    pattern: StencilPattern, is_skeleton: bool, propagation_radius: Offset, dtype: DType
) -> int:
    """Compile a task that runs one stage on a range of groups, and return its address.

    The task also writes the change flags of those groups. If `is_skeleton`, it reads the terms
    from a table.
    """
    rows, columns = np.indices((GROUP_HEIGHT, GROUP_WIDTH))

    def make_dependency_mask(row_step: int, column_step: int) -> int:
        """Return a bit mask of the cells that the group at (`row_step`, `column_step`) reads."""
        is_read = _is_near_edge(rows, row_step, propagation_radius[1])
        is_read &= _is_near_edge(columns, column_step, propagation_radius[2])
        return int(np.packbits(is_read, bitorder="little").view("<i8")[0])

    masks = [make_dependency_mask(*direction) for direction in _DIRECTIONS]

    @simd.traced
    def emit_stage(task_index: Value, job: Pointer) -> None:
        groups, change_flags, table = (
            Pointer.from_address(job[slot], "i8") for slot in (_GROUPS, _CHANGE_FLAGS, _TABLE)
        )
        slabs, weights, coefficients = (
            Pointer.from_address(job[slot], dtype) for slot in (_SLABS, _WEIGHTS, _COEFFICIENTS)
        )
        stencil = pattern
        group_weights: Weights = weights
        if is_skeleton:
            stencil, group_weights = bind_layer(pattern, iter_sections(table), weights, rows.size)
        height, width, row_stride, slab_stride = (job[slot] for slot in range(4))
        # These strides are known only at run time. `CellBlock` accepts them as `Value`s.
        layout = SlabLayout((0, row_stride, 1), 0, slab_stride)  # type: ignore[arg-type]
        y_offsets = [(Y + job[slot]) * slab_stride for slot in (_STAGE, _NEXT_STAGE)]
        first, last = (
            job[_FIRST_GROUP] + (task_index + end) * job[_GROUP_COUNT] // job[_TASK_COUNT]
            for end in (0, 1)
        )
        for ends_step in False, True:
            for index in simd.for_range(
                first, simd.where((job[_NEXT_STAGE] == 0) == ends_step, last, 0)
            ):
                top = (groups[index] >> 32) * GROUP_HEIGHT
                left = (groups[index] & 0xFFFFFFFF) * GROUP_WIDTH
                in_bounds = _make_bounds_mask((rows, height - top), (columns, width - left))
                origin = slabs + top * row_stride + left
                parameters = (group_weights, coefficients, ends_step)
                group = _CellGroup(
                    origin, stencil, layout, rows.shape, y_offsets, *parameters, in_bounds, {}
                )
                take_runge_kutta_stage(group, stencil)
                flags = (
                    (group.change_masks[X] != 0).astype("i8") * _STATE_CHANGED
                    if ends_step
                    else index * 0
                )
                for bit, mask in enumerate(masks):
                    flags |= (group.change_masks[Y] & mask != 0).astype("i8") << bit
                change_flags[index] = flags

    def run_stage(task_index: int, worker_index: int, job: types.CPointer) -> None:
        emit_stage(task_index, job)

    return compile_c_function(run_stage, types.int64, types.int64, types.CPointer(types.int64))


def _is_near_edge(coordinates: IntArray, direction: int, distance: int) -> BoolArray:
    return {
        -1: coordinates < distance,
        0: coordinates >= 0,
        1: coordinates > coordinates.max() - distance,
    }[direction]


def _make_bounds_mask(*limits: tuple[IntArray, Value]) -> Value:
    first, second = (
        simd.make_constant_vector(coordinates.ravel().tolist(), "i4") < limit
        for coordinates, limit in limits
    )
    return first & second


@bind_worker_pool
@kernel(_nrt=False)
def take_steps(queue: IntArray, worker_count: int, _: int, __: int, arguments: tuple) -> None:
    """Run the steps in `step_range` on the active groups. `arguments` is unpacked below.

    `group_lists[0]` holds the active groups, each as `row << 32 | column`. `job` starts with the
    grid's height, width, row stride and slab stride. `margins` are the numbers of ghost rows and
    columns that replicate the grid's edge. `last_active_step` has an entry for each group, and a
    border that is never activated. `counters` holds the number of active groups, and its sum over
    the steps.
    """
    address, table_address, slabs, origin, job, margins, weights, coefficients = arguments[:8]
    group_lists, last_active_step, counters, step_range = arguments[8:]
    job[_TABLE] = table_address
    groups, change_flags, next_groups = group_lists[0], group_lists[1], group_lists[2]
    stage_count, active_count = len(coefficients), counters[0]
    job[_GROUPS], job[_CHANGE_FLAGS] = groups.ctypes.data, change_flags.ctypes.data
    job[_SLABS], job[_WEIGHTS] = slabs[origin:].ctypes.data, weights.ctypes.data
    for step in range(*step_range):
        done_count = 0  # The number of groups that have completed all earlier stages.
        for stage in range(stage_count):
            for pending_stage in range(0 if done_count < active_count else stage, stage + 1):
                first = done_count if pending_stage < stage else 0
                task_count = min(worker_count, (active_count - first) // _MIN_GROUPS_PER_TASK + 1)
                job[_FIRST_GROUP] = first
                job[_GROUP_COUNT] = active_count - first
                job[_TASK_COUNT] = task_count
                job[_STAGE], job[_NEXT_STAGE] = pending_stage, (pending_stage + 1) % stage_count
                job[_COEFFICIENTS] = coefficients[pending_stage].ctypes.data
                dispatch_tasks(
                    queue, task_count, task_count, task_count, address, np.int64(job.ctypes.data)
                )
            done_count = active_count
            for group in groups[: active_count if margins != (0, 0) else 0]:
                _fill_ghost_cells(
                    slabs, origin + (Y + job[_NEXT_STAGE]) * job[3], job, margins, group
                )
            if stage + 1 < stage_count:
                active_count = _activate_groups(
                    groups, change_flags, done_count, groups, active_count, last_active_step, step
                )
        counters[1] += active_count
        counters[0] = active_count = _activate_groups(
            groups, change_flags, done_count, next_groups, 0, last_active_step, step + 1
        )
        for index in range(active_count):
            groups[index] = next_groups[index]


@inner_kernel
def _activate_groups(
    groups: IntArray,
    change_flags: IntArray,
    checked_count: int,
    active_groups: IntArray,
    active_count: int,
    last_active_step: IntArray,
    step: int,
) -> int:
    """Append the groups that `groups[:checked_count]` affect to `active_groups`.

    Return the new value of `active_count`.
    """
    for index in range(checked_count):
        flags = change_flags[index] | (change_flags[index] >= _STATE_CHANGED) << _CENTRE_BIT
        for bit in range(len(_DIRECTIONS) if flags else 0):
            row, column = (groups[index] >> 32) + bit // 3, (groups[index] & 0xFFFFFFFF) + bit % 3
            if flags >> bit & 1 and last_active_step[row, column] < step:
                last_active_step[row, column] = step
                active_groups[active_count] = (row - 1 << 32) + column - 1
                active_count += 1
    return active_count


@inner_kernel
def _fill_ghost_cells(
    slabs: FloatArray, origin: int, job: IntArray, margins: tuple[int, int], group: int
) -> None:
    """Set each ghost cell next to `group` to the value of the nearest cell in the grid."""
    height, width, row_stride = job[0], job[1], job[2]
    rows = _extend_with_ghosts((group >> 32) * GROUP_HEIGHT, GROUP_HEIGHT, height, margins[0])
    columns = _extend_with_ghosts(
        (group & 0xFFFFFFFF) * GROUP_WIDTH, GROUP_WIDTH, width, margins[1]
    )
    if min(rows[0], columns[0]) < 0 or rows[1] > height or columns[1] > width:
        for row in range(*rows):
            for column in range(*columns):
                source = min(max(row, 0), height - 1) * row_stride + min(max(column, 0), width - 1)
                slabs[origin + row * row_stride + column] = slabs[origin + source]


@inner_kernel
def _extend_with_ghosts(start: int, size: int, length: int, margin: int) -> tuple[int, int]:
    return start or -margin, start + size if start + size < length else length + margin
