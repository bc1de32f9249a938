"""Many networks that differ only in their values, simulated together on one small grid."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from cenn.kernels.cells import equations
from cenn.kernels.cells.equations import (
    DRIVE,
    FLAGS,
    FREE,
    MOVING,
    ZERO_OFFSET,
    Equation,
    Offset,
    StencilPattern,
    U,
    X,
    Y,
)
from cenn.kernels.cells.sweeps import (
    CONSTANT_DRIVE,
    SLAB_COUNT,
    StepTables,
    SweepLayout,
    compile_time_loop,
)
from cenn.kernels.runtime.buffers import allocate_aligned, ceil_divide
from cenn.kernels.runtime.simd import get_lane_count
from cenn.simulation.integrators import METHODS, PassCoefficients, Stepper
from cenn.simulation.model import Model
from cenn.simulation.stopping import TIME_TOLERANCE
from cenn.templates.template import pad_cells
from cenn.typing import BoolArray, FloatArray, IntArray, Shape

LANE_COUNT = 16  # The networks in a group. This is a multiple of every vector width.
MAX_UNROLLED_CELLS = 8  # With more cells, unrolling gains little and compiles slowly.
_MAX_UNROLLED_VECTORS = 4  # These hide the latency of a stage of very few cells.
# The limits on the steps and on the samples of one kernel call, alone and multiplied by the cells.
# They bound the tables of that call, and the time for which it cannot be interrupted.
_MAX_CHUNK_LENGTH, _MAX_CHUNK_CELLS = 2**14, 2**21
_CHECK_COST = 4  # The time of a convergence check, in steps.


class Sweep:
    """Networks with the sparsity pattern, output function and boundary of `model`.

    Arguments are not validated. Every network gives the bits that `simulate` gives for its steps.
    For coupled layers, the last axis of `cells` is the layer, which per-cell weights do not have.

    Args:
        feedback_weights, control_weights: In the order of `model.feedback.weights` and
            `model.control.weights`, with shape (networks, weights) or (networks, *cells, weights).
        z, x0: Values that broadcast to (networks, *cells).
        u: The input, with shape (*cells) or (networks, *cells). Its dtype is the sweep's.
        free: 1 for each cell that is not frozen, or None if no cell is frozen.
    """

    def __init__(
        self,
        model: Model,
        feedback_weights: FloatArray,
        control_weights: FloatArray,
        z: ArrayLike,
        u: FloatArray,
        x0: ArrayLike,
        free: FloatArray | None = None,
    ) -> None:
        self._model, self._dtype, self._is_masked = model, u.dtype, free is not None
        self._network_count, self._step_count = len(feedback_weights), 0
        self._grid_shape = u.shape[-3:-1] if model.has_layers else u.shape[2 - model.A.ndim :]
        self.shape = self._grid_shape + (model.layer_count,) * model.has_layers
        self._is_unrolled = math.prod(self.shape) <= MAX_UNROLLED_CELLS
        width = get_lane_count(self._dtype)
        vector_count = LANE_COUNT // width
        if self._is_unrolled:
            vector_count = min(_MAX_UNROLLED_VECTORS, ceil_divide(self._network_count, width))
        self._vector_shape = (vector_count, width) if self._network_count > 1 else (1, 1)
        self._lane_count = math.prod(self._vector_shape)
        self._groups = np.arange(ceil_divide(self._network_count, self._lane_count))
        # The last position of each slab is a ghost, which holds the value of a fixed boundary.
        slab_shape = math.prod(self._grid_shape) + 1, max(model.layer_count, model.input_count)
        shape = len(self._groups), SLAB_COUNT, *slab_shape, self._lane_count
        self._fields = allocate_aligned(shape, self._dtype)
        self._fields[:, :, -1] = model.boundary[1]
        self._history = np.empty((len(self._groups), 0), self._dtype)
        self._write_field(U, u, u.shape[-len(self.shape) :])
        self._write_field(DRIVE, z, self.shape)
        if control_weights.size:
            self._weights = self._group_weights(control_weights)
            self._run_once(equations.compute_drive, model.control.pattern, self._groups)
            self._fields[:, DRIVE] = self._fields[:, X]
        self._fields[:, CONSTANT_DRIVE] = self._fields[:, DRIVE]
        self._write_field(X, x0, self.shape)
        if free is not None:
            self._write_field(FREE, free, self.shape)
        self._weights = self._group_weights(feedback_weights)

    @property
    def state(self) -> FloatArray:
        """x, with shape (networks, *cells)."""
        return self._read_field(X)

    @state.setter
    def state(self, values: FloatArray) -> None:
        self._write_field(X, values, self.shape)

    @property
    def output(self) -> FloatArray:
        """y, with shape (networks, *cells)."""
        self._take_steps(Stepper("euler", 1.0), 0, self._groups)
        return self._read_field(Y)

    def advance(self, stepper: Stepper, step_count: int) -> None:
        """Advance every network by `step_count` steps of `stepper`."""
        self._take_steps(stepper, step_count, self._groups)
        self._step_count += step_count

    def advance_to_steady_state(self, stepper: Stepper, max_time: float) -> BoolArray:
        """Run until no output can change, or for `max_time`. Return which networks settled."""
        max_step_count, step_count = math.ceil(max_time / stepper.dt), 0
        is_moving = np.ones((len(self._groups), self._lane_count), bool)
        while (groups := np.flatnonzero(is_moving.any(1))).size and step_count < max_step_count:
            # This interval minimizes the sum of the checks' cost and of the steps after settling.
            interval = max(_CHECK_COST, math.isqrt(2 * _CHECK_COST * step_count))
            interval = min(interval, max_step_count - step_count)
            self._take_steps(stepper, interval, groups)
            step_count += interval
            is_moving[groups] = self._find_moving_networks(stepper, groups)
        return ~is_moving.ravel()[: self._network_count]

    def iter_states(self, stepper: Stepper, times: FloatArray) -> Iterator[FloatArray]:
        """Yield the states at `times`, in chunks of shape (networks, times, *cells).

        `times` must not decrease, within or between calls, and every call must have one `stepper`.
        As in `Run`, each remainder is a shorter step that does not affect the later states.
        """
        layout = self._make_step_layout(stepper)
        chunk_length = min(
            _MAX_CHUNK_LENGTH, ceil_divide(_MAX_CHUNK_CELLS, self._fields[:, X].size)
        )
        start = 0
        while start < len(times):
            chunk_times = times[start : start + chunk_length]
            step_counts = self._count_steps(stepper.dt, chunk_times)
            step_stop = min(self._step_count + chunk_length, step_counts[-1])
            count = int(np.searchsorted(step_counts, step_stop, "right"))
            chunk_times, step_counts = chunk_times[:count], step_counts[:count]
            remainders = chunk_times - self._compute_step_times(stepper.dt, step_counts)
            has_remainder = remainders > TIME_TOLERANCE * chunk_times
            tables = self._make_tables(
                layout, stepper.dt, step_stop, step_counts[has_remainder], remainders[has_remainder]
            )
            step_stops = np.append(step_counts, step_stop) - self._step_count
            coefficients = stepper._replace(dt=1.0).coefficients
            samples = self._run_loop(
                layout, self._groups, coefficients, tables, step_stops, has_remainder
            )
            start, self._step_count = start + count, step_stop
            if count:
                yield self._ungroup_networks(samples, (count, *self.shape))

    def rescale_pairs(self, distance: float) -> FloatArray:
        """Move each odd network towards or away from the one before it, to `distance`.

        Return the previous distance within each pair, in the maximum norm. Any history counts too.
        """
        state = self._fields[:, X, :-1, : self._model.layer_count]
        arrays = [array for array in (state, self._history) if array.size]
        differences = [array[..., 1::2] - array[..., ::2] for array in arrays]
        norms = [np.abs(d).reshape(len(d), -1, d.shape[-1]).max(axis=1) for d in differences]
        distances = np.max(norms, axis=0)
        factors = distance / np.where(distances, distances, np.inf)
        for array, difference in zip(arrays, differences, strict=True):
            scale = np.expand_dims(factors, tuple(range(1, array.ndim - 1)))
            array[..., 1::2] = array[..., ::2] + scale * difference
        return distances.ravel()[: self._network_count // 2]

    def _count_steps(self, dt: float, times: FloatArray) -> IntArray:
        """Return the number of whole steps before each of the non-negative `times`."""
        return (times / dt * (1 + TIME_TOLERANCE)).astype(np.int64)

    def _compute_step_times(self, dt: float, step_counts: IntArray) -> FloatArray:
        """Return the time after each of `step_counts` steps."""
        return step_counts * dt

    def _make_tables(
        self,
        layout: SweepLayout,
        dt: float,
        step_stop: int,
        remainder_steps: IntArray,
        remainders: FloatArray,
    ) -> StepTables:
        """Return the tables of the steps until `step_stop`, and of `remainders`.

        `remainder_steps` holds the number of whole steps before each remainder.
        """
        return self._make_size_table(np.append(dt, remainders))

    def _make_size_table(self, sizes: ArrayLike) -> StepTables:
        unused = np.empty(0, self._dtype)
        return StepTables(np.asarray(sizes, np.float64), unused, np.empty(0, np.int64), unused)

    def _take_steps(self, stepper: Stepper, step_count: int, groups: IntArray) -> None:
        layout, tables = self._make_step_layout(stepper), self._make_size_table([1])
        self._run_loop(layout, groups, stepper.coefficients, tables, np.array([step_count]))

    def _find_moving_networks(self, stepper: Stepper, groups: IntArray) -> BoolArray:
        eps, state = float(np.finfo(self._dtype).eps), self._fields[groups, X]
        tolerances = eps * self._model.tau_range[1] / stepper.dt, 4 * eps, eps
        self._run_once(equations.check_convergence, self._get_pattern(), groups, (tolerances,))
        self._fields[groups, X] = state  # The check overwrites it.
        flags = self._fields[groups, FLAGS, :-1, : self._model.layer_count].astype(np.uint8)
        return np.bitwise_or.reduce(flags, axis=(1, 2)) & MOVING > 0

    def _get_pattern(self) -> StencilPattern:
        return self._model.feedback.pattern._replace(masked=self._is_masked)

    def _make_step_layout(self, stepper: Stepper) -> SweepLayout:
        has_stages = stepper.stage_count > 1
        operation = equations.take_runge_kutta_stage if has_stages else equations.take_euler_step
        stage_offsets = 0, *METHODS[stepper.method].stage_offsets[:-1]
        return self._make_layout(operation, self._get_pattern(), stage_offsets)

    def _make_layout(
        self,
        operation: Equation,
        pattern: StencilPattern,
        stage_offsets: tuple[float, ...] = (0,),
        drive_patterns: Sequence[StencilPattern] = (),
    ) -> SweepLayout:
        layers = tuple(
            layer._replace(output=pattern.output, masked=pattern.masked)
            for layer in pattern.layers or [pattern]
        )
        has_layers = self._model.has_layers
        offsets = _list_neighbour_offsets((*layers, *drive_patterns), has_layers)
        layout = SweepLayout(
            operation,
            stage_offsets,
            layers,
            has_layers,
            self._fields.shape[-2],
            *self._vector_shape,
            offsets,
        )
        if not self._is_unrolled:
            return layout
        neighbours = _make_neighbour_table(
            self._grid_shape, offsets, self._model.boundary_condition
        )
        return layout._replace(unrolled_neighbours=tuple(map(tuple, neighbours.tolist())))

    def _run_once(
        self,
        operation: Equation,
        pattern: StencilPattern,
        groups: IntArray,
        coefficients: PassCoefficients = ((0, 0, 0),),
    ) -> None:
        layout, tables = self._make_layout(operation, pattern), self._make_size_table([1])
        self._run_loop(layout, groups, coefficients, tables, np.array([1]))

    def _run_loop(
        self,
        layout: SweepLayout,
        groups: IntArray,
        coefficients: PassCoefficients,
        tables: StepTables,
        step_stops: IntArray,
        has_remainder: ArrayLike = (),
    ) -> FloatArray:
        """Run `compile_time_loop`, and return its samples as (groups, samples, cells, lanes)."""
        shape = len(self._groups), len(step_stops) - 1, math.prod(self.shape), self._lane_count
        samples = np.empty(shape, self._dtype)
        neighbours = _make_neighbour_table(
            self._grid_shape, layout.offsets, self._model.boundary_condition
        )
        flags = np.append(has_remainder, False).astype(np.uint8)
        schedule = step_stops, flags, int(step_stops[-1]) if layout.is_driven else 1
        arrays = self._fields, self._history, neighbours, self._weights
        run_groups, values = compile_time_loop(layout), np.array(coefficients, np.float64)
        run_groups(len(groups), groups, *arrays, values, tuple(tables), schedule, samples)
        return samples

    def _group_networks(self, values: FloatArray) -> FloatArray:
        """Return `values` as (groups, ..., lanes). The last network fills any spare lanes."""
        shape = len(self._groups), self._lane_count
        if len(values) < math.prod(shape):
            values = values[np.minimum(np.arange(math.prod(shape)), len(values) - 1)]
        return np.moveaxis(values.reshape(*shape, *values.shape[1:]), 1, -1)

    def _ungroup_networks(self, values: FloatArray, shape: Shape) -> FloatArray:
        """Return `values`, which are (groups, ..., lanes), as (networks, *shape)."""
        lane_total = len(self._groups) * self._lane_count
        return np.moveaxis(values, -1, 1).reshape(lane_total, *shape)[: self._network_count]

    def _group_weights(self, weights: FloatArray) -> FloatArray:
        shape = len(weights), math.prod(weights.shape[1:-1]), weights.shape[-1]
        grouped = self._group_networks(weights.reshape(shape))
        return allocate_aligned(grouped.shape, self._dtype, grouped)

    def _write_field(self, field: int, values: ArrayLike, shape: Shape) -> None:
        broadcast = np.broadcast_to(values, (self._network_count, *shape))
        cells = broadcast.reshape(len(broadcast), math.prod(self._grid_shape), -1)
        self._fields[:, field, :-1, : cells.shape[-1]] = self._group_networks(cells)

    def _read_field(self, field: int) -> FloatArray:
        values = self._fields[:, field, :-1, : self._model.layer_count]
        return self._ungroup_networks(values, self.shape).copy()


@lru_cache(maxsize=64)
def _list_neighbour_offsets(
    patterns: tuple[StencilPattern, ...], has_layers: bool
) -> tuple[Offset, ...]:
    """Return the spatial offset of each column of the neighbour table for `patterns`."""
    offsets = []
    for pattern in patterns:
        offsets += [q for p, factors in pattern.terms + pattern.state_terms for q in (p, *factors)]
        offsets += pattern.get_difference_offsets(Y) + pattern.get_difference_offsets(U)
    spatial_offsets = {(0 if has_layers else plane, row, column) for plane, row, column in offsets}
    return tuple(sorted(spatial_offsets - {ZERO_OFFSET}))


@lru_cache(maxsize=64)
def _make_neighbour_table(
    shape: Shape, offsets: tuple[Offset, ...], boundary: float | str
) -> IntArray:
    """Return, for each cell of a grid of `shape`, the index of its neighbour at each offset."""
    indices = np.arange(math.prod(shape)).reshape((1, 1, *shape)[-3:])
    radius = np.abs([ZERO_OFFSET, *offsets]).max(axis=0)
    # The ghost position after the last cell holds the value of a fixed boundary.
    padded = pad_cells(indices, radius, boundary if isinstance(boundary, str) else indices.size)
    windows = np.lib.stride_tricks.sliding_window_view(padded, indices.shape)
    table = windows[tuple((radius + np.array(offsets, int).reshape(-1, 3)).T)]
    return table.reshape(len(offsets), indices.size).T.copy()
