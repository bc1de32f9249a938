"""The centre lines of the strokes in a pen drawing."""

import math
from functools import partial

import numpy as np
from scipy import ndimage

from cenn.edges.curves import Curves
from cenn.edges.junctions import join_strokes
from cenn.edges.lines import MAX_HOLE_AREA
from cenn.images import IntensityScale, to_rgb_image
from cenn.images.tiles import map_tiles
from cenn.kernels.edges.skeletons import fill_small_holes
from cenn.kernels.edges.thinning import thin_bit_planes
from cenn.typing import BoolArray, FloatArray, Image

# The default of the minimum difference between a stroke and its background, from 0 to 1.
MIN_CONTRAST = 0.15
# In pixels. A wider region counts as background.
MAX_STROKE_WIDTH = 80

# Estimating the background reads one stroke width, and thinning reads half of one.
_READ_RADIUS = 2 * MAX_STROKE_WIDTH
_POLARITY_SAMPLE_SIZE = 500_000


def trace_strokes(
    image: Image, intensity_scale: IntensityScale, min_contrast: float, missing: BoolArray | None
) -> list[FloatArray]:
    """Return one curve along each stroke of `image`, outside the mask `missing`.

    A dot is a curve of two equal points.
    """
    step = math.ceil(math.sqrt(math.prod(image.shape[:2]) / _POLARITY_SAMPLE_SIZE))
    is_dark = _has_dark_strokes(to_rgb_image(intensity_scale.apply(image[::step, ::step])))
    compute_skeleton = partial(
        _compute_skeleton,
        intensity_scale=intensity_scale,
        is_dark=is_dark,
        min_contrast=min_contrast,
    )
    maps = map_tiles(compute_skeleton, image, _READ_RADIUS, pixel_dtype=(np.float32, 2))
    skeleton, radii = maps[..., 0], maps[..., 1]
    if missing is not None:
        skeleton *= ~missing
    curves = join_strokes(Curves.from_lines(skeleton, radii).split(), radii)
    # A skeleton pixel without neighbours is a dot, or noise if it has no interior.
    padded = np.pad(skeleton > 0, 1)
    dots = [
        np.array([[row, column]] * 2, float)
        for row, column in np.argwhere((skeleton > 0) & (radii > 1)).tolist()
        if np.count_nonzero(padded[row : row + 3, column : column + 3]) == 1
    ]
    return curves + dots


def _has_dark_strokes(rgb_image: FloatArray) -> bool:
    """Return whether strokes are darker than the background, which covers more of `rgb_image`."""
    grey = rgb_image.mean(axis=2)
    return bool(((grey - ndimage.uniform_filter(grey, MAX_STROKE_WIDTH)) ** 3).sum() <= 0)


def _compute_skeleton(
    image: Image, intensity_scale: IntensityScale, is_dark: bool, min_contrast: float
) -> FloatArray:
    """Return two channels: the skeleton of the strokes, and the distance to the background."""
    channels = np.moveaxis(to_rgb_image(intensity_scale.apply(image)), 2, 0)
    # A coloured stroke differs most from the background in its most extreme channel.
    darkness = -np.minimum.reduce([*channels]) if is_dark else np.maximum.reduce([*channels])
    # Without padding, a shadow that deepens towards the border would count as a stroke.
    radius = MAX_STROKE_WIDTH // 2
    contrast = ndimage.white_tophat(np.pad(darkness, radius, "edge"), 2 * radius + 1)
    contrast = contrast[radius:-radius, radius:-radius]
    # A valley of less than half the contrast separates two strokes whose blur overlaps.
    is_stroke = contrast >= np.maximum(ndimage.grey_closing(contrast, 5) / 2, min_contrast)
    mask = np.pad(is_stroke, 1).astype(np.int64)
    fill_small_holes(mask.ravel(), mask.shape[1], MAX_HOLE_AREA)
    radii = ndimage.distance_transform_edt(mask)
    thin_bit_planes(mask.ravel(), mask.shape[1])
    return np.stack([mask, radii], axis=2, dtype=np.float32)[1:-1, 1:-1]
