"""Reading and writing images, and converting between pixels and cell values."""

from cenn.images.cells import to_cells, to_image
from cenn.images.discovery import IMAGE_SUFFIXES, find_images, is_image_file
from cenn.images.formats.page import MAX_PIXELS, Page, UnreadableImage
from cenn.images.intensity_scale import AS_IS, IntensityScale, find_levels
from cenn.images.metadata import Metadata
from cenn.images.pixels import flatten_alpha, to_rgb_image, to_unit_range
from cenn.images.reading import (
    Pictures,
    read_image,
    read_page_sizes,
    read_pages,
    read_picture,
    read_stored,
)
from cenn.images.writing import write_animation, write_image, write_stack

__all__ = [
    "AS_IS",
    "IMAGE_SUFFIXES",
    "MAX_PIXELS",
    "IntensityScale",
    "Metadata",
    "Page",
    "Pictures",
    "UnreadableImage",
    "find_images",
    "find_levels",
    "flatten_alpha",
    "is_image_file",
    "read_image",
    "read_page_sizes",
    "read_pages",
    "read_picture",
    "read_stored",
    "to_cells",
    "to_image",
    "to_rgb_image",
    "to_unit_range",
    "write_animation",
    "write_image",
    "write_stack",
]
