"""Kernels that treat each cell as a perceptron: its input pattern, weight update and step size."""

import numpy as np

from cenn.kernels.runtime.jit import kernel
from cenn.typing import Array, FloatArray, IntArray

_reduction_kernel = kernel(fastmath={"reassoc", "contract"}, _nrt=False)


@kernel(_nrt=False)
def gather_patterns(
    fields: FloatArray,
    offsets: IntArray,
    cell_offsets: IntArray,
    own_outputs: FloatArray,
    contrasts: FloatArray,
    terms: IntArray,
    values: FloatArray,
    patterns: FloatArray,
) -> None:
    """Add to each cell's row of `patterns` the feature that each weight multiplies.

    For each cell, `values` is filled with 1 and then its neighbours in each flat array of `fields`:
    first the outputs, then the inputs. `own_outputs` replaces the cell's own output. If `contrasts`
    is not empty, each input is taken relative to the cell's own input and scaled by its contrast.
    A row of `terms` holds two indices into `values`, and the index of their product's weight.
    """
    neighbour_count = len(offsets)
    values[0] = 1
    for row in range(len(cell_offsets)):
        for field in range(len(fields)):
            window = fields[field, cell_offsets[row] :]
            origin, contrast = 0.0, 1.0
            if field > 0 and len(contrasts):
                origin = np.float64(window[offsets[neighbour_count // 2]])
                contrast = contrasts[field - 1]
            for p in range(neighbour_count):
                values[1 + field * neighbour_count + p] = (window[offsets[p]] - origin) * contrast
        values[1 + neighbour_count // 2] = own_outputs[row]
        for term in range(len(terms)):
            patterns[row, terms[term, 2]] += values[terms[term, 0]] * values[terms[term, 1]]


@_reduction_kernel
def add_corrections(
    patterns: FloatArray, errors: FloatArray, gates: Array, update: FloatArray
) -> None:
    """Add Σ `gates` * `errors` * `patterns` over the cells to `update`. `errors` holds d - y."""
    for row in range(len(patterns)):
        scaled_error = gates[row] * errors[row]
        if scaled_error != 0:
            for weight in range(len(update)):
                update[weight] += scaled_error * patterns[row, weight]


@_reduction_kernel
def find_learning_rate(
    states: FloatArray,
    state_changes: FloatArray,
    targets: FloatArray,
    counts: Array,
    decay_slope: float,
    decay_curvature: float,
    max_rate: float,
) -> float:
    """Return the rate, at most `max_rate`, at which the gradient along an update is zero.

    The update changes `states` by `rate * state_changes`. Weight decay adds
    `decay_slope + rate * decay_curvature` to the gradient.
    """
    low, high, rate = 0.0, max_rate, min(1.0, max_rate)
    for _ in range(40):
        negative_gradient, curvature = -decay_slope - rate * decay_curvature, decay_curvature
        for row in range(len(states)):
            x = states[row] + rate * state_changes[row]
            y = min(max(x, -1.0), 1.0)
            negative_gradient += counts[row] * (targets[row] - y) * state_changes[row]
            curvature += counts[row] * (x == y) * state_changes[row] ** 2
        if negative_gradient > 0:
            low = rate
        else:
            high = rate
        newton_rate = min(rate + negative_gradient / curvature, max_rate)
        if abs(newton_rate - rate) <= 1e-6 * rate:
            break
        rate = (
            newton_rate
            if low < newton_rate < high or newton_rate == high == max_rate > rate
            else (low + high) / 2
        )
    return rate
