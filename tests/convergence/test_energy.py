"""Under the feedback that `stable` allows, the Lyapunov energy never rises."""

import numpy as np
import pytest

import cenn
from cenn.learning.parameterization import Parameterization
from cenn.simulation.analysis import has_symmetric_feedback
from tests.convergence.tasks import SEEDS, WAVES

pytestmark = pytest.mark.parametrize("seed", SEEDS)


def compute_energy_changes(template, rng):
    """Return the differences of the energy between consecutive frames of a transient."""
    u, x0 = rng.uniform(-1, 1, (2, 12, 12))
    frames = cenn.transient(template, u, np.linspace(0, 8, 41), x0)
    return np.diff([cenn.energy(template, u, frame.output) for frame in frames])


@pytest.mark.parametrize("order", [1, 2])
def test_energy_never_rises_for_stable_weights(order, seed):
    rng = np.random.default_rng(seed)
    params = Parameterization(order=order, stable=True, boundary="periodic")
    (template,) = params.make_templates(rng.normal(0, 0.3, len(params.tie_counts)))
    assert has_symmetric_feedback(template)
    assert order == 1 or template.A2.any()
    changes = compute_energy_changes(template, rng)
    assert changes.max() <= 1e-9
    assert changes.sum() < -1


def test_energy_never_rises_for_learned_template(seed):
    rng = np.random.default_rng(seed)
    fit = cenn.learn_template(
        *WAVES["hole filling"].sample_pairs(rng), stable=True, symmetry="none"
    )
    assert fit.converged
    assert has_symmetric_feedback(fit.template)
    assert compute_energy_changes(fit.template, rng).max() <= 1e-9


def test_energy_can_rise_for_asymmetric_feedback(seed):
    rotating = cenn.Template([[0, 0, 0], [2, 1.5, -2], [0, 0, 0]], 0, 0, boundary="periodic")
    assert compute_energy_changes(rotating, np.random.default_rng(seed)).max() > 0.01
