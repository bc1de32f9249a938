"""The `detail` option: a blend from the outlines of objects to every visible edge."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cenn.edges.scales import halve_size, load_bundled_network, run_in_tiles, upsample_array
from cenn.typing import EdgeMap, FloatArray

# The weight of `fine` in the most detailed map. `multilayer` has the rest.
FINE_WEIGHT = 0.7
# At this threshold, the most detailed map has the lines that `fine` alone would draw.
DETAILED_THRESHOLD = 0.14


class DetailMaps(NamedTuple):
    """The strengths at `detail` 0 and 1. They are the costly part, and serve every `detail`."""

    outlines: EdgeMap
    details: EdgeMap


def compute_detail_maps(rgb_image: FloatArray) -> DetailMaps:
    """Run `multilayer` at two scales of `rgb_image`, and `fine` at three."""
    multilayer, fine = load_bundled_network("multilayer"), load_bundled_network("fine")
    rows, columns = shape = rgb_image.shape[:2]
    doubled = upsample_array(rgb_image, (2 * rows, 2 * columns))
    fine_sum = (
        halve_size(run_in_tiles(fine, doubled))
        + run_in_tiles(fine, rgb_image)
        + upsample_array(run_in_tiles(fine, halve_size(rgb_image)), shape)
    )
    small_outlines = halve_size(run_in_tiles(multilayer, doubled))
    details = FINE_WEIGHT / 3 * fine_sum + (1 - FINE_WEIGHT) * small_outlines
    return DetailMaps(run_in_tiles(multilayer, rgb_image), details)


@dataclass(frozen=True)
class DetailModel:
    """An `EdgeModel` whose pixels at or above `threshold` are only gained as `detail` rises.

    To change `detail` without running the networks again, pass a `compute_maps` that caches.
    """

    detail: float
    compute_maps: Callable[[FloatArray], DetailMaps] = compute_detail_maps
    # About 700×460, twice the working size of `multilayer`, which resolves the features of a face.
    working_pixels = 320_000

    @property
    def reach(self) -> int | None:
        return load_bundled_network("multilayer").reach

    @property
    def alignment(self) -> int:
        return load_bundled_network("multilayer").alignment

    @property
    def threshold(self) -> float:
        return (1 - self._weight) * self._outline_threshold + self._weight * DETAILED_THRESHOLD

    def strength(self, picture: FloatArray) -> EdgeMap:
        outlines, details = self.compute_maps(picture)
        # The blend and the threshold are both linear in the weight, so a pixel crosses the
        # threshold at most once. The lower bound stops an outline from crossing it downwards.
        blend = (1 - self._weight) * outlines + self._weight * details
        return np.maximum(blend, self.threshold / self._outline_threshold * outlines)

    @property
    def _weight(self) -> float:
        """The weight of the detailed map. Most lines appear near 1, so it slows down there."""
        return self.detail * (2 - self.detail)

    @property
    def _outline_threshold(self) -> float:
        return load_bundled_network("multilayer").threshold
