"""Tests of the library's layered templates against SciPy and their known dynamics."""

import numpy as np
import pytest

from cenn import load_template, simulate, transient
from tests import naive


def simulate_states(name, u, times, x0=None):
    return np.array([frame.state for frame in transient(load_template(name), u, times, x0)])


@pytest.mark.parametrize(
    "name",
    ["spiral_waves", "autowaves", "turing_patterns", "two_cell_oscillator", "three_cell_chaos"],
)
def test_layered_template_matches_solve_ivp(rng, name):
    template = load_template(name)
    u, x0 = rng.uniform(-1, 1, (4, 5, template.inputs)), rng.uniform(-1, 1, (4, 5, template.layers))
    expected = naive.integrate_with_scipy(template, u, x0, 3, 1e-7)
    np.testing.assert_allclose(simulate(template, u, x0, t_end=3).state, expected, atol=0.01)


def test_spiral_wave_keeps_its_phase_singularity():
    x0 = np.sign(np.indices((40, 40)) - 19.5).T
    for state in simulate_states("spiral_waves", None, [100, 200], x0):
        phase = np.arctan2(state[..., 1] - 0.3, state[..., 0] + 0.3)
        contour = np.r_[phase[8, 8:32], phase[8:32, 32], phase[32, 32:8:-1], phase[32:7:-1, 8]]
        assert abs(np.unwrap(contour)[-1] - contour[0]) == pytest.approx(2 * np.pi)


def test_autowaves_keep_amplitude_and_speed_and_annihilate_on_collision():
    u = np.where(np.isin(np.arange(61), [0, 1, 2, 58, 59, 60]), 1.0, -1)[None]
    black = simulate_states("autowaves", u, np.arange(0, 150, 0.25))[:, 0, :, 0] >= 1
    arrivals = black.argmax(0)
    assert black.any(0).all() and arrivals.argmax() == 30
    assert arrivals[24] - arrivals[16] == pytest.approx(arrivals[16] - arrivals[8], abs=1)
    # If the waves crossed without annihilating, each period would have a second pulse.
    pulses = np.diff(black.astype(int), axis=0).clip(0).sum(0)
    assert 3 <= pulses[20] <= pulses[1]
    assert (simulate(load_template("autowaves"), np.full_like(u, -1)).output == -1).all()


def test_turing_pattern_has_fastest_growing_wavelength(rng):
    template, wavenumbers = load_template("turing_patterns"), np.fft.rfftfreq(256, 1 / (2 * np.pi))
    phase_factors = np.exp(1j * wavenumbers[:, None] * [-1, 0, 1])
    jacobians = np.einsum("kc,rcio->koi", phase_factors, template.A) - np.eye(2)
    growth = np.linalg.eigvals(jacobians).real.max(1)
    assert growth[0] < 0 < growth.max()  # Unstable only at non-zero wavenumbers.
    stripes = simulate(template, rng.normal(0, 1e-3, (1, 256))).output[0, :, 0]
    assert stripes.std() > 0.5
    assert growth[abs(np.fft.rfft(stripes)).argmax()] > 0.9 * growth.max()


def test_oscillator_period_is_independent_of_initial_state():
    times = np.arange(30, 70, 0.05)
    for x in simulate_states("two_cell_oscillator", [[0.01, -1.0]], times)[:, 0, :, 0].T:
        zero_crossings = times[1:][(x[:-1] < 0) & (x[1:] >= 0)]
        assert np.diff(zero_crossings).mean() == pytest.approx(7.576, abs=0.02)


def test_chaotic_orbits_are_bounded_visit_both_scrolls_and_diverge():
    states = simulate_states("three_cell_chaos", [[0.1, 0.1 + 1e-7]], np.arange(400.0))[:, 0]
    distances = abs(states[:, 0] - states[:, 1]).max(1)
    assert distances[:10].max() < 1e-4 and distances.max() > 1 and abs(states).max() < 3
    assert states[100:, 0, 0].min() < -1 and states[100:, 0, 0].max() > 1
