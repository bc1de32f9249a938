"""Temporal denoising, which keeps static regions of a video constant so outputs do not flicker.

Thresholding converts sensor noise into flicker, even after smoothing. Each block of the frame
therefore keeps its exact pixel values until it changes by more than the noise level.
"""

import numpy as np

from cenn.images.pixels import get_white_value
from cenn.kernels.edges.downsampling import downsample_image
from cenn.typing import BoolArray, FloatArray, Image

BLOCK_SIZE = 16  # In pixels, at most.
PATCHES_PER_BLOCK = 4  # Along each axis. Averaging over patches suppresses noise.
# A block has moved if its change exceeds this multiple of the lower quartile of all changes,
# within these bounds. They are fractions of white.
NOISE_FACTOR, MIN_THRESHOLD, MAX_THRESHOLD = 3, 5 / 255, 12 / 255
# A block stays active for this many frames after motion, to avoid stutter and ghosting.
ACTIVE_FRAME_COUNT = 6


class TemporalDenoiser:
    """Denoises the opaque frames of one video, in order, starting with `first_frame`."""

    def __init__(self, first_frame: Image) -> None:
        self._output = first_frame
        self._frames_remaining = np.zeros(-(-np.array(first_frame.shape[:2]) // BLOCK_SIZE), int)
        # The reference holds each block as of its last motion. Slow motion accumulates against it,
        # as it would not against the previous frame.
        self._reference = self._compute_patch_means(first_frame)

    def __call__(self, frame: Image) -> Image:
        """Return `frame` with its static blocks replaced by those of the previous result."""
        means = self._compute_patch_means(frame)
        changes = np.sqrt(np.square(means - self._reference).mean(axis=2))
        noise = np.quantile(changes, 0.25)
        threshold = np.clip(NOISE_FACTOR * noise, MIN_THRESHOLD, MAX_THRESHOLD)
        has_motion = _dilate_mask(changes > threshold)
        self._reference[has_motion] = means[has_motion]
        self._frames_remaining = np.where(
            has_motion, ACTIVE_FRAME_COUNT, self._frames_remaining - 1
        )
        self._output = _merge_blocks(frame, self._output, self._frames_remaining > 0)
        return self._output

    def _compute_patch_means(self, frame: Image) -> FloatArray:
        """Return the RGB means of the patches of `frame`, with shape (rows, columns, values)."""
        (rows, columns), count = self._frames_remaining.shape, PATCHES_PER_BLOCK
        bounds = (0, get_white_value(frame.dtype))
        means = downsample_image(np.atleast_3d(frame), bounds, (rows * count, columns * count))
        return means.reshape(rows, count, columns, -1).swapaxes(1, 2).reshape(rows, columns, -1)


def _dilate_mask(mask: BoolArray) -> BoolArray:
    """Dilate `mask` by a 3×3 window, without SciPy's import time."""
    padded = np.pad(mask, 1)
    vertical = padded[:-2] | padded[1:-1] | padded[2:]
    return vertical[:, :-2] | vertical[:, 1:-1] | vertical[:, 2:]


def _merge_blocks(frame: Image, previous: Image, is_active: BoolArray) -> Image:
    """Return a new image with the active blocks of `frame` and the other blocks of `previous`."""
    tops, lefts = (
        np.arange(count + 1) * length // count
        for count, length in zip(is_active.shape, frame.shape[:2], strict=True)
    )
    merged = previous.copy()
    # Each horizontal run of blocks starts and ends at a transition in the mask.
    rows, transitions = np.nonzero(np.diff(is_active, axis=1, prepend=False, append=False))
    for row, (left, right) in zip(rows[::2], lefts[transitions].reshape(-1, 2), strict=True):
        window = np.s_[tops[row] : tops[row + 1], left:right]
        merged[window] = frame[window]
    return merged
