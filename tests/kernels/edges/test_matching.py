import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial.distance import cdist

from cenn.kernels.edges.incremental_matching import make_neighbour_tile_table, match_incrementally
from cenn.kernels.edges.matching import count_bits, match_edges

SIZE, BORDER = 14, 4
WIDTH = SIZE + 2 * BORDER


def match_maps(maps, ground_truth, radius):
    """Match 64 maps of shape (SIZE, SIZE), stacked on the last axis."""
    words = np.packbits(maps, axis=-1, bitorder="little").view(np.int64)[..., 0]
    steps = [(y, x) for y in range(-4, 5) for x in range(-4, 5) if np.hypot(y, x) <= radius]
    offsets = np.array([y * WIDTH + x for y, x in sorted(steps, key=lambda s: np.hypot(*s))])
    used = match_edges(
        np.pad(words, BORDER).ravel(), np.flatnonzero(np.pad(ground_truth, BORDER)), offsets
    )
    used = used.reshape(WIDTH, WIDTH, 1)[BORDER:-BORDER, BORDER:-BORDER].copy()
    return np.unpackbits(used.view(np.uint8), axis=-1, bitorder="little").astype(bool)


def get_max_matching_size(edges, ground_truth, radius):
    is_candidate = cdist(np.argwhere(edges), np.argwhere(ground_truth)) <= radius
    return np.count_nonzero(maximum_bipartite_matching(csr_array(is_candidate)) >= 0)


@given(st.integers(0, 9999), st.floats(0, 4), st.floats(0, 0.6), st.booleans())
def test_matching_size_equals_scipy(seed, radius, density, nested):
    rng = np.random.default_rng(seed)
    maps = rng.random((SIZE, SIZE, 1 if nested else 64)) < np.linspace(0, 0.7, 64)
    ground_truth = rng.random((SIZE, SIZE)) < density
    used = match_maps(maps, ground_truth, radius)
    assert not (used & ~maps).any()
    for k in range(64):
        size = get_max_matching_size(maps[..., k], ground_truth, radius)
        assert (
            used[..., k].sum() == size == get_max_matching_size(used[..., k], ground_truth, radius)
        )


@given(st.integers(0, 9999), st.floats(0, 18), st.floats(0, 0.3), st.floats(0, 1))
def test_incremental_matching_size_equals_scipy(seed, radius, density, variability):
    rng = np.random.default_rng(seed)
    shape, border = rng.integers(1, 36, 2), int(radius) + 1
    strength = rng.random((*shape, 1)) + variability**3 * rng.random((*shape, 64))
    maps, ground_truth = strength < np.linspace(0.5, 0, 64), rng.random(shape) < density
    words = np.pad(np.packbits(maps, axis=-1, bitorder="little").view(np.int64)[..., 0], border)
    width, ground_truth_pixels = words.shape[1], np.flatnonzero(np.pad(ground_truth, border))
    used = match_incrementally(
        words.ravel(), ground_truth_pixels, make_neighbour_tile_table(radius, width), width
    )
    assert not (used & ~words.ravel()).any()
    for k in range(0, 64, 3):
        matched = used.reshape(words.shape)[border:-border, border:-border] >> k & 1
        size = get_max_matching_size(maps[..., k], ground_truth, radius)
        assert matched.sum() == size == get_max_matching_size(matched, ground_truth, radius)


def test_matching_is_independent_of_other_maps(rng):
    maps = rng.random((SIZE, SIZE, 1)) < np.linspace(0.1, 0.5, 64)
    ground_truth = rng.random((SIZE, SIZE)) < 0.3
    joint_result = match_maps(maps, ground_truth, 2.5)
    for k in range(64):
        assert np.array_equal(
            match_maps(maps & (np.arange(64) == k), ground_truth, 2.5)[..., k], joint_result[..., k]
        )


def test_matching_prefers_nearer_line():
    maps, ground_truth = np.zeros((SIZE, SIZE, 64), bool), np.zeros((SIZE, SIZE), bool)
    maps[[3, 7]], ground_truth[6] = True, True
    used = match_maps(maps, ground_truth, 4)
    assert used[7].all() and not used[3].any()


def test_count_bits_counts_each_bit_position():
    counts = np.zeros(64, np.int64)
    count_bits(np.array([0, 1, 5, -1]), counts)
    assert counts.tolist() == [3, 1, 2] + [1] * 61
