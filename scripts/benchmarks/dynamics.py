"""Time trajectories against a plain Numba loop, JAX, jitcdde and diffrax, on one core.

Compilation is excluded for all. jitcdde needs a C compiler.
"""

import argparse
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir
from functools import partial
from tempfile import TemporaryDirectory

import numba
import numpy as np
from numpy.typing import ArrayLike
from scipy.integrate import solve_ivp
from timing import Job, format_duration, print_table, time_jobs

import cenn
from cenn.typing import FloatArray

type ArrayJob = Callable[[], ArrayLike]

DT, X0 = 0.01, np.full(3, 0.1)
CHAOS = cenn.load_template("three_cell_chaos")
STEP_SIZES = [1 / count for count in sorted({round(2 ** (power / 4)) for power in range(48)})]


@numba.njit(fastmath={"contract"}, inline="always")
def compute_rates(w: float, a: float, b: float, c: float) -> tuple[float, float, float]:
    p, q, r = min(max(a, -1.0), 1.0), min(max(b, -1.0), 1.0), min(max(c, -1.0), 1.0)
    return (
        -a + w * p - 3.2 * q - 3.2 * r,
        -b - 3.2 * p + 1.1 * q - 4.4 * r,
        -c - 3.2 * p + 4.4 * q + r,
    )


@numba.njit(fastmath={"contract"})
def run_plain_loop(weights: FloatArray, sample_count: int, steps_per_sample: int) -> FloatArray:
    """Return the states of `three_cell_chaos` with each of `weights` as its first weight."""
    states = np.empty((len(weights), sample_count, 3))
    for index, w in enumerate(weights):
        a, b, c = X0
        for sample in range(sample_count):
            for _ in range(steps_per_sample):
                a1, b1, c1 = compute_rates(w, a, b, c)
                a2, b2, c2 = compute_rates(w, a + DT / 2 * a1, b + DT / 2 * b1, c + DT / 2 * c1)
                a3, b3, c3 = compute_rates(w, a + DT / 2 * a2, b + DT / 2 * b2, c + DT / 2 * c2)
                a4, b4, c4 = compute_rates(w, a + DT * a3, b + DT * b3, c + DT * c3)
                a += DT / 6 * (a1 + 2 * a2 + 2 * a3 + a4)
                b += DT / 6 * (b1 + 2 * b2 + 2 * b3 + b4)
                c += DT / 6 * (c1 + 2 * c2 + 2 * c3 + c4)
            states[index, sample] = a, b, c
    return states


def make_jax_sweep(weights: FloatArray, step_count: int) -> ArrayJob:
    import jax
    import jax.numpy as jnp

    def compute_jax_rates(x: list[jax.Array]) -> list[jax.Array]:
        p, q, r = (jnp.clip(state, -1, 1) for state in x)
        targets = (
            weights * p - 3.2 * q - 3.2 * r,
            -3.2 * p + 1.1 * q - 4.4 * r,
            -3.2 * p + 4.4 * q + r,
        )
        return [target - state for target, state in zip(targets, x, strict=True)]

    def take_step(_: int, x: list[jax.Array]) -> list[jax.Array]:
        rates = [compute_jax_rates(x)]
        for dt in DT / 2, DT / 2, DT:
            rates.append(compute_jax_rates([a + dt * k for a, k in zip(x, rates[-1], strict=True)]))
        return [
            a + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            for a, k1, k2, k3, k4 in zip(x, *rates, strict=True)
        ]

    run_steps = jax.jit(partial(jax.lax.fori_loop, 0, step_count, take_step))
    x0 = [jnp.full(len(weights), state) for state in X0]
    return lambda: np.transpose(run_steps(x0))[:, None]


def make_cenn_sweep(weights: FloatArray, step_count: int) -> ArrayJob:
    assert isinstance(CHAOS, cenn.LayeredTemplate) and CHAOS.A is not None
    matrices = np.tile(CHAOS.A, (len(weights), 1, 1, 1, 1))
    matrices[:, 0, 0, 0, 0] = weights
    templates = [CHAOS.replace(A=A) for A in matrices]
    return partial(cenn.simulate_trajectory, templates, None, [step_count * DT], X0, dt=DT)


def iter_rows(title: str, jobs: dict[str, Job]) -> Iterator[list[str]]:
    """Yield a row for each of `jobs`, with its time relative to the first."""
    durations = time_jobs(jobs, 0.6)
    for name, seconds in durations.items():
        yield [
            title,
            name,
            format_duration(seconds),
            f"{seconds / next(iter(durations.values())):.2f}",
        ]


def compare_sweeps() -> Iterator[list[str]]:
    weights = np.linspace(1.1, 1.4, 1000)

    def make_jobs(step_count: int) -> dict[str, ArrayJob]:
        return {
            "cenn": make_cenn_sweep(weights, step_count),
            "Numba loop": partial(run_plain_loop, weights, 1, step_count),
            "JAX": make_jax_sweep(weights, step_count),
        }

    expected, *results = (job() for job in make_jobs(1000).values())  # Later, chaos parts them.
    for result in results:
        np.testing.assert_allclose(result, expected, atol=1e-8)
    jobs: dict[str, Job] = {**make_jobs(20_000)}
    jobs["cenn, and creating the templates"] = lambda: make_cenn_sweep(weights, 20_000)()
    yield from iter_rows("1,000 three-cell networks, 20,000 RK4 steps", jobs)


def compare_single_networks() -> Iterator[list[str]]:
    times = DT * np.arange(1, 100_001)
    ours = partial(cenn.simulate_trajectory, CHAOS, None, times, X0, dt=DT)
    loop = partial(run_plain_loop, np.array([1.25]), len(times), 1)
    np.testing.assert_allclose(ours()[:1000], loop()[0, :1000], atol=1e-8)
    yield from iter_rows("One network, 100,000 steps kept", {"cenn": ours, "Numba loop": loop})


def select_job(
    make_job: Callable[[float], ArrayJob],
    settings: Iterable[float],
    expected: FloatArray,
    max_error: float,
) -> ArrayJob:
    """Return the job for the first of `settings` whose result is within `max_error`."""
    jobs = map(make_job, settings)
    return next(job for job in jobs if np.abs(job() - expected).max() <= max_error)


def compare_delayed_networks() -> Iterator[list[str]]:
    import jitcdde
    import symengine

    template, x0, times = (
        cenn.load_template("delayed_two_cell_chaos"),
        [0.4, 0.6],
        [10, 20, 30, 40, 50],
    )
    A, A_delayed = np.array([[2, -0.1], [-5, 3]]), np.array([[-1.5, -0.1], [-0.2, -2.5]])
    history = [lambda _: np.array(x0)]  # By the method of steps, with one element for each delay.
    for start in range(times[-1]):
        solution = solve_ivp(
            lambda t, x: -x + A @ np.tanh(x) + A_delayed @ np.tanh(history[-1](t - 1)),
            (start, start + 1),
            history[-1](start),
            "DOP853",
            rtol=1e-13,
            atol=1e-14,
            dense_output=True,
        )
        history.append(solution.sol)
    expected = np.array([history[time](time) for time in times])

    y, t = jitcdde.y, jitcdde.t
    outputs, delayed_outputs = (
        [symengine.tanh(y(i, time)) for i in range(2)] for time in (t, t - 1)
    )
    rates = A @ outputs + A_delayed @ delayed_outputs - [y(0), y(1)]
    solver = jitcdde.jitcdde(list(rates), max_delay=1, delays=[1], verbose=False)
    with TemporaryDirectory() as directory, chdir(directory):  # It runs setuptools here.
        solver.compile_C(simplify=False)

    def run_jitcdde(tolerance: float) -> ArrayLike:
        solver.purge_past()
        solver.constant_past(x0)
        solver.set_integration_parameters(rtol=tolerance, atol=tolerance, min_step=1e-16)
        solver.adjust_diff(shift_ratio=1e-10)  # dx/dt jumps at t = 0.
        for _ in range(2):
            solver.step_on_discontinuities()
        return np.array([solver.integrate(time) for time in times])

    def run_cenn(dt: float) -> ArrayLike:
        return cenn.simulate_trajectory(template, None, times, x0, dt=dt)

    tolerances = np.logspace(-3, -13, 41).tolist()
    for max_error in 1e-3, 1e-5, 1e-7:
        jobs: dict[str, Job] = {
            "cenn": select_job(partial(partial, run_cenn), STEP_SIZES, expected, max_error),
            "jitcdde": select_job(partial(partial, run_jitcdde), tolerances, expected, max_error),
        }
        yield from iter_rows(f"Two delayed cells to t = 50, error {max_error:g}", jobs)


def compare_grids(size: int) -> Iterator[list[str]]:
    import diffrax
    import jax
    import jax.numpy as jnp

    rng, t_end = np.random.default_rng(0), 5
    A, x0 = rng.normal(0, 0.5, (3, 3)), rng.uniform(-1, 1, (size, size))
    template = cenn.Template(A, 0, 0, boundary=0)

    def compute_jax_rate(time: object, x: jax.Array, arguments: None) -> jax.Array:
        y = jnp.pad(jnp.clip(x, -1, 1), 1)
        return sum((w * y[i : i + size, j : j + size] for (i, j), w in np.ndenumerate(A)), -x)

    def compile_diffrax(solver: object) -> Callable[[float], FloatArray]:
        term = diffrax.ODETerm(compute_jax_rate)
        solve = jax.jit(lambda dt, x: diffrax.diffeqsolve(term, solver, 0, t_end, dt, x).ys[0])
        return lambda dt: np.asarray(solve(dt, x0))

    runners = {"cenn": lambda dt: cenn.simulate(template, None, x0, t_end=t_end, dt=dt).state}
    for solver in diffrax.Heun(), diffrax.Bosh3(), diffrax.Tsit5():
        runners[f"diffrax, {type(solver).__name__}"] = compile_diffrax(solver)
    expected = runners["diffrax, Tsit5"](1 / 64)
    step_sizes = [t_end * dt for dt in STEP_SIZES if t_end * dt <= 1]
    for max_error in 1e-3, 1e-4:
        jobs: dict[str, Job] = {
            name: select_job(partial(partial, run), step_sizes, expected, max_error)
            for name, run in runners.items()
        }
        yield from iter_rows(f"{size}×{size} cells to t = {t_end}, error {max_error:g}", jobs)


COMPARISONS = {
    "sweep": compare_sweeps,
    "single": compare_single_networks,
    "delay": compare_delayed_networks,
    "small_grid": partial(compare_grids, 128),
    "large_grid": partial(compare_grids, 512),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(COMPARISONS)}")
    names = parser.parse_args().names or COMPARISONS
    os.environ.update(JAX_ENABLE_X64="1", JAX_PLATFORMS="cpu")
    if hasattr(os, "sched_setaffinity"):  # JAX has no setting for its number of threads.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with cenn.use_workers(1):
        rows = (row for name in names for row in COMPARISONS[name]())
        print_table(["float64, one core", "Program", "Time", "Relative"], rows)


if __name__ == "__main__":
    main()
