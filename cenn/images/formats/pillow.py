"""The common formats, whose headers Pillow parses.

The plugins are called directly. `Image.open`, and therefore imageio, has a global size limit below
`MAX_PIXELS`, and lets the file content select any decoder, including Ghostscript.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

import imagecodecs
import numpy as np
from PIL import Image

from cenn.images.formats.exif import read_exif
from cenn.images.formats.jpeg import decode_jpeg
from cenn.images.formats.page import Page, PageEntry, orient_page, validate_pixel_count
from cenn.images.metadata import Metadata, Resolution, convert_resolution
from cenn.images.pixels import as_pixels

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

UNITS_BY_JFIF_CODE = {1: "inch", 2: "cm"}
JPEG_FORMATS = ("JPEG", "MPO")
MP_ENTRIES_TAG = 0xB002

_is_reading = ContextVar("is_reading", default=False)
_pillow_size_check = Image._decompression_bomb_check


def _validate_size(size: tuple[int, int], **options: bool) -> None:
    """Apply `MAX_PIXELS` to this module's reads, and Pillow's own limit to all other callers."""
    if _is_reading.get():
        validate_pixel_count(size[0] * size[1])
    else:
        _pillow_size_check(size, **options)


# The JPEG, WebP and GIF plugins call this hook themselves. Raising `Image.MAX_IMAGE_PIXELS`
# instead, even briefly, would also raise the limit for the program's other threads.
Image._decompression_bomb_check = _validate_size


@contextmanager
def open_entries(path: Path, plugin: str) -> Iterator[list[PageEntry]]:
    """List the frames of `path` with the Pillow plugin named `plugin`."""
    with path.open("rb") as file:
        with _is_reading.set(True):
            image = _open_image(file, plugin)
            frame_count = 1 if _has_only_auxiliary_frames(image) else getattr(image, "n_frames", 1)
        pixel_count = image.height * image.width
        validate_pixel_count(pixel_count)
        yield [
            PageEntry(pixel_count, partial(_read_frame, image, frame_index, path))
            for frame_index in range(frame_count)
        ]


def _open_image(file: BinaryIO, plugin: str) -> ImageFile:
    module = import_module(f"PIL.{plugin}ImagePlugin")
    return getattr(module, "jpeg_factory" if plugin == "Jpeg" else f"{plugin}ImageFile")(file)


def _has_only_auxiliary_frames(image: ImageFile) -> bool:
    """Return whether `image` is an MPO whose extra frames are previews, depth maps or gain maps."""
    return image.format == "MPO" and not any(
        entry["Attribute"]["MPType"].startswith("Multi-Frame")
        for entry in image.mpinfo[MP_ENTRIES_TAG][1:]  # type: ignore[attr-defined]
    )


def _read_frame(image: ImageFile, frame_index: int, path: Path) -> Page:
    with _is_reading.set(True):
        image.seek(frame_index)
        return _decode_frame(image, frame_index, path)


def _decode_frame(image: ImageFile, frame_index: int, path: Path) -> Page:
    validate_pixel_count(image.height * image.width)
    pixels, bit_depth = None, None
    if image.format in JPEG_FORMATS:
        pixels = decode_jpeg(path.read_bytes()[image.tile[0].offset :], image.mode)
    elif image.format == "PNG" and _is_misread_by_pillow(image):
        data = path.read_bytes()
        pixels = imagecodecs.png_decode(data)
        if match := re.search(rb"\0\0\0[\1-\4]sBIT(.)", data[: image.tile[0].offset], re.DOTALL):
            bit_depth = ord(match[1]) if ord(match[1]) < 16 else None
    if pixels is None:
        pixels = as_pixels(image)
    exif = read_exif(image)
    page = Page(
        pixels,
        np.asarray(image) if image.mode == "P" else None,
        bit_depth,
        metadata=Metadata(_read_resolution(image) or exif.resolution),
        icc_profile=image.info.get("icc_profile"),
    )
    return orient_page(page, exif.orientation)


def _read_resolution(image: ImageFile) -> Resolution | None:
    """Return the resolution in the format's own header, as opposed to the EXIF data."""
    if image.format in JPEG_FORMATS:  # Pillow's "dpi" is 72 if a JPEG states none.
        x, y = image.info.get("jfif_density", (0, 0))
        return convert_resolution(x, y, UNITS_BY_JFIF_CODE.get(image.info.get("jfif_unit", 0)))
    x, y = image.info.get("dpi", (0, 0))
    return convert_resolution(x, y, "inch")


def _is_misread_by_pillow(png: ImageFile) -> bool:
    """Return whether Pillow may reduce `png` to 8 bits, or miss its 2- or 4-bit transparency."""
    if getattr(png, "n_frames", 1) > 1:
        return False
    raw_mode = cast("str", png.tile[0].args)
    return raw_mode.endswith(";16B") or (png.mode == "L" and png.has_transparency_data)
