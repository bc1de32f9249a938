"""Benchmark metrics from pixel counts (Arbeláez, Maire, Fowlkes and Malik 2011)."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cenn.files.display import Plottable, format_summary
from cenn.scoring.counting import Counts
from cenn.typing import Array, Figure, FloatArray, IntArray


class OperatingPoint(NamedTuple):
    """A point on a precision-recall curve.

    Attributes:
        threshold: The strength at which the maps are binarised.
        recall: The fraction of the ground truth that is matched.
        precision: The fraction of the detected pixels that are matched.
        f: The F-measure, the harmonic mean of `recall` and `precision`.
    """

    threshold: float
    recall: float
    precision: float
    f: float


@dataclass(frozen=True, eq=False)
class EdgeScore(Plottable):
    """The result of the boundary benchmark.

    Attributes:
        ods: The best F-measure with one threshold for all images (optimal dataset scale).
        ois: The F-measure with the best threshold for each image (optimal image scale).
        ap: The average precision, which is the area under the precision-recall curve.
        best: The operating point at which the curve reaches `ods`.
        true_pixels: The number of scored ground-truth pixels, summed over the annotators.
        drawn_pixels: The number of ground-truth pixels before thinning.
        images: The best operating point of each image.
        thresholds, recall, precision: The curve, with one element per threshold.
    """

    ods: float
    ois: float
    ap: float
    best: OperatingPoint
    true_pixels: int
    drawn_pixels: int
    images: list[OperatingPoint] = field(repr=False)
    thresholds: FloatArray = field(repr=False)
    recall: FloatArray = field(repr=False)
    precision: FloatArray = field(repr=False)

    def __str__(self) -> str:
        rows = {"ods": self.ods, "ois": self.ois, "ap": self.ap, "threshold": self.best.threshold}
        return format_summary("EdgeScore", rows | {"images": len(self.images)})

    def _draw_figure(self, figure: Figure) -> None:
        axes, is_defined = figure.subplots(), self.recall > 0
        axes.plot(self.recall[is_defined], self.precision[is_defined])
        axes.plot(self.best.recall, self.best.precision, "oC0", clip_on=False)
        axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="Recall", ylabel="Precision", aspect="equal")


def summarize_counts(images: Iterable[tuple[Counts, int]]) -> EdgeScore:
    """Aggregate the counts and unthinned ground-truth sizes in `images`, one image at a time."""
    # Both totals broadcast to the shape of the first counts that are added.
    total = ois_total = np.zeros((), np.int64)
    points, drawn_pixels = [], 0
    for counts, drawn_count in images:
        drawn_pixels += drawn_count
        table = np.array(counts)
        recall, precision = _compute_recall_precision(table)
        total = total + table
        ois_total = ois_total + table[:, compute_f_measure(recall, precision).argmax()]
        points.append(find_best_point(_make_thresholds(recall.size), recall, precision))

    recall, precision = _compute_recall_precision(total)
    best = find_best_point(_make_thresholds(recall.size), recall, precision)
    return EdgeScore(
        ods=best.f,
        ois=float(compute_f_measure(*_compute_recall_precision(ois_total))),
        ap=_compute_average_precision(recall, precision),
        best=best,
        true_pixels=int(Counts(*total).ground_truth[0]),
        drawn_pixels=drawn_pixels,
        images=points,
        thresholds=_make_thresholds(recall.size),
        recall=recall,
        precision=precision,
    )


def compute_f_measure(recall: FloatArray, precision: FloatArray) -> FloatArray:
    """Return the harmonic mean of `recall` and `precision`."""
    return divide_or_zero(2 * recall * precision, recall + precision)


def divide_or_zero(numerator: Array, denominator: Array) -> FloatArray:
    """Return `numerator / denominator`, with 0 / 0 defined as 0."""
    return numerator / (denominator + (denominator == 0))


def _compute_recall_precision(table: IntArray) -> tuple[FloatArray, FloatArray]:
    counts = Counts(*table)
    return divide_or_zero(counts.matched_ground_truth, counts.ground_truth), divide_or_zero(
        counts.matched_edges, counts.edges
    )


def _make_thresholds(count: int) -> FloatArray:
    return np.arange(1, count + 1) / (count + 1)


def find_best_point(
    thresholds: FloatArray, recall: FloatArray, precision: FloatArray
) -> OperatingPoint:
    """Return the point of highest F-measure, from 100 samples per linear segment of the curve."""
    knots = np.arange(recall.size)
    positions = np.linspace(0, knots[-1], 99 * knots[-1] + 1)
    curves = [np.interp(positions, knots, y) for y in (thresholds, recall, precision)]
    curves.append(compute_f_measure(*curves[1:]))
    best_index = curves[-1].argmax()
    return OperatingPoint(*(float(curve[best_index]) for curve in curves))


def _compute_average_precision(recall: FloatArray, precision: FloatArray) -> float:
    """Integrate `precision` over `recall` in steps of 0.01, taking 0 outside the curve's range."""
    recalls, first_indices = np.unique(recall, return_index=True)
    if recalls.size < 2:
        return 0.0
    sampled_precision = np.interp(
        np.arange(101) / 100, recalls, precision[first_indices], left=0, right=0
    )
    return float(sampled_precision.sum() / 100)
