"""The physical size and the geographic position of a page, which its results inherit."""

import math
from dataclasses import dataclass
from typing import NamedTuple

type Resolution = tuple[float, float]  # Pixels per millimetre, along x and y.
type Length = tuple[float, str | None]  # A value and the name of its unit.

MILLIMETRES_PER_INCH = 25.4
MILLIMETRES_BY_UNIT = {
    **dict.fromkeys(("nm", "nanometer"), 1e-6),
    **dict.fromkeys(("um", "µm", "μm", "\\u00b5m", "micron", "microns", "micrometer"), 1e-3),
    **dict.fromkeys(("mm", "millimeter"), 1.0),
    **dict.fromkeys(("cm", "centimeter"), 10.0),
    **dict.fromkeys(("in", "inch"), MILLIMETRES_PER_INCH),
    **dict.fromkeys(("m", "meter"), 1000.0),
}
UNITS_BY_TIFF_CODE = {2: "inch", 3: "cm", 4: "mm", 5: "um"}  # EXIF uses the same codes.
ZARR_RESOLUTION_KEY = "pixels_per_millimetre"  # Plain Zarr has no standard attribute for this.


class TiffTag(NamedTuple):
    """A TIFF tag, in the form that `tifffile` writes."""

    code: int
    dtype: int
    value_count: int
    value: tuple[float, ...] | bytes


@dataclass(frozen=True)
class Metadata:
    """What a file states about an upright page, apart from its pixel values.

    Attributes:
        resolution: Pixels per millimetre as (x, y), or None if the file states none.
        geotiff_tags: The GeoTIFF tags that locate the page, or () if it has none.
    """

    resolution: Resolution | None = None
    geotiff_tags: tuple[TiffTag, ...] = ()


NO_METADATA = Metadata()


def convert_resolution(x: float, y: float, unit: str | None) -> Resolution | None:
    """Convert `x` and `y` pixels per `unit` to pixels per millimetre.

    Return None if `unit` is not a known length, or if a value is not positive and finite.
    """
    millimetres = MILLIMETRES_BY_UNIT.get(str(unit).lower())
    if millimetres and 0 < x < math.inf and 0 < y < math.inf:
        return x / millimetres, y / millimetres
    return None


def convert_pixel_size(width: Length, height: Length) -> Resolution | None:
    """Convert the `width` and `height` of a pixel to pixels per millimetre, or None if invalid."""
    x, y = (size * MILLIMETRES_BY_UNIT.get(str(unit).lower(), 0) for size, unit in (width, height))
    return convert_resolution(1 / x, 1 / y, "mm") if x and y else None
