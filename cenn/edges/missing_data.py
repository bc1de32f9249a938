"""Handling of pixels without data, whose boundary must not be detected as an edge.

The model sees each missing pixel as its nearest valid one, so valid edges continue up to the
boundary. Whatever it detects among the missing pixels is then cleared.
"""

import math
from functools import partial

import numpy as np

from cenn.edges.working_size import Shape2D
from cenn.errors import UsageError
from cenn.images.pixels import Pixels, is_dask_array
from cenn.kernels.edges.inpainting import fill_from_nearest
from cenn.typing import BoolArray, Image

# In working pixels. A step this far inside a missing region has no visible effect outside it.
FILL_RADIUS = 128


def validate_missing(missing: object, image: Pixels) -> Pixels | None:
    """Return `missing` as a Boolean mask of the pixels of `image`, or None if it is None."""
    if missing is None:
        return None
    mask = missing if is_dask_array(missing) and is_dask_array(image) else np.asarray(missing)
    if mask.dtype != np.bool or mask.shape != image.shape[:2]:
        raise UsageError(
            f"missing must be a Boolean array of shape {image.shape[:2]}, "
            f"but got dtype {mask.dtype} and shape {mask.shape}."
        )
    return mask


def fill_missing(image: Pixels, missing: Pixels, working_shape: Shape2D) -> Pixels:
    """Return `image` with its `missing` pixels filled, for detection at `working_shape`."""
    radius = math.ceil(FILL_RADIUS * max(image.shape[:2]) / max(working_shape))
    if not is_dask_array(image):
        return _fill_block(image, np.asarray(missing), radius)
    import dask.array as da

    blocks = image.rechunk({2: -1}) if image.ndim == 3 else image
    mask = da.asarray(missing).rechunk(blocks.chunks[:2])
    return da.map_overlap(
        partial(_fill_block, radius=radius),
        blocks,
        mask if image.ndim == 2 else mask[..., np.newaxis],
        depth={axis: min(radius, image.shape[axis]) for axis in (0, 1)},
        boundary="none",
        meta=blocks._meta,
    )


def resize_mask(missing: BoolArray, shape: Shape2D) -> BoolArray:
    """Return the value of `missing` at the centre of each pixel of a grid of `shape`."""
    rows, columns = (
        (2 * np.arange(size) + 1) * full_size // (2 * size)
        for size, full_size in zip(shape, missing.shape, strict=True)
    )
    return missing[rows][:, columns]


def _fill_block(image: Image, missing: BoolArray, radius: int) -> Image:
    if not missing.any():
        return image
    filled = image.copy()
    # As bytes, pixels of every dtype share one compiled kernel.
    pixel_bytes = np.atleast_3d(filled).view(np.uint8)
    fill_from_nearest(pixel_bytes, np.ascontiguousarray(missing).reshape(image.shape[:2]), radius)
    return filled
