"""Watersheds on the 4-connected grid. Each basin is connected, and has a label from 1."""

import numpy as np
from numpy.typing import NDArray

from cenn.kernels.runtime.jit import kernel
from cenn.kernels.runtime.threads import parallel

type Labels = NDArray[np.int32]

# In grey levels. Where the image is flat, the relief then follows the strength alone.
_MIN_GRADIENT = 4
_LEVELS_PER_GREY = 16  # The highest relief, 16 * (2 * 255 + _MIN_GRADIENT), fits in uint16.


@kernel
def label_basins(relief: NDArray[np.float32]) -> tuple[Labels, NDArray[np.int32]]:
    """Give each pixel the label of the minimum that steepest descent on `relief` reaches from it.

    Of equal values, the first in row-major order is the lower. Return the labels, and the flat
    index of each label's minimum.
    """
    height, width = relief.shape
    successors = np.empty(height * width, np.int32)
    for y in range(height):
        top, bottom = max(y - 1, 0), min(y + 1, height - 1)
        for x in range(width):
            left, right = max(x - 1, 0), min(x + 1, width - 1)
            row, column = (top, x) if y > 0 else (y, left)  # The first neighbour wins ties.
            lowest, successor = relief[row, column], row * width + column
            for row, column in (y, left), (y, x), (y, right), (bottom, x):
                if relief[row, column] < lowest:
                    lowest, successor = relief[row, column], row * width + column
            successors[y * width + x] = successor

    labels = np.zeros(height * width, np.int32)
    minima = np.empty(height * width, np.int32)
    basin_count = 0
    for start in range(labels.size):
        end = start
        while labels[end] == 0 and successors[end] != end:
            end = successors[end]
        if labels[end] == 0:
            minima[basin_count] = end
            basin_count += 1
            labels[end] = basin_count
        pixel = start
        while pixel != end:
            labels[pixel] = labels[end]
            pixel = successors[pixel]
    return labels.reshape(height, width), minima[:basin_count].copy()


@parallel
def compute_relief_row(
    y: int,
    worker_index: int,
    pixels: NDArray[np.uint8],
    strength: NDArray[np.float32],
    basins: Labels,
    radii: NDArray[np.int64],
    relief: NDArray[np.uint16],
) -> None:
    """Set row `y` of `relief`, where `basins` is 0, to `strength` times the gradient of `pixels`.

    The gradient sums central differences at each of `radii`. The large ones find a blurred edge
    under noise, and the small ones locate a sharp edge exactly.
    """
    height, width, channel_count = pixels.shape
    for x in range(width):
        if basins[y, x] != 0:
            continue
        total = np.int64(0)
        for radius in radii:
            top, bottom = max(y - radius, 0), min(y + radius, height - 1)
            left, right = max(x - radius, 0), min(x + radius, width - 1)
            for channel in range(channel_count):
                total += abs(
                    np.int64(pixels[bottom, x, channel]) - np.int64(pixels[top, x, channel])
                )
                total += abs(
                    np.int64(pixels[y, right, channel]) - np.int64(pixels[y, left, channel])
                )
        gradient = total / (radii.size * channel_count) + _MIN_GRADIENT
        relief[y, x] = strength[y, x] * gradient * _LEVELS_PER_GREY


@kernel
def flood_unlabelled(relief: NDArray[np.uint16], basins: Labels) -> None:
    """Grow `basins` in place over its zeros, always from the lowest pixel of `relief`.

    The priority queue is one linked list for each value of `relief`, so the time is linear.
    """
    height, width = relief.shape
    levels, labels = relief.ravel(), basins.ravel()
    links = np.empty(levels.size, np.int32)
    heads, tails = np.full(2**16, -1, np.int32), np.empty(2**16, np.int32)

    def enqueue_pixel(pixel: int, level: int) -> None:
        links[pixel] = -1
        if heads[level] < 0:
            heads[level] = pixel
        else:
            links[tails[level]] = pixel
        tails[level] = pixel

    for y in range(height):
        top, bottom = max(y - 1, 0), min(y + 1, height - 1)
        for x in range(width):
            left, right = max(x - 1, 0), min(x + 1, width - 1)
            lowest = min(basins[top, x], basins[y, left], basins[y, right], basins[bottom, x])
            if basins[y, x] != 0 and lowest == 0:
                enqueue_pixel(y * width + x, relief[y, x])
    for level in range(heads.size):
        while heads[level] >= 0:
            pixel = heads[level]
            heads[level] = links[pixel]
            y, x = divmod(pixel, width)
            for row, column in (y - 1, x), (y, x - 1), (y, x + 1), (y + 1, x):
                neighbour = row * width + column
                if 0 <= row < height and 0 <= column < width and labels[neighbour] == 0:
                    labels[neighbour] = labels[pixel]
                    enqueue_pixel(neighbour, max(levels[neighbour], level))
