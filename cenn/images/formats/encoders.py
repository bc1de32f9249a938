"""Writing an array as PNG or .npy."""

import io
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np

from cenn.errors import CennError
from cenn.images.metadata import Metadata, Resolution
from cenn.images.pixels import validate_image_shape
from cenn.typing import Array, Image

PNG_HEADER_SIZE = 33  # The signature and the IHDR chunk.
PNG_MAX_INTEGER = 2**31 - 1


def write_png(path: Path, image: Image, metadata: Metadata) -> None:
    """Write `image` with libpng. imageio's Pillow plugin is slower, and has no 16-bit colour."""
    validate_image_shape(image.shape)
    if image.dtype not in (np.uint8, np.uint16):
        raise CennError(
            f"image must be uint8 or uint16 for PNG, but got {image.dtype}. "
            "Write TIFF or .npy instead."
        )
    # Edge maps consist of runs of black, which compress best and fastest without a filter.
    row_filter = "none" if image.ndim == 2 else "sub"
    data = imagecodecs.png_encode(image, level=1, strategy="rle", filter=row_filter)
    chunk = _make_resolution_chunk(metadata.resolution) if metadata.resolution else b""
    path.write_bytes(b"".join([data[:PNG_HEADER_SIZE], chunk, data[PNG_HEADER_SIZE:]]))


def _make_resolution_chunk(resolution: Resolution) -> bytes:
    """Return the pHYs chunk for `resolution`, which `imagecodecs` cannot write."""
    per_metre = (min(round(1000 * value), PNG_MAX_INTEGER) for value in resolution)
    content = struct.pack(">IIB", *per_metre, 1)
    return len(content).to_bytes(4) + b"pHYs" + content + zlib.crc32(b"pHYs" + content).to_bytes(4)


def write_npy(path: Path, image: Array) -> None:
    """Write `image` in .npy format."""
    if image.dtype.hasobject:
        raise CennError(f"image must have a numeric dtype, but got {image.dtype}. Convert it.")
    buffer = io.BytesIO()  # Given a file, `numpy.save` would report a full disk without an errno.
    np.save(buffer, image)
    path.write_bytes(buffer.getvalue())
