"""An untiled grid for runs with few active cells, in which inactive cells cost nothing."""

import math

import numpy as np

from cenn.kernels.cells import sparse
from cenn.kernels.cells.equations import FIXED, PERIODIC, STAGE, TOTAL, U, X, Y
from cenn.kernels.cells.sparse import GROUP_HEIGHT, GROUP_WIDTH
from cenn.kernels.cells.unrolling import get_tiered_kernel
from cenn.kernels.runtime.buffers import allocate_aligned, ceil_divide
from cenn.simulation.grids.base import Fields, Routine
from cenn.simulation.model import Model
from cenn.typing import FloatArray, Shape

_MAX_CELLS = 2**24  # Each cell stores eight floats.


class SparseCells:
    """A copy of a `Grid`'s `fields`, stepped group by group. `output` is y for `fields[X]`."""

    def __init__(self, model: Model, routine: Routine, fields: Fields, output: FloatArray) -> None:
        (height, width), dtype, stencil = output.shape, output.dtype, routine.stencil
        self.coefficients, (boundary_type, boundary_value) = routine.coefficients, model.boundary
        group_rows = ceil_divide(height, GROUP_HEIGHT)
        group_columns = ceil_divide(width, GROUP_WIDTH)
        # Strides are odd multiples of the cache line, so rows and slabs do not evict each other.
        shape = (
            Y + len(routine.coefficients),
            (group_rows + 2) * GROUP_HEIGHT | 1,
            (group_columns + 2 | 1) * GROUP_WIDTH,
        )
        slabs = allocate_aligned(shape, dtype)  # The slabs of unused fields are never accessed.
        slabs[[*routine.loaded_fields, STAGE, TOTAL]] = 0
        self._cells = slabs[
            :, GROUP_HEIGHT : GROUP_HEIGHT + height, GROUP_WIDTH : GROUP_WIDTH + width
        ]
        for field in routine.loaded_fields:
            self._cells[field] = fields[field]
        self._cells[STAGE] = fields[X]
        margins = (
            (GROUP_HEIGHT, shape[1] - GROUP_HEIGHT - height),
            (GROUP_WIDTH, shape[2] - GROUP_WIDTH - width),
        )

        def add_ghost_cells(cells: FloatArray) -> FloatArray:
            if boundary_type == FIXED:
                return np.pad(cells, margins, constant_values=boundary_value)
            return np.pad(cells, margins, mode="edge")

        slabs[Y:] = add_ghost_cells(output)
        if U in routine.loaded_fields:
            slabs[U] = add_ghost_cells(self._cells[U])

        self._group_count, self._step_index = group_rows * group_columns, 0
        self._counters = np.array([self._group_count, 0])  # active groups, and group steps taken
        group_lists = np.empty((3, self._group_count), np.int64)
        group_lists[0] = (np.arange(group_rows)[:, None] << 32 | np.arange(group_columns)).ravel()
        job = np.zeros(sparse.JOB_SIZE, np.int64)
        job[:4] = height, width, shape[2], shape[1] * shape[2]
        strides = 0, shape[2], 1
        self._kernel = get_tiered_kernel(
            sparse.compile_stage, stencil.pattern, strides, stencil.propagation_radius, dtype
        )
        self._kernel_arguments = (
            slabs.ravel(),
            GROUP_HEIGHT * shape[2] + GROUP_WIDTH,
            job,
            (0, 0) if boundary_type == FIXED else stencil.propagation_radius[1:],
            stencil.weights.astype(dtype),
            np.array(routine.coefficients, dtype),
            group_lists,
            np.pad(np.zeros((group_rows, group_columns), np.int64), 1, constant_values=2**62),
            self._counters,
        )

    @staticmethod
    def is_supported(model: Model, shape: Shape, stage_count: int) -> bool:
        """Return whether the kernel handles `model` on `shape`, with `stage_count` stages."""
        pattern, _, read_radius, _, _ = model.feedback
        return (
            stage_count > 1
            and len(shape) == 2
            and not (pattern.mapped_indices or pattern.shares_state)
            and model.boundary[0] != PERIODIC
            and max(read_radius) <= GROUP_HEIGHT
            and math.prod(shape) <= _MAX_CELLS
        )

    @property
    def state(self) -> FloatArray:
        return self._cells[X]

    @property
    def active_fraction(self) -> float:
        return int(self._counters[0]) / self._group_count

    def advance(self, step_count: int) -> float:
        """Take `step_count` steps, and return the cost in full-grid steps."""
        self._counters[1], first_step = 0, self._step_index
        self._step_index += step_count
        step_range = first_step, self._step_index
        cell_count = int(self._counters[0]) * GROUP_HEIGHT * GROUP_WIDTH
        addresses = self._kernel.select_addresses(cell_count * step_count * len(self.coefficients))
        sparse.take_steps(self._group_count, *addresses, *self._kernel_arguments, step_range)
        return int(self._counters[1]) / self._group_count
