"""Networks with numerically difficult steady states, shared by the tests of every grid."""

import numpy as np

from cenn import Template

HEAT = [[0, 1, 0], [1, -3, 1], [0, 1, 0]]
CHECKERBOARD = [[0.5, -0.5], [-0.5, 0.5]]
WEAK_CROSS = [[0, 0.1, 0], [0.1, 0, 0.1], [0, 0.1, 0]]

# Each case is (A, z, boundary, x0, expected steady-state output).
CASES = {
    "near a limit cycle": ([[0.99, 2, -0.99]], 0, 0, [[0.1, 0.1]], [[-1, -1]]),
    "saturated, then flips": (2, -1.01, 0, [[100]], [[-1]]),
    "ghost equilibrium": (2, -1.00000001, 0, [[1]], [[-1]]),
    "coupled ghost": ([[0.5, 1.5, 0.5]], -1.50000001, "periodic", [[1, 1]], [[-1, -1]]),
    "near the unstable point": (2, 0, 0, [[1e-9, -1e-9]], [[1, -1]]),
    "coupled, near the unstable point": ([[0.2, 1, 0.3]], 0, "periodic", [[1e-20, 0]], [[1, 1]]),
    "on the unstable point": (2, 0, 0, [[0]], [[0]]),
    "drift": (1, 0.001, 0, [[0]], [[1]]),
    "coupled drift": ([[0.25, 0.5, 0.25]], 1e-4, "zero_flux", [[0.5, -0.5]], [[1, 1]]),
    "slow": (0.99, 0.005, 0, [[0]], [[0.5]]),
    "coupled and slow": ([[0.333, 0.333, 0.333]], 5e-4, "periodic", [[0, 0]], [[0.5, 0.5]]),
    "stiff": (-9, 5, 0, [[0]], [[0.5]]),
    "heat": (HEAT, 0, "periodic", CHECKERBOARD, [[0, 0], [0, 0]]),
    "damped rotation": ([[-3, 0.9, 3]], 0, 0, [[0.1, 0.1]], [[0, 0]]),
    "near a basin boundary": ([[3, 2, 3]], 0, 0, [[0.9, -0.3, -0.5]], [[-1, -1, -1]]),
    "own neighbour": (WEAK_CROSS, 0.2, "zero_flux", [[0]], [[1 / 3]]),
}


def assert_settles(case, dtype, simulate):
    """Assert that `simulate`, bound to the grid under test, reaches the steady state of `case`."""
    A, z, boundary, x0, expected = CASES[case]
    result = simulate(Template(A, 0, z, boundary=boundary), np.zeros(np.shape(x0), dtype), x0)
    assert result.settled and result.problem is None
    assert result.output.dtype == dtype
    np.testing.assert_allclose(result.output, expected, atol=1e-5)
