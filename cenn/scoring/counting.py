"""Counts of the edge pixels and matches of one map at every threshold."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cenn.errors import CennError
from cenn.kernels.edges.incremental_matching import make_neighbour_tile_table, match_incrementally
from cenn.kernels.edges.matching import count_bits, match_edges
from cenn.kernels.edges.thinning import BitPlanes, thin_bit_planes
from cenn.typing import EdgeMap, IntArray, Slice

MAX_PAIRS = 2 * 10**10

_WORD_BITS = 64
# Above this tolerance in pixels, the thresholds share too little work for `match_edges`.
_MAX_SHARED_SEARCH_RADIUS = 7
# Entry k is the word of a pixel that reaches the first k thresholds.
_LOW_BITS = np.array([2**k - 1 for k in range(_WORD_BITS + 1)], np.uint64).view(np.int64)


class Counts(NamedTuple):
    """Pixel counts at each threshold. Ground-truth counts are summed over the annotators."""

    matched_ground_truth: NDArray[np.int64]
    ground_truth: NDArray[np.int64]
    matched_edges: NDArray[np.int64]
    edges: NDArray[np.int64]


def count_matches(
    strength: EdgeMap,
    annotations: Sequence[NDArray[np.bool_]],
    ignore_mask: NDArray[np.bool_],
    threshold_count: int,
    tolerance: float,
) -> Counts:
    """Match the thinned `strength` map to `annotations` at `threshold_count` thresholds.

    An edge pixel is matched if it is matched in any annotation. An unmatched edge pixel is not
    counted where `ignore_mask` is set.
    """
    radius = tolerance * math.hypot(*strength.shape)
    _validate_pair_count(max(int(np.count_nonzero(mask)) for mask in annotations), radius)
    border = int(radius) + 1
    threshold_indices = np.pad(compute_threshold_indices(strength, threshold_count), border)
    width = threshold_indices.shape[1]
    matchers = _make_matchers(radius, width)
    ground_truths = [np.flatnonzero(np.pad(mask, border)) for mask in annotations]
    counted = ~np.pad(ignore_mask, border).ravel()

    counts = Counts(*np.zeros((4, threshold_count), np.int64))
    counts.ground_truth[:] = sum(ground_truth.size for ground_truth in ground_truths)
    for block, edges in iter_thinned_maps(threshold_indices, threshold_count):
        pixels = np.flatnonzero(edges != 0)
        matched_anywhere = np.zeros(pixels.size, np.int64)
        for ground_truth, matcher in zip(ground_truths, cycle(matchers)):
            matched = matcher(edges, ground_truth)[pixels]
            count_bits(matched, counts.matched_ground_truth[block])
            matched_anywhere |= matched
        count_bits(matched_anywhere, counts.matched_edges[block])
        count_bits(np.where(counted[pixels], edges[pixels], matched_anywhere), counts.edges[block])
    return counts


def iter_thinned_maps(
    threshold_indices: NDArray[np.int16], threshold_count: int
) -> Iterator[tuple[Slice, BitPlanes]]:
    """Yield slices of up to 64 thresholds, each with its thinned maps as flat bit planes."""
    for low in range(0, min(threshold_count, int(threshold_indices.max())), _WORD_BITS):
        block = slice(low, min(low + _WORD_BITS, threshold_count))
        edges = _LOW_BITS[: block.stop - low + 1].take(threshold_indices.ravel() - low, mode="clip")
        thin_bit_planes(edges, threshold_indices.shape[1])
        yield block, edges


def _validate_pair_count(ground_truth_count: int, radius: float) -> None:
    if ground_truth_count * math.pi * radius**2 > MAX_PAIRS:
        raise CennError(
            f"{ground_truth_count:,} ground-truth pixels with a tolerance of {radius:.0f} pixels "
            f"exceed the limit of {MAX_PAIRS:,} candidate pairs. "
            "Lower the tolerance, or score a smaller image."
        )


def compute_threshold_indices(strength: EdgeMap, threshold_count: int) -> NDArray[np.int16]:
    """Return how many of the thresholds k / (threshold_count + 1) each pixel of `strength` reaches.

    A strength such as 51/255 equals a threshold. Regardless of its own rounding, it compares as in
    the official benchmark, whose thresholds carry MATLAB's rounding errors.
    """
    exact = np.arange(threshold_count + 2) / (threshold_count + 1)
    span = (1 - exact[1]) - exact[1]
    official = exact[1] + np.arange(-1, threshold_count + 1) * span / max(threshold_count - 1, 1)
    official[threshold_count] = 1 - exact[1]
    cutoffs = (exact * np.where(official > exact, 1 + 5e-7, 1 - 5e-7)).astype(np.float32)
    nearest = np.rint(strength * np.float32(threshold_count + 1)).astype(np.int16)
    return nearest - (strength < cutoffs[nearest])


def _make_matchers(radius: float, width: int) -> list[Callable[[BitPlanes, IntArray], BitPlanes]]:
    if radius > _MAX_SHARED_SEARCH_RADIUS:
        return [
            partial(
                match_incrementally, tiles=make_neighbour_tile_table(radius, width), width=width
            )
        ]
    return [
        partial(match_edges, offsets=offset_order)
        for offset_order in _compute_search_offsets(radius, width)
    ]


def _compute_search_offsets(radius: float, width: int) -> list[NDArray[np.int64]]:
    """Return the flat offsets to all pixels within `radius`, nearest first, in two orders.

    The official matching breaks ties randomly. With one order, the annotators would select the same
    edge pixels too often, so they alternate between breaking ties by column and by row.
    """
    extent = int(radius)
    rows, columns = np.mgrid[-extent : extent + 1, -extent : extent + 1].reshape(2, -1)
    squared_distances = rows**2 + columns**2
    offsets = (rows * width + columns).astype(np.int64)
    offset_count = np.count_nonzero(squared_distances <= radius**2)
    return [
        offsets[np.lexsort((tie_breaker, squared_distances))[:offset_count]]
        for tie_breaker in (columns, rows)
    ]
