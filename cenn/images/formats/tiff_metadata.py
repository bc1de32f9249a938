"""What the tags of a TIFF state about its pages: resolution, georeferencing and channels."""

import html
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import product

import numpy as np
import tifffile
from tifffile import DATATYPE, TiffFile, TiffPage

from cenn.images.metadata import (
    UNITS_BY_TIFF_CODE,
    Metadata,
    Resolution,
    TiffTag,
    convert_pixel_size,
    convert_resolution,
)
from cenn.images.orientation import GEOTIFF_TAGS


def read_metadata(page: TiffPage) -> Metadata:
    """Return the metadata of `page` as it is stored, before its orientation is applied."""
    tags = (page.tags[code] for code in GEOTIFF_TAGS if code in page.tags)
    return Metadata(_read_resolution(page), tuple(map(_copy_tag, tags)))


def _copy_tag(tag: tifffile.TiffTag) -> TiffTag:
    if tag.dtype != DATATYPE.ASCII:
        values = tuple(np.ravel(tag.value).tolist())
        return TiffTag(tag.code, int(tag.dtype), tag.count, values)
    # Geo keys hold byte offsets into this text, which `tag.value` would decode and strip.
    text = tag.astuple()[3]
    return TiffTag(tag.code, int(tag.dtype), tag.count, text)


def _read_resolution(page: TiffPage) -> Resolution | None:
    first_page = page.parent.pages.first
    description = first_page.description
    if first_page.is_svs and (match := re.search(r"\|\s*MPP = (\d*\.?\d+)", description)):
        return convert_pixel_size((float(match[1]), "um"), (float(match[1]), "um"))
    if first_page.is_ome and (resolution := _parse_ome_resolution(description)):
        return resolution
    unit = UNITS_BY_TIFF_CODE.get(page.resolutionunit)
    if first_page.is_imagej:
        unit = (page.parent.imagej_metadata or {}).get("unit", unit)
    if "XResolution" not in page.tags or "YResolution" not in page.tags:
        return None
    return convert_resolution(*page.resolution, unit)


@lru_cache(maxsize=8)  # The XML grows with the page count, and every page needs it.
def _parse_ome_resolution(xml: str) -> Resolution | None:
    """Return the resolution in the OME-XML `xml`, if it describes a single image."""
    elements = re.findall(r"<(?:\w+:)?Pixels [^>]*", xml)
    if len(elements) != 1:
        return None
    attributes = dict(re.findall(r'(\w+)="([^"]*)"', html.unescape(elements[0])))
    width, height = (
        (float(attributes.get(name, 0)), attributes.get(f"{name}Unit", "um"))
        for name in ("PhysicalSizeX", "PhysicalSizeY")
    )
    return convert_pixel_size(width, height)


def find_channels(file: TiffFile) -> dict[tuple[int, int], int]:
    """Map the (IFD offset, plane index) of each plane of a multichannel stack to its channel."""
    try:
        return dict(_iter_channels(file))
    except IndexError, ValueError:  # An editor may have kept a description that no longer fits.
        return {}


def _iter_channels(file: TiffFile) -> Iterator[tuple[tuple[int, int], int]]:
    for series in file.series:
        if "C" not in series.axes:
            continue
        axis, plane_size = series.axes.index("C"), series.keyframe.size
        planes_per_step = math.prod(series.shape[axis + 1 :]) // plane_size
        planes = product(series, range(series.size // plane_size // len(series)))
        for index, (page, plane_index) in enumerate(planes if planes_per_step else ()):
            if page is not None:
                yield (page.offset, plane_index), index // planes_per_step % series.shape[axis]
