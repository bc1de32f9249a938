"""Time integration methods, and the selection of a stable step size."""

import math
from functools import lru_cache
from typing import NamedTuple

from cenn.errors import UsageError, validate_choice
from cenn.simulation.model import Model

# The three scalar arguments of each pass in a step.
type PassCoefficients = tuple[tuple[float, float, float], ...]


class Method(NamedTuple):
    """An explicit Runge-Kutta method in which each stage uses only the previous stage's rate."""

    weights: tuple[float, ...]  # the Butcher tableau's weight of each stage's rate
    stage_offsets: tuple[float, ...]  # each rate's coefficient in the next stage; 0 for the last
    default_step: float  # in units of the network's shortest time constant

    @property
    def order(self) -> int:
        """The order of accuracy, which equals the number of stages for each of `METHODS`."""
        return len(self.weights)


METHODS = {
    "euler": Method((1,), (0,), 0.05),
    "heun": Method((1 / 2, 1 / 2), (1, 0), 0.1),
    "rk4": Method((1 / 6, 1 / 3, 1 / 3, 1 / 6), (1 / 2, 1 / 2, 1, 0), 0.25),
}


class Stepper(NamedTuple):
    method: str
    dt: float

    @property
    def stage_count(self) -> int:
        return len(METHODS[self.method].weights)

    @property
    def coefficients(self) -> PassCoefficients:
        """The scalar arguments of each stage's pass."""
        return _compute_coefficients(*self)


@lru_cache(maxsize=64)
def _compute_coefficients(method: str, dt: float) -> PassCoefficients:
    weights, stage_offsets, _ = METHODS[method]
    return tuple(
        (dt * weight, dt * offset, 0.0)
        for weight, offset in zip(weights, stage_offsets, strict=True)
    )


def make_transient_stepper(model: Model, method: str | None, dt: float | None) -> Stepper:
    """Replace a `method` or `dt` of None with a default that resolves the trajectory of `model`."""
    method = str(method or ("euler" if model.is_discrete else "rk4")).lower()
    validate_choice("method", method, METHODS)
    # The delayed outputs that a step reads must precede it.
    max_dt = math.inf if model.A_delayed is None else model.delay
    if dt is None and model.is_discrete:
        dt = 1.0
    elif dt is None:
        dt = METHODS[method].default_step / model.eigenvalue_bound
        if model.A_delayed is not None:
            dt = model.delay / math.ceil(model.delay / dt)
    if dt > max_dt:
        raise UsageError(f"dt must be at most the delay, {max_dt:g}, but got {dt:g}.")
    return Stepper(method, float(dt))


def make_steady_state_stepper(model: Model, is_monotone: bool) -> Stepper:
    """Return the fastest stepper that reaches the true steady state of `model`.

    That is Euler's method with a large step wherever it is provably correct. `is_monotone` means
    that, initially, no output is increasing or no output is decreasing.
    """
    if model.is_discrete:
        return Stepper("euler", 1.0)
    min_tau = model.tau_range[0]
    if model.is_cooperative and is_monotone:  # Outputs stay monotone until the first equilibrium.
        return Stepper("euler", min_tau)
    if model.contraction_rate > 0 and model.is_linear:  # The equilibrium is unique.
        return Stepper("euler", min_tau / max(1.0, 1 - model.min_self_feedback))
    if model.is_uncoupled:  # With this step, an isolated cell cannot overshoot an equilibrium.
        return Stepper("euler", 1 / model.eigenvalue_bound)
    return Stepper("rk4", 0.5 / model.eigenvalue_bound)
