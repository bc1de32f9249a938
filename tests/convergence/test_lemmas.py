"""Lemma 1: the LMS update is the perceptron update, gated by the saturation."""

import numpy as np
import pytest

from cenn.learning.parameterization import Parameterization
from cenn.learning.rules.published import compute_correction
from cenn.learning.training_data import TrainingPair
from tests.convergence.paper import (
    compute_state,
    compute_update_sums,
    gather_neighbours,
    get_weights,
)
from tests.convergence.tasks import SEEDS, mask_to_cells

pytestmark = [pytest.mark.parametrize("seed", SEEDS), pytest.mark.parametrize("order", [1, 2])]


def settle_random_network(order, seed, scale, bias=0.0):
    """Settle a random network with feedback, on grey inputs with binary targets."""
    rng = np.random.default_rng(seed)
    params = Parameterization(order=order, bistable=False)
    vector = scale * rng.uniform(-1, 1, len(params.tie_counts)) / params.tie_counts
    vector[params.get_group_mask("A", "A2")] *= 0.005 / scale
    vector[params.get_group_mask("z")] = bias
    u = rng.uniform(-1, 1, (9, 11)).astype(np.float32)
    pair = TrainingPair(u[None], mask_to_cells(rng.random(u.shape) < 0.5))
    return params, vector, pair, pair.simulate(params.make_templates(vector))


def test_perceptron_update_matches_published_formula(order, seed):
    params, _, pair, result = settle_random_network(order, seed, scale=0.5)
    pair.target[::2] = np.clip(
        result.output[::2] + 0.01, -1, 1
    )  # Within the tolerance, but inexact.
    (update,) = params.make_templates(compute_correction(params, pair, result.output, gated=False))
    y, u = gather_neighbours(result.output), gather_neighbours(pair.inputs[0])
    expected = compute_update_sums(pair.target - result.output, y, u)
    for group, actual in get_weights(update).items():
        np.testing.assert_allclose(actual, expected[group], atol=1e-4)


def test_lms_equals_perceptron_in_linear_region(order, seed):
    params, _, pair, result = settle_random_network(order, seed, scale=0.02)
    assert np.abs(result.state).max() < 1
    lms, perceptron = (
        compute_correction(params, pair, result.output, gated) for gated in (True, False)
    )
    assert np.abs(lms).min() > 0
    np.testing.assert_array_equal(lms, perceptron)


def test_lms_is_zero_in_saturation(order, seed):
    params, _, pair, result = settle_random_network(order, seed, scale=0.02, bias=3.0)
    assert np.abs(result.state).min() > 1
    assert not compute_correction(params, pair, result.output, gated=True).any()
    assert compute_correction(params, pair, result.output, gated=False).any()


def test_lms_is_negative_gradient_of_squared_error(order, seed):
    """The gradient is taken with the neighbours' outputs held constant."""
    params, vector, pair, result = settle_random_network(order, seed, scale=1.0 / order)
    assert 0.1 < np.mean(np.abs(result.state) > 1) < 0.9
    y, u = gather_neighbours(result.output), gather_neighbours(pair.inputs[0])

    def compute_loss(vector):
        state = compute_state(*params.make_templates(vector), y, u)
        return np.sum((pair.target - np.clip(state, -1, 1)) ** 2) / 2

    steps = 1e-6 * np.eye(len(vector))
    slopes = (
        np.array([compute_loss(vector + step) - compute_loss(vector - step) for step in steps])
        / 2e-6
    )
    lms = compute_correction(params, pair, result.output, gated=True)
    np.testing.assert_allclose(lms, -slopes / params.tie_counts, atol=1e-4)
