"""Selection of a model's default cut, from images whose boundaries are known in full or in part."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import maximum_filter

from cenn.edges import EdgeModel
from cenn.edges.model import is_mask_model
from cenn.regions.rendering import find_boundaries
from cenn.regions.segmentation import build_hierarchy
from cenn.scoring.curves import compute_f_measure, divide_or_zero
from cenn.scoring.regions import (
    compare_regions,
    count_overlaps,
    label_enclosed_regions,
    pool_comparisons,
    sum_overlaps,
)
from cenn.typing import BoolArray, FloatArray, Image

# An image, each annotator's mask of boundaries, and the mask of labelled pixels.
type Example = tuple[Image, Sequence[BoolArray], BoolArray]

THRESHOLDS = np.arange(1, 25) / 25
SCORE_TOLERANCE = 0.01  # Scores within this fraction of the best are tied with it.
STROKE_TOLERANCE = 3  # The maximum distance from a stroke on a wall to its boundary, in pixels.


def find_region_threshold(model: EdgeModel, examples: Sequence[Example]) -> float | None:
    """Return the threshold that segments `examples` best, or None if they score all alike."""
    is_complete = all(valid_mask.all() for _, _, valid_mask in examples)
    scores = (_score_on_regions if is_complete else _score_on_strokes)(model, examples)
    if np.ptp(scores) == 0:
        return None
    # A few images give a noisy curve with a broad maximum, so take the middle of that plateau.
    ties = THRESHOLDS[scores >= (1 - SCORE_TOLERANCE) * scores.max()]
    return float(ties[ties.size // 2])


def _score_on_regions(model: EdgeModel, examples: Sequence[Example]) -> FloatArray:
    """Score `THRESHOLDS` on what the masks enclose: by object F for walls, else by covering."""
    comparisons = []  # For each annotation, one for each threshold.
    for image, masks, _ in examples:
        hierarchy = build_hierarchy(image, model)
        cuts = [hierarchy.label_basins(threshold) for threshold in THRESHOLDS]
        for mask in masks:
            if (ground_truth := label_enclosed_regions(mask)).max() < 2:
                continue
            table = count_overlaps(hierarchy.basins[~mask], ground_truth[~mask])
            tables = (sum_overlaps(table.data, cut[table.row], table.col) for cut in cuts)
            comparisons.append(list(map(compare_regions, tables)))
    scores = (pool_comparisons([column]) for column in zip(*comparisons, strict=True))
    values = [score.object_f if is_mask_model(model) else score.covering for score in scores]
    return np.array(values) if values else np.zeros(THRESHOLDS.size)


def _score_on_strokes(model: EdgeModel, examples: Sequence[Example]) -> FloatArray:
    """Score `THRESHOLDS` by the F-measure of the boundaries, as the labelled pixels estimate it.

    Recall is the fraction of the strokes on walls that a boundary follows. A boundary on a
    background stroke is false, so those strokes sample the density of false boundaries.
    """
    counts, totals = np.zeros((3, THRESHOLDS.size)), np.zeros((3, 1))
    for image, masks, valid_mask in examples:
        hierarchy, is_marked = build_hierarchy(image, model), np.any(masks, axis=0)
        walls, background = valid_mask & is_marked, valid_mask & ~is_marked
        totals[:, 0] += np.array([walls.sum(), background.sum(), valid_mask.size])
        for index, threshold in enumerate(THRESHOLDS):
            boundaries = find_boundaries(hierarchy.cut_regions(threshold=threshold))
            is_near = maximum_filter(boundaries, 2 * STROKE_TOLERANCE + 1)
            counts[:, index] += is_near[walls].sum(), boundaries[background].sum(), boundaries.sum()
    recalls, false_densities, densities = divide_or_zero(counts, totals)
    precisions = np.maximum(1 - divide_or_zero(false_densities, densities), 0)
    return compute_f_measure(recalls, precisions)
