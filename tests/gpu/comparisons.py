"""GPU and CPU comparisons, which `test_gpu.py` runs on a GPU or in the CUDA simulator."""

from functools import partial

import numba
import numpy as np
import pytest

import cenn
from cenn import CennError, Template, simulate
from tests.simulation.settling import CASES, assert_settles

SIMULATED = numba.config.ENABLE_CUDASIM
SHAPES = [(1, 1), (11, 13)] if SIMULATED else [(1, 1), (150, 333), (900, 700)]
requires_gpu = pytest.mark.skipif(SIMULATED, reason="needs a real GPU")


def make_dense_template(rng, size=3, **options):
    return Template(
        rng.normal(0, 1 / size, (size, size)), rng.normal(0, 0.3, (3, 3)), 0.1, **options
    )


def assert_gpu_matches_cpu(template, u, x0=None, **options):
    cpu_result, gpu_result = (
        simulate(template, u, x0, device=name, **options) for name in ("cpu", "cuda")
    )
    assert gpu_result.status == cpu_result.status
    assert gpu_result.output.dtype == cpu_result.output.dtype
    tolerance = 100 * np.finfo(cpu_result.state.dtype).eps
    np.testing.assert_allclose(gpu_result.state, cpu_result.state, atol=tolerance, rtol=tolerance)
    np.testing.assert_allclose(gpu_result.output, cpu_result.output, atol=tolerance)
    return gpu_result


@pytest.mark.parametrize("method", ["euler", "heun", "rk4"])
def test_gpu_matches_cpu_for_each_method_and_boundary(rng, method):
    steps = {"euler": 5, "heun": 2, "rk4": 1}[method] * (1 if SIMULATED else 9)
    for boundary in 0.5, "zero_flux", "periodic":
        for shape in SHAPES[-2:]:
            u, x0 = rng.uniform(-1, 1, (2, *shape)).astype(np.float32)
            assert_gpu_matches_cpu(
                make_dense_template(rng, boundary=boundary),
                u,
                x0,
                t_end=steps / 8,
                dt=1 / 8,
                method=method,
            )


@pytest.mark.parametrize(
    "variation",
    [
        {"size": 5, "boundary": "periodic"},
        {"A2": np.linspace(-0.1, 0.1, 81).reshape(3, 3, 3, 3), "B2": np.full((3, 3, 3, 3), 0.02)},
        {"output": "tanh", "tau": 0.7},
        {"output": "sign"},
        {"nonlinear": [cenn.Nonlinear(np.ones((3, 3)), [(-1, -0.2), (1, 0.3)], "u", "x")]},
    ],
    ids=["radius 2", "second order", "tanh and tau", "sign", "nonlinear"],
)
def test_gpu_matches_cpu_for_model_features_in_float64(rng, variation):
    u, x0, bias = rng.uniform(-1, 1, (3, *SHAPES[1]))
    assert_gpu_matches_cpu(
        make_dense_template(rng, **variation),
        u,
        x0,
        t_end=0.2,
        dt=0.1,
        method="euler",
        bias=bias,
        frozen=u > 0.5,
    )


@pytest.mark.parametrize("name", ["hole_fill", "edge"])
def test_gpu_runs_until_settled(rng, name):
    shape = (5, 6) if SIMULATED else (700, 900)
    u = np.where(rng.random(shape) < 0.4, 1, -1).astype(np.float32)
    assert assert_gpu_matches_cpu(cenn.load_template(name), u).settled


@pytest.mark.parametrize("case", CASES)
def test_gpu_reaches_ill_conditioned_steady_states(case):
    fast_cases = (
        "saturated, then flips",
        "ghost equilibrium",
        "near the unstable point",
        "drift",
        "stiff",
    )
    if SIMULATED and case not in (*fast_cases, "coupled ghost", "own neighbour"):
        pytest.skip("takes thousands of simulated launches")
    assert_settles(case, "float32", partial(simulate, device="cuda"))


def test_gpu_detects_oscillation_and_divergence():
    oscillator = Template([[2, 2, -2]], 0, 0, boundary=0, initial=0.1)
    u = np.zeros((1, 2), np.float32)
    assert (
        assert_gpu_matches_cpu(oscillator, u, dt=0.25, method="euler", max_time=4).status
        == "time_limit"
    )
    assert simulate(oscillator, u, dt=5, method="euler", device="cuda").status == "diverged"


def test_gpu_error_names_unsupported_feature():
    with pytest.raises(CennError, match="signals and volumes"):
        simulate(Template([1, 1, 1], 0, 0), np.zeros(5), device="cuda")
    with pytest.raises(CennError, match="radius of 30"):
        simulate(Template(np.ones((61, 61)), 0, 0), np.zeros((5, 5)), t_end=1, device="cuda")
    with pytest.raises(CennError, match="A_map and B_map do not run on the GPU"):
        simulate(Template(1, 1, 0), [[0.0]], A_map=np.ones((1, 1, 3, 3)), device="cuda")
    with pytest.raises(CennError, match="Coupled layers do not run on the GPU"):
        simulate(cenn.load_template("autowaves"), [[0.0]], device="cuda")
    with pytest.raises(CennError, match=r"State feedback \(C\) does not run on the GPU"):
        simulate(Template(1, 1, 0, C=0.5), [[0.0]], device="cuda")
    with pytest.raises(CennError, match="noise do not run on the GPU"):
        simulate(Template(1, 1, 0), [[0.0]], t_end=1, noise=0.1, device="cuda")
    with pytest.raises(CennError, match="NaN"):
        simulate(Template(1, 1, 0), np.array([[0, np.nan]]), device="cuda")


@requires_gpu
def test_gpu_returns_device_arrays_for_device_inputs(rng):
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    u = np.where(rng.random((150, 333)) < 0.4, 1, -1).astype(np.float32)
    template = cenn.load_template("hole_fill")
    expected = simulate(template, u).output
    with cupy.cuda.Stream(non_blocking=True):
        np.testing.assert_array_equal(
            simulate(template, cupy.asarray(u.T.copy()).T).output.get(), expected
        )
    with torch.cuda.stream(torch.cuda.Stream()):
        output = simulate(template, torch.tensor(u, device="cuda", requires_grad=True)).output
        assert output.is_cuda
        np.testing.assert_array_equal(output.cpu(), expected)
