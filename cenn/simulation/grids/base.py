"""The device-independent part of a grid: the order of operations, and the fields they use."""

from abc import ABC, abstractmethod
from copy import copy
from typing import NamedTuple, Protocol, Self, cast

import numpy as np

from cenn.kernels.cells import equations
from cenn.kernels.cells.equations import DRIVE, FREE, Equation, U, X
from cenn.simulation.integrators import PassCoefficients, Stepper
from cenn.simulation.model import Model
from cenn.simulation.stencils import Stencil
from cenn.typing import Array, IntArray, Shape

type FloatDType = np.dtype[np.float32 | np.float64]
# One value per cell. A scalar is a uniform field, and None is an unused one.
type Field = Array | float | None
# The source fields of a pass, indexed by X, DRIVE, U and FREE.
type Fields = tuple[Field, Field, Field, Field]

_ZERO_COEFFICIENTS = ((0.0, 0.0, 0.0),)


class Inputs[ArrayT = Array](NamedTuple):
    """Validated arrays of one dtype. A scalar represents a uniform array."""

    u: ArrayT
    x0: ArrayT | float
    bias: ArrayT | float
    free: ArrayT | None  # 1 where a cell is not frozen; None if there is no mask


class ConvergenceStats(NamedTuple):
    flags: int  # the bitwise OR of every cell's `equations` flags
    max_rate: float  # the maximum of |dx/dt|
    output_sum: int  # the sum of y, multiplied by `OUTPUT_SUM_SCALE`


class Steppable(Protocol):
    """The interface of a grid that `stopping.Run` uses."""

    model: Model
    shape: Shape
    dtype: FloatDType
    extra_step_count: int  # how many more steps than requested `advance` has taken

    def get_steps_per_round(self, stepper: Stepper) -> int:
        """Return the most efficient `step_count` for `advance`."""

    def advance(self, stepper: Stepper, step_count: int, will_read: bool = False) -> float:
        """Take `step_count` steps. Return the cost in full-grid steps, or 0 if no cell is active.

        `will_read` is a hint that the next call is `read`.
        """

    def check_convergence(self, coefficients: PassCoefficients) -> ConvergenceStats:
        """Reduce `equations.check_convergence` over all cells, with tolerances `coefficients`."""

    def read(self, at_equilibrium: bool = False) -> tuple[Array, Array]:
        """Return the state, which is valid until the next step, and the output.

        If `at_equilibrium`, the state of each locked cell is its target state.
        """

    def solve_steady_state(self) -> tuple[Array, Array]:
        """Return the steady state and its output, computed in closed form."""

    def fork(self) -> Steppable:
        """Return a grid that continues from the current state, and leaves this one unchanged.

        It is valid until this grid's next step.
        """

    def promote_to_float64(self) -> Steppable:
        """Return a float64 grid whose initial state is this grid's current state."""


class Routine(NamedTuple):
    """An operation and all of its arguments except the fields."""

    operation: Equation
    stencil: Stencil
    coefficients: PassCoefficients
    loaded_fields: tuple[int, ...]


class Grid(ABC):
    """A `Steppable` whose arrays are on one device. A subclass allocates and sweeps them."""

    extra_step_count = 0

    def __init__(self, model: Model, inputs: Inputs) -> None:
        self.model, self.inputs = model, inputs
        self.shape: Shape = tuple(inputs.u.shape)
        self.dtype: FloatDType = inputs.u.dtype
        self.state = inputs.x0
        self._spare_buffer: Array | None = None
        self._drive: Array | float | None = None
        self._output: Array | None = None

    @abstractmethod
    def _allocate_field(self) -> Array: ...

    @abstractmethod
    def get_steps_per_round(self, stepper: Stepper) -> int: ...

    @abstractmethod
    def _run_sweep(
        self,
        routine: Routine,
        pass_count: int,
        fields: Fields,
        state: Array,
        output: Array | None = None,
    ) -> None:
        """Run `pass_count` passes, then store X in `state`, and Y in `output` unless it is None."""

    @abstractmethod
    def _collect_stats(self, routine: Routine, fields: Fields) -> IntArray:
        """Run one pass, and return partial `ConvergenceStats` as rows, with `max_rate` as bits."""

    def _run_round(self, routine: Routine, pass_count: int, fields: Fields, state: Array) -> float:
        """Sweep from `fields[X]` into `state`, and return the fraction of cells computed."""
        self._run_sweep(routine, pass_count, fields, state)
        return 1.0

    def advance(self, stepper: Stepper, step_count: int, will_read: bool = False) -> float:
        stage_count, cost = stepper.stage_count, 0.0
        steps_per_round = self.get_steps_per_round(stepper)
        is_euler = stage_count == 1
        operation = equations.take_euler_step if is_euler else equations.take_runge_kutta_stage
        routine = self._make_routine(operation, stepper.coefficients)
        for remaining_steps in range(step_count, 0, -steps_per_round):
            round_steps = min(steps_per_round, remaining_steps)
            pass_count, next_state = round_steps * stage_count, self._take_spare_buffer()
            if will_read and round_steps == remaining_steps:
                # Storing the output in the last round saves a sweep in `read`.
                self._output, fraction = self._allocate_field(), 1.0
                self._run_sweep(routine, pass_count, self._get_fields(), next_state, self._output)
            else:
                self._output = None
                fraction = self._run_round(routine, pass_count, self._get_fields(), next_state)
            self._spare_buffer = None if self.state is self.inputs.x0 else cast("Array", self.state)
            self.state, cost = next_state, cost + round_steps * fraction
        return cost

    def check_convergence(self, coefficients: PassCoefficients) -> ConvergenceStats:
        routine = self._make_routine(equations.check_convergence, coefficients)
        flags, rate_bits, output_sums = self._collect_stats(routine, self._get_fields()).T
        max_rate = np.array(rate_bits.max(), f"i{self.dtype.itemsize}").view(self.dtype)
        return ConvergenceStats(
            int(np.bitwise_or.reduce(flags)), float(max_rate), int(output_sums.sum())
        )

    def read(self, at_equilibrium: bool = False) -> tuple[Array, Array]:
        output, self._output = self._output, None
        if output is not None and not at_equilibrium:
            return cast("Array", self.state), output
        state, output = self._take_spare_buffer(), self._allocate_field()
        routine = self._make_routine(equations.check_convergence)
        # A sweep of zero passes only computes y from x.
        self._run_sweep(routine, int(at_equilibrium), self._get_fields(), state, output)
        return state, output

    def solve_steady_state(self) -> tuple[Array, Array]:
        return self._solve_fields((self.state, self.inputs.bias, self.inputs.u, self.inputs.free))

    def _solve_fields(self, fields: Fields) -> tuple[Array, Array]:
        a = self.model.min_self_feedback
        coefficients = ((a, 1 / (1 - a) if a < 1 else 0.0, 0.0),)
        routine = self._add_mask(
            Routine(equations.solve_steady_state, self.model.control, coefficients, (X, DRIVE, U))
        )
        state, output = self._allocate_field(), self._allocate_field()
        self._run_sweep(routine, 1, fields, state, output)
        return state, output

    def compute_drive(self, u: Array, bias: Array | float) -> Array | float:
        """Return `bias` + B*u + B2(u, u). A uniform result may be a scalar."""
        return self._compute_drive(u, bias)

    def compute_rate(self, state: Array, drive: Array | float, u: Array) -> Array:
        """Return dx/dt for `state`, `drive` and `u`, in place of the grid's own."""
        rate, routine = self._allocate_field(), self._make_routine(equations.store_rate)
        self._run_sweep(routine, 1, (state, drive, u, self.inputs.free), rate)
        return rate

    def compute_output(self, state: Array) -> Array:
        """Return y for `state`."""
        output, routine = self._allocate_field(), self._make_routine(equations.store_rate)
        fields = state, 0.0, self.inputs.u, self.inputs.free
        self._run_sweep(routine, 0, fields, self._allocate_field(), output)
        return output

    def _compute_drive(self, u: Array, bias: Array | float) -> Array | float:
        control = self.model.control
        if not control.weights.size:
            return bias
        drive = self._allocate_field()
        routine = Routine(equations.compute_drive, control, _ZERO_COEFFICIENTS, (DRIVE, U))
        self._run_sweep(routine, 1, (None, bias, u, None), drive)
        return drive

    def _get_drive(self) -> Array | float:
        """Return the drive for the grid's own inputs, which is computed once."""
        if self._drive is None:
            self._drive = self._compute_drive(self.inputs.u, self.inputs.bias)
        return self._drive

    def fork(self) -> Self:
        state, *_ = self._get_fields()
        grid = copy(self)
        # A grid never writes to its initial state.
        grid.inputs = self.inputs._replace(x0=cast("Array | float", state))
        grid._spare_buffer = grid._output = None
        return grid

    def promote_to_float64(self) -> Self:
        self._spare_buffer = self._drive = None
        promoted = (
            cast("Array", field).astype(np.float64) if hasattr(field, "shape") else field
            for field in self.inputs._replace(x0=self.state)
        )
        return type(self)(self.model, Inputs._make(promoted))

    def _make_routine(
        self, operation: Equation, coefficients: PassCoefficients = _ZERO_COEFFICIENTS
    ) -> Routine:
        stencil = self.model.feedback
        reads_input = self.model.nonlinear and stencil.pattern.get_difference_offsets(U)
        loaded_fields = (X, DRIVE, U) if reads_input else (X, DRIVE)
        return self._add_mask(Routine(operation, stencil, coefficients, loaded_fields))

    def _add_mask(self, routine: Routine) -> Routine:
        if self.inputs.free is None:
            return routine
        stencil = routine.stencil._replace(pattern=routine.stencil.pattern._replace(masked=True))
        return routine._replace(stencil=stencil, loaded_fields=(*routine.loaded_fields, FREE))

    def _get_fields(self) -> Fields:
        return self.state, self._get_drive(), self.inputs.u, self.inputs.free

    def _take_spare_buffer(self) -> Array:
        buffer, self._spare_buffer = self._spare_buffer, None
        return self._allocate_field() if buffer is None else buffer
