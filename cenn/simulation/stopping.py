"""Device-independent stopping logic: running a grid to an end time or to its steady state."""

import math
from copy import copy
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cenn.errors import UsageError
from cenn.files.display import Plottable, format_summary
from cenn.files.plots import draw_cells
from cenn.kernels.cells.equations import FALLING, MOVING, RISING, STATIONARY
from cenn.simulation.contraction import ContractionMonitor
from cenn.simulation.grids.base import ConvergenceStats, Steppable
from cenn.simulation.integrators import Stepper, make_steady_state_stepper
from cenn.typing import Cells, Figure, Shape

Status = Literal["settled", "reached_time", "time_limit", "diverged"]

MAX_STEPS = 10**10
TIME_TOLERANCE = 1e-12  # A time within this fraction of a multiple of dt has no remainder.
# A stiff network may settle in a few short steps, so `MAX_STEPS` applies only after this many.
_TRIAL_STEPS = 1000

# Without state feedback, saturation bounds the exact state, and every method stays bounded with a
# smaller dt than this, in time constants.
_MIN_DIVERGENT_DT = 2.0
_MAX_RATE = 1e15  # With state feedback, a state that changes faster than this has diverged.


@dataclass(eq=False, slots=True, repr=False)
class Result(Plottable):
    """The final state of a simulation, and the reason that it stopped.

    Attributes:
        output: y, from -1 (white) to +1 (black), with the same array type as the input.
        state: x. If the network settled, this is its equilibrium.
        time: The simulated time; infinite if the steady state was computed in closed form.
        steps: The number of steps taken.
        status: "settled", "reached_time", "time_limit" or "diverged".
        oscillates: Whether the run was stopped because the state changed without converging.
    """

    output: Cells
    state: Cells
    time: float
    steps: int
    status: Status
    oscillates: bool = False

    @property
    def settled(self) -> bool:
        """Whether no output can change again."""
        return self.status == "settled"

    @property
    def problem(self) -> str | None:
        """A description of the failure and its remedy, or None if the run succeeded."""
        if self.status == "time_limit":
            summary = f"The network did not settle by t = {self.time:g}"
            if self.oscillates:
                return (
                    f"{summary}, and appears to oscillate. "
                    "Set an end time (t_end), or reduce the step size (dt) if you set one."
                )
            return f"{summary}. Increase the time limit (max_time), or set an end time (t_end)."
        if self.status == "diverged":
            return (
                f"The network diverged by t = {self.time:g}. Reduce or omit the step size (dt). "
                "With state feedback (C), the exact state may be unbounded too."
            )
        return None

    def __repr__(self) -> str:
        layout = f"{type(self.output).__name__} {tuple(self.output.shape)}, {self.output.dtype}"
        rows = {"time": self.time, "steps": self.steps, "output": layout, "problem": self.problem}
        return format_summary(f"Result: {self.status}", rows)

    def _is_plottable(self) -> bool:
        # Displaying a result must not compute a Dask array, or copy from a GPU.
        return isinstance(self.output, np.ndarray) and 1 <= self.output.ndim <= 3

    def _draw_figure(self, figure: Figure) -> None:
        draw_cells(figure, self.output, "output")


class Run:
    """A grid, with its simulated time and step count."""

    def __init__(self, grid: Steppable, stepper: Stepper, can_choose_stepper: bool) -> None:
        self.grid, self.time, self.step_count = grid, 0.0, 0
        self._stepper, self._can_choose_stepper = stepper, can_choose_stepper
        self._initial_max_rate = 0.0
        self._is_periodic = False  # whether a round reproduced a state in which cells are moving

    def advance_to_time(self, t_end: float) -> Result:
        """Return the result at exactly `t_end`, which must not precede that of an earlier call.

        The grid stays on multiples of dt, and any remainder is one shorter step on a fork of it.
        A result therefore does not depend on which earlier times were requested.
        """
        stepper = self._stepper
        validate_step_count(t_end, stepper.dt)
        total_step_count = math.floor(t_end / stepper.dt * (1 + TIME_TOLERANCE))
        remainder = t_end - total_step_count * stepper.dt
        has_remainder = remainder > TIME_TOLERANCE * t_end
        step_count = total_step_count - self.step_count
        if not self._can_diverge():
            self._take_steps(stepper, step_count, will_read=not has_remainder)
        elif not self._advance_unless_diverged(stepper, step_count):
            return self._make_result("diverged")
        run = copy(self)
        if has_remainder:
            run.grid = self.grid.fork()
            run._take_steps(stepper._replace(dt=remainder), 1, will_read=True)
        run.time = t_end
        return run._make_result("reached_time")

    def advance_to_steady_state(self, max_time: float | None) -> Result:
        """Run until no output can change again, or until `max_time` or the default time limit."""
        model = self.grid.model
        if self._can_choose_stepper and model.has_closed_form:
            state, output = self.grid.solve_steady_state()
            return Result(output, state, math.inf, 0, "settled")
        stats = self._check_initial_state()
        if self._can_choose_stepper:
            is_monotone = not (stats.flags & RISING and stats.flags & FALLING)
            self._stepper = make_steady_state_stepper(model, is_monotone)
        progress, total_cost = _ProgressMonitor(self.grid.shape, model.tau_range[1], stats), 0.0
        horizon, has_stalled = max(progress.max_deadline, max_time or 0), False
        contraction = ContractionMonitor(model, self.grid.dtype, self._stepper.dt, horizon)
        while not self._has_diverged(stats):
            if not stats.flags & MOVING:
                if not stats.flags & STATIONARY or self._has_sufficient_precision(has_stalled):
                    return self._make_result("settled")
                self.grid, progress.lowest_rate = self.grid.promote_to_float64(), math.inf
                self._is_periodic = False
                contraction = ContractionMonitor(model, self.grid.dtype, self._stepper.dt, horizon)
            else:
                default_deadline = progress.update_deadline(self.time, stats)
                default_deadline = contraction.extend_deadline(default_deadline)
                deadline = default_deadline if max_time is None else max_time
                if not self._count_steps(deadline):
                    oscillates = self._is_periodic or progress.is_oscillating(self.time, stats)
                    return self._make_result("time_limit", oscillates)
                self._validate_stiffness(min(deadline, progress.timeout))
                next_event = deadline if has_stalled else min(deadline, contraction.stall_time)
                total_cost += self._advance_to_next_check(deadline, next_event, total_cost)
            stats = self._check_convergence()
            contraction.record_rate(self.time, stats.max_rate)
            has_stalled = bool(stats.flags & MOVING) and not self._count_steps(
                contraction.stall_time
            )
            if has_stalled:
                stats = self._check_convergence(contraction.rounding_bound)
        return self._make_result("diverged")

    def _count_steps(self, time: float) -> int:
        """Return the number of steps that remain until `time`, up to `MAX_STEPS`."""
        return max(0, math.ceil(min((time - self.time) / self._stepper.dt - 1e-6, MAX_STEPS)))

    def _validate_stiffness(self, time_limit: float) -> None:
        """Raise `UsageError` if a run has not settled early, and cannot reach `time_limit`."""
        dt = self._stepper.dt
        if self.step_count >= _TRIAL_STEPS and time_limit > MAX_STEPS * dt:
            raise UsageError(
                f"The network has not settled after {self.step_count:,} steps of dt={dt:.3g}. "
                f"Reaching the time limit, t = {time_limit:g}, takes {time_limit / dt:.1e} steps, "
                f"but the limit is {MAX_STEPS:.0e}. Reduce the largest feedback weights, which "
                "determine the default dt, or set a shorter max_time or t_end."
            )

    def _take_steps(self, stepper: Stepper, step_count: int, will_read: bool = False) -> float:
        self.time += step_count * stepper.dt
        self.step_count += step_count
        return self.grid.advance(stepper, step_count, will_read) if step_count else 0.0

    def _advance_to_next_check(
        self, deadline: float, next_event: float, total_cost: float
    ) -> float:
        """Step until `deadline`, until no cell is active, or until a convergence check is due.

        Return the cost in full-grid steps. `total_cost` is the cost of all earlier steps. If no
        cell is active to begin with, skip to `next_event`, the next time that decides the status.
        """
        # A budget proportional to `total_cost` limits both the checks and the steps taken after
        # convergence to a fixed fraction of the cost. A wave needs fewer checks, as its cost drops
        # to 0 when it ends, but still some: a few cells may alternate in the last bit indefinitely.
        is_wave = total_cost < self.step_count / 4
        budget = max(24.0, total_cost * (4 if is_wave else 0.5))
        max_step_count = 3000 + 2 * self.step_count
        if self.grid.model.is_uncoupled:  # Waves cannot propagate without coupling.
            max_step_count = 64 + 5 * self.step_count // 4
        stepper, cost = self._stepper, 0.0
        while cost < budget and self.step_count < max_step_count:
            step_count = min(self._count_steps(deadline), self.grid.get_steps_per_round(stepper))
            round_cost = self._take_steps(stepper, step_count)
            if round_cost == cost == 0 and step_count > 0:
                # The state repeats exactly, so any number of such rounds leaves it unchanged.
                skipped_count = self._count_steps(next_event) // step_count * step_count
                self.time += skipped_count * stepper.dt
                self.step_count += skipped_count
                self._is_periodic = True
            if round_cost == 0:
                break
            cost += round_cost
        return cost

    def _advance_unless_diverged(self, stepper: Stepper, step_count: int) -> bool:
        """Take `step_count` steps, with periodic checks. Return False if the run diverges."""
        if not self.step_count:
            self._check_initial_state()
        last_step = self.step_count + step_count
        while self.step_count < last_step:
            interval = max(16, self.step_count // 4)
            self._take_steps(stepper, min(interval, last_step - self.step_count))
            if self._has_diverged(self._check_convergence()):
                return False
        return True

    def _check_initial_state(self) -> ConvergenceStats:
        stats = self._check_convergence()
        self._initial_max_rate = stats.max_rate
        return stats

    def _check_convergence(self, extra_tolerance: float = 0.0) -> ConvergenceStats:
        eps = float(np.finfo(self.grid.dtype).eps)
        # A decay towards 0 never satisfies a relative tolerance, so it needs an absolute one.
        absolute_tolerance = (
            eps**2 * self._initial_max_rate
            + 4 * eps * self.grid.model.nonlinear_gain
            + extra_tolerance
        )
        state_tolerance = eps * self.grid.model.tau_range[1] / self._stepper.dt
        return self.grid.check_convergence(((state_tolerance, 4 * eps, absolute_tolerance),))

    def _can_diverge(self) -> bool:
        model = self.grid.model
        return model.C is not None or self._stepper.dt >= _MIN_DIVERGENT_DT * model.tau_range[0]

    def _has_diverged(self, stats: ConvergenceStats) -> bool:
        model = self.grid.model
        rate_bound = self._initial_max_rate + 4 * model.eigenvalue_bound * model.tau_range[1]
        max_rate = 100 * rate_bound if model.C is None else _MAX_RATE
        return self._can_diverge() and not stats.max_rate <= max_rate

    def _has_sufficient_precision(self, has_stalled: bool) -> bool:
        """Return whether stationary cells are near equilibrium, not drifting below rounding."""
        model = self.grid.model
        contraction_per_step = model.contraction_rate * self._stepper.dt / model.tau_range[1]
        # The caller's step may be unstable, which float32's rounding bound is too wide to exclude.
        is_step_stable = self._can_choose_stepper or not has_stalled
        return self.grid.dtype == np.float64 or (contraction_per_step > 0.01 and is_step_stable)

    def _make_result(self, status: Status, oscillates: bool = False) -> Result:
        state, output = self.grid.read(at_equilibrium=status == "settled")
        step_count = self.step_count + self.grid.extra_step_count
        return Result(output, state, self.time, step_count, status, oscillates)


def validate_step_count(t_end: float, dt: float) -> None:
    """Raise `UsageError` if `t_end` is more than `MAX_STEPS` steps of `dt`."""
    if t_end > MAX_STEPS * dt:
        raise UsageError(
            f"t_end={t_end:g} with dt={dt:g} exceeds the limit of {MAX_STEPS:.0e} steps. "
            "Reduce t_end."
        )


def estimate_crossing_time(shape: Shape) -> int:
    """Return an upper estimate of the time for a pattern to cross a grid of `shape`."""
    return 1000 + 5 * max(shape)


class _ProgressMonitor:
    """The default time limit, which is extended whenever a convergence statistic has a new extreme.

    A wave keeps changing `output_sum` in one direction, and a decay keeps reducing `max_rate`. A
    limit cycle soon does neither.
    """

    def __init__(self, shape: Shape, tau: float, initial_stats: ConvergenceStats) -> None:
        # A pattern can cross the grid without changing `output_sum`.
        self._tau, self.timeout = tau, tau * estimate_crossing_time(shape)
        self.max_deadline = tau * (1e6 + 100 * math.prod(shape))
        self._min_output_sum = self._max_output_sum = initial_stats.output_sum
        self._last_progress_time = 0.0
        self.lowest_rate = math.inf

    def update_deadline(self, time: float, stats: ConvergenceStats) -> float:
        """Record `stats` at `time`, and return the current time limit."""
        if stats.max_rate < 0.9 * self.lowest_rate:
            self.lowest_rate, self._last_progress_time = stats.max_rate, time
        if not self._min_output_sum <= stats.output_sum <= self._max_output_sum:
            self._min_output_sum = min(self._min_output_sum, stats.output_sum)
            self._max_output_sum = max(self._max_output_sum, stats.output_sum)
            self._last_progress_time = time
        return min(self._last_progress_time + self.timeout, self.max_deadline)

    def is_oscillating(self, time: float, stats: ConvergenceStats) -> bool:
        """Return whether progress timed out at `time`, with `stats.max_rate` too high for drift."""
        stalled_time = time - self._last_progress_time
        return (
            stalled_time >= 0.99 * self.timeout and stats.max_rate * stalled_time > 10 * self._tau
        )
