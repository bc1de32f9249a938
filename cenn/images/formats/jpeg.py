"""Decoding JPEG with libjpeg's warnings, which are the only sign of a hole in the data."""

import io
import re

import numpy as np
import PIL.Image
import simplejpeg
from numpy.typing import NDArray
from PIL.JpegImagePlugin import JpegImageFile

COLOUR_SPACES_BY_MODE = {"L": "GRAY", "RGB": "RGB", "CMYK": "CMYK"}
END_OF_IMAGE = b"\xff\xd9"
MAX_INTERVAL_PADDING = 8  # Webcams pad each restart interval to a multiple of their word size.
ZEROED_SECTOR = rb"[^\0]\0{256,}+[^\xff]"


def decode_jpeg(data: bytes, mode: str) -> NDArray[np.uint8] | None:
    """Decode `data`, whose Pillow mode is `mode`, to the same grey or RGB as Pillow but faster.

    Return None if the file is merely irregular or ends early, so that Pillow must decide.
    Raise `ValueError` if its compressed data is corrupt.
    """
    try:
        simplejpeg.decode_jpeg_header(data)
    except ValueError, KeyError:  # Stray bytes between headers, or unusual chroma subsampling.
        return None
    try:
        pixels = simplejpeg.decode_jpeg(data, COLOUR_SPACES_BY_MODE[mode])
    except ValueError as error:
        if _is_corrupt(data, str(error)):
            raise
        return None
    if mode == "CMYK":  # JPEG stores the complement of each ink.
        return np.asarray(PIL.Image.fromarray(~pixels, "CMYK").convert("RGB"))
    return pixels[..., 0] if mode == "L" else pixels


def _is_corrupt(data: bytes, warning: str) -> bool:
    """Return whether libjpeg's `warning` about `data` means lost pixels, as opposed to padding."""
    if not (surplus := re.search(r"(\d+) extraneous bytes before marker 0x(..)", warning)):
        return warning.startswith(("Corrupt JPEG data", "Inconsistent progression"))
    stream = io.BytesIO(data)
    header = JpegImageFile(stream)  # Advances the stream past the headers and any thumbnail.
    scans = stream.read().partition(END_OF_IMAGE)[0] + END_OF_IMAGE
    # Cameras pad the end of their single scan. After progressive scans, a surplus is a lost scan.
    is_final_padding = surplus[2] == "d9" and "progressive" not in header.info
    is_padding = is_final_padding or int(surplus[1]) <= MAX_INTERVAL_PADDING
    return not is_padding or re.search(ZEROED_SECTOR, scans) is not None
