"""The distribution of an image's values, which is identical for NumPy and any Dask chunking."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import numpy as np

from cenn.images.chunked.layout import Layout, split_length
from cenn.images.pixels import Bounds, Pixels, is_dask_array
from cenn.typing import Array, BoolArray, FloatArray, Image, Slice

TILE_SIZE = 1024
HALO = 1  # Tiles overlap, so that every pair of adjacent pixels is in one tile.
MIN_FILL_VALUE = 1e30  # Floats of at least this magnitude denote missing data.
TAIL_FRACTION = 0.001  # This fraction of the values lies beyond each end of the robust range.
SAMPLE_STRIDE = 61  # A prime, so that a sample covers all channels and columns.
MIN_SAMPLE_SIZE = 8192
# The cumulative fractions between the bins that summarise a tile. Bins are finest in the tails.
BIN_EDGES = (1 - np.cos(np.linspace(0, np.pi, 257))) / 2


class Histogram(NamedTuple):
    """Representative values of an image, including its exact extrema, and their pixel counts."""

    values: FloatArray
    counts: FloatArray
    has_missing: bool

    def find_robust_range(self) -> Bounds:
        """Return the range of `values` without fill, saturation and outliers, or (0, 0) if empty.

        The range is widened by the typical step between distinct values. That is negligible in a
        photograph, and keeps the extreme levels of a label image or a drawing distinct.
        """
        levels = np.unique(self.values)
        if len(levels) < 3:
            return (levels[0], levels[-1]) if len(levels) else (0, 0)
        is_interior = (levels[0] < self.values) & (self.values < levels[-1])
        low, high = np.quantile(
            self.values,
            [TAIL_FRACTION, 1 - TAIL_FRACTION],
            weights=self.counts * is_interior,
            method="inverted_cdf",
        )
        step = np.quantile(np.diff(levels), 0.5, method="lower")
        return max(low - step, levels[0]), min(high + step, levels[-1])


def compute_histogram(pages: Iterable[Pixels], nodata: float | None) -> Histogram:
    """Summarise the values of all `pages` in one pass, excluding NaN, infinity and `nodata`."""
    histograms = measure_tiles(partial(_compute_tile_histogram, nodata=nodata), pages)
    values, counts, has_missing = zip(*histograms, strict=True)
    return Histogram(np.concatenate(values), np.concatenate(counts), any(has_missing))


def measure_tiles[Result](
    measure: Callable[[Image], Result], pages: Iterable[Pixels]
) -> list[Result]:
    """Apply `measure` to overlapping (H, W, C) tiles of `pages`, positioned by page shape alone."""
    # Imported lazily, so that reading an 8-bit file does not import Numba.
    from cenn.kernels.runtime.threads import map_threads

    results: list[Result] = []
    for page in pages:
        page = page if page.ndim == 3 else page[..., np.newaxis]
        chunks = tuple(split_length(length, TILE_SIZE, HALO) for length in page.shape[:2])
        if is_dask_array(page):
            from cenn.images.chunked.blocks import measure_blocks

            results += measure_blocks(measure, page, Layout(chunks, HALO, periodic=False))
        else:
            windows = product(*map(_make_padded_slices, chunks))
            results += map_threads(measure, [page[window] for window in windows])
    return results


def find_valid_pixels(pixels: Array, nodata: float | None) -> BoolArray:
    """Return where `pixels` is finite, and neither `nodata` nor a fill value."""
    valid = pixels != (np.nan if nodata is None else nodata)
    if pixels.dtype.kind == "f":
        valid &= np.abs(pixels) < np.float32(MIN_FILL_VALUE)
    return valid


def _make_padded_slices(lengths: tuple[int, ...]) -> list[Slice]:
    bounds = pairwise(accumulate(lengths, initial=0))
    return [slice(max(start - HALO, 0), stop + HALO) for start, stop in bounds]


def _compute_tile_histogram(tile: Image, nodata: float | None) -> Histogram:
    values = tile
    low, high = values.min(), values.max()
    is_finite = float(low) > -MIN_FILL_VALUE and float(high) < MIN_FILL_VALUE
    if not is_finite or (nodata is not None and float(low) <= nodata <= float(high)):
        values = tile[find_valid_pixels(tile, nodata)]
        if not values.size:
            return Histogram(np.empty(0), np.empty(0), has_missing=True)
        low, high = values.min(), values.max()
    # A small or sparse tile has few values between its extrema, and is not subsampled.
    for stride in (SAMPLE_STRIDE, 1):
        sample = values.flat[::stride] if stride > 1 else values.ravel()
        interior = sample[(low < sample) & (sample < high)]
        if interior.size >= MIN_SAMPLE_SIZE:
            break
    # NumPy sorts floats faster than 8-bit or 16-bit integers.
    interior = np.sort(interior.astype(np.promote_types(tile.dtype, np.float32)))
    ranks = np.unique(np.rint(BIN_EDGES * interior.size).astype(int))
    bin_values = interior[(ranks[:-1] + ranks[1:]) // 2]
    extreme_counts = [1 + stride * np.count_nonzero(sample == value) for value in (low, high)]
    return Histogram(
        np.concatenate([[low, high], bin_values], dtype=float),
        np.concatenate([extreme_counts, stride * np.diff(ranks)], dtype=float),
        has_missing=values.size < tile.size,
    )
