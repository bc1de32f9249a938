"""The orientation and the resolution in EXIF data, which is often malformed in a sound image."""

import struct
from contextlib import suppress
from typing import NamedTuple

import PIL.Image

from cenn.images.metadata import UNITS_BY_TIFF_CODE, Resolution, convert_resolution

ORIENTATION_TAG = 274  # EXIF and TIFF share their tag numbers.
RESOLUTION_TAGS = (282, 283)
RESOLUTION_UNIT_TAG = 296
UNKNOWN_RESOLUTION = [72, 72]  # The values that the EXIF standard prescribes for "unknown".


class Exif(NamedTuple):
    """The EXIF fields that affect a page."""

    orientation: int = 1
    resolution: Resolution | None = None


def read_exif(image: PIL.Image.Image) -> Exif:
    """Return the EXIF fields of `image`, with defaults for those that cannot be parsed."""
    exif = Exif()
    with suppress(SyntaxError, ValueError, TypeError, OSError, struct.error):
        tags = image.getexif()
        exif = Exif(int(tags.get(ORIENTATION_TAG, 1)))
        x, y = values = [float(tags.get(tag, 0)) for tag in RESOLUTION_TAGS]
        if values != UNKNOWN_RESOLUTION:
            unit = UNITS_BY_TIFF_CODE.get(tags.get(RESOLUTION_UNIT_TAG, 2))
            exif = exif._replace(resolution=convert_resolution(x, y, unit))
    return exif
