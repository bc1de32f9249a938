"""The level of each merge: the threshold at which its boundary disappears.

The odds of a boundary's mean strength are weighted by the size of its regions, and by how much they
differ. The constants were chosen on BSDS500's train and val splits, and on ISBI 2012.
"""

import numpy as np
from numpy.typing import NDArray

from cenn.kernels.regions.merging import find_higher_minima
from cenn.regions.hierarchy import LabelImage
from cenn.typing import EdgeMap, FloatArray

AREA_EXPONENT, CONTRAST_EXPONENT = 0.2, 0.5
# At this area in working pixels, and this contrast in grey levels, a level equals the strength.
NEUTRAL_AREA, NEUTRAL_CONTRAST = 5000, 40
CONTRAST_OFFSET = 10  # A strong edge can thus separate regions of equal mean colour.


def weigh_colour_contrasts(region_sums: FloatArray) -> FloatArray:
    """Return each merge's weight, from the area and channel sums of its two regions."""
    colours = region_sums[..., 1:] / region_sums[..., :1]
    contrasts = np.sqrt(np.mean((colours[:, 0] - colours[:, 1]) ** 2, axis=1))
    ratios = (contrasts + CONTRAST_OFFSET) / (NEUTRAL_CONTRAST + CONTRAST_OFFSET)
    return ratios**CONTRAST_EXPONENT


def measure_wall_heights(
    mean_strengths: FloatArray, merges: NDArray[np.int32], basins: LabelImage, strength: EdgeMap
) -> FloatArray:
    """Return how far each of `mean_strengths` rises above both regions' minima of `strength`.

    Adjacent cells have similar colours, but unlike a dip within a wall each has a deep interior.
    """
    minima = np.ones(basins.max() + 1, strength.dtype)
    np.minimum.at(minima, basins.ravel(), strength.ravel())
    return np.maximum(mean_strengths - find_higher_minima(merges, minima.astype(np.float64)), 0)


def compute_levels(
    evidence: FloatArray, mean_strengths: FloatArray, areas: FloatArray
) -> FloatArray:
    """Return the levels from 0 to 1 whose odds are `evidence / (1 - mean_strengths)`, weighted.

    The weight grows with the smaller of each merge's two `areas`, which are in working pixels.
    """
    weighted = evidence * (areas.min(axis=1) / NEUTRAL_AREA) ** AREA_EXPONENT
    totals = weighted + (1 - mean_strengths)
    return np.divide(weighted, totals, out=np.zeros_like(totals), where=totals > 0)
