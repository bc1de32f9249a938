"""Selection of the resolution at which a model processes an image."""

import math
from typing import Literal

from cenn.errors import UsageError, validate_integer
from cenn.images import MAX_PIXELS

type Shape2D = tuple[int, int]
type WorkingSize = int | Literal["full"] | None

# Per axis. A smaller factor gains nothing that would justify resampling.
MIN_DOWNSAMPLING_FACTOR = 1.4
# An image with a higher aspect ratio is treated as several adjacent images.
MAX_ASPECT_RATIO = 2


def validate_working_size(size: object) -> WorkingSize:
    if size is None:
        return None
    if isinstance(size, str) and size == "full":
        return "full"
    try:
        return validate_integer("size", size)
    except UsageError:
        raise UsageError(
            f"size must be 'full' or the longer dimension in pixels, such as 512, but got {size!r}."
        ) from None


def compute_working_shape(shape: Shape2D, size: WorkingSize, working_pixels: int | None) -> Shape2D:
    """Return the shape at which to process `shape`, given `size` and a model's `working_pixels`."""
    pixel_count, factor = math.prod(shape), 1.0
    if isinstance(size, int):
        factor = max(shape) / size
    elif size is None and working_pixels and pixel_count <= MAX_PIXELS:
        factor = math.sqrt(min(pixel_count, MAX_ASPECT_RATIO * min(shape) ** 2) / working_pixels)
        factor = factor if factor >= MIN_DOWNSAMPLING_FACTOR else 1
    rows, columns = (max(round(length / factor), 1) for length in shape)
    if rows * columns > max(pixel_count, MAX_PIXELS):
        raise UsageError(
            f"size={size} would upsample the image to {columns}×{rows}, which exceeds "
            f"{MAX_PIXELS // 10**6} megapixels. Pass a smaller size."
        )
    return rows, columns
