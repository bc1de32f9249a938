"""Replacement of missing pixels by their nearest valid pixel."""

import numpy as np

from cenn.kernels.runtime.jit import kernel
from cenn.typing import BoolArray, Image


@kernel
def fill_from_nearest(pixels: Image, missing: BoolArray, radius: int) -> None:
    """Overwrite each `missing` pixel of the (H, W, C) `pixels` with the nearest valid one.

    Distance is city-block distance. A pixel farther than `radius` from any valid one is unchanged,
    so `radius` is also the dependency radius.
    """
    height, width, channel_count = pixels.shape
    # The border is out of range of every valid pixel, so it is never a source.
    distances = np.full((height + 2, width + 2), radius + 1, np.int32)
    for row in range(height):
        for column in range(width):
            distances[row + 1, column + 1] *= missing[row, column]
    # Sweep from the top left and then from the bottom right, as in a distance transform.
    for step in (1, -1):
        for row in range(height) if step > 0 else range(height - 1, -1, -1):
            for column in range(width) if step > 0 else range(width - 1, -1, -1):
                if not missing[row, column]:
                    continue
                for source_row, source_column in ((row - step, column), (row, column - step)):
                    distance = distances[source_row + 1, source_column + 1] + 1
                    if distance < distances[row + 1, column + 1]:
                        distances[row + 1, column + 1] = distance
                        for channel in range(channel_count):
                            pixels[row, column, channel] = pixels[
                                source_row, source_column, channel
                            ]
