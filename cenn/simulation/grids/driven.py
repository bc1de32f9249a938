"""A grid for delays, signals, noise and error control, which takes one stage at a time.

The tile kernel runs many steps with a constant drive. Here the drive changes between stages, so an
ordinary grid only evaluates dx/dt, and the stages are combined with NumPy.
"""

import math
from collections.abc import Callable, Iterator
from copy import copy, replace
from typing import Self

import numpy as np

from cenn.simulation.grids.base import ConvergenceStats, Grid, Inputs, Steppable
from cenn.simulation.grids.forcing import Forcing, Noise, Signals, Step
from cenn.simulation.integrators import METHODS, PassCoefficients, Stepper
from cenn.simulation.model import Model
from cenn.simulation.options import SimulationOptions
from cenn.typing import Array

# Times that differ by a smaller fraction than this differ only by rounding.
TIME_RESOLUTION = 16 * np.finfo(float).eps.item()
# The bounds on the ratio of consecutive step sizes under error control, and its safety factor.
_MIN_STEP_RATIO, _MAX_STEP_RATIO, _SAFETY_FACTOR = 0.2, 4.0, 0.8
_STEP_ERROR_FRACTION = 0.1  # of the tolerance, since the errors of many steps accumulate


class DrivenGrid:
    """A `Steppable` on the CPU that subdivides each step of `stepper` where accuracy requires it.

    Args:
        inputs: The inputs at t = 0.
        options: The source of `noise`, `seed` and `tolerance`.
        make_grid: The factory of the grids that evaluate the equation.
    """

    def __init__(
        self,
        model: Model,
        inputs: Inputs,
        signals: Signals,
        stepper: Stepper,
        options: SimulationOptions,
        make_grid: Callable[[Model, Inputs], Grid],
    ) -> None:
        self.model, self._inputs, self._make_grid = model, inputs, make_grid
        self._grid = make_grid(replace(model, B_delayed=None) if signals.u else model, inputs)
        self.shape, self.dtype = self._grid.shape, self._grid.dtype
        self._forcing = Forcing(model, self._grid, inputs, signals, make_grid)
        self._noise = Noise(model, options.noise, options.seed) if options.noise else None
        self._method = METHODS[stepper.method]
        self._max_step_error = options.tolerance and _STEP_ERROR_FRACTION * options.tolerance
        self._dt = self._trial_dt = stepper.dt
        self._state, self._time = self._grid.read()[0], 0.0
        self._noise_drive: Array | None = None
        self._step_index = self.extra_step_count = 0
        self._forcing.validate_history_length(model.delay / stepper.dt)

    def get_steps_per_round(self, stepper: Stepper) -> int:
        return 8

    @np.errstate(over="ignore", invalid="ignore")  # `Run` reports a state that diverges.
    def advance(self, stepper: Stepper, step_count: int, will_read: bool = False) -> float:
        for _ in range(step_count):
            if self._noise:
                self._noise_drive = self._noise.sample_drive(stepper, self._step_index, self._state)
            # Only the last step of a fork is shorter. A running sum would accumulate rounding.
            end_time = (self._step_index + stepper.dt / self._dt) * self._dt
            self._step_index += 1
            self.extra_step_count -= 1
            for stop_time in *self._list_breakpoints(end_time), end_time:
                for step in self._iter_steps(stop_time):
                    self._forcing.record_step(step)
                    self._state, self._time = step.end_state, step.end_time
                    self.extra_step_count += 1
        return step_count

    def check_convergence(self, coefficients: PassCoefficients) -> ConvergenceStats:
        return self._make_static_grid().check_convergence(coefficients)

    def read(self, at_equilibrium: bool = False) -> tuple[Array, Array]:
        if at_equilibrium:
            return self._make_static_grid().read(at_equilibrium)
        state, output = self._state, self._grid.compute_output(self._state)
        return np.ascontiguousarray(state), np.ascontiguousarray(output)

    def solve_steady_state(self) -> tuple[Array, Array]:
        return self._make_static_grid().solve_steady_state()

    def fork(self) -> Self:
        grid = copy(self)
        grid._forcing = self._forcing.fork()
        return grid

    def promote_to_float64(self) -> Steppable:
        return self._make_static_grid().promote_to_float64()

    def _make_static_grid(self) -> Grid:
        """Return a grid with the current state, and with constant inputs in place of a forcing."""
        state = np.ascontiguousarray(self._state)
        return self._make_grid(self._grid.model, self._inputs._replace(x0=state))

    def _list_breakpoints(self, end_time: float) -> list[float]:
        """Return the times before `end_time` at which the delay makes a derivative discontinuous.

        dx/dt jumps at t = 0, and each delay passes the jump to the next derivative. A step across
        a jump in a derivative that the method uses would reduce its order.
        """
        times = (count * self.model.delay for count in range(1, self._method.order))
        margin = TIME_RESOLUTION * end_time
        return [time for time in times if self._time + margin < time < end_time - margin]

    def _iter_steps(self, end_time: float) -> Iterator[Step]:
        """Yield the steps to `end_time`. The caller must apply each one before taking the next.

        With a tolerance, the error is the difference between one step and two half steps. It is
        not divided by a power of two, as the method's order does not hold across a corner of y.
        """
        if self._max_step_error is None:
            yield self._take_step(self._time, end_time, self._state)
            return
        min_dt = TIME_RESOLUTION * (end_time + self._dt)
        while (remaining_time := end_time - self._time) > min_dt:
            dt = remaining_time / math.ceil(remaining_time / self._trial_dt)
            midpoint, stop_time = self._time + dt / 2, self._time + dt
            first_half = self._take_step(self._time, midpoint, self._state)
            second_half = self._take_step(midpoint, stop_time, first_half.end_state)
            state = second_half.end_state
            difference = state - self._take_step(self._time, stop_time, self._state).end_state
            error = float(np.max(np.abs(difference) / np.maximum(np.abs(state), 1)))
            self._trial_dt = max(
                min_dt, dt * self._compute_step_ratio(error / self._max_step_error)
            )
            if not error > self._max_step_error or dt <= min_dt:
                # Richardson extrapolation cancels the leading term of the error.
                state = self._limit_state(state + difference / (2**self._method.order - 1))
                yield from (first_half, second_half._replace(end_state=state))

    def _compute_step_ratio(self, relative_error: float) -> float:
        """Return the factor on the step size that would bring `relative_error` below 1."""
        if not relative_error > 0:  # It is NaN after the state has diverged.
            return _MAX_STEP_RATIO
        ratio = _SAFETY_FACTOR * relative_error ** (-1 / (self._method.order + 1))
        return min(max(ratio, _MIN_STEP_RATIO), _MAX_STEP_RATIO)

    def _take_step(self, start_time: float, end_time: float, state: Array) -> Step:
        dt, margin = end_time - start_time, TIME_RESOLUTION * end_time
        rates: list[Array] = []
        stage_offsets = 0, *self._method.stage_offsets[:-1]
        # Stages with the same offset have the same forcing. The margin keeps the times inside the
        # step, so that a signal that switches at either end has the value for this step.
        forcings = {
            offset: self._evaluate_forcing(start_time + margin + offset * (dt - 2 * margin))
            for offset in dict.fromkeys(stage_offsets)
        }
        for offset in stage_offsets:
            stage = self._limit_state(state + dt * offset * rates[-1]) if rates else state
            rates.append(self._grid.compute_rate(stage, *forcings[offset]))
        weighted_rates = zip(self._method.weights, rates, strict=True)
        increment = sum(dt * weight * rate for weight, rate in weighted_rates)
        end_state = self._limit_state(state + increment)
        return Step(start_time, end_time, state, end_state, rates[0], rates[-1])

    def _evaluate_forcing(self, time: float) -> tuple[Array | float, Array]:
        drive, u = self._forcing.evaluate(time)
        return (drive if self._noise_drive is None else drive + self._noise_drive), u

    def _limit_state(self, state: Array) -> Array:
        return state.clip(-1, 1) if self.model.output == "limiter" else state
