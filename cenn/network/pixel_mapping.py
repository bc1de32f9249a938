"""The conversion between an image model's pixels and its network's cells.

One position of the network holds 2×2 pixels, which quarters its cost. The network computes a
correction that is added to the input, so detail and precision do not depend on its cells.
"""

import math
from dataclasses import dataclass

import numpy as np

from cenn.errors import CennError
from cenn.images.pixels import FLOAT_OVERSHOOT, Bounds, PixelDType, compute_luma, get_white_value
from cenn.typing import Array, FloatArray

BLOCK_SIZE = 2
BLOCK_PIXELS = BLOCK_SIZE**2
CHANNEL_COUNTS = (1, 3)


@dataclass(frozen=True)
class PixelMapping:
    """The value scales of an image model. All values are in the units that the files store.

    The result is `gain * input + offset + correction_scale * correction`, where `correction` is
    the output of the network. Files store these field names.

    Args:
        input_dtype, output_dtype: The names of the dtypes of the training inputs and targets.
        input_range: The input values that the network receives as 0 and 1. It does not clip.
        gain, offset, correction_scale: The coefficients of the result.

    Raises:
        CennError: If a dtype is not numeric, a number is not finite, or `input_range` is empty.
    """

    input_dtype: str
    output_dtype: str
    input_range: Bounds
    gain: float = 1.0
    offset: float = 0.0
    correction_scale: float = 1.0

    def __post_init__(self) -> None:
        low, high = self.input_range
        vars(self)["input_range"] = low, high  # JSON has lists, not tuples.
        numbers = low, high, self.gain, self.offset, self.correction_scale
        kinds = {np.dtype(self.input_dtype).kind, np.dtype(self.output_dtype).kind}
        if not (kinds <= set("uif") and all(map(math.isfinite, numbers)) and low < high):
            raise CennError(
                "A pixel mapping must have integer or float dtypes, finite numbers and an "
                f"increasing input_range, but got {self}."
            )

    def normalize_input(self, image: Array) -> FloatArray:
        """Return the network's input for `image`, (H, W, C) with even H and W."""
        low, high = self.input_range
        return pack_blocks((_to_float(image) - low) / (high - low))

    def compute_baseline(self, image: Array, channel_count: int) -> FloatArray:
        """Return the result for `image`, (H, W, C), with `channel_count` and no correction."""
        values = image.astype(np.result_type(image, self.output_dtype, np.float32), copy=False)
        return convert_channels(values, channel_count) * self.gain + self.offset

    def compute_correction(self, image: Array, target: Array) -> FloatArray:
        """Return the network's output for which `image` gives `target`."""
        error = target - self.compute_baseline(image, target.shape[2])
        return pack_blocks(error / self.correction_scale)

    def apply_correction(self, image: Array, correction: FloatArray, channel_count: int) -> Array:
        """Return the result, of `channel_count`, for `image` and the network's `correction`."""
        correction = unpack_blocks(correction * self.correction_scale)
        result = self.compute_baseline(image, channel_count)
        result += convert_channels(correction, channel_count)
        if np.dtype(self.output_dtype).kind != "f":
            limits = np.iinfo(self.output_dtype)
            np.rint(result, out=result).clip(limits.min, limits.max, out=result)
        return result.astype(self.output_dtype, copy=False)


def find_white_value(dtype: PixelDType, value_range: Bounds) -> int | None:
    """Return the white value of `dtype`, or None for floats whose `value_range` is not 0..1."""
    low, high = value_range
    is_measurement = dtype.kind == "f" and (low < -FLOAT_OVERSHOOT or high > 1 + FLOAT_OVERSHOOT)
    return None if is_measurement else get_white_value(dtype)


def convert_channels(image: Array, channel_count: int) -> Array:
    """Convert `image`, (H, W, 1) or (H, W, 3), to `channel_count` by luma or by repetition."""
    if image.shape[2] > channel_count:
        return compute_luma(_to_float(image))[..., None]
    return np.broadcast_to(image, (*image.shape[:2], channel_count))


def pack_blocks(image: FloatArray) -> FloatArray:
    """Rearrange (2H, 2W, C) to float32 (H, W, 4C), with layers by channel, row and column."""
    height, width, channel_count = image.shape
    shape = height // BLOCK_SIZE, width // BLOCK_SIZE
    blocks = np.empty((*shape, channel_count, BLOCK_SIZE, BLOCK_SIZE), np.float32)
    # These copies have long inner loops, so they are several times faster than a transpose.
    for channel, row, column in np.ndindex(blocks.shape[2:]):
        blocks[..., channel, row, column] = image[row::BLOCK_SIZE, column::BLOCK_SIZE, channel]
    return blocks.reshape(*shape, -1)


def unpack_blocks(cells: FloatArray) -> FloatArray:
    """Invert `pack_blocks` for `cells`."""
    height, width, _ = cells.shape
    blocks = cells.reshape(height, width, -1, BLOCK_SIZE, BLOCK_SIZE)
    image = np.empty((height * BLOCK_SIZE, width * BLOCK_SIZE, blocks.shape[2]), cells.dtype)
    for channel, row, column in np.ndindex(blocks.shape[2:]):
        image[row::BLOCK_SIZE, column::BLOCK_SIZE, channel] = blocks[..., channel, row, column]
    return image


def _to_float(image: Array) -> FloatArray:
    """Convert `image` to the smallest float dtype, from float32, that holds its values."""
    return image.astype(np.promote_types(image.dtype, np.float32), copy=False)
