"""A `Sweep` with delayed feedback or with functions of time, which are tabulated for each chunk.

It takes the steps that `DrivenGrid` takes, so the two differ only by rounding.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cenn.kernels.cells.equations import StencilPattern, X
from cenn.kernels.cells.sweeps import (
    DELAYED_U,
    DELAYED_Y,
    END_STATE,
    HISTORY_PART_COUNT,
    START_STATE,
    StepTables,
    SweepLayout,
)
from cenn.kernels.runtime.buffers import allocate_aligned
from cenn.simulation.grids.driven import TIME_RESOLUTION
from cenn.simulation.grids.forcing import validate_history_size
from cenn.simulation.integrators import METHODS, Stepper
from cenn.simulation.model import Model
from cenn.simulation.stopping import TIME_TOLERANCE
from cenn.simulation.sweeps import Sweep
from cenn.typing import FloatArray, IntArray

# A function that returns, for an array of times, the values of a field as (times, *cells).
type Tabulator = Callable[[FloatArray], FloatArray]


class DriveTerm(NamedTuple):
    """A polynomial in one field, with its weights as (networks, weights)."""

    pattern: StencilPattern
    weights: FloatArray


class DrivenSweep(Sweep):
    """A sweep whose drive changes. It is advanced only by `iter_states`, with `stepper`.

    Args:
        terms: The terms of the drive that change, keyed by the field that each reads.
        signals: The source of each field that is a function of time.
    """

    def __init__(
        self,
        model: Model,
        feedback_weights: FloatArray,
        control_weights: FloatArray,
        z: ArrayLike,
        u: FloatArray,
        x0: ArrayLike,
        free: FloatArray | None,
        *,
        stepper: Stepper,
        terms: Mapping[int, DriveTerm],
        signals: Mapping[int, Tabulator],
    ) -> None:
        weights = np.hstack([feedback_weights, *(term.weights for term in terms.values())])
        super().__init__(model, weights, control_weights, z, u, x0, free)
        self._signals = signals
        drive_terms = tuple(
            (field, term.pattern.layers or (term.pattern,)) for field, term in terms.items()
        )
        layout = super()._make_step_layout(stepper)
        drive_patterns = [pattern for _, patterns in drive_terms for pattern in patterns]
        layout = self._make_layout(
            layout.operation, self._get_pattern(), layout.stage_offsets, drive_patterns
        )
        self._layout = layout._replace(signal_fields=tuple(signals), drive_terms=drive_terms)
        # The times between multiples of dt at which a derivative jumps, and a step therefore ends.
        jump_times = model.delay * np.arange(1, METHODS[stepper.method].order)
        distances = np.abs(jump_times - np.round(jump_times / stepper.dt) * stepper.dt)
        self._breakpoints = jump_times[distances > 2 * TIME_TOLERANCE * jump_times].tolist()
        if DELAYED_Y in terms:
            self._allocate_history(stepper.dt)

    def _allocate_history(self, dt: float) -> None:
        """Allocate a ring buffer of steps, in each of which the networks rest at x0."""
        x0 = self._fields[:, X, :-1, : self._model.layer_count]
        # Besides the steps within one delay, it holds the current step and one at each end.
        slot_count = math.ceil(self._model.delay / dt) + len(self._breakpoints) + 3
        validate_history_size(self._model.delay, slot_count, HISTORY_PART_COUNT * x0.nbytes)
        shape = len(x0), slot_count, HISTORY_PART_COUNT, *x0.shape[1:]
        self._history = allocate_aligned(shape, self._dtype, 0)
        self._history[:, :, START_STATE] = self._history[:, :, END_STATE] = x0[:, None]

    def _make_step_layout(self, stepper: Stepper) -> SweepLayout:
        return self._layout

    def _count_steps(self, dt: float, times: FloatArray) -> IntArray:
        step_counts = super()._count_steps(dt, times)
        for time in self._breakpoints:
            step_counts += times >= time
        return step_counts

    def _compute_step_times(self, dt: float, step_counts: IntArray) -> FloatArray:
        times = step_counts * dt
        for count, time in enumerate(self._breakpoints, 1):
            step_index = math.floor(time / dt) + count
            times = np.where(step_counts > step_index, (step_counts - count) * dt, times)
            times[step_counts == step_index] = time
        return times

    def _make_tables(
        self,
        layout: SweepLayout,
        dt: float,
        step_stop: int,
        remainder_steps: IntArray,
        remainders: FloatArray,
    ) -> StepTables:
        whole_steps = np.arange(self._step_count, step_stop)
        steps = np.concatenate([whole_steps, remainder_steps])
        start_times = self._compute_step_times(dt, steps)
        whole_sizes = (
            self._compute_step_times(dt, whole_steps + 1) - start_times[: len(whole_steps)]
        )
        sizes = np.concatenate([whole_sizes, remainders])
        # With these margins, a signal that switches at either end of a step has its inner value.
        margins = TIME_RESOLUTION * (start_times + sizes)
        times = (start_times + margins)[:, None] + np.outer(sizes - 2 * margins, layout.stage_times)
        past_times = np.maximum(times - self._model.delay, 0)
        signals = self._tabulate_signals(times.ravel(), past_times.ravel())
        tables = self._make_size_table(sizes)._replace(signals=signals.ravel())
        if not layout.has_history:
            return tables
        # Step -1 stands for the time before 0. Rounding can put a time just past the last step.
        past_steps = np.minimum(self._count_steps(dt, past_times), steps[:, None] - 1)
        past_start_times = self._compute_step_times(dt, past_steps)
        past_sizes = self._compute_step_times(dt, past_steps + 1) - past_start_times
        interpolations = np.stack([past_sizes, (past_times - past_start_times) / past_sizes], -1)
        slots = np.column_stack([past_steps, steps]) % self._history.shape[1]
        return tables._replace(
            history_slots=slots.ravel(), interpolations=interpolations.astype(self._dtype).ravel()
        )

    def _tabulate_signals(self, times: FloatArray, past_times: FloatArray) -> FloatArray:
        """Return the values of the signals as (time, signal, position, channel)."""
        position_count = math.prod(self._grid_shape)
        shape = len(times), len(self._signals), position_count, self._layout.channel_count
        table = np.zeros(shape, self._dtype)
        for index, (field, tabulate) in enumerate(self._signals.items() if times.size else ()):
            values = tabulate(past_times if field == DELAYED_U else times)
            values = values.reshape(len(times), position_count, -1)
            table[:, index, :, : values.shape[-1]] = values
        return table
