import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import ndimage

from cenn.kernels.edges.suppression import READ_RADIUS, suppress_non_maxima
from cenn.kernels.runtime.threads import use_workers


def apply_triangle_filter(image, radius):
    weights = np.convolve(*[np.ones(radius + 1) / (radius + 1)] * 2)
    return ndimage.correlate(image, np.outer(weights, weights))


def suppress_reference(strength):
    """Suppress `strength` in float64. Also return the mask of pixels insensitive to rounding."""
    light = apply_triangle_filter(np.pad(strength.astype(float), READ_RADIUS, "symmetric"), 1)
    sy, sx = np.gradient(apply_triangle_filter(light, 4))
    (syy, sxy), sxx = np.gradient(sy), np.gradient(sx, axis=1)
    angle = np.arctan2(syy * np.where(sxy > 0, -1, 1), sxx)
    step, coordinates = np.array([np.sin(angle), np.cos(angle)]), np.indices(light.shape)
    max_neighbour = np.maximum(
        *(ndimage.map_coordinates(light, coordinates + s, order=1) for s in (step, -step))
    )
    interior = (slice(READ_RADIUS, -READ_RADIUS),) * 2
    # The angle is only rounding error where sxy vanishes, or where both sxx and syy do.
    has_orientation = (abs(sxy) > 1e-7) & (np.hypot(sxx, syy) > 1e-7)
    is_unambiguous = (abs(1.01 * light - max_neighbour) > 1e-4) & has_orientation
    return np.where(1.01 * light < max_neighbour, 0, light)[interior], is_unambiguous[interior]


@given(st.integers(0, 9999), st.integers(1, 80), st.integers(1, 40))
@example(seed=5, height=5, width=5)  # By symmetry, sxx = syy = 0 at the centre of a 5×5 map.
def test_suppression_matches_reference(seed, height, width):
    strength = np.random.default_rng(seed).random((height, width), np.float32)
    expected, is_unambiguous = suppress_reference(strength)
    np.testing.assert_allclose(
        suppress_non_maxima(strength, fade=0)[is_unambiguous], expected[is_unambiguous], atol=1e-6
    )


@pytest.mark.parametrize("transform", [np.asarray, np.transpose])
def test_straight_ridge_is_reduced_to_centre_line(transform):
    ridge = np.exp(-(((np.arange(41) - 20) / 3) ** 2)) * np.ones((30, 1))
    thinned = transform(suppress_non_maxima(transform(ridge)))
    assert set(np.nonzero(thinned > 0.01)[1]) == {20}
    np.testing.assert_allclose(
        thinned[:7, 20] / thinned[15, 20], [0, 0.2, 0.4, 0.6, 0.8, 1, 1], 1e-6
    )


def test_result_is_bit_identical_for_crops_and_worker_counts(rng):
    strength = rng.random((150, 70), np.float32)
    with use_workers(1):
        expected = suppress_non_maxima(strength)
    with use_workers(3):
        assert np.array_equal(suppress_non_maxima(strength), expected)
    inner = suppress_non_maxima(strength[20:90, 11:60])[
        READ_RADIUS:-READ_RADIUS, READ_RADIUS:-READ_RADIUS
    ]
    assert np.array_equal(
        inner, expected[20 + READ_RADIUS : 90 - READ_RADIUS, 11 + READ_RADIUS : 60 - READ_RADIUS]
    )
