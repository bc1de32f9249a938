"""Networks on which naive stopping criteria and step sizes fail."""

from copy import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cenn import Chain, LayeredTemplate, Template, energy, load_template, simulate, transient
from cenn.simulation import describe_stability, model
from tests import naive
from tests.simulation.settling import CASES, HEAT, assert_settles

CHAOS = [[3.5, -1, 0], [-1.5, 1.5, 4], [-1, 1.5, -4]]


@pytest.fixture(params=["cpu", "planes", "channels", "dask"])
def simulate_on_grid(request, monkeypatch):
    """Return a `simulate` function for single-layer templates, on each CPU grid type."""

    def simulate_as_layered(template, u, x0=None, **options):
        result = simulate(LayeredTemplate.of(template), u, x0, **options)
        return replace(result, output=result.output[..., 0], state=result.state[..., 0])

    if request.param == "dask":
        da = pytest.importorskip("dask.array")
        return lambda template, u, *x0, **options: simulate(
            template, da.from_array(u), *x0, **options
        )
    if request.param == "channels":
        monkeypatch.setattr(model, "MAX_STENCIL_LAYERS", 0)
    return simulate if request.param == "cpu" else simulate_as_layered


@pytest.mark.parametrize("case", CASES)
def test_defaults_reach_steady_state_in_float32(simulate_on_grid, case):
    assert_settles(case, "float32", simulate_on_grid)


@pytest.mark.parametrize("case", CASES)
def test_defaults_reach_steady_state_in_float64(case):
    assert_settles(case, "float64", simulate)


@pytest.mark.parametrize(
    ("A", "x0", "x_at_5"),
    [
        ([[2, 2, -2]], [[0.1, 0.1]], [[-0.755564, 2.23025]]),
        (
            CHAOS,
            [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]],
            [[-0.646505, -0.356856, -0.045365], [-4.19514, -2.742174, -2.588216]],
        ),
    ],
    ids=["cycle", "chaos"],
)
def test_oscillation_is_integrated_accurately_and_reaches_time_limit(A, x0, x_at_5):
    template, u = Template(A, 0, 0, boundary=0), np.zeros(np.shape(x0), np.float32)
    np.testing.assert_allclose(simulate(template, u, x0, t_end=5).state, x_at_5, atol=2e-3)
    result = simulate(template, u, x0)
    assert result.status == "time_limit"
    assert "did not settle" in result.problem and "oscillate" in result.problem


def test_drift_below_float32_precision_reaches_time_limit(simulate_on_grid):
    template = Template([[0.25, 0.5, 0.25]], 1, 0, boundary="zero_flux", initial=0.5)
    result = simulate_on_grid(template, np.full((1, 3), 1e-8, np.float32))
    assert result.status == "time_limit" and "oscillat" not in result.problem


def test_discrete_time_cycle_reaches_time_limit():
    oscillator = Template(-1, 0, 0, initial=1, output="sign")
    assert simulate(oscillator, np.zeros((200, 200), np.float32)).status == "time_limit"


@pytest.mark.parametrize("t_end", [None, 3000])
def test_unstable_dt_reports_divergence(simulate_on_grid, t_end):
    result = simulate_on_grid(
        Template(HEAT, 0, 0.1), np.zeros((3, 3), np.float32), dt=3, method="euler", t_end=t_end
    )
    assert result.status == "diverged"


def test_max_time_stops_run_without_reporting_oscillation(simulate_on_grid):
    result = simulate_on_grid(load_template("hole_fill"), -np.ones((99, 99)), max_time=7)
    assert (result.status, result.time) == ("time_limit", 7)
    assert "Increase the time limit" in result.problem and "oscillat" not in result.problem


@pytest.mark.parametrize("options", [{}, {"dt": 0.25, "method": "euler"}])
def test_default_time_limit_extends_while_wave_propagates(options):
    u = -np.ones((81, 81), np.float32)
    u[::2], u[:, [0, -1]], u[1, 0] = 1, 1, -1
    u[2:-1:4, -2] = u[4:-1:4, 1] = -1
    result = simulate(load_template("hole_fill"), u, **options)
    assert result.settled and result.time > 3000
    assert np.array_equal(result.output, u)


@given(A=st.sampled_from([-2, 0, 0.5, 1, 1.5, 3]), seed=st.integers(0, 999))
def test_closed_form_matches_integrated_steady_state(A, seed):
    rng = np.random.default_rng(seed)
    u, x0, bias = rng.uniform(-2, 2, (3, 4, 5))
    template, frozen = Template(A, rng.normal(0, 0.3, (3, 3)), 0.1), rng.random((4, 5)) < 0.2
    solved = simulate(template, u, x0, bias=bias, frozen=frozen)
    stepped = simulate(template, u, x0, bias=bias, frozen=frozen, dt=0.25, method="euler")
    assert solved.steps == 0 and stepped.settled
    np.testing.assert_allclose(solved.state, stepped.state, atol=1e-9)


@given(seed=st.integers(0, 999))
def test_settled_state_is_equilibrium(seed):
    rng = np.random.default_rng(seed)
    A, B = rng.normal(0, 0.5, (2, 3, 3))
    template, u = Template(A + np.flip(A), B, 0.1, initial="input"), rng.uniform(-1, 1, (5, 6))
    result = simulate(template, u)
    assert result.settled
    np.testing.assert_allclose(naive.compute_rate(template, u, result.state), 0, atol=1e-12)


@pytest.mark.parametrize("output", ["saturation", "tanh"])
def test_energy_decreases_at_analytical_rate(rng, output):
    A2 = np.zeros((3, 3, 3, 3))  # the gradient of y[i]² y[j] for horizontal neighbours
    A2[1, 1, 1, 2] = A2[1, 1, 1, 0] = 0.2
    A2[1, 2, 1, 2] = A2[1, 0, 1, 0] = 0.1
    template = Template(HEAT, rng.normal(size=(3, 3)), 0.1, A2, boundary=0.5, output=output)
    assert "symmetric" in describe_stability(template)
    u, x0 = rng.uniform(-0.5, 0.5, (2, 4, 5))
    before, after = transient(template, u, [0, 1e-6], x0)
    energy_decrease = energy(template, u, before.output) - energy(template, u, after.output)
    assert energy_decrease == pytest.approx(
        np.sum(naive.compute_rate(template, u, x0) * (after.output - before.output)), rel=1e-4
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("diffusion_anchored", "Globally stable"),
        ("edge", "uncoupled"),
        ("hole_fill", "symmetric"),
        ("shadow_diagonal", "unidirectional"),
        ("ccd_horizontal", "Not known"),
    ],
)
def test_describe_stability_classifies_library_templates(name, expected):
    assert expected in describe_stability(load_template(name))


def test_cyclic_chain_reaches_time_limit():
    assert simulate(Chain([load_template("not")], repeat=True), [[1.0]]).status == "time_limit"


def test_chain_passes_x0_to_step_that_requires_it():
    result = simulate(load_template("not,and"), [[1.0, 1, -1, -1]], [[1.0, -1, 1, -1]])
    assert result.output.tolist() == [[-1, -1, 1, -1]]
