"""Inference of an image's black and white values, and of the background for transparent pixels."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import overload

import numpy as np
from numpy.typing import NDArray

from cenn.errors import CennError
from cenn.images.pixels import (
    NOT_FINITE_MESSAGE,
    Bounds,
    PixelDType,
    Pixels,
    Range,
    composite_over,
    compute_luma,
    flatten_alpha,
    get_white_value,
    is_dask_array,
    map_pixels,
    rescale_intensity,
    split_alpha,
    to_unit_range,
    validate_image,
    validate_range,
)
from cenn.images.statistics import compute_histogram, find_valid_pixels, measure_tiles
from cenn.typing import Image

# The weight of an image's own range against its dtype's changes linearly between these bounds,
# which are fractions of the dtype's white.
OVERSHOOT_BOUNDS = (0.05, 0.25)  # How far the values lie outside the dtype's range.
SPAN_BOUNDS = (0.25, 0.5)  # How much of the range the values span. Applies to integers only.

BACKGROUNDS = (1.0, 0.0, 0.6)  # White, black, and a grey for shapes that are both light and dark.
MIN_CONTRAST = 0.25
MAX_HIDDEN_OUTLINE = 0.1  # The next background is tried if a larger fraction lacks contrast.

type PageReader = Callable[[], Iterable[Pixels]]  # Each call reads the pages again.


@dataclass(frozen=True)
class IntensityScale:
    """The mapping from pixel values to intensities, as inferred by `find_levels`.

    Attributes:
        range: The values of black and white. None means the dtype's range.
        note: The range and its source, if the dtype does not determine it.
        nodata: If set, this value, NaN and infinity map to black.
        opaque_alpha: The alpha of full opacity. None means the dtype's white.
        background: The grey behind transparent pixels, from 0 (black) to 1 (white).
    """

    range: Bounds | None = None
    note: str | None = None
    nodata: float | None = None
    opaque_alpha: float | None = None
    background: float = 1.0

    @overload
    def apply(self, image: Image) -> Image: ...
    @overload
    def apply(self, image: Pixels) -> Pixels: ...
    def apply(self, image: Pixels) -> Pixels:
        """Convert `image`, or any block of it, to opaque grey or RGB that spans its dtype's range.

        The result is float32 in 0..1 unless `range` is None. In that case an image without alpha
        is not copied. A Dask array gives a Dask array.
        """
        if is_dask_array(image):
            if self.range is None and (channels := split_alpha(image))[1] is None:
                return channels[0]
            return map_pixels(self.apply, image)
        if self.range is None:
            return flatten_alpha(image, self.background)
        colour, alpha = split_alpha(image)
        if self.nodata is not None and not (valid := find_valid_pixels(colour, self.nodata)).all():
            colour = np.where(valid, colour, np.float32(self.range[0]))
        colour = rescale_intensity(colour, self.range)
        if alpha is None:
            return colour
        alpha = rescale_intensity(alpha, (0, self.opaque_alpha or get_white_value(alpha.dtype)))
        return composite_over(colour, alpha, self.background)


AS_IS = IntensityScale()  # It keeps the values of an opaque image.


def find_levels(image: Pixels, range: Range | IntensityScale | None = None) -> IntensityScale:
    """Find the values of black and white of `image`, and a background for its transparent pixels.

    Args:
        image: A complete NumPy or Dask array. A Dask array is computed once if its range depends
            on its values, and again if it has alpha.
        range: The values of black and white, "auto" to stretch the values of `image`, or a scale
            to return unchanged. By default 8-bit images keep their range, and others are stretched
            as far as their dtype's range does not suit them.

    Returns:
        The scale, whose `apply` converts `image` and whose `note` describes the range.

    Raises:
        CennError: If `image` is not a single image or contains NaN, or `range` is invalid.
    """
    image = validate_image(image)
    return find_shared_scale(lambda: [image], image, range)


def find_shared_scale(
    read_pages: PageReader,
    first_page: Pixels,
    range: Range | IntensityScale | None,
    bit_depth: int | None = None,
    nodata: float | None = None,
) -> IntensityScale:
    """Find one scale for all of `read_pages()`, which have the dtype of `first_page`.

    `bit_depth` and `nodata` come from the file's metadata.
    """
    if isinstance(range, IntensityScale):
        return range
    dtype, white = first_page.dtype, get_white_value(first_page.dtype)
    has_high_depth = dtype not in (np.uint8, np.bool_)
    scale = AS_IS
    if range is not None or has_high_depth:
        colours = (split_alpha(page)[0] for page in read_pages())
        range, source = _find_range(colours, dtype, range, bit_depth, nodata)
        scale = IntensityScale(range, f"{range[0]:.7g} to {range[1]:.7g} ({source})", nodata)
    if split_alpha(first_page)[1] is not None:
        if has_high_depth:
            scale = replace(scale, opaque_alpha=_find_opaque_alpha(read_pages()))
        scale = replace(scale, background=_select_background(read_pages(), scale))
    is_full_uint16 = dtype == np.uint16 and range == (0, white)
    if is_full_uint16 and not nodata and scale.opaque_alpha in (None, white):
        return replace(scale, range=None)
    return scale


def _find_range(
    pages: Iterable[Pixels],
    dtype: PixelDType,
    range: Range | None,
    bit_depth: int | None,
    nodata: float | None,
) -> tuple[Bounds, str]:
    """Return the values of black and white in `pages`, and a description of their source."""
    white = get_white_value(dtype)
    if range is not None and (bounds := validate_range(range)) != "auto":
        return bounds, "as given"
    if range is None and bit_depth == 8 * dtype.itemsize:
        return (0, white), "the depth that the file states"
    histogram = compute_histogram(pages, nodata)
    if nodata is None and histogram.has_missing:
        raise CennError(NOT_FINITE_MESSAGE)
    low, high = map(float, histogram.find_robust_range())
    if range is None and bit_depth and low >= 0 and high < 2**bit_depth:
        return (0, 2**bit_depth - 1), "the depth that the file states"
    weight = 1 if range == "auto" else _compute_stretch_weight(low / white, high / white, dtype)
    if weight == 0 or low == high:
        return (0, white), "the type's range"
    return (weight * low, weight * high + (1 - weight) * white), "stretched to the values"


def _compute_stretch_weight(low: float, high: float, dtype: PixelDType) -> float:
    """Return the weight of the range `low`..`high`, in units of white, against that of `dtype`."""
    overshoot_weight = np.interp(max(-low, high - 1), OVERSHOOT_BOUNDS, (0, 1))
    span_weight = 0 if dtype.kind == "f" else np.interp(high - low, SPAN_BOUNDS, (1, 0))
    return float(max(overshoot_weight, span_weight))


def _find_opaque_alpha(pages: Iterable[Pixels]) -> float:
    """Return the alpha of full opacity: the largest alpha in `pages`, rounded up to 2**n - 1."""
    alphas = (split_alpha(page)[1] for page in pages)
    max_alpha = max(float(alpha.max()) for alpha in alphas if alpha is not None)
    if not np.isfinite(max_alpha):
        raise CennError(NOT_FINITE_MESSAGE)
    return 2 ** max(round(max_alpha), 1).bit_length() - 1


def _select_background(pages: Iterable[Pixels], scale: IntensityScale) -> float:
    """Return white, unless the outline of the opaque region of `pages` lacks contrast with it."""
    total, *hidden = np.sum(measure_tiles(partial(_measure_outline, scale=scale), pages), axis=0)
    return BACKGROUNDS[np.argmin(np.maximum(hidden, MAX_HIDDEN_OUTLINE * total))]


def _measure_outline(tile: Image, scale: IntensityScale) -> NDArray[np.float64]:
    """Sum the alpha steps in `tile`: all of them, then those that each background would hide."""
    colour, alpha = split_alpha(tile)
    sums = np.zeros(1 + len(BACKGROUNDS))
    if alpha is None or alpha.min() == alpha.max():
        return sums
    # Comparing each row with the next one, in four orientations, covers the four neighbours.
    for turn_count in range(4):
        rotated_colour, rotated_alpha = (np.rot90(view, turn_count) for view in (colour, alpha))
        outline = np.nonzero(rotated_alpha[:-1] > rotated_alpha[1:])
        if outline[0].size:
            steps = rotated_alpha[outline].astype(float) - rotated_alpha[1:][outline]
            luma = compute_luma(to_unit_range(scale.apply(rotated_colour[outline][np.newaxis])))[0]
            hidden = (steps[abs(luma - value) < MIN_CONTRAST] for value in BACKGROUNDS)
            sums += [steps.sum(), *map(np.sum, hidden)]
    return sums
