"""Operations on one-pixel-wide lines: pruning, gap closing and path tracing.

An image is flat, with a zero border, as for `thin_bit_planes`. A direction is 0 to 7, in steps of
45° clockwise from the positive column axis. Each function bases its decisions on the lines as they
were on entry, so results are local and independent of the pixel order.
"""

import math

import numpy as np

from cenn.kernels.edges.thinning import BitPlanes
from cenn.kernels.runtime.jit import inner_kernel, kernel
from cenn.typing import FloatArray, IntArray

# Number of pixels from which the direction of a line is estimated.
DIRECTION_WINDOW = np.int64(5)
# Sentinel strength of the padding pixels.
BORDER_STRENGTH = -1.0

_ROW_OFFSETS = np.array([0, 1, 1, 1, 0, -1, -1, -1])
_COLUMN_OFFSETS = np.array([1, 1, 0, -1, -1, -1, 0, 1])
_BIT_COUNT = np.array([links.bit_count() for links in range(256)])
_HIGHEST_BIT = np.array([links.bit_length() - 1 for links in range(256)])
_NONE = -1
_VISITED = 2


@inner_kernel
def _get_offset(direction: int, width: int) -> int:
    return _ROW_OFFSETS[direction & 7] * width + _COLUMN_OFFSETS[direction & 7]


@inner_kernel
def _get_links(lines: BitPlanes, width: int, pixel: int) -> int:
    """Return the bit mask of the directions in which `pixel` is linked to a line pixel.

    A diagonal link is omitted if two axial links connect the same pixels.
    """
    neighbour_mask = 0
    for direction in range(8):
        neighbour_mask |= (lines[pixel + _get_offset(direction, width)] != 0) << direction
    axial_mask = neighbour_mask & 0b01010101
    return neighbour_mask & ~(axial_mask << 1 | axial_mask >> 1 | axial_mask << 7)


@inner_kernel
def _get_endpoint_link(lines: BitPlanes, width: int, pixel: int) -> int:
    """Return the direction of the only link of `pixel`, or `_NONE` if it is not an endpoint."""
    links = _get_links(lines, width, pixel)
    return _HIGHEST_BIT[links] if _BIT_COUNT[links] == 1 else _NONE


@inner_kernel
def _follow_line(
    lines: BitPlanes, width: int, pixel: int, direction: int, max_steps: int
) -> tuple[int, ...]:
    """Follow the line from `pixel` to an endpoint or junction, for at most `max_steps` steps.

    Return the row offset, the column offset and the number of steps.
    """
    dy = dx = step_count = 0
    while True:
        dy = dy + _ROW_OFFSETS[direction]
        dx = dx + _COLUMN_OFFSETS[direction]
        step_count = step_count + 1
        forward_links = _get_links(lines, width, pixel + dy * width + dx) & ~(1 << (direction ^ 4))
        if step_count == max_steps or _BIT_COUNT[forward_links] != 1:
            return dy, dx, step_count
        direction = _HIGHEST_BIT[forward_links]


@kernel
def remove_false_ridges(
    ridges: FloatArray, width: int, strength: FloatArray, min_slope_ratio: float
) -> None:
    """Remove the false `ridges` that suppression leaves where it misestimates the orientation.

    A false ridge lies on a slope: `strength` rises by a factor of more than `min_slope_ratio` per
    pixel in at least three directions.
    """
    for pixel in range(ridges.size):
        slope_count = 0
        for direction in range(8 if ridges[pixel] else 0):
            offset, centre = _get_offset(direction, width), strength[pixel]
            uphill = strength[pixel + offset]
            is_slope = (
                uphill > min_slope_ratio * centre > min_slope_ratio**2 * strength[pixel - offset]
            )
            slope_count += is_slope and strength[pixel + 2 * offset] > uphill
        if slope_count > 2:
            ridges[pixel] = 0


@kernel
def apply_hysteresis(
    ridges: FloatArray, width: int, high_threshold: float, low_threshold: float, max_steps: int
) -> BitPlanes:
    """Select the `ridges` that reach `high_threshold`, and the weaker ones connected to them.

    A connecting path has at most `max_steps` steps, all on pixels that reach `low_threshold`.
    """
    lines, queue = np.zeros(ridges.size, np.int64), np.empty(ridges.size, np.int64)
    size = processed_count = 0
    for pixel in range(ridges.size):
        if ridges[pixel] >= high_threshold:
            queue[size], lines[pixel], size = pixel, 1, size + 1
    for _ in range(max_steps):
        frontier, processed_count = range(processed_count, size), size
        for index in frontier:
            for direction in range(8):
                neighbour = queue[index] + _get_offset(direction, width)
                if ridges[neighbour] >= low_threshold and not lines[neighbour]:
                    queue[size], lines[neighbour], size = neighbour, 1, size + 1
    return lines


@kernel
def prune_spurs(lines: BitPlanes, width: int, max_length: int) -> None:
    """Remove from `lines` the branches of up to `max_length` pixels that have a free endpoint."""
    for end in range(lines.size):
        link = _get_endpoint_link(lines, width, end) if lines[end] else _NONE
        if link != _NONE:
            dy, dx, length = _follow_line(lines, width, end, link, max_length)
            if _BIT_COUNT[_get_links(lines, width, end + dy * width + dx)] > 2:
                lines[end] = _VISITED
                for step_count in range(1, length):
                    dy, dx, _ = _follow_line(lines, width, end, link, step_count)
                    lines[end + dy * width + dx] = _VISITED
    for pixel in range(lines.size):
        lines[pixel] &= 1


@kernel
def bridge_gaps(
    lines: BitPlanes,
    width: int,
    strength: FloatArray,
    min_strength: float,
    max_length: int,
    bridges: FloatArray,
) -> None:
    """Extend each endpoint of `lines` along the ridge of `strength`, up to `max_length` pixels.

    A path that reaches a line or the border is written to `bridges`, with its strength capped at
    that of the endpoint.
    """
    path = np.empty(max_length + 1, np.int64)
    for end in range(lines.size):
        link = _get_endpoint_link(lines, width, end) if lines[end] else _NONE
        if link == _NONE:
            continue
        back_dy, back_dx, step_count = _follow_line(lines, width, end, link, DIRECTION_WINDOW)
        dy, dx = -back_dy / step_count, -back_dx / step_count
        path[0] = end
        for length in range(max_length + 1):
            current, heading = path[length], round(math.atan2(dy, dx) * (4 / math.pi))
            best_direction, is_connected = heading, False
            for direction in range(heading - 2, heading + 3):
                neighbour = current + _get_offset(direction, width)
                is_connected |= length > 0 and lines[neighbour] != 0
                if abs(direction - heading) < 2:
                    is_connected |= strength[neighbour] == BORDER_STRENGTH
                    # Cap the strength at the endpoint's, since following the gradient would bend
                    # the path into the line ahead.
                    if (
                        min(strength[neighbour], strength[end])
                        > strength[current + _get_offset(best_direction, width)]
                    ):
                        best_direction = direction
            if is_connected:
                for index in range(1, length + 1):
                    bridge_strength = max(min(strength[path[index]], strength[end]), min_strength)
                    bridges[path[index]] = max(bridges[path[index]], bridge_strength)
            # The first step is exempt from `min_strength`, since a ridge often dips just before a
            # junction.
            is_too_weak = (
                length > 0 and strength[current + _get_offset(best_direction, width)] < min_strength
            )
            if is_connected or is_too_weak or length == max_length:
                break
            path[length + 1] = current + _get_offset(best_direction, width)
            dy += (_ROW_OFFSETS[best_direction & 7] - dy) / DIRECTION_WINDOW
            dx += (_COLUMN_OFFSETS[best_direction & 7] - dx) / DIRECTION_WINDOW


@kernel
def fill_small_holes(lines: BitPlanes, width: int, max_area: int) -> None:
    """Fill holes of up to `max_area` pixels in `lines`, which thinning would turn into loops."""
    hole = np.empty(max_area + 4, np.int64)
    for seed in range(width, lines.size - width):
        if not lines[seed - 1] or lines[seed] or not lines[seed - width]:
            continue
        hole[0], size, processed_count = seed, 1, 0
        while processed_count < size <= max_area and hole[processed_count] < lines.size - width:
            for direction in range(0, 8, 2):
                neighbour = hole[processed_count] + _get_offset(direction, width)
                is_new = not lines[neighbour]
                for index in range(size):
                    is_new &= hole[index] != neighbour
                hole[size] = neighbour
                size += is_new
            processed_count += 1
        if processed_count == size:
            for index in range(size):
                lines[hole[index]] = 1


@kernel
def remove_small_components(lines: BitPlanes, width: int, min_size: int) -> None:
    """Remove the connected components of fewer than `min_size` pixels, except closed loops."""
    component = np.empty(lines.size, np.int64)
    for seed in range(lines.size):
        if lines[seed] != 1:
            continue
        component[0], lines[seed] = seed, _VISITED
        size, processed_count, is_loop = 1, 0, True
        while processed_count < size:
            neighbour_count = 0
            for direction in range(8):
                neighbour = component[processed_count] + _get_offset(direction, width)
                neighbour_count += lines[neighbour] != 0
                if lines[neighbour] == 1:
                    component[size], lines[neighbour] = neighbour, _VISITED
                    size += 1
            processed_count, is_loop = processed_count + 1, is_loop and neighbour_count > 1
        if size < min_size and not (is_loop and size > 4):
            for index in range(size):
                lines[component[index]] = 0
    for pixel in range(lines.size):
        lines[pixel] //= _VISITED


@inner_kernel
def _find_straightest_branch(lines: BitPlanes, width: int, junction: int, branch: int) -> int:
    """Return the branch of `junction` that best continues `branch`, if any turns by under 90°."""
    dy, dx, _ = _follow_line(lines, width, junction, branch, DIRECTION_WINDOW)
    best_branch = _NONE
    min_projection = 0.0
    other_links = _get_links(lines, width, junction) & ~(1 << branch)
    while other_links:
        other = _HIGHEST_BIT[other_links]
        other_links ^= 1 << other
        other_dy, other_dx, _ = _follow_line(lines, width, junction, other, DIRECTION_WINDOW)
        projection = (dy * other_dy + dx * other_dx) / math.hypot(other_dy, other_dx)
        if projection < min_projection:
            best_branch, min_projection = other, projection
    return best_branch


@inner_kernel
def _find_exit_link(lines: BitPlanes, width: int, pixel: int, link: int) -> int:
    """Return the link by which a path leaves `pixel` after entering by `link`.

    At a junction, each of the two links must be the straightest continuation of the other.
    """
    other_links = _get_links(lines, width, pixel) & ~(1 << link)
    if _BIT_COUNT[other_links] < 2:
        return _HIGHEST_BIT[other_links]
    best_link = _find_straightest_branch(lines, width, pixel, link)
    return (
        best_link
        if best_link != _NONE and _find_straightest_branch(lines, width, pixel, best_link) == link
        else _NONE
    )


@kernel
def trace_paths(lines: BitPlanes, width: int, pixels: IntArray) -> tuple[IntArray, IntArray]:
    """Order the `pixels` of `lines` into paths that use each link once and cross junctions.

    Return the concatenated paths and their start indices. A closed loop repeats its first pixel.
    """
    used = np.zeros(lines.size, np.uint8)
    # A pixel has at most four links, so it appears at most four times, plus once to close a loop.
    order, starts = np.empty(5 * pixels.size, np.int64), np.zeros(2 * pixels.size + 1, np.int64)
    size = path_count = 0
    # The first pass traces the open paths. All links that remain belong to closed loops.
    for is_loop_pass in range(2):
        for first in pixels:
            links = _get_links(lines, width, first)
            while links:
                pixel, link = first, _HIGHEST_BIT[links]
                links ^= 1 << link
                if used[first] >> link & 1 or not (
                    is_loop_pass or _find_exit_link(lines, width, first, link) == _NONE
                ):
                    continue
                while link != _NONE and not used[pixel] >> link & 1:
                    order[size], size = pixel, size + 1
                    used[pixel] |= 1 << link
                    pixel += _get_offset(link, width)
                    used[pixel] |= 1 << (link ^ 4)
                    link = _find_exit_link(lines, width, pixel, link ^ 4)
                order[size], size, path_count = pixel, size + 1, path_count + 1
                starts[path_count] = size
    return order[:size], starts[: path_count + 1]
