"""The BSDS500 boundary and region benchmarks, and the overlap of masks."""

from cenn.images.masks import read_truth
from cenn.scoring.benchmark import score_edges
from cenn.scoring.curves import EdgeScore, OperatingPoint
from cenn.scoring.maps import read_map
from cenn.scoring.overlap import MaskScore, Overlap, best_dice, score_masks
from cenn.scoring.plot import plot_scores, read_curves
from cenn.scoring.regions import RegionScore, score_regions

__all__ = [
    "EdgeScore",
    "MaskScore",
    "OperatingPoint",
    "Overlap",
    "RegionScore",
    "best_dice",
    "plot_scores",
    "read_curves",
    "read_map",
    "read_truth",
    "score_edges",
    "score_masks",
    "score_regions",
]
