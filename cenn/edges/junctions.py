"""Reconnection of a skeleton's curves, so that each stroke continues through its junctions.

Thinning splits a crossing of wide strokes into two junctions, and bends the strokes near them.
Segment i runs between two junctions or free ends, and its ends have the indices 2i and 2i + 1.
"""

import math
from collections import defaultdict
from itertools import combinations, pairwise

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from cenn.edges.plotting import compute_length
from cenn.typing import FloatArray

# A stroke turns by at most 60° at a junction.
_MIN_TURN_COSINE = 0.5
# Strokes that meet at a smaller angle may be merging instead of crossing.
_MIN_CROSSING_ANGLE = math.radians(15)
# The minimum number of points from which the direction of a segment is estimated.
_MIN_DIRECTION_WINDOW = 16


def join_strokes(curves: list[FloatArray], radii: FloatArray) -> list[FloatArray]:
    """Return the strokes of the skeleton `curves`. `radii` maps the distance to the background."""
    segments, junctions = _merge_junctions(_split_at_junctions(curves), radii)
    # For each end: the end that continues it, and the points that extend it into its junction.
    partners: dict[int, int] = {}
    extensions: dict[int, FloatArray] = {}
    for ends in junctions:
        if len(ends) > 2:
            _trim_ends(segments, ends, radii)
        pairs = _pair_ends(segments, ends, radii)
        tips = {end: _orient_segment(segments, end)[0] for end in ends}
        for first, second in pairs:
            partners[first], partners[second] = second, first
            extensions[first] = _interpolate_points(tips[first], tips[second])[:-1]
            extensions[second] = extensions[first][::-1]
        # The other strokes end on the straightest one, or else meet in the middle.
        targets = np.mean([*tips.values()], axis=0, keepdims=True)
        if pairs:
            targets = np.vstack([extensions[pairs[0][0]], *(tips[end] for end in pairs[0])])
        for end in set(ends) - partners.keys():
            ahead = tips[end] - _get_radius(radii, tips[end]) * _estimate_direction(
                segments, end, radii
            )
            target = targets[np.hypot(*(targets - ahead).T).argmin()]
            extensions[end] = _interpolate_points(tips[end], target)
    return _chain_segments(segments, partners, extensions)


def _split_at_junctions(curves: list[FloatArray]) -> list[FloatArray]:
    """Split each of `curves` at every point on which a curve ends."""
    endpoints = {complex(*curve[index]) for curve in curves for index in (0, -1)}
    segments = []
    for curve in curves:
        keys = (curve[:, 0] + 1j * curve[:, 1]).tolist()
        cuts = [index for index, key in enumerate(keys) if key in endpoints]
        segments += [curve[start : stop + 1] for start, stop in pairwise(cuts)]
    return segments


def _merge_junctions(
    segments: list[FloatArray], radii: FloatArray
) -> tuple[list[FloatArray], list[list[int]]]:
    """Contract the `segments` within a junction. Return the rest, and each junction's ends.

    A spur lies within its junction if the largest inscribed discs at its two ends overlap. A
    segment between two junctions does if it is shorter than the overlap of the crossing strokes.
    """
    nodes = [complex(*segment[index]) for segment in segments for index in (0, -1)]
    ends_by_node, groups, kept = defaultdict(set), DisjointSet(nodes), []
    for end, node in enumerate(nodes):
        ends_by_node[node].add(end)
    for index, segment in enumerate(segments):
        first, last = nodes[2 * index : 2 * index + 2]
        branches = ends_by_node[first] - {2 * index}, ends_by_node[last] - {2 * index + 1}
        max_lengths = np.array([_get_radius(radii, segment[0]), _get_radius(radii, segment[-1])])
        if first != last and len(branches[0]) == len(branches[1]) == 2:
            max_lengths /= [_compute_half_angle_sine(segments, ends, radii) for ends in branches]
        if max(map(len, branches)) > 1 and compute_length(segment) < max_lengths.sum():
            groups.merge(first, last)
        else:
            kept.append(segment)
    junctions = defaultdict(list)
    for end in range(2 * len(kept)):
        junctions[groups[complex(*_orient_segment(kept, end)[0])]].append(end)
    # A blot has no segment left, and becomes a dot.
    for group in groups.subsets():
        if groups[next(iter(group))] not in junctions:
            centre = np.mean([*group])
            kept.append(np.array([[centre.real, centre.imag]] * 2))
    return kept, [ends for ends in junctions.values() if len(ends) > 1]


def _compute_half_angle_sine(
    segments: list[FloatArray], ends: set[int], radii: FloatArray
) -> float:
    """Return the sine of half the angle between two `ends`. Their overlap is inverse to it."""
    first, second = (_estimate_direction(segments, end, radii) for end in ends)
    return max(math.dist(first, second) / 2, math.sin(_MIN_CROSSING_ANGLE / 2))


def _trim_ends(segments: list[FloatArray], ends: list[int], radii: FloatArray) -> None:
    """Remove from each of `ends` the points inside its junction, which thinning has displaced."""
    for end in ends:
        points = _orient_segment(segments, end)
        count = min(round(_get_radius(radii, points[0])), (len(points) - 2) // 2)
        segments[end // 2] = points[count:][:: -1 if end % 2 else 1]


def _pair_ends(
    segments: list[FloatArray], ends: list[int], radii: FloatArray
) -> list[tuple[int, int]]:
    """Return disjoint pairs of `ends` that continue each other, from the straightest."""
    if len(ends) == 2:
        return [(ends[0], ends[1])]
    directions = {end: _estimate_direction(segments, end, radii) for end in ends}
    cosines = {(a, b): -directions[a] @ directions[b] for a, b in combinations(ends, 2)}
    pairs, unpaired = [], set(ends)
    for pair in sorted(cosines, key=cosines.__getitem__, reverse=True):
        if cosines[pair] >= _MIN_TURN_COSINE and unpaired.issuperset(pair):
            pairs.append(pair)
            unpaired.difference_update(pair)
    return pairs


def _chain_segments(
    segments: list[FloatArray], partners: dict[int, int], extensions: dict[int, FloatArray]
) -> list[FloatArray]:
    """Concatenate `segments` and `extensions` along `partners`: open curves first, then loops."""
    curves, is_used, no_points = [], [False] * len(segments), np.empty((0, 2))
    for start in sorted(range(2 * len(segments)), key=partners.__contains__):
        if is_used[start // 2]:
            continue
        pieces = [no_points if start in partners else extensions.get(start, no_points)[::-1]]
        end: int | None = start
        while end is not None and not is_used[end // 2]:
            is_used[end // 2] = True
            pieces += [_orient_segment(segments, end), extensions.get(end ^ 1, no_points)]
            end = partners.get(end ^ 1)
        if end is not None:
            pieces.append(_orient_segment(segments, start)[:1])
        points = np.concatenate(pieces)
        is_new = np.append((points[1:-1] != points[:-2]).any(axis=1), True)
        curves.append(np.concatenate([points[:1], points[1:][is_new]]))
    return curves


def _orient_segment(segments: list[FloatArray], end: int) -> FloatArray:
    """Return the points of the segment of `end`, starting at `end`."""
    return segments[end // 2][:: -1 if end % 2 else 1]


def _estimate_direction(segments: list[FloatArray], end: int, radii: FloatArray) -> FloatArray:
    """Return the unit vector along which the segment of `end` leaves its junction."""
    points = _orient_segment(segments, end)
    points = points[: max(round(6 * _get_radius(radii, points[0])), _MIN_DIRECTION_WINDOW)]
    return (points[-1] - points[0]) / (math.dist(points[0], points[-1]) + 1e-12)


def _get_radius(radii: FloatArray, point: FloatArray) -> float:
    return float(radii[round(point[0]), round(point[1])])


def _interpolate_points(start: FloatArray, stop: FloatArray) -> FloatArray:
    """Return points at most a pixel apart on the line after `start`, up to and including `stop`."""
    return np.linspace(start, stop, math.ceil(math.dist(start, stop)) + 1)[1:]
