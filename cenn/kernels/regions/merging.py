"""Agglomeration of basins by the mean strength of their common boundaries.

A boundary is the set of pixel sides between two regions. A merge is stored as a pair of adjacent
basins, one in each region, so any subset of the merges gives connected regions.
"""

import heapq

import numpy as np
from numpy.typing import NDArray

from cenn.kernels.runtime.jit import inner_kernel, kernel
from cenn.kernels.runtime.threads import parallel

type Indices = NDArray[np.int32]
type Values = NDArray[np.float64]


@inner_kernel
def _make_pair_key(first: int, second: int) -> int:
    return np.int64(min(first, second)) << 32 | np.int64(max(first, second))  # type: ignore[return-value]


@inner_kernel
def _find_root(parents: Indices, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def measure_boundaries(
    basins: Indices, strength: NDArray[np.float32]
) -> tuple[Indices, Values, Values]:
    """Return the (N, 2) pairs of adjacent nonzero `basins`, and each boundary's sum and length.

    The strength of a pixel side is the mean of `strength` at its two pixels.
    """
    height, width = basins.shape
    indices = {0: 0}  # No pair has this key. The entry gives Numba the types.
    keys, sums, lengths = [0] * 0, [0.0] * 0, [0.0] * 0
    for y in range(height):
        for x in range(width):
            for row, column in (y, min(x + 1, width - 1)), (min(y + 1, height - 1), x):
                first, second = basins[y, x], basins[row, column]
                if first != second and first != 0 and second != 0:
                    key = _make_pair_key(first, second)
                    index = indices.setdefault(key, len(keys))
                    if index == len(keys):
                        keys.append(key)
                        sums.append(0.0)
                        lengths.append(0.0)
                    sums[index] += (np.float64(strength[y, x]) + strength[row, column]) / 2
                    lengths[index] += 1
    pairs = np.empty((len(keys), 2), np.int32)
    for index, key in enumerate(keys):
        pairs[index, 0], pairs[index, 1] = divmod(key, 2**32)
    return pairs, np.array(sums), np.array(lengths)


@kernel
def merge_regions(
    pairs: Indices, sums: Values, lengths: Values, label_count: int
) -> tuple[Indices, Values]:
    """Repeatedly merge the two regions whose boundary has the lowest mean, `sums / lengths`.

    Return each merge's row of `pairs`, and its mean. `sums` and `lengths` are overwritten.
    """
    # Boundary i has the ends 2i and 2i + 1. Each region has a linked list of its ends.
    regions = pairs.ravel().copy()
    heads, links = np.full(label_count, -1, np.int32), np.empty(regions.size, np.int32)
    list_sizes = np.zeros(label_count, np.int32)

    def attach_end(end: int, region: int) -> None:
        regions[end], links[end] = region, heads[region]
        heads[region] = end
        list_sizes[region] += 1

    for end in range(regions.size):
        attach_end(end, regions[end])
    indices = {_make_pair_key(pairs[i, 0], pairs[i, 1]): i for i in range(len(pairs))}
    queue = [(sums[i] / lengths[i], i) for i in range(len(pairs))]
    heapq.heapify(queue)

    merges, means = np.empty(label_count, np.int32), np.empty(label_count)
    merge_count = 0
    while queue:
        mean, index = heapq.heappop(queue)
        if mean != sums[index] / lengths[index]:  # The boundary has changed, or is NaN if removed.
            continue
        merges[merge_count], means[merge_count] = index, mean
        merge_count += 1
        sums[index] = np.nan
        source, target = regions[2 * index], regions[2 * index + 1]
        if list_sizes[source] > list_sizes[target]:  # Moving the shorter list bounds the time.
            source, target = target, source
        next_end = heads[source]
        while next_end >= 0:
            end, next_end = next_end, links[next_end]
            moved = end // 2
            if np.isnan(sums[moved]):
                continue
            key = _make_pair_key(target, regions[end ^ 1])
            kept = indices.setdefault(key, moved)
            if kept == moved:
                attach_end(end, target)
            else:
                sums[kept] += sums[moved]
                lengths[kept] += lengths[moved]
                sums[moved] = np.nan
                heapq.heappush(queue, (sums[kept] / lengths[kept], kept))
    return merges[:merge_count], means[:merge_count]


@kernel
def sum_basins(basins: Indices, pixels: NDArray[np.uint8], label_count: int) -> Values:
    """Return a row for each label of `basins`: its area, then each channel's sum in `pixels`."""
    height, width, channel_count = pixels.shape
    sums = np.zeros((label_count, 1 + channel_count), np.int64)
    for y in range(height):
        for x in range(width):
            sums[basins[y, x], 0] += 1
            for channel in range(channel_count):
                sums[basins[y, x], 1 + channel] += pixels[y, x, channel]
    return sums.astype(np.float64)


@kernel
def sum_merged_regions(merges: Indices, basin_sums: Values) -> Values:
    """Apply the (N, 2) `merges` in order. Return (N, 2, K) totals of each one's two regions."""
    parents, sums = np.arange(len(basin_sums), dtype=np.int32), basin_sums.copy()
    region_sums = np.empty((len(merges), 2, sums.shape[1]))
    for index in range(len(merges)):
        first, second = _find_root(parents, merges[index, 0]), _find_root(parents, merges[index, 1])
        parents[second] = first
        for column in range(sums.shape[1]):
            region_sums[index, 0, column] = sums[first, column]
            region_sums[index, 1, column] = sums[second, column]
            sums[first, column] += sums[second, column]
    return region_sums


@kernel
def find_higher_minima(merges: Indices, basin_minima: Values) -> Values:
    """Apply the (N, 2) `merges` in order, and return the higher minimum of each one's regions."""
    parents, higher_minima = np.arange(basin_minima.size, dtype=np.int32), np.empty(len(merges))
    for index in range(len(merges)):
        lower, higher = _find_root(parents, merges[index, 0]), _find_root(parents, merges[index, 1])
        if basin_minima[lower] > basin_minima[higher]:
            lower, higher = higher, lower
        parents[higher], higher_minima[index] = lower, basin_minima[higher]
    return higher_minima


@kernel
def label_components(merges: Indices, label_count: int) -> Indices:
    """Return each basin's region after the (N, 2) `merges`, numbered by its lowest basin."""
    parents = np.arange(label_count, dtype=np.int32)
    for index in range(len(merges)):
        first, second = _find_root(parents, merges[index, 0]), _find_root(parents, merges[index, 1])
        parents[max(first, second)] = min(first, second)
    labels, region_count = np.zeros(label_count, np.int32), 0
    for basin in range(1, label_count):
        if parents[basin] == basin:
            region_count += 1
            labels[basin] = region_count
        else:
            labels[basin] = labels[parents[basin]]
    return labels


@parallel
def relabel_row(
    y: int, worker_index: int, basins: Indices, labels_by_basin: Indices, labels: Indices
) -> None:
    """Set row `y` of `labels` to `labels_by_basin[basins]`, without NumPy's 64-bit index copy."""
    for x in range(basins.shape[1]):
        labels[y, x] = labels_by_basin[basins[y, x]]
