"""Local gradient statistics, from which the blur of an edge follows."""

import numpy as np

from cenn.kernels.runtime.buffers import ceil_divide
from cenn.kernels.runtime.threads import parallel
from cenn.typing import FloatArray


def compute_gradient_moments(rgb_image: FloatArray, block_size: int) -> FloatArray:
    """Return the mean fourth power of the colour gradient in each square block of `rgb_image`."""
    block_counts = [ceil_divide(length, block_size) for length in rgb_image.shape[:2]]
    moments = np.zeros(block_counts, np.float32)
    values = np.ascontiguousarray(rgb_image).reshape(len(rgb_image), -1)
    # Numba would otherwise compile separate versions for writeable and read-only arrays.
    values.flags.writeable = False
    _sum_block_row(len(moments), values, block_size, moments)
    return moments / block_size**2


@parallel
def _sum_block_row(
    block_row: int, worker_index: int, values: FloatArray, block_size: int, sums: FloatArray
) -> None:
    height, width = values.shape[0], values.shape[1] // 3
    for y in range(block_row * block_size, min((block_row + 1) * block_size, height - 1)):
        row, next_row = values[y], values[y + 1]
        for block in range(sums.shape[1]):
            total = np.float32(0)
            for x in range(block * block_size, min((block + 1) * block_size, width - 1)):
                squared_gradient = np.float32(0)
                for channel in range(3):
                    index = np.uint64(3 * x + channel)
                    dy, dx = next_row[index] - row[index], row[index + np.uint64(3)] - row[index]
                    squared_gradient += dy * dy + dx * dx
                total += squared_gradient * squared_gradient
            sums[block_row, block] += total
