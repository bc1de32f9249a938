"""Validation of pixel arrays, and conversions that do not depend on their content."""

from collections.abc import Callable, Iterable
from typing import Literal, SupportsFloat, TypeIs, cast, overload

import numpy as np
import PIL.Image
from numpy.typing import ArrayLike, DTypeLike, NDArray

from cenn.errors import CennError, UsageError
from cenn.typing import Array, DaskArray, FloatArray, Image, Shape

type Pixels = Image | DaskArray
type PixelDType = np.dtype[np.generic[object]]
type Bounds = tuple[float, float]  # The values of black and white.
type Range = Bounds | Literal["auto"]  # The `range` option. "auto" stretches the values.
type _Converter = Callable[[Array], Array]

# Rec. 601 luma weights, as in JPEG and Pillow. The green weight is 1 minus their sum.
RED_WEIGHT = np.float32(0.299)
BLUE_WEIGHT = np.float32(0.114)

BAND_PIXELS = 2**16  # Pixels per conversion step, so that temporary arrays stay in the CPU cache.

# Resampling and noise exceed 0..1 by up to this amount. Larger values imply another range.
FLOAT_OVERSHOOT = 0.75

NOT_FINITE_MESSAGE = (
    "image must be finite, but contains NaN or infinity. "
    "Replace them, for example with numpy.nan_to_num."
)


def to_rgb_image(image: ArrayLike) -> NDArray[np.float32]:
    """Convert an image to the input of an edge model.

    Args:
        image: Grey or RGB. Alpha is composited over white.

    Returns:
        Contiguous float32 RGB of shape (H, W, 3), with black 0 and white 1.

    Raises:
        CennError: If `image` is not a single finite image, or is far outside its dtype's range.
    """
    values = to_unit_range(flatten_alpha(image))
    if values.ndim == 2:
        return np.stack([values] * 3, axis=-1)
    return np.ascontiguousarray(values)


def flatten_alpha(image: ArrayLike, background: float = 1.0) -> Image:
    """Composite an image over a uniform background.

    Args:
        image: Grey or RGB, with or without alpha as the last channel.
        background: A grey from 0 (black) to 1 (white).

    Returns:
        Grey (H, W) or RGB (H, W, 3), with the dtype of `image`.

    Raises:
        CennError: If `image` is not a single image.
    """
    pixels = validate_image(as_pixels(image))
    colour, alpha = split_alpha(pixels)
    if alpha is None or alpha.min() == get_white_value(pixels.dtype):
        return colour

    def composite_band(band: Image) -> Image:
        colour, alpha = split_alpha(band)
        assert alpha is not None
        composite = composite_over(to_unit_range(colour), to_unit_range(alpha), background)
        return from_unit_range(composite, band.dtype)

    return map_row_bands(composite_band, pixels)


def split_alpha[T: Pixels](pixels: T) -> tuple[T, T | None]:
    """Return views of the colour, (H, W) or (H, W, 3), and the (H, W) alpha or None of `pixels`."""
    if pixels.ndim == 2 or pixels.shape[2] == 3:
        return pixels, None
    colour = pixels[..., :3] if pixels.shape[2] == 4 else pixels[..., 0]
    return cast("tuple[T, T | None]", (colour, None if pixels.shape[2] == 1 else pixels[..., -1]))


def composite_over(
    colour: NDArray[np.float32], alpha: NDArray[np.float32], background: float
) -> NDArray[np.float32]:
    """Composite `colour` with `alpha` over the grey `background`. All three are in 0..1."""
    alpha = alpha if colour.ndim == 2 else alpha[..., np.newaxis]
    return alpha * colour + (1 - alpha) * np.float32(background)


def unpremultiply_alpha(pixels: Image) -> Image:
    """Divide the colour of `pixels` by its alpha, for formats that store it premultiplied."""

    def divide_band(band: Image) -> Image:
        colour, alpha = band[..., :-1], band[..., -1:]
        ratio = np.divide(colour, alpha, np.zeros(colour.shape, np.float32), where=alpha > 0)
        return np.dstack([from_unit_range(ratio.clip(0, 1), band.dtype), alpha])

    return map_row_bands(divide_band, pixels)


def rescale_intensity(pixels: Array, range: Bounds) -> NDArray[np.float32]:
    """Scale `pixels` to float32 so that `range` maps to 0..1, and clip values outside it."""
    low, high = range
    if pixels.dtype.kind == "f":
        min_value, max_value = _find_finite_extrema(pixels)
        if range == (0, 1) and min_value >= 0 and max_value <= 1:
            return pixels.astype(np.float32, copy=False)
    values = np.subtract(pixels, low, dtype=np.promote_types(pixels.dtype, np.float32))
    np.clip(values, 0, high - low, out=values)
    values /= high - low
    return values.astype(np.float32, copy=False)


def map_row_bands(convert: _Converter, pixels: Array) -> Array:
    """Apply the pointwise function `convert` to `pixels`, one band of rows at a time."""
    row_count = max(1, BAND_PIXELS // pixels.shape[1])
    first_band = convert(pixels[:row_count])
    if len(pixels) <= row_count:
        return first_band
    result = np.empty((len(pixels), *first_band.shape[1:]), first_band.dtype)
    result[:row_count] = first_band
    for top in range(row_count, len(pixels), row_count):
        result[top : top + row_count] = convert(pixels[top : top + row_count])
    return result


def map_pixels(convert: _Converter, image: DaskArray) -> DaskArray:
    """Apply the pointwise function `convert` to each block of the Dask array `image`."""
    from cenn.images.chunked.blocks import map_channels

    return map_channels(convert, validate_image(image))


@overload
def validate_image[T: Pixels](image: T) -> T: ...  # type: ignore[overload-overlap]
@overload
def validate_image(image: object) -> Image: ...
def validate_image(image: object) -> Pixels:
    """Return `image` as a NumPy or Dask array, if it is a single image with channels last."""
    pixels: Pixels
    if is_dask_array(image):
        from cenn.images.chunked.blocks import validate_dask_array

        validate_dask_array(image)
        as_pixels(image._meta)
        pixels = image
    else:
        pixels = as_pixels(image)
    validate_image_shape(pixels.shape)
    get_white_value(pixels.dtype)
    return pixels


def validate_range(range: Iterable[SupportsFloat] | str) -> Range:
    """Return `range` as "auto", or as two finite floats, black and white, in increasing order."""
    if isinstance(range, str) and range == "auto":
        return "auto"
    try:
        low, high = map(float, () if isinstance(range, str) else range)
    except TypeError, ValueError:
        low = high = np.nan
    if not 0 < high - low < np.inf:
        raise UsageError(
            "range must be 'auto' or two numbers (black, white) with black < white, "
            f"but got {range!r}."
        )
    return low, high


def as_pixels(image: object) -> Array:
    """Convert `image` to an array.

    On a Pillow image, `numpy.asarray` alone would return palette indices, or CMYK in place of RGBA.
    """
    # The exact type is checked first, because importing `numpy.ma` is slow.
    if type(image) is not np.ndarray and isinstance(image, np.ma.MaskedArray):
        raise CennError(
            "image must be a plain array, but got a masked array, whose mask would be ignored. "
            "Fill the masked pixels, for example with image.filled(0)."
        )
    if not isinstance(image, PIL.Image.Image) or image.mode == "F":
        return np.asarray(image)
    if image.mode == "I" or image.mode.startswith("I;16"):  # Pillow widens 16-bit PGM to 32 bits.
        pixels = np.asarray(image)
        return pixels.astype(np.uint16) if 0 <= pixels.min() <= pixels.max() < 2**16 else pixels
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    mode += "A" if image.has_transparency_data else ""
    return np.asarray(image if image.mode == mode else image.convert(mode))


def to_unit_range(pixels: Array) -> NDArray[np.float32]:
    """Scale pixels to float32 with black 0 and white 1.

    Args:
        pixels: An array of any shape. White is 1 for floats, and the dtype's maximum for integers.

    Returns:
        An array with the shape of `pixels`.

    Raises:
        CennError: If the values do not fit the range of their dtype, as negative integers do not.
    """
    white = get_white_value(pixels.dtype)
    if pixels.dtype.kind == "f":
        return _clip_floats(pixels)
    if pixels.dtype.kind == "i" and pixels.min() < 0:
        raise CennError(
            f"image must not be negative, since 0 is black, but got {pixels.dtype} values down to "
            f"{pixels.min()}. Rescale it to floats in 0..1, or pass range."
        )
    if pixels.dtype.itemsize > 2 and 0 < pixels.max() <= np.iinfo(np.uint16).max:
        raise CennError(
            f"image has dtype {pixels.dtype}, whose white is {white}, but its maximum is only "
            f"{pixels.max()}. Convert it to a dtype whose range it spans, such as uint8 or uint16, "
            "or pass range."
        )
    # Division, unlike multiplication by 1 / white, maps 8-bit and 16-bit copies to equal values.
    return np.divide(pixels, np.float32(white), dtype=np.float32)


def from_unit_range(values: FloatArray, dtype: DTypeLike) -> Array:
    """Scale `values` from 0..1 to the range of `dtype`, rounding to the nearest integer."""
    target_dtype = np.dtype(dtype)
    if target_dtype.kind == "f":
        return values.astype(target_dtype, copy=False)
    white = get_white_value(target_dtype)
    if target_dtype.itemsize > 2:  # float32 would round `white` up, which overflows the dtype.
        return np.rint(values * np.nextafter(np.float64(white), 0)).astype(target_dtype)
    scaled = values * np.float32(white)
    return np.rint(scaled, out=scaled).astype(target_dtype)


def convert_depth(pixels: Array, dtype: DTypeLike) -> Array:
    """Scale `pixels` from the range of their dtype to that of `dtype`, without a needless copy."""
    return pixels if pixels.dtype == dtype else from_unit_range(to_unit_range(pixels), dtype)


def get_white_value(dtype: PixelDType) -> int:
    """Return the value of a white pixel of `dtype`."""
    if dtype.kind in "ui":
        return int(np.iinfo(cast("np.dtype[np.int64]", dtype)).max)
    if dtype.kind in "bf":
        return 1
    raise CennError(
        f"image must have an integer, float or boolean dtype, but got {dtype}. "
        "To load a file, use cenn.read_image."
    )


def validate_image_shape(shape: Shape) -> None:
    """Raise `CennError` unless `shape` is that of a single image with channels last."""
    if len(shape) not in (2, 3) or 0 in shape or (len(shape) == 3 and shape[2] > 4):
        raise CennError(
            f"image must have shape (H, W) or (H, W, C) with 1 to 4 channels, but got {shape}. "
            "Pass one image at a time, channels last. To load a file, use cenn.read_image."
        )


def is_dask_array(value: object) -> TypeIs[DaskArray]:
    """Return whether `value` is a Dask collection, without importing Dask."""
    return hasattr(value, "__dask_graph__")


def compute_luma(image: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the Rec. 601 luma of `image`, which is grey or RGB."""
    if image.ndim == 2:
        return image
    red, green, blue = image.transpose(2, 0, 1)
    # Differences from green are weighted, so that a grey pixel keeps its exact value.
    return green + RED_WEIGHT * (red - green) + BLUE_WEIGHT * (blue - green)


def _find_finite_extrema(pixels: Array) -> tuple[float, float]:
    low, high = pixels.min(), pixels.max()
    if not (np.isfinite(low) and np.isfinite(high)):
        raise CennError(NOT_FINITE_MESSAGE)
    return low, high


def _clip_floats(pixels: FloatArray) -> NDArray[np.float32]:
    low, high = _find_finite_extrema(pixels)
    if low < -FLOAT_OVERSHOOT or high > 1 + FLOAT_OVERSHOOT:
        raise CennError(
            "A float image must range from 0 (black) to 1 (white), but got values from "
            f"{low:g} to {high:g}. Rescale it to 0..1, or pass range."
        )
    if low < 0 or high > 1:
        pixels = np.clip(pixels, 0, 1)
    return pixels.astype(np.float32, copy=False)
