"""The protocol that `detect_edges` requires of a model."""

from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray


@runtime_checkable
class EdgeModel(Protocol):
    """A thread-safe edge detector that can run on any crop of an image.

    For a crop that starts at multiples of `alignment`, every pixel at least `reach` from the crop
    boundary must get the same strength as in the full image, up to rounding. Tiling relies on this.

    A model may also define a method `thin(strength)`, which replaces non-maximum suppression, and
    the attributes `working_pixels`, `mask_threshold` and `sharp`, as in `Network`, and `tile_size`,
    the size in pixels of the crops of a large image without their overlap.
    """

    @property
    def reach(self) -> int | None:
        """The radius of the receptive field in pixels, or None if it is unbounded.

        If it is None, `strength` receives the full image, and a Dask image unconverted.
        """

    @property
    def alignment(self) -> int:
        """The size of a cell of the coarsest scale, in pixels."""

    @property
    def threshold(self) -> float:
        """The approximate thinned strength from which a ridge becomes a line in a binary map."""

    def strength(self, picture: NDArray[np.float32]) -> NDArray[np.float32]:
        """Map contiguous RGB `picture` in 0..1 to a new, unthinned (H, W) array in 0..1.

        `picture` has shape (H, W, 3), and may be as small as 1×1.
        """


def is_mask_model(model: EdgeModel) -> bool:
    """Return whether `model` was trained on masks, and so detects structures at full width."""
    return getattr(model, "mask_threshold", None) is not None
