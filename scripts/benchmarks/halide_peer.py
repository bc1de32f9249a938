# /// script
# requires-python = "==3.12.*"
# dependencies = ["halide>=21", "numpy"]
# ///
"""Euler steps of a 3×3 template in Halide, with constant weights and ten fused steps per tile.

simulate.py runs this script in a child process. The boundary is fixed, which compiles to a
`select`. Zero flux clamps an index in every step, which makes Halide many times slower.
"""

from collections.abc import Callable

import halide as hl
import numpy as np
from numpy.typing import NDArray
from peer_process import ArrayJob, serve_job

FUSED_STEPS = 10
VECTOR_WIDTH = 16
MARGIN = 32  # Padding, so that a tile's halo and last vector need no bounds checks.
X, Y, X_OUTER, Y_OUTER = (hl.Var(name) for name in ("x", "y", "x_outer", "y_outer"))

type FloatArray = NDArray[np.float32 | np.float64]


def add_correlation(
    weights: FloatArray, read_cell: Callable[[hl.Expr, hl.Expr], hl.Expr], total: hl.Expr
) -> hl.Expr:
    """Return `total` plus the correlation of `weights` with the cells that `read_cell` returns."""
    for (row, column), weight in np.ndenumerate(weights):
        total += hl.f32(float(weight)) * read_cell(X + column - 1, Y + row - 1)
    return total


def make_simulation_job(
    A: FloatArray,
    B: FloatArray,
    z: float,
    boundary: float,
    u: FloatArray,
    tile_shape: tuple[int, int],
    step_count: int,
    dt: float,
) -> ArrayJob:
    """Compile a job that returns the output for `u`, which is also the initial state."""
    state_input, drive_input = (hl.ImageParam(hl.Float(32), 2) for _ in range(2))
    is_inside = (X >= 0) & (X < u.shape[1]) & (Y >= 0) & (Y < u.shape[0])  # noqa: SIM300
    boundary_value = hl.f32(float(boundary))

    drive_function = hl.Func()
    drive_function[X, Y] = add_correlation(
        B, lambda x, y: state_input[x + MARGIN, y + MARGIN], hl.f32(float(z))
    )
    drive_function.vectorize(X, VECTOR_WIDTH).parallel(Y, 16)

    final_state, state, stages = hl.Func(), state_input[X + MARGIN, Y + MARGIN], []
    for _ in range(FUSED_STEPS):
        stages.append(stage := hl.Func())
        stage[X, Y] = (state, hl.select(is_inside, hl.clamp(state, -1, 1), boundary_value))
        cell_drive = drive_input[X + MARGIN, Y + MARGIN]
        target_state = add_correlation(A, lambda x, y: stages[-1][x, y][1], cell_drive)
        state = stage[X, Y][0] + hl.f32(float(dt)) * (target_state - stage[X, Y][0])
    final_state[X, Y] = state
    final_state.tile(X, Y, X_OUTER, Y_OUTER, X, Y, *map(int, tile_shape[::-1]))
    final_state.vectorize(X, VECTOR_WIDTH).parallel(Y_OUTER)
    for stage in stages:
        stage.compute_at(final_state, X_OUTER)
        stage.align_storage(X, VECTOR_WIDTH).vectorize(X, VECTOR_WIDTH)
    compute_drive = drive_function.compile_to_callable([state_input])
    run_fused_steps = final_state.compile_to_callable([state_input, drive_input])
    interior = np.s_[MARGIN:-MARGIN, MARGIN:-MARGIN]
    padded_shape = np.add(u.shape, 2 * MARGIN)
    drive, *state_buffers = (np.full(padded_shape, boundary, np.float32) for _ in range(3))

    def run_simulation() -> FloatArray:
        x, next_x = state_buffers
        x[interior] = u
        compute_drive(x, drive[interior])
        for _ in range(step_count // FUSED_STEPS):
            run_fused_steps(x, drive, next_x[interior])
            x, next_x = next_x, x
        return x[interior].clip(-1, 1)

    return run_simulation


if __name__ == "__main__":
    serve_job(simulation=make_simulation_job)
