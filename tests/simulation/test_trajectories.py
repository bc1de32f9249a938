import itertools
import math

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cenn
from cenn.simulation import sweeps
from tests import naive

CHAOS, DELAYED = map(cenn.load_template, ["three_cell_chaos", "delayed_two_cell_chaos"])
TIMES = [0, 0.3, 0.3, 0.5, 0.77, 2]


def stack_transients(templates, *arguments, **options):
    runs = (cenn.transient(template, *arguments, **options) for template in templates)
    return np.array([[result.state for result in run] for run in runs])


@pytest.mark.parametrize("name", ["three_cell_chaos", "chua_circuit"])
def test_trajectory_matches_solve_ivp(name):
    template, x0 = cenn.load_template(name), np.array([[[0.1, 0.3, -0.2]]])
    states = cenn.simulate_trajectory(template, None, [0, 2.5, 5], x0[0, 0], dt=0.0007)
    expected = [x0] + [naive.integrate_with_scipy(template, x0, x0, t, 1e-9) for t in (2.5, 5)]
    np.testing.assert_allclose(states, np.reshape(expected, (3, 3)), atol=2e-5)


@given(st.lists(st.floats(0, 100), max_size=20))
def test_other_times_do_not_change_a_chaotic_orbit(times):
    states = cenn.simulate_trajectory(CHAOS, None, [*sorted(times), 100], [0.1] * 3)
    np.testing.assert_array_equal(states[-1], cenn.simulate(CHAOS, [0.1] * 3, t_end=100).state)


def test_each_layered_template_in_a_list_equals_its_own_simulation(rng):
    def make_template(index):
        A, C = rng.normal(size=(2, 1, 3, 2, 2)) * (rng.random((2, 1, 3, 2, 2)) < 0.6)
        B, z, tau = rng.normal(size=(1, 1, 3, 2)), rng.normal(size=2), [1, 1 + index % 2]
        return cenn.LayeredTemplate(A, B, z, boundary="periodic", C=C, tau=tau)

    templates, u = list(map(make_template, range(9))), rng.uniform(-1, 1, (2, 4, 3))
    options = {"dt": 0.1, "bias": [0.5, -1], "frozen": rng.random((2, 4, 2)) < 0.2}
    states = cenn.simulate_trajectory(templates, u, TIMES, 0.3, **options)
    assert states.shape == (9, len(TIMES), 2, 4, 2)
    np.testing.assert_array_equal(
        states[:2], stack_transients(templates[:2], u, TIMES, 0.3, **options)
    )
    for template, state in zip(templates, states[:, -1], strict=True):
        np.testing.assert_allclose(
            state,
            naive.integrate(
                template,
                u,
                np.full((2, 4, 2), 0.3),
                0.1,
                20,
                "rk4",
                bias=options["bias"],
                frozen=options["frozen"],
            ),
            atol=1e-9,
        )


def test_list_may_mix_structures_and_shares_nonlinear_terms(rng):
    median = cenn.load_template("median").replace(A2=rng.normal(0, 0.1, (1, 3, 1, 3)))
    templates = [
        median.replace(A=-0.2),
        median.replace(A=0.5, z=0.1),
        median.replace(A=0, initial=0.5),
    ]
    u = rng.uniform(-1, 1, (3, 4)).astype(np.float32)
    states = cenn.simulate_trajectory(templates, u, TIMES, dt=0.1, method="euler")
    assert states.dtype == np.float32
    np.testing.assert_array_equal(
        states, stack_transients(templates, u, TIMES, dt=0.1, method="euler")
    )


@pytest.mark.parametrize("options", [{"noise": 0.1, "seed": 3}, {"tolerance": 1e-6}])
def test_features_that_a_sweep_lacks_run_one_by_one(options):
    states = cenn.simulate_trajectory([CHAOS] * 2, [0.1] * 3, TIMES, **options)
    np.testing.assert_array_equal(
        states, stack_transients([CHAOS] * 2, [0.1] * 3, TIMES, **options)
    )


def test_delays_and_moving_input_converge_to_the_method_of_steps(rng, monkeypatch):
    monkeypatch.setattr(sweeps, "_MAX_CHUNK_LENGTH", 7)
    A, B, A_delayed, B_delayed = rng.normal(0, 0.7, (4, 3))
    template = cenn.Template(
        A, B, 0.1, output="tanh", A_delayed=A_delayed, B_delayed=B_delayed, delay=0.73
    )
    templates, x0 = [template, template.replace(A_delayed=-A_delayed)], rng.uniform(-1, 1, 9)

    def get_input(time):
        return np.sin(time * np.arange(9) / 3)

    expected = [naive.integrate_by_method_of_steps(t, get_input, x0, 4.01) for t in templates]
    times = [0.74, 0.75, 1.47, 4.01]
    coarse, fine = (
        cenn.simulate_trajectory(templates, get_input, times, x0, dt=dt) for dt in (0.1, 0.025)
    )
    coarse_error, fine_error = (np.abs(states[:, -1] - expected).max() for states in (coarse, fine))
    assert fine_error < 1e-6 and math.log(coarse_error / fine_error, 4) > 3.5
    np.testing.assert_allclose(
        coarse[:1], stack_transients([template], get_input, times, x0, dt=0.1), atol=1e-12
    )


def test_delayed_network_matches_the_method_of_steps():
    x0 = np.array([[[0.4, 0.6]]])
    expected = naive.integrate_by_method_of_steps(DELAYED, lambda _: x0, x0, 10)
    state, *_ = cenn.simulate_trajectory(DELAYED, None, [10], x0, dt=0.01)
    np.testing.assert_allclose(state, expected, atol=1e-6)


def test_bias_function_may_reuse_its_buffer_and_is_validated():
    buffer, cell = np.zeros(1), cenn.Template([0], [0], 0)

    def get_bias(time):
        buffer[0] = time if time < 5 else np.nan
        return buffer

    times = np.array([1, 2.5])
    for bias in get_bias, lambda time: time:
        states = cenn.simulate_trajectory(cell, [0.0], times, bias=bias, dt=0.01)
        np.testing.assert_allclose(states[:, 0], times - 1 + np.exp(-times), atol=1e-9)
    with pytest.raises(cenn.CennError, match=r"bias\(5\) must be finite"):
        cenn.simulate_trajectory(cell, [0.0], [6], bias=get_bias)
    with pytest.raises(cenn.CennError, match="must have the shape"):
        cenn.simulate_trajectory(cell, [0.0], [6], bias=lambda time: np.zeros(1 + (time > 3)))


def test_divergence_is_an_error_alone_and_nan_in_a_list():
    stable, unstable = (cenn.Template([0], [0], 0, C=C) for C in (0.5, 2))
    with pytest.raises(cenn.CennError, match="diverged by t = 100"):
        cenn.simulate_trajectory(unstable, None, [1, 100, 200], [1.0])
    states = cenn.simulate_trajectory([stable, unstable], None, [1, 100], [1.0])[..., 0]
    np.testing.assert_allclose(states, [[math.exp(-0.5), 0], [math.e, np.nan]], atol=1e-3)


@pytest.mark.parametrize(
    ("template", "u", "times", "message"),
    [
        (CHAOS, np.zeros((1000, 1000)), np.arange(1000), "need 22.4 GiB"),
        (CHAOS, [0.1] * 3, range(10**12), "must be an array"),
        (CHAOS, [0.1] * 3, itertools.repeat(1), "must be an array"),
        (CHAOS, [0.1] * 3, np.array([1, 0]), "non-decreasing"),
        (CHAOS, [0.1] * 3, np.array([0, np.nan, 1]), "finite"),
        (CHAOS, [0.1] * 3, None, "times must be"),
        (CHAOS, [0.1] * 3, [1e300], "limit of"),
        ([], [0.1] * 3, [1], "empty list"),
        ("edge", [[0.1]], [1], "got a str"),
        ([CHAOS, DELAYED], [[0.1]], [1], "at index 1"),
        (DELAYED.replace(delay=1e9), [0.1] * 2, [1], "history"),
        (cenn.load_template("edge"), da.zeros((4, 4)), [1], "Dask"),
    ],
)
def test_invalid_arguments_are_refused(template, u, times, message):
    with pytest.raises(cenn.CennError, match=message):
        cenn.simulate_trajectory(template, u, times)


@pytest.mark.parametrize(
    ("A", "z", "x0", "settling_tolerance", "expected"),
    [
        (2, 0, 0.1, 0.02, math.log(9.8)),  # x = 0.1 exp(t) until it saturates
        (2, 0, 0.1, 1e-6, math.log(10)),
        (0, 0.5, 0, 0.02, math.log(25)),  # x = 0.5 - 0.5 exp(-t)
        (2, 0, 1, 0.02, 0),
        # The output rests at +1 while x falls to 1, and then x - 1.5 = -0.5 exp(t).
        (2, -1.5, 4, 0.02, math.log(7) + math.log(4.96)),
    ],
)
def test_settling_time_matches_closed_form(A, z, x0, settling_tolerance, expected):
    time = cenn.measure_settling_time(
        cenn.Template(A, 0, z), None, [[x0 * 1.0]], settling_tolerance
    )
    assert time == pytest.approx(expected, abs=0.005)


def test_settling_time_requires_a_steady_state_or_an_end_time():
    with pytest.raises(cenn.CennError, match="did not settle"):
        cenn.measure_settling_time(cenn.load_template("two_cell_oscillator"), [0.1, 0.1])
    arguments = cenn.Template(0, 1, 0), lambda time: [[0.5 * (time > 2)]]
    with pytest.raises(cenn.CennError, match="t_end"):
        cenn.measure_settling_time(*arguments)
    assert cenn.measure_settling_time(*arguments, t_end=20) == pytest.approx(
        2 + math.log(25), abs=1e-3
    )


@pytest.mark.parametrize(
    ("name", "u", "x0", "expected"),
    [
        ("three_cell_chaos", None, [0.1] * 3, 0.146),
        ("chua_circuit", None, [0.1, 0, 0], 0.33),
        ("forced_two_cell_chaos", lambda time: [math.sin(math.pi * time / 2)], None, 0.088),
        ("delayed_two_cell_chaos", None, [0.4, 0.6], 0.09),
    ],
)
def test_lyapunov_exponent_of_chaotic_network(name, u, x0, expected):
    exponent = cenn.estimate_lyapunov_exponent(cenn.load_template(name), u, x0, t_end=1000)
    assert exponent == pytest.approx(expected, rel=0.15)


def test_lyapunov_exponent_of_stable_network_is_its_slowest_eigenvalue():
    A = np.array([[0.5, 0.1, 0.1], [0.2, -1, 0.1], [0.1, 0.1, 0.3]])
    template = CHAOS.replace(A=A[None, None])
    exponent = cenn.estimate_lyapunov_exponent(template, [0.1] * 3, t_end=300)
    assert exponent == pytest.approx(np.linalg.eigvals(A).real.max() - 1, abs=1e-3)
    with pytest.raises(cenn.CennError, match="sign"):
        cenn.estimate_lyapunov_exponent(template.replace(output="sign"), [0.1] * 3)
