"""Numbers that are measured along a trajectory: its settling time and its Lyapunov exponent."""

import math
from copy import replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cenn.errors import CennError, UsageError, validate_number
from cenn.simulation.api import Simulation, validate_template
from cenn.simulation.ensembles import list_unsupported_features, make_sweep, validate_cpu_arguments
from cenn.simulation.integrators import make_transient_stepper
from cenn.simulation.model import Model
from cenn.simulation.options import Signal, SimulationOptions
from cenn.simulation.stopping import Result, validate_step_count
from cenn.simulation.sweeps import LANE_COUNT
from cenn.simulation.trajectories import MAX_STATE, find_state_format, make_divergence_error
from cenn.templates.layered import LayeredTemplate
from cenn.templates.template import Template

MAX_LYAPUNOV_CELLS = 2**16

_BISECTION_COUNT = 24  # This resolves a step to the precision of float32.
# The distance within a pair of orbits, relative to the state. It stays far from both rounding error
# and nonlinearity, as it changes by at most exp(_MAX_LOG_GROWTH) before it is restored.
_PAIR_DISTANCE, _MAX_LOG_GROWTH = 1e-8, 8
# A step across a corner of y has a first-order error in its Jacobian, so steps must be short.
_STEP_DIVISOR = 16
_TRANSIENT_FRACTION = 0.1  # The first part of the run, in which the growth is not counted.


def measure_settling_time(
    template: Template | LayeredTemplate,
    u: Signal | None = None,
    x0: ArrayLike | None = None,
    settling_tolerance: float = 0.02,
    *,
    t_end: float | None = None,
    dt: float | None = None,
    method: str | None = None,
    tolerance: float | None = None,
    max_time: float | None = None,
    bias: Signal | None = None,
    frozen: ArrayLike | None = None,
    A_map: ArrayLike | None = None,
    B_map: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    workers: int | None = None,
    device: str | None = None,
) -> float:
    """Return the time from which every output stays within `settling_tolerance` of its final value.

    Args:
        template: The template. Its `duration` is ignored.
        settling_tolerance: The largest difference from the final output that counts as settled.
        t_end: The time of the final output. By default, it is that of the proved steady state.
        u, x0, dt, method, tolerance, max_time, bias, frozen, A_map, B_map, dtype, workers, device:
            As for `simulate`.

    Returns:
        The settling time, which is 0 if no output is ever outside the tolerance.

    Raises:
        CennError: If an argument is invalid, or the network does not settle, or there is no `t_end`
            although delayed feedback or a function of time precludes a steady state.
    """
    validate_number("settling_tolerance", settling_tolerance, above=0)
    options = SimulationOptions(
        x0=x0,
        t_end=t_end,
        dt=dt,
        method=method,
        tolerance=tolerance,
        max_time=max_time,
        bias=bias,
        frozen=frozen,
        A_map=A_map,
        B_map=B_map,
        dtype=dtype,
        workers=workers,
        device=device,
    )
    stepper = Simulation(template, u, options).stepper
    # An explicit stepper disables the steady-state steppers, whose times are not accurate.
    options = replace(options, method=stepper.method, dt=stepper.dt)
    simulation = Simulation(template, u, options)
    final = (
        simulation.advance_to_steady_state() if t_end is None else simulation.advance_to_time(t_end)
    )
    if final.problem:
        raise CennError(final.problem)

    def is_unsettled(result: Result) -> bool:
        return bool(abs(result.output - final.output).max() > settling_tolerance)

    simulation, start = Simulation(template, u, options), None
    for step in range(math.ceil(final.time / stepper.dt)):
        if is_unsettled(simulation.advance_to_time(step * stepper.dt)):
            start = step * stepper.dt
    if start is None:
        return 0.0
    stop = min(start + stepper.dt, final.time)
    if template.output == "sign":  # A discrete-time network has no state between its steps.
        return stop
    # Times within one step may come in any order, since each is a remainder on a fork.
    simulation = Simulation(template, u, options)
    for _ in range(_BISECTION_COUNT):
        middle = (start + stop) / 2
        start, stop = (
            (middle, stop) if is_unsettled(simulation.advance_to_time(middle)) else (start, middle)
        )
    return stop


def estimate_lyapunov_exponent(
    template: Template | LayeredTemplate,
    u: Signal | None = None,
    x0: ArrayLike | None = None,
    t_end: float = 3000.0,
    *,
    dt: float | None = None,
    method: str | None = None,
    bias: Signal | None = None,
    frozen: ArrayLike | None = None,
) -> float:
    """Return the largest Lyapunov exponent of the orbit from `x0`. A positive one indicates chaos.

    Pairs of nearby orbits are followed in float64, and the distance within each pair is restored
    at short intervals. The result is the mean rate at which the logarithm of that distance grows.

    Args:
        template: The template, in continuous time.
        t_end: The length of the run, of which the first tenth is not counted.
        dt: The step size. By default `template.dt` or, if that is None, a sixteenth of the
            default of `simulate`.
        u, x0, method, bias, frozen: As for `simulate`, on the CPU.

    Returns:
        The exponent per unit of time. It is -inf if all nearby orbits merge in a finite time.

    Raises:
        CennError: If an argument is invalid, or the network is too large, or it diverges.
    """
    validate_number("t_end", t_end, above=0)
    options = SimulationOptions(x0=x0, dt=dt, method=method, bias=bias, frozen=frozen, dtype=float)
    model = Model.from_template(validate_template(template))
    features = list_unsupported_features(model, options) + ['output="sign"'] * model.is_discrete
    if math.prod(find_state_format(template, u, options)[0]) > MAX_LYAPUNOV_CELLS:
        features.append(f"more than {MAX_LYAPUNOV_CELLS:,} cells")
    if features:
        raise UsageError(
            f"The Lyapunov exponent is not estimated for a network with {features[0]}."
        )
    stepper = make_transient_stepper(model, method or template.method, dt or template.dt)
    if not (dt or template.dt):
        stepper = stepper._replace(dt=stepper.dt / _STEP_DIVISOR)
    validate_step_count(t_end, stepper.dt)

    sweep = make_sweep([template] * LANE_COUNT, u, options, stepper)
    # Each pair starts from a different point, so that on a chaotic attractor they are independent.
    perturbations = np.random.default_rng(0).uniform(-1, 1, (LANE_COUNT, *sweep.shape))
    if (free := validate_cpu_arguments(template, u, options).inputs.free) is not None:
        perturbations *= free
    distance = _PAIR_DISTANCE * max(1, np.abs(sweep.state).max())
    sweep.state += distance * perturbations
    sweep.rescale_pairs(distance)
    interval_count = math.ceil(t_end * model.eigenvalue_bound / _MAX_LOG_GROWTH)
    interval = stepper.dt * math.ceil(t_end / interval_count / stepper.dt)
    log_growths = []
    for time in interval * np.arange(1, math.ceil(t_end / interval) + 1):
        (states,) = sweep.iter_states(stepper, np.array([time]))
        if not (magnitude := np.abs(states).max()) <= MAX_STATE:
            raise make_divergence_error(time)
        previous_distance, distance = distance, _PAIR_DISTANCE * max(1, magnitude)
        with np.errstate(divide="ignore"):
            log_growths.append(np.log(sweep.rescale_pairs(distance) / previous_distance))
    return float(np.mean(log_growths[int(_TRANSIENT_FRACTION * len(log_growths)) :]) / interval)
