"""Reading HEIC files from phones and cameras. The decoder applies each image's orientation."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import PIL.Image
import pillow_heif

from cenn.images.formats.exif import read_exif
from cenn.images.formats.page import Page, PageEntry, rescale_to_dtype
from cenn.images.metadata import Metadata
from cenn.images.orientation import orient_metadata
from cenn.images.pixels import unpremultiply_alpha


@contextmanager
def open_entries(path: Path) -> Iterator[list[PageEntry]]:
    """List the images in `path`, excluding thumbnails, depth maps and gain maps."""
    data = path.read_bytes()
    yield [
        PageEntry(image.size[0] * image.size[1], partial(_read_page, data, index))
        for index, image in enumerate(_open_heif(data))
    ]


def _open_heif(data: bytes) -> pillow_heif.HeifFile:
    return pillow_heif.open_heif(data, convert_hdr_to_8bit=False, hdr_to_16bit=False)


def _read_page(data: bytes, index: int) -> Page:
    image = _open_heif(data)[index]  # Reopened, because a `HeifFile` retains every decoded image.
    pixels, bit_depth = np.asarray(image), image.info["bit_depth"]
    if bit_depth > 8:
        pixels = rescale_to_dtype(pixels, 2**bit_depth - 1, np.uint16)
    if image.premultiplied_alpha:
        pixels = unpremultiply_alpha(pixels)
    header = PIL.Image.Image()  # Carries the EXIF data to Pillow's parser.
    header.info["exif"] = image.info.get("exif") or b""
    exif = read_exif(header)
    metadata = orient_metadata(Metadata(exif.resolution), exif.orientation, pixels.shape)
    profile = image.info.get("icc_profile")
    return Page(pixels, bit_depth=8 * pixels.itemsize, metadata=metadata, icc_profile=profile)
