"""A naive NumPy implementation of the cell equations, as the simulator's test reference."""

import numpy as np
from scipy.integrate import solve_ivp

OUTPUTS = {
    "saturation": lambda x: np.clip(x, -1, 1),
    "limiter": lambda x: np.clip(x, -1, 1),
    "tanh": np.tanh,
    "sign": lambda x: np.where(x >= 0, 1.0, -1.0),
}


def gather_neighbours(cells, shape, boundary):
    """Return each cell's neighbourhood of `shape`, row-major, as (neighbours, *cells.shape)."""
    margins = [(length // 2, length // 2) for length in shape]
    if isinstance(boundary, str):
        padded = np.pad(cells, margins, {"zero_flux": "edge", "periodic": "wrap"}[boundary])
    else:
        padded = np.pad(cells, margins, constant_values=boundary)
    windows = np.lib.stride_tricks.sliding_window_view(padded, cells.shape)
    return windows.reshape(-1, *cells.shape)


def evaluate_polynomial(linear, quadratic, cells, boundary):
    total = np.tensordot(linear.ravel(), gather_neighbours(cells, linear.shape, boundary), 1)
    if quadratic is not None:
        neighbours = gather_neighbours(cells, quadratic.shape[: cells.ndim], boundary)
        total += (
            neighbours * np.tensordot(quadratic.reshape(len(neighbours), -1), neighbours, 1)
        ).sum(0)
    return total


def apply_weight_map(weights, cells, boundary):
    """Correlate `cells` with `weights`, which holds one neighbourhood per cell."""
    if weights is None:
        return 0
    neighbours = gather_neighbours(cells, weights.shape[cells.ndim :], boundary)
    return (np.moveaxis(neighbours, 0, -1) * weights.reshape(*cells.shape, -1)).sum(-1)


def correlate_layers(weights, cells, boundary):
    if weights is None:
        return 0
    neighbours = gather_neighbours(cells, (*weights.shape[:2], 1), boundary)
    return np.einsum(
        "pyxi,pio->yxo", neighbours, weights.reshape(len(neighbours), *weights.shape[2:])
    )


def correlate(template, weights, cells):
    if weights is None:
        return 0
    if hasattr(template, "layers"):
        return correlate_layers(weights, cells, template.boundary)
    return evaluate_polynomial(weights, None, cells, template.boundary)


def evaluate_nonlinear_term(term, fields, boundary):
    neighbour, centre, weights = fields[term.neighbour], fields[term.centre], term.weights
    if weights.ndim == 4:
        neighbours = gather_neighbours(neighbour, (*weights.shape[:2], 1), boundary)
        values = np.interp(neighbours[..., None] - centre[:, :, None], *term.points.T)
        return np.einsum("pyxio,pio->yxo", values, weights.reshape(-1, *weights.shape[2:]))
    shape = weights.shape + (1,) * (centre.ndim - weights.ndim)
    values = np.interp(gather_neighbours(neighbour, shape, boundary) - centre, *term.points.T)
    return np.tensordot(weights.ravel(), values, 1)


def compute_rate(template, u, x, bias=0, frozen=False, A_map=None, B_map=None):
    """Return dx/dt without the delayed terms."""
    y, boundary = OUTPUTS[template.output](x), template.boundary
    total = -x + template.z + bias + correlate(template, template.C, x)
    total += apply_weight_map(A_map, y, boundary) + apply_weight_map(B_map, u, boundary)
    if hasattr(template, "layers"):
        total += correlate(template, template.A, y) + correlate(template, template.B, u)
    else:
        total += evaluate_polynomial(template.A, template.A2, y, boundary)
        total += evaluate_polynomial(template.B, template.B2, u, boundary)
    for term in template.nonlinear:
        total += evaluate_nonlinear_term(term, {"u": u, "x": x, "y": y}, boundary)
    return np.where(frozen, 0, total / template.tau)


def integrate(template, u, x, dt, steps, method="euler", **options):
    u, x = np.asarray(u, float), np.asarray(x, float)
    limit_state = OUTPUTS["limiter"] if template.output == "limiter" else np.asarray

    def compute_derivative(x):
        return compute_rate(template, u, limit_state(x), **options)

    for _ in range(steps):
        k1 = compute_derivative(x)
        if method == "euler":
            x = x + dt * k1
        elif method == "heun":
            x = x + dt * (k1 + compute_derivative(x + dt * k1)) / 2
        else:
            k2 = compute_derivative(x + dt / 2 * k1)
            k3 = compute_derivative(x + dt / 2 * k2)
            x = x + dt * (k1 + 2 * k2 + 2 * k3 + compute_derivative(x + dt * k3)) / 6
        x = limit_state(x)
    return x


def integrate_with_scipy(template, u, x0, t_end, tolerance=1e-11, **options):
    """Return the state at `t_end`, computed by `solve_ivp`."""

    def compute_derivative(_, x):
        return compute_rate(template, u, x.reshape(x0.shape), **options).ravel()

    solution = solve_ivp(
        compute_derivative, (0, t_end), x0.ravel(), rtol=tolerance, atol=tolerance / 100
    )
    return solution.y[:, -1].reshape(x0.shape)


def integrate_by_method_of_steps(template, get_input, x0, t_end):
    """Return the state at `t_end`, from one `solve_ivp` call for each interval of one delay."""
    delay, state, start_time, get_past_state = template.delay, x0.ravel(), 0.0, lambda _: x0

    def compute_derivative(time, x):
        past_output = OUTPUTS[template.output](get_past_state(time - delay).reshape(x0.shape))
        bias = correlate(template, template.A_delayed, past_output)
        bias += correlate(template, template.B_delayed, get_input(max(time - delay, 0)))
        return compute_rate(template, get_input(time), x.reshape(x0.shape), bias).ravel()

    while start_time < t_end:
        interval = start_time, min(start_time + delay, t_end)
        solution = solve_ivp(
            compute_derivative, interval, state, "DOP853", rtol=1e-12, atol=1e-13, dense_output=True
        )
        get_past_state, state, start_time = solution.sol, solution.y[:, -1], interval[1]
    return state.reshape(x0.shape)
