"""The perceptron rule with no rate to tune: each update is multiplied by an inverse covariance."""

import numpy as np

from cenn.kernels.cells.perceptron import add_corrections, find_learning_rate
from cenn.learning.parameterization import BIAS, CENTRE, Parameterization
from cenn.learning.training_data import PatternSet
from cenn.learning.training_loop import SolverPath
from cenn.typing import BoolArray, FloatArray

_MAX_UPDATES = 200
_MAX_RATE = 1e3
_DECAY = 1e-7  # Only large enough to break ties among exact solutions.
_PRUNE_THRESHOLD = 0.02  # Relative to a margin of 1.


def minimize_loss(
    pattern_set: PatternSet,
    weights: FloatArray,
    decay: FloatArray,
    lower_bounds: FloatArray,
    fixed: BoolArray,
    path: SolverPath | None = None,
) -> FloatArray:
    """Iterate Δw = α C⁻¹ (Σ (d - y) pattern - `decay` w), y = clip(w · pattern), to convergence.

    C is the covariance of the patterns that are still in error. The loss is convex, so its
    minimum is unique, and tends to the maximum-margin solution as `decay` tends to 0. No weight
    goes below `lower_bounds`, and those in the mask `fixed` do not change. Each step is
    appended to `path`.
    """
    patterns, targets, counts = pattern_set
    for _ in range(_MAX_UPDATES):
        states = patterns @ weights
        errors = targets - np.clip(states, -1, 1)
        negative_gradient = -decay * weights
        add_corrections(patterns, errors, counts, negative_gradient)
        covariance = _compute_covariance(pattern_set, states, errors) + np.diag(decay)
        at_bound = weights <= lower_bounds
        update = _solve_whitened_update(
            negative_gradient, covariance, fixed | at_bound & (negative_gradient <= 0), at_bound
        )
        if update @ negative_gradient <= 1e-6 * (counts @ errors**2 + decay @ weights**2):
            break
        if path is not None:
            path.append((weights, pattern_set.count_errors(errors)))
        decreasing = update < 0
        max_step = np.min(
            (lower_bounds - weights)[decreasing] / update[decreasing], initial=_MAX_RATE
        )
        decay_slope, decay_curvature = decay @ (weights * update), decay @ update**2
        rate = find_learning_rate(
            states, patterns @ update, targets, counts, decay_slope, decay_curvature, max_step
        )
        weights = weights + rate * update
        weights = np.where(weights < lower_bounds + 1e-12, lower_bounds, weights)
    return weights


def solve_max_margin(
    params: Parameterization,
    pattern_set: PatternSet,
    weights: FloatArray,
    path: SolverPath | None = None,
) -> FloatArray:
    """Return the minimum-norm weights that satisfy `pattern_set`, or those of least error."""
    fixed = np.zeros(len(weights), bool)
    for decay in _make_decay(params), _make_decay(params) * 1e-5:
        weights = minimize_loss(pattern_set, weights, decay, params.get_lower_bounds(), fixed, path)
        errors = pattern_set.compute_errors(weights)
        # Grey inputs may leave so narrow a margin that even this decay is what causes the errors.
        if np.abs(errors).max() < 0.5 or pattern_set.counts @ errors**2 > 1e3 * decay @ weights**2:
            break
    return weights


def solve_sparse(
    params: Parameterization,
    pattern_set: PatternSet,
    weights: FloatArray,
    path: SolverPath | None = None,
) -> FloatArray:
    """Return sparse, rounded weights with about the margin of `weights`. They generalise better."""
    if not (params.bistable and weights.any()):
        return weights
    sparse, fixed = weights, np.zeros(len(weights), bool)
    for _ in range(6):
        # Small weights decay faster, which minimises the L1 norm rather than the L2 norm.
        magnitudes = np.abs(sparse) / np.abs(sparse).max() + 1e-4
        sparse = minimize_loss(
            pattern_set,
            sparse * ~fixed,
            _make_decay(params) / magnitudes,
            params.get_lower_bounds(),
            fixed,
            path,
        )
        fixed = np.abs(sparse) < _PRUNE_THRESHOLD
    sparse = np.round(sparse, 2) + 0.0
    keeps_margin = (
        pattern_set.compute_margins(sparse)
        > np.minimum(pattern_set.compute_margins(weights), 1) - 0.5
    ).all()
    return sparse if keeps_margin else weights


def _make_decay(params: Parameterization) -> FloatArray:
    decay = _DECAY * params.tie_counts
    decay[BIAS] /= 100
    decay[CENTRE] *= 2  # Prefer solutions without hysteresis.
    return decay


def _compute_covariance(
    pattern_set: PatternSet, states: FloatArray, errors: FloatArray
) -> FloatArray:
    linear = np.abs(states) <= 1
    rows = np.flatnonzero(linear | (errors != 0))
    # In saturation the error grows more slowly than the state's deviation from the target.
    deviations = pattern_set.targets[rows] - states[rows]
    slopes = np.divide(errors[rows], deviations, out=np.ones(len(rows)), where=~linear[rows])
    scaled = pattern_set.patterns[rows]
    scaled *= np.sqrt(slopes * pattern_set.counts[rows])[:, None]
    return scaled.T @ scaled


def _solve_whitened_update(
    negative_gradient: FloatArray, covariance: FloatArray, fixed: BoolArray, at_bound: BoolArray
) -> FloatArray:
    """Solve C⁻¹ `negative_gradient` for the free weights, fixing any that would cross its bound."""
    while True:
        update, free = np.zeros(len(negative_gradient)), np.flatnonzero(~fixed)
        block = covariance[free[:, None], free]
        block.flat[:: len(free) + 1] *= 1 + 1e-13  # Prevents singularity from rounding.
        update[free] = np.linalg.solve(block, negative_gradient[free])
        crossing = at_bound & (update < 0)
        if not crossing.any():
            return update
        fixed = fixed | crossing
