"""Partitioning a CPU grid into boxes that fit the cache."""

import itertools
import math
from functools import lru_cache

import numpy as np

from cenn.kernels.cells.activity import BLOCK_SHAPE
from cenn.kernels.cells.equations import Offset
from cenn.kernels.cells.passes import SLAB_COUNT
from cenn.kernels.runtime.buffers import split_range
from cenn.typing import IntArray

type Box = tuple[Offset, Offset]  # the start and stop on each axis
type Dimensions = tuple[int, int]  # the number of spatial axes, and the number of coupled layers

# Keyed by the number of axes: the tile shape, and the halo width at which computing the halo
# redundantly costs as much as another transfer to main memory.
_TILE_SHAPES = {1: (1, 1, 8192), 2: (1, 608, 544), 3: (16, 96, 96)}
_HALO_WIDTHS = {1: 64, 2: 25, 3: 2}
_WAVEFRONT_HALO_WIDTH = 8  # A shorter round narrows the band of active cells around a wavefront.
_UNCOUPLED_PASS_COUNT = 32
MIN_CELLS_PER_WORKER = 8000  # Below this, a single box with no halo is faster.


@lru_cache(maxsize=256)
def choose_passes_per_round(
    dimensions: Dimensions,
    shape: Offset,
    read_radius: Offset,
    map_count: int,
    propagation_radius: int,
    has_wavefront: bool,
) -> int:
    """Return the number of passes to run on a tile before it is stored."""
    capacity = compute_tile_capacity(dimensions, shape, read_radius, map_count)
    if np.less_equal(shape, capacity).all() and math.prod(shape) < 2 * MIN_CELLS_PER_WORKER:
        return 128
    if not propagation_radius:  # A long round then widens neither the halo nor the active band.
        return _UNCOUPLED_PASS_COUNT
    halo = _HALO_WIDTHS[dimensions[0]] // _compute_size_divisor(dimensions[1], map_count)
    return (min(halo, _WAVEFRONT_HALO_WIDTH) if has_wavefront else halo) // propagation_radius


@lru_cache(maxsize=256)
def compute_tile_capacity(
    dimensions: Dimensions, shape: Offset, read_radius: Offset, map_count: int
) -> Offset:
    """Return a tile shape that holds the halo of a four-stage step, and a core half as wide.

    Where `read_radius` makes that larger than the default, a tile that spans `shape` is enough.
    """
    ndim, layer_count = dimensions
    divisor = _compute_size_divisor(layer_count, map_count)

    def compute_length(axis: int) -> int:
        min_length = 12 * read_radius[axis] + BLOCK_SHAPE[axis]
        if min_length <= (default_length := _TILE_SHAPES[ndim][axis] // divisor):
            return default_length
        # Each capacity is compiled separately, so grids share the next power of two.
        return min(min_length, max(1 << (shape[axis] - 1).bit_length(), BLOCK_SHAPE[axis]))

    z, y, x = map(compute_length, range(3))
    return max(z, layer_count), (y if ndim > 1 else 1), x


def _compute_size_divisor(layer_count: int, map_count: int) -> int:
    """Return the divisor of a tile's lengths that offsets the memory of layers and weight maps."""
    return math.isqrt(layer_count * (SLAB_COUNT + map_count) // SLAB_COUNT)


@lru_cache(maxsize=256)
def partition_region(
    region: Box, shape: Offset, capacity: Offset, halo: Offset, worker_count: int
) -> IntArray:
    """Split `region` into boxes that fit `capacity` with `halo`, balanced over `worker_count`."""
    lengths = [stop - start for start, stop in zip(*region, strict=True)]
    max_lengths = [
        max((tile_size - 2 * halo_width) // block_size * block_size, 1)
        for tile_size, halo_width, block_size in zip(capacity, halo, BLOCK_SHAPE, strict=True)
    ]
    min_counts = [
        math.ceil(length / max_length)
        for length, max_length in zip(lengths, max_lengths, strict=True)
    ]
    # An axis that one box spans needs no halo.
    box_counts = [1 if lengths[i] == shape[i] <= capacity[i] else min_counts[i] for i in range(3)]
    active_workers = max(1, min(worker_count, math.prod(lengths) // MIN_CELLS_PER_WORKER))
    for band_count in range(min_counts[1], lengths[1] // max(halo[1], BLOCK_SHAPE[1]) + 1):
        box_count = math.prod(box_counts)
        if box_count % active_workers == 0 or box_count > 8 * active_workers:
            break
        box_counts[1] = band_count
    ranges = map(split_range, lengths, box_counts, BLOCK_SHAPE, region[0], strict=False)
    return np.array(list(itertools.product(*ranges))).transpose(0, 2, 1).copy()
