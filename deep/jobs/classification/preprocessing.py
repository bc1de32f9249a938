"""Conversion of images to a classifier's input, square uint8 RGB, and their augmentation."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from cenn.errors import CennError
from cenn.images import AS_IS, IntensityScale, find_levels, read_stored
from cenn.images.formats.page import Page, wrap_decode_errors
from cenn.images.intensity_scale import find_shared_scale
from cenn.images.pixels import (
    Bounds,
    Range,
    as_pixels,
    convert_depth,
    get_white_value,
    split_alpha,
)
from cenn.images.reading import scale_page
from cenn.kernels.runtime.threads import map_threads

type ByteImage = NDArray[np.uint8]  # One RGB image, or a batch of them.
type ErrorCallback = Callable[[CennError], object]
type ScaleCallback = Callable[[str], object]

# For smaller files, GIL contention outweighs the gain from decoding in parallel.
_MIN_THREADED_FILE_BYTES = 20_000
_NOMINAL_WHITES = tuple(2**bit_depth - 1 for bit_depth in (1, 8, 10, 12, 14, 16))


def resize_to_square(
    image: ArrayLike, size: int, range: Range | IntensityScale | None = AS_IS
) -> ByteImage:
    """Resize `image` to shape (size, size, 3), without cropping or preserving the aspect ratio."""
    raw_pixels = as_pixels(image)
    pixels = convert_depth(find_levels(raw_pixels, range).apply(raw_pixels), np.uint8)
    if pixels.shape[:2] != (size, size):
        resized = Image.fromarray(pixels).resize((size, size), Image.Resampling.BILINEAR, None, 3)
        pixels = np.asarray(resized)
    return pixels if pixels.ndim == 3 else np.stack([pixels] * 3, axis=-1)


def find_dtype_ranges(paths_by_class: list[list[Path]]) -> dict[str, Bounds]:
    """Return one range for each dtype of more than 8 bits among the first images of the classes.

    A range that is shared by all images of a dtype preserves their relative brightness.
    """

    def iter_pages(paths: Iterable[Path]) -> Iterator[Page]:
        for path in paths:
            with suppress(CennError):  # The error is reported when the image is loaded.
                yield read_stored(path)

    def find_range(first: Page) -> Bounds:
        dtype, pages = first.pixels.dtype, iter_pages(chain.from_iterable(paths_by_class))
        images = (page.pixels for page in pages if page.pixels.dtype == dtype)
        # NaN counts as missing here, so that a file with NaN fails alone when it is loaded.
        nodata = np.nan if first.nodata is None else first.nodata
        colour = split_alpha(first.pixels)[0]  # Without alpha, the images are read only once.
        scale = find_shared_scale(lambda: images, colour, None, first.bit_depth, nodata)
        return scale.range or (0, get_white_value(dtype))

    first_pages = (page for paths in paths_by_class for page in islice(iter_pages(paths), 1))
    pages = {page.pixels.dtype.name: page for page in first_pages if page.pixels.itemsize > 1}
    return {name: find_range(page) for name, page in pages.items()}


def select_range(page: Page, dtype_ranges: Mapping[str, Bounds] | None) -> Bounds | None:
    """Return the range with which a model reads `page`, or None to infer it from the values.

    A model file without `dtype_ranges` was trained on the smallest usual bit depth that holds each
    image, within 5%, provided that the image spans an eighth of it.
    """
    if dtype_ranges is not None:
        return dtype_ranges.get(page.pixels.dtype.name)
    if page.pixels.itemsize == 1 or page.bit_depth:
        return None
    colour = split_alpha(page.pixels)[0]
    low, high = float(colour.min()), float(colour.max())
    whites = _NOMINAL_WHITES if colour.dtype.kind == "f" else _NOMINAL_WHITES[1:]
    for white in whites:
        if -0.05 * white <= low and high <= 1.05 * white and high - low >= white / 8:
            return 0, white
    return None


@dataclass(frozen=True)
class SquareImageReader:
    """A reader that resizes image files to `size` × `size` pixels.

    `on_scale` receives the intensity scale of each file whose dtype does not determine it.
    """

    size: int
    # None detects the range of each file, and `AS_IS` uses the full range of its dtype.
    range: Range | IntensityScale | None
    on_error: ErrorCallback | None  # If None, errors are raised.
    on_scale: ScaleCallback | None
    dtype_ranges: Mapping[str, Bounds] | None  # For `select_range`, if `range` is None.

    def __call__(self, paths: list[Path]) -> Iterator[tuple[int, ByteImage]]:
        """Yield the index in `paths` and the resized image of each readable file."""
        use_threads = any(
            path.is_file() and path.stat().st_size > _MIN_THREADED_FILE_BYTES for path in paths[:9]
        )
        results = (
            map_threads(self._read_file, paths) if use_threads else map(self._read_file, paths)
        )
        for index, result in enumerate(results):
            if not isinstance(result, CennError):
                image, scale = result
                if scale and self.on_scale:
                    self.on_scale(scale)
                yield index, image
            elif self.on_error:
                self.on_error(result)
            else:
                raise result

    def _read_file(self, path: Path) -> tuple[ByteImage, str | None] | CennError:
        try:
            with wrap_decode_errors(path):
                page = read_stored(path)
                range = self.range or select_range(page, self.dtype_ranges)
                image, scale = scale_page(page, range)
                if scale and range != self.range:
                    scale = scale.replace("as given", "the training set's range")
                return resize_to_square(image, self.size), scale
        except CennError as error:
            return error


def jitter_batch(batch: ByteImage, rng: np.random.Generator, flip: bool) -> ByteImage:
    """Shift each image of `batch` by up to 1/16 of its size. With `flip`, mirror about half."""
    count, size = batch.shape[:2]
    max_shift = size // 16
    padded = np.pad(batch, [(0, 0), (max_shift,) * 2, (max_shift,) * 2, (0, 0)], "reflect")
    if flip:
        is_mirrored = rng.random(count) < 0.5
        padded[is_mirrored] = padded[is_mirrored, :, ::-1]
    row_offsets, column_offsets = rng.integers(0, 2 * max_shift + 1, (2, count))
    windows = sliding_window_view(padded, (size, size, 3), (1, 2, 3))
    return windows[np.arange(count), row_offsets, column_offsets, 0]
