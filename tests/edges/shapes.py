"""Synthetic images with known edges, and models with known strengths."""

from pathlib import Path

import numpy as np
from scipy import ndimage

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "datasets" / "samples"
EIGHT_CONNECTIVITY = np.ones((3, 3), int)


def compute_radii(shape, points=None):
    """Return the distance from a sub-pixel centre of `shape` to `points`, or to every pixel."""
    rows, columns = np.ogrid[: shape[0], : shape[1]] if points is None else np.transpose(points)
    return np.hypot(rows - shape[0] / 2 - 0.3, columns - shape[1] / 2 + 0.2)


def make_disc(shape, radius):
    return np.uint8(220 - 180 * np.clip(radius - compute_radii(shape) + 0.5, 0, 1))


def get_component_sizes(lines):
    """Return the sizes of the 8-connected components of `lines`."""
    return np.bincount(ndimage.label(lines, EIGHT_CONNECTIVITY)[0].ravel())[1:]


def count_regions(lines):
    """Return the number of regions into which `lines` divides the image."""
    return ndimage.label(lines == 0)[1]


class IdentityModel:
    """A model whose strength is the image brightness."""

    reach, alignment, threshold = 0, 1, 0.3

    def strength(self, rgb_image):
        return rgb_image[..., 0].copy()


class IdentityMaskModel(IdentityModel):
    mask_threshold = 0.5


class ShiftedGradientModel:
    """A gradient model that displaces every edge 0.7 working pixels to the right."""

    reach, alignment, threshold, working_pixels = 8, 1, 0.2, 10_000

    def strength(self, rgb_image):
        grey = ndimage.shift(rgb_image.mean(axis=2), (0, 0.7), order=1, mode="nearest")
        return np.minimum(3 * ndimage.gaussian_gradient_magnitude(grey, 1.5), 1)
