"""Selection and ordering of curves for a pen plotter or a cutter."""

import math
from collections.abc import Sequence

import numpy as np

from cenn.kernels.edges.ordering import build_greedy_tour, shorten_tour
from cenn.typing import FloatArray


def compute_length(curve: FloatArray) -> float:
    """Return the arc length of the polyline `curve`."""
    return float(np.hypot(*(curve[1:] - curve[:-1]).T).sum())


def order_curves(curves: Sequence[FloatArray]) -> list[FloatArray]:
    """Reorder and reverse `curves` to shorten the travel between them, starting at the top left.

    The travel is at most that of the order that always takes the nearest end. A closed curve then
    starts at its point that needs the least travel.
    """
    if not curves:
        return []
    endpoints = np.array([curve[index] for curve in curves for index in (0, -1)], float)
    endpoints -= min(endpoints.min(), 0)
    grid_size = math.isqrt(len(curves))
    cell_size = (endpoints.max() + 1) / grid_size
    cells = (endpoints / cell_size).astype(np.int64) @ (grid_size, 1)
    order = np.argsort(cells, kind="stable")
    cell_starts = np.searchsorted(cells[order], np.arange(grid_size**2 + 1))
    tour = build_greedy_tour(endpoints, cell_size, grid_size, cell_starts, order)
    shorten_tour(endpoints, tour)

    ordered = [curves[entry // 2][:: -1 if entry % 2 else 1].copy() for entry in tour.tolist()]
    for index in np.flatnonzero((endpoints[tour] == endpoints[tour ^ 1]).all(axis=1)):
        loop = ordered[index]
        travel = np.hypot(*(loop - (ordered[index - 1][-1] if index else 0)).T)
        if index + 1 < len(ordered):
            travel += np.hypot(*(loop - ordered[index + 1][0]).T)
        start = travel.argmin()
        ordered[index] = np.concatenate([loop[start:-1], loop[: start + 1]])
    return ordered
