"""One plane of ground truth as integer classes, independent of the program that wrote it.

A class is a grey value, a colour, or transparency. `masks.MaskRule` selects the foreground classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cenn.images.pixels import convert_depth, split_alpha
from cenn.typing import Array, BoolArray, Image, IntArray, Shape

COLOUR_OFFSET = 2**40  # The class of a colour that is not grey is this offset plus 0xRRGGBB.
TRANSPARENT_CLASS = -COLOUR_OFFSET


@dataclass(frozen=True, eq=False)
class Labels:
    """A run-length encoded plane of classes, so that a large data set fits in memory."""

    shape: Shape
    classes: NDArray[np.int64]  # In ascending order.
    class_numbers: NDArray[np.int64]  # `classes`, with palette colours replaced by their indices.
    run_indices: IntArray  # For each run, an index into `classes`.
    run_lengths: IntArray

    @classmethod
    def from_plane(cls, plane: Image, palette_indices: IntArray | None = None) -> Labels:
        """Encode the pixels of `plane`, which have `palette_indices` if its file has a palette."""
        flat = _classify_pixels(plane).ravel()
        starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
        classes, indices = np.unique(flat[starts].astype(np.int64), return_inverse=True)
        class_numbers = classes.copy()
        if palette_indices is not None:
            class_numbers[indices] = np.where(
                classes[indices] >= COLOUR_OFFSET, palette_indices.flat[starts], classes[indices]
            )
        indices, lengths = (
            array.astype(np.min_scalar_type(array.max()))
            for array in (indices, np.diff(starts, append=flat.size))
        )
        return cls(plane.shape[:2], classes, class_numbers, indices, lengths)

    def decode_plane(self, class_values: Array) -> Array:
        """Return the plane, with each class replaced by its element of `class_values`."""
        return np.repeat(class_values[self.run_indices], self.run_lengths).reshape(self.shape)

    def match_classes(self, class_ids: Sequence[int]) -> BoolArray:
        """Return, for each class, whether its value or its palette index is in `class_ids`."""
        return (np.equal.outer([self.classes, self.class_numbers], class_ids)).any(axis=(0, 2))

    def is_two_tone(self) -> bool:
        """Return whether 90% of the pixels lie in the outer quarters of the brightness range."""
        brightness = compute_brightness(self.classes)
        offsets = np.abs(brightness - (brightness.min() + brightness.max()) / 2)
        is_extreme = offsets >= np.ptp(brightness) / 4
        return bool(np.average(is_extreme[self.run_indices], weights=self.run_lengths) >= 0.9)


def format_class(class_id: int) -> str:
    """Format `class_id` in the syntax of the --marks option."""
    if class_id == TRANSPARENT_CLASS:
        return "clear"
    return f"#{class_id - COLOUR_OFFSET:06x}" if class_id >= COLOUR_OFFSET else str(class_id)


def parse_class(name: str) -> int:
    """Return the class that `format_class` formats as `name`."""
    if not name.startswith("#"):
        return TRANSPARENT_CLASS if name == "clear" else int(name)
    red, green, blue = bytes.fromhex(name[1:])
    return red if red == green == blue else COLOUR_OFFSET + int(name[1:], 16)


def compute_brightness(classes: Array, transparent_value: int = TRANSPARENT_CLASS) -> Array:
    """Return the mean of red, green and blue for each of `classes`, or `transparent_value`."""
    column = np.where(classes == TRANSPARENT_CLASS, transparent_value, classes)[:, None]
    return np.where(column >= COLOUR_OFFSET, column >> np.array([16, 8, 0]) & 255, column).mean(1)


def _classify_pixels(pixels: Image) -> Array:
    plane, alpha = split_alpha(pixels)
    if alpha is not None:
        is_opaque = alpha > alpha.max() / 2
        return np.where(is_opaque, _classify_pixels(plane).astype(np.int64), TRANSPARENT_CLASS)
    if plane.ndim == 3 and (plane[..., 1:] == plane[..., :1]).all():
        plane = plane[..., 0]
    if plane.ndim == 3:
        rgb = convert_depth(plane, np.uint8)
        red, green, blue = (rgb[..., channel].astype(np.int64) for channel in range(3))
        is_grey = (red == green) & (green == blue)
        return np.where(is_grey, red, COLOUR_OFFSET + (red << 16 | green << 8 | blue))
    if plane.dtype.kind == "f" and (plane != np.rint(plane)).any():
        return np.rint(plane * (255 / float(np.abs(plane).max())))
    return plane
