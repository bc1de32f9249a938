"""Delays, functions of time, noise and error control, compared with SciPy and closed forms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from cenn import (
    CennError,
    Chain,
    LayeredTemplate,
    Template,
    energy,
    load_template,
    simulate,
    transient,
)
from tests import naive

# A matrix's row is what one cell receives, so it is transposed to (from, to).
DELAYED_PAIR = LayeredTemplate(
    np.transpose([[2, -0.1], [-5, 3]])[None, None],
    None,
    [0, 0],
    output="tanh",
    A_delayed=np.transpose([[-1.5, -0.1], [-0.2, -2.5]])[None, None],
    delay=0.93,
)
OSCILLATOR, CHAOS = load_template("two_cell_oscillator"), load_template("three_cell_chaos")
LEAK = Template(0, 0, 0)
DELAYED_CELL = Template(0, 0, 0, A_delayed=-1, delay=1)


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("heun", 2), ("rk4", 4)])
def test_delay_that_is_no_multiple_of_dt_keeps_convergence_order(method, order):
    x0 = np.array([[[0.4, 0.6]]])
    expected = naive.integrate_by_method_of_steps(DELAYED_PAIR, lambda _: x0, x0, 3)
    coarse_error, fine_error = (
        np.abs(simulate(DELAYED_PAIR, x0=x0, t_end=3, dt=dt, method=method).state - expected).max()
        for dt in (1 / 32, 1 / 128)
    )
    assert np.log2(coarse_error / fine_error) / 2 == pytest.approx(order, abs=0.3)


def test_delayed_cell_matches_closed_form():
    # x is exp(-t) - 1/2 until t = 1, and then solves dx/dt = -x - exp(1 - t) + 1/2.
    expected = 0.5 + (np.exp(-1) - 1 - 0.7) * np.exp(-0.7)
    result = simulate(DELAYED_CELL, x0=[[0.5]], t_end=1.7, tolerance=1e-9)
    assert result.state[0, 0] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("layer_count", [0, 2, 9])
def test_delayed_terms_and_changing_input_match_method_of_steps(rng, layer_count):
    layer_axes = (layer_count,) * 2 if layer_count else ()
    A, B, A_delayed, B_delayed = rng.normal(0, 0.3, (4, 1, 3, *layer_axes))
    fields = {"A_delayed": A_delayed, "B_delayed": B_delayed, "delay": 0.37, "output": "tanh"}
    if layer_count:
        template = LayeredTemplate(A, B, rng.normal(size=layer_count), boundary=0.5, **fields)
    else:
        template = Template(A, B, 0.1, boundary=0.5, tau=2, **fields)
    x0, phases = rng.uniform(-1, 1, (2, 3, 4, *layer_axes[:1]))

    def get_input(time):
        return np.sin(2 * time + phases)

    expected = naive.integrate_by_method_of_steps(template, get_input, x0, 1.01)
    result = simulate(template, get_input, x0, t_end=1.01, dt=0.025)
    np.testing.assert_allclose(result.state, expected, atol=1e-6)


def test_zero_delay_and_constant_delayed_input_can_settle():
    template = Template(0, 1, 0, A_delayed=0.5, B_delayed=-0.75)
    for variant in template, template.replace(A=0.5, A_delayed=None, delay=10):
        result = simulate(variant, [[1.0]])
        assert result.settled and result.state[0, 0] == pytest.approx(0.5)


def test_discrete_time_delay_reads_earlier_steps():
    template = Template(0, 0, 0, output="sign", A_delayed=-1, delay=2)
    outputs = [result.output[0, 0] for result in transient(template, None, range(9), [[1.0]])]
    assert outputs == [1, -1, -1, -1, 1, 1, 1, -1, -1]


def test_forced_pair_matches_solve_ivp():
    A = np.array([[2, -1.2], [1.2, 2]])
    template = LayeredTemplate(A.T[None, None], [[[[1, 0]]]], [0, 0])

    def get_force(time):
        return 4.04 * np.sin(np.pi * time / 2)

    def compute_derivative(time, x):
        return -x + A @ x.clip(-1, 1) + [get_force(time), 0]

    expected = solve_ivp(compute_derivative, (0, 4), [0.1, 0.1], rtol=1e-12, atol=1e-13).y[:, -1]
    options = {"x0": [0.1, 0.1], "t_end": 4, "tolerance": 1e-7}
    np.testing.assert_allclose(simulate(template, get_force, **options).state, expected, atol=1e-6)
    biased = simulate(template.replace(B=None), bias=lambda time: [get_force(time), 0], **options)
    np.testing.assert_allclose(biased.state, expected, atol=1e-6)


def test_frames_that_switch_on_a_step_keep_full_accuracy():
    frames, expected = [1.0, -0.5, 0.25], 0.0
    for frame in frames:
        expected = frame + (expected - frame) * np.exp(-0.3)
    result = simulate(
        Template(0, 1, 0), lambda time: [[frames[int(time / 0.3)]]], t_end=0.9, dt=0.1
    )
    assert result.state[0, 0] == pytest.approx(expected, abs=1e-6)


def test_tolerance_resolves_discontinuous_input():
    result = simulate(
        Template(0, 1, 0), lambda time: [[1.0 * (time > 0.4321)]], t_end=1, tolerance=1e-9
    )
    assert result.state[0, 0] == pytest.approx(1 - np.exp(0.4321 - 1), abs=1e-8)


def test_tolerance_is_met_across_saturation_corners():
    x0, step_counts = np.full((1, 1, 2), 0.1), []
    expected = naive.integrate_with_scipy(OSCILLATOR, x0, x0, 10, 1e-13)
    for tolerance in 1e-4, 1e-9:
        result = simulate(OSCILLATOR, x0=x0, t_end=10, tolerance=tolerance)
        np.testing.assert_allclose(result.state, expected, rtol=0, atol=tolerance)
        step_counts.append(result.steps)
    assert step_counts[0] < step_counts[1] < 3000


def test_tolerance_applies_to_run_until_settled():
    result = simulate(
        Template([[0.99, 2, -0.99]], 0, 0, boundary=0), x0=[[0.1, 0.1]], tolerance=1e-6
    )
    assert result.settled and result.output.tolist() == [[-1, -1]]


@pytest.mark.parametrize(
    ("method", "dt"), [(None, None), (None, 1.0), ("euler", 0.5), ("heun", 0.1)]
)
@pytest.mark.parametrize(("A", "tau"), [(0, 1), (0.5, 0.5)])
def test_noise_has_ornstein_uhlenbeck_variance_at_any_step(method, dt, A, tau):
    options = {"t_end": 5, "dt": dt, "method": method, "noise": 0.1, "seed": 0}
    state = simulate(Template(A, 0, 0, tau=tau), np.zeros((200, 200)), **options).state
    assert state.var() == pytest.approx(0.1**2 * tau / (2 * (1 - A)), rel=0.03)
    assert abs(np.corrcoef(state[:, 1:].ravel(), state[:, :-1].ravel())[0, 1]) < 0.02


def test_noise_on_integrator_has_wiener_variance_between_steps():
    state = simulate(Template(1, 0, 0), np.zeros((200, 200)), t_end=0.6, noise=0.1, seed=0).state
    assert state.var() == pytest.approx(0.1**2 * 0.6, rel=0.03)


def test_noise_depends_only_on_seed_and_spares_frozen_cells(rng):
    u = rng.uniform(-1, 1, (200, 200)).astype(np.float32)
    options = {"t_end": 0.5, "noise": 0.1, "frozen": u > 0.9}
    serial, parallel, other = (
        simulate(load_template("diffusion"), u, seed=seed, workers=workers, **options).state
        for seed, workers in [(1, 1), (1, 3), (2, 1)]
    )
    assert np.array_equal(serial, parallel) and serial.dtype == np.float32
    assert np.array_equal(serial[u > 0.9], u[u > 0.9]) and np.mean(serial != other) > 0.9


def test_steps_of_chain_get_independent_noise():
    options = {"t_end": 1, "noise": 0.1, "seed": 0}
    first, second = (simulate(Chain([LEAK] * n), np.zeros((3, 3)), **options).state for n in (1, 2))
    assert (first != second).all()


@settings(max_examples=12)
@given(
    case=st.sampled_from(
        [
            (CHAOS, {}),
            (CHAOS, {"dt": 0.3, "method": "heun"}),
            (CHAOS, {"tolerance": 1e-3}),
            (CHAOS, {"noise": 0.1, "seed": 0, "bias": np.sin}),
            (DELAYED_PAIR, {"dt": 0.2}),
        ]
    ),
    times=st.lists(st.floats(0, 3), min_size=1, max_size=6).map(sorted),
)
def test_result_is_independent_of_earlier_times(case, times):
    template, options = case
    x0 = [0.1] * template.layers
    *_, last = transient(template, times=times, x0=x0, **options)
    assert np.array_equal(last.state, simulate(template, x0=x0, t_end=times[-1], **options).state)


def test_dt_alone_keeps_accurate_method():
    x0 = np.full((1, 1, 2), 0.1)
    expected = naive.integrate_with_scipy(OSCILLATOR, x0, x0, 30, 1e-9)
    np.testing.assert_allclose(simulate(OSCILLATOR, x0=x0, dt=0.01).state, expected, atol=5e-4)


def test_one_value_per_layer_is_one_network():
    grid_result = simulate(OSCILLATOR, x0=[[[0.1, 0.2]]])
    for result in simulate(OSCILLATOR, x0=[0.1, 0.2]), simulate(OSCILLATOR, [0.1, 0.2]):
        assert np.array_equal(result.state, grid_result.state[0, 0])
    assert energy(OSCILLATOR, y=result.output) == energy(OSCILLATOR, None, grid_result.output)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"template": DELAYED_CELL, "t_end": None}, "A_delayed.* Pass an end time: t_end"),
        ({"noise": 0.1, "t_end": None}, "noise .* t_end"),
        ({"bias": np.sin, "t_end": None}, "bias as a function .* t_end"),
        ({"template": DELAYED_CELL, "dt": 2}, "dt must be at most the delay, 1, but got 2"),
        ({"template": DELAYED_CELL.replace(delay=1e8), "t_end": 2e8}, "GiB"),
        ({"template": DELAYED_CELL.replace(delay=1e8, C=0.1), "t_end": 2e8}, "GiB"),
        ({"u": lambda time: np.zeros((2, 2 + (time > 0.4)))}, r"u\(0.5\) must have shape \(2, 2\)"),
        ({"u": lambda time: np.full((2, 2), np.nan)}, r"u\(0\) must be finite"),
        ({"u": lambda time: None}, "must return an array"),
        ({"bias": lambda time: np.zeros(3)}, r"bias\(0\) must have the shape"),
        ({"bias": lambda time: np.nan if time > 0.4 else 0}, r"bias\(0.5\) must be finite"),
        ({"noise": -1}, "noise must be a finite number of at least 0"),
        ({"noise": 1, "seed": 0.5}, "seed must be an integer"),
        ({"noise": 1, "tolerance": 1e-6}, "tolerance cannot be met with noise"),
        ({"tolerance": 1e-20}, "tolerance must be a finite number of at least"),
        ({"tolerance": 1e-3, "template": LEAK.replace(output="sign")}, "continuous time"),
    ],
)
def test_simulate_rejects_invalid_forcing(arguments, message):
    with pytest.raises(CennError, match=message):
        simulate(**{"template": LEAK, "u": np.zeros((2, 2)), "t_end": 1} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"template": DELAYED_CELL}, "A_delayed"),
        ({"noise": 0.1}, "noise"),
        ({"bias": np.sin}, "bias as a function of time"),
        ({"tolerance": 1e-6}, "tolerance"),
    ],
)
def test_dask_rejects_forcing_by_name(arguments, message):
    u = pytest.importorskip("dask.array").zeros((2, 2))
    with pytest.raises(CennError, match=f"{message}.* on Dask arrays"):
        simulate(**{"template": LEAK, "u": u, "t_end": 1} | arguments)
