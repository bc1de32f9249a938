"""Space-variant weights: `A_map` and `B_map`."""

import numpy as np
import pytest

from cenn import Template, energy, simulate
from tests import naive


@pytest.mark.parametrize("boundary", [0.3, "zero_flux", "periodic"])
@pytest.mark.parametrize("shape", [(1, 1), (130, 570)])
def test_weight_maps_match_reference_across_tiles(rng, shape, boundary):
    template = Template(rng.normal(0, 0.3, (3, 3)), 0.5, 0.1, boundary=boundary)
    u, x0 = rng.uniform(-1, 1, (2, *shape))
    maps = {"A_map": rng.normal(0, 0.3, (*shape, 1, 5)), "B_map": rng.normal(size=(*shape, 3, 1))}
    result = simulate(template, u, x0, t_end=1.4, dt=0.1, method="euler", workers=3, **maps)
    expected = naive.integrate(template, u, x0, 0.1, 14, **maps)
    np.testing.assert_allclose(result.state, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("cell_weights", "z", "x0", "expected"),
    [
        ([[0, -40, 0], [0, 0.5, 0]], 0.41, [0.9, 0], [0.01, 0.82]),
        ([[0, 0.9, 3], [-3, 0.9, 0]], 0, [0.1, 0.1], [0, 0]),
        ([[0, 2, 3], [3, 2, 0]], 0, [0.2, -0.3], [-1, -1]),
    ],
    ids=["one stiff cell", "damped rotation", "near a basin boundary"],
)
def test_default_step_accounts_for_weight_map(cell_weights, z, x0, expected):
    """Without `A_map`, the template would be solved in closed form."""
    x0, A_map = np.array([x0], np.float32), np.reshape(cell_weights, (1, 2, 1, 3))
    result = simulate(Template(0, 0, z, boundary=0), x0=x0, A_map=A_map)
    assert result.settled
    np.testing.assert_allclose(result.output, [expected], atol=1e-5)


def test_associative_memory_recalls_patterns_at_lower_energy(rng):
    patterns = rng.choice([-1.0, 1], (2, 1, 24))
    neighbours = [naive.gather_neighbours(pattern, (1, 13), "periodic") for pattern in patterns]
    hebbian_weights = (
        sum(pattern * others for pattern, others in zip(patterns, neighbours, strict=True)) / 6
    )
    memory, A_map = (
        Template(0, 0, 0, boundary="periodic"),
        np.moveaxis(hebbian_weights, 0, -1)[:, :, None],
    )
    for pattern in patterns:
        corrupted = np.where(np.arange(24) % 8 == 3, -pattern, pattern)
        assert np.array_equal(simulate(memory, x0=corrupted, A_map=A_map).output, pattern)
        assert energy(memory, None, pattern, A_map=A_map) < energy(
            memory, None, corrupted, A_map=A_map
        )
