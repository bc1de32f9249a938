"""Conversion of edge strengths to one-pixel-wide lines that reach junctions and the border.

Every step has a bounded dependency radius, so a large image can be processed in tiles.
"""

import numpy as np

from cenn.kernels.edges import skeletons
from cenn.kernels.edges.suppression import suppress_non_maxima
from cenn.kernels.edges.thinning import BitPlanes, thin_bit_planes
from cenn.typing import EdgeMap

# The combined dependency radius of all steps, for structures up to about 80 pixels wide.
READ_RADIUS = 96

# Ratios are relative to the threshold, and lengths are in pixels. The values were tuned on the
# BSDS500 validation set.

# Hysteresis keeps a weak ridge only near a strong one.
HIGH_RATIO, LOW_RATIO, MAX_HYSTERESIS_STEPS = 1.2, 0.9, 24
# A still weaker ridge is kept only where it closes a gap.
BRIDGE_RATIO, MAX_GAP_LENGTH = 0.6, 8
# An absolute strength, not a ratio.
CONFIDENT_STRENGTH = 0.6
# A ridge pixel is removed if the strength rises by this factor per pixel across it.
FALSE_RIDGE_SLOPE = 1.1
MAX_SPUR_LENGTH, MAX_HOLE_AREA, MIN_COMPONENT_SIZE = 3, 4, 12
# A smaller component is removed before gaps are closed.
MIN_SEED_SIZE = 3
# A skeleton branches towards each protrusion of its mask, and stops half a width before the image
# border. Between its endpoints, even a very weak ridge is more often correct than not.
MASK_MAX_SPUR_LENGTH, MASK_MAX_GAP_LENGTH, MASK_BRIDGE_RATIO = 5, 24, 0.12


def extract_ridge_lines(strength: EdgeMap, ridges: EdgeMap, threshold: float) -> EdgeMap:
    """Return the strengths of the connected lines along `ridges` at `threshold`, else 0."""
    padded = np.pad(ridges * (ridges >= LOW_RATIO * threshold), 1).ravel()
    width = ridges.shape[1] + 2
    skeletons.remove_false_ridges(padded, width, np.pad(strength, 1).ravel(), FALSE_RIDGE_SLOPE)
    high_threshold = min(HIGH_RATIO * threshold, (1 + threshold) / 2)
    lines = skeletons.apply_hysteresis(
        padded, width, high_threshold, LOW_RATIO * threshold, MAX_HYSTERESIS_STEPS
    )
    return _connect_lines(
        lines,
        padded,
        strength,
        BRIDGE_RATIO * threshold,
        MAX_SPUR_LENGTH,
        MAX_GAP_LENGTH,
        MIN_COMPONENT_SIZE,
    )


def thin_sharp_map(strength: EdgeMap) -> EdgeMap:
    """Thin a `strength` map whose lines are one pixel wide, which smoothing would dim by half."""
    ridges = suppress_non_maxima(strength)
    return ridges * (2 - ridges)


def add_small_components(lines: EdgeMap, strength: EdgeMap, threshold: float) -> EdgeMap:
    """Add to `lines` the pixels at which a sharp model's `strength` is confidently high.

    In small print, the letters are small components and spurs, which `lines` omits.
    """
    strengths = np.pad(
        np.maximum(lines, strength * (strength >= max(CONFIDENT_STRENGTH, threshold))), 1
    )
    foreground, width = (strengths.ravel() > 0).astype(np.int64), strengths.shape[1]
    thin_bit_planes(foreground, width)
    skeletons.remove_small_components(foreground, width, MIN_SEED_SIZE)
    return (strengths * (foreground != 0).reshape(strengths.shape))[1:-1, 1:-1]


def extract_mask_lines(
    strength: EdgeMap, threshold: float, min_size: int = MIN_COMPONENT_SIZE
) -> EdgeMap:
    """Return the connected centre lines of the mask `strength >= threshold`, with strengths."""
    padded = np.pad(strength, 1).ravel()
    mask = (padded >= threshold).astype(np.int64)
    skeletons.fill_small_holes(mask, strength.shape[1] + 2, MAX_HOLE_AREA)
    return _connect_lines(
        mask,
        padded,
        strength,
        MASK_BRIDGE_RATIO * threshold,
        MASK_MAX_SPUR_LENGTH,
        MASK_MAX_GAP_LENGTH,
        min_size,
    )


def thin_mask_map(strength: EdgeMap, threshold: float) -> EdgeMap:
    """Thin a mask model's `strength`, whose plateaus have no ridge.

    Use centre lines where it reaches `threshold`, and non-maximum suppression elsewhere.
    """
    dilated = strength >= threshold
    for view in (dilated, dilated.T) * 2:
        view[1:] |= view[:-1]
        view[:-1] |= view[1:]
    return np.maximum(
        extract_mask_lines(strength, threshold, min_size=1),
        suppress_non_maxima(strength) * ~dilated,
    )


def _connect_lines(
    lines: BitPlanes,
    line_strengths: EdgeMap,
    strength: EdgeMap,
    min_strength: float,
    max_spur_length: int,
    max_gap_length: int,
    min_size: int,
) -> EdgeMap:
    """Thin, prune and bridge `lines`. It and `line_strengths` are flat, with a border."""
    width, min_size = strength.shape[1] + 2, min(min_size, *strength.shape)
    thin_bit_planes(lines, width)
    skeletons.prune_spurs(lines, width, max_spur_length)
    thin_bit_planes(lines, width)
    skeletons.remove_small_components(lines, width, min(MIN_SEED_SIZE, min_size))
    padded_strength = np.pad(strength, 1, constant_values=skeletons.BORDER_STRENGTH).ravel()
    bridges = np.zeros_like(padded_strength)
    skeletons.bridge_gaps(lines, width, padded_strength, min_strength, max_gap_length, bridges)
    lines |= bridges > 0
    skeletons.fill_small_holes(lines, width, MAX_HOLE_AREA)
    thin_bit_planes(lines, width)
    skeletons.remove_small_components(lines, width, min_size)
    # A filled hole has no strength, so it gets `min_strength`.
    line_strengths = np.maximum(
        np.maximum(line_strengths, bridges, out=bridges), min_strength, out=bridges
    )
    line_strengths *= lines != 0
    return line_strengths.reshape(-1, width)[1:-1, 1:-1]
