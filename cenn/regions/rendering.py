"""Views of a label image: a preview, a table of measurements, and outlines."""

import numpy as np
from numpy.typing import NDArray

from cenn.images.metadata import Resolution
from cenn.images.pixels import get_white_value
from cenn.regions.hierarchy import LabelImage
from cenn.typing import BoolArray, FloatArray, Image

BOUNDARY_COLOUR = (255, 255, 0)
PIXELS_PER_LINE_WIDTH = 800  # The lines of a large preview stay visible when it fits a screen.


def find_boundaries(labels: LabelImage) -> BoolArray:
    """Return the one-pixel lines where `labels` differs from the pixel above or to the left."""
    is_boundary = np.zeros(labels.shape, bool)
    is_boundary[1:] = labels[1:] != labels[:-1]
    is_boundary[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    return is_boundary


def draw_preview(pixels: NDArray[np.uint8], labels: LabelImage) -> NDArray[np.uint8]:
    """Return the (H, W, 1 or 3) `pixels` as RGB, with the boundaries of `labels` drawn on them."""
    from scipy.ndimage import maximum_filter

    preview = np.broadcast_to(pixels, (*labels.shape, 3)).copy()
    line_width = 1 + max(labels.shape) // PIXELS_PER_LINE_WIDTH
    preview[maximum_filter(find_boundaries(labels), line_width)] = BOUNDARY_COLOUR
    return preview


def render_csv(image: Image, labels: LabelImage, resolution: Resolution | None) -> str:
    """Return a CSV table of the area, centre and mean colour in `image` of each of `labels`.

    Colours run from 0 for black to 255 for white at any depth. With `resolution`, in pixels per
    millimetre, the table also has the areas in square millimetres.
    """
    from skimage.measure import regionprops

    pixels, scale = np.atleast_3d(image), 255 / get_white_value(image.dtype)
    channels = ("grey",) if pixels.shape[2] == 1 else ("red", "green", "blue")
    header = ["label", "area", "centre_row", "centre_column"]
    rows = [header + [f"mean_{channel}" for channel in channels] + ["area_mm2"] * bool(resolution)]
    for region in regionprops(labels, pixels, cache=False):
        values = *region.centroid, *np.atleast_1d(scale * region.intensity_mean)
        rows.append([str(region.label), str(region.num_pixels), *(f"{x:.2f}" for x in values)])
        if resolution:
            rows[-1].append(f"{region.num_pixels / resolution[0] / resolution[1]:.6g}")
    return "".join(",".join(row) + "\n" for row in rows)


def trace_outlines(labels: LabelImage) -> list[FloatArray]:
    """Return the closed (row, column) outline of each region of `labels`, and of each hole."""
    from skimage.measure import find_contours, regionprops

    return [
        contour + np.subtract(region.bbox[:2], 1)
        for region in regionprops(labels, cache=False)
        for contour in find_contours(np.pad(region.image, 1), 0.5)
    ]
