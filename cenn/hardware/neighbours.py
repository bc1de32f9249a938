"""The neighbours of every cell, as array views."""

import numpy as np

from cenn.templates.template import pad_cells
from cenn.typing import Array, Shape


def view_neighbours(cells: Array, shape: Shape, boundary: float | str) -> Array:
    """Return each neighbour of all `cells`, with the axes of the neighbourhood `shape` first."""
    padded = pad_cells(cells, [length // 2 for length in shape], boundary)
    return np.lib.stride_tricks.sliding_window_view(padded, cells.shape)
