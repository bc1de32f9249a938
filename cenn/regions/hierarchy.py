"""A hierarchy of regions, and its cuts."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cenn.errors import UsageError, validate_integer, validate_number
from cenn.kernels.regions.merging import label_components, relabel_row, sum_merged_regions
from cenn.typing import FloatArray

type LabelImage = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Hierarchy:
    """The nested segmentations of one image, as `build_hierarchy` returns them.

    Attributes:
        basins: The (H, W) labels of the finest regions, from 1. Missing pixels are 0.
        basin_areas: The pixel count of each label of `basins`.
        merges: (N, 2) pairs of adjacent basins, in the order in which their regions merge.
        levels: The threshold at which each merge occurs, ascending from 0 to 1.
        default_threshold: The threshold of `cut_regions` without arguments.
    """

    basins: LabelImage = field(repr=False)
    basin_areas: FloatArray = field(repr=False)
    merges: NDArray[np.int32] = field(repr=False)
    levels: FloatArray = field(repr=False)
    default_threshold: float

    def cut_regions(
        self, *, threshold: float | None = None, region_count: int | None = None, min_area: int = 1
    ) -> LabelImage:
        """Return one segmentation, in a single pass over the pixels.

        Args:
            threshold, region_count, min_area: As for `segment_image`.

        Returns:
            The labels that `segment_image` returns.

        Raises:
            UsageError: An argument is invalid.
        """
        labels = np.empty_like(self.basins)
        labels_by_basin = self.label_basins(threshold, region_count, min_area)
        relabel_row(len(labels), self.basins, labels_by_basin, labels)
        return labels

    def label_basins(
        self, threshold: float | None = None, region_count: int | None = None, min_area: int = 1
    ) -> NDArray[np.int32]:
        """Return the table from the labels of `basins` to those of `cut_regions`.

        `threshold`, `region_count` and `min_area` are as for `segment_image`.
        """
        validate_cut(threshold, region_count, min_area)
        is_merged = self._smaller_areas < min_area
        if region_count is None:
            is_merged |= self.levels <= (self.default_threshold if threshold is None else threshold)
        else:
            remaining_count = len(self.basin_areas) - 1 - int(np.count_nonzero(is_merged))
            is_merged[np.flatnonzero(~is_merged)[: max(remaining_count - region_count, 0)]] = True
        return label_components(self.merges[is_merged], len(self.basin_areas))

    @cached_property
    def _smaller_areas(self) -> FloatArray:
        """The area of the smaller region of each merge."""
        return sum_merged_regions(self.merges, self.basin_areas.reshape(-1, 1)).min(axis=(1, 2))


def validate_cut(threshold: float | None, region_count: int | None, min_area: int) -> None:
    """Raise `UsageError` unless the arguments select one cut of a `Hierarchy`."""
    validate_integer("min_area", min_area, minimum=0)
    if region_count is not None:
        validate_integer("region_count", region_count)
    if threshold is not None:
        validate_number("threshold", threshold, at_least=0, at_most=1)
    if threshold is not None and region_count is not None:
        raise UsageError(
            f"Expected threshold or region_count, but got both threshold={threshold} and "
            f"region_count={region_count}. Omit one."
        )
