"""Simulated trajectories, compared with naive NumPy and with SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cenn import Nonlinear, Template, load_template, simulate, transient
from cenn.simulation.grids.cpu import CpuGrid
from tests import naive

BOUNDARIES = [0.3, "zero_flux", "periodic"]


def make_dense_template(rng, A_shape=(3, 3), B_shape=(3, 3), **options):
    return Template(
        rng.normal(size=A_shape) / np.prod(A_shape) ** 0.5,
        rng.normal(size=B_shape) / 3,
        0.1,
        **options,
    )


def assert_matches_reference(
    template, shape, rng, steps=5, method="euler", dtype="float32", **options
):
    u, x0 = rng.uniform(-1, 1, (2, *shape))
    result = simulate(
        template, u, x0, t_end=steps / 10, dt=0.1, method=method, dtype=dtype, **options
    )
    options.pop("workers", None)
    expected = naive.integrate(template, u, x0, 0.1, steps, method, **options)
    tolerance = 500 * np.finfo(dtype).eps
    assert (result.status, result.steps, result.state.dtype) == ("reached_time", steps, dtype)
    np.testing.assert_allclose(result.state, expected, atol=tolerance)
    np.testing.assert_allclose(
        result.output, naive.OUTPUTS[template.output](expected), atol=tolerance
    )


@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    boundary=st.sampled_from(BOUNDARIES),
    method=st.sampled_from(["euler", "heun", "rk4"]),
    dtype=st.sampled_from(["float32", "float64"]),
    steps=st.integers(0, 12),
    seed=st.integers(0, 999),
)
def test_small_grid_matches_reference(shape, boundary, method, dtype, steps, seed):
    rng = np.random.default_rng(seed)
    assert_matches_reference(
        make_dense_template(rng, boundary=boundary), shape, rng, steps, method, dtype
    )


@pytest.mark.parametrize("boundary", BOUNDARIES)
@pytest.mark.parametrize(
    ("A_shape", "B_shape", "shape", "steps"),
    [
        ((3, 3), (3, 3), (641, 561), 27),
        ((3, 3), (3, 3), (3, 9000), 27),
        ((5, 5), (1, 7), (200, 131), 14),
        ((5, 5), (1, 7), (1, 2), 3),
        ((5,), (3,), (20011,), 40),
        ((3, 3, 3), (3, 3, 3), (19, 37, 101), 3),
    ],
    ids=["tiles", "strip", "radius 2", "wider than the image", "signal", "volume"],
)
def test_result_matches_reference_across_tiles_and_rounds(
    rng, A_shape, B_shape, shape, steps, boundary
):
    assert_matches_reference(
        make_dense_template(rng, A_shape, B_shape, boundary=boundary), shape, rng, steps, workers=3
    )


@settings(max_examples=15)
@given(
    shape=st.tuples(st.integers(130, 170), st.integers(250, 400)),
    boundary=st.sampled_from(BOUNDARIES),
    method=st.sampled_from(["euler", "heun"]),
    steps=st.integers(1, 16),
)
def test_result_matches_reference_across_subtiles(shape, boundary, method, steps):
    rng = np.random.default_rng(0)
    assert_matches_reference(
        make_dense_template(rng, boundary=boundary), shape, rng, steps, method, workers=1
    )


def test_rk4_matches_reference_across_tiles(rng):
    assert_matches_reference(
        make_dense_template(rng, boundary="zero_flux"), (170, 190), rng, 8, "rk4", workers=2
    )


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_second_order_terms_match_reference(rng, boundary):
    A2, B2 = rng.normal(0, 0.1, (2, 3, 3, 3, 3))
    assert_matches_reference(
        make_dense_template(rng, A2=A2, B2=B2, boundary=boundary), (9, 21), rng
    )


def test_a2_indices_select_multiplied_neighbours():
    A2 = np.zeros((3, 3, 3, 3))
    A2[0, 0, 1, 2] = 1
    x0 = np.array([[0.5, 0, 0], [0, 0, 0.25], [0, 0, 0]])
    result = simulate(Template(0, 0, 0, A2, boundary=0), x0, x0, t_end=1, dt=1, method="euler")
    assert result.state[1, 1] == 0.5 * 0.25


@pytest.mark.parametrize("output", ["tanh", "sign", "limiter"])
def test_output_functions_match_reference_with_bias_and_frozen_cells(rng, output):
    bias, frozen = rng.uniform(-3, 3, (8, 9)), rng.random((8, 9)) < 0.3
    template = make_dense_template(rng, output=output)
    assert_matches_reference(template, (8, 9), rng, 6, "heun", "float64", bias=bias, frozen=frozen)


def test_nonlinear_terms_match_reference_across_tiles(rng):
    points = [(-1, 0.2), (0, -0.1), (0.5, 0.3)]
    terms = [
        Nonlinear([[1, 0, 0], [0, 0, 2], [0, -1, 0]], points, "y", "y"),
        Nonlinear([[1], [0], [0], [0], [2]], points, "u", "x"),
        Nonlinear([[1, 0.5, 0]], points, "y", "u"),
    ]
    template = Template(1, 0, 0, boundary="zero_flux", nonlinear=terms)
    assert_matches_reference(template, (150, 160), rng, 14, workers=2)


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("heun", 2), ("rk4", 4)])
def test_method_has_expected_convergence_order(rng, method, order):
    u, x0 = rng.uniform(-0.1, 0.1, (2, 4, 5))  # in the linear region, where the rate is smooth
    template = make_dense_template(rng, boundary="periodic")
    expected = naive.integrate_with_scipy(template, u, x0, 1)
    results = (simulate(template, u, x0, t_end=1, dt=dt, method=method) for dt in (1 / 16, 1 / 32))
    coarse_error, fine_error = (np.abs(result.state - expected).max() for result in results)
    assert np.log2(coarse_error / fine_error) == pytest.approx(order, abs=0.15)


def test_default_step_matches_solve_ivp_through_saturation(rng):
    u, x0 = rng.uniform(-1, 1, (2, 3, 4))
    template = Template(rng.normal(0, 1.5, (3, 3)), rng.normal(size=(3, 3)), 0.2)
    np.testing.assert_allclose(
        simulate(template, u, x0, t_end=3).state,
        naive.integrate_with_scipy(template, u, x0, 3),
        atol=2e-3,
    )


def test_last_step_is_truncated_to_t_end():
    result = simulate(Template(0, 0, 1), [[0.0]], t_end=0.25, dt=0.1, method="euler")
    assert (result.time, result.steps) == (0.25, 3)
    assert result.state[0, 0] == pytest.approx(1 - 0.9 * 0.9 * 0.95)


def test_state_is_bit_identical_for_any_worker_count(rng):
    template, u = make_dense_template(rng), rng.uniform(-1, 1, (300, 400)).astype(np.float32)
    serial_state, *parallel_states = (
        simulate(template, u, u, t_end=6, dt=0.1, method="euler", workers=n).state
        for n in (1, 2, 7)
    )
    assert all(np.array_equal(serial_state, state) for state in parallel_states)


@pytest.mark.parametrize("boundary", [-1, "zero_flux", "periodic"])
def test_skipping_inactive_cells_is_bit_identical(rng, monkeypatch, boundary):
    u = np.where(rng.random((403, 603)) < 0.7, 1, -1).astype(np.float32)
    marker = np.full_like(u, -1)
    marker[-12:, -12:] = u[-12:, -12:]
    template, fractions = load_template("recall").replace(boundary=boundary), []
    run_round = CpuGrid._run_round
    monkeypatch.setattr(
        CpuGrid, "_run_round", lambda *args: fractions.append(run_round(*args)) or fractions[-1]
    )
    result = simulate(template, u, marker, t_end=150, dt=1, method="euler")
    assert min(fractions) < 0.2
    monkeypatch.setattr(CpuGrid, "skips_inactive_cells", False)
    assert np.array_equal(
        result.state, simulate(template, u, marker, t_end=150, dt=1, method="euler").state
    )


def test_transient_matches_separate_simulations(rng):
    template, u = make_dense_template(rng), rng.uniform(-1, 1, (6, 7))
    snapshots = list(transient(template, u, [0, 0.5, 0.5, 2, 3], u, dt=0.25))
    assert [snapshot.time for snapshot in snapshots] == [0, 0.5, 0.5, 2, 3]
    for snapshot in snapshots:
        assert np.array_equal(
            snapshot.state, simulate(template, u, u, t_end=snapshot.time, dt=0.25).state
        )


def test_simulate_does_not_modify_or_alias_inputs(rng):
    u = rng.uniform(-1, 1, (5, 6))
    original = u.copy()
    for t_end in 0, 40:
        simulate(make_dense_template(rng), u, u, t_end=t_end, dt=0.1).state[:] = 9
    assert np.array_equal(u, original)
