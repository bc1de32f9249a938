"""Tasks whose targets come from NumPy and SciPy, never from a network."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage import morphology, segmentation

import cenn

SEEDS = range(3)
BLOCK = np.ones((3, 3), bool)


class Task(NamedTuple):
    target: Callable
    density: tuple[float, float]  # The range of an input's fraction of black cells.

    def sample_pairs(self, rng, count=8):
        """Return `count` inputs of mixed sizes, and their targets."""
        sizes = rng.integers(14, 24, (count, 2))
        masks = [rng.random(size) < rng.uniform(*self.density) for size in sizes]
        return [mask_to_cells(mask) for mask in masks], [
            mask_to_cells(self.target(mask)) for mask in masks
        ]


def mask_to_cells(mask):
    return np.where(mask, 1, -1).astype(np.float32)


def count_wrong_cells(template, inputs, targets, states=None):
    states = states or [None] * len(inputs)
    results = [cenn.simulate(template, u, x0) for u, x0 in zip(inputs, states, strict=True)]
    assert all(result.settled for result in results)
    return sum(int((r.output != d).sum()) for r, d in zip(results, targets, strict=True))


def make_scene(rng):
    """Return an image of noisy colour patches, and their outlines."""
    seeds = rng.random((64, 64)) < 0.002
    nearest = ndimage.distance_transform_edt(~seeds, return_indices=True)[1]
    image = rng.random((64, 64, 3))[tuple(nearest)] + rng.normal(0, 0.08, (64, 64, 3))
    outlines = segmentation.find_boundaries(nearest[0] * 64 + nearest[1])
    return np.clip(image, 0, 1).astype(np.float32), morphology.thin(outlines)


def shift_mask(mask, row_shift, column_shift):
    return ndimage.shift(mask, (row_shift, column_shift), order=0)


def count_black_neighbours(mask):
    return ndimage.convolve(mask.astype(int), BLOCK, mode="constant") - mask


def cast_shadow(mask):
    return np.maximum.accumulate(mask, axis=1)


def draw_sierpinski(mask):
    """Set the cells where `mask` is set, or exactly one output above or above left is."""
    rows = np.zeros(np.add(mask.shape, 1), bool)
    for row, input_row in enumerate(mask):
        rows[row + 1, 1:] = input_row | (rows[row, 1:] ^ rows[row, :-1])
    return rows[1:, 1:]


def detect_components(mask):
    """Draw each row's runs of set cells as single cells, one cell apart, from the right end."""
    run_counts = (np.diff(mask.astype(int), prepend=0) == 1).sum(axis=1, keepdims=True)
    distances = np.arange(mask.shape[1])[::-1]
    return (distances % 2 == 0) & (distances < 2 * run_counts)


DENSE, EVEN, SPARSE = (0.4, 0.95), (0.35, 0.65), (0.02, 0.08)
LOCAL = {
    "edge": Task(lambda mask: mask & (count_black_neighbours(mask) < 8), DENSE),
    "corner": Task(lambda mask: mask & (count_black_neighbours(mask) < 4), EVEN),
    "erosion": Task(ndimage.binary_erosion, DENSE),
}
WAVES = {
    "shadow": Task(cast_shadow, SPARSE),
    "shadow up": Task(lambda mask: cast_shadow(mask[::-1].T).T[::-1], SPARSE),
    "shadow alone": Task(lambda mask: cast_shadow(mask) & ~mask, SPARSE),
    "hole filling": Task(ndimage.binary_fill_holes, EVEN),
    "holes alone": Task(lambda mask: ndimage.binary_fill_holes(mask) & ~mask, EVEN),
}
PRODUCTS = {
    "xor": Task(lambda mask: shift_mask(mask, 0, 1) ^ shift_mask(mask, 0, -1), EVEN),
    "life": Task(lambda mask: count_black_neighbours(mask) | mask == 3, (0.15, 0.75)),
}
SIERPINSKI = Task(draw_sierpinski, SPARSE)
COMPONENTS = Task(detect_components, (0.1, 0.9))
