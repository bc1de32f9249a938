"""The BSDS500 boundary benchmark over a data set."""

from collections.abc import Callable, Iterable
from numbers import Real

import numpy as np

from cenn.errors import UsageError
from cenn.images.masks import Mask, thin_masks
from cenn.kernels.edges.suppression import suppress_non_maxima
from cenn.kernels.runtime.threads import use_workers
from cenn.scoring.counting import Counts, count_matches
from cenn.scoring.curves import EdgeScore, summarize_counts
from cenn.scoring.inputs import ArrayOrPath, ScoringInputs
from cenn.typing import EdgeMap

MAX_TOLERANCE = 0.1


def score_edges(
    maps: Iterable[ArrayOrPath],
    truths: Iterable[ArrayOrPath],
    *,
    thresholds: int = 99,
    tolerance: float = 0.0075,
    nms: bool = False,
    thin_truth: bool = True,
    within: Iterable[ArrayOrPath] | None = None,
    invert: bool | None = None,
    names: Iterable[object] = (),
    workers: int | None = None,
    on_image: Callable[[], object] = lambda: None,
) -> EdgeScore:
    """Score edge `maps` against `truths` as the BSDS500 boundary benchmark does.

    Args:
        maps: (H, W) arrays or paths, with bright edges on black. A generator bounds the memory.
        truths: The ground truth of each map: a list of annotators' masks, one mask, or a path.
        thresholds: The number of evenly spaced thresholds.
        tolerance: The maximum distance of a match, as a fraction of the image diagonal.
        nms: Thin soft maps by non-maximum suppression first.
        thin_truth: Thin wide ground truth like the maps. That of BSDS500 is already thin.
        within: For each map, a field-of-view mask that is bright at the pixels to score.
        invert: Whether the maps are dark on light. By default, a map that appears so is an error.
        names: The name of each map in error messages.
        workers: The number of images to score concurrently. The score does not depend on it.
        on_image: Called after each image.

    Returns:
        ODS, OIS, AP and the precision-recall curve.

    Raises:
        CennError: If an argument or a file is invalid, or the maps and the ground truth differ in
            number or in shape.

    Examples:
        >>> line = np.zeros((32, 32))
        >>> line[16, 4:28] = 1
        >>> cenn.score_edges([line], [line > 0]).ods
        1.0
    """
    inputs = ScoringInputs(maps, truths, within, thresholds, invert, names, on_image)
    if not (isinstance(tolerance, Real) and 0 <= float(tolerance) <= MAX_TOLERANCE):
        raise UsageError(
            f"tolerance must be a fraction of the image diagonal from 0 to {MAX_TOLERANCE}, "
            f"but got {tolerance!r}."
        )

    def count_image(strength: EdgeMap, annotations: list[Mask]) -> tuple[Counts, int]:
        lines = thin_masks(annotations) if thin_truth else annotations
        tips = np.logical_or.reduce(list(map(_find_stroke_tips, annotations, lines, strict=False)))
        strength = suppress_non_maxima(strength) if nms else strength
        counts = count_matches(strength, lines, tips, thresholds, tolerance)
        return counts, sum(int(np.count_nonzero(mask)) for mask in annotations)

    with use_workers(workers):
        return summarize_counts(inputs.iter_counts(count_image))


def _find_stroke_tips(mask: Mask, lines: Mask) -> Mask:
    """Return the pixels of `mask` that lie beyond the endpoints of its centre `lines`.

    Thinning shortens a stroke by half its width, and a map that covers the full length must not be
    penalised.
    """
    removed = mask & ~lines
    if removed.any():
        from scipy.spatial import KDTree

        tree = KDTree(np.argwhere(lines))
        is_endpoint = tree.query_ball_point(tree.data, 1.5, return_length=True) == 2
        removed[removed.copy()] = is_endpoint[tree.query(np.argwhere(removed))[1]]
    return removed
