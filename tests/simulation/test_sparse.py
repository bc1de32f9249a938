"""Stepping only the active cell groups is bit-identical to stepping the full grid."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cenn import Nonlinear, Template, load_template, simulate
from cenn.kernels.cells.equations import take_runge_kutta_stage
from cenn.simulation.grids.base import Inputs
from cenn.simulation.grids.cpu import CpuGrid
from cenn.simulation.grids.sparse import SparseCells
from cenn.simulation.integrators import Stepper
from cenn.simulation.model import Model

INPUT_COUPLING = Nonlinear([[1, 0, 0], [0, 0, 1], [0, 1, 0]], [(-1, -0.2), (1, 0.2)], "u", "x")
TEMPLATES = [
    load_template("halftone_5"),
    load_template("ccd_horizontal"),
    Template([[0, 0, 1.5], [0, 2, 0], [1.5, 0, 0]], 0.5, 1.2, nonlinear=[INPUT_COUPLING]),
]


@settings(max_examples=60)
@given(
    template=st.sampled_from(TEMPLATES),
    shape=st.tuples(st.integers(1, 40), st.integers(1, 90)),
    boundary=st.sampled_from([-1, 0.3, "zero_flux"]),
    stepper=st.sampled_from([Stepper("rk4", 0.3), Stepper("heun", 0.25)]),
    seed=st.integers(0, 999),
)
def test_sparse_steps_match_tiled_steps(template, shape, boundary, stepper, seed):
    rng, model = (
        np.random.default_rng(seed),
        Model.from_template(template.replace(boundary=boundary)),
    )
    u = np.where(rng.random(shape) < 0.02, rng.uniform(-1, 1, shape), -1).astype(np.float32)
    free = (rng.random(shape) < 0.99).astype(np.float32)
    grid = CpuGrid(model, Inputs(u, u, float(template.z), free))
    routine = grid._make_routine(take_runge_kutta_stage, stepper.coefficients)
    sparse = SparseCells(model, routine, grid._get_fields(), grid.read()[1])
    for step_count in 1, 80, 150:
        sparse.advance(step_count)
        grid.advance(stepper, step_count)
        assert np.array_equal(sparse.state, grid.state)


@pytest.mark.parametrize("name", ["halftone_3", "ccd_vertical"])
def test_sparse_steady_state_matches_full_grid(name, rng, monkeypatch):
    u = np.full((131, 200), -1, np.float32)
    u[20:50, 150:] = rng.uniform(-1, 1, (30, 50))
    advance, fractions = SparseCells.advance, []
    monkeypatch.setattr(
        SparseCells,
        "advance",
        lambda self, n: fractions.append(self.active_fraction) or advance(self, n),
    )
    serial = simulate(load_template(name), u, workers=1)
    parallel = simulate(load_template(name), u, workers=3)
    assert parallel.steps == serial.steps and np.array_equal(parallel.state, serial.state)
    assert serial.settled and min(fractions) < 0.05
    monkeypatch.setattr(CpuGrid, "skips_inactive_cells", False)
    assert np.array_equal(serial.output, simulate(load_template(name), u).output)
