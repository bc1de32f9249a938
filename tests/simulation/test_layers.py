"""Coupled layers on the stencil and convolution kernels, compared with NumPy and SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cenn import LayeredTemplate, energy, load_template, simulate, transient
from cenn.network import simulate_layers
from cenn.simulation import describe_stability
from cenn.simulation.grids.cpu import CpuGrid
from cenn.simulation.model import Model
from tests import naive

BOUNDARIES = [0.3, "zero_flux", "periodic"]
STENCIL_LAYER_COUNT, CONVOLUTION_LAYER_COUNT = 2, 9


def make_dense_template(rng, layer_count, input_count=3, feedback_scale=1.0, **options):
    A = rng.normal(0, feedback_scale / (9 * layer_count) ** 0.5, (3, 3, layer_count, layer_count))
    B = rng.normal(0, 0.3, (1, 3, input_count, layer_count))
    template = LayeredTemplate(A, B, rng.normal(0, 0.2, layer_count), **options)
    assert Model.from_template(template).uses_stencil == (layer_count == STENCIL_LAYER_COUNT)
    return template


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize(
    ("layer_count", "shape", "method", "steps"),
    [
        (STENCIL_LAYER_COUNT, (311, 561), "euler", 4),
        (STENCIL_LAYER_COUNT, (120, 130), "rk4", 8),
        (CONVOLUTION_LAYER_COUNT, (13, 17), "rk4", 3),
        (CONVOLUTION_LAYER_COUNT, (13, 17), "euler", 30),
    ],
)
def test_layered_steps_match_reference(rng, layer_count, shape, method, steps, boundary):
    template, u = (
        make_dense_template(rng, layer_count, boundary=boundary),
        rng.uniform(-1, 1, (*shape, 3)),
    )
    x0, bias = rng.uniform(-1, 1, (2, *shape, layer_count))
    fields = {"bias": bias, "frozen": bias > 0.8} if method == "rk4" else {}
    options = {"t_end": steps / 10, "dt": 0.1, "method": method, "workers": 3}
    result = simulate(template, u, x0, **options, **fields)
    expected = naive.integrate(template, u, x0, 0.1, steps, method, **fields)
    np.testing.assert_allclose(result.state, expected, atol=1e-12)
    np.testing.assert_allclose(result.output, expected.clip(-1, 1), atol=1e-12)


@settings(max_examples=8)
@given(
    seed=st.integers(0, 999),
    layer_count=st.sampled_from([STENCIL_LAYER_COUNT, CONVOLUTION_LAYER_COUNT]),
)
def test_layered_steady_state_matches_solve_ivp(seed, layer_count):
    rng = np.random.default_rng(seed)
    template, u = (
        make_dense_template(rng, layer_count, feedback_scale=0.7),
        rng.uniform(-1, 1, (2, 3, 3)),
    )
    template = template.replace(
        A=template.A + np.pad([[np.eye(layer_count)]], [(1,), (1,), (0,), (0,)])
    )
    x0 = rng.uniform(-1, 1, (2, 3, layer_count))
    expected = naive.integrate_with_scipy(template, u, x0, 40, 1e-7)
    result = simulate(template, u, x0, max_time=200)
    if abs(naive.compute_rate(template, u, expected)).max() < 1e-5:
        assert result.settled
        np.testing.assert_allclose(result.state, expected, atol=1e-3)
    if result.settled:
        np.testing.assert_allclose(naive.compute_rate(template, u, result.state), 0, atol=1e-10)


@pytest.mark.parametrize("layer_count", [STENCIL_LAYER_COUNT, CONVOLUTION_LAYER_COUNT])
def test_damped_oscillator_decays_without_input(layer_count):
    A = np.zeros((1, 1, layer_count, layer_count))
    A[0, 0, :2, :2] = [[0.9, 2], [-2, 0.9]]
    template, x0 = (
        LayeredTemplate(A, None, np.zeros(layer_count)),
        np.full((1, 1, layer_count), 0.5),
    )
    result = simulate_layers(template, x0=x0)
    assert result.settled and abs(result.state).max() < 1e-12
    assert abs(simulate_layers(template, x0=x0, steps=3000).state).max() < 0.1


def test_wave_propagates_through_maze_in_both_layers(monkeypatch):
    u = -np.ones((161, 161), np.float32)
    u[:41:2], u[41:], u[:, [0, -1]], u[1, 0] = 1, 1, 1, -1
    u[2:39:4, -2] = u[4:39:4, 1] = -1
    hole_fill = load_template("hole_fill")
    A, B = np.zeros((3, 3, 2, 2)), np.zeros((3, 3, 1, 2))
    A[..., 1, 1], A[1, 1, 1, 0], B[..., 0, 1] = hole_fill.A, 1, hole_fill.B
    fractions, run_round = [], CpuGrid._run_round
    monkeypatch.setattr(
        CpuGrid, "_run_round", lambda *args: fractions.append(run_round(*args)) or fractions[-1]
    )
    result = simulate(LayeredTemplate(A, B, [0, hole_fill.z], 1), u, workers=2)
    assert result.settled and result.time > 3000 and min(fractions) < 0.2
    assert np.array_equal(result.output, np.dstack([u, u]))


def test_layered_template_preserves_duration_and_initial_state(rng):
    u, diffusion = rng.uniform(-1, 1, (5, 6)), load_template("diffusion")
    result = simulate_layers(LayeredTemplate.of(diffusion), u)
    assert result.time == diffusion.duration
    assert np.array_equal(result.state[..., 0], simulate(diffusion, u).state)
    assert LayeredTemplate.of(load_template("recall")).initial == "required"


@pytest.mark.parametrize("layer_count", [STENCIL_LAYER_COUNT, CONVOLUTION_LAYER_COUNT])
def test_layered_energy_decreases_at_analytical_rate(rng, layer_count):
    template, u = (
        make_dense_template(rng, layer_count, feedback_scale=2, boundary=0.5),
        rng.uniform(-1, 1, (4, 5, 3)),
    )
    assert "symmetric" not in describe_stability(template)
    template = template.replace(A=template.A + template.A[::-1, ::-1].swapaxes(2, 3))
    assert "symmetric" in describe_stability(template)
    x0 = rng.uniform(-0.5, 0.5, (4, 5, layer_count))
    before, after = (snapshot.output for snapshot in transient(template, u, [0, 1e-6], x0))
    energy_decrease = energy(template, u, before) - energy(template, u, after)
    assert energy_decrease == pytest.approx(
        np.sum(naive.compute_rate(template, u, x0) * (after - before)), rel=1e-4
    )
