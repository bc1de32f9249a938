"""Path orders that shorten the travel of a raised pen, which starts at the origin.

Rows 2i and 2i + 1 of `endpoints` are the two ends of path i. A tour lists the endpoint at which
each path is entered, so the pen leaves it at `entry ^ 1`.
"""

import math

import numpy as np

from cenn.kernels.runtime.jit import inner_kernel, kernel
from cenn.typing import FloatArray, IntArray

# These bound the time per path of `shorten_tour`.
_MAX_REVERSED_PATH_COUNT, _MAX_PASS_COUNT = 128, 8


@inner_kernel
def _compute_distance(points: FloatArray, first: int, second: int) -> float:
    return math.sqrt(
        (points[first, 0] - points[second, 0]) ** 2 + (points[first, 1] - points[second, 1]) ** 2
    )


@kernel
def build_greedy_tour(
    endpoints: FloatArray, cell_size: float, grid_size: int, cell_starts: IntArray, order: IntArray
) -> IntArray:
    """Return the tour that always continues at the nearest endpoint of a path not yet drawn.

    `order[cell_starts[i] : cell_starts[i + 1]]` are the endpoints in cell i of a row-major grid of
    `grid_size` × `grid_size` cells. The search visits rings of cells around the pen.
    """
    tour, is_drawn = np.empty(len(endpoints) // 2, np.int64), np.zeros(len(endpoints) // 2, np.bool)
    y = x = 0.0
    for position in range(len(tour)):
        pen_row, pen_column = int(y / cell_size), int(x / cell_size)
        min_distance, radius = math.inf, 0
        while min_distance > (radius - 1) * cell_size:
            for row in range(max(pen_row - radius, 0), min(pen_row + radius + 1, grid_size)):
                step = 1 if abs(row - pen_row) == radius else 2 * radius
                for column in range(pen_column - radius, pen_column + radius + 1, step):
                    if not 0 <= column < grid_size:
                        continue
                    cell = row * grid_size + column
                    for index in range(cell_starts[cell], cell_starts[cell + 1]):
                        end = order[index]
                        if not is_drawn[end // 2]:
                            distance = math.hypot(endpoints[end, 0] - y, endpoints[end, 1] - x)
                            if distance < min_distance:
                                min_distance, tour[position] = distance, end
            radius += 1
        is_drawn[tour[position] // 2] = True
        y, x = endpoints[tour[position] ^ 1, 0], endpoints[tour[position] ^ 1, 1]
    return tour


@kernel
def shorten_tour(endpoints: FloatArray, tour: IntArray) -> None:
    """Reverse each run of paths in `tour` whose reversal shortens it (2-opt), after the first."""
    for _ in range(_MAX_PASS_COUNT):
        is_shorter = False
        for first in range(1, len(tour)):
            before = tour[first - 1] ^ 1
            for last in range(first, min(first + _MAX_REVERSED_PATH_COUNT, len(tour))):
                start, end = tour[first], tour[last] ^ 1
                gain = _compute_distance(endpoints, before, start)
                gain -= _compute_distance(endpoints, before, end)
                if last + 1 < len(tour):
                    gain += _compute_distance(endpoints, end, tour[last + 1])
                    gain -= _compute_distance(endpoints, start, tour[last + 1])
                if gain > 1e-9:
                    for offset in range((last - first) // 2 + 1):
                        low, high = first + offset, last - offset
                        tour[low], tour[high] = tour[high] ^ 1, tour[low] ^ 1
                    is_shorter = True
        if not is_shorter:
            break
