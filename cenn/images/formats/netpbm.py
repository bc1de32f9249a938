"""Reading PBM, PGM, PPM and PFM. Pillow reduces their colour to 8 bits, and scales it slowly."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from netpbmfile import NetpbmFile

from cenn.errors import CennError
from cenn.images.formats.page import Page, PageEntry, rescale_to_dtype


@contextmanager
def open_entries(path: Path) -> Iterator[list[PageEntry]]:
    """List the single image in `path`."""
    with NetpbmFile(path) as file:
        if file.frames > 1:
            raise CennError("Concatenated Netpbm images are unsupported. Split them with pamsplit.")
        yield [PageEntry(file.height * file.width, partial(_read_page, file))]


def _read_page(file: NetpbmFile) -> Page:
    samples = file.asarray().reshape(file.shape)
    samples = samples.astype(samples.dtype.newbyteorder("="), copy=False)
    if samples.dtype == bool:  # In PBM, 1 is black.
        return Page(~samples * np.uint8(255))
    if samples.dtype.kind == "f":  # PFM stores the bottom row first.
        return Page(samples[::-1])
    if file.maxval in (255, 65535):
        return Page(samples)
    return Page(rescale_to_dtype(samples, file.maxval, np.uint16), bit_depth=16)
