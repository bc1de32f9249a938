"""Conversion to sRGB of pages whose ICC profile has a very different tone curve."""

from functools import lru_cache, partial
from typing import cast

import imagecodecs
import numpy as np

from cenn.images.pixels import (
    Pixels,
    convert_depth,
    is_dask_array,
    map_pixels,
    to_unit_range,
)
from cenn.typing import Image

# On a grey ramp from 0 to 1, gamma 2.2 deviates from sRGB by 0.03, 1.8 by 0.07 and linear by 0.29.
MAX_TONE_DEVIATION = 0.1
COLOUR_SPACE_FIELD = slice(16, 20)  # In the header of an ICC profile.


@lru_cache(maxsize=8)  # The images of a directory usually share a profile.
def is_far_from_srgb(profile: bytes | None) -> bool:
    """Return whether `profile` is a valid grey or RGB profile whose tone curve is not sRGB's."""
    if not profile:
        return False
    ramp = np.arange(0, 256, 5, dtype=np.uint8)[np.newaxis]
    try:
        converted = _convert_to_srgb(ramp, profile)
    except imagecodecs.CmsError:
        return False
    return np.abs(to_unit_range(converted) - to_unit_range(ramp)).max() > MAX_TONE_DEVIATION


def apply_profile[T: Pixels](pixels: T, profile: bytes | None) -> T:
    """Convert the opaque grey or RGB `pixels` from `profile` to sRGB, if the two are far apart."""
    if profile is None or not is_far_from_srgb(profile):
        return pixels
    convert = partial(_convert_to_srgb, profile=profile)
    return cast("T", map_pixels(convert, pixels) if is_dask_array(pixels) else convert(pixels))


def _convert_to_srgb(pixels: Image, profile: bytes) -> Image:
    if pixels.dtype not in (np.uint8, np.uint16):
        converted = _convert_to_srgb(convert_depth(pixels, np.uint16), profile)
        return convert_depth(converted, pixels.dtype)
    is_grey_profile = profile[COLOUR_SPACE_FIELD] == b"GRAY"
    samples = np.atleast_3d(pixels)
    if is_grey_profile:  # A decoder may have expanded the grey to RGB.
        samples = samples[..., 0]
    else:
        samples = np.broadcast_to(samples, (*pixels.shape[:2], 3))
    rgb = imagecodecs.cms_transform(
        np.ascontiguousarray(samples),
        profile,
        imagecodecs.cms_profile("srgb"),
        colorspace="gray" if is_grey_profile else "rgb",
        outcolorspace="rgb",
        flags=imagecodecs.CMS.FLAGS.NOOPTIMIZE,  # Its lookup table is too coarse in the shadows.
    )
    return rgb if pixels.ndim == 3 else rgb[..., 1]
