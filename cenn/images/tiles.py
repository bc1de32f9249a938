"""Seamless tile-by-tile application of a local function to a large image.

The tiling depends only on the image shape, and Dask blocks consist of complete tiles. So even a
model whose rounding depends on the crop gives bit-identical results in memory and with any chunks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise, product
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from cenn.images.chunked.layout import split_length
from cenn.images.pixels import PixelDType, Pixels, is_dask_array
from cenn.kernels.runtime.buffers import recycling, round_up
from cenn.kernels.runtime.threads import get_worker_count, map_threads
from cenn.typing import Array, DaskArray, Image, Window

type MapFunction = Callable[[Image], Array]

# A tile should fit in the cache, unless its halo would then be a large fraction of the work.
TILE_SIZES = (512, 1024, 2048)
MIN_TILE_TO_HALO_RATIO = 24


def map_tiles[T: Pixels](
    function: MapFunction,
    image: T,
    read_radius: int,
    alignment: int = 1,
    tile_size: int | None = None,
    pixel_dtype: DTypeLike = np.float32,
) -> T:
    """Return `function(image)` for a NumPy or Dask `image`, computed from overlapping crops.

    `read_radius` is the dependency radius of `function`. Crops start at multiples of `alignment`.
    `pixel_dtype` describes one pixel of the result, such as `(np.uint8, 3)` for RGB.
    """
    halo = round_up(read_radius, alignment)
    tile_size = tile_size or next(
        (size for size in TILE_SIZES if size >= MIN_TILE_TO_HALO_RATIO * halo), TILE_SIZES[-1]
    )
    tiling = _Tiling(round_up(max(tile_size, halo), alignment), halo, np.dtype(pixel_dtype))
    if is_dask_array(image):
        from cenn.images.chunked.blocks import map_with_halo

        rows, columns = (tiling.compute_block_sizes(sizes) for sizes in image.chunks[:2])
        map_block = partial(tiling.apply_function, function)
        return cast("T", map_with_halo(map_block, image, (rows, columns), halo, pixel_dtype))
    height, width = image.shape[:2]
    if max(height, width) < tiling.tile_size + tiling.min_tile_size:
        return cast("T", function(image))
    return cast("T", tiling.apply_function(function, image, (slice(0, height), slice(0, width))))


def map_full_image(
    function: Callable[[Image], Array], image: DaskArray, dtype: DTypeLike
) -> DaskArray:
    """Return `function(image)` as a Dask array with the chunks of `image`, computed in one task."""
    result = image.rechunk(-1).map_blocks(
        function, drop_axis=list(range(2, image.ndim)), meta=np.empty((0, 0), dtype)
    )
    return result.rechunk(image.chunks[:2])


@dataclass(frozen=True)
class _Tiling:
    tile_size: int
    halo: int
    pixel_dtype: PixelDType

    @property
    def min_tile_size(self) -> int:
        """The size below which a remainder is merged into the previous tile."""
        return max(self.halo, self.tile_size // 8)

    def compute_block_sizes(self, chunks: tuple[int, ...]) -> tuple[int, ...]:
        """Return block sizes along one axis that hold complete tiles and approximate `chunks`."""
        return split_length(sum(chunks), round_up(max(chunks), self.tile_size), self.min_tile_size)

    def apply_function(self, function: MapFunction, image: Image, core: Window) -> Array:
        """Compute `function` in the window `core` of `image`, with its surroundings as halo."""
        rows, columns = core
        result = np.empty((rows.stop - rows.start, columns.stop - columns.start), self.pixel_dtype)

        def compute_tile(tile: tuple[tuple[int, int], ...]) -> None:
            (top, bottom), (left, right) = tile
            y, x = rows.start + top, columns.start + left
            height, width = bottom - top, right - left
            top_halo, left_halo = min(self.halo, y), min(self.halo, x)
            crop = image[
                y - top_halo : y + height + self.halo, x - left_halo : x + width + self.halo
            ]
            result[top:bottom, left:right] = function(crop)[top_halo:, left_halo:][:height, :width]

        # Small tiles run on one thread each. Large tiles run in sequence on all threads, which
        # bounds the memory.
        tiles = list(product(*map(self._compute_spans, result.shape[:2])))
        is_threaded = self.tile_size < TILE_SIZES[-1] and len(tiles) >= 2 * get_worker_count() > 2
        with recycling():
            list(map_threads(compute_tile, tiles) if is_threaded else map(compute_tile, tiles))
        return result

    def _compute_spans(self, length: int) -> list[tuple[int, int]]:
        sizes = split_length(length, self.tile_size, self.min_tile_size)
        return list(pairwise(accumulate(sizes, initial=0)))
