"""State feedback, time constants, and the output and nonlinear terms of coupled layers."""

import gc

import numpy as np
import pytest
from scipy.linalg import expm

from cenn import CennError, LayeredTemplate, Nonlinear, Template, load_template, simulate
from cenn.simulation import describe_stability, model
from tests import naive
from tests.simulation.test_stepping import BOUNDARIES, assert_matches_reference

POINTS = [(-1, 0.2), (0, -0.1), (0.5, 0.3)]


def assert_layers_match_reference(template, shape, rng, method="rk4"):
    u = rng.uniform(-1, 1, (*shape, template.inputs))
    x0 = rng.uniform(-1, 1, (*shape, template.layers))
    result = simulate(template, u, x0, t_end=0.4, dt=0.1, method=method, frozen=x0 > 0.9)
    expected = naive.integrate(template, u, x0, 0.1, 4, method, frozen=x0 > 0.9)
    np.testing.assert_allclose(result.state, expected, atol=1e-12)
    np.testing.assert_allclose(result.output, naive.OUTPUTS[template.output](expected), atol=1e-12)


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize(("method", "shape"), [("euler", (641, 70)), ("rk4", (150, 190))])
def test_state_feedback_and_tau_match_reference(rng, boundary, method, shape):
    C = [[0, 0.4, 0], [-0.3, 0.2, 0], [0, 0, 0.5]]
    template = Template([[1, 2, 0]], 2, 0.1, C=C, tau=0.7, boundary=boundary)
    assert_matches_reference(template, shape, rng, 9, method, workers=3)


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_layered_terms_match_reference(rng, boundary):
    A, B, C, weights = rng.normal(0, 0.5, (4, 1, 3, 2, 2))
    C[..., 0] = 0  # Only the second layer reads states, but it reads those of both.
    terms = [Nonlinear(weights, POINTS, "u", "x"), Nonlinear([[1], [0], [2]], POINTS, "y", "u")]
    template = LayeredTemplate(
        A, B, [0.1, 0], boundary=boundary, C=C, tau=[1, 3], output="tanh", nonlinear=terms
    )
    assert_layers_match_reference(template, (130, 140), rng)


@pytest.mark.parametrize(
    "fields", [{"output": "tanh"}, {"output": "limiter"}, {"tau": np.linspace(1, 2, 9)}]
)
def test_many_layers_match_reference(rng, fields):
    template = LayeredTemplate(rng.normal(0, 0.3, (1, 1, 9, 9)), None, rng.normal(size=9), **fields)
    assert_layers_match_reference(template, (4, 5), rng, "euler")


def test_linear_state_feedback_matches_matrix_exponential():
    matrix, tau = np.array([[0.9, -2], [3, 1.2]]), np.array([0.5, 2])
    template = LayeredTemplate(None, None, [0, 0], C=matrix.T[None, None], tau=tau)
    expected = expm(4 * (matrix - np.eye(2)) / tau[:, None]) @ [3, -2]
    state = simulate(template, x0=[[[3.0, -2]]], t_end=4).state
    np.testing.assert_allclose(state[0, 0], expected, atol=1e-3)


def test_saturated_cell_with_state_feedback_is_not_locked():
    # At the start, the output and the target state are both above 1, but x decays to -2.
    result = simulate(Template(0, 0, -0.2, C=0.9), x0=np.full((1, 1), 50, np.float32))
    assert result.settled and result.state[0, 0] == pytest.approx(-2)


@pytest.mark.parametrize("t_end", [None, 500])
def test_unbounded_state_is_reported_as_diverged(t_end):
    template = Template(0, 0, 0, C=2)
    assert simulate(template, x0=[[1.0]], t_end=t_end).status == "diverged"
    assert describe_stability(template).startswith("Not known")


@pytest.mark.parametrize("name", ["hole_fill", "ccd_horizontal", "diffusion_anchored"])
@pytest.mark.parametrize("tau", [1e-3, 1e4])
def test_tau_does_not_change_steady_state(rng, name, tau):
    template, u = load_template(name), np.sign(rng.normal(size=(9, 10))).astype(np.float32)
    result = simulate(template.replace(tau=tau), u)
    assert result.settled
    np.testing.assert_allclose(result.output, simulate(template, u).output, atol=1e-5)


def test_template_supplies_default_step_and_method():
    template = Template(0, 0, 1, duration=1, dt=0.5, method="euler")
    assert simulate(template, [[0.0]]).state[0, 0] == 0.75
    assert simulate(template, [[0.0]], dt=1).state[0, 0] == 1


def test_strided_template_rejects_tau():
    template = LayeredTemplate(None, np.ones((2, 2, 1, 1)), [0], stride=2, tau=2)
    with pytest.raises(CennError, match="require stride=1"):
        simulate(template, np.zeros((4, 4)))


def test_model_cache_neither_modifies_nor_outlives_template():
    template = Template(2, 1, 0)
    attributes, key = set(vars(template)), id(template)
    simulate(template, [[0.5]])
    assert set(vars(template)) == attributes and key in model._MODEL_CACHE
    del template
    gc.collect()
    assert key not in model._MODEL_CACHE
