"""The papers' equations in plain NumPy, sharing no code with the package."""

import numpy as np

import cenn

GROUPS = ("A", "B", "z", "A2", "B2")


def gather_neighbours(image, boundary=-1):
    """Return each cell's 3×3 neighbourhood in `image`, with shape (3, 3, H, W)."""
    pad_options = {"mode": "edge"} if boundary == "zero_flux" else {"constant_values": boundary}
    padded = np.pad(image.astype(float), 1, **pad_options)
    return np.lib.stride_tricks.sliding_window_view(padded, image.shape)


def compute_state(template, y, u):
    """Return A*y + B*u + z + A2(y, y) + B2(u, u), for neighbourhoods `y` and `u`."""
    state = np.tensordot(template.A, y) + np.tensordot(template.B, u) + template.z
    for products, neighbours in (template.A2, y), (template.B2, u):
        if products is not None:
            state += np.einsum("abcd,abij,cdij->ij", products, neighbours, neighbours)
    return state


def compute_update_sums(errors, y, u):
    """Return Σ (d - y) pattern for each group of weights, for neighbourhoods `y` and `u`."""
    first = {"A": np.tensordot(y, errors), "B": np.tensordot(u, errors), "z": errors.sum()}
    products = (
        np.einsum("ij,abij,cdij->abcd", errors, neighbours, neighbours) for neighbours in (y, u)
    )
    return first | dict(zip(("A2", "B2"), products, strict=True))


def compute_errors(target, output, rule):
    """Return d - y, which is 0 in saturated cells for the gated `rule`."""
    return (target - output.astype(float)) * (np.abs(output) < 1 if rule == "lms" else 1)


def get_weights(template):
    return {name: value for name in GROUPS if (value := getattr(template, name)) is not None}


def make_contracting_template(order, rng):
    """Return a random template with contracting feedback, and so a unique steady state."""
    feedback = rng.uniform(-1, 1, (3, 3)) * (np.arange(9).reshape(3, 3) != 4)
    A2, B2 = rng.uniform(-1, 1, (2, 3, 3, 3, 3)) if order == 2 else (None, None)
    return cenn.Template(
        0.7 * feedback / np.abs(feedback).sum(),
        rng.uniform(-0.3, 0.3, (3, 3)),
        rng.uniform(-0.1, 0.1),
        None if A2 is None else 0.1 * A2 / np.abs(A2).sum(),
        None if B2 is None else 0.04 * B2,
    )


def make_grey_pair(network, rng, size=24):
    """Return a noise input and the steady output of `network` for it."""
    u = rng.uniform(-1, 1, (size, size)).astype(np.float32)
    y, neighbours = np.zeros(u.shape), gather_neighbours(u)
    for _ in range(100):
        y = np.clip(compute_state(network, gather_neighbours(y), neighbours), -1, 1)
    return u, y.astype(np.float32)
