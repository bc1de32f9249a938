"""Morphological thinning (Guo and Hall 1989) of 64 binary images at once.

Each pixel is a 64-bit word, and bit k of every word belongs to image k, so one
Boolean formula thins a map at 64 thresholds.
"""

import numpy as np
from numpy.typing import NDArray

from cenn.kernels.runtime.jit import kernel

# A flat image in which bit k of each word is a pixel of binary image k.
type BitPlanes = NDArray[np.int64]


@kernel
def _classify_bit_counts(a: int, b: int, c: int, d: int) -> tuple[int, int]:
    """Return masks of the bits set in exactly one, and in at least two, of the four words."""
    at_least_two = (a & b) | (c & d) | ((a | b) & (c | d))
    return (a | b | c | d) & ~at_least_two, at_least_two


@kernel
def _compute_removal_mask(words: BitPlanes, pixel: int, column_stride: int, row_stride: int) -> int:
    """Return the mask of the bit planes from which `pixel` is removed in this subiteration.

    The neighbours x1..x8 run anticlockwise from `pixel + column_stride`.
    """
    x1, x2 = words[pixel + column_stride], words[pixel + column_stride - row_stride]
    x3, x4 = words[pixel - row_stride], words[pixel - column_stride - row_stride]
    x5, x6 = words[pixel - column_stride], words[pixel - column_stride + row_stride]
    x7, x8 = words[pixel + row_stride], words[pixel + column_stride + row_stride]

    one_crossing, _ = _classify_bit_counts(
        ~x1 & (x2 | x3), ~x3 & (x4 | x5), ~x5 & (x6 | x7), ~x7 & (x8 | x1)
    )
    _, odd_pairs = _classify_bit_counts(x1 | x2, x3 | x4, x5 | x6, x7 | x8)
    _, even_pairs = _classify_bit_counts(x2 | x3, x4 | x5, x6 | x7, x8 | x1)
    all_odd = (x1 | x2) & (x3 | x4) & (x5 | x6) & (x7 | x8)
    all_even = (x2 | x3) & (x4 | x5) & (x6 | x7) & (x8 | x1)
    two_or_three_pairs = odd_pairs & even_pairs & ~(all_odd & all_even)
    exposed = ~((x2 | x3 | ~x8) & x1)
    return words[pixel] & one_crossing & two_or_three_pairs & exposed


@kernel
def thin_bit_planes(words: BitPlanes, width: int) -> None:
    """Thin the flat, zero-bordered `words` of row length `width` in place, until convergence."""
    # After each change in its neighbourhood, a pixel is tested in both subiterations and then
    # leaves the queue.
    remaining_tests = np.zeros(words.size, np.uint8)
    queue = np.empty(words.size + 1, np.int32)
    changed = np.empty(words.size, np.int32)
    removed = np.empty(words.size, np.int64)
    queue_size = 0
    for pixel in range(words.size):
        if words[pixel]:
            remaining_tests[pixel] = 2
            queue[queue_size] = pixel
            queue_size += 1

    sign = 1
    while queue_size:
        change_count = kept_count = 0
        for index in range(queue_size):
            pixel = queue[index]
            removed_bits = _compute_removal_mask(words, pixel, sign, sign * width)
            changed[change_count], removed[change_count] = pixel, removed_bits
            change_count += removed_bits != 0
            remaining_tests[pixel] -= 1
            queue[kept_count] = pixel
            kept_count += remaining_tests[pixel] != 0

        queue_size = kept_count
        for index in range(change_count):
            pixel, removed_bits = changed[index], removed[index]
            words[pixel] ^= removed_bits
            for row in range(-1, 2):
                for column in range(-1, 2):
                    neighbour = pixel + row * width + column
                    affected = (words[neighbour] & removed_bits) != 0
                    queue[queue_size] = neighbour
                    queue_size += affected & (remaining_tests[neighbour] == 0)
                    remaining_tests[neighbour] = max(remaining_tests[neighbour], 2 * affected)
        sign = -sign
