import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import binary_erosion, distance_transform_cdt

from cenn import CennError, detect_edges, trace_edges
from cenn.kernels.edges.inpainting import fill_from_nearest

ROWS, COLUMNS = np.mgrid[:160, :200]
RADII = np.hypot(ROWS - 80, COLUMNS - 90)
MISSING = COLUMNS + ROWS // 3 < 100  # This covers a part of the disc.
IMAGE = np.where(MISSING, 0, 130 + 100 * (RADII < 40)).astype(np.uint8)


@pytest.mark.parametrize("model", ["multilayer", "second-order"])
@pytest.mark.parametrize("options", [{}, {"binary": True}, {"thin": False}, {"size": 100}])
def test_map_has_disc_but_no_rim(model, options):
    edges = detect_edges(IMAGE, model, missing=MISSING, **options)
    assert detect_edges(IMAGE, model, **options)[RADII > 50].max() > 0.3
    assert edges[RADII > 50].max() < 0.1
    assert not edges[MISSING].any()
    assert np.count_nonzero(edges[np.abs(RADII - 40) < 2] > 0.3) > 120


@pytest.mark.parametrize("size", [None, 100])
def test_curves_follow_disc_up_to_rim(size):
    points = np.concatenate(trace_edges(IMAGE, missing=MISSING, size=size))
    assert np.abs(np.hypot(*(points - (80, 90)).T) - 40).max() < 2
    pixels = tuple(np.rint(points).astype(int).T)
    assert not binary_erosion(MISSING, iterations=2)[pixels].any()
    assert distance_transform_cdt(~MISSING)[pixels].min() <= 2


@pytest.mark.parametrize("channel_shape", [(), (3,)])
def test_chunked_map_equals_whole_map(rng, channel_shape):
    da = pytest.importorskip("dask.array")
    image = rng.integers(0, 256, (100, 900, *channel_shape), np.uint8)
    missing = (np.abs(np.arange(900) - 500) < 200) | (rng.random((100, 900)) < 0.3)
    lazy = detect_edges(da.from_array(image, 70), "second-order", missing=da.from_array(missing))
    assert np.array_equal(lazy.compute(), detect_edges(image, "second-order", missing=missing))


@given(st.integers(0, 1000), st.integers(1, 12))
def test_fill_copies_nearest_valid_pixel_within_radius(seed, radius):
    missing = np.random.default_rng(seed).random((17, 23)) < 0.97
    missing[seed % 17, seed % 23] = False
    coordinates = np.indices(missing.shape, np.uint8).transpose(1, 2, 0)
    sources = coordinates.copy()
    fill_from_nearest(sources, missing, radius)
    distances = distance_transform_cdt(missing, "taxicab")
    actual = np.abs(sources.astype(int) - coordinates).sum(axis=2)
    assert np.array_equal(actual, distances * (distances <= radius))
    assert not missing[tuple(sources[distances <= radius].T)].any()


@pytest.mark.parametrize("missing", [MISSING.T, MISSING.astype(int)])
def test_invalid_mask_is_rejected(missing):
    with pytest.raises(CennError, match="missing must be a Boolean array"):
        detect_edges(IMAGE, missing=missing)
