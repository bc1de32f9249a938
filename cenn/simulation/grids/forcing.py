"""The terms of the equation that are known before a step: inputs, delayed terms and noise."""

import math
from bisect import bisect_left
from collections.abc import Callable
from copy import copy
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np

from cenn.errors import CennError
from cenn.kernels.cells.sweeps import interpolate_step
from cenn.simulation.grids.base import Grid, Inputs
from cenn.simulation.integrators import Stepper
from cenn.simulation.model import Model, get_self_weights
from cenn.typing import Array, FloatArray

MAX_HISTORY_BYTES = 4 * 2**30


class Signals(NamedTuple):
    """Functions that return a validated array for a time. None stands for a constant."""

    u: Callable[[float], Array] | None
    bias: Callable[[float], Array | float] | None


class Step(NamedTuple):
    """One Runge-Kutta step, with the rates of its first and last stage."""

    start_time: float
    end_time: float
    start_state: Array
    end_state: Array
    start_rate: Array
    end_rate: Array

    def interpolate(self, time: float) -> Array:
        """Return the state at `time`."""
        dt = self.end_time - self.start_time
        parts = self.start_state, self.end_state, self.start_rate, self.end_rate
        return interpolate_step(*parts, dt, (time - self.start_time) / dt)


def validate_history_size(delay: float, step_count: float, bytes_per_step: int) -> None:
    """Raise `CennError` if a history of `step_count` steps for `delay` would be too large."""
    if (byte_count := step_count * bytes_per_step) > MAX_HISTORY_BYTES:
        raise CennError(
            f"The history for delay={delay:g} needs {byte_count / 2**30:,.1f} GiB of memory for "
            f"{step_count:,.0f} steps, but the limit is {MAX_HISTORY_BYTES / 2**30:g} GiB. "
            "Use a shorter delay, a smaller grid, or a larger dt or tolerance."
        )


class Forcing:
    """The drive and the input of `grid` as functions of time.

    Args:
        grid: The grid of `model` without its B_delayed, which evaluates the undelayed terms.
        inputs: The inputs at t = 0, which also hold at earlier times.
        make_grid: The factory of `grid`.
    """

    def __init__(
        self,
        model: Model,
        grid: Grid,
        inputs: Inputs,
        signals: Signals,
        make_grid: Callable[[Model, Inputs], Grid],
    ) -> None:
        self._model, self._grid, self._inputs, self._signals = model, grid, inputs, signals
        self._history: list[Step] = []
        self._initial_state, self._initial_output = grid.read()
        self._constant_drive = grid.compute_drive(inputs.u, inputs.bias)
        self._output_delay_grid = self._input_delay_grid = None
        if model.A_delayed is not None:
            feedforward = model.make_feedforward(model.A_delayed)
            output_inputs = Inputs(self._initial_output, 0.0, 0.0, None)
            self._output_delay_grid = make_grid(feedforward, output_inputs)
        if model.B_delayed is not None and signals.u:
            feedforward = model.make_feedforward(model.B_delayed, model.stride)
            self._input_delay_grid = make_grid(feedforward, Inputs(inputs.u, 0.0, 0.0, None))

    def evaluate(self, time: float) -> tuple[Array | float, Array]:
        """Return the drive and u at `time`. The history must extend to `time` - delay."""
        u, drive, past_time = self._inputs.u, self._constant_drive, time - self._model.delay
        if get_input := self._signals.u:
            u = get_input(time)
            drive = self._grid.compute_drive(u, self._inputs.bias)
            if self._input_delay_grid:
                past_input = get_input(past_time) if past_time > 0 else self._inputs.u
                drive = self._input_delay_grid.compute_drive(past_input, drive)
        if self._signals.bias:
            drive = drive + self._signals.bias(time)
        if self._output_delay_grid:
            drive = self._output_delay_grid.compute_drive(self._get_output(past_time), drive)
        return drive, u

    def record_step(self, step: Step) -> None:
        """Append `step` to the history, and drop the steps that the delay can no longer reach."""
        if self._output_delay_grid:
            self._history.append(step)
            del self._history[: self._find_step(step.start_time - self._model.delay)]
            self.validate_history_length(len(self._history))

    def validate_history_length(self, step_count: float) -> None:
        """Raise `CennError` if a history of `step_count` steps would be too large."""
        # Consecutive steps share a state, so each one adds three arrays.
        if self._output_delay_grid:
            validate_history_size(self._model.delay, step_count, 3 * self._initial_state.nbytes)

    def fork(self) -> Self:
        """Return a copy with its own history."""
        forcing = copy(self)
        forcing._history = self._history.copy()
        return forcing

    def _get_output(self, time: float) -> Array:
        if time <= 0 or not self._history:
            return self._initial_output
        # Rounding can put `time` just past the last step.
        index = min(self._find_step(time), len(self._history) - 1)
        return self._grid.compute_output(self._history[index].interpolate(time))

    def _find_step(self, time: float) -> int:
        return bisect_left(self._history, time, key=attrgetter("end_time"))


class Noise:
    """The term `intensity` dW, as a drive that is constant during each step."""

    def __init__(
        self, model: Model, intensity: float, seed: int | np.random.Generator | None
    ) -> None:
        self._model, self._intensity = model, intensity
        self._entropy = int(np.random.default_rng(seed).integers(2**63))
        self_feedback = get_self_weights(model.A)
        if model.C is not None:
            self_feedback = self_feedback + get_self_weights(model.C)
        # In discrete time there is no continuous process whose variance could be matched.
        self._decay_rates = np.maximum(1 - self_feedback, 0) / model.tau * (not model.is_discrete)

    def sample_drive(self, stepper: Stepper, step_index: int, state: Array) -> Array:
        """Return the drive, shaped like `state`, for the step `step_index`. It is reproducible."""
        samples = np.random.default_rng([self._entropy, step_index]).standard_normal(state.shape)
        deviation = (
            self._intensity * np.sqrt(self._compute_variance_factor(stepper)) / stepper.dt**0.5
        )
        return (samples * (deviation * self._model.tau)).astype(state.dtype)

    def _compute_variance_factor(self, stepper: Stepper) -> FloatArray:
        """Return, for each layer, the factor that gives a lone linear cell its exact variance.

        A step maps x to (1 + z g) x + g dt r, for a constant added rate r, z = -dt * decay rate,
        and the method's polynomial g(z). The factor tends to 1 as dt tends to 0.
        """
        z = -stepper.dt * self._decay_rates
        gain = sum(z**power / math.factorial(power + 1) for power in range(stepper.stage_count))
        is_stable = np.abs(1 + z * gain) < 1
        return np.where(is_stable, 1 / np.where(is_stable, gain, 1) + z / 2, 1)
