"""A maximum matching that is updated from one threshold to the next, for large tolerances.

With many candidates per pixel, the matchings of different thresholds diverge, and searches cannot
be shared as in `matching`. But few pixels are added or removed between thresholds, and each costs
one search.

A failed search has found a closed region, in which every candidate is matched. The searching
partition has a surplus there, so only searches from the other partition need to visit the region
again. Each partition has a bitmap of the pixels that are open to the other's searches, and one of
its unmatched pixels. A bitmap has one word per 8×8 tile, so a few words cover the radius.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from cenn.kernels.edges.thinning import BitPlanes
from cenn.kernels.runtime.jit import inner_kernel, kernel
from cenn.typing import IntArray

type _Index = int | np.int64

# The null pixel index. Pixel 0 lies in the border, so it is never matched.
_NONE: _Index = np.int64(0)
# The two partitions of the bipartite graph.
_GROUND_TRUTH, _EDGE = np.arange(2)
# The two bitmaps of a partition.
_OPEN, _FREE = np.arange(2)
# Columns of the tile table: the offset to a tile's word, the mask of its pixels within the radius,
# the row and column offsets of its origin, and its minimum squared distance.
_WORD_OFFSET, _RADIUS_MASK, _ROW_OFFSET, _COLUMN_OFFSET, _SQUARED_DISTANCE = range(5)
# Columns of the search queue: a pixel of the searching partition, and its parent node.
_PIXEL, _PARENT = range(2)


def make_neighbour_tile_table(radius: float, width: int) -> IntArray:
    """For each of the 64 positions in a tile, list the tiles within `radius`, nearest first."""
    tile_radius = -(-int(radius) // 8)
    span = slice(-tile_radius, tile_radius + 1)
    dy, dx = np.mgrid[span, span].reshape(2, -1, 1)
    word_offsets = dy * (width // 8 + 1) + dx
    rows, columns = np.divmod(np.arange(64), 8)
    tables = []
    for row, column in zip(rows, columns, strict=True):
        top, left = 8 * dy - row, 8 * dx - column
        squared_distances = (top + rows) ** 2 + (left + columns) ** 2
        inside = np.packbits(squared_distances <= radius**2, axis=1, bitorder="little").view("<i8")
        table = np.hstack(
            [word_offsets, inside, top, left, squared_distances.min(axis=1, keepdims=True)]
        )
        tables.append(table[table[:, _SQUARED_DISTANCE].argsort(kind="stable")])
    max_tile_count = max(np.count_nonzero(table[:, _RADIUS_MASK]) for table in tables)
    return np.array([table[:max_tile_count] for table in tables], np.int64)


@kernel
def match_incrementally(
    edges: BitPlanes, ground_truth: IntArray, tiles: IntArray, width: int
) -> BitPlanes:
    """Return the pixels of `edges` that a maximum matching with `ground_truth` uses, per map."""
    used = np.zeros(edges.size, np.int64)
    mates = np.zeros((2, edges.size), np.int32)
    bitmaps = np.zeros((2, (edges.size // width // 8 + 4) * (width // 8 + 1), 2), np.int64)
    queue = np.empty((ground_truth.size + 1, 2), np.int64)
    pending, pending_count = np.empty(ground_truth.size + 1, np.int64), ground_truth.size
    for index, pixel in enumerate(ground_truth):
        pending[index] = pixel

    starts, changed = _list_changed_pixels(edges)
    for bit in range(64):
        bit_mask = np.int64(1) << bit
        for pixel in changed[starts[bit] : starts[bit + 1]]:
            if not edges[pixel] & bit_mask:
                pending[pending_count] = _remove_edge_pixel(pixel, mates, bitmaps, width)
                pending_count += pending[pending_count] != _NONE
        for pixel in changed[starts[bit] : starts[bit + 1]]:
            if edges[pixel] & bit_mask:
                _augment_matching(pixel, _EDGE, mates, bitmaps, tiles, width, queue)
        while pending_count:
            pending_count -= 1
            _augment_matching(
                pending[pending_count], _GROUND_TRUTH, mates, bitmaps, tiles, width, queue
            )
        for pixel in ground_truth:
            used[mates[_GROUND_TRUTH, pixel]] |= bit_mask
    used[_NONE] = 0
    return used


@kernel
def _list_changed_pixels(edges: BitPlanes) -> tuple[IntArray, IntArray]:
    """Return the pixels of `edges` that are added or removed at each threshold, in CSR layout."""
    starts = np.zeros(66, np.int64)
    for word in edges:
        flips = word ^ (word << 1)
        while flips:
            starts[trailing_zeros(flips) + 2] += 1
            flips &= flips - 1
    for bit in range(65):
        starts[bit + 1] += starts[bit]
    changed = np.empty(starts[65], np.int64)
    for pixel, word in enumerate(edges):
        flips = word ^ (word << 1)
        while flips:
            changed[starts[trailing_zeros(flips) + 1]] = pixel
            starts[trailing_zeros(flips) + 1] += 1
            flips &= flips - 1
    return starts, changed


@inner_kernel
def _remove_edge_pixel(pixel: _Index, mates: IntArray, bitmaps: IntArray, width: int) -> _Index:
    """Remove edge pixel `pixel`, and return its mate if a search may match that mate again."""
    mate = np.int64(mates[_EDGE, pixel])
    mates[_EDGE, pixel] = mates[_GROUND_TRUTH, mate] = _NONE
    _clear_bit(bitmaps[_EDGE], _FREE, pixel, width)
    if _clear_bit(bitmaps[_EDGE], _OPEN, pixel, width):
        return mate
    _set_bit(bitmaps[_GROUND_TRUTH], _FREE, mate, width)
    return _NONE


@inner_kernel
def _augment_matching(
    start: int,
    partition: int,
    mates: IntArray,
    bitmaps: IntArray,
    tiles: IntArray,
    width: int,
    queue: IntArray,
) -> None:
    """Match pixel `start` of `partition`, by breadth-first search for an augmenting path."""
    own_bitmaps, other_bitmaps = bitmaps[partition], bitmaps[1 - partition]
    queue[0, _PIXEL], queue[0, _PARENT] = start, -1
    node, end, mate = 0, 1, _find_nearest_free(start, other_bitmaps, tiles, width)
    while mate == _NONE and node < end:
        pixel = queue[node, _PIXEL]
        word, bit_index = _locate_bit(pixel, width)
        for tile in tiles[bit_index]:
            # An unsigned index avoids Numba's check for negative indices.
            word_index = np.uint64(word + tile[_WORD_OFFSET])
            reached = other_bitmaps[word_index, _OPEN] & tile[_RADIUS_MASK]
            if not reached:
                continue
            if reached & other_bitmaps[word_index, _FREE]:
                mate = _find_nearest_free(pixel, other_bitmaps, tiles, width)
                break
            other_bitmaps[word_index, _OPEN] ^= reached
            while reached:
                dy, dx = _get_pixel_offset(reached, tile)
                queue[end, _PIXEL] = mates[1 - partition, pixel + dy * width + dx]
                queue[end, _PARENT] = node
                end += 1
                reached &= reached - 1
        node += mate == _NONE

    if mate == _NONE:
        _set_bit(own_bitmaps, _FREE, start, width)
        for visited in range(end):
            _set_bit(own_bitmaps, _OPEN, queue[visited, _PIXEL], width)
        return
    _clear_bit(other_bitmaps, _FREE, mate, width)
    for visited in range(1, end):
        _set_bit(other_bitmaps, _OPEN, np.int64(mates[partition, queue[visited, _PIXEL]]), width)
    while node >= 0:
        pixel, node = queue[node, _PIXEL], queue[node, _PARENT]
        mates[1 - partition, mate] = pixel
        mates[partition, pixel], mate = mate, mates[partition, pixel]


@inner_kernel
def _find_nearest_free(pixel: _Index, bitmaps: IntArray, tiles: IntArray, width: int) -> _Index:
    word, bit_index = _locate_bit(pixel, width)
    nearest, min_squared_distance = _NONE, 1 << 62
    for tile in tiles[bit_index]:
        if tile[_SQUARED_DISTANCE] >= min_squared_distance:
            break
        candidates = bitmaps[np.uint64(word + tile[_WORD_OFFSET]), _FREE] & tile[_RADIUS_MASK]
        while candidates:
            dy, dx = _get_pixel_offset(candidates, tile)
            if dy * dy + dx * dx < min_squared_distance:
                nearest, min_squared_distance = pixel + dy * width + dx, dy * dy + dx * dx
            candidates &= candidates - 1
    return nearest


@inner_kernel
def _get_pixel_offset(bits: int, tile: IntArray) -> tuple[int, int]:
    """Return the row and column offsets to the pixel of `tile` at the lowest set bit of `bits`."""
    bit_index = trailing_zeros(bits)
    return tile[_ROW_OFFSET] + (bit_index >> 3), tile[_COLUMN_OFFSET] + (bit_index & 7)


@inner_kernel
def _locate_bit(pixel: _Index, width: int) -> tuple[_Index, _Index]:
    """Return the word and bit indices of `pixel`. Bitmaps have two padding rows at each end."""
    row = np.int64(np.uint32(pixel) // np.uint32(width))
    column = pixel - row * width
    return ((row >> 3) + 2) * (width // 8 + 1) + (column >> 3), 8 * (row & 7) + (column & 7)


@inner_kernel
def _set_bit(bitmaps: IntArray, bitmap_index: int, pixel: _Index, width: int) -> None:
    word, bit_index = _locate_bit(pixel, width)
    bitmaps[word, bitmap_index] |= 1 << bit_index


@inner_kernel
def _clear_bit(bitmaps: IntArray, bitmap_index: int, pixel: _Index, width: int) -> bool:
    """Clear the bit of `pixel`, and return whether it was set."""
    word, bit_index = _locate_bit(pixel, width)
    bit = bitmaps[word, bitmap_index] & (1 << bit_index)
    bitmaps[word, bitmap_index] ^= bit
    return bit != 0
