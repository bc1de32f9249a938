"""Overlap of masks with the ground truth: Dice, IoU and centre-line Dice."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cenn.files.display import Displayable, format_summary
from cenn.images.masks import Mask, thin_masks
from cenn.kernels.edges.matching import count_bits
from cenn.kernels.runtime.threads import use_workers
from cenn.scoring.counting import compute_threshold_indices, iter_thinned_maps
from cenn.scoring.curves import compute_f_measure, divide_or_zero
from cenn.scoring.inputs import ArrayOrPath, ScoringInputs
from cenn.typing import EdgeMap, FloatArray, IntArray


class Overlap(NamedTuple):
    """The overlap metrics of one image.

    Attributes:
        dice, iou, centre_line_dice: As in `MaskScore`.
    """

    dice: float
    iou: float
    centre_line_dice: float


@dataclass(frozen=True, eq=False)
class MaskScore(Displayable):
    """Metrics pooled over the pixels of all images, at the threshold that maximises Dice.

    Attributes:
        dice: Twice the area of the intersection, divided by the sum of both areas.
        iou: The area of the intersection, divided by that of the union.
        centre_line_dice: The harmonic mean of the fractions of each skeleton in the other mask.
        threshold: The strength at which the maps are binarised.
        images: The metrics of each image at `threshold`.
    """

    dice: float
    iou: float
    centre_line_dice: float
    threshold: float
    images: list[Overlap] = field(repr=False)

    def __str__(self) -> str:
        return format_summary("MaskScore", vars(self) | {"images": len(self.images)})


def score_masks(
    maps: Iterable[ArrayOrPath],
    truths: Iterable[ArrayOrPath],
    *,
    thresholds: int = 99,
    within: Iterable[ArrayOrPath] | None = None,
    invert: bool | None = None,
    names: Iterable[object] = (),
    workers: int | None = None,
    on_image: Callable[[], object] = lambda: None,
) -> MaskScore:
    """Score masks, or unthinned soft maps, by their overlap with the ground truth.

    Args:
        maps, truths, thresholds, within, invert, names, workers, on_image: As for `score_edges`.

    Returns:
        The metrics at the threshold that maximises Dice.

    Raises:
        CennError: If an argument or a file is invalid, as for `score_edges`.
    """
    inputs = ScoringInputs(maps, truths, within, thresholds, invert, names, on_image)
    with use_workers(workers):
        images = list(
            inputs.iter_counts(partial(_count_overlap_pixels, threshold_count=thresholds))
        )
    total = np.sum(images, axis=0)
    best_index = _find_best_threshold_index(total)
    overlaps = [_compute_overlap(counts[:, best_index]) for counts in images]
    return MaskScore(
        *_compute_overlap(total[:, best_index]), (best_index + 1) / (thresholds + 1), overlaps
    )


def best_dice(
    maps: Iterable[ArrayOrPath],
    truths: Iterable[ArrayOrPath],
    *,
    thresholds: int = 99,
    within: Iterable[ArrayOrPath] | None = None,
) -> tuple[float, float]:
    """Return the threshold and Dice of `score_masks`, without computing centre lines.

    Args:
        maps, truths, thresholds, within: As for `score_edges`.

    Raises:
        CennError: If an argument or a file is invalid, as for `score_edges`.
    """
    inputs = ScoringInputs(maps, truths, within, thresholds, invert=False)
    counts = inputs.iter_counts(
        lambda strength, masks: _count_areas(
            compute_threshold_indices(strength, thresholds), masks, thresholds
        )
    )
    total = np.asarray(sum(counts))
    best_index = _find_best_threshold_index(total)
    return (best_index + 1) / (thresholds + 1), float(_compute_dice(total)[best_index])


def _count_areas(
    threshold_indices: IntArray, masks: list[Mask], threshold_count: int
) -> NDArray[np.int64]:
    """Count the true positive, ground-truth and predicted pixels at each threshold."""
    ground_truth_indices = np.concatenate([threshold_indices[mask] for mask in masks])
    predicted = _count_at_thresholds(threshold_indices.ravel(), threshold_count) * len(masks)
    return np.stack(
        [
            _count_at_thresholds(ground_truth_indices, threshold_count),
            np.full(threshold_count, ground_truth_indices.size),
            predicted,
        ]
    )


def _count_overlap_pixels(
    strength: EdgeMap, masks: list[Mask], threshold_count: int
) -> NDArray[np.int64]:
    """Return seven rows of counts per threshold, starting with the three of `_count_areas`.

    Rows 3 and 4 count the centre-line pixels of `masks` inside the map, and in total. Rows 5 and 6
    count the centre-line pixels of the map inside `masks`, and in total.
    """
    threshold_indices = compute_threshold_indices(strength, threshold_count)
    line_counts = np.zeros((2, threshold_count), np.int64)
    for block, lines in iter_thinned_maps(np.pad(threshold_indices, 1), threshold_count):
        for mask in masks:
            count_bits(lines[np.pad(mask, 1).ravel()], line_counts[0, block])
            count_bits(lines, line_counts[1, block])
    ground_truth_line_counts = _count_areas(threshold_indices, thin_masks(masks), threshold_count)[
        :2
    ]
    return np.vstack(
        [
            _count_areas(threshold_indices, masks, threshold_count),
            ground_truth_line_counts,
            line_counts,
        ]
    )


def _count_at_thresholds(threshold_indices: IntArray, threshold_count: int) -> NDArray[np.int64]:
    counts = np.bincount(threshold_indices.clip(0, threshold_count), minlength=threshold_count + 1)
    return counts[::-1].cumsum()[::-1][1:]


def _compute_dice(counts: NDArray[np.int64]) -> FloatArray:
    intersection, ground_truth, predicted = counts[:3]
    return divide_or_zero(2 * intersection, ground_truth + predicted)


def _find_best_threshold_index(counts: NDArray[np.int64]) -> int:
    """Return the index that maximises Dice. Among ties, the median is the most robust."""
    dice = _compute_dice(counts)
    ties = np.flatnonzero(dice == dice.max())
    return int(ties[ties.size // 2])


def _compute_overlap(counts: NDArray[np.int64]) -> Overlap:
    dice = float(_compute_dice(counts))
    return Overlap(
        dice,
        dice / (2 - dice),
        float(compute_f_measure(*divide_or_zero(counts[3::2], counts[4::2]))),
    )
