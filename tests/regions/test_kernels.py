"""The watershed and the merging, against slow and obvious references."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import segmentation

from cenn.kernels.regions import merging, watershed

SHAPES = st.tuples(st.integers(1, 14), st.integers(1, 14))
SEEDS = st.integers(0, 1000)


def is_same_partition(first, second):
    pair_count = len(set(zip(first.flat, second.flat, strict=True)))
    return pair_count == len(set(first.flat)) == len(set(second.flat))


def find_minimum(relief, pixel):
    y, x = pixel
    candidates = set(np.ndindex(relief.shape)) & {
        (y, x), (y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)
    }  # fmt: skip
    lowest = min(candidates, key=lambda candidate: (relief[candidate], candidate))
    return pixel if lowest == pixel else find_minimum(relief, lowest)


def iter_reference_merges(basins, strength):
    """Measure every boundary from the pixels, merge across the weakest, and repeat."""
    labels = basins.copy()
    while len(set(labels.flat)) > 1:
        boundaries = defaultdict(list)
        for y, x in np.ndindex(labels.shape):
            for other in (y + 1, x), (y, x + 1):
                if np.less(other, labels.shape).all() and labels[other] != labels[y, x]:
                    pair = frozenset([labels[other], labels[y, x]])
                    boundaries[pair] += [float(strength[other]), float(strength[y, x])]
        weakest = min(boundaries, key=lambda pair: np.mean(boundaries[pair]))
        labels[labels == max(weakest)] = min(weakest)
        yield np.mean(boundaries[weakest]), labels


@given(SHAPES, SEEDS, st.sampled_from([1, 3, 1000]))
def test_each_pixel_belongs_to_the_minimum_below_it(shape, seed, value_count):
    relief = np.random.default_rng(seed).integers(value_count, size=shape).astype(np.float32)
    basins, minima = watershed.label_basins(relief)
    for pixel in np.ndindex(shape):
        assert np.unravel_index(minima[basins[pixel] - 1], shape) == find_minimum(relief, pixel)
    assert len(set(minima)) == len(minima) == basins.max()


@given(SHAPES, SEEDS)
def test_flooding_matches_scikit_image(shape, seed):
    rng = np.random.default_rng(seed)
    # Without ties, and with seeds at every minimum, the watershed is unique.
    relief = rng.permutation(shape[0] * shape[1]).reshape(shape).astype(np.uint16)
    minima = watershed.label_basins(relief.astype(np.float32))[1]
    basins = np.zeros(shape, np.int32)
    basins.flat[minima] = 1 + np.arange(minima.size)
    expected = segmentation.watershed(relief, basins, connectivity=1)
    watershed.flood_unlabelled(relief, basins)
    np.testing.assert_array_equal(basins, expected)


@given(SHAPES, SEEDS)
def test_merges_match_the_reference(shape, seed):
    strength = np.random.default_rng(seed).random(shape, np.float32)
    basins, minima = watershed.label_basins(strength)
    pairs, sums, lengths = merging.measure_boundaries(basins, strength)
    indices, means = merging.merge_regions(pairs, sums, lengths, minima.size + 1)
    assert len(means) == minima.size - 1
    for count, (expected_mean, expected) in enumerate(iter_reference_merges(basins, strength), 1):
        assert means[count - 1] == pytest.approx(expected_mean)
        labels = merging.label_components(pairs[indices[:count]], minima.size + 1)[basins]
        assert is_same_partition(labels, expected)
