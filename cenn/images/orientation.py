"""EXIF orientation, and its effect on the resolution and the georeferencing of a page."""

from itertools import batched

import numpy as np

from cenn.images.metadata import Metadata, TiffTag
from cenn.typing import FloatArray, Shape

PIXEL_SCALE_TAG = 33550
TIE_POINTS_TAG = 33922
TRANSFORMATION_TAG = 34264
GEO_KEY_TAGS = (34735, 34736, 34737)  # The directory of keys, their numbers and their text.
RPC_TAG = 50844
GEOTIFF_TAGS = (PIXEL_SCALE_TAG, TIE_POINTS_TAG, TRANSFORMATION_TAG, *GEO_KEY_TAGS, RPC_TAG)
PIXEL_IS_POINT_KEY = (1025, 0, 1, 2)  # Raster coordinates then refer to the centres of pixels.
DOUBLE = 12


def decode_orientation(orientation: int) -> tuple[bool, bool, bool]:
    """Return whether the EXIF `orientation` transposes, then flips x, then flips y."""
    return orientation in (5, 6, 7, 8), orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)


def orient_metadata(metadata: Metadata, orientation: int, stored_shape: Shape) -> Metadata:
    """Return the `metadata` of a page of `stored_shape` after `orientation` is applied to it."""
    resolution, tags = metadata.resolution, metadata.geotiff_tags
    steps = decode_orientation(orientation)
    if resolution and steps[0]:
        resolution = resolution[::-1]
    if tags and any(steps):
        tags = _orient_geotiff_tags(tags, orientation, stored_shape)
    return Metadata(resolution, tags)


def _orient_geotiff_tags(
    tags: tuple[TiffTag, ...], orientation: int, stored_shape: Shape
) -> tuple[TiffTag, ...]:
    """Convert `tags`, which refer to the stored raster, to the upright raster."""
    values = {tag.code: tag.value for tag in tags}
    is_point = PIXEL_IS_POINT_KEY in batched(values.get(GEO_KEY_TAGS[0], ()), 4, strict=False)
    to_upright = _make_raster_transform(orientation, *(n - is_point for n in stored_shape[:2]))
    tie_points = np.reshape(values.get(TIE_POINTS_TAG, ()), (-1, 6))
    if TRANSFORMATION_TAG in values:
        to_model = np.reshape(values[TRANSFORMATION_TAG], (4, 4))
        code, result = TRANSFORMATION_TAG, to_model @ np.linalg.inv(to_upright)
    elif PIXEL_SCALE_TAG in values and len(tie_points):
        to_model = np.diag([*values[PIXEL_SCALE_TAG], 1.0]) * [1, -1, 1, 1]
        to_model[:3, 3] = tie_points[0, 3:] - to_model[:3, :3] @ tie_points[0, :3]
        code, result = TRANSFORMATION_TAG, to_model @ np.linalg.inv(to_upright)
    else:  # Ground control points.
        tie_points[:, :3] = tie_points[:, :3] @ to_upright[:3, :3].T + to_upright[:3, 3]
        code, result = TIE_POINTS_TAG, tie_points
    position_tags = [TiffTag(code, DOUBLE, result.size, tuple(result.ravel().tolist()))]
    key_tags = [tag for tag in tags if tag.code in GEO_KEY_TAGS]  # An RPC model cannot be rotated.
    return tuple(position_tags + key_tags if result.size else key_tags)


def _make_raster_transform(orientation: int, height: int, width: int) -> FloatArray:
    """Return the matrix that maps stored raster coordinates (x, y, z, 1) to upright ones."""
    matrix = np.eye(4)
    is_transposed, is_x_flipped, is_y_flipped = decode_orientation(orientation)
    if is_transposed:
        matrix, height, width = matrix[[1, 0, 2, 3]], width, height
    if is_x_flipped:
        matrix[0] = width * matrix[3] - matrix[0]
    if is_y_flipped:
        matrix[1] = height * matrix[3] - matrix[1]
    return matrix
