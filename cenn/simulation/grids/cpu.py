"""A grid in host memory, which the worker pool sweeps tile by tile."""

import math
from functools import lru_cache
from typing import NamedTuple, Self, cast

import numpy as np

from cenn.errors import CennError
from cenn.kernels.cells.activity import BAND_HEIGHT, BLOCK_SHAPE, find_active_boxes
from cenn.kernels.cells.equations import (
    PERIODIC,
    Equation,
    Offset,
    StencilPattern,
    take_runge_kutta_stage,
)
from cenn.kernels.cells.passes import SLAB_COUNT, SlabLayout, compile_pass
from cenn.kernels.cells.rows import find_max_magnitude
from cenn.kernels.cells.term_tables import FIRST_MAP_SLAB
from cenn.kernels.cells.tiles import VECTOR_WIDTH, TileSweep, sweep_tiles
from cenn.kernels.cells.unrolling import TieredKernel, get_tiered_kernel
from cenn.kernels.runtime.buffers import ceil_divide, get_scratch_buffer, round_up
from cenn.kernels.runtime.threads import get_worker_count
from cenn.simulation.grids.base import Fields, FloatDType, Grid, Inputs, Routine
from cenn.simulation.grids.sparse import SparseCells
from cenn.simulation.grids.tiling import (
    MIN_CELLS_PER_WORKER,
    Box,
    Dimensions,
    choose_passes_per_round,
    compute_tile_capacity,
    partition_region,
)
from cenn.simulation.integrators import PassCoefficients, Stepper
from cenn.simulation.model import Model
from cenn.simulation.stencils import compute_halo
from cenn.typing import Array, FloatArray, IntArray, Shape, Window

_EMPTY_CHANGE_MASK = np.empty((0, 0, 0), np.uint8)
_EMPTY_STATS = np.empty((0, 3), np.int64)
_NO_ROUND = (None,)
_MAX_SPARSE_FRACTION = 0.35  # of active cells; below it, `SparseCells` is faster than tiles
_SPARSE_STEPS_PER_ROUND = 16

# A grid's dimensions, 3-D shape, region to compute, boundary, number of input planes in excess of
# its state planes, and dtype.
type _Geometry = tuple[Dimensions, Offset, Box, tuple[int, float], int, FloatDType]


class _SweepPlan(NamedTuple):
    kernel: TieredKernel[Equation, SlabLayout, FloatDType]
    # A `TileSweep` without its addresses. Numba dispatches on a plain tuple in half the time.
    sweep: tuple[object, ...]
    scratch_size: int
    max_box_width: int  # in blocks; 0 if a tile cannot hold an active box with its halo
    propagation_radius: Offset  # how far a change can propagate in one round
    box_overhead: Offset  # the cost of a box in excess of its own cells, in cells on each axis
    boxes: IntArray


class CpuGrid(Grid):
    """A `Grid` of NumPy arrays.

    Args:
        core: The window to compute results for, if the rest of the arrays is a halo.
        layer_count: If not 0, the first axis indexes coupled layers, and every box spans it.
    """

    skips_inactive_cells = True

    def __init__(
        self, model: Model, inputs: Inputs, core: Window = (), layer_count: int = 0
    ) -> None:
        super().__init__(model, inputs)
        input_planes = self.shape[0]
        self.shape = (layer_count, *self.shape[1:]) if layer_count else self.shape
        self._layer_count, self._shape_3d = layer_count, _pad_to_3d(self.shape, 1)
        region: Box = (0, 0, 0), self._shape_3d
        if core:
            starts, stops, _ = zip(*map(slice.indices, core, self.shape, strict=False), strict=True)
            region = _pad_to_3d(starts, 0), _pad_to_3d(stops, 1)
        dimensions = (2, max(layer_count, input_planes)) if layer_count else (len(self.shape), 1)
        extra_planes = input_planes - self.shape[0]
        self._geometry: _Geometry = (
            dimensions,
            self._shape_3d,
            region,
            model.boundary,
            extra_planes,
            self.dtype,
        )
        self._cast_maps_by_id: dict[int, FloatArray] = {}
        self._last_round: tuple[object, ...] = _NO_ROUND
        self._change_mask: IntArray = _EMPTY_CHANGE_MASK
        self._has_wavefront, self._active_fraction = False, 1.0
        self._sparse: SparseCells | None = None
        self._can_skip = (
            self.skips_inactive_cells and math.prod(self.shape) >= 2 * MIN_CELLS_PER_WORKER
        )

    def advance(self, stepper: Stepper, step_count: int, will_read: bool = False) -> float:
        sparse = self._sparse
        if sparse and (
            sparse.coefficients != stepper.coefficients
            or sparse.active_fraction > 1.5 * _MAX_SPARSE_FRACTION
        ):
            cast("Array", self.state)[...] = sparse.state
            self._sparse, self._last_round, self._active_fraction = None, _NO_ROUND, 1.0
        elif (
            self._active_fraction < _MAX_SPARSE_FRACTION
            and not (sparse or will_read)
            and self._supports_sparse_steps(stepper)
        ):
            routine = self._make_routine(take_runge_kutta_stage, stepper.coefficients)
            self._sparse = SparseCells(self.model, routine, self._get_fields(), self.read()[1])
        if not self._sparse:
            return super().advance(stepper, step_count, will_read)
        self._output = None
        return self._sparse.advance(step_count)

    def fork(self) -> Self:
        grid = super().fork()
        grid._sparse, grid._last_round, grid._active_fraction = None, _NO_ROUND, 1.0
        return grid

    def _supports_sparse_steps(self, stepper: Stepper) -> bool:
        return not self._layer_count and SparseCells.is_supported(
            self.model, self.shape, stepper.stage_count
        )

    def _get_fields(self) -> Fields:
        if self._sparse:  # Every reader of the state calls this method first.
            cast("Array", self.state)[...] = self._sparse.state
        return super()._get_fields()

    def get_steps_per_round(self, stepper: Stepper) -> int:
        if self._sparse:
            return _SPARSE_STEPS_PER_ROUND
        has_wavefront = self._has_wavefront or (stepper.dt >= 1 and self.skips_inactive_cells)
        pattern, _, read_radius, propagation_radius, _ = self.model.feedback
        pass_count = choose_passes_per_round(
            *self._geometry[:2],
            read_radius,
            len(pattern.mapped_indices),
            max(propagation_radius),
            has_wavefront,
        )
        return max(1, pass_count // stepper.stage_count)

    def _allocate_field(self) -> FloatArray:
        return np.empty(self.shape, self.dtype)

    def _run_sweep(
        self,
        routine: Routine,
        pass_count: int,
        fields: Fields,
        state: Array,
        output: Array | None = None,
    ) -> None:
        plan, self._last_round = self._get_plan(routine, pass_count), _NO_ROUND
        self._sweep_boxes(routine, plan, plan.boxes, pass_count, fields, state, output)

    def _collect_stats(self, routine: Routine, fields: Fields) -> IntArray:
        plan = self._get_plan(routine, 1)
        stats = np.zeros((len(plan.boxes), 3), np.int64)
        self._sweep_boxes(routine, plan, plan.boxes, 1, fields, stats=stats)
        return stats

    def _run_round(self, routine: Routine, pass_count: int, fields: Fields, state: Array) -> float:
        plan = self._get_plan(routine, pass_count)
        boxes, fraction, change_mask = plan.boxes, 1.0, _EMPTY_CHANGE_MASK
        if self._can_skip and self.state is not self.inputs.x0:
            # Skipped cells retain their values from two rounds ago, so `state` must be that buffer.
            last_source, *last_parameters = self._last_round
            if last_source is state and last_parameters == [routine.coefficients, pass_count]:
                boxes, fraction = self._select_active_boxes(plan)
            self._last_round = self.state, routine.coefficients, pass_count
            plane_count, *block_counts = _count_blocks(self._shape_3d)
            mask_shape = 1 if self._layer_count else plane_count, *block_counts
            self._change_mask = change_mask = np.zeros(mask_shape, np.uint8)
        self._sweep_boxes(routine, plan, boxes, pass_count, fields, state, change_mask=change_mask)
        return fraction

    def _select_active_boxes(self, plan: _SweepPlan) -> tuple[IntArray, float]:
        """Return the boxes that the last round's changes can affect, and their cell fraction."""
        change_mask, is_periodic = self._change_mask, self.model.boundary[0] == PERIODIC
        active_fraction = int(np.count_nonzero(change_mask)) / change_mask.size
        self._active_fraction = active_fraction
        if active_fraction > 0.8 or not plan.max_box_width:
            return plan.boxes, 1.0
        self._has_wavefront |= active_fraction <= 0.25
        # A periodic axis may wrap at a partial block, so its halo needs one more block.
        halo = tuple(
            count + (is_periodic and count > 0) for count in _count_blocks(plan.propagation_radius)
        )
        plane_count, row_count, column_count = change_mask.shape
        active_columns = np.empty(2 * (column_count + halo[2]), np.uint8)
        max_box_count = plane_count * ceil_divide(row_count, BAND_HEIGHT) * column_count
        boxes = np.empty((max_box_count, 2, 3), np.int64)
        box_count, cell_count, cost = find_active_boxes(
            change_mask,
            halo,
            is_periodic,
            self._shape_3d,
            plan.max_box_width,
            plan.box_overhead,
            active_columns,
            boxes,
        )
        if self._layer_count:
            boxes[:box_count, 1, 0] = self._layer_count
        total_cells = plane_count * self._shape_3d[1] * self._shape_3d[2]
        if cost < total_cells:
            return boxes[:box_count], cell_count / total_cells
        return plan.boxes, 1.0

    def _get_plan(self, routine: Routine, pass_count: int) -> _SweepPlan:
        operation, stencil, _, loaded_fields = routine
        pattern, _, read_radius, propagation_radius, _ = stencil
        return _make_plan(
            operation,
            pattern,
            read_radius,
            propagation_radius,
            loaded_fields,
            pass_count,
            self._geometry,
            get_worker_count(),
        )

    def _sweep_boxes(
        self,
        routine: Routine,
        plan: _SweepPlan,
        boxes: IntArray,
        pass_count: int,
        fields: Fields,
        state: Array | None = None,
        output: Array | None = None,
        change_mask: IntArray = _EMPTY_CHANGE_MASK,
        stats: IntArray = _EMPTY_STATS,
    ) -> None:
        dtype, maps = self.dtype, routine.stencil.maps
        x, drive, u, free, flat_state, flat_output = [
            field.ravel() if type(field) is np.ndarray else _make_uniform_field(field, dtype)  # type: ignore[arg-type]
            for field in (*fields, state, output)
        ]
        addresses = plan.kernel.select_addresses(math.prod(self.shape) * pass_count)
        sweep_tiles(
            len(boxes),
            addresses + plan.sweep,
            boxes,
            pass_count,
            routine.stencil.weights.astype(dtype),
            _make_coefficient_table(routine.coefficients, dtype),
            (x, drive, u, free),
            _make_coefficient_table((), dtype) if maps is None else self._cast_maps(maps),
            flat_state,
            flat_output,
            change_mask,
            stats,
            _get_tile_buffers(len(boxes), plan.scratch_size, dtype),
        )

    def _cast_maps(self, maps: FloatArray) -> FloatArray:
        """Cast `maps` to this grid's dtype, which differs after `promote_to_float64`."""
        if id(maps) not in self._cast_maps_by_id:
            self._cast_maps_by_id[id(maps)] = maps.astype(self.dtype, copy=False)
        return self._cast_maps_by_id[id(maps)]


@lru_cache(maxsize=1024)
def _make_plan(
    operation: Equation,
    pattern: StencilPattern,
    read_radius: Offset,
    propagation_radius: Offset,
    loaded_fields: tuple[int, ...],
    pass_count: int,
    geometry: _Geometry,
    worker_count: int,
) -> _SweepPlan:
    dimensions, shape, region, boundary, extra_planes, dtype = geometry
    map_count = len(pattern.mapped_indices)
    capacity = compute_tile_capacity(dimensions, shape, read_radius, map_count)
    layout = SlabLayout.from_capacity(capacity, read_radius)
    kernel = get_tiered_kernel(compile_pass, pattern, layout.strides, operation, layout, dtype)
    loaded_mask = sum(1 << field for field in loaded_fields)
    halo = compute_halo(pass_count, read_radius, propagation_radius)
    boxes = partition_region(region, shape, capacity, halo, worker_count)
    radii = read_radius, propagation_radius, round_up(read_radius[2], VECTOR_WIDTH)
    sweep = TileSweep(
        0,
        0,
        *layout,
        shape,
        *radii,
        loaded_mask,
        *boundary,
        extra_planes,
        pattern.shares_state,
    )
    slab_count = FIRST_MAP_SLAB + map_count if map_count or pattern.shares_state else SLAB_COUNT
    depth, height, width = (size - 2 * margin for size, margin in zip(capacity, halo, strict=True))
    holds_band = depth >= 1 and height >= min(BAND_HEIGHT * BLOCK_SHAPE[1], shape[1])
    max_box_width = max(width // BLOCK_SHAPE[2], 0) if holds_band else 0
    # A pass computes half of the halo on average, rounded up to full vectors. Each plane loads
    # its own halo.
    box_overhead = 2 * halo[0], halo[1] + BLOCK_SHAPE[1] // 2, halo[2] + 3 * BLOCK_SHAPE[2]
    return _SweepPlan(
        kernel,
        sweep[2:],
        slab_count * layout.slab_stride,
        max_box_width,
        compute_halo(pass_count, propagation_radius, propagation_radius),
        box_overhead,
        boxes,
    )


@lru_cache(maxsize=64)
def _make_uniform_field(value: float | None, dtype: FloatDType) -> FloatArray:
    return np.array([] if value is None else [value], dtype)


@lru_cache(maxsize=64)
def _make_coefficient_table(coefficients: PassCoefficients, dtype: FloatDType) -> FloatArray:
    return np.array(coefficients, dtype).reshape(-1, 3)


def _get_tile_buffers(box_count: int, size: int, dtype: FloatDType) -> FloatArray:
    """Return one row of `size` elements, a multiple of the cache line, per worker with a box."""
    worker_count = max(min(get_worker_count(), box_count), 1)
    scratch_buffer, stride = get_scratch_buffer(size, dtype, worker_count)
    return scratch_buffer[: worker_count * stride].reshape(worker_count, stride)


def _pad_to_3d(values: tuple[int, ...], fill_value: int) -> Offset:
    z, y, x = (fill_value, fill_value, *values)[-3:]
    return z, y, x


def _count_blocks(lengths: Offset) -> Shape:
    return tuple(map(ceil_divide, lengths, BLOCK_SHAPE, strict=False))


class Cpu:
    """The `Device` for NumPy arrays."""

    name, make_grid = "the CPU", CpuGrid

    def as_array(self, values: object) -> Array:
        if type(values) is np.ndarray:
            return values
        if isinstance(values, np.ma.MaskedArray):
            raise CennError(
                "Every cell must have a value, but got a masked array. "
                "Pass array.filled(0), and frozen=array.mask to keep the masked cells constant."
            )
        try:
            return np.asarray(values)
        except (ValueError, TypeError) as error:
            raise CennError(
                "Cells must be an array of numbers in host memory, "
                f"but converting a {type(values).__name__} failed: {error}"
            ) from None

    def load_array(self, array: Array, dtype: FloatDType) -> Array:
        # Numba types a read-only array differently, and would compile every kernel again.
        return array if array.dtype == dtype and array.flags.carray else array.astype(dtype, "C")

    def find_max_magnitude(self, array: Array) -> float:
        return find_max_magnitude(array.ravel(), np.empty(1, array.dtype))

    def convert_result(self, array: Array, dtype: FloatDType, like: object) -> Array:
        return array.astype(dtype, copy=False)
