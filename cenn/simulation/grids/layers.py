"""Grids for coupled layers, on the stencil kernel or the convolution kernel, whichever is faster.

A few layers are stored as the planes of a `CpuGrid`, and are vectorized along rows. Many layers are
stored as the channels of a convolution, and are vectorized across channels.
"""

from typing import cast

import numpy as np

from cenn.kernels.cells import channels, equations
from cenn.kernels.cells.channels import IsolatedCells
from cenn.kernels.cells.equations import ABS_RATE, DRIVE, FLAGS, FREE, OUTPUT_SUM_SCALE, X, Y
from cenn.kernels.layers.convolution import Filter, convolve
from cenn.kernels.runtime.buffers import allocate_array, recycling
from cenn.simulation.fixed_steps import compute_centred_padding, make_centred_filter
from cenn.simulation.grids.base import Field, Fields, Grid, Inputs, Routine
from cenn.simulation.grids.cpu import Cpu, CpuGrid
from cenn.simulation.integrators import Stepper
from cenn.simulation.model import Model
from cenn.templates.template import get_padding_mode
from cenn.typing import Array, FloatArray, IntArray, Shape


def make_layered_grid(model: Model, inputs: Inputs) -> Grid:
    """Return a grid whose `inputs` and results have shape (rows, columns, layers)."""
    if model.uses_stencil:
        return PlaneGrid(model, Inputs._make(map(_to_planar, inputs)))
    return ChannelGrid(model, inputs)


def _to_planar[T: Field](field: T) -> T | Array:
    if isinstance(field, np.ndarray):
        return Cpu().load_array(field.transpose(2, 0, 1), field.dtype)
    return field


class PlaneGrid(CpuGrid):
    """A `CpuGrid` whose internal arrays have shape (layers, rows, columns)."""

    def __init__(self, model: Model, inputs: Inputs) -> None:
        super().__init__(model, inputs, layer_count=model.layer_count)

    def read(self, at_equilibrium: bool = False) -> tuple[Array, Array]:
        return _interleave_layers(*super().read(at_equilibrium))

    def solve_steady_state(self) -> tuple[Array, Array]:
        return _interleave_layers(*super().solve_steady_state())

    # These results are views of planar arrays, so passing them back needs no copy.

    def compute_drive(self, u: Array, bias: Array | float) -> Array | float:
        drive = super().compute_drive(_to_planar(u), _to_planar(bias))
        return drive.transpose(1, 2, 0) if isinstance(drive, np.ndarray) else drive

    def compute_rate(self, state: Array, drive: Array | float, u: Array) -> Array:
        rate = super().compute_rate(_to_planar(state), _to_planar(drive), _to_planar(u))
        return rate.transpose(1, 2, 0)

    def compute_output(self, state: Array) -> Array:
        return super().compute_output(_to_planar(state)).transpose(1, 2, 0)


def _interleave_layers(state: Array, output: Array) -> tuple[Array, Array]:
    return np.stack(list(state), -1), np.stack(list(output), -1)


class _DirectFilter(Filter):
    """A `Filter` that never uses Winograd's method.

    That method mixes the rounding errors of neighbouring cells, which corrupts exact ties and very
    small states.
    """

    def uses_winograd(self, inputs: int, out_shape: Shape) -> bool:
        return False


class ChannelGrid(Grid):
    """A `Grid` in which each pass is a full convolution, followed by the per-cell equations."""

    def __init__(self, model: Model, inputs: Inputs) -> None:
        super().__init__(model, inputs)
        row_count, column_count = (length // model.stride for length in self.shape[:2])
        self.shape = row_count, column_count, model.layer_count
        self._direct_filter = self._make_filter(model.A)
        # Winograd's rounding error is negligible against the truncation error of an Euler step, so
        # Euler steps use it until the first convergence check.
        self._euler_filter = self._make_filter(model.A, Filter)

    def get_steps_per_round(self, stepper: Stepper) -> int:
        return 32

    def solve_steady_state(self) -> tuple[Array, Array]:
        return self._solve_fields((self.state, self._get_drive(), None, self.inputs.free))

    def _allocate_field(self) -> FloatArray:
        return np.empty(self.shape, self.dtype)

    def _compute_drive(self, u: Array, bias: Array | float) -> FloatArray:
        """Return `bias` + B*u, plus the contribution of a fixed boundary through A and B."""
        model, drive = self.model, np.full(self.shape, bias, self.dtype)
        if model.uses_input:
            control = self._make_filter(model.static_B, stride=model.stride)
            _convolve_and_add(np.ascontiguousarray(u), control, drive, drive)
        for weights, grid, stride in (model.A, drive, 1), (model.static_B, u, model.stride):
            if weights.any() and model.boundary[1]:
                margins = list(compute_centred_padding(weights, stride))
                interior = np.zeros(grid.shape[:2], self.dtype)
                padded = np.pad(interior, np.c_[margins], constant_values=model.boundary[1])
                summed_filter = _DirectFilter(
                    weights.sum(2, keepdims=True).astype(self.dtype), stride
                )
                _convolve_and_add(padded[..., None], summed_filter, drive, drive)
        return drive

    def _run_sweep(
        self,
        routine: Routine,
        pass_count: int,
        fields: Fields,
        state: Array,
        output: Array | None = None,
    ) -> None:
        operation, stencil, coefficients, _ = routine
        if operation not in (equations.take_euler_step, equations.take_runge_kutta_stage):
            cells = self._evaluate_with_numpy(routine, pass_count, fields)
            state[...] = cells[X]
            if output is not None:
                output[...] = cells[Y]
            return
        is_euler = operation is equations.take_euler_step
        feedback = self._euler_filter if is_euler else self._direct_filter
        drive, free = cast("tuple[Array, Array]", (fields[DRIVE], fields[FREE]))
        with recycling():
            y = allocate_array(self.shape, self.dtype) if output is None else output
            channels.run_passes(
                operation,
                stencil.pattern,
                coefficients * (pass_count // len(coefficients)),
                {X: state, Y: y, FREE: free},
                self._expand_field(fields[X]),
                lambda y, out: _convolve_and_add(y, feedback, drive, out),
            )

    def _collect_stats(self, routine: Routine, fields: Fields) -> IntArray:
        self._euler_filter = self._direct_filter
        cells = self._evaluate_with_numpy(routine, 1, fields)
        flags = np.bitwise_or.reduce(cells[FLAGS].astype(np.int8), None)
        rate_bits = cells[ABS_RATE].view(f"i{self.dtype.itemsize}").max()
        output_sum = (cells[Y] * OUTPUT_SUM_SCALE).astype(np.int32).sum()
        return np.array([[flags, rate_bits, output_sum]])

    @np.errstate(all="ignore")
    def _evaluate_with_numpy(
        self, routine: Routine, pass_count: int, fields: Fields
    ) -> dict[int, Array]:
        """Run 0 or 1 passes of a `routine` that is called too rarely to justify compiling it."""
        operation, pattern = routine.operation, routine.stencil.pattern
        *coefficients, absolute_tolerance = routine.coefficients[0]
        tolerance: Array | float = absolute_tolerance
        drive, free = cast("tuple[Array, Array]", (fields[DRIVE], fields[FREE]))
        cells = {X: self._expand_field(fields[X]), DRIVE: drive, FREE: free}
        equations.initialize_fields(IsolatedCells(cells, ()), pattern, operation)
        if pass_count and operation is not equations.solve_steady_state:
            cells[DRIVE] = _convolve_and_add(
                np.ascontiguousarray(cells[Y]), self._direct_filter, drive, self._allocate_field()
            )
        if pass_count and operation is equations.check_convergence and self._direct_filter:
            # The equation sees only the convolution's sum, so add its terms' rounding error here.
            abs_filter = self._make_filter(abs(self._direct_filter.weight))
            abs_sum = _convolve_and_add(
                abs(cells[Y]), abs_filter, abs(drive), self._allocate_field()
            )
            tolerance = tolerance + coefficients[1] * (abs_sum - abs(cells[DRIVE]))
        if pass_count:
            operation(IsolatedCells(cells, (*coefficients, tolerance)), pattern)
        return cells

    def _make_filter(
        self, weights: FloatArray, filter_type: type[Filter] = _DirectFilter, stride: int = 1
    ) -> Filter | None:
        if not weights.any():
            return None
        border = get_padding_mode(self.model.boundary_condition)
        return make_centred_filter(weights.astype(self.dtype), border, stride, filter_type)

    def _expand_field(self, field: Field) -> Array:
        return field if isinstance(field, np.ndarray) else np.full(self.shape, field, self.dtype)


def _convolve_and_add(cells: Array, filter: Filter | None, addend: Array, out: Array) -> Array:
    """Store `filter` * `cells` + `addend` in `out`, and return `out`."""
    if filter is None:
        out[...] = addend
    else:
        convolve(cells[None], filter, addend=np.ascontiguousarray(addend)[None], out=out[None])
    return out
