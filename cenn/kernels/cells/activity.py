"""Detection of the active part of the grid, whose cells can still change.

If no cell within one round's propagation radius of a cell changed in the previous round, the next
round reproduces that cell exactly. Such cells are skipped, so the cost of a propagating wave is
proportional to the size of its front.
"""

from cenn.kernels.cells.equations import Offset
from cenn.kernels.runtime.jit import inner_kernel, kernel
from cenn.typing import IntArray

BLOCK_SHAPE: Offset = (1, 8, 8)  # The cells of one block share a change flag.
BAND_HEIGHT = 4  # The maximum height of a box, in blocks.


@kernel(_nrt=False)
def find_active_boxes(
    changed: IntArray,
    halo: Offset,
    periodic: bool,
    shape: Offset,
    max_box_width: int,
    overhead: Offset,
    active: IntArray,
    boxes: IntArray,
) -> tuple[int, int, int]:
    """Fill `boxes` with boxes that cover every block within `halo` blocks of a `changed` block.

    No box is wider than `max_box_width` blocks. `active` is a scratch buffer for one row of flags
    and its two margins.

    Returns:
        The number of boxes, their total number of cells, and that total with each box enlarged by
        `overhead`.
    """
    box_count = cell_count = cost = 0
    plane_count, row_count, column_count = changed.shape
    for plane in range(plane_count):
        for band in range(0, row_count, BAND_HEIGHT):
            _mark_active_blocks(changed, plane, band, halo, periodic, active)
            left = 0
            while left < column_count:
                right, row_mask = left, 0
                while right < min(column_count, left + max_box_width) and active[right]:
                    row_mask |= active[right]
                    right += 1
                if row_mask:
                    top, bottom = 0, BAND_HEIGHT
                    while not row_mask >> top & 1:
                        top += 1
                    while not row_mask >> (bottom - 1) & 1:
                        bottom -= 1
                    start, stop = (plane, band + top, left), (plane + 1, band + bottom, right)
                    size = padded_size = 1
                    for axis in range(3):
                        boxes[box_count, 0, axis] = start[axis] * BLOCK_SHAPE[axis]
                        boxes[box_count, 1, axis] = min(stop[axis] * BLOCK_SHAPE[axis], shape[axis])
                        length = boxes[box_count, 1, axis] - boxes[box_count, 0, axis]
                        size, padded_size = size * length, padded_size * (length + overhead[axis])
                    box_count = box_count + 1
                    cell_count = cell_count + size
                    cost = cost + padded_size
                left = max(right, left + 1)
    return box_count, cell_count, cost


@inner_kernel
def _mark_active_blocks(
    changed: IntArray, plane: int, band: int, halo: Offset, periodic: bool, active: IntArray
) -> None:
    """Set bit r of `active[column]` if block (`band` + r, column) is within `halo` of a change."""
    plane_count, row_count, column_count = changed.shape
    height = min(BAND_HEIGHT, row_count - band)
    padded = active[column_count:]
    interior = padded[halo[2] :]
    for column in range(len(active)):
        active[column] = 0
    for z in range(plane - halo[0], plane + halo[0] + 1):
        for y in range(-halo[1], height + halo[1]):
            if periodic or (0 <= z < plane_count and 0 <= band + y < row_count):
                row_mask = (1 << min(y + halo[1] + 1, height)) - (1 << max(y - halo[1], 0))
                flags = changed[z % plane_count, (band + y) % row_count]
                for column in range(column_count):
                    interior[column] |= flags[column] * row_mask
    if periodic:
        for index in range(halo[2]):
            padded[index] = interior[(index - halo[2]) % column_count]
            interior[column_count + index] = interior[index % column_count]
    for shift in range(2 * halo[2] + 1):
        shifted = padded[shift:]
        for column in range(column_count):
            active[column] |= shifted[column]
