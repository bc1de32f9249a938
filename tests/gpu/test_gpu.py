import os
import runpy
import subprocess
import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cenn import CennError, Template, simulate
from cenn.kernels.cells import equations
from cenn.simulation.model import Model

requires_numba_cuda = pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs the cuda extra")


def has_gpu():
    try:
        simulate(Template(1, 1, 0), [[0.0]], device="cuda")
    except CennError:
        return False
    return True


def run_comparisons(**environment):
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("comparisons.py")]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def test_comparisons_pass_in_cuda_simulator():
    run_comparisons(NUMBA_ENABLE_CUDASIM="1")


def test_comparisons_pass_on_gpu():
    if not has_gpu():
        pytest.skip("needs a GPU")
    run_comparisons()


def test_missing_gpu_raises_descriptive_error():
    if has_gpu():
        pytest.skip("needs a machine without a GPU")
    with pytest.raises(CennError, match=r"no NVIDIA GPU|cenn\[cuda\]"):
        simulate(Template(1, 1, 0), [[0.0]], device="cuda")


@pytest.mark.parametrize(
    ("capability", "is_supported"), [("70", False), ("75", True), ("120", True)]
)
def test_gpu_older_than_turing_is_refused(monkeypatch, capability, is_supported):
    runtime = SimpleNamespace(getDeviceCount=lambda: 1)
    device = SimpleNamespace(compute_capability=capability)
    cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=runtime, Device=lambda: device))
    import_module("cenn.kernels.cells.cuda")
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    gpu_type = runpy.run_path(find_spec("cenn.simulation.grids.gpu").origin)["Gpu"]
    with nullcontext() if is_supported else pytest.raises(CennError, match=r"sm_75.*got sm_70"):
        gpu_type()


def test_cpu_simulation_does_not_import_cuda():
    program = (
        "import sys, cenn; cenn.simulate(cenn.load_template('edge'), [[1.0]]);"
        "sys.exit(any(name in sys.modules for name in ('numba.cuda', 'cupy', 'cuda.bindings')))"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@requires_numba_cuda
@pytest.mark.parametrize(
    ("operation", "dtype"),
    [
        (equations.compute_drive, "float32"),
        (equations.solve_steady_state, "float32"),
        (equations.take_euler_step, "float32"),
        (equations.take_runge_kutta_stage, "float32"),
        (equations.check_convergence, "float32"),
        (equations.check_convergence, "float64"),
    ],
)
def test_kernels_compile_with_float64_only_for_float64_dtype(monkeypatch, operation, dtype):
    from numba.cuda import dispatcher

    from cenn.kernels.cells.cuda import KernelVariant, Tile, compile_ptx

    device = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: device)
    second_order = Template(np.ones((3, 3)), 0, 0, np.eye(9).reshape(3, 3, 3, 3), output="tanh")
    pattern, weights, read_radius, *_ = Model.from_template(second_order).feedback
    pattern, tile = pattern._replace(masked=True), Tile(32, 4, 2)
    variant = KernelVariant(
        operation, pattern, read_radius, True, len(weights), 4, tile, np.dtype(dtype)
    )
    assembly = compile_ptx(variant, device.compute_capability)
    assert f"fma.rn.f{dtype[-2:]}" in assembly
    assert (".f64" in assembly) == (dtype == "float64")
