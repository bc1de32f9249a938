"""Least squares on the simulated output, for grey targets.

The perceptron rule holds the neighbours' outputs fixed, so it ignores how they depend on the
weights. Finite differences of the simulation include that dependence.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import scipy  # Its `optimize` loads on first use, which most fits never reach.

from cenn.learning.fit import Fit
from cenn.learning.parameterization import CENTRE, TINY_WEIGHT, Parameterization
from cenn.learning.training_data import TrainingPair, sample_cells
from cenn.learning.training_loop import Schedule, record_path
from cenn.templates.template import Template
from cenn.typing import FloatArray

MAX_WORK = 3 * 10**11  # In cells times steps times weights, for one parameterization.
_MAX_ITERATIONS = 30
_JACOBIAN_ELEMENT_COUNT = 2**22
_DIFFERENCE_STEP = 1e-4  # Well above the error of a float32 steady state.
_MAX_GAIN = 0.99  # Below 1, the steady state is unique, and is reached in bounded time.
_MIN_IMPROVEMENT = 1e-3  # Relative to the loss.


def iter_refined_fits(
    candidates: Sequence[Parameterization],
    pairs: Sequence[TrainingPair],
    schedule: Schedule,
    rng: np.random.Generator,
) -> Iterator[Fit]:
    """Yield a fit for each of `candidates`. Each starts from the one before."""
    # The first starts from the identity. On smooth inputs the perceptron rule's B is very large,
    # and least squares would stay near it.
    start = Template(np.zeros(candidates[0].shape), 1, 0)
    for params in candidates:
        path = _minimize_error(params, params.extract_weights(start), pairs, schedule, rng)
        yield (fit := record_path("least_squares", params, pairs, path))
        start = fit.template


def _minimize_error(
    params: Parameterization,
    start: FloatArray,
    pairs: Sequence[TrainingPair],
    schedule: Schedule,
    rng: np.random.Generator,
) -> list[FloatArray]:
    """Return `start` and the weights after each iteration."""
    is_transient = params.base.duration is not None
    # In a steady state, A's centre only rescales the other weights.
    is_free = (np.arange(len(start)) != CENTRE) | is_transient
    samples = sample_cells(pairs, _JACOBIAN_ELEMENT_COUNT // len(start), rng)
    path, work = [start], 0

    def make_weights(variables: FloatArray) -> FloatArray:
        weights = start.copy()
        weights[is_free] = variables + TINY_WEIGHT
        return weights if is_transient else params.limit_gain(weights, _MAX_GAIN)

    def compute_residuals(variables: FloatArray) -> FloatArray:
        nonlocal work
        templates, residuals = params.make_templates(make_weights(variables)), []
        for pair, cells in zip(pairs, samples, strict=True):
            if work > MAX_WORK or schedule.has_expired:
                raise TimeoutError
            result = pair.simulate(templates)
            work += result.output.size * max(1, result.steps) * len(params.entries.terms)
            residuals.append((result.output - pair.target).ravel()[cells])
        return np.concatenate(residuals, dtype=np.float64)

    def record_iteration(intermediate_result: scipy.optimize.OptimizeResult) -> None:
        path.append(make_weights(intermediate_result.x))
        schedule.on_epoch(int(np.sum(np.abs(intermediate_result.fun) > pairs[0].tolerance)))

    with suppress(TimeoutError):
        scipy.optimize.least_squares(
            compute_residuals,
            start[is_free],
            lambda point: scipy.optimize.approx_fprime(point, compute_residuals, _DIFFERENCE_STEP),
            bounds=(params.get_lower_bounds()[is_free], np.inf),
            max_nfev=min(_MAX_ITERATIONS, schedule.epochs),
            ftol=_MIN_IMPROVEMENT,
            callback=record_iteration,
        )
    return path
