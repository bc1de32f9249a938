"""Application of an image model, a network with a `PixelMapping`, to images of any size."""

from functools import partial
from typing import overload

import numpy as np
from numpy.typing import ArrayLike

from cenn.errors import CennError, UsageError
from cenn.images import Page
from cenn.images.intensity_scale import AS_IS
from cenn.images.missing_data import find_missing_pixels
from cenn.images.pixels import (
    PixelDType,
    Pixels,
    get_white_value,
    to_unit_range,
    validate_image,
)
from cenn.images.tiles import map_tiles
from cenn.network.multiscale import Network
from cenn.network.pixel_mapping import (
    BLOCK_PIXELS,
    BLOCK_SIZE,
    PixelMapping,
    convert_channels,
    find_white_value,
)
from cenn.network.storage import load_network
from cenn.typing import Array, DaskArray, Image, StrPath


@overload
def transform_image(image: DaskArray, model: Network | StrPath) -> DaskArray: ...
@overload
def transform_image(image: ArrayLike, model: Network | StrPath) -> Image: ...
def transform_image(image: ArrayLike | DaskArray, model: Network | StrPath) -> Pixels:
    """Apply the image `model`, which `cenn train --task image` wrote, to `image`.

    A model from grey to grey processes each channel of a colour image, and one from colour to
    colour returns grey for a grey image. A large image is processed in tiles, without seams.

    Args:
        image: Grey (H, W) or colour (H, W, C) pixels, as a NumPy or Dask array. Alpha is composited
            over white. A dtype other than that of the training inputs is scaled by its white
            value, which is 1 for floats. In a float result, NaN pixels stay NaN.
        model: The path of the model, or the result of `cenn.network.load_network`.

    Returns:
        Grey (H, W) or RGB (H, W, 3) pixels, with the dtype and the scale of the training targets.
        A Dask array gives a Dask array.

    Raises:
        CennError: If `model` is not an image model, or `image` does not fit its input dtype.
    """
    pixels: Pixels = AS_IS.apply(validate_image(image))
    page = Page[Pixels](pixels, missing=find_missing_pixels(Page(pixels)))
    return transform_page(page, load_image_model(model))


def transform_page(page: Page[Pixels], network: Network) -> Pixels:
    """Apply `network` to the opaque `page`, as `transform_image` does. Missing pixels are kept."""
    mapping, pixels = get_pixel_mapping(network), page.pixels
    if page.missing is not None:
        mid_grey = np.mean(mapping.input_range) / _get_unit_factor(pixels.dtype, mapping)
        pixels = _replace_pixels(pixels, page.missing, mid_grey.astype(pixels.dtype))
    input_count, output_count = get_channel_counts(network)
    is_colour = pixels.ndim == 3 if input_count == output_count else output_count == 3
    # A periodic boundary, whose reach is None, connects opposite sides of the image.
    reach = max(pixels.shape) if network.reach is None else BLOCK_SIZE * network.reach
    result = map_tiles(
        partial(_transform_tile, network, 3 if is_colour else 1),
        pixels,
        reach,
        BLOCK_SIZE * network.alignment,
        pixel_dtype=(mapping.output_dtype, (3,) if is_colour else ()),
    )
    if page.missing is None:
        return result
    if (result.dtype, result.ndim) == (pixels.dtype, pixels.ndim):
        return _replace_pixels(result, page.missing, page.pixels)
    return _replace_pixels(result, page.missing, np.nan if result.dtype.kind == "f" else 0)


def load_image_model(model: Network | StrPath) -> Network:
    """Return the network `model`, or the one at that path, which must be an image model."""
    network = model if isinstance(model, Network) else load_network(model)
    get_pixel_mapping(network)
    return network


def get_pixel_mapping(network: Network) -> PixelMapping:
    """Return the pixel mapping of `network`, or raise `UsageError` if it is not an image model."""
    if network.pixel_mapping is None:
        raise UsageError(
            "Expected an image model, such as `cenn train --task image` writes, but got an edge "
            "model. Apply it with `cenn edges --model FILE` or cenn.detect_edges."
        )
    return network.pixel_mapping


def get_channel_counts(network: Network) -> tuple[int, int]:
    """Return the channel counts of the images that `network` was trained from and to."""
    return network.inputs // BLOCK_PIXELS, network.outputs // BLOCK_PIXELS


def _replace_pixels(pixels: Pixels, mask: Pixels, values: Pixels | float) -> Pixels:
    return np.where(mask if pixels.ndim == 2 else mask[..., None], values, pixels)


def _transform_tile(network: Network, channel_count: int, tile: Image) -> Image:
    """Apply `network` to `tile`, and return grey (H, W) or RGB by `channel_count`."""
    height, width = tile.shape[:2]
    padding = (0, height % BLOCK_SIZE), (0, width % BLOCK_SIZE), (0, 0)
    values = _convert_units(np.atleast_3d(tile), get_pixel_mapping(network))
    values = np.pad(values, padding, "edge")
    if channel_count > get_channel_counts(network)[1]:
        channels = np.split(values, channel_count, axis=2)
        result = np.dstack([_run_network(network, channel, 1) for channel in channels])
    else:
        result = _run_network(network, values, channel_count)
    return result[:height, :width] if channel_count > 1 else result[:height, :width, 0]


def _run_network(network: Network, image: Array, channel_count: int) -> Array:
    mapping = get_pixel_mapping(network)
    image = convert_channels(image, get_channel_counts(network)[0])
    correction = network.run(mapping.normalize_input(image))
    return mapping.apply_correction(image, correction, channel_count)


def _get_unit_factor(dtype: PixelDType, mapping: PixelMapping) -> float:
    """Return the factor from values of `dtype` to those of `mapping.input_dtype`."""
    white = find_white_value(np.dtype(mapping.input_dtype), mapping.input_range)
    return 1 if white is None else white / get_white_value(dtype)


def _convert_units(image: Image, mapping: PixelMapping) -> Array:
    """Scale `image` from the white value of its dtype to that of `mapping.input_dtype`."""
    if _get_unit_factor(image.dtype, mapping) == 1:
        return image
    dtype = np.dtype(mapping.input_dtype)
    try:
        return to_unit_range(image) * get_white_value(dtype)
    except CennError:
        raise CennError(
            f"The model was trained on {dtype}, so image must have that dtype or span 0 to "
            f"{get_white_value(image.dtype)}, but got {image.dtype} values from {image.min():g} "
            f"to {image.max():g}. Convert image to {dtype}."
        ) from None
