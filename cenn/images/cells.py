"""Conversions between pixels and cell values."""

from collections.abc import Callable
from functools import partial
from typing import cast, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from cenn.errors import CennError
from cenn.images.intensity_scale import IntensityScale, find_levels
from cenn.images.pixels import (
    Pixels,
    Range,
    as_pixels,
    compute_luma,
    from_unit_range,
    is_dask_array,
    map_pixels,
    map_row_bands,
    to_unit_range,
    validate_image,
    validate_range,
)
from cenn.typing import DaskArray, Image


@overload
def to_cells(image: DaskArray, *, range: Range | None = None) -> DaskArray: ...
@overload
def to_cells(image: ArrayLike, *, range: Range | None = None) -> NDArray[np.float32]: ...
def to_cells(image: ArrayLike, *, range: Range | None = None) -> Pixels:
    """Convert `image` to cell values: float32 of shape (H, W), with black +1 and white -1.

    Args:
        image: Grey or RGB, of shape (H, W) or (H, W, C). Alpha is composited over white. A Dask
            array gives a Dask array.
        range: The values of black and white, such as (0, 4095), or "auto" to stretch the values of
            `image`. Values outside it are clipped. By default integers range from 0 to their
            dtype's maximum, floats from 0 to 1, and True is white, whatever `image` contains.

    Returns:
        The cell values.

    Raises:
        CennError: If `image` is not a single finite image, or is far outside the default range.

    Examples:
        >>> cenn.to_cells(np.array([[0, 255]], np.uint8)).tolist()
        [[1.0, -1.0]]
    """
    pixels: Pixels = validate_image(image)
    range = None if range is None else validate_range(range)
    scale = IntensityScale(find_levels(pixels, range).range if range == "auto" else range)
    if is_dask_array(pixels):
        from cenn.images.chunked.blocks import mark_as_cells

        return mark_as_cells(map_pixels(partial(_convert_to_cells, scale=scale), pixels))
    return _convert_to_cells(pixels, scale)


@overload
def to_image(cells: DaskArray, dtype: DTypeLike = np.uint8) -> DaskArray: ...
@overload
def to_image(cells: ArrayLike, dtype: DTypeLike = np.uint8) -> Image: ...
def to_image(cells: ArrayLike, dtype: DTypeLike = np.uint8) -> Pixels:
    """Convert cell values to a grey image.

    Args:
        cells: Values from +1 (black) to -1 (white). Others are clipped.
        dtype: The dtype of the image. Integers span their range, and floats 0..1.

    Returns:
        An image with the shape of `cells`. A Dask array gives a Dask array.

    Raises:
        CennError: If `cells` contains NaN.

    Examples:
        >>> cenn.to_image([[1.0, -1.0]]).tolist()
        [[0, 255]]
    """
    if is_dask_array(cells):
        return map_pixels(cast("Callable[[Image], Image]", partial(to_image, dtype=dtype)), cells)
    values = as_pixels(cells)
    if np.isnan(values).any():
        raise CennError("cells must not contain NaN. Check whether the simulation diverged.")
    return from_unit_range((np.float32(1) - np.clip(values, -1, 1)) / 2, dtype)


def _convert_to_cells(pixels: Image, scale: IntensityScale) -> NDArray[np.float32]:
    def convert_band(band: Image) -> NDArray[np.float32]:
        return 1 - 2 * compute_luma(to_unit_range(scale.apply(band)))

    return map_row_bands(convert_band, pixels)
