"""One-to-one matching of edge pixels to ground-truth pixels, in 64 binary maps at once.

Bit k of a pixel's word is set if map k contains the pixel. Each map gets its own maximum matching.
Maps of adjacent thresholds mostly agree, and share the work where they do.

Pixels are indices into a flat, padded image. `offsets` are the index offsets to all pixels within
the tolerance, nearest first. The tables identify a ground-truth pixel by its index in
`ground_truth`.
"""

import numpy as np

from cenn.kernels.edges.thinning import BitPlanes
from cenn.kernels.runtime.jit import kernel
from cenn.typing import IntArray

# Row 0 of every table is reserved, so that index 0 can serve as the null link.
_NONE = 0
# Columns of `pairings`: a ground-truth index, the maps in which it is matched to this edge pixel,
# and the next pairing in the edge pixel's linked list.
_GROUND_TRUTH, _MAPS, _NEXT = range(3)
# Columns of a search node: a ground-truth index and the maps that reach it, as above, and then the
# edge pixel, pairing and parent node through which they reach it.
_PIXEL, _PAIRING, _PARENT = range(2, 5)


@kernel
def match_edges(edges: BitPlanes, ground_truth: IntArray, offsets: IntArray) -> BitPlanes:
    """Return the pixels of `edges` that a maximum matching with `ground_truth` uses.

    Nearest pairs are matched greedily first. Shortest augmenting paths then complete the matching,
    which keeps it close to the one of minimum total distance.
    """
    free = edges.copy()
    list_heads = np.zeros(edges.size, np.int32)
    # Each map has at most one pairing and one search node per ground-truth pixel.
    pairings = np.empty((64 * ground_truth.size + 2, 3), np.int64)
    # The reserved row stores the index of the first unused row.
    pairings[_NONE, _NEXT] = 1
    unmatched, starts, candidates = _find_candidates(edges, ground_truth, offsets)

    for offset in offsets:
        for index in range(ground_truth.size):
            pixel = ground_truth[index] + offset
            maps = unmatched[index] & free[pixel]
            if maps:
                unmatched[index] ^= maps
                free[pixel] ^= maps
                _add_pairing(pairings, list_heads, pixel, index, maps)

    unvisited = edges.copy()
    queue = np.empty((64 * ground_truth.size + 65, 5), np.int64)
    for index in range(ground_truth.size):
        if unmatched[index]:
            _augment_matching(
                index,
                unmatched[index],
                starts,
                candidates,
                free,
                unvisited,
                pairings,
                list_heads,
                queue,
            )
    return edges ^ free


@kernel
def _find_candidates(
    edges: BitPlanes, ground_truth: IntArray, offsets: IntArray
) -> tuple[BitPlanes, IntArray, IntArray]:
    """Find the pixels of `edges` within `offsets` of each pixel of `ground_truth`.

    Return the maps in which each has a candidate, and the candidates in CSR layout.
    """
    maps = np.zeros(ground_truth.size, np.int64)
    starts = np.zeros(ground_truth.size + 1, np.int64)
    candidates = np.empty(ground_truth.size * offsets.size + 1, np.uint32)
    count = 0
    for index, ground_truth_pixel in enumerate(ground_truth):
        reachable_maps = 0
        for offset in offsets:
            # An unsigned index avoids Numba's check for negative indices.
            pixel = np.uint32(ground_truth_pixel + offset)
            reachable_maps |= edges[pixel]
            candidates[count] = pixel
            count += edges[pixel] != 0
        maps[index], starts[index + 1] = reachable_maps, count
    return maps, starts, candidates


@kernel(inline="always")
def _add_pairing(
    pairings: IntArray, list_heads: IntArray, pixel: int, ground_truth_index: int, maps: int
) -> None:
    """Record that edge pixel `pixel` is matched to `ground_truth_index` in `maps`."""
    slot, pairing = _NONE, list_heads[pixel]
    while pairing != _NONE:
        if pairings[pairing, _GROUND_TRUTH] == ground_truth_index:
            pairings[pairing, _MAPS] |= maps
            return
        if not pairings[pairing, _MAPS]:
            slot = pairing
        pairing = pairings[pairing, _NEXT]
    if slot == _NONE:
        slot = pairings[_NONE, _NEXT]
        pairings[_NONE, _NEXT] += 1
        pairings[slot, _NEXT], list_heads[pixel] = list_heads[pixel], slot
    pairings[slot, _GROUND_TRUTH], pairings[slot, _MAPS] = ground_truth_index, maps


@kernel(_nrt=False)
def _augment_matching(
    start: int,
    maps: int,
    starts: IntArray,
    candidates: IntArray,
    free: BitPlanes,
    unvisited: BitPlanes,
    pairings: IntArray,
    list_heads: IntArray,
    queue: IntArray,
) -> None:
    """Match ground-truth index `start` in each of `maps`, by breadth-first search."""
    queue[1, _GROUND_TRUTH], queue[1, _MAPS], queue[1, _PARENT] = start, maps, _NONE
    node, end, pending_maps = 1, 2, maps
    while node < end and pending_maps:
        ground_truth_index = queue[node, _GROUND_TRUTH]
        active_maps = queue[node, _MAPS] & pending_maps
        for index in range(
            starts[ground_truth_index], starts[ground_truth_index + 1] if active_maps else 0
        ):
            pixel = candidates[index]
            reached = active_maps & unvisited[pixel]
            if not reached:
                continue
            found = reached & free[pixel]
            if found:
                free[pixel] ^= found
                _flip_path(queue, node, np.int64(pixel), found, pairings, list_heads)
                pending_maps = pending_maps ^ found
                active_maps = active_maps ^ found
                reached = reached ^ found
            unvisited[pixel] ^= reached
            pairing = list_heads[pixel]
            while reached:
                shared = reached & pairings[pairing, _MAPS]
                queue[end, _GROUND_TRUTH] = pairings[pairing, _GROUND_TRUTH]
                queue[end, _MAPS] = shared
                queue[end, _PIXEL], queue[end, _PAIRING] = pixel, pairing
                queue[end, _PARENT] = node
                end += shared != 0
                reached ^= shared
                pairing = pairings[pairing, _NEXT]
        node += 1

    # Pixels visited by a failed search cannot lead to a free pixel, so they stay marked.
    for node in range(2, end):
        unvisited[queue[node, _PIXEL]] |= queue[node, _MAPS] & ~pending_maps


@kernel(inline="always")
def _flip_path(
    queue: IntArray, node: int, pixel: int, maps: int, pairings: IntArray, list_heads: IntArray
) -> None:
    """Flip the augmenting path from the free `pixel` through `node` to the root, in `maps`."""
    while node != _NONE:
        if queue[node, _PARENT] != _NONE:
            pairings[queue[node, _PAIRING], _MAPS] ^= maps
        _add_pairing(pairings, list_heads, pixel, queue[node, _GROUND_TRUTH], maps)
        pixel, node = queue[node, _PIXEL], queue[node, _PARENT]


@kernel
def count_bits(words: BitPlanes, counts: IntArray) -> None:
    """Add to `counts[k]` the number of words that have bit k."""
    for word in words:
        if word:
            for bit in range(counts.size):
                counts[bit] += (word >> bit) & 1
