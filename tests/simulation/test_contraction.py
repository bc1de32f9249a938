"""Contracting networks settle despite rounding, and runs end at their limits of time and steps."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import fft

from cenn import Template, UsageError, simulate
from tests import naive

CROSS = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])


def solve_periodic_equilibrium(A, drive):
    """Return the x that solves x = A*x + drive on a periodic grid, by diagonalising A."""
    impulse = np.zeros(drive.shape)
    impulse[0, 0] = 1
    response = np.tensordot(A.ravel(), naive.gather_neighbours(impulse, A.shape, "periodic"), 1)
    return fft.ifft2(fft.fft2(drive) / (1 - fft.fft2(response))).real


@settings(max_examples=40)
@given(
    self_feedback=st.sampled_from([-4, -0.5, 0, 0.6]),
    gain=st.sampled_from([0.3, 0.8, 0.99]),
    signs=st.sampled_from([[1], [-1], [-1, 1]]),
    is_bipartite=st.booleans(),
    shape=st.sampled_from([(5, 7), (64, 64), (128, 130)]),
    dtype=st.sampled_from(["float32", "float64"]),
    seed=st.integers(0, 999),
)
def test_contracting_template_settles_at_direct_solution(
    self_feedback, gain, signs, is_bipartite, shape, dtype, seed
):
    rng = np.random.default_rng(seed)
    A = rng.uniform(0.5, 1, (3, 3)) * rng.choice(signs, (3, 3)) * (CROSS if is_bipartite else 1)
    A[1, 1] = 0
    A *= gain * (1 - self_feedback) / np.abs(A).sum()
    A[1, 1] = self_feedback
    u = rng.uniform(-1, 1, shape).astype(dtype)
    solution = solve_periodic_equilibrium(A, u.astype(float))
    B = 0.9 / np.abs(solution).max()  # No cell saturates.
    result = simulate(Template(A, B, 0, boundary="periodic"), u)
    assert result.status == "settled"
    np.testing.assert_allclose(
        result.state, B * solution, atol=8 * np.finfo(dtype).eps / (1 - gain)
    )


@pytest.mark.parametrize("options", [{}, {"max_time": 1e5}, {"method": "euler", "dt": 1}])
@pytest.mark.parametrize(("weight", "B"), [(0.2, 0.2), (-0.2, 1)])
def test_rounding_cycle_of_contracting_template_is_settled(weight, B, options, rng):
    template, u = Template(weight * CROSS, B, 0), rng.uniform(-1, 1, (256, 256)).astype(np.float32)
    result = simulate(template, u, **options)
    assert result.status == "settled" and result.time < 1000
    np.testing.assert_allclose(naive.compute_rate(template, u, result.state), 0, atol=1e-6)


def test_oscillation_of_unstable_step_is_not_settled(rng):
    u = rng.uniform(-1, 1, (8, 8)).astype(np.float32)
    result = simulate(Template(-0.2 * CROSS, 0.1, 0), u, method="euler", dt=1.5)
    assert result.status == "time_limit" and result.oscillates


@pytest.mark.parametrize("max_time", [100_000, 100_001])
def test_exact_cycle_runs_to_max_time(max_time):
    oscillator = Template(-1, 0, 0, initial=1, output="sign")
    result = simulate(oscillator, np.zeros((200, 200), np.float32), max_time=max_time)
    assert (result.status, result.time, result.steps) == ("time_limit", max_time, max_time)
    assert result.oscillates and (result.output == (-1) ** max_time).all()


def test_stiff_template_is_refused_with_step_count(rng):
    with pytest.raises(UsageError, match=r"takes \d\.\de\+12 steps"):
        simulate(Template([[-1e9, 2, 1]], 1, 0, initial="input"), rng.uniform(-1, 1, (32, 32)))


def test_stiff_template_that_settles_early_is_not_refused():
    assert simulate(Template([[1, -1e9, 1]], 1, 0), np.ones((8, 8)), 0.5).settled
