"""The loop over a table of terms, and the choice between it and unrolled kernels."""

import math
from contextlib import contextmanager

import numpy as np
import pytest
from scipy import signal

from cenn import LayeredTemplate, Nonlinear, Template, load_template, simulate
from cenn.kernels.cells import unrolling
from cenn.kernels.cells.equations import StencilPattern
from cenn.kernels.cells.passes import compile_pass
from cenn.simulation.grids import cpu
from cenn.simulation.model import Model
from tests import naive


@contextmanager
def set_unrolling_budget(budget):
    """Make the process behave as if it had unrolled no kernel, and had `budget` left."""

    def clear_caches():
        unrolling.get_tiered_kernel.cache_clear()
        cpu._make_plan.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unrolling, "_remaining_budget", budget)
        patch.setattr(unrolling, "_unrolled_addresses", {})
        clear_caches()
        yield
    clear_caches()


def make_case(name, rng):
    """Return the template, the input and the options of the case `name`."""

    def sample_weights(*shape):
        return rng.normal(0, 0.2, shape) * (rng.random(shape) < 0.8)

    u = rng.uniform(-1, 1, (37, 45)).astype(np.float32)
    options = {"t_end": 0.5, "dt": 0.1, "method": "euler"}
    if name == "volume":
        return (
            Template(sample_weights(3, 5, 3), np.ones((1, 1, 1)), 0),
            u.reshape(37, 5, 9),
            options,
        )
    if name == "signal":
        return Template(sample_weights(9), np.ones(1), 0), u.ravel(), options
    if name == "layers":
        A, B, C = sample_weights(3, 5, 3, 2, 2)
        return LayeredTemplate(A, B, [0.1, 0.2], C=C, tau=[1, 2]), u, options
    if name == "sparse steps":
        u = np.pad(u, 50, constant_values=-1)
        return load_template("ccd_vertical"), u, {}
    flow = Nonlinear(sample_weights(3, 3), [(-1, 0.2), (0, -0.1), (0.5, 0.3)], "u", "x")
    template = Template(sample_weights(5, 3), 1, 0, sample_weights(3, 3, 3, 3), nonlinear=[flow])
    A_map = rng.normal(0, 0.1, (*u.shape, 3, 3)) * np.eye(3)
    return template, u, options | {"A_map": A_map, "frozen": u > 0.8}


@pytest.mark.parametrize("name", ["volume", "signal", "layers", "sparse steps", "all terms"])
def test_loop_is_bit_identical_to_unrolled_kernel(name, rng):
    template, u, options = make_case(name, rng)
    with set_unrolling_budget(0):
        looped = simulate(template, u, **options)
        assert not unrolling._unrolled_addresses
    with set_unrolling_budget(math.inf):
        unrolled = simulate(template, u, **options)
        assert unrolling._unrolled_addresses
    assert (looped.status, looped.steps) == (unrolled.status, unrolled.steps)
    assert looped.state.tobytes() == unrolled.state.tobytes()


def test_many_patterns_share_few_kernels(rng):
    u, kernel_count = rng.uniform(-1, 1, (6, 7)), compile_pass.cache_info().currsize
    with set_unrolling_budget(3):
        for A, B in rng.integers(-2, 3, (100, 2, 3, 3)):
            template = Template(A, B, 0.5, initial="input")
            result = simulate(template, u, t_end=0.3, dt=0.1, method="euler")
            expected = naive.integrate(template, u, u, 0.1, 3)
            np.testing.assert_allclose(result.state, expected, atol=1e-12)
    assert compile_pass.cache_info().currsize - kernel_count < 10


def test_long_run_is_unrolled_after_budget_is_spent():
    pattern = StencilPattern((((0, 0, 1), ()),))
    with set_unrolling_budget(0):
        kernel = unrolling.TieredKernel(lambda _, is_skeleton: is_skeleton, pattern, (0, 16, 1))
        is_looped = [kernel.select_addresses(10**9)[0] for _ in range(5)]
    assert is_looped == [True, True, False, False, False]


@pytest.mark.parametrize("size", [31, 141])
def test_dense_template_matches_fft(size, rng):
    A, u = rng.normal(size=(size, size)), rng.uniform(-0.5, 0.5, (40, 50))
    A *= 0.5 / np.abs(A).sum()
    with set_unrolling_budget(math.inf):
        result = simulate(Template(A, A, 0.1, boundary=0), u)
        assert not unrolling._unrolled_addresses
    expected = signal.correlate(result.output + u, A, "same", "fft") + 0.1
    assert result.settled
    np.testing.assert_allclose(result.state, expected, atol=1e-14)


def make_cross(radius):
    A = np.zeros((2 * radius + 1,) * 2)
    A[[0, radius, radius, radius, -1], [radius, 0, radius, -1, radius]] = 0.1, 0.2, 0.3, -0.2, 0.1
    return A


@pytest.mark.parametrize(
    ("boundary", "mode"), [(0, "constant"), ("zero_flux", "edge"), ("periodic", "wrap")]
)
@pytest.mark.parametrize("shape", [(1, 30), (200, 250), (90, 900)])
def test_radius_beyond_tile_size_reaches_equilibrium(shape, boundary, mode, rng):
    A, u = make_cross(60), np.zeros(shape)
    u[:3, :3] = rng.uniform(-0.2, 0.2, 3)
    template = Template(A, 1, 0, boundary=boundary)
    result = simulate(template, u, t_end=150, dt=0.5, method="rk4", workers=3)
    expected = signal.correlate(np.pad(result.output, 60, mode), A, "valid", "fft") + u
    np.testing.assert_allclose(result.state, expected, atol=1e-12)


def test_tile_memory_follows_grid_at_large_radius():
    model = Model.from_template(Template(make_cross(400), 1, 0))
    grid = cpu.CpuGrid(model, cpu.Inputs(np.zeros((32, 32), np.float32), 0.0, 0.0, None))
    routine = grid._make_routine(cpu.take_runge_kutta_stage)
    assert grid._get_plan(routine, 4).scratch_size < 10 * (32 + 2 * 400) ** 2
