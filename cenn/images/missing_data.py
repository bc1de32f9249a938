"""The mask of the pixels of a page that have no data."""

from functools import reduce
from operator import or_

import numpy as np

from cenn.images.formats.page import Page
from cenn.images.pixels import Pixels, is_dask_array, split_alpha
from cenn.images.statistics import MIN_FILL_VALUE


def find_missing_pixels(page: Page[Pixels]) -> Pixels | None:
    """Return the Boolean (H, W) mask of the pixels of the stored `page` that have no data.

    Those are the pixels that the file masks, that are NaN, infinite or `page.nodata`, or that are
    fully transparent in a georeferenced page. The result is None if it is known to be all False.
    """
    colour, alpha = split_alpha(page.pixels)
    bands = colour if colour.ndim == 3 else colour[..., np.newaxis]
    masks = [] if page.missing is None else [page.missing]
    if bands.dtype.kind == "f":
        masks.append(~(abs(bands) < np.float32(MIN_FILL_VALUE)).all(axis=2))
    if page.nodata is not None:
        # In 8 bits, a valid colour such as pure red has the no-data value in some of its bands.
        is_nodata = bands == page.nodata
        masks.append(is_nodata.all(axis=2) if bands.dtype == np.uint8 else is_nodata.any(axis=2))
    if alpha is not None and page.metadata.geotiff_tags:
        masks.append(alpha == 0)
    if not masks:
        return None
    missing = reduce(or_, masks)
    return missing if is_dask_array(missing) or missing.any() else None
